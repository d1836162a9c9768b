"""The one request type, whichever protocol, command or function it came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from echodraft.chat.infill import Infill
from echodraft.chat.templates import Message, Tool
from echodraft.config.sampling import SamplingParams
from echodraft.errors import EchodraftError, check_integer, check_text

Prompt = str | Sequence[Message] | Sequence[int]


@dataclass(frozen=True)
class Spliced:
    """A prompt of token ids and texts, each of which is tokenised alone."""

    parts: Sequence[int | str]


@dataclass(frozen=True)
class Tools:
    offered: Sequence[Tool] = ()  # in OpenAI's form, which templates expect
    choice: Literal["auto", "required", "none"] = "auto"  # under "none" the tools stay in the prompt
    only: str | None = None  # the one function that may be called
    parallel: bool = True
    found: Sequence[Tool] = ()  # these may be called too, and the messages describe them

    def __post_init__(self) -> None:
        if self.choice == "required" and not self.callable():
            raise EchodraftError("tool_choice asks for a function that tools does not list.", param="tool_choice")

    @property
    def strict(self) -> bool:
        return any(function.get("strict") for function in self.callable())

    def callable(self) -> list[Mapping[str, Any]]:
        functions = [] if self.choice == "none" else [tool["function"] for tool in (*self.offered, *self.found)]
        return [function for function in functions if self.only in (None, function["name"])]


@dataclass(frozen=True)
class ChatRequest:
    prompt: Prompt | Infill | Spliced = ""  # a string is completed as it is; messages go through the template
    max_tokens: int | None = 256  # None runs to the end of the context
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop: Sequence[str] = ()
    prediction: str | Sequence[int] | None = None
    draft: bool = True
    draft_model: bool = True  # whether drafts may use one, if one is loaded
    tools: Tools = field(default_factory=Tools)
    schema: Mapping[str, Any] | None = None  # the answer is JSON of this shape
    strict: bool = False  # whether a keyword of it that cannot be enforced is an error
    grammar: str = ""  # in GBNF, for the whole output
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    continues: bool = False  # whether the last message is the beginning of the answer
    ignores_end: bool = False  # whether the model is kept from ending the output
    least_indent: int = 0  # the output ends before a line that is indented less
    line_deadline_s: float | None = None  # once decoding has taken this long, the output ends with its line
    parsed: bool = False  # whether reasoning and calls are told apart from the text
    top_logprobs: int | None = None  # None for no logprobs
    after_sampling: bool = False  # whether they are of the distribution that is sampled from, not the model's own
    keeps_scores: bool = False  # of every token at every step
    thinking_budget: int | None = None  # tokens of reasoning, after which it is closed; None for the default
    cold: bool = False  # whether the whole prompt is read, even if the prompt cache holds it

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, 1)
        if self.thinking_budget is not None:
            check_integer("The thinking budget", self.thinking_budget, -1)  # -1 lifts the default
        if self.grammar and (self.schema is not None or self.tools.callable()):
            raise EchodraftError("A grammar cannot go with a JSON schema or with tools.", param="grammar")
        if not isinstance(self.stop, list | tuple):
            raise EchodraftError(f"stop must be a string or a list of strings, not {type(self.stop).__name__}.")
        for stop in self.stop:
            check_text("stop", stop)
            if not stop:
                raise EchodraftError("stop holds an empty string, which would end every output at once.")


def thinking_variables(thinks: bool) -> dict[str, Any]:
    """Say whether to think in each of the ways that templates ask."""
    return {"enable_thinking": thinks, "thinking": thinks}


def effort_variables(effort: str | None) -> dict[str, Any]:
    if effort is None:
        return {}
    return thinking_variables(False) if effort == "none" else thinking_variables(True) | {"reasoning_effort": effort}
