"""The draft sources, in the order in which they vote. A new one is a file with a `DraftSource`, and a line here."""

from collections.abc import Callable

from echodraft.drafting.draft_model import open_draft_model
from echodraft.drafting.heads.opening import open_head_source
from echodraft.drafting.learned.opening import open_learned_head
from echodraft.drafting.source import DraftSource, Target

# Each returns None where it has nothing for the target.
OPENERS: list[Callable[[Target], DraftSource | None]] = [
    open_head_source,
    open_learned_head,
    open_draft_model,
]


def open_sources(target: Target) -> list[DraftSource]:
    opened = [open_source(target) for open_source in OPENERS]
    return [source for source in opened if source]
