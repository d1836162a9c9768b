"""Noticing that an answer leaves out part of the file, as models do when they tire of copying."""

import re
from collections.abc import Iterator, Sequence

from echodraft.tools.edit.diffs import Change, changes_between

_LOST_LINES = 5  # in one place, beyond those that are added there

_COMMENT_START = r"#|//|/\*|\{/\*|\*|<!--|--|;|%"
_ELLIPSIS = r"\.\.\.|…"
_OMISSION = (
    r"\b(rest|remain\w*|unchanged|unmodified|omitted|existing|same|others?|previous|original|above|before"
    r"|etc|so on|continue[sd]?|truncated|snip\w*|here|brevity)\b"
)
_COMMENT = re.compile(rf"\s*({_COMMENT_START})")
_PLACEHOLDER_FORMS = (
    rf"^\s*({_ELLIPSIS})",  # ... and so on
    rf"[:{{\[(]\s*({_ELLIPSIS})\s*[}}\])]?[,;]?\s*$",  # def sow(n): ...
    rf"(#|//|/\*|<!--)\s*({_ELLIPSIS})",  # int sow(int n) { /* ... */ }
    rf"^\s*(pass\s*)?({_COMMENT_START}).*({_ELLIPSIS}|{_OMISSION})",  # // the rest is unchanged
    rf"^\s*[\[(][\w .…]*({_ELLIPSIS}|{_OMISSION})[\w .…]*[\])]\s*$",  # [Other chapters as before]
)
_PLACEHOLDER = re.compile("|".join(_PLACEHOLDER_FORMS), re.IGNORECASE)


def loss_in(old: Sequence[str], new: Sequence[str]) -> str | None:
    """Describe the first place at which `new` seems to have lost lines of `old`, if there is one."""
    changes = changes_between(old, new)
    for place in [*_joined_changes(changes, old), *changes]:
        removed, added = old[place.old_start : place.old_end], new[place.new_start : place.new_end]
        where = f"lines {place.old_start + 1:,} to {place.old_end:,}" if len(removed) > 1 else f"line {place.old_end:,}"
        known = {line.strip() for line in removed}
        placeholders = [line.strip() for line in added if _PLACEHOLDER.search(line) and line.strip() not in known]
        if placeholders and _count_code(removed) > _count_code(added):
            return f"the answer has {placeholders[0]!r:.120} in place of code at {where}"
        if len(removed) - len(added) >= _LOST_LINES:
            return f"the answer removes {where}, and puts {len(added) or 'none'} in their place"
    return None


def _joined_changes(changes: list[Change], old: Sequence[str]) -> Iterator[Change]:
    """Join changes that are separated only by blank lines and brackets, since those match by chance."""
    if not changes:
        return
    place = changes[0]
    for change in changes[1:]:
        if any(re.search(r"\w", line) for line in old[place.old_end : change.old_start]):
            yield place
            place = change
        else:
            place = place._replace(old_end=change.old_end, new_end=change.new_end)
    yield place


def _count_code(lines: Sequence[str]) -> int:
    return sum(1 for line in lines if line.strip() and not _COMMENT.match(line) and not _PLACEHOLDER.search(line))
