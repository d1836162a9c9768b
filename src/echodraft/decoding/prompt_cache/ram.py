"""The prompt cache's share of RAM: conversations that have lost their slots, and every checkpoint."""

from collections.abc import Sequence

from echodraft.decoding.prompt_cache.entry import CacheEntry

_TOKEN_BYTES = 40  # in a list


class Ram:
    def __init__(self, limit: float, slots: Sequence[CacheEntry]) -> None:
        """The checkpoints of the `slots` count towards the `limit`."""
        self.limit, self._slots = limit, slots
        self.entries: list[CacheEntry] = []  # the longest unused first

    def used_bytes(self) -> int:
        states = set()  # a copy shares its checkpoints with the original
        for entry in (*self._slots, *self.entries):
            states |= {entry.state, *entry.checkpoints.values()}
        tokens = sum(len(entry.tokens) for entry in self.entries)
        return sum(state.nbytes for state in states if state) + _TOKEN_BYTES * tokens

    def evict(self, size: int, *, from_slots: bool = True) -> bool:
        """Make room for this many bytes, if that is possible. Whole conversations go first, and then checkpoints."""
        if size > self.limit:
            return False
        while self.used_bytes() + size > self.limit:
            fullest = max(self._slots, key=lambda entry: len(entry.checkpoints))
            if self.entries:
                del self.entries[0]
            elif from_slots and fullest.checkpoints:
                fullest.drop_a_checkpoint()
            else:
                return False
        return True
