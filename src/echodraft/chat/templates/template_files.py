"""Reading the chat template that a user gives in place of the model's own."""

import json

import jinja2
import jinja2.sandbox

from echodraft.chat.templates.chat_template import CHATML, compile_template
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import PathLike
from echodraft.util.reading import read_text


def given_template(text: str | None, file: PathLike | None) -> str | None:
    """Return the template that is to take the place of the model's own, if one is given."""
    source = text
    if file:
        source = read_template(file)
    elif text == "chatml":
        source = CHATML
    if source and not file and "{" not in source:
        raise EchodraftError(
            f"--chat-template takes Jinja or chatml, and not the name {source!r:.40}. Leave it out for the model's own."
        )
    try:
        compile_template(source or "")
    except jinja2.TemplateSyntaxError as error:
        raise EchodraftError(f"The chat template is not valid Jinja (line {error.lineno}: {error.message}).") from None
    return source


def read_template(path: PathLike) -> str:
    """Read a Jinja file, or the `chat_template` of a JSON file such as tokenizer_config.json."""
    text = read_text(path)
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        if str(path).lower().endswith(".json") and text.strip():
            raise EchodraftError(f"The chat template file {path} is not valid JSON: {error}.") from None
    else:
        text = _template_in(config, path)
    if not text.strip():
        raise EchodraftError(f"The chat template in {path} is empty.")
    return text


def _template_in(config: object, path: PathLike) -> str:
    found = config.get("chat_template") if isinstance(config, dict) else None
    if isinstance(found, list):  # of named templates
        named = {str(each.get("name")): each.get("template") for each in found if isinstance(each, dict)}
        found, with_tools = named.get("default"), named.get("tool_use")
        if isinstance(found, str) and isinstance(with_tools, str):
            # Jinja drops a template's last line end, and would keep it here.
            plain, with_tools = found.removesuffix("\n"), with_tools.removesuffix("\n")
            return f"{{% if tools %}}{with_tools}{{% else %}}{plain}{{% endif %}}"
    if not isinstance(found, str):
        raise EchodraftError(
            f"{path} is JSON with no chat_template, or with no default one. Give the model's chat_template.jinja."
        )
    return found
