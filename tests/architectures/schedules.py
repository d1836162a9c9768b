"""Ways to feed a back end the same texts. Each yields rows of logits, beside those that a lone run gave."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama.backend import LlamaBackend

LENGTH = 290  # past the first 256 cells of a cache, where llama.cpp's graphs grow and a sliding window wraps
SLOTS = 3
Rows = Iterator[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Text:
    tokens: list[int]
    logits: np.ndarray

    def feed(self, slot: int, start: int, end: int, wrong: int = 0) -> BatchEntry:
        """With `wrong` tokens after them, all the tokens but the first are drafts. Otherwise half get logits."""
        tokens = self.tokens[start:end] + [token + 1 for token in self.tokens[end : end + wrong]]
        if wrong:
            return BatchEntry(slot, tokens, len(tokens))
        return BatchEntry(slot, tokens, (len(tokens) + 1) // 2, 0)


def whole(backend: LlamaBackend, tokens: list[int]) -> np.ndarray:
    backend.truncate(0, 0)
    pieces = [tokens[start : start + backend.max_rows] for start in range(0, len(tokens), backend.max_rows)]
    return np.concatenate(
        [backend.forward(Batch([BatchEntry(0, piece, len(piece), 0)])).logits[0].copy() for piece in pieces]
    )


def _run(backend: LlamaBackend, *parts: tuple[Text, int, int, int, int]) -> Rows:
    """Run one pass, and reject its wrong drafts. A part is a text, a slot, a start, an end and how many are wrong."""
    results = backend.forward(Batch([text.feed(*rest) for text, *rest in parts])).logits
    for (text, _, _, end, wrong), logits in zip(parts, results, strict=True):
        right = len(logits) - wrong
        yield logits[:right].copy(), text.logits[end - right : end]
    kept = [backend.truncate(slot, end) for _, slot, _, end, _ in parts]
    for (text, slot, start, end, _), held in zip(parts, kept, strict=True):
        if held < start and len(parts) == 1:
            raise ValueError(f"a rejection at {end} lost the tokens after {held}")
        _prefill(backend, text, slot, held, end)  # as the decoding loop does where a state could not be cut


def _prefill(backend: LlamaBackend, text: Text, slot: int, start: int, end: int) -> None:
    for first in range(start, end, backend.max_rows):
        backend.forward(Batch([BatchEntry(slot, text.tokens[first : min(first + backend.max_rows, end)], 0)]))


def unsplit(backend: LlamaBackend, texts: Sequence[Text]) -> Rows:
    yield whole(backend, texts[0].tokens), texts[0].logits


def split(backend: LlamaBackend, texts: Sequence[Text]) -> Rows:
    for start, end in pairwise([0, 1, 2, 5, 22, 23, 90, 255, 256, 257, 259, LENGTH]):
        yield from _run(backend, (texts[0], backend.slots - 1, start, end, 0))


def drafted(backend: LlamaBackend, texts: Sequence[Text]) -> Rows:
    _prefill(backend, texts[0], 0, 0, 245)
    start = 245
    for right, wrong in ((1, 3), (3, 1), (1, 0), (2, 5), (1, 7), (7, 1), (2, 2), (4, 0)):
        yield from _run(backend, (texts[0], 0, start, start + right, wrong))
        start += right


def restored(backend: LlamaBackend, texts: Sequence[Text]) -> Rows:
    text, other = texts
    last = backend.slots - 1
    _prefill(backend, text, 0, 0, 70)
    yield from _run(backend, (text, 0, 70, 73, 2))
    state = backend.save(0)
    checkpoint = backend.save(0, checkpoint=True)
    _prefill(backend, other, 0, 73, 110)
    for slot, saved in ((0, checkpoint), (last, state), (0, state)):
        held = backend.restore(slot, saved)
        if held != 73:
            raise ValueError(f"{held} of 73 tokens came back from a {'checkpoint' if saved.checkpoint else 'state'}")
        yield from _run(backend, (text, slot, 73, 74, 0))
        yield from _run(backend, (text, slot, 74, 90, 0))
    yield from _run(backend, (text, 0, 90, 100, 0))
    _prefill(backend, text, 0, backend.truncate(0, 81), 81)  # a cut into tokens that were no drafts
    yield from _run(backend, (text, 0, 81, 100, 0))


def shared(backend: LlamaBackend, texts: Sequence[Text]) -> Rows:
    # For each pass and slot, the right tokens and the wrong ones.
    passes = [
        {1: (9, 0), 2: (70, 0)},
        {0: (40, 0), 1: (40, 0), 2: (40, 0)},
        {0: (1, 0), 1: (1, 0), 2: (1, 0)},
        {0: (2, 2), 1: (1, 3), 2: (3, 1)},
        {0: (1, 0), 1: (2, 1)},
        {0: (2, 1), 1: (1, 0), 2: (1, 0)},
        {0: (3, 4), 2: (100, 0)},
        {2: (5, 0), 1: (5, 0), 0: (5, 0)},
        {0: (12, 0), 1: (1, 0), 2: (2, 2)},
    ]
    lengths = [0] * backend.slots
    for sizes in passes:
        parts = []
        for slot, (right, wrong) in sizes.items():
            if slot < backend.slots:
                parts.append((texts[slot % len(texts)], slot, lengths[slot], lengths[slot] + right, wrong))
                lengths[slot] += right
        if parts:
            yield from _run(backend, *parts)


def trees(backend: LlamaBackend, texts: Sequence[Text]) -> Rows:
    """The right tokens take each path of a tree in turn, and all other rows are wrong."""
    text, parents, start = texts[0], [-1, 0, 0, 1, 2, 2, 5], 243
    _prefill(backend, text, 0, 0, start)
    yield from _run(backend, (text, 0, start, start + 1, 0))
    if backend.max_tree_rows < len(parents):
        return
    for path in ([0, 2], [0, 2, 5, 6], [0], [0, 1, 3], [0, 2, 4], [0, 1], [0, 2, 5]):
        start = backend.length(0)
        tokens = [token + 1 for token in text.tokens[start : start + len(parents)]]
        for depth, row in enumerate(path):
            tokens[row] = text.tokens[start + depth]
        (logits,) = backend.forward(Batch([BatchEntry(0, tokens, len(tokens), parents=parents)])).logits
        yield logits[path], text.logits[start : start + len(path)]
        backend.accept(0, path)
    yield from _run(backend, (text, 0, backend.length(0), LENGTH, 0))


Schedule = Callable[[LlamaBackend, Sequence[Text]], Rows]
SCHEDULES: Sequence[Schedule] = (unsplit, split, drafted, restored, shared, trees)
