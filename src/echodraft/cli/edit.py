"""echodraft edit"""

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from echodraft.cli import options as o
from echodraft.cli.output import printable
from echodraft.cli.settings import Flags
from echodraft.config.request import GenerateOptions
from echodraft.util.errors import EchodraftError, naming
from echodraft.util.paths import as_utf8, real_path
from echodraft.util.progress import logger, progress

if TYPE_CHECKING:
    from echodraft.chat.events import Event
    from echodraft.engine.handle import Handle
    from echodraft.tools.edit.source_file import SourceFile


def edit(
    paths: Annotated[list[Path], Argument(metavar="FILE...", help="The files. Each is edited by itself.")],
    instruction: Annotated[str, Option("-p", "--prompt", help="The change to make.")],
    engine: o.OneAtATime,
    options: Annotated[GenerateOptions, Flags(without="json_schema grammar stop ignore_eos prediction")],
    write: Annotated[bool, Option("--write", help="Change the files too.")] = False,
    force: Annotated[bool, Option("--force", help="With --write, write an answer that leaves out lines too.")] = False,
    encoding: o.Encoding = None,
) -> None:
    """Have the model change files, and print the diff. With --write, apply it."""
    from echodraft.engine.handle import Delivery
    from echodraft.tools.edit.rewriting import Rewrite
    from echodraft.tools.edit.source_file import SourceFile

    if not instruction.strip():
        raise EchodraftError("The instruction (-p) is empty.")
    distinct = {_identity(path): path for path in paths}
    files = [SourceFile(path, encoding) for path in distinct.values()]
    for file in files:
        if write and not os.access(file.path, os.W_OK):
            raise EchodraftError(f"Cannot write {file.path}: it is read-only.")
    failed = False
    with o.running(engine if engine.cache_dir else engine.replace(cache_ram=0)) as runtime:
        rewrites = []
        for file in files:
            with naming(str(file.path)):
                rewrites.append(Rewrite(runtime, file, as_utf8(instruction), runtime.with_model_sampling(options)))
        for file, rewrite in zip(files, rewrites, strict=True):
            try:
                with progress(printable(f"Editing {file.path}"), rewrite.size) as advance:
                    handle = runtime.submit(rewrite.request, delivery=Delivery(stream=True))
                    text = rewrite.text_in(_counted(handle, advance))
                    handle.cancel()
                _apply(file, text, write=write, force=force)
            except EchodraftError as error:
                logger.error(f"{file.path}: {error}")
                failed = True
    if failed:
        raise Exit(1)


def _identity(path: Path) -> object:
    """Two names of one file, by either kind of link, are edited once."""
    target = real_path(path)
    if not target.exists():
        return target
    status = target.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else target


def _apply(file: "SourceFile", text: str, *, write: bool, force: bool) -> None:
    content = file.content_of(text)
    if not file.changes(content):
        logger.info(f"{file.path}: no change.")
        return
    if sys.stdout.isatty():
        print(printable(file.diff(content).replace("\r\n", "\n")), end="", flush=True)
    else:
        sys.stdout.buffer.write(file.patch(content))
        sys.stdout.buffer.flush()
    loss = None if force else file.loss_in(text)
    if loss and write:
        raise EchodraftError(f"{loss}, so the file was left alone. If that is what you want, add --force.")
    if loss:
        logger.warning(f"{file.path}: {loss}. Only --write --force applies this.")
    elif write:
        file.write(content)
        logger.info(f"{file.path}: written.")
    else:
        logger.info(f"{file.path}: --write applies this.")


def _counted(handle: "Handle", advance: Callable[[float], None]) -> "Iterator[list[Event]]":
    from echodraft.chat.completion import steps_of

    for events in handle:
        advance(len(steps_of(events)))
        yield events
