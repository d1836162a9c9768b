"""What each slot holds. Every pass, cut and restore goes through here, so that all who follow a slot stay in step."""

from collections.abc import Sequence
from dataclasses import replace

from echodraft.backends.base import OUTPUT_STATES, Backend, Batch, BatchEntry, HiddenStates, Output, State
from echodraft.decoding.prompt_cache.entry import CacheEntry
from echodraft.drafting.source import DraftSource


class Sequences:
    """The back end says how long each sequence is. The slots' tokens and the draft sources follow what it says."""

    def __init__(self, backend: Backend, sources: Sequence[DraftSource] = ()) -> None:
        self.backend, self.sources = backend, sources
        self.slots = [CacheEntry() for _ in range(backend.slots)]
        self._trees: dict[int, tuple[BatchEntry, HiddenStates]] = {}  # that have run, until a path is accepted

    def forward(self, batch: Batch) -> Output:
        """The draft sources are told of a chain at once, and of a tree only the path that is accepted."""
        try:
            output = self.backend.forward(batch)
            for entry, hidden in zip(batch.entries, output.hidden, strict=True):
                start = len(self.slots[entry.slot].tokens)
                if self.backend.length(entry.slot) != start + len(entry.tokens):  # its window was lost
                    continue
                if entry.is_chain:
                    self._tell_sources(entry, start, hidden)
                else:
                    self._trees[entry.slot] = entry, hidden
        except BaseException:
            for entry in batch.entries:
                self.truncate(entry.slot, len(self.slots[entry.slot].tokens))
            raise
        for entry in batch.entries:
            self.slots[entry.slot].tokens += entry.tokens
        return output

    def accept(self, slot: int, rows: Sequence[int]) -> None:
        """Keep these rows of the slot's last pass."""
        tree = self._trees.pop(slot, None)
        length = self.backend.accept(slot, rows)
        try:
            if tree:
                entry, hidden = _path_of(*tree, rows)
                tokens = self.slots[slot].tokens
                start = len(tokens) - len(tree[0].tokens)
                tokens[start:] = entry.tokens
                self._tell_sources(entry, start, hidden)
        finally:
            self._follow(slot, length)

    def truncate(self, slot: int, length: int) -> None:
        self._follow(slot, self.backend.truncate(slot, length))

    def state_bytes(self, slot: int, *, checkpoint: bool = False) -> int:
        of_sources = sum(source.state_bytes(slot, checkpoint=checkpoint) for source in self.sources)
        return self.backend.state_bytes(slot, checkpoint=checkpoint) + of_sources

    def save(self, slot: int, *, checkpoint: bool = False) -> State:
        state = self.backend.save(slot, checkpoint=checkpoint)
        for source in self.sources:
            buffers = source.save(slot, checkpoint=checkpoint)
            if buffers:
                state = replace(state, nbytes=state.nbytes + sum(map(len, buffers.values())), data=state.data | buffers)
        return state

    def restore(self, slot: int, state: State, tokens: Sequence[int]) -> bool:
        """Put back the state of the first of these tokens. If the back end refuses it, the slot is left empty."""
        try:
            length = self.backend.restore(slot, state)
        except KeyError:  # a file that lacks one of the buffers
            length = 0
        if length != state.length:
            self.truncate(slot, 0)
            return False
        for source in self.sources:
            source.restore(slot, state.data, length, checkpoint=state.checkpoint)
        self.slots[slot].tokens = list(tokens[:length])
        self.slots[slot].cut(length)
        return True

    def _tell_sources(self, entry: BatchEntry, start: int, hidden: HiddenStates) -> None:
        for source in self.sources:
            source.observe(entry, start, hidden)

    def _follow(self, slot: int, length: int) -> None:
        self._trees.pop(slot, None)
        self.slots[slot].cut(length)
        for source in self.sources:
            source.truncate(slot, length)


def _path_of(tree: BatchEntry, hidden: HiddenStates, rows: Sequence[int]) -> tuple[BatchEntry, HiddenStates]:
    """Return what a pass of only these rows would have been."""
    first_output = len(tree.tokens) - tree.outputs
    outputs = [row - first_output for row in rows if row >= first_output]
    states = {layer: each[outputs if layer == OUTPUT_STATES else list(rows)] for layer, each in hidden.items()}
    return BatchEntry(tree.slot, [tree.tokens[row] for row in rows], len(outputs), drafted=0), states
