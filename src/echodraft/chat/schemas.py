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
        if isinstance(schema, Mapping) and isinstance(only := schema.get("allOf"), list) and len(only) == 1:
            schema = schema if "type" in schema or "properties" in schema else only[0]  # as pydantic 1 wraps a $ref
        if not isinstance(schema, Mapping) or not isinstance(reference := schema.get("$ref"), str):
            break
        schema = root
        for step in reference.split("/")[1:]:
            schema = schema.get(step) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}


def properties_of(schema: Schema, root: Schema | None = None) -> Schema:
    properties = resolved(schema, root or schema).get("properties")
    return properties if isinstance(properties, Mapping) else {}


def alternatives_of(schema: object, root: Schema) -> list[Schema]:
    """Split a schema by its anyOf, its oneOf or its list of types."""
    schema = resolved(schema, root)
    options = schema.get("anyOf") or schema.get("oneOf")
    parts = [resolved(each, root) for each in options] if isinstance(options, list) else [schema]
    return [
        {**part, "type": name} if name else part
        for part in parts
        for name in (part["type"] if isinstance(part.get("type"), list) else [None])
    ]


def part_of(schema: object, root: Schema, key: str | None) -> object:
    """Return the schema of an object's property, or of an array's items if `key` is None."""
    for each in alternatives_of(schema, root):
        part = (
            each.get("items") if key is None else properties_of(each, root).get(key, each.get("additionalProperties"))
        )
        if isinstance(part, Mapping):
            return part
    return None


def choices_of(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema.get("enum"), list) else None


def type_of(value: object) -> str:
    return _NAMES.get(type(value), "null")


def types_of(schema: object, root: Schema) -> set[str]:
    """Name the JSON types that a schema allows; none if it does not say."""
    types: set[str] = set()
    for each in alternatives_of(schema, root):
        types |= {each["type"]} if isinstance(each.get("type"), str) else set(map(type_of, choices_of(each) or ()))
    return types
