"""A loaded model's parts, wired together for the library, the commands and the server."""

import codecs
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

from echodraft.backends.base import Backend
from echodraft.backends.choosing import Opened
from echodraft.backends.opening import open_backend
from echodraft.backends.sizing import prompt_cache_bytes
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.chat.completion import Completion
from echodraft.chat.formats import format_of
from echodraft.chat.prompter import Prompter
from echodraft.chat.request import ChatRequest
from echodraft.chat.templates.template_files import given_template
from echodraft.config.engine import EngineConfig
from echodraft.config.request import GenerateOptions
from echodraft.config.sampling import from_model_file
from echodraft.decoding.generation import Step
from echodraft.decoding.loop import Decoder
from echodraft.decoding.prompt_cache.cache import PromptCache
from echodraft.decoding.prompt_cache.files import PromptFiles
from echodraft.decoding.scheduler import Scheduler
from echodraft.drafting.calibration import load_costs, save_costs, warm_up
from echodraft.drafting.cost import CostModel
from echodraft.drafting.draft_head import DraftHead
from echodraft.drafting.draft_model import DraftModel
from echodraft.drafting.draft_network import DraftNetwork, NetworkProposer
from echodraft.drafting.likely_tokens import LikelyTokens
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.planner import Planner
from echodraft.drafting.proposer import LookupProposer, Proposer
from echodraft.engine.handle import Delivery, Handle
from echodraft.models.finding import find_gguf
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError
from echodraft.util.machine import dismiss_workers
from echodraft.util.paths import PathLike

T = TypeVar("T")
_MOST_AHEAD = 256  # answers that may wait for an earlier one to end


class Runtime:
    def __init__(
        self,
        config: EngineConfig,
        opened: Opened,
        tokenizer: Tokenizer,
        lookup: Lookup,
        draft_model: Backend | None = None,
    ) -> None:
        backend = opened.backend
        costs = load_costs(backend, tokenizer.size, opened.width)
        planner = Planner(costs, config.longest_draft, rewinds=backend.rewinds)
        self.config, self.opened, self.tokenizer, self.lookup = config, opened, tokenizer, lookup
        self.model_sampling = from_model_file(tokenizer.advised_sampling)
        self.prompter = Prompter(tokenizer, backend.n_ctx, config.chat_template, config.chat_format)
        self.draft_model = (
            DraftModel(draft_model, load_costs(draft_model, draft_model.vocabulary_size)) if draft_model else None
        )
        prompts = _prompt_cache(opened, planner.costs, config, prompt_cache_bytes(config, [backend, draft_model]))
        self.network: DraftNetwork | None = self.draft_model
        if backend.head:
            self.network = DraftHead(backend.head, LikelyTokens(tokenizer))
            warm_up(backend)
        proposer: Proposer = (
            NetworkProposer(LookupProposer(), self.network, planner.costs) if self.network else LookupProposer()
        )
        self.decoder = Decoder(backend, proposer, planner, tokenizer.size, opened.exact_rows, prompts, opened.padding)
        self.scheduler = Scheduler(self.decoder)
        self._closing = threading.Lock()
        self._closed = False
        dismiss_workers()  # from here on, the scheduler's thread runs the model

    @classmethod
    def open(cls, config: EngineConfig, *, saves: bool = True) -> "Runtime":
        """Unless it `saves`, the history file is only read."""
        config = config.replace(chat_template=given_template(config.chat_template, config.chat_template_file))
        format_of("", config.chat_format)
        small_model = config.draft_model
        head = _head_file(small_model, config) if small_model else None
        if head:
            small_model = None
        if config.draft_model is not None or config.rule != "mixer" or config.max_draft == 0:
            config = config.replace(head=False)
        _try_model(config, head)
        if small_model:
            _try_model(config.for_drafter().replace(model=small_model), None)
        tokenizer = open_tokenizer(config.model, config.backend, alone=False, override_kv=config.override_kv)
        small_size = _check_draft_model(small_model, config, tokenizer) if small_model else 0
        with ThreadPoolExecutor(1) as beside:  # indexing takes seconds with a large vocabulary, and so do the weights
            files, general = (config.static, config.dynamic), config.general_corpus
            lookup = beside.submit(Lookup, *files, rule=config.rule, tokenizer=tokenizer, general=general, saves=saves)
            if files != (None, None):
                lookup.result()  # a file that cannot be used is refused before the weights are read
            beside.submit(lambda: (tokenizer.added_tokens, tokenizer.control_tokens))  # the prompter will ask
            small_file = find_gguf(small_model) if small_model and config.backend == "llama.cpp" else None
            opened, small = open_backend(config, tokenizer.size, head, small_file), None
        if small_model:
            size = {"n_ctx": opened.backend.n_ctx, "slots": opened.backend.slots}
            small = open_backend(config.for_drafter().replace(model=small_model, **size), small_size)
        return cls(config, opened, tokenizer, lookup.result(), small.backend if small else None)

    def with_model_sampling(self, options: GenerateOptions) -> GenerateOptions:
        """Fill in what the model's file advises, except its temperature: only the server samples unasked."""
        return options.with_defaults(GenerateOptions.of(self.model_sampling).replace(temperature=0.0))

    def prepare(self, request: ChatRequest) -> Completion:
        return self.prompter.prepare(request, self.lookup)

    def submit(self, request: ChatRequest | Completion, delivery: Delivery = Delivery()) -> Handle:
        """Preparing a request checks it and is slow, so a caller may do that first, or on another thread."""
        return Handle(self.scheduler, self.prepare(request) if isinstance(request, ChatRequest) else request, delivery)

    def in_order(self, submitted: Iterable[tuple[T, Sequence[Handle]]]) -> Iterator[T]:
        """Yield each item once its requests have ended. Items are drawn just early enough to keep every slot busy."""
        items, pending = iter(submitted), deque[tuple[T, Sequence[Handle]]]()
        try:
            while True:
                running = [handle.ended for _, handles in pending for handle in handles if not handle.ended.done()]
                has_room = len(running) < 2 * self.scheduler.slots and len(pending) < _MOST_AHEAD
                if pending and all(handle.ended.done() for handle in pending[0][1]):
                    yield pending.popleft()[0]
                elif has_room and (item := next(items, None)):
                    pending.append(item)
                elif pending:
                    wait(running, return_when=FIRST_COMPLETED)
                else:
                    return
        finally:
            for handle in (handle for _, handles in pending for handle in handles):
                handle.cancel()

    def spans(self, steps: Iterable[Step]) -> Iterator[tuple[str, str]]:
        """Yield each token's text and source. A character that spans tokens goes with the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return ((decoder.decode(self.tokenizer.pieces[step.token]), step.source) for step in steps)

    def close(self) -> None:
        with self._closing:
            if not self._closed:
                self.scheduler.close()
                self._closed = True
                save_costs(self.decoder.planner.costs, self.decoder.backend, self.opened.width)
                self.decoder.prompts.close()
                self.decoder.backend.close()
                if self.draft_model:
                    save_costs(self.draft_model.costs, self.draft_model.backend)
                    self.draft_model.backend.close()
                self.lookup.save()


def _prompt_cache(opened: Opened, costs: CostModel, config: EngineConfig, ram: float) -> PromptCache:
    files, aligned = None, bool(opened.padding and opened.padding.aligns_prefill)
    if config.cache_dir is not None:
        may_round_differently = opened.exact_rows or aligned
        if not opened.backend.state_identity or may_round_differently:
            cause = "--exact here cannot trust saved roundings" if may_round_differently else "it is for llama.cpp only"
            raise EchodraftError(f"A folder for the prompt cache (--cache-dir) cannot be used: {cause}.")
        files = PromptFiles(config.cache_dir, config.cache_dir_size << 20, opened.backend.state_identity)
    return PromptCache(opened.backend, costs, ram, files, aligned=aligned)


def _try_model(config: EngineConfig, head: Path | None) -> None:
    if config.backend == "llama.cpp":
        from echodraft.backends.llama.trial_load import try_model

        try_model(find_gguf(config.model, head=config.head), config, head or config.head)


def _head_file(draft_model: PathLike, target: EngineConfig) -> Path | None:
    """Return the file that -md names, if it is a draft head's."""
    if target.backend != "llama.cpp":
        return None
    from echodraft.backends.llama.header import read_header
    from echodraft.backends.llama.heads.opening import is_head

    path = find_gguf(draft_model)
    return path if is_head(read_header(path)) else None


def _check_draft_model(model: PathLike, target: EngineConfig, tokenizer: Tokenizer) -> int:
    """Return the size of its vocabulary."""
    own = open_tokenizer(model, target.backend, alone=False)
    if own.fingerprint != tokenizer.fingerprint:
        raise EchodraftError(
            f"The draft model {model} has another vocabulary than {target.model} ({own.size:,} tokens and "
            f"{tokenizer.size:,}). Choose a smaller model of the same family."
        )
    return own.size
