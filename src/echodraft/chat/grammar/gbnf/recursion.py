"""Finding the recursion in a GBNF grammar, and taking out the kind that a parser cannot follow from the left."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from echodraft.chat.grammar.gbnf.syntax import Choice, Node, Repeat, RuleReference, Series, children_of


def is_recursive(rules: Mapping[str, Node]) -> bool:
    """Tell whether a rule that the root can reach refers to itself, directly or through others."""
    waiting, parents = dict[Node, int](), defaultdict(list)
    for node in nodes_in(rules.values()):
        needs = (rules[node.name],) if isinstance(node, RuleReference) else children_of(node)
        waiting[node] = len(needs)
        for each in needs:
            parents[each].append(node)
    finite = [node for node, needs in waiting.items() if not needs]
    for node in finite:  # which grows
        for parent in parents[node]:
            waiting[parent] -= 1
            if not waiting[parent]:
                finite.append(parent)
    return waiting[rules["root"]] > 0


def without_direct_left_recursion(rules: Mapping[str, Node]) -> dict[str, Node]:
    """Rewrite `sum ::= sum "+" term | term` as `sum ::= term ("+" term)*`."""
    rewritten = dict(rules)
    for name, body in rules.items():
        if not isinstance(body, Choice):
            continue
        beginnings, continuations = list[Node](), list[Node]()
        for option in body.parts:
            first, *rest = option.parts if isinstance(option, Series) and option.parts else (option,)
            if isinstance(first, RuleReference) and first.name == name:
                continuations.append(Series(tuple(rest)))
            else:
                beginnings.append(option)
        if beginnings and continuations:
            rewritten[name] = Series((Choice(tuple(beginnings)), Repeat(Choice(tuple(continuations)), 0, None)))
    return rewritten


def nodes_in(roots: Iterable[Node]) -> Iterator[Node]:
    pending, seen = list(roots), set[Node]()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += children_of(node)
            yield node
