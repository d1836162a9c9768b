"""Answering again the rows that failed. A new output is made beside the old one, and then takes its place."""

from collections.abc import Generator
from contextlib import closing
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from echodraft.tools.batch.output_file import OutputFile, writing
from echodraft.tools.batch.progress_file import Progress
from echodraft.tools.batch.runner import run_batch
from echodraft.tools.batch.work import Model, OutputRow, Work
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import real_path


def check_can_retry(work: Work[Any], output: OutputFile) -> None:
    """Settings may have changed, and so may the rows that failed, since otherwise they would only fail again."""
    earlier = output.whole_progress()
    if earlier.rows > work.count:
        raise _other_input(output, f"it has {earlier.rows:,} rows, and the input now {work.count:,}")
    with output.path.open("rb") as file:
        if file.read(len(work.opening)) != work.opening:
            raise _other_input(output, "it has other columns")
    for number, (row, start) in enumerate(zip(_good_rows(work, output.path), work.row_starts(), strict=False), 1):
        if row and not row.data.startswith(start):
            raise _other_input(output, f"its answered row {number:,} is not that row of the input")


def retry_errors(runtime: Model, work: Work[Model], output: OutputFile, identity: str, source: Path) -> Progress:
    earlier, target = output.whole_progress(), real_path(output.path)
    # Its name has all that it depends on, so that what an unlike retry has left is never in the way.
    path = target.with_name(f".{target.name}.retry-{identity[:8]}-{earlier.checksum:08x}")
    with writing(path, target.stat().st_mode & 0o777) as retried:
        with closing(_good_rows(work, output.path)) as kept:
            done = run_batch(runtime, work, retried, identity, source, kept=chain(kept, repeat(None)))
        output.replace_with(retried)
    return done


def _good_rows(work: Work[Any], path: Path) -> Generator[OutputRow | None, None, None]:
    """Yield None for each row that failed."""
    with path.open("rb") as file:
        file.seek(len(work.opening))
        yield from work.read_rows(file)


def _other_input(output: OutputFile, cause: str) -> EchodraftError:
    return EchodraftError(f"{output.path} is left alone, since {cause}. Only the rows that failed may be changed.")
