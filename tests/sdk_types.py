"""The official SDKs' own types: requests that use each of their fields, and strict checks of replies."""

import json
from collections.abc import Iterable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin

import anthropic
import openai
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from typing_extensions import get_type_hints, is_typeddict

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
_TYPES = {
    CHAT: (ChatCompletion, ChatCompletionChunk),
    COMPLETIONS: (openai.types.Completion, openai.types.Completion),
    RESPONSES: (Response, ResponseStreamEvent),
    MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}
_PLAIN = {str: "f", int: 1, float: 0.5, bool: False, object: {}, NoneType: None}
_adapter, _hints = cache(TypeAdapter), cache(get_type_hints)


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


def checked(kind, text):
    _adapter(kind).validate_json(text, strict=True)
    return json.loads(text, parse_constant=_refuse)


def whole(reply):
    assert reply.status_code == 200, reply.text
    return checked(_TYPES[reply.url.path][0], reply.text)


def streamed(reply):
    """Return a stream's events. The SDKs raise an error event without giving it a type, so it is not checked."""
    assert reply.status_code == 200, reply.text
    texts = [line.removeprefix("data: ") for line in reply.text.splitlines() if line.startswith("data: {")]
    untyped = [(event := json.loads(text)).get("type") == "ping" or "error" in event for text in texts]
    kind = _TYPES[reply.url.path][1]
    return [checked(dict if free else kind, text) for text, free in zip(texts, untyped, strict=True)]


def samples(kind, seen):
    """Return values of a type which, together, have each field and each form of it. The first is the least.

    A dictionary type that is in `seen` gives only its least value.
    """
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return list(arguments)
    if origin in (Union, UnionType):
        return [value for each in arguments if each is not NoneType for value in samples(each, seen)]
    if is_typeddict(kind):
        return _dictionaries(kind, seen)
    if origin is not None and issubclass(origin, Mapping):
        return [{}]
    if origin is not None and (origin.__name__ == "SequenceNotStr" or issubclass(origin, Iterable)):
        return [[value] for value in samples(arguments[0], seen)]
    return [_PLAIN[kind]] if kind in _PLAIN else []


def _dictionaries(kind, seen):
    if kind in seen:
        return [seen[kind]]
    seen[kind] = least = {}
    forms = {name: values for name, hint in _hints(kind).items() if (values := samples(hint, seen))}
    marked = get_type_hints(kind, include_extras=True)
    least |= {name: values[0] for name, values in forms.items() if ".Required[" in str(marked[name])[:30]}
    return [least, *(least | {name: value} for name, values in forms.items() for value in values[name in least :])]
