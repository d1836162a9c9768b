"""What a back end is: something that runs passes, and holds a sequence of tokens in each of its slots."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.util.errors import EchodraftError

Logits = NDArray[np.float32]
HiddenStates = Mapping[int, NDArray[np.float32]]  # by layer, a row for each token
OUTPUT_STATES = -1  # in place of a layer: what the output matrix is given, with a row for each row of logits
STOCK_TILE = 4  # llama.cpp's own kernels take rows four at a time, and the rest one by one


@dataclass(frozen=True)
class BatchEntry:
    """Rows that continue the sequence in one slot."""

    slot: int
    tokens: Sequence[int]
    outputs: int  # logits are wanted for this many of the last rows
    drafted: int = -1  # this many of the last may be rejected; by default, all the outputs but the first
    # For each row, the earlier row that it follows, and -1 for the first. Only drafted rows branch. None is a chain.
    parents: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.drafted < 0:
            object.__setattr__(self, "drafted", max(self.outputs - 1, 0))

    @property
    def is_chain(self) -> bool:
        return self.parents is None or all(parent == row - 1 for row, parent in enumerate(self.parents))

    def is_path(self, rows: Sequence[int]) -> bool:
        """Tell whether these rows begin with the first, and each follows the one before it."""
        parents = self.parents or range(-1, len(self.tokens) - 1)
        return all(0 <= row < len(parents) and parents[row] == before for before, row in pairwise([-1, *rows]))


@dataclass(frozen=True)
class Batch:
    """All that one pass is given."""

    entries: Sequence[BatchEntry]
    adapter_scales: tuple[float, ...] | None = None  # of the LoRA adapters, if not those that they were loaded with

    @property
    def rows(self) -> int:
        return sum(len(entry.tokens) for entry in self.entries)

    @property
    def outputs(self) -> int:
        return sum(entry.outputs for entry in self.entries)


class Output(NamedTuple):
    """What a pass gives for each entry of its batch."""

    logits: list[Logits]  # valid until the next pass
    hidden: list[HiddenStates]  # of the layers that the back end was asked to expose


@dataclass(frozen=True, eq=False)
class State:
    """A copy of what a slot held. A checkpoint may have only the part that cannot be rewound."""

    length: int
    nbytes: int
    data: Any  # buffers by name, if the back end has a `state_identity`
    checkpoint: bool = False


@dataclass(frozen=True)
class StateIdentity:
    """All that a saved state depends on, in values that JSON keeps. Prompt files hold it, so keys are never renamed."""

    model: dict[str, Any]  # the weights, and the settings that a user chose
    build: dict[str, Any]  # the software and the hardware. Where only these differ, a file's tokens are still good
    # What earlier releases wrote for this model in place of the above: a hash of one of these texts.
    format_1_texts: Sequence[str] = field(default=(), compare=False)


class NoRoom(Exception):
    """The back end could not fit the pass. Its slots must be truncated to their earlier lengths before the next."""


class PassFailed(EchodraftError):
    """The back end failed, through no fault of the requests in the pass."""


class Backend(ABC):
    """It alone decides how long each slot's sequence is. It may keep less than it is asked to, so every method that
    cuts a sequence returns the length that is left.
    """

    vocabulary_size: int
    slots: int  # sequences held at once
    n_ctx: int  # tokens a slot
    max_rows: int  # tokens a pass
    max_outputs: int  # rows of logits a pass
    rewinds: bool  # whether a slot can drop just its last tokens; if not, a rejection means feeding some again
    window: int  # a longer sequence can go far back only to a checkpoint
    max_draft: int  # drafted tokens a sequence
    identity: str  # names the model, settings and machine, for caching measurements
    threads: int  # of the last pass, or 0 if the back end chooses
    tile = 1  # its kernels take this many rows at a time, so that a pass with some left over costs extra
    exact = False  # whether it is batch-invariant: no row's logits depend on the rest of its pass or on earlier passes
    fallback_ops: Sequence[str] = ()  # that our kernels, if they run, leave to ggml, and are not batch-invariant
    max_tree_rows = 0  # of a sequence that is not a chain

    def __init__(self) -> None:
        self._last_passes: dict[int, tuple[int, BatchEntry]] = {}  # each slot's, with its length before that

    def forward(self, batch: Batch) -> Output:
        """Run one pass. Each sequence then has all its rows, until `accept` says which to keep."""
        if not 0 < batch.rows <= self.max_rows:  # llama.cpp would abort the process
            raise EchodraftError(f"A pass takes 1 to {self.max_rows} tokens, not {batch.rows}.")
        if batch.outputs > self.max_outputs:
            raise EchodraftError(f"A pass gives at most {self.max_outputs} rows of logits, not {batch.outputs}.")
        for entry in batch.entries:
            if not entry.is_chain and len(entry.tokens) > self.max_tree_rows:
                raise ValueError(f"This back end runs trees of at most {self.max_tree_rows} rows.")
            self._last_passes[entry.slot] = self.length(entry.slot), entry
        return self._run(batch)

    def accept(self, slot: int, rows: Sequence[int]) -> int:
        """Keep these rows of the slot's last pass, which must be a path from its first, and drop the others."""
        start, entry = self._last_passes[slot]
        if not entry.is_path(rows):
            raise ValueError(f"The rows {rows} are no path through the pass.")
        is_whole = self.length(slot) == start + len(entry.tokens)  # or its window was lost
        if is_whole and rows and rows[-1] >= len(rows):
            self._move_path_to_front(slot, rows)
        return self.truncate(slot, start + len(rows))

    def expose_hidden_states(self, layers: Collection[int]) -> None:
        """Have every later pass give the inputs of these layers. The number of layers stands for the final state."""
        if layers:
            raise ValueError("This back end gives no hidden states.")

    def cache_edge(self, slot: int, length: int) -> int:
        """Return the longest that a slot's sequence can be with attention reading as many cells as at `length`."""
        return length

    @property
    def state_identity(self) -> StateIdentity | None:
        """None if states cannot be written to a file."""
        return None

    @abstractmethod
    def length(self, slot: int) -> int: ...

    @abstractmethod
    def truncate(self, slot: int, length: int) -> int:
        """Keep at most the first `length` tokens of a slot."""

    @abstractmethod
    def state_bytes(self, slot: int, *, checkpoint: bool = False) -> int: ...

    @abstractmethod
    def save(self, slot: int, *, checkpoint: bool = False) -> State: ...

    @abstractmethod
    def restore(self, slot: int, state: State) -> int:
        """If it fails, the slot is left empty. A checkpoint needs its tokens to be in the slot already."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _run(self, batch: Batch) -> Output: ...

    def _move_path_to_front(self, slot: int, rows: Sequence[int]) -> None:
        """Make it as if the slot's last pass had begun with these rows. Only a back end that runs trees needs this."""
        raise NotImplementedError
