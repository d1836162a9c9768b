"""Parsing GBNF into a tree for each rule."""

import re
from dataclasses import dataclass
from itertools import pairwise

from echodraft.util.errors import EchodraftError, check_text

MAX_CHARACTERS = 32_768
MAX_PARTS = 4_096  # compiling a run of optional ones takes quadratic time
_MAX_NESTING = 64
_PART = re.compile(
    r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#[^\r\n]*|[\w-]+(?:[ \t]*::=)?|\{[\d\s,]*\}|\S', re.DOTALL
)
_CHARACTER = re.compile(r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\?.", re.DOTALL)
_COUNTS = re.compile(r"\{\s*(\d{1,9})\s*(?:(,)\s*(\d{1,9})?\s*)?\}")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {sign: sign for sign in '"\\[]-'}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
UNICODE = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # surrogates are no characters


# Nodes are compared by identity, so that a set of them is cheap however deep they are.
@dataclass(frozen=True, eq=False)
class Characters:
    """Any one character within these ranges of code points, whose ends are included."""

    ranges: tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class RuleReference:
    name: str


@dataclass(frozen=True, eq=False)
class Series:
    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Choice:
    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    part: "Node"
    fewest: int
    most: int | None


Node = Characters | RuleReference | Series | Choice | Repeat


def children_of(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Series | Choice):
        return node.parts
    return (node.part,) if isinstance(node, Repeat) else ()


def parse_gbnf(gbnf: str) -> dict[str, Node]:
    if len(gbnf) > MAX_CHARACTERS:
        raise EchodraftError(f"The grammar has more than {MAX_CHARACTERS:,} characters.", param="grammar")
    check_text("grammar", gbnf)
    parts = [part for part in _PART.findall(gbnf) if not part.startswith("#")]
    if sum(part not in "(|+" for part in parts) > MAX_PARTS:
        raise EchodraftError(f"The grammar has more than {MAX_PARTS:,} parts.", param="grammar")
    starts = [at for at, part in enumerate(parts) if part.endswith("::=") and part[0] not in '"[']
    if not starts or starts[0] != 0:
        raise _invalid('it must begin with a rule, such as root ::= "yes" | "no"')
    names = {at: parts[at].removesuffix("::=").rstrip() for at in starts}
    known, rules = set(names.values()), {}
    for start, end in pairwise([*starts, len(parts)]):
        unread = parts[start + 1 : end][::-1]
        rules[names[start]] = _choice(unread, known, 0)
        if unread:
            raise _invalid(f"the rule {names[start]!r:.40} closes a bracket that is not open")
    if "root" not in rules:
        raise _invalid("it has no rule named root")
    return rules


def _choice(unread: list[str], names: set[str], depth: int) -> Node:
    """Read up to a closing bracket. `unread` has the next part last."""
    options: list[list[Node]] = [[]]
    stacked = 0  # repetitions of one item, which nest like brackets
    while unread and unread[-1] != ")":
        part, series = unread.pop(), options[-1]
        repeats = bool(series) and (part in _REPEATS or part[0] == "{")
        stacked = stacked + 1 if repeats else 0
        if depth + stacked > _MAX_NESTING:
            raise _invalid(f"it is nested more than {_MAX_NESTING} deep")
        if part == "|":
            options.append([])
        elif repeats:
            fewest, most = _REPEATS.get(part) or _counts(part)
            series[-1] = Repeat(series[-1], fewest, most)
        elif part == "(":
            series.append(_choice(unread, names, depth + 1))
            if not unread:
                raise _invalid("a bracket is never closed")
            unread.pop()
        else:
            series.append(_item(part, names))
    nodes = [each[0] if len(each) == 1 else Series(tuple(each)) for each in options]
    return nodes[0] if len(nodes) == 1 else Choice(tuple(nodes))


def _counts(part: str) -> tuple[int, int | None]:
    if found := _COUNTS.fullmatch(part):
        fewest = int(found[1])
        if not found[2]:  # {3}
            return fewest, fewest
        if not found[3]:  # {3,}
            return fewest, None
        if fewest <= int(found[3]):
            return fewest, int(found[3])
    raise _invalid(f"{part:.40} is no count of repetitions")


def _item(part: str, names: set[str]) -> Node:
    if part in names:
        return RuleReference(part)
    if part == ".":
        return Characters(UNICODE)
    if part[0] not in '"[':
        raise _invalid(f"{part!r:.40} is {'no rule of it' if part[0].isalnum() else 'out of place'}")
    *spellings, closer = _CHARACTER.findall(part[1:]) or [""]
    if closer != ("]" if part[0] == "[" else '"'):
        raise _invalid(f"{part:.40} is never closed")
    if part[0] == "[":
        return _character_class(spellings)
    points = [_code_point(each) for each in spellings]
    return Series(tuple(_within_unicode([(point, point)]) for point in points))


def _character_class(spellings: list[str]) -> Characters:
    negated = spellings[:1] == ["^"]
    ranges = []
    at = 1 if negated else 0
    while at < len(spellings):
        last = at + 2 if at + 2 < len(spellings) and spellings[at + 1] == "-" else at
        ranges.append((_code_point(spellings[at]), _code_point(spellings[last])))
        at = last + 1
    if any(low > high for low, high in ranges):
        raise _invalid(f"[{''.join(spellings):.40}] has a range that runs backwards")
    if not negated:
        return _within_unicode(ranges)
    gaps, start = [], 0
    for low, high in sorted(ranges):
        gaps.append((start, low - 1))
        start = max(start, high + 1)
    return _within_unicode([*gaps, (start, UNICODE[-1][1])])


def _within_unicode(ranges: list[tuple[int, int]]) -> Characters:
    clipped = [(max(low, first), min(high, last)) for low, high in ranges for first, last in UNICODE]
    kept = tuple((low, high) for low, high in clipped if low <= high)
    if not kept:
        raise _invalid("an escape or a class stands for no Unicode character")
    return Characters(kept)


def _code_point(spelling: str) -> int:
    if len(spelling) == 1:
        return ord(spelling)
    if len(spelling) > 2:  # \x, \u or \U, and hexadecimal digits
        return int(spelling[2:], 16)
    if spelling[1] not in _ESCAPES:
        raise _invalid(f"{spelling} is no escape")
    return ord(_ESCAPES[spelling[1]])


def _invalid(cause: str) -> EchodraftError:
    return EchodraftError(f"The grammar is not valid GBNF: {cause}.", param="grammar")
