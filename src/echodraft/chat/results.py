"""What Python programs get back: a whole result, or a chunk for each pass."""

import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from echodraft.chat.completion import outcome_of, steps_of
from echodraft.chat.events import CallArguments, CallEnd, CallStart, Event, Finish, ToolCall, calls_in
from echodraft.chat.reply import reply_of
from echodraft.decoding.generation import FinishReason, Stats
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError

AnswerSchema = Any  # a JSON schema, or a type that pydantic takes


@dataclass(frozen=True)
class Logprob:
    """A token's log probability under the model, before penalties and temperature."""

    token: int
    text: str
    logprob: float
    top_logprobs: list["Logprob"] = field(default_factory=list)  # the likeliest tokens there, the best first


@dataclass(frozen=True)
class Chunk:
    """What one pass added. Text lags the tokens while a character or a possible stop string is incomplete."""

    text: str
    tokens: list[int]
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # those that this pass completed
    logprobs: list[Logprob] | None = None


@dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]  # without the end token
    finish_reason: FinishReason
    stats: Stats
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] | None = None  # one for each token, if they were asked for
    parsed: Any = None  # the value of a whole answer under a schema
    error: str | None = None  # why this prompt of `generate_many` has no answer

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a chat message in OpenAI's form, to add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


class Chunker:
    """Makes the chunks of one answer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._open_call: list[Event] = []

    def __call__(self, events: list[Event]) -> Chunk:
        reply, steps = reply_of(events), steps_of(events)
        calls: list[ToolCall] = []
        for event in events:
            if isinstance(event, CallStart | CallArguments | CallEnd):
                self._open_call.append(event)
            if isinstance(event, CallEnd):
                calls += calls_in(self._open_call)
                self._open_call = []
        logprobs = []
        for step in steps:
            if step.logprobs:
                top = [self._logprob(token, logprob, []) for token, logprob in step.logprobs.top]
                logprobs.append(self._logprob(step.token, step.logprobs.chosen, top))
        return Chunk(reply.content, [step.token for step in steps], reply.reasoning, calls, logprobs or None)

    def _logprob(self, token: int, logprob: float, top: list[Logprob]) -> Logprob:
        return Logprob(token, self._tokenizer.decode([token]), logprob, top)


def result_of(events: list[Event], tokenizer: Tokenizer, schema: AnswerSchema | None = None) -> Result:
    """Gather an answer's events. Under a schema, an answer that is not a whole and valid value raises."""
    whole = Chunker(tokenizer)(events)
    outcome = outcome_of(events)
    parsed = None if schema is None else parsed_answer(events, schema)
    return Result(
        whole.text,
        whole.tokens,
        outcome.reason,
        outcome.stats,
        whole.reasoning,
        whole.tool_calls,
        whole.logprobs,
        parsed,
    )


def parsed_answer(events: list[Event], schema: AnswerSchema) -> Any:
    """Return the value of an answer under a schema, or None if the model called a tool instead.

    That the text is valid JSON does not show that it is whole: the start of a number is another number.
    """
    finish = events[-1]
    assert isinstance(finish, Finish)
    if finish.outcome.reason == "length":
        raise EchodraftError(
            f"The answer was cut off at {finish.outcome.stats.output_tokens:,} tokens, before its JSON was whole. "
            "Raise the length limit (-n, max_tokens) or the context (-c, n_ctx)."
        )
    reply = reply_of(events)
    if reply.tool_calls:
        return None
    if finish.stop is not None and not _is_closed_json(reply.content):
        raise EchodraftError(f"The answer was cut off by the stop string {finish.stop!r}, before its JSON was whole.")
    if not isinstance(schema, dict):
        return _validated(reply.content, schema)
    try:
        return json.loads(reply.content)
    except (ValueError, RecursionError) as error:
        raise EchodraftError(f"The answer is not valid JSON ({error}).") from None


def _is_closed_json(text: str) -> bool:
    """Tell whether the text is a value that nothing more could be added to."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return not text[-1].isdigit()


def _validated(text: str, kind: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_json(text)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc'])) or 'as a whole'}: {fault['msg']}" for fault in error.errors())
        name = kind.__name__ if isinstance(kind, type) else kind
        raise EchodraftError(f"The answer is not a valid {name} ({'; '.join(faults)}).") from error
