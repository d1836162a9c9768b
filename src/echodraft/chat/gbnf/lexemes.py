"""Choosing the parts of a recursive grammar that llguidance may match as one lexeme.

GBNF is defined on characters. llguidance's lexer is greedy instead: while any lexeme can take the next byte, none ends.
So under `root ::= [a-z]+ ("s" root)? "."` the letters would always swallow the "s". Lexemes of one character are always
right, but a wide class then takes 100 ms a token where a long lexeme takes 1. So each part without recursion starts as
one lexeme, and is split only if it could take a byte with which another lexeme could begin at that place.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from operator import or_

from echodraft.chat.gbnf.syntax import Characters, Choice, Node, Reference, Series, children_of

_MAX_STEPS = 400_000  # of the search, after which every lexeme is one character


def lexemes_of(rules: Mapping[str, Node]) -> set[Node]:
    """Return the nodes that need no splitting. Where one holds another, the outer one is the lexeme."""
    whole = regular_nodes(rules)
    if rules["root"] in whole:
        return whole
    steps_left = _MAX_STEPS
    try:
        while greedy := (automaton := _Automaton(rules, whole, steps_left)).greedy_lexemes():
            whole, steps_left = whole - greedy, automaton.steps_left
    except (_TooLarge, RecursionError):
        return {node for node in whole if isinstance(node, Characters)}
    return whole


def regular_nodes(rules: Mapping[str, Node]) -> set[Node]:
    """Return those from which no recursion can be reached."""
    waiting, parents = dict[Node, int](), defaultdict(list)
    for node in _nodes_in(rules.values()):
        needs = (rules[node.name],) if isinstance(node, Reference) else children_of(node)
        waiting[node] = len(needs)
        for each in needs:
            parents[each].append(node)
    regular = [node for node, needs in waiting.items() if not needs]
    for node in regular:  # which grows
        for parent in parents[node]:
            waiting[parent] -= 1
            regular += [] if waiting[parent] else [parent]
    return set(regular)


def _nodes_in(roots: Iterable[Node]) -> Iterator[Node]:
    pending, seen = list(roots), set[Node]()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += children_of(node)
            yield node


class _TooLarge(Exception):
    pass


class _Automaton:
    """A finite automaton for the grammar that allows more than it: it counts neither nesting nor repetitions."""

    def __init__(self, rules: Mapping[str, Node], whole: set[Node], steps_left: int) -> None:
        self._rules, self._whole, self.steps_left = rules, whole, steps_left
        self._jumps: list[list[int]] = []  # from each state, without reading
        self._reads: dict[int, tuple[Characters, Node]] = {}  # the states that read, to the next, within a lexeme
        self._lexeme_ends: set[int] = set()
        self._rule_states = {name: (self._state(), self._state()) for name in rules}
        for name, (entry, end) in self._rule_states.items():
            if rules[name] not in whole:
                self._jumps[self._add(rules[name], entry, None)].append(end)

    def greedy_lexemes(self) -> set[Node]:
        """Follow every set of states that one text can reach."""
        atoms, first_bytes = _bit_sets({characters for characters, _ in self._reads.values()})
        greedy: set[Node] = set()
        start = frozenset([self._rule_states["root"][0]])
        pending, seen = [start], {start}
        while pending:
            within, beyond = self._readers(pending.pop())
            openings = reduce(or_, (first_bytes[self._reads[state][0]] for state in beyond), 0)
            readers: dict[int, list[int]] = defaultdict(list)
            for state in within | beyond:
                characters, lexeme = self._reads[state]
                readers[atoms[characters]].append(state + 1)
                if state in within and first_bytes[characters] & openings and lexeme is not characters:
                    greedy.add(lexeme)
            for group in self._partition(readers):
                following = frozenset(state for bits, states in readers.items() if bits & group for state in states)
                self._spend(len(readers) + len(following))
                pending += [] if following in seen else [following]
                seen.add(following)
        return greedy

    def _readers(self, states: Iterable[int]) -> tuple[set[int], set[int]]:
        """Return the reading states that come next: those in the lexemes under way, and those in later ones."""
        pending = [(state, False) for state in states]
        seen = set(pending)
        while pending:
            state, ended = pending.pop()
            new = {(each, ended or state in self._lexeme_ends) for each in self._jumps[state]} - seen
            pending += new
            seen |= new
        self._spend(len(seen))
        within, beyond = ({at for at, ended in seen if at in self._reads and ended == side} for side in (False, True))
        return within, beyond

    def _partition(self, sets: Iterable[int]) -> list[int]:
        """Group the characters that all these sets treat alike."""
        groups = [-1]
        for bits in sets:
            groups = [part for group in groups for part in (group & bits, group & ~bits) if part]
            self._spend(len(groups))
        return groups

    def _add(self, node: Node, start: int, lexeme: Node | None) -> int:
        """Add states that read `node` from `start`, and return the last."""
        # Each use of a rule without recursion gets states of its own, so that what follows one use follows no other.
        if isinstance(node, Reference) and (lexeme or node in self._whole):
            return self._add(self._rules[node.name], start, lexeme)
        entry, end = self._state(), self._state()
        self._jumps[start].append(entry)
        if isinstance(node, Reference):
            self._jumps[entry].append(self._rule_states[node.name][0])
            self._jumps[self._rule_states[node.name][1]].append(end)
        elif not lexeme and node in self._whole:
            self._lexeme_ends.add(end)
            self._jumps[self._add(node, entry, node)].append(end)
        elif isinstance(node, Characters):
            self._reads[entry] = node, lexeme or node
        elif isinstance(node, Series):
            self._jumps[reduce(lambda at, part: self._add(part, at, lexeme), node.parts, entry)].append(end)
        elif isinstance(node, Choice):
            for part in node.parts:
                self._jumps[self._add(part, entry, lexeme)].append(end)
        else:
            self._jumps[self._add(node.part, entry, lexeme)] += [end, entry] if node.most != 1 else [end]
            self._jumps[entry] += [] if node.fewest else [end]
        return end

    def _state(self) -> int:
        self._spend(1)
        self._jumps.append([])
        return len(self._jumps) - 1

    def _spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise _TooLarge


def _bit_sets(classes: set[Characters]) -> tuple[dict[Characters, int], dict[Characters, int]]:
    """Return each class as bits: of the ranges that the classes cut Unicode into, and of its first bytes in UTF-8."""
    cuts = sorted({point for each in classes for low, high in each.ranges for point in (low, high + 1)})
    atoms, first_bytes = defaultdict[Characters, int](int), defaultdict[Characters, int](int)
    for each in classes:
        for low, high in each.ranges:
            atoms[each] |= (1 << bisect_left(cuts, high + 1)) - (1 << bisect_left(cuts, low))
            first_bytes[each] |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return atoms, first_bytes
