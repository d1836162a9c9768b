"""The one request type, whichever protocol, command or function it came from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, cast, get_args

from echodraft.chat.functions import described
from echodraft.chat.infill import Infill
from echodraft.chat.templates.messages import Message, Tool, function_of, plain_messages
from echodraft.chat.text_stream import StopRules
from echodraft.config.request import GenerateOptions
from echodraft.config.sampling import SamplingParams
from echodraft.util.errors import EchodraftError, check_integer, check_text

Prompt = str | Sequence[Message] | Sequence[int]
ToolChoice = Literal["auto", "required", "none"]


@dataclass(frozen=True)
class Spliced:
    """A prompt of token ids and texts, each of which is tokenised alone."""

    parts: Sequence[int | str]


@dataclass(frozen=True)
class Tools:
    offered: Sequence[Tool] = ()  # in OpenAI's form, which templates expect
    choice: ToolChoice = "auto"  # under "none" the tools stay in the prompt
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
class ReasoningBudget:
    tokens: int = -1  # of reasoning, after which it is closed; -1 for no limit
    message: str = ""  # is written at the end of reasoning that the budget closes

    def __post_init__(self) -> None:
        check_integer("The thinking budget", self.tokens, -1)
        check_text("reasoning_budget_message", self.message)


@dataclass(frozen=True)
class ChatRequest:
    prompt: Prompt | Infill | Spliced = ""  # a string is completed as it is; messages go through the template
    max_tokens: int | None = None  # None runs to the end of the context, and 0 only prefills the prompt
    sampling: SamplingParams = field(default_factory=SamplingParams)
    _: KW_ONLY

    # For the chat template.
    tools: Tools = field(default_factory=Tools)  # the grammar and the parser read them too
    variables: Mapping[str, Any] = field(default_factory=dict)
    presets: bool = True  # whether the template is also told today's date, and to think if it waits for that
    continues: bool = False  # whether the last message is the beginning of the answer

    # What the model may write.
    schema: Mapping[str, Any] | None = None  # the answer is JSON of this shape
    strict: bool = False  # whether a keyword of it that cannot be enforced is an error
    grammar: str = ""  # in GBNF, for the output after any reasoning that the prompt opens
    budget: ReasoningBudget = field(default_factory=ReasoningBudget)
    ignores_end: bool = False  # whether the model is kept from ending the output
    stops: StopRules = field(default_factory=StopRules)

    # What comes back.
    parsed: bool = False  # whether reasoning and calls are told apart from the text
    top_logprobs: int | None = None  # None for no logprobs
    after_sampling: bool = False  # whether they are of the distribution that is sampled from, not the model's own
    keeps_scores: bool = False  # of every token at every step

    # For drafting and the caches.
    draft: bool = True
    draft_model: bool = True  # whether drafts may use one, if one is loaded
    prediction: str | Sequence[int] | None = None
    one_off: bool = False  # a batch's row: nobody watches it, and only a shared start is worth caching
    cold: bool = False  # whether the whole prompt is read, even if the prompt cache holds it
    keeps_history: bool = True  # whether the answer joins the history that later drafts draw on, and its file

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, 0)
        if self.ignores_end and (self.schema is not None or self.grammar or self.tools.choice == "required"):
            cause = "ignore_eos cannot go with a schema, a grammar or a required call, which must end."
            raise EchodraftError(cause, param="ignore_eos")
        if self.grammar and (self.schema is not None or self.tools.callable()):
            raise EchodraftError("A grammar cannot go with a JSON schema or with tools.", param="grammar")


def request_for(prompt: Prompt, options: GenerateOptions) -> ChatRequest:
    """A schema is shown to the model too, in the system message, which prompts share and so prefill once."""
    schema = options.answer_schema
    needs_template = options.chat or options.system or options.tools or schema is not None
    if isinstance(prompt, str) and prompt and needs_template:
        prompt = [{"role": "user", "content": prompt}]
    is_chat = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
    instructions = [options.system] if options.system else []
    if is_chat and schema is not None:
        instructions.append(f"Answer with JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}")
    if is_chat and instructions:
        prompt = _with_system(prompt, instructions)
    elif not is_chat and not isinstance(prompt, str) and (instructions or options.tools):
        raise EchodraftError("system and tools need the chat template, so the prompt must be a string or messages.")
    return ChatRequest(
        prompt,
        options.max_tokens,
        SamplingParams.of(options),
        stops=StopRules(options.stop),
        prediction=options.prediction,
        draft=options.draft,
        tools=_tools_of(options),
        schema=schema,
        grammar=options.grammar,
        variables=options.template_variables,
        ignores_end=options.ignore_eos,
        parsed=is_chat,
        top_logprobs=options.logprobs,
        budget=ReasoningBudget(options.reasoning_budget, options.reasoning_budget_message),
        cold=not options.cache_prompt,
        keeps_history=options.cache_prompt,
    )


def _with_system(messages: Any, instructions: list[str]) -> list[Message]:
    messages = plain_messages(messages)
    own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, *instructions])}, *messages]


def _tools_of(options: GenerateOptions) -> Tools:
    functions = [described(tool) if callable(tool) else function_of(tool) for tool in options.tools or ()]
    offered = [{"type": "function", "function": function} for function in functions]
    if options.tool_choice in get_args(ToolChoice):
        return Tools(offered, cast(ToolChoice, options.tool_choice))
    return Tools(offered, "required", only=options.tool_choice)
