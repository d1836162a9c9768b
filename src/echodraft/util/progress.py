"""The logger `echodraft`, and progress bars, which show only where it logs at the level INFO."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

logger = logging.getLogger("echodraft")


@cache
def warn_once(message: str) -> None:
    logger.warning(message)


@contextmanager
def progress(title: str, total: float | None, done: float = 0) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances the bar by its argument. Without a terminal, only the title is logged."""
    if not (logger.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        logger.info(f"{title}...")
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    # Redrawing takes a core from whatever is being timed, so do it seldom.
    with Progress(
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=600,
    ) as bar:
        task = bar.add_task(escape(title), total=total, completed=int(done))
        yield lambda amount: bar.advance(task, amount)
