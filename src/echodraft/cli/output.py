"""Printing results."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from echodraft.util.paths import as_utf8
from echodraft.util.progress import logger, progress

if TYPE_CHECKING:
    from echodraft.chat.events import Event

_LONG_PROMPT = 1000  # tokens; on a processor, seconds pass before any text shows


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        print(printable(level + record.getMessage()), file=sys.stderr, flush=True)


def show_log() -> None:
    logger.handlers = [_StandardError()]
    logger.setLevel(logging.INFO)


def print_json(report: object) -> None:
    print(json.dumps(report, allow_nan=False))


def printable(text: str) -> str:
    """Keep a terminal from acting on control characters in text that came from a user or a model."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], as_utf8(text))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(title=Text(printable(title)), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(columns):
        table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console = Console(width=140)
    console.print(table)


def after_prefill(passes: "Iterator[list[Event]]", size: int) -> "Iterator[list[Event]]":
    """Show the prefill of a long prompt, and yield the passes that follow. Each begins with a `PassProgress`."""
    from echodraft.chat.events import PassProgress

    shown = 0
    events: list[Event] = []
    bar = progress(f"Reading {size:,} tokens of prompt", size) if size > _LONG_PROMPT else nullcontext()
    with bar as advance:
        for events in passes:
            step = events[0]
            if len(events) > 1 or not isinstance(step, PassProgress):
                break
            if advance:
                advance(step.prefilled - shown)
            shown = step.prefilled
    yield events
    yield from passes
