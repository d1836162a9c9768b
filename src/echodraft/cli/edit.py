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
from echodraft.errors import EchodraftError, naming
from echodraft.files import as_utf8, check_writable
from echodraft.progress import logger, progress

if TYPE_CHECKING:
    from echodraft.chat.events import Event
    from echodraft.handle import Handle


def edit(
    paths: Annotated[list[Path], Argument(metavar="FILE...", help="The files. Each is edited by itself.")],
    instruction: Annotated[str, Option("-p", "--prompt", help="The change to make.")],
    engine: o.OneAtATime,
    options: Annotated[GenerateOptions, Flags(without="json_schema grammar stop ignore_eos prediction")],
    write: Annotated[bool, Option("--write", help="Change the files too.")] = False,
) -> None:
    """Have the model change files, and print the diff. With --write, apply it."""
    from echodraft.editing.rewriting import Rewrite
    from echodraft.editing.source_file import SourceFile
    from echodraft.handle import Delivery

    if not instruction.strip():
        raise EchodraftError("The instruction (-p) is empty.")
    files = [SourceFile(path) for path in {path.resolve(): path for path in paths}.values()]
    for file in files if write else ():
        check_writable(file.path.resolve())
        if not os.access(file.path, os.W_OK):
            raise EchodraftError(f"Cannot write {file.path}: it is read-only.")
    failed = False
    with o.running(engine if engine.cache_dir else engine.but(cache_ram=0)) as runtime:
        rewrites = []
        for file in files:
            with naming(str(file.path)):
                rewrites.append(Rewrite(runtime, file, as_utf8(instruction), runtime.with_model_sampling(options)))
        for file, rewrite in zip(files, rewrites, strict=True):
            try:
                with progress(printable(f"Editing {file.path}"), rewrite.size) as advance:
                    handle = runtime.submit(rewrite.request, Delivery(stream=True))
                    lines = file.lines_of(rewrite.text_in(_counted(handle, advance)))
                    handle.cancel()
                if diff := "".join(file.diff(lines)):
                    print(printable(diff.replace("\r\n", "\n")) if sys.stdout.isatty() else diff, end="", flush=True)
                    if write:
                        file.write(lines)
                logger.info(
                    f"{file.path}: {'no change' if not diff else 'written' if write else '--write applies this'}."
                )
            except EchodraftError as error:
                logger.error(f"{file.path}: {error}")
                failed = True
    if failed:
        raise Exit(1)


def _counted(handle: "Handle", advance: Callable[[float], None]) -> "Iterator[list[Event]]":
    from echodraft.chat.completion import steps_of

    for events in handle:
        advance(len(steps_of(events)))
        yield events
