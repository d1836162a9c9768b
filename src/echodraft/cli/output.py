"""Printing results."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence

from echodraft.files import as_utf8
from echodraft.progress import logger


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
    (console if console.is_terminal else Console(width=140)).print(table)
