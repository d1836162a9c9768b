"""Applying a model's Jinja chat template, so that text inside a message stays text."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any

import jinja2
import jinja2.sandbox

from echodraft.errors import EchodraftError, check_text
from echodraft.tokenizer import Tokenizer

Message = Mapping[str, Any]
Tool = Mapping[str, Any]

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n"
    'To call one, answer with:\n<tool_call>\n{{"name": NAME, "arguments": ARGUMENTS_OBJECT}}\n</tool_call>'
)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._source = source or tokenizer.chat_template or CHATML
        names = sorted(tokenizer.control_tokens, key=len, reverse=True)
        self._control = re.compile("(" + ("|".join(map(re.escape, names)) or "(?!)") + ")")

    def encode(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[int]:
        # Marks between the characters of a control token's text hide it from the split below, and are then removed.
        mark = f"ECHODRAFT{secrets.token_hex(8)}"

        def disarm(text: str) -> str:
            return self._control.sub(lambda found: mark.join(found[0]), text)

        text = self._render(_map_strings(plain_messages(messages), disarm), _map_strings(list(tools), disarm))
        check_text("The prompt", text)
        if mark not in text:
            return self._tokenizer.encode(text, control=True, start=True)
        opening = self._tokenizer.encode("", start=True)
        tokens = []
        for index, part in enumerate(self._control.split(text)):
            tokens += self._tokenizer.encode(part.replace(mark, ""), control=index % 2 == 1) if part else []
        return tokens if tokens[: len(opening)] == opening else opening + tokens

    def _render(self, messages: list[dict[str, Any]], tools: list[Tool]) -> str:
        source = (tools and self._tokenizer.tool_template) or self._source
        if not re.search(r"\btools\b", source):
            messages = _with_tools_as_text(messages, tools)
        try:
            return _compile(source).render(
                messages=messages,
                tools=tools or None,
                add_generation_prompt=True,
                bos_token=self._tokenizer.bos_text,
                eos_token=self._tokenizer.eos_text,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise EchodraftError(f"The model's chat template refused these messages: {error}") from None


def plain_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Check messages in OpenAI's form, and return them as templates expect them: each content one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise EchodraftError("The prompt must be a string or a list of one or more chat messages.")
    plain = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise EchodraftError(f"messages[{index}] must be an object with a role and a content.")
        if message.get("content") is None and message["role"] != "assistant":
            raise EchodraftError(f"messages[{index}] has no content.")
        entry = {key: value for key, value in message.items() if value is not None and value != []}
        entry["role"] = "system" if message["role"] == "developer" else message["role"]
        entry["content"] = content_text(message.get("content"), f"messages[{index}].content")
        if "tool_calls" in entry:
            entry["tool_calls"] = _plain_calls(entry["tool_calls"], f"messages[{index}].tool_calls")
        plain.append(entry)
    return plain


def content_text(content: object, name: str) -> str:
    if isinstance(content, list):
        for part in content:
            if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
                kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
                raise EchodraftError(f"{name} has a part of type {kind!r:.40}; only text is supported.")
        content = "".join(part["text"] for part in content)
    check_text(name, "" if content is None else content)
    return str(content or "")


def _plain_calls(calls: Any, name: str) -> list[dict[str, Any]]:
    def parsed(arguments: object) -> object:
        try:
            return json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            return arguments

    try:
        return [
            {**c, "function": {"name": c["function"]["name"], "arguments": parsed(c["function"].get("arguments", {}))}}
            for c in calls
        ]
    except (LookupError, TypeError, AttributeError):
        raise EchodraftError(f"{name} must list calls, each with a function that has a name.") from None


def _with_tools_as_text(messages: list[dict[str, Any]], tools: list[Tool]) -> list[dict[str, Any]]:
    """For a template that knows nothing of tools, spell them out in the Hermes style."""
    spelled = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        if role == "tool" and (tools or "tool_call_id" in message):
            role, parts = "user", [f"<tool_response>\n{parts[0]}\n</tool_response>"]
        parts += [f"<tool_call>\n{_to_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
        spelled.append({"role": role, "content": "\n".join(filter(None, parts))})
    if tools:
        instructions = _TOOL_INSTRUCTIONS.format("\n".join(_to_json(tool) for tool in tools))
        system = spelled.pop(0)["content"] + "\n\n" if spelled[0]["role"] == "system" else ""
        spelled.insert(0, {"role": "system", "content": system + instructions})
    return spelled


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return [_map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)


@cache
def _compile(source: str) -> jinja2.Template:
    """Build the environment that transformers gives templates, since they are written against it."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)  # marks training targets
    return environment.from_string(re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source))
