"""Holding the output to a recursive GBNF grammar, with an automaton that is built as far as tokens lead into it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from echodraft.chat.grammar.constraints.wrapper import Mask
from echodraft.chat.grammar.gbnf.derivatives import Derivatives, TooAmbiguous
from echodraft.chat.grammar.gbnf.recursion import nodes_in
from echodraft.chat.grammar.gbnf.syntax import UNICODE, Characters, Node
from echodraft.chat.grammar.vocabulary import Vocabulary
from echodraft.util.errors import EchodraftError

_DEAD, _START, _UNKNOWN = 0, 1, -1  # states
_KEPT_MASKS = 64
# All other requests wait while a mask is made, and what each step builds is kept until the request ends.
_STEPS_FOR_A_TOKEN, _STEPS_IN_ALL = 400_000, 8_000_000
# Where UTF-8's own rules tell bytes apart: which may begin a character, and which may follow that first byte.
_UTF8_CUTS = (0x80, 0x90, 0xA0, 0xC0, 0xC2, 0xE0, 0xE1, 0xED, 0xEE, 0xF0, 0xF1, 0xF4, 0xF5)


class GbnfConstraint:
    """It raises `LeftRecursion` for a grammar that it cannot follow."""

    def __init__(self, rules: Mapping[str, Node], vocabulary: Vocabulary) -> None:
        self._derivatives = Derivatives(rules)
        self._vocabulary, self._trie = vocabulary, vocabulary.trie
        self._first_bytes = _byte_classes(rules)
        self._class_of = np.searchsorted(self._first_bytes, np.arange(256), side="right") - 1
        self._stacks = [self._derivatives.none, self._derivatives.start]  # of each state
        self._states = {stacks: state for state, stacks in enumerate(self._stacks)}
        self._moves = np.full((len(self._stacks), len(self._first_bytes)), _UNKNOWN, np.int32)  # by state and class
        self._masks: dict[int, Mask] = {}
        self._state = _START
        self._steps_left = _STEPS_IN_ALL

    def allowed(self) -> Mask:
        mask = self._masks.pop(self._state, None)
        if mask is None:
            with self._within_limits():
                mask = self._mask()
        if not mask.any():
            raise EchodraftError("The grammar failed: it asks for text that no token spells.", param="grammar")
        self._masks[self._state] = mask  # as the newest
        if len(self._masks) > _KEPT_MASKS:
            del self._masks[next(iter(self._masks))]
        return mask

    def accept(self, token: int) -> None:
        with self._within_limits():
            self._state = self._after(self._state, token)

    def forced(self) -> list[int]:
        return []

    def valid_length(self, tokens: Sequence[int]) -> int:
        state = self._state
        with self._within_limits():
            for length, token in enumerate(tokens):
                if token in self._vocabulary.end_tokens:
                    return length + 1 if self._derivatives.may_end(self._stacks[state]) else length
                state = self._after(state, token)
                if state == _DEAD:
                    return length
        return len(tokens)

    def _mask(self) -> Mask:
        """Walk the vocabulary's trie a level at a time, along the branches that the grammar allows."""
        trie = self._trie
        reached = np.zeros(trie.size, np.bool_)
        nodes, states = np.zeros(1, np.intp), np.full(1, self._state, np.int32)
        while len(nodes):
            nodes, parents = trie.children(nodes)
            states = self._moved(states[parents], self._class_of[trie.last_bytes[nodes]])
            alive = states != _DEAD
            nodes, states = nodes[alive], states[alive]
            reached[nodes] = True
        mask: Mask = reached[trie.token_nodes]
        mask[self._vocabulary.end_tokens] = self._derivatives.may_end(self._stacks[self._state])
        return mask

    def _moved(self, states: NDArray[np.int32], classes: NDArray[np.intp]) -> NDArray[np.int32]:
        width = len(self._first_bytes)
        places = states * width + classes
        moved = self._moves.take(places)
        unknown = places[moved == _UNKNOWN]
        if not len(unknown):
            return moved
        for place in np.unique(unknown).tolist():
            self._move(*divmod(place, width))
        return self._moves.take(places)

    def _after(self, state: int, token: int) -> int:
        piece = self._vocabulary.pieces[token]
        for byte in piece:
            state = self._move(state, self._class_of[byte])
        return state if piece else _DEAD

    def _move(self, state: int, byte_class: int) -> int:
        if self._moves[state, byte_class] == _UNKNOWN:
            stacks = self._derivatives.after(self._stacks[state], self._first_bytes[byte_class])
            if stacks not in self._states:
                self._states[stacks] = len(self._stacks)
                self._stacks.append(stacks)
            if len(self._stacks) > len(self._moves):
                self._moves = np.concatenate([self._moves, np.full_like(self._moves, _UNKNOWN)])
            self._moves[state, byte_class] = self._states[stacks]
        return int(self._moves[state, byte_class])

    @contextmanager
    def _within_limits(self) -> Iterator[None]:
        steps = min(self._steps_left, _STEPS_FOR_A_TOKEN)
        self._derivatives.steps_left = steps
        try:
            yield
        except (TooAmbiguous, RecursionError):
            raise EchodraftError(
                "The grammar failed: the output can be parsed in so many ways that other requests would stall. Rewrite "
                "it so that its alternatives begin differently.",
                param="grammar",
            ) from None
        self._steps_left -= steps - self._derivatives.steps_left


def _byte_classes(rules: Mapping[str, Node]) -> list[int]:
    """Cut the bytes into runs that the grammar treats alike, and return the first of each."""
    ranges: set[tuple[int, int]] = set()
    for node in nodes_in(rules.values()):
        if isinstance(node, Characters):
            ranges.update(node.ranges)
    cuts = {point for low, high in ranges for point in (low, high + 1)}
    ends_of_unicode = {point for low, high in UNICODE for point in (low, high + 1)}
    has_all_or_none_beyond_ascii = all(point <= 0x80 or point in ends_of_unicode for point in cuts)
    beyond_ascii = _UTF8_CUTS if has_all_or_none_beyond_ascii else range(0x80, 0x100)
    return sorted({0, *(point for point in cuts if point < 0x80), *beyond_ascii})
