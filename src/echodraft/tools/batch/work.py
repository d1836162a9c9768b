"""What the runner needs from a kind of file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from echodraft.backends.base import PassFailed
from echodraft.decoding.generation import Outcome
from echodraft.engine.embedder import EncoderRuntime
from echodraft.engine.handle import Handle
from echodraft.engine.runtime import Runtime
from echodraft.util.errors import Closed, EchodraftError

Model = TypeVar("Model", bound=Runtime | EncoderRuntime, contravariant=True)


class OutputRow(NamedTuple):
    """One row of the output."""

    data: bytes
    line: int = 0  # of the input
    error: str = ""
    cut: bool = False
    context_full: bool = False  # whether the context was too short for its prompt or its answer
    fixed_start: bytes = b""  # for a row that differs from run to run, the start of `data` that does not


class Task(NamedTuple):
    finish: Callable[[], OutputRow]  # once the requests have ended
    handles: Sequence[Handle] = ()


class Work(Protocol[Model]):
    count: int  # of rows
    encoding: str  # of the input
    opening: bytes  # of the output, before its rows

    def tasks(self, runtime: Model, done: int, kept: Iterator[OutputRow | None]) -> Iterator[Task]:
        """Submit each row but the first `done`, only when the iterator reaches it.

        `kept` has an item for each of those rows: an earlier answer that takes its place, or None.
        """

    def read_rows(self, lines: Iterable[bytes]) -> Iterator[OutputRow | None]:
        """Read an output after its opening. A row that failed is None."""

    def row_starts(self) -> Iterator[bytes]:
        """Yield the start of each row of the output that is the same whatever the answer."""


def kept_task(row: OutputRow) -> Task:
    return Task(lambda: row)


def filled_context(outcome: Outcome, runtime: Runtime) -> bool:
    tokens = outcome.stats.prompt_tokens + outcome.stats.output_tokens
    return outcome.reason == "length" and tokens >= runtime.info.n_ctx


def row_fault(error: EchodraftError) -> str:
    """Say what was wrong with a row. A failure of the engine is no row's fault, and stops the run."""
    if isinstance(error, PassFailed | Closed):
        raise error
    return str(error)
