"""What the decoding loop needs from an engine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from echodraft.util.errors import EchodraftError

Logits = NDArray[np.float32]
STOCK_TILE = 4  # llama.cpp's own kernels take rows four at a time, and the rest one by one


@dataclass(frozen=True)
class BatchEntry:
    """Tokens to append to the sequence in one slot."""

    slot: int
    tokens: Sequence[int]
    outputs: int  # logits are wanted for this many of the last tokens
    drafted: int = -1  # this many of the last may be taken back; by default, all the outputs but the first

    def __post_init__(self) -> None:
        if self.drafted < 0:
            object.__setattr__(self, "drafted", max(self.outputs - 1, 0))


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
    """The engine could not fit the pass. Its slots must be truncated to their earlier lengths before the next."""


class PassFailed(EchodraftError):
    """The engine failed, through no fault of the requests in the pass."""


class DraftLogits(NamedTuple):
    logits: Logits
    tokens: NDArray[np.int32] | None  # those that were scored; None for the whole vocabulary


class Head(Protocol):
    """A draft head. Its back end keeps it in step with each slot, through passes, truncations and saved states."""

    name: str
    depth: int  # the most tokens that it guesses for one pass

    @property
    def step_seconds(self) -> float: ...

    def forget_timings(self) -> None: ...

    def set_common_tokens(self, ranked: Iterable[int]) -> None:
        """Give it tokens, the commonest first. It may score only the first so many, and those that are noted."""

    def note_tokens(self, slot: int, tokens: Iterable[int], *, forget: bool = False) -> None: ...

    def step(self, steps: Mapping[int, tuple[int, int]]) -> dict[int, DraftLogits]:
        """Score a place of each slot's draft, given its number and the token before it. Places come in order, from 0.

        The logits are valid until the next call.
        """


class Backend(Protocol):
    vocabulary_size: int
    slots: int  # sequences held at once
    n_ctx: int  # tokens a slot
    max_rows: int  # tokens a pass
    max_outputs: int  # rows of logits a pass
    rewinds: bool  # whether a slot can drop just its last tokens; if not, a rejection means feeding some again
    window: int  # a longer sequence can go far back only to a checkpoint
    max_draft: int  # drafted tokens a sequence
    tile: int  # its kernels take this many rows at a time, so that a pass with some left over costs extra
    exact: bool  # whether a row's logits are known not to depend on the rest of its pass, or on earlier passes' sizes
    fallback_ops: Sequence[str]  # what our own kernels, if they run, leave to others that are not
    identity: str  # names the model, settings and machine, for remembering measurements
    threads: int  # of the last pass

    @property
    def state_identity(self) -> StateIdentity | None:
        """None if states cannot be written to a file."""

    @property
    def head(self) -> Head | None: ...

    def forward(self, entries: Sequence[BatchEntry]) -> list[Logits]:
        """Run one pass. Each result has `outputs` rows, and is valid until the next call."""

    def cache_edge(self, slot: int, length: int) -> int:
        """Return the longest that a slot's sequence can be with attention reading as many cells as at `length`."""

    def truncate(self, slot: int, length: int) -> int:
        """Keep at most the first `length` tokens of a slot, and return how many it now holds."""

    def state_bytes(self, slot: int, *, checkpoint: bool = False) -> int: ...

    def save(self, slot: int, *, checkpoint: bool = False) -> State: ...

    def restore(self, slot: int, state: State) -> int:
        """Return how many tokens the slot now holds: none, if it failed. A checkpoint needs them there already."""

    def close(self) -> None: ...


class WithAdapters(Protocol):
    """A back end that was loaded with LoRA adapters."""

    def set_adapter_scales(self, scales: Sequence[float] | None) -> None:
        """Give one for each adapter, for all later passes. None is for the scales that it was loaded with."""
