"""Summaries and Markdown tables."""

import statistics
from collections.abc import Iterable, Sequence

from echodraft.backends.llama.kernels import instruction_set
from echodraft.util.machine import describe_machine


def machine(threads: int | None = None) -> str:
    """Name the processor and our kernels' instructions, for a table's title."""
    return f"{describe_machine(threads)}, `{instruction_set()}`"


def spread(values: Iterable[float], digits: int = 2) -> str:
    """Format the median, and the range or, for eight values or more, the quartiles."""
    ordered = sorted(values)
    if len(ordered) == 1:
        return f"{ordered[0]:,.{digits}f}"
    if len(ordered) >= 8:
        low, _, high = statistics.quantiles(ordered, method="inclusive")
    else:
        low, high = ordered[0], ordered[-1]
    return f"{statistics.median(ordered):,.{digits}f} ({low:,.{digits}f}-{high:,.{digits}f})"


def ratios(numerators: Iterable[float], denominators: Iterable[float]) -> str:
    """Format the spread of ratios that are each taken within one turn."""
    return spread(above / below for above, below in zip(numerators, denominators, strict=True))


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(_line, (header, ["---"] * len(header), *rows)))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n{markdown(header, [])}")
    for row in rows:
        print(_line(row), flush=True)


def _line(row: Sequence[object]) -> str:
    return "| " + " | ".join(map(str, row)) + " |"
