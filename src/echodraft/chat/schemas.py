"""The little that the parser and the grammars must know of a JSON schema."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]
_MAX_DEPTH = 8  # of references and alternatives, which may go round in circles
TYPES = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))
_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def resolved(schema: object, root: Schema) -> Schema:
    """Follow references within `root`. What is no object, or leads nowhere, allows anything."""
    for _ in range(_MAX_DEPTH):
        schema = _unwrapped(schema)
        reference = schema.get("$ref") if isinstance(schema, Mapping) else None
        if not isinstance(reference, str):
            break
        schema = root
        for step in reference.split("/")[1:]:
            schema = schema.get(step) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}


def _unwrapped(schema: object) -> object:
    """pydantic 1 wraps a $ref in an allOf of one item."""
    if not isinstance(schema, Mapping) or "type" in schema or "properties" in schema:
        return schema
    parts = schema.get("allOf")
    return parts[0] if isinstance(parts, list) and len(parts) == 1 else schema


def properties_of(schema: Schema, root: Schema | None = None) -> Schema:
    properties = resolved(schema, root or schema).get("properties")
    return properties if isinstance(properties, Mapping) else {}


def alternatives_of(schema: object, root: Schema) -> list[Schema]:
    """Split a schema by its anyOf, its oneOf or its list of types."""
    schema = resolved(schema, root)
    options = schema.get("anyOf") or schema.get("oneOf")
    parts = [resolved(each, root) for each in options] if isinstance(options, list) else [schema]
    alternatives: list[Schema] = []
    for part in parts:
        if isinstance(part.get("type"), list):
            alternatives += [{**part, "type": name} if name else part for name in part["type"]]
        else:
            alternatives.append(part)
    return alternatives


def part_of(schema: object, root: Schema, key: str | None) -> object:
    """Return the schema of an object's property, or of an array's items if `key` is None."""
    for each in alternatives_of(schema, root):
        if key is None:
            part = each.get("items")
        else:
            part = properties_of(each, root).get(key, each.get("additionalProperties"))
        if isinstance(part, Mapping):
            return part
    return None


def choices_of(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    choices = schema.get("enum")
    return choices if isinstance(choices, list) else None


def type_of(value: object) -> str:
    return _NAMES.get(type(value), "null")


def types_of(schema: object, root: Schema) -> set[str]:
    """Name the JSON types that a schema allows; none if it does not say."""
    types: set[str] = set()
    for each in alternatives_of(schema, root):
        if isinstance(each.get("type"), str):
            types.add(each["type"])
        else:
            types.update(map(type_of, choices_of(each) or ()))
    return types
