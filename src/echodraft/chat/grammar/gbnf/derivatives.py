"""Following a GBNF grammar byte by byte, through Brzozowski's derivatives.

A parser's stack lists what it has still to match. A grammar may be ambiguous, so a state is a set of stacks. Equal sets
are one object, and so each step is worked out once, however many tokens and however many parses lead through it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from echodraft.chat.grammar.gbnf.recursion import nodes_in
from echodraft.chat.grammar.gbnf.syntax import Characters, Choice, Node, Repeat, RuleReference, Series

_Ranges = tuple[tuple[int, int], ...]
# For each length of a character in UTF-8: its first bytes, how many bytes follow, and its lowest code point.
_UTF8 = (
    (range(0x80), 0, 0),
    (range(0xC0, 0xE0), 1, 0x80),
    (range(0xE0, 0xF0), 2, 0x800),
    (range(0xF0, 0xF8), 3, 0x10000),
)
_FOLLOWING_BYTES = range(0x80, 0xC0)


class LeftRecursion(Exception):
    """A rule can reach itself before it has read a byte, or the way there is too long to tell."""


class TooAmbiguous(Exception):
    pass


@dataclass(frozen=True)
class _RestOfSeries:
    series: Series
    start: int


@dataclass(frozen=True)
class _RestOfRepeat:
    part: Node
    fewest: int
    most: int | None


@dataclass(frozen=True)
class _RestOfCharacter:
    ranges: _Ranges  # of the values that its remaining bytes may spell, at six bits a byte
    length: int


_Item = Node | _RestOfSeries | _RestOfRepeat | _RestOfCharacter


@dataclass(frozen=True, eq=False)
class Stacks:
    """A set of stacks. Those with the same top item share an entry, which has the set of what lies below it."""

    below: Mapping[_Item, "Stacks"]
    has_empty: bool


class Derivatives:
    """Each set that it builds uses up some of `steps_left`, which the caller sets."""

    def __init__(self, rules: Mapping[str, Node]) -> None:
        self._rules = rules
        self.steps_left = 3  # for the three sets that are made below
        self._sets: dict[tuple[frozenset[tuple[_Item, Stacks]], bool], Stacks] = {}
        self._unions: dict[frozenset[Stacks], Stacks] = {}
        self._piled: dict[tuple[Stacks, Stacks], Stacks] = {}
        self._items_after: dict[tuple[_Item, int], Stacks] = {}
        self._optional: dict[_Item, bool | None] = {}  # None while it is being worked out
        try:
            for node in nodes_in(rules.values()):
                self._is_optional(node)
        except RecursionError:
            raise LeftRecursion from None
        self.none, self._done = self._set({}, False), self._set({}, True)
        self.start = self._set({rules["root"]: self._done}, False)

    def after(self, stacks: Stacks, byte: int) -> Stacks:
        """Return the stacks that are left once the byte has been read, which are `none` if it cannot be."""
        return self._union(
            self._pile(self._item_after(item, byte), below)
            for exposed in self._exposed(stacks)
            for item, below in exposed.below.items()
        )

    def may_end(self, stacks: Stacks) -> bool:
        return any(exposed.has_empty for exposed in self._exposed(stacks))

    def _exposed(self, stacks: Stacks) -> list[Stacks]:
        """Return these stacks, and what is left of them when items that may match nothing are taken off."""
        found, seen = [stacks], {stacks}
        for exposed in found:  # which grows
            self._spend(len(exposed.below))
            for item, below in exposed.below.items():
                if below not in seen and self._is_optional(item):
                    seen.add(below)
                    found.append(below)
        return found

    def _item_after(self, item: _Item, byte: int) -> Stacks:
        if (item, byte) not in self._items_after:
            self._spend(1)
            self._items_after[item, byte] = self._derive(item, byte)
        return self._items_after[item, byte]

    def _derive(self, item: _Item, byte: int) -> Stacks:
        match item:
            case Characters(ranges):
                for first_bytes, following, lowest in _UTF8:
                    if byte in first_bytes:
                        ranges = tuple((max(low, lowest), high) for low, high in ranges)
                        return self._rest_of_character(ranges, byte - first_bytes.start, following)
            case _RestOfCharacter(ranges, length) if byte in _FOLLOWING_BYTES:
                return self._rest_of_character(ranges, byte - _FOLLOWING_BYTES.start, length - 1)
            case RuleReference(name):
                return self._item_after(self._rules[name], byte)
            case Choice(parts):
                return self._union(self._item_after(part, byte) for part in parts)
            case Series():
                return self._series_after(item, 0, byte)
            case _RestOfSeries(series, start):
                return self._series_after(series, start, byte)
            case Repeat(part, fewest, most) | _RestOfRepeat(part, fewest, most) if most != 0:
                again = _RestOfRepeat(part, max(fewest - 1, 0), None if most is None else most - 1)
                return self._pile(self._item_after(part, byte), self._done if most == 1 else self._only(again))
        return self.none

    def _rest_of_character(self, ranges: _Ranges, bits: int, following: int) -> Stacks:
        """`bits` are the value's highest. Each of the `following` bytes adds six lower ones."""
        shift = 6 * following
        first, last = bits << shift, ((bits + 1) << shift) - 1
        clipped = ((max(low, first) - first, min(high, last) - first) for low, high in ranges)
        left = tuple((low, high) for low, high in clipped if low <= high)
        if not left:
            return self.none
        return self._only(_RestOfCharacter(left, following)) if following else self._done

    def _series_after(self, series: Series, start: int, byte: int) -> Stacks:
        options = []
        for index in range(start, len(series.parts)):
            part, is_last = series.parts[index], index == len(series.parts) - 1
            rest = self._done if is_last else self._only(_RestOfSeries(series, index + 1))
            options.append(self._pile(self._item_after(part, byte), rest))
            if not self._is_optional(part):
                break
        return self._union(options)

    def _is_optional(self, item: _Item) -> bool:
        """Tell whether it matches the empty text. This visits all that could read its first byte."""
        if item not in self._optional:
            self._optional[item] = None
            match item:
                case RuleReference(name):
                    optional = self._is_optional(self._rules[name])
                case Choice(parts):
                    each_part = [self._is_optional(part) for part in parts]
                    optional = any(each_part)
                case Series(parts):
                    optional = all(map(self._is_optional, parts))
                case _RestOfSeries(series, start):
                    optional = all(map(self._is_optional, series.parts[start:]))
                case Repeat(part, fewest) | _RestOfRepeat(part, fewest):
                    optional = self._is_optional(part) or fewest == 0
                case _:
                    optional = False
            self._optional[item] = optional
        known = self._optional[item]
        if known is None:
            raise LeftRecursion
        return known

    def _pile(self, upper: Stacks, lower: Stacks) -> Stacks:
        """Return each of the `upper` stacks on top of each of the `lower`."""
        if upper is self.none or lower is self._done:
            return upper
        if upper is self._done:
            return lower
        if (upper, lower) not in self._piled:
            piled = self._set({item: self._pile(below, lower) for item, below in upper.below.items()}, False)
            self._piled[upper, lower] = self._union([piled, lower]) if upper.has_empty else piled
        return self._piled[upper, lower]

    def _union(self, sets: Iterable[Stacks]) -> Stacks:
        members = frozenset(sets) - {self.none}
        if len(members) < 2:
            return next(iter(members), self.none)
        if members not in self._unions:
            by_item = defaultdict(list)
            for member in members:
                self._spend(len(member.below))
                for item, below in member.below.items():
                    by_item[item].append(below)
            merged = {item: self._union(each) for item, each in by_item.items()}
            self._unions[members] = self._set(merged, any(member.has_empty for member in members))
        return self._unions[members]

    def _only(self, item: _Item) -> Stacks:
        return self._set({item: self._done}, False)

    def _set(self, below: dict[_Item, Stacks], has_empty: bool) -> Stacks:
        self._spend(1)
        return self._sets.setdefault((frozenset(below.items()), has_empty), Stacks(below, has_empty))

    def _spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise TooAmbiguous
