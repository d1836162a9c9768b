"""The two ways to guess: the calibrated mixer, and llama.cpp's three-tier rule."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from echodraft import _core
from echodraft.drafting.draft import SOURCES
from echodraft.drafting.ngram_files.cache import CLASSIC_ORDERS, Cache, StoredOutput

RULES = ("mixer", "classic")
HISTORY_TOKENS = 1 << 20  # when the history is full, its older half goes
CLASSIC_NGRAMS = 1 << 22  # when the classic rule's dynamic counts pass this, they start again
_ALWAYS_WORTH_IT = 1e9
_Columns = tuple[list[int], list[float], list[float], list[int], float, list[int]]  # those of a Draft


class KnownNoise(NamedTuple):
    """The sampler's noise for the tokens to come."""

    key: int
    temperature: float
    position: int  # of the next token, in the output


class RuleRequest(Protocol):
    def draft(self, cost: _core.CostCurve, limit: int, /) -> list[int]: ...

    def propose(self, cost: _core.CostCurve, limit: int, forced: Sequence[int], tree_limit: int, /) -> _Columns: ...

    def extend(self, tokens: Iterable[int], /) -> list[int]: ...

    def set_noise(self, key: int, temperature: float, position: int, /) -> None: ...

    def add_draft_logits(
        self, guessed: Sequence[int], logits: NDArray[np.float32], tokens: NDArray[np.int32] | None, /
    ) -> None: ...

    def add_runners_up(self, behind: int, guessed: Sequence[int], logits: NDArray[np.float32], /) -> None: ...

    def share_runners_up(self) -> None: ...


class Rule(Protocol):
    def start(
        self, prompt: list[int], prediction: Iterable[int], references: Sequence[Sequence[int]]
    ) -> RuleRequest: ...

    def remember(self, text: StoredOutput) -> None: ...

    def replay(self, cost: _core.CostCurve, chunk: StoredOutput) -> _core.ReplayResult:
        """Draft through a known text in native code, and then remember it."""


class MixerRule:
    def __init__(
        self,
        static: Cache,
        dynamic: Cache,
        kinds: bytes = b"",
        general: _core.GeneralCorpus | None = None,
        without: Sequence[str] = (),
    ) -> None:
        tables = [table.native(static.token_limit) for table in static.tables]
        tables += [table.native(dynamic.token_limit) for table in dynamic.tables]
        muted = sum(1 << SOURCES.index(name) for name in without)
        self._memory = _core.Memory(tuple(tables), kinds, HISTORY_TOKENS, muted, general)
        for text in dynamic.texts:
            self.remember(text)

    def start(self, prompt: list[int], prediction: Iterable[int], references: Sequence[Sequence[int]]) -> RuleRequest:
        return _core.DraftSequence(self._memory, prompt, prediction, list(references))

    def remember(self, text: StoredOutput) -> None:
        self._memory.remember(text.tokens, text.lead)

    def replay(self, cost: _core.CostCurve, chunk: StoredOutput) -> _core.ReplayResult:
        result = _core.DraftSequence(self._memory, (), (), []).replay(cost, chunk.tokens)
        self.remember(chunk)
        return result


class ClassicRule:
    """Like llama.cpp, it drafts whatever passes its thresholds, whatever that costs."""

    def __init__(self, static: Cache, dynamic: Cache) -> None:
        pairs = [table.native(static.token_limit) for table in static.tables if table.order == 2]
        self._memory = _core.ClassicMemory(pairs[0] if pairs else None)
        self._replayer = _core.ClassicSequence(self._memory)
        for part in dynamic.counts():
            if part.order in CLASSIC_ORDERS:
                self._memory.add_counts(part.order, part.grams(), part.counts)
        for text in dynamic.texts:
            self._memory.remember(text.tokens, text.lead)

    def start(self, prompt: list[int], prediction: Iterable[int], references: Sequence[Sequence[int]]) -> RuleRequest:
        request = _ClassicRequest(_core.ClassicSequence(self._memory))
        request.extend(prediction)
        request.extend(prompt)
        return request

    def remember(self, text: StoredOutput) -> None:
        self._memory.forget_beyond(CLASSIC_NGRAMS)
        self._memory.remember(text.tokens, text.lead)

    def replay(self, cost: _core.CostCurve, chunk: StoredOutput) -> _core.ReplayResult:
        result = self._replayer.replay(chunk.tokens, cost.longest)
        self._memory.remember(chunk.tokens, chunk.lead)
        return result


class _ClassicRequest:
    """The classic rule counts tokens, and has no use for logits or noise."""

    def __init__(self, native: _core.ClassicSequence) -> None:
        self._native = native

    def draft(self, cost: _core.CostCurve, limit: int, /) -> list[int]:
        return self._native.draft(min(limit, cost.longest))

    def propose(self, cost: _core.CostCurve, limit: int, forced: Sequence[int], tree_limit: int, /) -> _Columns:
        tokens = list(forced[:limit]) or self.draft(cost, limit)
        return tokens, [1.0] * len(tokens), [_ALWAYS_WORTH_IT] * len(tokens), [0] * len(tokens), 0.0, []

    def extend(self, tokens: Iterable[int], /) -> list[int]:
        return self._native.extend(tokens)

    def set_noise(self, key: int, temperature: float, position: int, /) -> None:
        pass

    def add_draft_logits(
        self, guessed: Sequence[int], logits: NDArray[np.float32], tokens: NDArray[np.int32] | None, /
    ) -> None:
        pass

    def add_runners_up(self, behind: int, guessed: Sequence[int], logits: NDArray[np.float32], /) -> None:
        pass

    def share_runners_up(self) -> None:
        pass
