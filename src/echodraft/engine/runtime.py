"""A loaded model's parts, wired together for the library, the commands and the server."""

import codecs
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from typing import NamedTuple, TypeVar

from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.choosing import Opened
from echodraft.backends.sizing import prompt_cache_bytes
from echodraft.chat.completion import Completion
from echodraft.chat.prompter import Prompter
from echodraft.chat.request import ChatRequest
from echodraft.config.engine import EngineConfig
from echodraft.config.request import GenerateOptions
from echodraft.config.sampling import from_model_file
from echodraft.decoding.generation import Step
from echodraft.decoding.loop import Decoder
from echodraft.decoding.prompt_cache.cache import PromptCache
from echodraft.decoding.prompt_cache.files import PromptFiles
from echodraft.decoding.scheduler import Scheduler
from echodraft.decoding.sequences import Sequences
from echodraft.drafting.calibration import save_costs
from echodraft.drafting.cost import CostModel
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.planner import Planner
from echodraft.drafting.source import DraftSource
from echodraft.engine.handle import Delivery, Handle
from echodraft.engine.info import EngineInfo
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError
from echodraft.util.machine import dismiss_workers

T = TypeVar("T")
_TIMED_PASSES = 9
_MOST_AHEAD = 256  # answers that may wait for an earlier one to end


class Tenant(NamedTuple):
    """Whose request it is. No tenant's prompts or answers make another's faster."""

    tag: str | None  # names it in the prompt cache and in file names
    lookup: Lookup  # with its history


class Runtime:
    """Get one from `load_runtime`."""

    def __init__(
        self,
        config: EngineConfig,
        opened: Opened,
        tokenizer: Tokenizer,
        lookup: Lookup,
        costs: CostModel,
        sources: Sequence[DraftSource] = (),
        load_seconds: Mapping[str, float] = {},
        *,
        could_learn: bool = False,
    ) -> None:
        backend = opened.backend
        self.config, self.tokenizer, self.lookup = config, tokenizer, lookup
        self.model_sampling = from_model_file(tokenizer.advised_sampling)
        self.prompter = Prompter(tokenizer, backend.n_ctx, config.chat_template, config.chat_format)
        sequences = Sequences(backend, sources)
        prompts = _prompt_cache(sequences, opened, costs, config)
        self.info = _info(opened, sources, prompts, load_seconds, could_learn)
        self.decoder = Decoder(
            sequences,
            Planner(costs, config.longest_draft, rewinds=backend.rewinds),
            tokenizer.size,
            prompts,
            exact_rows=opened.exact_rows,
            padding=opened.padding,
        )
        self.scheduler = Scheduler(self.decoder)
        self._closing = threading.Lock()
        self._closed = False
        dismiss_workers()  # from here on, the scheduler's thread runs the model

    def with_model_sampling(self, options: GenerateOptions) -> GenerateOptions:
        """Fill in what the model's file advises, except its temperature: only the server samples unasked."""
        return options.with_defaults(GenerateOptions.of(self.model_sampling).replace(temperature=0.0))

    def prepare(self, request: ChatRequest, tenant: Tenant | None = None) -> Completion:
        """Check a request and tokenise it. With no `tenant`, it is the engine's own user's."""
        tag, lookup = tenant or Tenant(None, self.lookup)
        return self.prompter.prepare(request, lookup, tag)

    def submit(
        self, request: ChatRequest | Completion, tenant: Tenant | None = None, *, delivery: Delivery = Delivery()
    ) -> Handle:
        """Preparing is slow, so a caller may do that first, or on another thread. A `Completion` has its tenant."""
        completion = self.prepare(request, tenant) if isinstance(request, ChatRequest) else request
        return Handle(self.scheduler, completion, delivery)

    def plain_pass_seconds(self) -> float:
        """Time a pass with no drafts in which every slot decodes. Call this before any request."""
        backend, rows = self.decoder.backend, max(self.info.width // self.info.slots, 1)
        batch = Batch([BatchEntry(slot, [0] * rows, 1) for slot in range(backend.slots)])
        times = []
        for _ in range(min(_TIMED_PASSES, backend.n_ctx // rows)):
            started = time.perf_counter()
            backend.forward(batch)
            times.append(time.perf_counter() - started)
        for slot in range(backend.slots):
            backend.truncate(slot, 0)
        dismiss_workers()
        return statistics.median(times)

    def save_prompts(self) -> None:
        """Write the prompt cache to its folder, and free it. The scheduler must be closed."""
        self.decoder.prompts.close()

    def in_order(self, submitted: Iterable[tuple[T, Sequence[Handle]]]) -> Iterator[T]:
        """Yield each item once its requests have ended. Items are drawn just early enough to keep every slot busy."""
        items = iter(submitted)
        pending = deque[tuple[T, Sequence[Handle]]]()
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
                save_costs(self.decoder.planner.costs, self.decoder.backend, self.info.width)
                self.save_prompts()
                for source in self.decoder.sequences.sources:
                    source.close()
                self.decoder.backend.close()
                self.lookup.save()


def _info(
    opened: Opened,
    sources: Sequence[DraftSource],
    prompts: PromptCache,
    load_seconds: Mapping[str, float],
    could_learn: bool,
) -> EngineInfo:
    heads = [source.name for source in sources if source.is_head]
    return EngineInfo(
        n_ctx=opened.backend.n_ctx,
        slots=opened.backend.slots,
        threads=opened.backend.threads,
        kernels=opened.kernels,
        own_kernels=opened.own_kernels,
        fallback_ops=opened.backend.fallback_ops,
        exact=opened.exact,
        promise=opened.stated_promise,
        width=opened.width,
        head=heads[0] if heads else None,
        could_learn=could_learn,
        draft_sources=[source.name for source in sources],
        prompt_cache=prompts.summary(),
        load_seconds=load_seconds,
    )


def _prompt_cache(sequences: Sequences, opened: Opened, costs: CostModel, config: EngineConfig) -> PromptCache:
    aligned = bool(opened.padding and opened.padding.aligns_prefill)
    files = None
    if config.cache_dir is not None:
        refusal = "A folder for the prompt cache (--cache-dir) cannot be used"
        if opened.exact_rows or aligned:
            raise EchodraftError(f"{refusal}: --exact here cannot trust saved roundings.")
        if not opened.backend.state_identity:
            raise EchodraftError(f"{refusal}: it is for llama.cpp only.")
        files = PromptFiles(config.cache_dir, config.cache_dir_size << 20, opened.backend.state_identity)
    ram = prompt_cache_bytes(config, [opened.backend, *sequences.sources])
    return PromptCache(sequences, costs, ram, files, aligned=aligned)
