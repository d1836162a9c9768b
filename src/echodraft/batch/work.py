"""What the runner needs from a kind of file."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from echodraft.decoding.backend import PassFailed
from echodraft.errors import Closed, EchodraftError
from echodraft.handle import Handle
from echodraft.runtime import Runtime


class Written(NamedTuple):
    """One row of the output."""

    data: bytes
    line: int  # of the input
    error: str = ""
    cut: bool = False


class Task(NamedTuple):
    finish: Callable[[], Written]  # once the requests have ended
    handles: Sequence[Handle] = ()


class Work(Protocol):
    count: int  # of rows
    opening: bytes  # of the output, before its rows

    def tasks(self, runtime: Runtime, done: int) -> Iterator[Task]:
        """Submit each row but the first `done`, as it is drawn."""


def row_fault(error: EchodraftError) -> str:
    """Say what was wrong with a row. A failure of the engine is no row's fault, and stops the run."""
    if isinstance(error, PassFailed | Closed):
        raise error
    return str(error)
