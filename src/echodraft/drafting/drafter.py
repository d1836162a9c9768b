"""The drafter, for any engine: it needs token ids only."""

import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import TracebackType

import numpy as np

from echodraft import _core
from echodraft.caches.cache import Cache, Text
from echodraft.caches.dynamic import DynamicFile, read_dynamic
from echodraft.caches.storage import open_cache
from echodraft.drafting.rules import RULES, ClassicRule, Guess, MixerRule, Rule, RuleRequest
from echodraft.errors import EchodraftError
from echodraft.files import PathLike
from echodraft.tokenizer import Tokenizer

LEAD_TOKENS = 16  # of the prompt, kept with each output so that its first tokens have a context


class Drafter:
    """Guesses the next tokens of requests, and learns from them. Threads may share it.

    `cost[k]` is the time of a pass that checks k drafted tokens, in any unit; no draft is longer than
    `len(cost) - 1`. `static` and `dynamic` are cache files, and `dynamic` is kept up to date.
    """

    def __init__(
        self,
        cost: Sequence[float] = (1.0, 1.4, 1.8),
        static: PathLike | None = None,
        dynamic: PathLike | None = None,
        *,
        rule: str = "mixer",
        _tokenizer: Tokenizer | None = None,
        _saves: bool = True,
    ) -> None:
        if rule not in RULES:
            raise EchodraftError(f"rule must be {' or '.join(RULES)}, not {rule!r}.")
        self.cost = cost
        self._file = DynamicFile(dynamic, _tokenizer) if dynamic is not None and _saves else None
        corpus = Cache() if static is None else open_cache(static, _tokenizer).as_corpus()
        earlier = Cache() if dynamic is None else read_dynamic(dynamic, _tokenizer)
        self._new_rule: Callable[[Cache], Rule] = (
            partial(MixerRule, corpus, kinds=_tokenizer.kinds if _tokenizer else b"")
            if rule == "mixer"
            else partial(ClassicRule, corpus)
        )
        self._rule: Rule = self._new_rule(earlier)
        if self._file:
            weakref.finalize(self, self._file.save_or_warn)

    @property
    def cost(self) -> Sequence[float]:
        """The cost curve. Set it again whenever it changes; running requests follow."""
        return self._cost

    @cost.setter
    def cost(self, cost: Sequence[float]) -> None:
        try:
            times = tuple(float(time) for time in cost)
            self._curve = _core.CostCurve(times)
        except (TypeError, ValueError):
            raise EchodraftError(f"cost must list 1 to 1,025 finite times above 0, not {cost!r:.60}.") from None
        self._cost = times

    def start(
        self,
        prompt_tokens: Iterable[int],
        prediction: Iterable[int] | None = None,
        *,
        _references: Sequence[Sequence[int]] = (),
    ) -> "Request":
        """Begin a request. `prediction` is the caller's guess at the output."""
        prompt = prompt_tokens if isinstance(prompt_tokens, list) else _core.token_list(prompt_tokens)
        state = self._rule.start(prompt, () if prediction is None else prediction, _references)
        return Request(self, state, _core.token_list(prompt[-LEAD_TOKENS:]))

    def save(self) -> None:
        """Write the dynamic cache now. It is also written as requests finish, and when the drafter is dropped."""
        if self._file:
            self._file.save()

    def _stranger(self) -> "Drafter":
        """Return a drafter that shares this one's static cache and knows nothing else."""
        other = copy.copy(self)
        other._rule, other._file = self._new_rule(Cache()), None
        return other

    def __enter__(self) -> "Drafter":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self.save()


class Request:
    """One generation. Dropping it without `finish` keeps its output out of the drafter's history."""

    __slots__ = ("_drafter", "_lead", "_state", "_text")

    def __init__(self, drafter: Drafter, state: RuleRequest, lead: list[int]) -> None:
        self._drafter = drafter
        self._state: RuleRequest | None = state
        self._text = lead
        self._lead = len(lead)

    def draft(self, limit: int) -> list[int]:
        """Return the draft of at most `limit` tokens with the most expected tokens per second, which may be none."""
        return self._draft(self._drafter._curve, limit)

    def extend(self, tokens: Iterable[int]) -> None:
        """Record the tokens that were really produced."""
        self._text += (self._state or _finished()).extend(tokens)

    def finish(self) -> None:
        """End the request, so that later ones may draw on its output."""
        state, self._state = self._state, None
        if state and len(self._text) > self._lead:
            text = Text(np.array(self._text, np.int32), self._lead)
            self._drafter._rule.remember(text)
            if self._drafter._file:
                self._drafter._file.add(text)

    def _draft(self, cost: _core.CostCurve, limit: int) -> list[int]:
        return (self._state or _finished()).draft(cost, limit)

    def _guess(self, cost: _core.CostCurve, limit: int, given: Sequence[int] = ()) -> Guess:
        """Return every token that might pay, with its chance, for a caller that chooses the length itself."""
        return Guess(*(self._state or _finished()).guess(cost, limit, given))


def _finished() -> RuleRequest:
    raise EchodraftError("This request has finished. Start a new one.")
