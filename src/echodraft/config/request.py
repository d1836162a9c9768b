"""What a request can ask for beside its prompt. A server's flags give defaults for the same."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PydanticUserError, SkipValidation, TypeAdapter

from echodraft.config.sampling import SamplingParams
from echodraft.config.settings import INT32, ONE_OR_MORE, Flag, json_object
from echodraft.util.paths import as_utf8
from echodraft.util.reading import read_nonempty, read_text

_LLAMA_SWITCH_WORDS = {"enabled": "on", "disabled": "off", "-1": "auto"}  # pydantic itself reads true, false, 1 and 0


def _has_schema(schema: Any) -> Any:
    if schema is None or isinstance(schema, dict):
        return schema
    wanted = "it must be a JSON schema, or a type that pydantic takes"
    if isinstance(schema, str | list | tuple | int | float):
        raise ValueError(f"{wanted}, not {schema!r:.60}.")
    try:
        TypeAdapter(schema).json_schema()
    except (PydanticUserError, NameError, TypeError):
        raise ValueError(f"{wanted}, not {schema!r:.60}.") from None
    return schema


class RequestParams(SamplingParams):
    max_tokens: Annotated[
        Annotated[int, Field(ge=0, le=INT32)] | None,
        Flag(
            "-n --n-predict --predict --max-tokens",
            "The most tokens to generate; -1 or None runs to the end of the context, and 0 only prefills.",
            env="LLAMA_ARG_N_PREDICT",
            parse=lambda text: None if text in ("-1", "-2") else text,
            usual=True,
        ),
    ] = None
    stop: Annotated[
        SkipValidation[Sequence[str]],
        ONE_OR_MORE,
        Flag(
            "--stop -r --reverse-prompt",
            "End the answer before any of these texts. In a flag, \\n is a newline.",
            parse=as_utf8,
            escapes=True,
        ),
    ] = []
    ignore_eos: Annotated[bool, Flag("--ignore-eos", "Never let the model end its answer.")] = False
    json_schema: Annotated[
        Any,
        AfterValidator(_has_schema),
        Flag(
            "--schema -j --json-schema -jf --json-schema-file",
            "A JSON schema that the answer follows: whole or in a file or, in Python, "
            "a dict or any type that pydantic takes.",
            parse=json_object,
            usual=True,
        ),
    ] = Field(default=None, alias="schema")
    grammar: Annotated[
        str,
        Flag("--grammar", "A GBNF grammar that the answer follows.", parse=as_utf8),
        Flag("--grammar-file", "A file with a GBNF grammar that the answer follows.", parse=read_nonempty),
    ] = ""
    draft: Annotated[bool, Flag("--draft/--no-draft", "Whether to draft.")] = True
    cache_prompt: Annotated[
        bool,
        Flag(
            "--cache-prompt/--no-cache-prompt",
            "Use the prompt cache, and keep the answer in the history that later drafts draw on.",
            env="LLAMA_ARG_CACHE_PROMPT",
        ),
    ] = True
    chat_template_kwargs: Annotated[
        dict[str, Any],
        Flag(
            "--chat-template-kwargs",
            "Variables for the chat template, as a JSON object.",
            env="LLAMA_ARG_CHAT_TEMPLATE_KWARGS",
            parse=json_object,
        ),
    ] = {}
    reasoning: Annotated[
        bool | Literal["auto", "on", "off"],
        Flag(
            "-rea --reasoning",
            "Whether the model thinks: on, off, or auto for as its template has it.",
            env="LLAMA_ARG_REASONING",
            parse=lambda text: _LLAMA_SWITCH_WORDS.get(text, text),
            usual=True,
        ),
    ] = "auto"
    reasoning_effort: Annotated[
        str, Flag("--reasoning-effort", "For templates that take one, such as low.", env="LLAMA_ARG_REASONING_EFFORT")
    ] = "default"
    reasoning_budget: Annotated[
        int,
        Field(ge=-1, le=INT32),
        Flag("--reasoning-budget", "The most tokens of thinking; -1 is no limit.", env="LLAMA_ARG_THINK_BUDGET"),
    ] = -1
    reasoning_budget_message: Annotated[
        str,
        Flag(
            "--reasoning-budget-message",
            "Text that is written at the end of the thinking when its budget is spent.",
            env="LLAMA_ARG_THINK_BUDGET_MESSAGE",
            parse=as_utf8,
        ),
    ] = ""
    reasoning_preserve: Annotated[
        bool | None,
        Flag(
            "--reasoning-preserve/--no-reasoning-preserve",
            "Whether earlier turns keep their thinking, if the template can. Default: they do.",
            env="LLAMA_ARG_REASONING_PRESERVE",
        ),
    ] = None

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        if self.json_schema is None or isinstance(self.json_schema, dict):
            return self.json_schema
        return TypeAdapter(self.json_schema).json_schema()

    @property
    def template_variables(self) -> dict[str, Any]:
        variables = effort_variables(None if self.reasoning_effort == "default" else self.reasoning_effort)
        if self.reasoning != "auto":
            variables |= thinking_variables(self.reasoning in (True, "on"))
        if self.reasoning_preserve is not None:
            variables["preserve_reasoning"] = self.reasoning_preserve
        return variables | self.chat_template_kwargs


class GenerateOptions(RequestParams):
    """The options of `Engine.generate`, and of the commands that answer prompts."""

    chat: bool = Field(default=False, description="Take a string as a user's message, as system, tools and schema do.")
    system: Annotated[str | None, Flag("-sys --system", "A system message.", parse=as_utf8, usual=True)] = None
    tools: Sequence[Mapping[str, Any] | Callable[..., object]] | None = Field(
        default=None, description="Functions to call: typed Python functions, or in OpenAI's form."
    )
    tool_choice: str = Field(default="auto", description="auto, none, required, or the name of the function to call.")
    prediction: Annotated[
        SkipValidation[str | Sequence[int] | None],
        Flag("--prediction", "Your guess at the output. As a flag, it names a file.", parse=read_text),
    ] = None
    logprobs: int | None = Field(
        default=None, ge=0, le=100, description="Keep each token's log probability, and those of this many best ones."
    )


def thinking_variables(thinks: bool) -> dict[str, Any]:
    """Say whether to think in each of the ways that templates ask."""
    return {"enable_thinking": thinks, "thinking": thinks}


def effort_variables(effort: str | None) -> dict[str, Any]:
    if effort is None:
        return {}
    return thinking_variables(False) if effort == "none" else thinking_variables(True) | {"reasoning_effort": effort}
