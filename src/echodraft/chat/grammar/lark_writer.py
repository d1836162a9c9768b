"""Grammars for answers and for calls, in each family's own spelling, written in llguidance's Lark dialect."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from echodraft.chat.formats.definition import CallSyntax, Format, Tags
from echodraft.chat.formats.gemma4 import QUOTE
from echodraft.chat.formats.minimax import CLOSE, ITEM, NAMESPACE, OPEN
from echodraft.chat.grammar.schema_widening import without_large_numbers
from echodraft.chat.schemas import Schema, alternatives_of, choices_of, properties_of, type_of

Function = Mapping[str, Any]

# Endless white space is valid JSON, and small models fall into it.
MOST_SPACES = 24
_JSON_OPTIONS = {"whitespace_pattern": rf"[ \t\n]{{1,{MOST_SPACES}}}"}
_GAP = rf"/[ \t\r\n]{{1,{MOST_SPACES}}}/?"
_BETWEEN_ENVELOPES = rf"/[ \t\r\n;,]{{1,{MOST_SPACES}}}/?"
_MARGIN = r"/[ \n]{1,4}/?"  # around the reasoning
_LENIENT = {"lenient": True, "coerce_one_of": True}
_ANY_TEXT = "/(?s:.*)/"
_MAX_DEPTH = 6  # of values that are spelled here and not by llguidance; a schema may refer to itself
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}  # and the type, which is read apart
_BARE_KEY = re.compile(r"[\w.$-]+")
_PYTHON_STRING = r"/{0}([^{0}\\]|\\(?s:.))*{0}/"
_UNESCAPED = r"[^'\\]"


class LarkWriter:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def answer(
        self, format: Format, opened: str, may_think: bool, schema: Schema | None, strict: bool, calls: str
    ) -> str:
        """`opened` is the marker with which the prompt began the reasoning, if it did."""
        opener = opened or format.reasoning[0][0]
        opening = ""
        if opened or may_think:
            opening = f"{self._up_to(format.closers_of(opener)[0])} {_MARGIN}"
        if may_think and not opened:
            opening = f"({_MARGIN} {_text(opener)} {opening})?"
        options = [] if schema is None else [f"{_text(format.answer_opener)} {self.json(schema, strict)}"]
        return f"{opening} ({' | '.join(filter(None, [*options, calls]))})"

    def calls(self, syntax: CallSyntax, functions: Sequence[Function], several: bool) -> str:
        before, after = syntax.section[0] + syntax.list_marks[0], syntax.list_marks[1] + syntax.section[1]
        return f"{_text(before)} {self._list(syntax, functions, several)} {_text(after)}"

    def after_trigger(self, syntax: CallSyntax, functions: Sequence[Function], several: bool, own: bool) -> str:
        """The rest of a call that the model has begun, or of a list of calls.

        Unless the spelling is the template's `own`, nothing shows how the model lays its JSON out, so that is free.
        """
        if syntax.arguments == "envelope" and not (own and syntax.beginning == syntax.opener):
            closer = f"{_GAP} {_text(syntax.closers[0])}?" if syntax.closers else ""
            return f"{_GAP} {self._envelopes(functions, several, unbracketed=bool(closer))} {closer}"
        before, after = syntax.list_marks
        if not before:
            return self._call(syntax, functions, syntax.written.partition(syntax.trigger)[2])
        return f"{_text(before.partition(syntax.trigger)[2])} {self._list(syntax, functions, several)} {_text(after)}"

    def bare_calls(self, functions: Sequence[Function], python: CallSyntax | None, several: bool) -> str:
        """Calls with no opener: in JSON, perhaps within a fence, or as a list in the `python` spelling."""
        fenced = self._envelopes(functions, several, unbracketed=True)
        options = [self._envelopes(functions, several, unbracketed=False), f'"```json" {_GAP} {fenced} {_GAP} "```"']
        if python:
            options.append(f'"[" {self._list(python, functions, several)} "]"')
        return self._rule(" | ".join(options))

    def _envelopes(self, functions: Sequence[Function], several: bool, *, unbracketed: bool) -> str:
        """An object with a name and arguments, or a list of such. `unbracketed` ones may follow one another too."""

        def field(keys: str, value: str) -> str:
            return f'({" | ".join(_text(json.dumps(key)) for key in keys.split())}) {_GAP} ":" {_GAP} {value} {_GAP}'

        options = []
        for function in functions:
            name = field("name", _text(json.dumps(function["name"])))
            arguments = field("arguments parameters", self.json(_parameters(function), bool(function.get("strict"))))
            options += [f'{name} "," {_GAP} {arguments}', f'{arguments} "," {_GAP} {name}']
        kind = field("type", _text('"function"'))
        call = self._rule(f'"{{" {_GAP} ({kind} "," {_GAP})? ({" | ".join(options)}) "}}"')
        more_in_list = f'("," {_GAP} {call} {_GAP})*' if several else ""
        more_in_turn = f"({_BETWEEN_ENVELOPES} {call})*" if several and unbracketed else ""
        return self._rule(f'"[" {_GAP} {call} {_GAP} {more_in_list} "]" | {call} {more_in_turn}')

    def _list(self, syntax: CallSyntax, functions: Sequence[Function], several: bool) -> str:
        call = self._call(syntax, functions, syntax.written)
        return f"{call} ({_text(syntax.between)} {call})*" if several else call

    def _call(self, syntax: CallSyntax, functions: Sequence[Function], written: str) -> str:
        options = []
        for function in functions:
            name = json.dumps(function["name"])[1:-1] if syntax.arguments == "envelope" else function["name"]
            arguments = self._arguments(syntax, _parameters(function), bool(function.get("strict")))
            options.append(_filled(written, NAME=_text(name), ARGUMENTS=arguments, INDEX="/[0-9]{1,3}/"))
        return self._rule(" | ".join(options))

    def json(self, schema: Schema, strict: bool) -> str:
        """Unless it is `strict`, keywords that cannot be enforced are ignored."""
        options = _JSON_OPTIONS if strict else _JSON_OPTIONS | _LENIENT
        return self._rule("%json " + json.dumps({**without_large_numbers(schema), "x-guidance": options}))

    def _arguments(self, syntax: CallSyntax, root: Schema, strict: bool) -> str:
        style = syntax.arguments
        if isinstance(style, Tags):
            required = root.get("required") or ()
            arguments = []
            for key, shape in properties_of(root).items():
                options = [self._tagged(style, key, each, root, strict) for each in alternatives_of(shape, root)]
                rule = self._rule(" | ".join(options))
                arguments.append(rule if key in required else f"{rule}?")
            return " ".join(arguments)
        if style == "elements":
            return self._children(root, root, strict, 0)
        if style == "gemma":
            return self._gemma(root, root, strict, 0)
        if style == "python":
            members = {
                key: f"{_keyword(key)} {self._python(shape, root, strict, 0)}"
                for key, shape in properties_of(root).items()
            }
            return self._members(members, root, ", ")
        return self.json(root, strict)

    def _tagged(self, tags: Tags, key: str, shape: Schema, root: Schema, strict: bool) -> str:
        before, after = tags.written.split("VALUE")
        kind = _kind(shape) or "string"
        if tags.type_names:
            string_name, other_name = tags.type_names
            name = string_name if kind == "string" else other_name
        else:
            name = "number" if kind == "integer" else str(kind)
        if kind == "string":
            value = self._string(shape, after)
        else:
            value = f"{self.json(_rooted(shape, root), strict)} {_text(after)}"
        return f"{_filled(before, KEY=_text(key), TYPE=_text(name))} {value}"

    def _children(self, shape: Schema, root: Schema, strict: bool, depth: int) -> str:
        members = {
            key: self._element(key, each, root, strict, depth) for key, each in properties_of(shape, root).items()
        }
        return self._members(members, shape, "")

    def _element(self, key: str, schema: object, root: Schema, strict: bool, depth: int) -> str:
        options, closer = [], f"{CLOSE}{key}>"
        for shape in alternatives_of(schema, root):
            kind, nests = _kind(shape), depth < _MAX_DEPTH
            if kind in ("string", None):  # text ends at the token with which any tag begins
                options.append(f"{self._string(shape, NAMESPACE)} {_text(closer.removeprefix(NAMESPACE))}")
                continue
            if kind == "array" and nests and shape.get("maxItems") != 0:
                item = self._element(ITEM, shape.get("items"), root, strict, depth + 1)
                value = f"{item}{{{shape.get('minItems', 0)},{shape.get('maxItems', '')}}}"
            elif kind == "object" and nests and properties_of(shape, root):
                value = self._children(shape, root, strict, depth + 1)
            else:  # the parser reads JSON here too, which keeps the types that no schema gives
                value = self.json(_rooted(shape, root), strict)
            options.append(f"{value} {_text(closer)}")
        return self._rule(f"{_text(f'{OPEN}{key}>')} ({' | '.join(options)})")

    def _gemma(self, schema: object, root: Schema, strict: bool, depth: int) -> str:
        if depth > _MAX_DEPTH:
            return self._gemma_anything()
        return self._rule(
            " | ".join(self._gemma_one(each, root, strict, depth) for each in alternatives_of(schema, root))
        )

    def _gemma_one(self, shape: Schema, root: Schema, strict: bool, depth: int) -> str:
        kind = _kind(shape)
        if kind == "string":
            return f"{_text(QUOTE)} {self._string(shape, QUOTE)}"
        if kind == "array":
            return _array(self._gemma(shape.get("items"), root, strict, depth + 1), shape, ",")
        if kind == "object" and (properties_of(shape, root) or shape.get("additionalProperties") is False):
            members = {
                key: f"{_text(key + ':')} {self._gemma(inner, root, strict, depth + 1)}"
                for key, inner in sorted(properties_of(shape, root).items())  # as the template writes them
            }
            return f'"{{" {self._members(members, shape, ",")} "}}"'
        if kind in ("object", None):
            return self._gemma_anything(only_objects=kind == "object")
        return self.json(shape, strict)

    def _gemma_anything(self, only_objects: bool = False) -> str:
        string, scalar = self._up_to(QUOTE), self.json({"type": ["number", "boolean", "null"]}, True)
        value = f"r{len(self._lines) + 1}"  # the name that the second rule below will get
        pair = f"/[A-Za-z0-9_ .$-]+:/ {value}"
        mapping = self._rule(f'"{{" ({pair} ("," {pair})*)? "}}"')
        self._rule(f'{_text(QUOTE)} {string} | {scalar} | {mapping} | "[" ({value} ("," {value})*)? "]"')
        return mapping if only_objects else value

    def _python(self, schema: object, root: Schema, strict: bool, depth: int) -> str:
        """Python's spelling of a value, or JSON's, which the parser reads too. Templates print dicts as JSON."""
        options = []
        for shape in alternatives_of(schema, root):
            kind, keywords = _kind(shape), shape.keys() - _ANNOTATIONS
            if kind == "array" and keywords <= {"items", "minItems", "maxItems"} and depth < _MAX_DEPTH:
                options.append(_array(self._python(shape.get("items"), root, strict, depth + 1), shape, ", "))
            elif kind == "string" and not keywords:
                options += [_PYTHON_STRING.format(quote) for quote in "'\""]
            else:
                options.append(self.json(_rooted(shape, root), strict))
                choices = choices_of(shape)
                if choices is None:
                    choices = [each for each in (True, False, None) if type_of(each) == kind]
                    if not (kind or keywords):
                        choices = [True, False, None]
                        options.append(_PYTHON_STRING.format("'"))
                    elif kind == "string" and keywords <= {"minLength", "maxLength", "pattern"}:
                        options.append(f"""{_text("'")} {self._string(shape, "'", _UNESCAPED)}""")
                options += [_text(repr(each)) for each in choices if isinstance(each, str | bool | None)]
        return self._rule(" | ".join(options))

    def _members(self, members: Mapping[str, str], shape: Schema, comma: str) -> str:
        """The members in their order, of which those that are not required may be left out.

        The rules are built from the last member. `first` is for where none has been written yet, and so no comma comes
        first. `rest` is for after one.
        """
        first = rest = '""'
        for key, member in reversed(list(members.items())):
            optional = key not in (shape.get("required") or ())
            first = self._rule(f"{member} {rest} | {first}" if optional else f"{member} {rest}")
            rest = self._rule(f"({_text(comma)} {member}){'?' if optional else ''} {rest}")
        return first

    def _string(self, shape: Schema, closer: str, character: str = ".") -> str:
        """Unquoted text of this shape, and then its closer."""
        choices = [each for each in choices_of(shape) or () if isinstance(each, str)]
        if choices:
            return self._rule(" | ".join(_text(each + closer) for each in choices))
        limits = f"/(?s:{character}{{{shape.get('minLength', 0)},{shape.get('maxLength', '')}}})/"
        pattern = shape.get("pattern")
        if isinstance(pattern, str):
            inner = re.sub(r"(?<!\\)/", r"\\/", pattern.removeprefix("^").removesuffix("$"))
            before = "" if pattern.startswith("^") else ".*"
            after = "" if pattern.endswith("$") else ".*"
            limits += f" & /{before}(?:{inner}){after}/"
        return self._up_to(closer, limits)

    def _up_to(self, closer: str, text: str = _ANY_TEXT) -> str:
        self._lines.append(f"T{len(self._lines)}: {text}")
        return self._rule(f"T{len(self._lines) - 1}", f"[suffix={json.dumps(closer)}]")

    def _rule(self, body: str, attributes: str = "") -> str:
        self._lines.append(f"r{len(self._lines)}{attributes}: {body}")
        return f"r{len(self._lines) - 1}"


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _parameters(function: Function) -> Schema:
    return {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}


def _keyword(key: str) -> str:
    return _text((key if _BARE_KEY.fullmatch(key) else json.dumps(key, ensure_ascii=False)) + "=")


def _kind(shape: Schema) -> object:
    if shape.get("type"):
        return shape["type"]
    choices = choices_of(shape)
    return type_of(choices[0]) if choices else None


def _array(item: str, shape: Schema, comma: str) -> str:
    fewest, most = shape.get("minItems", 0), shape.get("maxItems")
    fewest_more = max(fewest - 1, 0)  # after the first item
    most_more = "" if most is None else max(most - 1, 0)
    if most == 0:
        return '"[" "]"'
    items = f"{item} ({_text(comma)} {item}){{{fewest_more},{most_more}}}"
    optional = "" if fewest else "?"
    return f'"[" ({items}){optional} "]"'


def _filled(written: str, **holes: str) -> str:
    return " ".join(holes.get(part, _text(part)) for part in re.split(f"({'|'.join(holes)})", written))


def _rooted(shape: Schema, root: Schema) -> Schema:
    """Give a part of a schema the definitions that it may refer to."""
    return {**{key: root[key] for key in ("$defs", "definitions") if key in root}, **shape}
