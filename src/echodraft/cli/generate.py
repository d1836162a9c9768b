"""echodraft generate"""

import os
import stat
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from echodraft.cli import options as o
from echodraft.cli.output import after_prefill, print_json, printable
from echodraft.cli.settings import Flags
from echodraft.config.request import GenerateOptions
from echodraft.util.errors import EchodraftError, check_text
from echodraft.util.paths import as_utf8
from echodraft.util.progress import logger
from echodraft.util.reading import read_nonempty, read_text

if TYPE_CHECKING:
    from echodraft.chat.events import Event

_SILENT_PIPE_S = 2.0  # after this long, the user is told what the command waits for
_CUT_SHORT = 3  # the exit status, so that `generate > new && mv new old` does not keep half an answer


def generate(
    engine: o.OneAtATime,
    options: Annotated[GenerateOptions, Flags()],
    words: Annotated[list[str] | None, Argument(metavar="[PROMPT]", help="The prompt, as with -p.")] = None,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="The prompt. Files and piped text follow it.")] = None,
    files: Annotated[list[Path] | None, Option("-f", "--file", help="A file of prompt, or -. May be repeated.")] = None,
    raw: Annotated[bool, Option("--raw", "-no-cnv", help="Complete the text as it is, with no chat template.")] = False,
    as_json: o.Json = False,
) -> None:
    """Stream the answer to one prompt, which is its argument or -p, then each -f, then standard input."""
    from dataclasses import asdict, replace

    from echodraft.chat.request import request_for
    from echodraft.chat.results import result_of
    from echodraft.engine.handle import Delivery

    if words and prompt is not None:
        raise EchodraftError(f"There are two prompts: -p, and the argument {words[0]!r:.60}. Give a file with -f.")
    text = _read_prompt(" ".join(words) if words else prompt, files or [])
    if raw and options.system:
        raise EchodraftError("--system needs the chat template, which --raw turns off.")
    request_for(text, options)  # a bad option is found before the model is loaded
    with o.running(engine if engine.cache_dir else engine.replace(cache_ram=0)) as runtime:
        options = options.replace(chat=bool(runtime.tokenizer.chat_template or runtime.config.chat_template))
        request = request_for(text, runtime.with_model_sampling(options))
        if raw:
            request = replace(request, prompt=text, parsed=False)
        completion = runtime.prepare(request)
        passes = iter(runtime.submit(completion, delivery=Delivery(stream=True, progress=True)))
        # Under a schema, programs read the output, so none is printed until it is known to be whole.
        printer = _Printer(streams_text=request.schema is None)
        events = []
        for new in after_prefill(passes, completion.generation.stats.prompt_tokens):
            events += new
            if not as_json:
                printer.show(new)
        printer.end_reasoning()
        result = result_of(events, runtime.tokenizer, options.json_schema)
        stats = result.stats
        if as_json:
            print_json(asdict(result) | {"tokens_per_second": stats.tokens_per_second} | runtime.info.report())
        else:
            printer.finish(result.text)
        at_limit = result.finish_reason == "length"
        cut_short = ", cut short by the length limit" if at_limit else ""
        logger.info(
            f"{stats.output_tokens} tokens{cut_short}: {stats.tokens_per_second:.1f} tokens/s, "
            f"first token in {stats.first_token_s:.2f} s, {stats.accepted} of {stats.drafted} drafted tokens accepted"
        )
    if at_limit and stats.output_tokens != options.max_tokens:
        logger.error(
            f"The answer is cut short: it and the prompt of {stats.prompt_tokens:,} tokens filled the context "
            f"of {runtime.info.n_ctx:,}. Raise -c, or set a limit with -n."
        )
        raise Exit(_CUT_SHORT)


class _Printer:
    """Prints the answer on standard output, and the reasoning on standard error."""

    def __init__(self, *, streams_text: bool) -> None:
        self._streams_text = streams_text
        self._in_reasoning = False

    def show(self, events: "list[Event]") -> None:
        from echodraft.chat.events import Reasoning, Text

        for event in events:
            if isinstance(event, Reasoning):
                self._in_reasoning = True
                print(printable(event.text), end="", file=sys.stderr, flush=True)
            elif isinstance(event, Text) and self._streams_text:
                self.end_reasoning()
                self._print(event.text)

    def end_reasoning(self) -> None:
        if self._in_reasoning:
            print(end="\n\n", file=sys.stderr, flush=True)
        self._in_reasoning = False

    def finish(self, text: str) -> None:
        if not self._streams_text:
            self._print(text)
        if not text.endswith("\n"):
            self._print("\n")

    def _print(self, text: str) -> None:
        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def _read_prompt(prompt: str | None, files: list[Path]) -> str:
    piped = sys.stdin is not None and not sys.stdin.isatty()
    if prompt is None and not files and not piped:
        raise EchodraftError("There is no prompt. Give -p TEXT or -f FILE, or pipe it in.")
    parts = [] if prompt is None else [as_utf8(prompt)]
    for file in files:
        parts.append(_read_input(needed=True) if file == Path("-") else read_nonempty(file))
    if piped and Path("-") not in files:
        piped_text = _read_input(needed=_input_is_an_empty_file())
        if piped_text:
            parts.append(piped_text)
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


def _read_input(*, needed: bool) -> str:
    """Read standard input to its end. A slow command and a pipe that a script left open look alike, so both wait."""
    note = "Waiting for the end of standard input. If it is no part of the prompt, close it or add < " + os.devnull
    timer = threading.Timer(_SILENT_PIPE_S, logger.info, [note])
    timer.start()
    try:
        return read_nonempty("-") if needed else read_text("-")
    finally:
        timer.cancel()
