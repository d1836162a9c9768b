"""A loaded model's parts, wired together for the library, the commands and the server."""

import codecs
import math
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from echodraft.backends.machine import dismiss_workers, free_memory
from echodraft.backends.opening import Opened, Setup, open_backend
from echodraft.chat.completion import Completion
from echodraft.chat.events import Event
from echodraft.chat.prompter import ChatSettings, Prompter
from echodraft.chat.request import ChatRequest
from echodraft.decoding.backend import Backend
from echodraft.decoding.calibration import load_costs, save_costs, warm_up
from echodraft.decoding.draft_head import DraftHead
from echodraft.decoding.draft_model import DraftModel
from echodraft.decoding.generation import Step
from echodraft.decoding.loop import Decoder
from echodraft.decoding.prompt_cache import CacheSettings, PromptCache
from echodraft.decoding.prompt_files import PromptFiles
from echodraft.decoding.scheduler import Scheduler
from echodraft.defaults import CACHE_RAM_MIB, LONGEST_DRAFT, longest_draft
from echodraft.drafting.advised import AdvisedProposer, Adviser
from echodraft.drafting.cost import CostModel
from echodraft.drafting.likely_tokens import LikelyTokens
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.planner import Planner
from echodraft.drafting.proposer import LookupProposer, Proposer
from echodraft.errors import EchodraftError
from echodraft.files import PathLike
from echodraft.models.finding import find_gguf
from echodraft.models.tokenizers import open_tokenizer
from echodraft.tokenizer import Tokenizer


class Runtime:
    def __init__(
        self,
        opened: Opened,
        tokenizer: Tokenizer,
        lookup: Lookup,
        longest: int = LONGEST_DRAFT,
        draft_model: Backend | None = None,
        chat: ChatSettings = ChatSettings(),
        cache: CacheSettings = CacheSettings(),
    ) -> None:
        backend = opened.backend
        planner = Planner(load_costs(backend, tokenizer.size), longest, rewinds=backend.rewinds)
        self.tokenizer = tokenizer
        self.lookup = lookup
        self.opened = opened
        self.prompter = Prompter(tokenizer, backend.n_ctx, chat)
        self.draft_model = (
            DraftModel(draft_model, load_costs(draft_model, draft_model.vocabulary_size)) if draft_model else None
        )
        prompts = _prompt_cache(opened, planner.costs, cache)
        self.adviser: Adviser | None = self.draft_model
        if backend.head:
            self.adviser = DraftHead(backend.head, LikelyTokens(tokenizer))
            warm_up(backend)
        proposer: Proposer = (
            AdvisedProposer(LookupProposer(), self.adviser, planner.costs) if self.adviser else LookupProposer()
        )
        self.decoder = Decoder(backend, proposer, planner, tokenizer.size, opened.exact_rows, prompts)
        self.scheduler = Scheduler(self.decoder)
        self._closing = threading.Lock()
        self._closed = False
        dismiss_workers()  # from here on, the scheduler's thread runs the model

    @classmethod
    def open(
        cls,
        setup: Setup,
        *,
        static: PathLike | None = None,
        dynamic: PathLike | None = None,
        rule: str = "mixer",
        longest: int | None = None,
        general: bool = True,
        draft_model: PathLike | None = None,
        chat: ChatSettings = ChatSettings(),
        cache: CacheSettings = CacheSettings(),
        saves: bool = True,
    ) -> "Runtime":
        tokenizer = open_tokenizer(setup.model, setup.backend, alone=False)
        lookup = Lookup(static, dynamic, rule=rule, tokenizer=tokenizer, general=general, saves=saves)
        if draft_model is not None and rule != "mixer":
            raise EchodraftError("A draft model (-md) votes in the mixer, so it cannot go with the classic rule.")
        if draft_model is not None and (head := _head_file(draft_model, setup)):
            setup, draft_model = replace(setup, head=head), None
        elif draft_model is not None or rule != "mixer" or longest == 0:
            setup = replace(setup, head=False)
        small_size = 0 if draft_model is None else _check_draft_model(draft_model, setup, tokenizer)
        opened, small = open_backend(setup, tokenizer.size), None
        if draft_model is not None:  # its rounding cannot change the output
            small = open_backend(
                replace(setup, model=draft_model, n_ctx=opened.backend.n_ctx, exact=False), small_size
            ).backend
        return cls(opened, tokenizer, lookup, longest_draft(rule, longest), small, chat, cache)

    def prepare(self, request: ChatRequest) -> Completion:
        return self.prompter.prepare(request, self.lookup)

    def stream(self, completion: Completion, *, live: bool = True, prefill: bool = False) -> Iterator[list[Event]]:
        """Yield the events of each pass: with `prefill`, of those that only read the prompt too."""
        for update in self.scheduler.run(completion.generation, live=live, follows_prefill=prefill):
            if update.outcome:
                if update.outcome.error:
                    raise update.outcome.error
                self.lookup.save_if_due()
            yield completion.read(update)

    def complete(self, completion: Completion) -> list[Event]:
        (events,) = self.stream(completion, live=False)
        return events

    def spans(self, steps: Iterable[Step]) -> Iterator[tuple[str, str]]:
        """Yield each token's text and source. A character that spans tokens goes with the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return ((decoder.decode(self.tokenizer.pieces[step.token]), step.source) for step in steps)

    def close(self) -> None:
        with self._closing:
            if not self._closed:
                self.scheduler.close()
                self._closed = True
                save_costs(self.decoder.planner.costs, self.decoder.backend)
                self.decoder.prompts.close()
                self.decoder.backend.close()
                if self.draft_model:
                    save_costs(self.draft_model.costs, self.draft_model.backend)
                    self.draft_model.backend.close()
                self.lookup.save()


def _prompt_cache(opened: Opened, costs: CostModel, settings: CacheSettings) -> PromptCache:
    ram = min(CACHE_RAM_MIB << 20, free_memory() // 2) if settings.ram_mib is None else settings.ram_mib << 20
    files = None
    if settings.folder is not None:
        if not opened.backend.state_identity or opened.exact_rows:
            cause = "--exact here reads every prompt afresh" if opened.exact_rows else "it is for llama.cpp only"
            raise EchodraftError(f"A folder for the prompt cache (--cache-dir) cannot be used: {cause}.")
        identities = opened.backend.state_identity, opened.backend.former_identities
        files = PromptFiles(settings.folder, settings.folder_mib << 20, *identities)
    return PromptCache(opened.backend, costs, math.inf if ram < 0 else ram, files)


def _head_file(draft_model: PathLike, target: Setup) -> Path | None:
    """Return the file that -md names, if it is a draft head's."""
    if target.backend != "llama.cpp":
        return None
    from echodraft.backends.heads.opening import is_head
    from echodraft.models.gguf_header import read_header

    path = find_gguf(draft_model)
    return path if is_head(read_header(path)) else None


def _check_draft_model(model: PathLike, target: Setup, tokenizer: Tokenizer) -> int:
    """Return the size of its vocabulary."""
    own = open_tokenizer(model, target.backend, alone=False)
    if own.fingerprint != tokenizer.fingerprint:
        raise EchodraftError(
            f"The draft model {model} has another vocabulary than {target.model} ({own.size:,} tokens and "
            f"{tokenizer.size:,}). Choose a smaller model of the same family."
        )
    return own.size
