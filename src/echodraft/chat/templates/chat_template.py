"""Applying a model's Jinja chat template, so that text inside a message stays text."""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from copy import deepcopy
from datetime import datetime
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import jinja2
import jinja2.sandbox

from echodraft.chat.formats import format_of
from echodraft.chat.templates.escaping import ControlEscaper
from echodraft.chat.templates.messages import Message, Tool, plain_messages
from echodraft.chat.templates.outlines import Outline, is_garbled
from echodraft.chat.templates.presets import with_reasoning_switches
from echodraft.chat.templates.probing import Prober, fallbacks
from echodraft.chat.templates.repairs import Conversation, Repairs, to_json
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError, check_text

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Rendered(NamedTuple):
    text: str
    tokens: list[int]
    tools_as_text: bool  # whether the template could not show the tools itself


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.source = source or tokenizer.chat_template or CHATML
        self.tool_source = source or tokenizer.tool_template or self.source
        self._format = format_of(self.tool_source)
        self._escaper = ControlEscaper(tokenizer, self.source + self.tool_source)
        self._probed = lru_cache(32)(self._probe)

    def encode(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[int]:
        return self.render(messages, tools).tokens

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] = {},
        continues: bool = False,
    ) -> Rendered:
        """If it `continues`, the prompt ends within the last message, which is the assistant's."""
        try:
            plain, tools, variables = _map_strings([plain_messages(messages), tools, variables], self._escaper.escape)
        except RecursionError:
            raise EchodraftError("A call's arguments are nested too deeply.", param="messages") from None
        end = f"ECHODRAFT{secrets.token_hex(8)}"
        if continues:
            if plain[-1]["role"] != "assistant" or "tool_calls" in plain[-1]:
                raise EchodraftError("Only an assistant's text can be continued.", param="continue_final_message")
            plain[-1]["content"] += end
        settings = {"add_generation_prompt": not continues, **with_reasoning_switches(variables)}
        text, repairs = self._whole_rendering(Conversation(plain, list(tools)), settings)
        text = text.partition(end)[0]
        check_text("The prompt", text)
        return Rendered(self._escaper.unescape(text), self._escaper.encode(text), repairs.tools_as_text)

    def _whole_rendering(self, conversation: Conversation, settings: Mapping[str, Any]) -> tuple[str, Repairs]:
        """Use the first repairs under which the template shows every part."""
        outline = Outline(conversation)
        source = self.tool_source if conversation.tools else self.source
        failure, missing = "", list[str]()
        for repairs in self._candidates(source, bool(conversation.tools), settings):
            try:
                shown = self._run(source, settings, outline.conversation, repairs)
                if is_garbled(shown):
                    continue
                left_out = outline.missing_from(shown)
                if not left_out:
                    return self._run(source, settings, conversation, repairs), repairs
            except Exception as error:  # a template is a program, and may raise anything
                failure = failure or str(error)
                continue
            if not missing or len(left_out) < len(missing):
                missing = left_out
        if missing:
            raise EchodraftError(
                f"The model's chat template leaves out {missing[0]}, so the model would not see it. "
                "Send it in another role, or give another template with --chat-template-file.",
                param="messages",
            )
        raise EchodraftError(f"The model's chat template refused these messages: {failure}")

    def _candidates(self, source: str, with_tools: bool, settings: Mapping[str, Any]) -> Iterator[Repairs]:
        switches = frozenset((name, value) for name, value in settings.items() if isinstance(value, bool))
        knows_tools = bool(re.search(r"\btools\b", source))
        ways = (False, True) if knows_tools else (True,)
        for tools_as_text in ways:
            repairs = self._probed(source, switches, with_tools, tools_as_text)
            yield repairs
            yield from fallbacks(repairs, self._format)

    def _probe(self, source: str, switches: Set[tuple[str, bool]], with_tools: bool, tools_as_text: bool) -> Repairs:
        render = partial(self._run, source, dict(switches) | {"add_generation_prompt": True})
        return Prober(render, self._format, with_tools=with_tools).repairs(tools_as_text=tools_as_text)

    def _run(self, source: str, settings: Mapping[str, Any], conversation: Conversation, repairs: Repairs) -> str:
        messages, tools = deepcopy(repairs.applied(conversation))  # a template may change them
        ours = {"bos_token": self.tokenizer.bos_text, "eos_token": self.tokenizer.eos_text}
        if repairs.fill_variables:  # firefunction's template needs these
            ours |= {"functions": "[]", "datetime": datetime.now().strftime("%b %d %Y")}
        has_tools = bool(tools) or repairs.fill_variables  # which wants an empty list in place of None
        given = {"messages": messages, "tools": tools if has_tools else None}
        return compile_template(source).render({**ours, **settings, **given})


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return [_map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)


@cache
def compile_template(source: str) -> jinja2.Template:
    """Build the environment that transformers gives templates. Some change lists too, as llama.cpp lets them."""
    environment = jinja2.sandbox.SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)  # marks training targets
    return environment.from_string(re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source))
