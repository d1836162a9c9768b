"""Loading a model, from a configuration to a runtime, in steps that are timed."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from echodraft.backends.llama.fitting import Fit, fit
from echodraft.backends.llama.gpu_padding import with_padding
from echodraft.backends.llama.header import read_header
from echodraft.backends.llama.load_params import uses_gpu
from echodraft.backends.opening import open_backend
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.chat.formats import format_of
from echodraft.chat.templates.template_files import given_template
from echodraft.config.engine import EngineConfig
from echodraft.drafting.calibration import load_costs
from echodraft.drafting.draft_model import check_draft_model, draft_model_companion
from echodraft.drafting.heads.opening import head_companion, is_head, uses_mtp_layers
from echodraft.drafting.learned.head_file import is_safetensors
from echodraft.drafting.learned.opening import NEEDS_OWN_KERNELS, check_is_for, takes_learned_head
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.source import HeadChoice, Target
from echodraft.drafting.sources import open_sources
from echodraft.engine.runtime import Runtime
from echodraft.engine.trial_load import try_model
from echodraft.models.finding import find_gguf
from echodraft.util.errors import EchodraftError
from echodraft.util.stopwatch import Stopwatch


class _Files(NamedTuple):
    """Those of llama.cpp are on disk by now. transformers fetches its own."""

    model: str | Path
    head: HeadChoice
    draft_model: str | Path | None
    learned_head: HeadChoice = False


def load_runtime(config: EngineConfig, *, saves: bool = True) -> Runtime:
    """Unless it `saves`, the history file is only read."""
    stopwatch, on_llama = Stopwatch(), config.backend == "llama.cpp"
    config = config.replace(chat_template=given_template(config.chat_template, config.chat_template_file))
    format_of("", config.chat_format)  # an unknown name is refused before anything is downloaded
    with stopwatch.step("files"):
        files = _find_files(config)
    with stopwatch.step("header"):
        mtp = on_llama and uses_mtp_layers(Path(files.model), files.head)
    with stopwatch.step("trial"):
        if on_llama:
            try_model(Path(files.model), config, files.head)
        if on_llama and files.draft_model:
            try_model(Path(files.draft_model), config.for_drafter(), False)
    with stopwatch.step("tokenizer"):
        tokenizer = open_tokenizer(files.model, config.backend, alone=False, override_kv=config.override_kv)
        if files.draft_model:
            check_draft_model(files.draft_model, config, tokenizer)
    with ThreadPoolExecutor(1) as beside:  # indexing takes seconds with a large vocabulary, and so do the weights
        corpora, general = (config.static, config.dynamic), config.general_corpus
        lookup = beside.submit(Lookup, *corpora, rule=config.rule, tokenizer=tokenizer, general=general, saves=saves)
        if corpora != (None, None):
            with stopwatch.step("lookup"):
                lookup.result()  # a file that cannot be used is refused before the weights are loaded
        beside.submit(lambda: (tokenizer.added_tokens, tokenizer.control_tokens))  # the prompter will need them
        with stopwatch.step("fit"):
            fitted = _fit(config.replace(model=files.model), files, mtp=mtp)
        # Its steps are "weights", "context", "plan", "probe" and "tuning".
        opened = open_backend(fitted.config, tokenizer.size, mtp=mtp, snapshots=fitted.snapshots, stopwatch=stopwatch)
        with stopwatch.step("lookup"):
            beside.shutdown()  # what follows times passes, so nothing may run beside it
    with stopwatch.step("draft sources"):
        target = Target(fitted.config, opened.backend, tokenizer, files.head, files.draft_model, files.learned_head)
        sources = open_sources(target)
        opened.backend.expose_hidden_states({layer for source in sources for layer in source.hidden_layers})
    with stopwatch.step("probe"):
        opened = with_padding(opened, tokenizer.size)
    with stopwatch.step("costs"):
        costs = load_costs(opened.backend, tokenizer.size, opened.width)
    could_learn = files.learned_head is True and not sources and takes_learned_head(opened.backend)
    return Runtime(
        config, opened, tokenizer, lookup.result(), costs, sources, stopwatch.seconds, could_learn=could_learn
    )


def _find_files(config: EngineConfig) -> _Files:
    """-md may name a head or a whole model. Either takes the place of the model's own head."""
    named_learned = config.draft_model and is_safetensors(Path(config.draft_model).expanduser())
    if config.backend != "llama.cpp":
        if named_learned:
            raise EchodraftError(NEEDS_OWN_KERNELS)
        return _Files(config.model, False, config.draft_model)
    if config.draft_model and named_learned:
        model, head = find_gguf(config.model), Path(config.draft_model).expanduser()
        check_is_for(head, model)
        return _Files(model, False, None, head)
    if config.draft_model:
        named = find_gguf(config.draft_model)
        model = find_gguf(config.model)
        return _Files(model, named, None) if is_head(read_header(named)) else _Files(model, False, named)
    own_head = config.head and config.draft_model is None and config.rule == "mixer" and config.max_draft != 0
    return _Files(find_gguf(config.model, head=own_head), own_head, None, learned_head=own_head)


def _fit(config: EngineConfig, files: _Files, *, mtp: bool) -> Fit:
    if config.backend != "llama.cpp" or not uses_gpu(config):
        return Fit(config)
    companions = [partial(head_companion, files.head), partial(draft_model_companion, files.draft_model)]
    return fit(config, mtp, companions)
