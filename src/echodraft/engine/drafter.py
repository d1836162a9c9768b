"""The public drafter, for any engine: prompt lookup under a cost curve that the caller gives."""

from collections.abc import Callable, Iterable, Sequence
from types import TracebackType

from echodraft import _core
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.drafting.lookup import Lookup, LookupRequest
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import PathLike


class Drafter:
    """Guesses the next tokens of requests, and learns from them. Threads may share it.

    `cost[k]` is the time of a pass that checks k drafted tokens, in any unit; no draft is longer than
    `len(cost) - 1`. `static` and `dynamic` are cache files, and `dynamic` is kept up to date. `model`
    gives it that model's tokenizer, and with it the general corpus; no weights are loaded.

    >>> request = echodraft.Drafter(cost=[1.0, 1.4, 1.8]).start(range(100))
    >>> request.extend(range(20))
    >>> request.draft(8)
    [20, 21]
    """

    def __init__(
        self,
        cost: Sequence[float] = (1.0, 1.4, 1.8),
        static: PathLike | None = None,
        dynamic: PathLike | None = None,
        *,
        rule: str = "mixer",
        model: PathLike | None = None,
    ) -> None:
        self.cost = cost
        self._lookup = Lookup(static, dynamic, rule=rule, tokenizer=None if model is None else open_tokenizer(model))

    @property
    def cost(self) -> Sequence[float]:
        """The cost curve. Set it again whenever it changes; running requests follow."""
        return self._cost

    @cost.setter
    def cost(self, cost: Sequence[float]) -> None:
        self._curve = checked_curve(cost)
        self._cost = tuple(self._curve.times)

    def start(self, prompt_tokens: Iterable[int], prediction: Iterable[int] | None = None) -> "Request":
        """Begin a request. `prediction` is the caller's guess at the output."""
        return Request(self._lookup.start(prompt_tokens, prediction), lambda: self._curve)

    def save(self) -> None:
        """Write the dynamic cache now. It is also written as requests finish, and when the drafter is dropped."""
        self._lookup.save()

    def __enter__(self) -> "Drafter":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self.save()


class Request:
    """One generation. Dropping it without `finish` keeps its output out of the drafter's history."""

    __slots__ = ("_curve", "_request")

    def __init__(self, request: LookupRequest, curve: Callable[[], _core.CostCurve]) -> None:
        self._request = request
        self._curve = curve

    def draft(self, limit: int) -> list[int]:
        """Return the draft of at most `limit` tokens with the most expected tokens per second, which may be none."""
        return self._request.draft(self._curve(), limit)

    def extend(self, tokens: Iterable[int]) -> None:
        """Record the tokens that were really produced."""
        self._request.extend(tokens)

    def finish(self) -> None:
        """End the request, so that later ones may draw on its output."""
        self._request.finish()
        self._request.lookup.save_if_due()


def checked_curve(cost: Sequence[float]) -> _core.CostCurve:
    try:
        return _core.CostCurve([float(time) for time in cost])
    except (TypeError, ValueError):
        raise EchodraftError(f"cost must list 1 to 1,025 finite times above 0, not {cost!r:.60}.") from None
