"""A draft model for llama-cpp-python: `Llama(path, draft_model=DraftModel(), logits_all=True)`."""

import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.base import STOCK_TILE
from echodraft.config.engine import LONGEST_DRAFT
from echodraft.drafting.cost import CostModel
from echodraft.drafting.lookup import LookupRequest
from echodraft.drafting.planner import Planner
from echodraft.integrations._guard import Guard, known_prefix, require
from echodraft.integrations._host import host_lookup, host_tokenizer
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import PathLike

__all__ = ["DraftModel", "own_kernels"]


@contextmanager
def own_kernels() -> Iterator[None]:
    """Give echodraft's CPU kernels to each `Llama` that this thread makes inside the block, for as long as it lives."""
    from echodraft.backends.llama.kernels import enabled_for_thread, instruction_set

    chosen = instruction_set()
    with enabled_for_thread(chosen, keeps_packed=True) if chosen else nullcontext():
        yield


class DraftModel:
    """Give each `Llama` its own. It learns the cost of a pass from the time between its calls."""

    def __init__(self, static: PathLike | None = None, dynamic: PathLike | None = None) -> None:
        require("llama-cpp-python", None, "0.3.38", "0.4")
        self._guard = Guard()
        self._caches = (static, dynamic)
        self._tracker: _RequestTracker | None = None

    def __call__(self, input_ids: NDArray[np.intc], /, **kwargs: Any) -> NDArray[np.intc]:
        if not self._tracker and not self._guard.failed:  # the hook is not told its model, but it is the caller
            llama = sys._getframe(1).f_locals.get("self")
            self._tracker = self._guard.run(lambda: self._make_tracker(llama))
            if self._tracker:  # nor is it told that a request has ended, so the last one ends with it
                weakref.finalize(self, self._tracker.finish)
        tracker = self._tracker
        draft = self._guard.run(lambda: tracker.draft(np.asarray(input_ids, np.int32))) if tracker else None
        return np.array(draft or [], np.intc)

    def _make_tracker(self, llama: object) -> "_RequestTracker":
        if getattr(llama, "_is_recurrent", False) or getattr(llama, "_is_hybrid", False):
            raise EchodraftError("Llama cannot take a draft back from a hybrid or recurrent model. echodraft.load can.")
        return _RequestTracker(host_tokenizer(getattr(llama, "model_path", None), "llama.cpp"), *self._caches)


class _RequestTracker:
    """Works out from each call's tokens whether the last request goes on or a new one has begun."""

    def __init__(self, tokenizer: Tokenizer | None, static: PathLike | None, dynamic: PathLike | None) -> None:
        self._lookup = host_lookup(tokenizer, static, dynamic)
        self._planner = Planner(CostModel(STOCK_TILE), LONGEST_DRAFT)
        self._request: LookupRequest | None = None
        self._history = b""
        self._sent = 0
        self._sent_at = 0.0
        self._price = 0.0  # of the last draft's rows, in passes
        self._passes_ahead = 0.0
        self._highest = tokenizer.size - 1 if tokenizer else 0  # one id beyond the vocabulary would fail the request

    def draft(self, tokens: NDArray[np.int32]) -> list[int]:
        elapsed = time.perf_counter() - self._sent_at
        if not len(tokens):
            return []
        history = tokens.tobytes()
        known = len(self._history) // tokens.itemsize
        grew_by_one_pass = 0 < len(tokens) - known <= self._sent + 1
        if self._request and grew_by_one_pass and history.startswith(self._history):
            self._planner.costs.observe(1 + self._sent, known, elapsed)
            self._passes_ahead += len(tokens) - known - 1 - self._price
        else:  # the first call of a request comes after its first token
            self.finish()
            known = len(tokens) - 1
            self._passes_ahead = 0.0
            self._request = self._lookup.start(tokens[:known].tolist())
            self._highest = max(self._highest, int(tokens.max()))
        produced = tokens[known:].tolist()
        self._request.extend(produced)
        self._highest = max(self._highest, *produced)
        plan = self._planner.plan(LONGEST_DRAFT, len(tokens))
        (chosen,) = plan.cut([self._request.propose(plan.curve, LONGEST_DRAFT)], self._passes_ahead)
        draft = known_prefix(chosen.tokens, self._highest + 1)
        self._history = history
        self._sent = len(draft)
        self._sent_at = time.perf_counter()
        self._price = plan.price(len(draft))
        return draft

    def finish(self) -> None:
        if self._request:
            self._request.finish()
            self._request = None
            self._lookup.save_if_due()
