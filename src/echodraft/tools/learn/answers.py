"""The model's answers, with what it knew at each token, kept on disk so that a run can go on."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from echodraft.util.writing import replacing

MOST_BYTES = 3 << 29  # on disk, and in memory while fitting. Past this, the oldest answers make room
_HELD_OUT, _LEARNED_FROM = "held-out", "answer"
_CUT = ".cut"


class Answer(NamedTuple):
    """All but the first two have a row for each token of the output."""

    prompt: NDArray[np.int32]
    noise_key: NDArray[np.uint64]  # of the sampler, alone in its array
    output: NDArray[np.int32]
    states: NDArray[np.float16]  # from which the token was chosen
    top_tokens: NDArray[np.int32]  # the likeliest in its place
    top_logits: NDArray[np.float32]  # theirs; minus infinity where there are fewer


class AnswerFolder:
    """An answer is known by its number, from which its prompt and its seed follow."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes = {_number(path): path.stat().st_size for path in self._paths(held_out=False)}  # in bytes

    def next_number(self) -> int:
        return max(self._sizes, default=-1) + 1

    def has_whole_held_out(self, number: int) -> bool:
        path = self._path(number, held_out=True)
        return path.exists() and not path.with_suffix(_CUT).exists()

    def add(self, number: int, answer: Answer, *, held_out: bool, was_cut: bool) -> None:
        """A held-out answer that the end of a run cut short is marked, so that the next run writes it whole."""
        path = self._path(number, held_out=held_out)
        with replacing(path, 0o600) as scratch:
            scratch.write_bytes(safetensors.numpy.save(answer._asdict()))
        if held_out and was_cut:
            path.with_suffix(_CUT).touch()
        else:
            path.with_suffix(_CUT).unlink(missing_ok=True)
        if not held_out:
            self._sizes[number] = path.stat().st_size
            self._make_room()

    def read(self, *, held_out: bool) -> Iterator[Answer]:
        """A damaged file is left out, since it is only one answer of many."""
        for path in self._paths(held_out=held_out):
            with suppress(SafetensorError, TypeError):
                yield Answer(**safetensors.numpy.load(path.read_bytes()))

    def _make_room(self) -> None:
        while sum(self._sizes.values()) > MOST_BYTES:
            oldest = min(self._sizes)
            self._path(oldest, held_out=False).unlink(missing_ok=True)
            del self._sizes[oldest]

    def _paths(self, *, held_out: bool) -> list[Path]:
        return sorted(self._folder.glob(f"{_HELD_OUT if held_out else _LEARNED_FROM}-*.safetensors"), key=_number)

    def _path(self, number: int, *, held_out: bool) -> Path:
        return self._folder / f"{_HELD_OUT if held_out else _LEARNED_FROM}-{number}.safetensors"


def _number(path: Path) -> int:
    return int(path.stem.rpartition("-")[2])
