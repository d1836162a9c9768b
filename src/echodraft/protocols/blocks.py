"""Events as a row of blocks that open, grow and close, which is how Responses and Messages both stream."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from echodraft.chat.events import CallArguments, CallEnd, CallStart, Event, Finish, Reasoning, Text

Kind = Literal["text", "reasoning", "call"]

_KINDS: dict[type, Kind] = {Text: "text", Reasoning: "reasoning", CallArguments: "call"}


@dataclass
class OutputBlock:
    kind: Kind
    index: int
    name: str = ""  # of the function
    whole: bool = True  # a call is so only once it has ended, and was not broken
    cut: bool = False  # whether a limit or an error ended it
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Change = tuple[Literal["open", "grow", "close"], OutputBlock]


class OutputBlocks:
    def __init__(self) -> None:
        self._blocks: list[OutputBlock] = []
        self._open: OutputBlock | None = None

    def whole(self, events: Iterable[Event] = ()) -> list[OutputBlock]:
        """Take the last events, and return all blocks except broken calls."""
        for _ in self.changes(events):
            pass
        return [block for block in self._blocks if block.whole]

    def changes(self, events: Iterable[Event]) -> Iterator[Change]:
        """A block that has grown has the new text as its last piece."""
        for event in events:
            if isinstance(event, CallStart):
                yield from self._begin("call", event.name)
            elif isinstance(event, Text | Reasoning | CallArguments):
                kind = _KINDS[type(event)]
                if not self._open or self._open.kind != kind:
                    yield from self._begin(kind)
                self._blocks[-1].pieces.append(event.text)
                yield "grow", self._blocks[-1]
            elif isinstance(event, CallEnd):
                if self._open and not event.broken:
                    self._open.whole = True
                yield from self.close()
            elif isinstance(event, Finish):
                yield from self.close(cut=event.outcome.reason == "length")

    def close(self, *, cut: bool = False) -> Iterator[Change]:
        """Close the open block, if there is one."""
        if block := self._open:
            self._open = None
            block.cut = cut
            yield "close", block

    def _begin(self, kind: Kind, name: str = "") -> Iterator[Change]:
        yield from self.close()
        self._open = OutputBlock(kind, len(self._blocks), name, whole=kind != "call")
        self._blocks.append(self._open)
        yield "open", self._open
