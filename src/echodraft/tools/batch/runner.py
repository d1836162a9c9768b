"""Answering a file's rows in shared passes, and writing them in order."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from echodraft.config.engine import EngineConfig
from echodraft.config.request import RequestParams
from echodraft.engine.embedder import EncoderRuntime
from echodraft.engine.runtime import Runtime
from echodraft.tools.batch.output_file import OutputFile
from echodraft.tools.batch.progress_file import Progress
from echodraft.tools.batch.run_hash import answers_identity
from echodraft.tools.batch.work import Model, OutputRow, Task, Work
from echodraft.util.errors import EchodraftError
from echodraft.util.hashing import file_sha256
from echodraft.util.progress import logger, progress

_MOST_SHOWN = 5  # errors; the output has them all


def run_identity(
    config: EngineConfig, work: Work[Any], source: Path, template: str | None, options: RequestParams, *more: object
) -> str:
    """Hash all that decides the output but the context. Threads, slots and drafting do not."""
    table = (file_sha256(source).hexdigest(), work.encoding, template, work.opening.hex())
    return answers_identity(config, options, table, *more)


def run_batch(
    runtime: Model,
    work: Work[Model],
    output: OutputFile,
    identity: str,
    source: Path,
    version_1_run: Callable[[], str] = lambda: "",
    *,
    limit: int | None = None,
    kept: Iterator[OutputRow | None] | None = None,
) -> Progress:
    """Answer all rows, or the first `limit`. `kept` has for each an earlier answer to take its place, or None."""
    n_ctx = runtime.n_ctx if isinstance(runtime, EncoderRuntime) else runtime.info.n_ctx
    start = Progress(run=identity, n_ctx=n_ctx, n_ctx_given=runtime.config.n_ctx is not None)
    done = output.resume(start, work.opening, work.count, version_1_run)
    check_source = _watch(source)
    if done.rows:
        logger.info(f"{done.rows:,} of {work.count:,} rows were answered before.")
    wanted = max(min(limit or work.count, work.count), done.rows)
    tasks = work.tasks(runtime, done.rows, islice(kept or repeat(None), done.rows, None))
    if wanted < work.count:
        tasks = islice(tasks, wanted - done.rows)
    with progress(
        f"{'Going through' if kept else 'Answering'} {wanted - done.rows:,} rows", wanted, done.rows
    ) as advance:
        for row in write_in_order(runtime, tasks, output, before_row=check_source):
            if row.error and done.failed <= _MOST_SHOWN:
                logger.warning(f"{source}, line {row.line}: {row.error:.200}")
            advance(1)
    if done.rows != wanted:  # the rows were counted before the model was loaded
        raise _source_changed(source)
    output.finish()
    return done


def write_in_order(
    runtime: Runtime | EncoderRuntime,
    tasks: Iterable[Task],
    output: OutputFile,
    before_row: Callable[[], None] = lambda: None,
) -> Iterator[OutputRow]:
    """Keep the slots busy with `tasks`, and yield each one's row once it is on disk."""
    if isinstance(runtime, Runtime):  # an encoder's tasks are done when they are drawn
        tasks = runtime.in_order((task, task.handles) for task in tasks)
    for task in tasks:
        before_row()
        row = task.finish()
        output.add(row)
        yield row


def _watch(source: Path) -> Callable[[], None]:
    """Return a check that fails once the file has changed."""
    at_start = _size_and_time(source)

    def check() -> None:
        if _size_and_time(source) != at_start:
            raise _source_changed(source)

    return check


def _source_changed(source: Path) -> EchodraftError:
    return EchodraftError(f"{source} was changed while it was being answered.")


def _size_and_time(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns
