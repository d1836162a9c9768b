"""Progress on standard error: a bar on a terminal, one line elsewhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@cache
def say_once(message: str) -> None:
    say(message)


@contextmanager
def progress(title: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances the bar by its argument."""
    if not sys.stderr.isatty():
        say(f"{title}...")
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    # Redrawing takes a core from whatever is being timed, so do it seldom.
    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task(escape(title), total=total)
        yield lambda amount: bar.advance(task, amount)
