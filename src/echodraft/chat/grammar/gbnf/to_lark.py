"""Writing a GBNF grammar in llguidance's Lark dialect."""

from collections.abc import Mapping

from echodraft.chat.grammar.gbnf.recursion import is_recursive
from echodraft.chat.grammar.gbnf.syntax import Characters, Choice, Node, Repeat, RuleReference, Series

# llguidance works out all the text that a grammar forces, and that may have no end.
_HEADER = '%llguidance {"no_forcing": true}'


def lark_of(rules: Mapping[str, Node]) -> str:
    """GBNF is defined on characters, and llguidance's lexer is greedy: a lexeme takes all the text that it can.

    So a grammar becomes one lexeme, whose parts Lark names in capitals. If it has recursion, each character is one.
    """
    prefix = "r" if is_recursive(rules) else "T"
    names: dict[Node, str] = {}
    pending: list[Node] = []

    def name_of(node: Node) -> str:
        if isinstance(node, Characters):
            return f"/{_class_of(node)}/"
        if node not in names:
            names[node] = f"{prefix}{len(names)}"
            pending.append(node)
        return names[node]

    lines = [_HEADER, f"start: {name_of(rules['root'])}"]
    for node in pending:  # which grows
        if isinstance(node, RuleReference):
            body = name_of(rules[node.name])
        elif isinstance(node, Repeat):
            most = "" if node.most is None else node.most
            counts = f"{{{node.fewest},{most}}}"
            body = name_of(node.part) + counts if node.most != 0 else ""
        elif isinstance(node, Series | Choice):
            separator = " " if isinstance(node, Series) else " | "
            body = separator.join(map(name_of, node.parts))
        lines.append(f"{names[node]}: " + (body or '""'))
    return "\n".join(lines)


def _class_of(node: Characters) -> str:
    def spelled(point: int) -> str:
        return chr(point) if point > 0x7F or chr(point).isalnum() else f"\\x{point:02x}"

    ranges = "".join(f"{spelled(low)}-{spelled(high)}" if low < high else spelled(low) for low, high in node.ranges)
    low, high = node.ranges[0]
    is_one_character = len(node.ranges) == 1 and low == high
    return ranges if is_one_character else f"[{ranges}]"
