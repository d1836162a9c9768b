"""OpenAI's request bodies: what is accepted, what is refused, and what they mean to the decoder."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from echodraft.decoding.completion import Options, Prompt
from echodraft.decoding.grammar import json_rule
from echodraft.decoding.sampling import Sampling
from echodraft.decoding.templates import content_text
from echodraft.server.errors import ApiError

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 128
MAX_MESSAGES = 20_000
MAX_TOOLS = 1_024
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1_024

# Options that cannot change the answer.
_HARMLESS = frozenset(
    [
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "cache_prompt",
    ]
)
# Options that we do not have, with the value that asks for nothing.
_OFF = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "modalities": ["text"],
    "reasoning_effort": "none",
    "verbosity": "medium",
}

_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class StreamOptions(_Strict):
    include_usage: bool | None = None


class Prediction(_Strict):
    type: Literal["content"] = "content"
    content: str | list[Any]


class JsonSchema(_Strict):
    shape: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def rule(self) -> str | None:
        if self.type == "json_schema" and not self.json_schema:
            raise ApiError(400, "response_format of type json_schema needs json_schema.", "response_format")
        shape = self.json_schema.shape if self.json_schema else {"type": "object"}
        return None if self.type == "text" else json_rule(shape)


class Function(_Strict):
    name: str = Field(min_length=1, max_length=256)
    parameters: dict[str, Any] | None = None


class ToolSpec(_Strict):
    type: Literal["function"]
    function: Function


class Body(_Strict):
    model: str = ""  # one model is served, under whatever name a client knows it by
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float | None = None
    repeat_penalty: float = 1.0  # llama-server's name for it
    logit_bias: dict[str, float] = {}
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)] = []
    prediction: Prediction | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    draft: bool = True

    def decoder_prompt(self) -> Prompt:
        raise NotImplementedError

    def options(self) -> Options:
        raise NotImplementedError

    def _options(self, max_tokens: int | None, grammar: str | None, **more: Any) -> Options:
        try:
            bias = {int(token): value for token, value in self.logit_bias.items()}
        except ValueError:
            raise ApiError(400, "The keys of logit_bias must be token ids.", "logit_bias") from None
        sampling = Sampling(
            self.temperature,
            self.seed,
            0 if self.top_k == -1 else self.top_k,  # vLLM's clients send -1 for off
            self.top_p,
            self.min_p,
            self.repeat_penalty if self.repetition_penalty is None else self.repetition_penalty,
            self.frequency_penalty,
            self.presence_penalty,
            bias,
        )
        stops = [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]
        prediction = content_text(self.prediction.content, "prediction.content") if self.prediction else None
        return Options(None if max_tokens == -1 else max_tokens, sampling, stops, prediction, grammar=grammar, **more)


class CompletionBody(Body):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: int | None = 16
    logprobs: int | None = Field(None, ge=0, le=20)

    def decoder_prompt(self) -> Prompt:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return self.prompt or ""  # type: ignore[return-value]  # a string or token ids
        if len(self.prompt) > 1:
            raise ApiError(400, "A prompt that lists several prompts is not supported; send one each.", "prompt")
        return self.prompt[0]

    def options(self) -> Options:
        rule = self.response_format.rule()
        return self._options(self.max_tokens, rule and f"start: {rule}", alternatives=self.logprobs)


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[ToolSpec] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ToolSpec = "auto"
    parallel_tool_calls: bool = True

    def decoder_prompt(self) -> Prompt:
        return self.messages

    def callable_functions(self) -> list[Function]:
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, ToolSpec):
            functions = [function for function in functions if function.name == self.tool_choice.function.name]
        if not functions and self.tool_choice not in ("none", "auto"):
            raise ApiError(400, "tool_choice asks for a function that tools does not list.", "tool_choice")
        return functions

    def options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        tools = [] if self.tool_choice == "none" else [tool.model_dump(exclude_unset=True) for tool in self.tools]
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        alternatives = self.top_logprobs if self.logprobs else None
        return self._options(max_tokens, self._grammar(), tools=tools, alternatives=alternatives)

    def _grammar(self) -> str | None:
        functions, answer = self.callable_functions(), self.response_format.rule()
        must_call = self.tool_choice not in ("none", "auto")
        if not must_call and not answer:
            return None
        rules = {} if must_call else {"answer": answer}
        for index, function in enumerate(functions):
            opening = json.dumps(f'{{"name": {json.dumps(function.name)}, "arguments": ')
            shape = {"type": "object", **(function.parameters or {"additionalProperties": False})}
            rules[f"call{index}"] = f'{opening} arguments{index} "}}"\narguments{index}: {json_rule(shape)}'
        return "\n".join([f"start: {' | '.join(rules)}", *(f"{name}: {rule}" for name, rule in rules.items())])


B = TypeVar("B", bound=Body)


def parse_body(data: bytes, kind: type[B]) -> B:
    try:
        raw = json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(raw, dict):
        raise ApiError(400, "The body must be a JSON object.")
    _check_nesting(raw)
    given = {name: value for name, value in raw.items() if value is not None}
    for name, value in given.items():
        if name not in kind.model_fields and name not in _HARMLESS and _OFF.get(name) != value:
            allowed = f" other than {json.dumps(_OFF[name])}" if name in _OFF else ""
            raise ApiError(
                400, f"The option {name[:80]!r}{allowed} is not supported.", name[:80], "unsupported_parameter"
            )
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        place = [str(part)[:80] for part in first["loc"]] or ["body"]
        raise ApiError(400, f"{'.'.join(place)}: {first['msg']}.", place[0]) from None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        items = (item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return
    raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError(400, f"The body is nested more than {MAX_NESTING} levels deep.")
