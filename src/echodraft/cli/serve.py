"""echodraft serve"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from echodraft import __version__
from echodraft.cli import options as o
from echodraft.cli.settings import Flags
from echodraft.config.engine import EngineConfig
from echodraft.config.request import RequestParams
from echodraft.config.sampling import SERVED_SAMPLING
from echodraft.config.server import HubConfig, ServerConfig
from echodraft.util.progress import logger

if TYPE_CHECKING:
    from echodraft.protocols.responder import Responder

_SHOWN_SAMPLING = {name: f"the model's, or {value}" for name, value in SERVED_SAMPLING.items()}


def serve(
    engine: Annotated[EngineConfig, Flags(defaults={"slots": 1}, environment=True)],
    config: Annotated[ServerConfig, Flags(environment=True)],
    defaults: Annotated[RequestParams, Flags(shown_defaults=_SHOWN_SAMPLING, environment=True)],
    hub: Annotated[HubConfig, Flags(environment=True)],
    version: o.Version = False,
) -> None:
    """Serve a model over the protocols of OpenAI, Anthropic and llama-server.

    It takes llama-server's flags, LLAMA_ARG_* variables and config.ini. Those for sampling are defaults for requests.
    """
    # Hugging Face's library reads these as it is imported.
    if hub.offline:
        os.environ["HF_HUB_OFFLINE"] = "1"
    if hub.hf_token:
        os.environ["HF_TOKEN"] = hub.hf_token
    from echodraft.protocols.responder import Responder, served_defaults
    from echodraft.server.lifecycle import Server
    from echodraft.server.listening import bound, url_of
    from echodraft.server.peers import is_loopback
    from echodraft.server.tenants import Tenants

    name = engine.model_name
    if hub.hf_file:
        from echodraft.models.splits import name_and_count

        repository = name.partition(":")[0]
        file_name, _ = name_and_count(Path(hub.hf_file).name)
        engine = engine.replace(model=f"{repository}:{file_name}")
    if not config.drafts:
        engine = engine.replace(head=False, draft_model=None)
        defaults = defaults.replace(draft=False)
    # Each key has a drafter of its own, which opens the corpus and history files.
    with bound(config) as listeners, o.running(engine.replace(static=None, dynamic=None)) as runtime:
        responder = Responder(runtime, min(config.alias, default=name), served_defaults(runtime, defaults), config)
        responder.check_defaults()
        server = Server(responder, Tenants(config.api_keys, runtime.tokenizer, engine))
        _describe(responder, engine)
        if server.pace and config.pace_rate == "strict":
            logger.info(f"Pacing at {server.pace.rate:.1f} tokens/s.")
        addresses = [each.getsockname() for each in listeners]
        is_public = any(isinstance(each, tuple) and not is_loopback(each[0]) for each in addresses)
        if is_public and config.pace is None and not server.pace:
            logger.info("Answers to other machines end no sooner than undrafted ones would. --no-pace lifts that.")
        if is_public and not config.api_keys:
            logger.warning(
                "Anyone who can reach this port can use the model, and all share one drafter. Set --api-key."
            )
        for listener in listeners:
            listener.listen()
            logger.info(f"Serving at {url_of(listener, config)}/v1")
        server.serve_on(listeners)


def _describe(responder: "Responder", engine: EngineConfig) -> None:
    import psutil

    from echodraft.util.machine import free_memory

    runtime = responder.runtime
    info = runtime.info
    logger.info(f"echodraft {__version__}. Model: {responder.model}. Chat format: {runtime.prompter.format.name}.")
    logger.info(
        f"Context: {info.n_ctx:,} tokens. Slots: {info.slots}. Threads: {info.threads or 'automatic'}. "
        f"Memory: {psutil.Process().memory_info().rss / 1e9:.1f} GB in use, and {free_memory() / 1e9:.1f} GB free."
    )
    logger.info(info.load_summary())
    keys = len(set(responder.config.api_keys))
    logger.info(f"API key: required, {keys} accepted." if keys else "API key: not required.")
    sources = ["the prompt"]
    if engine.general_corpus:
        sources.append("the general corpus")
    if engine.static:
        sources.append(f"the corpus file {engine.static}")
    if engine.dynamic:
        sources.append(f"the history file {engine.dynamic}")
    drafting = ", ".join(sources) if responder.defaults.draft else "nothing"
    logger.info(f"Prompt cache: {info.prompt_cache}. Drafts from {drafting}.")
