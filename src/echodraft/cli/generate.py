"""echodraft generate"""

import os
import select
import stat
import sys
from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from echodraft import defaults
from echodraft.cli import options as o
from echodraft.cli.output import print_json, printable
from echodraft.errors import EchodraftError, check_text
from echodraft.files import as_utf8, read_filled, read_text
from echodraft.progress import logger, progress

if TYPE_CHECKING:
    from echodraft.chat.events import Event

_LONG_PROMPT = 1000  # tokens; on a processor, seconds pass before any text shows
_PIPE_WAIT_S = 2.0
_CUT_SHORT = 3  # the exit status, so that `generate > new && mv new old` does not keep half an answer


def generate(
    model: o.Model = defaults.MODEL,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="The prompt. Files and piped text follow it.")] = None,
    files: Annotated[list[Path] | None, Option("-f", "--file", help="A file of prompt, or -. May be repeated.")] = None,
    raw: Annotated[bool, Option("--raw", "-no-cnv", help="Complete the text as it is, with no chat template.")] = False,
    system: Annotated[str | None, Option("-sys", "--system", help="A system message.")] = None,
    prediction: Annotated[Path | None, Option(help="A file with your guess at the output.")] = None,
    max_tokens: Annotated[
        int, Option("-n", "--n-predict", "--max-tokens", help="The most tokens to generate; -1 fills the context.")
    ] = -1,
    stop: Annotated[list[str] | None, Option(help="End before this text. May be repeated.")] = None,
    temperature: o.Temperature = 0.0,
    seed: o.Seed = None,
    top_k: o.TopK = 0,
    top_p: o.TopP = 1.0,
    min_p: o.MinP = 0.0,
    repeat_penalty: Annotated[float, Option(help="1 is off.")] = 1.0,
    repeat_last_n: Annotated[
        int, Option(help="The tokens that it looks back on; -1 for all.")
    ] = defaults.REPEAT_LAST_N,
    frequency_penalty: Annotated[float, Option(help="0 is off.")] = 0.0,
    presence_penalty: Annotated[float, Option(help="0 is off.")] = 0.0,
    template: o.TemplateFile = None,
    draft: o.Draft = True,
    exact: o.Exact = False,
    kernels: o.Kernels = "auto",
    cache_type_k: o.CacheTypeK = None,
    cache_type_v: o.CacheTypeV = None,
    rule: o.Rule = "mixer",
    longest: o.Longest = None,
    draft_model: o.DraftModel = None,
    head: o.Head = True,
    general: o.General = True,
    static: o.Static = None,
    dynamic: o.Dynamic = None,
    cache_dir: o.CacheDir = None,
    cache_dir_size: o.CacheDirSize = defaults.CACHE_DIR_MIB,
    n_ctx: o.Context = None,
    threads: o.Threads = None,
    gpu_layers: o.GpuLayers = -1,
    backend: o.Backend = "llama.cpp",
    as_json: o.Json = False,
) -> None:
    """Stream one completion, of -p, -f and standard input."""
    from dataclasses import asdict, replace

    from echodraft.backends.opening import Setup
    from echodraft.chat.completion import result_of, text_of
    from echodraft.chat.prompter import ChatSettings
    from echodraft.chat.request import ChatRequest
    from echodraft.chat.templates import read_template
    from echodraft.config.sampling import SamplingParams
    from echodraft.decoding.prompt_cache import CacheSettings
    from echodraft.runtime import Runtime

    text = _read_prompt(prompt, files or [])
    if raw and system:
        raise EchodraftError("--system needs the chat template, which --raw turns off.")
    system = system and as_utf8(system)
    sampling = SamplingParams.checked(
        temperature=temperature,
        seed=seed,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repeat_penalty=repeat_penalty,
        repeat_last_n=repeat_last_n,
        frequency_penalty=frequency_penalty,
        presence_penalty=presence_penalty,
    )
    guess = read_text(prediction) if prediction else None
    stops = [as_utf8(each) for each in stop or ()]
    request = ChatRequest(text, None if max_tokens == -1 else max_tokens, sampling, stops, guess, draft)
    setup = Setup(model, backend, n_ctx, threads, gpu_layers, 1, exact, kernels, cache_type_k, cache_type_v, head)
    runtime = Runtime.open(
        setup,
        static=static,
        dynamic=dynamic,
        rule=rule,
        longest=longest,
        general=general,
        draft_model=draft_model,
        chat=ChatSettings(read_template(template) if template else None),
        cache=CacheSettings(None if cache_dir else 0, cache_dir, cache_dir_size),
    )
    with closing(runtime):
        logger.info(runtime.opened.summary())
        messages = [{"role": role, "content": part} for role, part in (("system", system), ("user", text)) if part]
        as_chat = not raw and (runtime.tokenizer.chat_template or template or system)
        completion = runtime.prepare(replace(request, prompt=messages) if as_chat else request)
        events = []
        for new in _after_prefill(runtime.stream(completion, prefill=True), completion.generation.stats.prompt_tokens):
            events += new
            if not as_json:
                piece = text_of(new)
                print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        result = result_of(events)
        stats = result.stats
        if as_json:
            print_json(asdict(result) | {"tokens_per_second": stats.tokens_per_second} | runtime.opened.report())
        elif not result.text.endswith("\n"):
            print(flush=True)
        at_limit = result.finish_reason == "length"
        cut_short = ", cut short by the length limit" if at_limit else ""
        logger.info(
            f"{stats.output_tokens} tokens{cut_short}: {stats.tokens_per_second:.1f} tokens/s, "
            f"first token in {stats.first_token_s:.2f} s, {stats.accepted} of {stats.drafted} drafted tokens accepted"
        )
    if at_limit and stats.output_tokens != max_tokens:
        logger.error(
            f"The answer is cut short: it and the prompt of {stats.prompt_tokens:,} tokens filled the context "
            f"of {runtime.prompter.n_ctx:,}. Raise -c, or set a limit with -n."
        )
        raise Exit(_CUT_SHORT)


def _after_prefill(passes: "Iterator[list[Event]]", size: int) -> "Iterator[list[Event]]":
    """Show how far a long prompt has been read, and yield the passes that follow."""
    from echodraft.chat.events import Prefill

    shown, events = 0, []
    with progress(f"Reading {size:,} tokens of prompt", size) if size > _LONG_PROMPT else nullcontext() as advance:
        for events in passes:
            if not (events and isinstance(step := events[0], Prefill)):
                break
            if advance:
                advance(step.read - shown)
            shown = step.read
    yield events
    yield from passes


def _read_prompt(prompt: str | None, files: list[Path]) -> str:
    piped = sys.stdin is not None and not sys.stdin.isatty()
    if prompt is None and not files and not piped:
        raise EchodraftError("There is no prompt. Give -p TEXT or -f FILE, or pipe it in.")
    parts = [] if prompt is None else [as_utf8(prompt)]
    parts += [read_filled("-" if file == Path("-") else file) for file in files]
    if piped and Path("-") not in files and (not parts or _pipe_is_ready()):
        parts += filter(None, [read_filled("-") if _input_is_an_empty_file() else read_text("-")])
    text = "\n\n".join(parts)
    check_text("The prompt", text)
    if not text.strip():
        raise EchodraftError("The prompt is empty.")
    return text


def _input_is_an_empty_file() -> bool:
    """Tell `< d.txt > d.txt`, which empties the file, from a pipe or a nameless file that a script leaves unused."""
    with suppress(OSError, ValueError):
        status = os.fstat(sys.stdin.fileno())
        return stat.S_ISREG(status.st_mode) and status.st_nlink > 0 and not status.st_size
    return False


def _pipe_is_ready() -> bool:
    """Scripts often leave a pipe open that they never write to."""
    with suppress(OSError, ValueError):  # Windows cannot tell
        if select.select([sys.stdin], [], [], _PIPE_WAIT_S)[0]:
            return True
    logger.info("Nothing has come on standard input, so it is not read. To wait for it, add -f -.")
    return False
