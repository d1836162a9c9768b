"""Writing a GBNF grammar in llguidance's Lark dialect."""

from collections.abc import Mapping

from echodraft.chat.gbnf.lexemes import lexemes_of, regular_nodes
from echodraft.chat.gbnf.syntax import Characters, Choice, Node, Reference, Repeat, Series, parse_gbnf

# llguidance works out all the text that a grammar forces, and that may have no end.
_HEADER = '%llguidance {"no_forcing": true}'
_MAX_ALIASES = 8  # rules that only name another, and may go round in a circle


def lark_of(gbnf: str) -> str:
    rules = _with_runs_apart(parse_gbnf(gbnf))
    whole = lexemes_of(rules)
    names: dict[tuple[Node, bool], str] = {}
    pending: list[tuple[Node, bool]] = []

    def name_of(node: Node, in_lexeme: bool) -> str:
        """Lark's terminals are in capitals."""
        if isinstance(node, Characters):
            return f"/{_class_of(node)}/"
        key = node, in_lexeme or (node in whole and not isinstance(node, Reference))
        if key not in names:
            names[key] = f"{'T' if key[1] else 'r'}{len(names)}"
            pending.append(key)
        return names[key]

    lines = [_HEADER, f"start: {name_of(rules['root'], False)}"]
    for node, in_lexeme in pending:  # which grows
        if isinstance(node, Reference):
            body = name_of(rules[node.name], in_lexeme)
        elif isinstance(node, Repeat):
            counts = f"{{{node.fewest},{'' if node.most is None else node.most}}}"
            body = name_of(node.part, in_lexeme) + counts if node.most != 0 else ""
        elif isinstance(node, Series | Choice):
            body = (" " if isinstance(node, Series) else " | ").join(name_of(part, in_lexeme) for part in node.parts)
        lines.append(f"{names[node, in_lexeme]}: " + (body or '""'))
    return "\n".join(lines)


def _class_of(node: Characters) -> str:
    def spelled(point: int) -> str:
        return chr(point) if point > 0x7F or chr(point).isalnum() else f"\\x{point:02x}"

    ranges = "".join(spelled(low) + f"-{spelled(high)}" * (low < high) for low, high in node.ranges)
    return ranges if node.ranges == ((node.ranges[0][0],) * 2,) else f"[{ranges}]"


def _with_runs_apart(rules: dict[str, Node]) -> dict[str, Node]:
    """Rewrite `(text | element)*` as `run? (element run?)*`, where text has no recursion and a run is `text+`.

    The language is the same. But no run can follow another now, so each can stay one lexeme.
    """
    regular, rewritten, names = regular_nodes(rules), dict[str, Node](), dict[Node, str]()

    def rewrite(node: Node) -> Node:
        if node in regular or isinstance(node, Characters | Reference):
            return node
        if isinstance(node, Series | Choice):
            return type(node)(tuple(map(rewrite, node.parts)))
        body = _named_by(node.part, rules)
        options = body.parts if isinstance(body, Choice) and node.fewest <= 1 and node.most is None else ()
        if not (texts := tuple(each for each in options if each in regular)):
            return Repeat(rewrite(node.part), node.fewest, node.most)
        if body not in names:  # the elements get a rule of their own, since they may hold this repetition again
            names[body] = f"elements {len(names)}"
            rewritten[names[body]] = rewrite(Choice(tuple(each for each in options if each not in regular)))
        run = Repeat(Choice(texts), 1, None)
        element = Series((Reference(names[body]), Repeat(run, 0, 1)))
        return Choice((Series((run, Repeat(element, 0, None))), Repeat(element, node.fewest, None)))

    try:
        return {name: rewrite(node) for name, node in rules.items()} | rewritten
    except RecursionError:  # the rewriting only saves time
        return rules


def _named_by(node: Node, rules: Mapping[str, Node]) -> Node:
    for _ in range(_MAX_ALIASES):
        node = rules[node.name] if isinstance(node, Reference) else node
    return node
