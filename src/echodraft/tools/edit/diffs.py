"""Where two lists of lines differ. difflib takes cubic time on files whose lines repeat, as JSON's do."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rapidfuzz.distance import LCSseq

_CONTEXT = 3  # lines shown on each side of a change


class Change(NamedTuple):
    """The lines old[old_start:old_end] became new[new_start:new_end]."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def matching_runs(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int, int]]:
    """Return (start in `old`, start in `new`, length) for each run of lines that stay, and an empty run at the end."""
    numbers = {line: number for number, line in enumerate([*old, *new])}  # the library compares strings by their hash
    edits = LCSseq.editops([numbers[line] for line in old], [numbers[line] for line in new])
    return [(run.a, run.b, run.size) for run in edits.as_matching_blocks()]


def changes_between(old: Sequence[str], new: Sequence[str]) -> list[Change]:
    changes = []
    old_at, new_at = 0, 0
    for old_start, new_start, length in matching_runs(old, new):
        if old_start > old_at or new_start > new_at:
            changes.append(Change(old_at, old_start, new_at, new_start))
        old_at, new_at = old_start + length, new_start + length
    return changes


def unified_diff(old: Sequence[str], new: Sequence[str], name: str) -> tuple[str, str]:
    """Return the header and the hunks of a diff that `git apply` takes. There are no hunks if nothing differs."""
    groups: list[list[Change]] = []
    for change in changes_between(old, new):
        if groups and change.old_start - groups[-1][-1].old_end <= 2 * _CONTEXT:
            groups[-1].append(change)
        else:
            groups.append([change])
    lines = (line for group in groups for line in _hunk(old, new, group))
    hunks = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    return f"--- a/{name}\n+++ b/{name}\n", hunks


def _hunk(old: Sequence[str], new: Sequence[str], changes: list[Change]) -> Iterator[str]:
    first, last = changes[0], changes[-1]
    before, after = min(_CONTEXT, first.old_start), min(_CONTEXT, len(old) - last.old_end)
    old_range = _range(first.old_start - before, last.old_end + after)
    new_range = _range(first.new_start - before, last.new_end + after)
    yield f"@@ -{old_range} +{new_range} @@\n"
    shown = first.old_start - before
    for change in changes:
        yield from (f" {line}" for line in old[shown : change.old_start])
        yield from (f"-{line}" for line in old[change.old_start : change.old_end])
        yield from (f"+{line}" for line in new[change.new_start : change.new_end])
        shown = change.old_end
    yield from (f" {line}" for line in old[shown : shown + after])


def _range(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + 1},{end - start}"
