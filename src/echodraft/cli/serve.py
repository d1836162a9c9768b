"""echodraft serve"""

import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from echodraft import __version__
from echodraft.cli import options as o
from echodraft.cli.settings import Flags
from echodraft.config.engine import EngineConfig
from echodraft.config.request import RequestParams
from echodraft.config.retrieval import RetrievalConfig
from echodraft.config.sampling import SERVED_SAMPLING
from echodraft.config.server import HubConfig, ServerConfig
from echodraft.util.progress import logger

if TYPE_CHECKING:
    from echodraft.engine.embedder import EncoderRuntime
    from echodraft.protocols.responder import Responder
    from echodraft.server.gate import Gate, Service
    from echodraft.server.generation import GenerationService

_SHOWN_SAMPLING = {name: f"the model's, or {value}" for name, value in SERVED_SAMPLING.items()}


def serve(
    engine: Annotated[EngineConfig, Flags(defaults={"slots": 1}, environment=True)],
    config: Annotated[ServerConfig, Flags(environment=True)],
    defaults: Annotated[RequestParams, Flags(shown_defaults=_SHOWN_SAMPLING, environment=True)],
    retrieval: Annotated[RetrievalConfig, Flags(environment=True)],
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
    from echodraft.server.gate import Gate
    from echodraft.server.lifecycle import Server
    from echodraft.server.listening import bound, url_of
    from echodraft.server.peers import is_loopback
    from echodraft.server.retrieval import RetrievalService
    from echodraft.util.turns import Turns

    name = min(config.alias, default=engine.model_name)
    if hub.hf_file:
        from echodraft.models.splits import name_and_count

        repository = engine.model_name.partition(":")[0]
        file_name, _ = name_and_count(Path(hub.hf_file).name)
        engine = engine.replace(model=f"{repository}:{file_name}")
    with ExitStack() as resources:
        listeners = resources.enter_context(bound(config))
        gate, turns = Gate(config), Turns()
        resources.callback(gate.log.close)
        # These come first, so that a generating model is fitted to the memory that they leave.
        encoders = _load_encoders(resources, name, engine, retrieval)
        services: list[Service] = []
        if retrieval.generates:
            generation = _load_generation(resources, gate, name, engine, defaults)
            services.append(generation)
            if encoders:
                generation.responder.runtime.scheduler.turn = turns
        if encoders:
            services.append(RetrievalService(gate, encoders, retrieval.embd_normalize, turns))
        keys = len(gate.keys.accepted)
        logger.info(f"API key: required, {keys} accepted." if keys else "API key: not required.")
        addresses = [each.getsockname() for each in listeners]
        is_public = any(isinstance(each, tuple) and not is_loopback(each[0]) for each in addresses)
        if is_public and retrieval.generates and config.pace is None and not config.hides_drafting:
            logger.info("Answers to other machines end no sooner than undrafted ones would. --no-pace lifts that.")
        if is_public and not keys:
            shared = ", and all share one drafter" if retrieval.generates else ""
            logger.warning(f"Anyone who can reach this port can use the model{shared}. Set --api-key.")
        server = Server(gate, services)
        for listener in listeners:
            listener.listen()
            logger.info(f"Serving at {url_of(listener, config)}/v1")
        server.serve_on(listeners)


def _load_generation(
    resources: ExitStack, gate: "Gate", name: str, engine: EngineConfig, defaults: RequestParams
) -> "GenerationService":
    from echodraft.protocols.responder import Responder, served_defaults
    from echodraft.server.generation import GenerationService

    if not gate.config.drafts:
        engine = engine.replace(head=False, draft_model=None)
        defaults = defaults.replace(draft=False)
    # Each key has a drafter of its own, which opens the corpus and history files.
    runtime = resources.enter_context(o.running(engine.replace(static=None, dynamic=None)))
    responder = Responder(runtime, name, served_defaults(runtime, defaults), gate.config)
    responder.check_defaults()
    service = GenerationService(gate, responder, engine)
    _describe(responder, engine)
    if service.pace and gate.config.pace_rate == "strict":
        logger.info(f"Pacing at {service.pace.rate:.1f} tokens/s.")
    return service


def _load_encoders(
    resources: ExitStack, main_name: str, engine: EngineConfig, retrieval: RetrievalConfig
) -> "dict[str, EncoderRuntime]":
    """Return them by their names in responses, with that of -m first."""
    from echodraft.engine.embedder import EncoderRuntime

    encoders = {}

    def load(name: str, config: EngineConfig, *, ranks: bool) -> None:
        encoder = EncoderRuntime(config, "rank" if ranks else retrieval.pooling)
        encoders[name] = resources.enter_context(closing(encoder))
        if not ranks:
            encoder.check_can_embed()
        logger.info(encoder.summary())

    if not retrieval.generates:
        load(main_name, engine, ranks=retrieval.main_model_ranks)
    for model, ranks in ((retrieval.embedding_model, False), (retrieval.rerank_model, True)):
        if model is not None:
            config = engine.for_encoder(model, retrieval.embedding_ctx)
            # Two files in different folders may have one name.
            load(config.model_name + (" (reranker)" if config.model_name in encoders else ""), config, ranks=ranks)
    return encoders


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
    sources = ["the prompt"]
    if engine.general_corpus:
        sources.append("the general corpus")
    if engine.static:
        sources.append(f"the corpus file {engine.static}")
    if engine.dynamic:
        sources.append(f"the history file {engine.dynamic}")
    drafting = ", ".join(sources) if responder.defaults.draft else "nothing"
    logger.info(f"Prompt cache: {info.prompt_cache}. Drafts from {drafting}.")
