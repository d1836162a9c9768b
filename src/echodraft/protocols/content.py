"""Turning the parts of a message, in any protocol, into the one text that a model reads."""

import json
import re
from collections.abc import Mapping

from echodraft.chat.templates.messages import content_text
from echodraft.protocols.api_error import ApiError

# Claude Code's. It changes with each request, which would defeat the prompt cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:(?: *[\w-]+=[^;\n]*;?)* *\n*", re.MULTILINE)
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "an image"),
    **dict.fromkeys(("input_audio", "input_audio_url", "input_audio_file"), "a recording"),
    **dict.fromkeys(("file", "input_file", "document"), "a file"),
}
_BOOKKEEPING = frozenset(
    {"type", "id", "call_id", "tool_use_id", "caller", "cache_control", "fingerprint", "signature"}
)


def without_billing_line(system: str) -> str:
    return _BILLING_LINE.sub("", system)


def plain_text(content: object, name: str, *, from_tool: bool = False) -> str:
    """Join the parts by newlines.

    An image or the like is refused, unless a tool gave it: an agent keeps a result in its history, so a refusal would
    end its session. The model is told what it misses instead.
    """
    if isinstance(content, list):
        content = [_text_part(part, name, from_tool) for part in content]
    return content_text(content, name)


def record_of(item: Mapping[str, object]) -> str:
    """Describe a step that a vendor's own model or tool took earlier in the conversation."""
    return f"[{item.get('type')}: {json.dumps(_readable(item), ensure_ascii=False)}]"


def unseen(what: str) -> str:
    return f"[There is {what} here, which you cannot see.]"


def _text_part(part: object, name: str, from_tool: bool) -> object:
    """A part that has no text is returned as it is, for `content_text` to refuse."""
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        return part
    kind = part["type"]
    citations = part.get("citations")
    if isinstance(citations, dict) and citations.get("enabled"):
        cause = f"{name}: citations.enabled is not supported, since answers here have no citations. Leave it out."
        raise ApiError(400, cause, "citations", "unsupported_parameter")
    if kind == "refusal":
        return {"type": kind, "text": part.get("refusal")}
    if kind == "search_result":
        return _headed(part, ("title", "source"), plain_text(part.get("content"), name, from_tool=from_tool))
    document = _document_content(part)
    if document is not None:
        return _headed(part, ("title", "context"), plain_text(document, name, from_tool=from_tool))
    if from_tool and "text" not in part:
        return {"text": unseen(_MEDIA[kind]) if kind in _MEDIA else record_of(part)}
    return part


def _document_content(part: Mapping[str, object]) -> object:
    source = part.get("source")
    if part.get("type") != "document" or not isinstance(source, dict):
        return None
    return source.get("data") if source.get("type") == "text" else source.get("content")


def _headed(part: Mapping[str, object], fields: tuple[str, ...], text: str) -> dict[str, str]:
    heading = [f"{field.capitalize()}: {part[field]}" for field in fields if part.get(field)]
    return {"text": "\n".join([*heading, text])}


def _readable(value: object) -> object:
    """Leave out ids, and what is encrypted or encoded, which would fill the context and tell the model nothing."""
    if isinstance(value, list):
        return [_readable(item) for item in value]
    if isinstance(value, str) and value.startswith("data:") and ";base64," in value[:100]:
        return unseen("a file")
    if not isinstance(value, dict):
        return value
    kind = str(value.get("type"))
    if kind in _MEDIA and _document_content(value) is None:
        return unseen(_MEDIA[kind])
    if kind == "image_generation_call":
        value = value | {"result": unseen("an image")}
    return {
        key: _readable(item)
        for key, item in value.items()
        if item is not None and key not in _BOOKKEEPING and not key.startswith("encrypted_")
    }
