"""How each kind of memory takes rejected drafts back, and which sequences may therefore share a group."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from echodraft.backends.base import BatchEntry
from echodraft.backends.llama import api
from echodraft.backends.llama.context import Context, RecurrentRows

# How far llama.cpp rolls back the models for which it keeps past states. Each costs one more state for each slot.
SNAPSHOTS = 7


class Rollback:
    """A KV cache has a cell for each token, so it just drops the last ones. Recurrent states need more."""

    name = "cells"  # in prompt files
    keeps_paths = True  # whether our kernels can keep any path through a tree

    def __init__(self, context: Context) -> None:
        self.context = context
        self.rewinds = True
        self.window = 0 if context.model.recurrent else context.model.window or context.config.n_ctx
        self.max_draft = context.max_rows

    def groups(self, entries: Sequence[BatchEntry]) -> list[list[BatchEntry]]:
        """Divide a pass's entries into those that llama.cpp can run together."""
        groups: list[list[BatchEntry]] = []
        for entry in sorted(entries, key=lambda entry: entry.slot):
            with_room = [group for group in groups if self._fits([*group, entry])]
            if with_room:
                with_room[0].append(entry)
            else:
                groups.append([entry])
        # Drafts go last, or a later group could take the cells of a sliding window that a rejection needs again.
        return sorted(groups, key=lambda group: any(entry.drafted for entry in group))

    def run(self, group: Sequence[BatchEntry]) -> int:
        """Return the length to which the group's sequences were padded, or 0."""
        self.context.decode(group)
        return 0

    def rewind(self, slot: int, length: int) -> int:
        """Cut a longer sequence to at most this length, and return the length that it has."""
        return self.context.keep(slot, length)

    def save(self, slot: int, *, checkpoint: bool) -> dict[str, Any]:
        return self.context.save(slot, checkpoint=checkpoint)

    def restore(self, slot: int, buffers: Mapping[str, Any], length: int, *, checkpoint: bool) -> int:
        return self.context.restore(slot, buffers, length, checkpoint=checkpoint)

    def _fits(self, group: Sequence[BatchEntry]) -> bool:
        """Say whether these sequences, in the order of their slots, may share a group."""
        return True

    def _is_one_run(self, group: Sequence[BatchEntry]) -> bool:
        """Unless a KV cache is shared by all slots, llama.cpp splits a group wherever it skips a slot."""
        shared = self.context.model.hybrid and self.context.config.kernels.shared_kv
        return shared or all(second.slot == first.slot + 1 for first, second in pairwise(group))


class Replay(Rollback):
    """Our kernels hold the recurrent state, and keep drafted rows out of it until the next pass. See recurrence.h.

    llama.cpp runs a recurrent model's sequences together only if they have one length, and would read the weights once
    for each length. So they are padded, and our kernels skip the padding.
    """

    name = "replay"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        assert context.hook
        self._hook = context.hook
        self._pending = [0] * context.config.slots

    def run(self, group: Sequence[BatchEntry]) -> int:
        lengths, pending = self.context.lengths, self._pending
        padded = max(len(entry.tokens) for entry in group)
        starts = [lengths[entry.slot] for entry in group]
        described = [
            RecurrentRows(entry.slot, len(entry.tokens), entry.drafted, pending[entry.slot] if start else 0, not start)
            for entry, start in zip(group, starts, strict=True)
        ]
        self.context.decode(group, padded, described)
        for entry, start in zip(group, starts, strict=True):
            adds_to_log = start and entry.drafted == len(entry.tokens)
            pending[entry.slot] = entry.drafted + (pending[entry.slot] if adds_to_log else 0)
            if len(entry.tokens) < padded:
                self._move_back(entry.slot, start + len(entry.tokens))
        return padded

    def rewind(self, slot: int, length: int) -> int:
        self._pending[slot] -= self.context.lengths[slot] - length
        return self._move_back(slot, length if self._pending[slot] >= 0 else 0)

    def save(self, slot: int, *, checkpoint: bool) -> dict[str, Any]:
        if self.context.lengths[slot]:
            self._hook.commit(slot, self._pending[slot])
        self._pending[slot] = 0
        return super().save(slot, checkpoint=checkpoint)

    def restore(self, slot: int, buffers: Mapping[str, Any], length: int, *, checkpoint: bool) -> int:
        self._pending[slot] = 0
        return super().restore(slot, buffers, length, checkpoint=checkpoint)

    def _fits(self, group: Sequence[BatchEntry]) -> bool:
        context, padded = self.context, max(len(entry.tokens) for entry in group)
        has_cells = all(context.lengths[entry.slot] + padded <= context.config.n_ctx for entry in group)
        return has_cells and padded * len(group) <= context.max_rows and self._is_one_run(group)

    def _move_back(self, slot: int, length: int) -> int:
        """llama.cpp refuses to cut a recurrent sequence, unless its position is first moved back."""
        if length and self.context.recurrent_memory:
            api.llama_memory_seq_add(self.context.recurrent_memory, slot, -1, -1, length - self.context.lengths[slot])
        return self.context.keep(slot, length)


class Snapshots(Rollback):
    """llama.cpp holds the recurrent state.

    For some models it keeps the state after each row, but those snapshots are lost or mixed up once it runs another
    group, as it does within a pass whose sequences differ in length. There the state is copied before the pass, and
    after a rejection the caller feeds the kept tokens again.
    """

    name = "snapshots"
    keeps_paths = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._snapshots: int = api.llama_n_rs_seq(context.handle)
        self.rewinds = self._snapshots > 0
        self.max_draft = self._snapshots or context.max_rows
        self._has_snapshots: set[int] = set()  # slots
        self._copies: dict[int, tuple[int, dict[str, Any]]] = {}  # a length and its state, by slot
        self._early: set[int] = set()  # slots whose group is not the last of its pass

    def groups(self, entries: Sequence[BatchEntry]) -> list[list[BatchEntry]]:
        groups = super().groups(entries)
        self._early = {entry.slot for group in groups[:-1] for entry in group}
        return groups

    def run(self, group: Sequence[BatchEntry]) -> int:
        rows = len(group[0].tokens)
        whole = rows <= self._snapshots + 1 and self._is_even(group)
        native = {entry.slot for entry in group if whole and entry.drafted < rows} - self._early
        for entry in group:
            if entry.drafted < len(entry.tokens):
                self._copies.pop(entry.slot, None)
            if entry.drafted and entry.slot not in native and entry.slot not in self._copies:
                self._copies[entry.slot] = self.context.lengths[entry.slot], self.save(entry.slot, checkpoint=True)
        self._has_snapshots = set()
        self.context.decode(group)
        self._has_snapshots = native
        return 0

    def rewind(self, slot: int, length: int) -> int:
        if slot in self._has_snapshots:
            self._has_snapshots.remove(slot)
            return self.context.keep(slot, length)
        copied, buffers = self._copies.pop(slot, (0, {}))
        if not 0 < copied <= length:
            return self.context.keep(slot, 0)
        return self.context.restore(slot, buffers, copied, checkpoint=True)

    def restore(self, slot: int, buffers: Mapping[str, Any], length: int, *, checkpoint: bool) -> int:
        self._copies.pop(slot, None)
        self._has_snapshots.discard(slot)
        return super().restore(slot, buffers, length, checkpoint=checkpoint)

    def _fits(self, group: Sequence[BatchEntry]) -> bool:
        """With a sliding window, a group must be one that llama.cpp does not split.

        It plans all the parts first, and in planning a later one it frees cells that the first still needs.
        """
        return not self.context.model.window or self._is_even(group)

    def _is_even(self, group: Sequence[BatchEntry]) -> bool:
        return len({len(entry.tokens) for entry in group}) == 1 and self._is_one_run(group)
