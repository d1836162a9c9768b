"""echodraft serve"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from echodraft import defaults
from echodraft.cli import options as o
from echodraft.errors import EchodraftError, check_positive
from echodraft.progress import logger


def serve(
    model: o.Model = defaults.MODEL,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free one.", min=0, max=65535)] = 8080,
    slots: Annotated[int, Option("-np", "--parallel", help="Requests decoded together.")] = 1,
    queue: Annotated[int, Option(help="Requests that may wait; more are answered 429.", min=0)] = 64,
    api_key: Annotated[
        list[str] | None,
        Option(help="Accepted keys, repeated or with commas. Also read from ECHODRAFT_API_KEY or LLAMA_API_KEY."),
    ] = None,
    api_key_file: Annotated[
        Path | None, Option(help="A file of accepted keys, one a line. Also read from LLAMA_ARG_API_KEY_FILE.")
    ] = None,
    alias: Annotated[str | None, Option("-a", "--alias", help="The model's name in responses.")] = None,
    pace: Annotated[
        bool | None,
        Option(
            "--pace/--no-pace",
            help="Send equal-sized events on a fixed clock. Default: only to another machine or through a proxy. "
            "--pace does so for all, and withholds timings too.",
        ),
    ] = None,
    pace_rate: Annotated[
        str | None, Option(help="Pace, and hide the duration too: tokens a second, or 'strict' to measure a safe rate.")
    ] = None,
    origins: Annotated[
        list[str] | None, Option("--allow-origin", help="A web origin whose pages may call, or *. May be repeated.")
    ] = None,
    temperature: o.Temperature = 1.0,
    top_k: o.TopK = 0,
    top_p: o.TopP = 1.0,
    min_p: o.MinP = 0.0,
    template: o.TemplateFile = None,
    chat_format: Annotated[
        str | None,
        Option(
            help="How the model marks reasoning and calls, such as hermes or qwen-xml. Default: as its template shows."
        ),
    ] = None,
    reasoning: Annotated[
        Literal["auto", "on", "off"],
        Option(help="Whether the model thinks, unless a request says. auto: as its template has it."),
    ] = "auto",
    reasoning_budget: Annotated[
        int, Option(help="The most tokens of thinking, unless a request says. -1 is no limit.", min=-1)
    ] = -1,
    draft: o.Draft = True,
    exact: o.Exact = False,
    kernels: o.Kernels = "auto",
    cache_type_k: o.CacheTypeK = None,
    cache_type_v: o.CacheTypeV = None,
    longest: o.Longest = None,
    draft_model: o.DraftModel = None,
    head: o.Head = True,
    general: o.General = True,
    static: o.Static = None,
    dynamic: o.Dynamic = None,
    cache_ram: o.CacheRam = None,
    cache_dir: o.CacheDir = None,
    cache_dir_size: o.CacheDirSize = defaults.CACHE_DIR_MIB,
    n_ctx: o.Context = None,
    threads: o.Threads = None,
    gpu_layers: o.GpuLayers = -1,
    backend: o.Backend = "llama.cpp",
) -> None:
    """Serve a model over the protocols of OpenAI, Anthropic and llama-server. The sampling options are defaults."""
    from contextlib import closing

    from echodraft.backends.opening import Setup
    from echodraft.chat.prompter import ChatSettings
    from echodraft.chat.templates import read_template
    from echodraft.config.sampling import SamplingParams
    from echodraft.decoding.prompt_cache import CacheSettings
    from echodraft.runtime import Runtime
    from echodraft.server.access import accepted_keys, refuse_tls_settings
    from echodraft.server.pacing import Pace
    from echodraft.server.peers import is_loopback
    from echodraft.server.running import Policy, Server, listen, strict_rate

    rate, sampling = (
        _rate(pace_rate),
        SamplingParams.checked(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p),
    )
    if pace is False and pace_rate is not None:
        raise EchodraftError("--pace-rate cannot go with --no-pace.")
    chat = ChatSettings(read_template(template) if template else None, chat_format, reasoning_budget)
    cache = CacheSettings(cache_ram, cache_dir, cache_dir_size)
    keys = accepted_keys(api_key or [], api_key_file)
    refuse_tls_settings()
    setup = Setup(model, backend, n_ctx, threads, gpu_layers, slots, exact, kernels, cache_type_k, cache_type_v, head)
    with (
        listen(host, port) as listener,
        closing(
            Runtime.open(setup, longest=longest, general=general, draft_model=draft_model, chat=chat, cache=cache)
        ) as runtime,
    ):
        logger.info(f"{runtime.opened.summary()} Chat format: {runtime.prompter.format.name}.")
        if pace_rate == "strict":
            rate = strict_rate(runtime.decoder.backend)
            logger.info(f"Pacing at {rate:.1f} tokens/s.")
        policy = Policy(
            keys=keys,
            static=static,
            dynamic=dynamic,
            queue_limit=queue,
            draft=draft,
            pace=Pace(rate) if pace or rate else None,
            paces_remote=pace is not False,
            general=general,
            sampling=sampling,
            origins=[origin.rstrip("/") for origin in origins or ()],
            reasoning=reasoning,
        )
        server = Server(runtime, alias or (Path(model).name if Path(model).exists() else model), policy)
        address, port = listener.getsockname()[:2]
        if not keys and not is_loopback(address):
            logger.warning(
                "Anyone who can reach this port can use the model, and all share one drafter. Set --api-key."
            )
        listener.listen()
        logger.info(f"Serving at http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        server.serve_on(listener)


def _rate(given: str | None) -> float | None:
    if given is None or given == "strict":
        return None
    try:
        rate = float(given)
    except ValueError:
        raise EchodraftError(f"--pace-rate must be tokens a second or 'strict', not {given!r}.") from None
    check_positive("--pace-rate", rate)
    return rate
