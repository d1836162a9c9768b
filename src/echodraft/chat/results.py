"""What Python programs get back: a whole result, or a chunk for each pass."""

import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from echodraft.chat.completion import outcome_of, steps_of
from echodraft.chat.events import CallArguments, CallEnd, CallStart, Event, ToolCall, calls_in
from echodraft.chat.reply import reply_of
from echodraft.decoding.generation import FinishReason, Stats
from echodraft.progress import logger
from echodraft.tokenizer import Tokenizer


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


class Chunker:
    """Makes the chunks of one answer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._open_call: list[Event] = []

    def __call__(self, events: list[Event]) -> Chunk:
        reply, steps, calls = reply_of(events), steps_of(events), list[ToolCall]()
        for event in events:
            if isinstance(event, CallStart | CallArguments | CallEnd):
                self._open_call.append(event)
            if isinstance(event, CallEnd):
                calls, self._open_call = calls + calls_in(self._open_call), []
        logprobs = [
            self._logprob(step.token, step.logprobs.chosen, [self._logprob(*pair, []) for pair in step.logprobs.top])
            for step in steps
            if step.logprobs
        ]
        return Chunk(reply.content, [step.token for step in steps], reply.reasoning, calls, logprobs or None)

    def _logprob(self, token: int, logprob: float, top: list[Logprob]) -> Logprob:
        return Logprob(token, self._tokenizer.decode([token]), logprob, top)


def result_of(
    events: list[Event], tokenizer: Tokenizer, schema: dict[str, Any] | type[BaseModel] | None = None
) -> Result:
    whole, outcome, parsed = Chunker(tokenizer)(events), outcome_of(events), None
    if schema is not None and outcome.reason == "length":
        logger.warning("An answer was cut off by max_tokens or the context, so it has no parsed value.")
    elif schema is not None and not whole.tool_calls:
        try:
            parsed = json.loads(whole.text) if isinstance(schema, dict) else schema.model_validate_json(whole.text)
        except ValueError as error:  # a stop string cut it, or the model's own validators refuse it
            logger.warning(f"An answer has no parsed value: {error}")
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
