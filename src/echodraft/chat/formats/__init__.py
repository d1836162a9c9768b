"""How each family of models marks its reasoning and its calls. definition.py explains the fields."""

import re
from dataclasses import replace

from echodraft.chat.formats import (
    deepseek,
    gemma4,
    glm,
    gpt_oss,
    granite,
    hermes,
    kimi,
    lfm2,
    llama,
    minimax,
    mistral,
    nemotron,
    qwen_xml,
)
from echodraft.chat.formats.definition import Format
from echodraft.util.errors import EchodraftError

# A template is tried against them in this order, since several families use Hermes's tag too.
_FAMILIES = (gpt_oss, gemma4, kimi, deepseek, glm, qwen_xml, minimax, nemotron, granite, lfm2, mistral, llama, hermes)
FORMATS: dict[str, Format] = {each.FORMAT.name: each.FORMAT for each in _FAMILIES}
_GENERIC = replace(hermes.FORMAT, calls=(hermes.CALL, mistral.LISTED))


def named_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise EchodraftError(f"The chat format must be one of {', '.join(sorted(FORMATS))}, not {name!r}.")
    return FORMATS[name]


def format_of(template: str, name: str | None = None) -> Format:
    """Return the format that is named, or else the one that a chat template shows."""
    format = _detected(template) if name is None else named_format(name)
    return format.for_template(template)


def _detected(template: str) -> Format:
    for format in FORMATS.values():
        if any(re.search(sign, template) for sign in format.signs):
            return format
    return _GENERIC


def with_hermes_calls(native: Format) -> Format:
    """For a prompt that had to describe the tools as text, which asks for calls in Hermes's way."""
    return replace(native, calls=(hermes.CALL, *native.calls), bare_calls=True)
