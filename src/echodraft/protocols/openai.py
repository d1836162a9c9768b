"""What OpenAI's two completion protocols share: most options, and the envelope of a reply."""

import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import Field

from echodraft import __version__
from echodraft.chat.completion import outcome_of, steps_of
from echodraft.chat.events import Event, Finish
from echodraft.chat.request import ChatRequest
from echodraft.chat.templates.messages import content_text
from echodraft.config.request import RequestParams
from echodraft.decoding.generation import Outcome, Stats
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import BodyModel
from echodraft.protocols.common_options import LLAMA_IGNORED, CompletionOptions, SamplingBody, repeated
from echodraft.protocols.wire import Json, ReplyContext, encode, frame, logprob_entry, timings

_DONE = b"data: [DONE]\n\n"


class StreamOptions(BodyModel):
    include_usage: bool | None = None


class Prediction(BodyModel):
    type: Literal["content"] = "content"
    content: str | list[Any]


class ResponseFormat(BodyModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None
    shape: dict[str, Any] | None = Field(default=None, alias="schema")

    def wanted(self) -> tuple[Json | None, bool]:
        """Return the schema, from any of the places where clients put it, and whether it is strict."""
        wrapper = self.json_schema or {}
        bare = {key: value for key, value in wrapper.items() if key not in ("name", "description", "strict", "schema")}
        if self.type == "json_schema" and self.json_schema is None and self.shape is None:
            raise ApiError(400, "response_format of type json_schema needs json_schema.", "response_format")
        shape = wrapper.get("schema")
        if shape is None:
            shape = self.shape
        if shape is None:
            shape = bare or {"type": "object"}
        if not isinstance(shape, dict):
            raise ApiError(400, "The schema of response_format must be an object.", "response_format")
        strict = wrapper.get("strict") is True
        return (None if self.type == "text" else shape), strict


@dataclass
class _Response:
    """What the choices of one response share."""

    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))
    outcomes: list[Outcome] = field(default_factory=list)  # of the choices that have been sent


class OpenAiBody(SamplingBody, CompletionOptions):
    ignored = LLAMA_IGNORED | (
        {"user", "metadata", "service_tier", "safety_identifier", "usage"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"}
        | {"keep_alive", "verbosity", "web_search_options"}
        | {"return_tokens", "response_fields"}  # llama-server acts on these only in its own form of reply
    )
    unsupported: ClassVar[dict[str, object]] = {
        "best_of": 1,
        "echo": False,
        "suffix": "",
        "modalities": ["text"],
        "reasoning_effort": "none",
    }

    stream_options: StreamOptions = StreamOptions()
    prediction: Prediction | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    verbose: bool = False  # llama-server's: whether a whole reply shows the prompt

    @cached_property
    def response(self) -> _Response:
        return _Response()

    def requests(self, defaults: RequestParams) -> list[ChatRequest]:
        return repeated([self.request(defaults)], self.repeats)

    def gathered(self, wholes: list[Json]) -> Json:
        """The last has the usage of them all."""
        return wholes[-1] | {"choices": [choice for whole in wholes for choice in whole["choices"]]}

    def request_for(
        self, defaults: RequestParams, max_tokens: int | None, top_logprobs: int | None, **more: Any
    ) -> ChatRequest:
        prediction = content_text(self.prediction.content, "prediction.content", "") if self.prediction else None
        schema, strict = self.response_format.wanted()
        if self.json_schema is not None:
            if schema is not None:
                raise ApiError(400, "Give a schema in json_schema or in response_format, not in both.", "json_schema")
            schema = self.json_schema
        return self.request_with(
            defaults,
            max_tokens,
            self.stop,
            prediction=prediction,
            schema=schema,
            strict=strict,
            top_logprobs=self.n_probs or top_logprobs,
            after_sampling=self.post_sampling_probs,
            **more,
        )


class OpenAiReply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str
    called_reason = "tool_calls"

    def __init__(self, body: OpenAiBody, context: ReplyContext) -> None:
        self._context = context
        self.shows_tokens = context.request.top_logprobs is not None
        self._verbose = body.verbose or context.verbose
        self._streams = body.stream
        self._streams_usage = body.stream_options.include_usage
        self._outcomes, self._repeats = body.response.outcomes, body.repeats
        self._head = {
            "id": f"{self.id_prefix}-{body.response.id}",
            "created": body.response.created,
            "model": context.model,
            "system_fingerprint": f"echodraft-{__version__}",
        }

    @property
    def echoed_bytes(self) -> int:
        return len(encode(self._context.prompt_text)) if self._verbose and not self._streams else 0

    @abstractmethod
    def answer(self, events: list[Event]) -> Json:
        """Return the part of a whole reply's choice that holds the answer."""

    @abstractmethod
    def delta(self, events: list[Event]) -> Json:
        """Return the same for a chunk."""

    @abstractmethod
    def logprobs(self, entries: list[Json]) -> Json: ...

    def whole(self, events: list[Event]) -> Json:
        outcome = outcome_of(events)
        self._outcomes.append(outcome)
        reply = self.envelope(self.whole_object, events, self.answer(events))
        if self._verbose:
            reply["__verbose"] = {"prompt": self._context.prompt_text}
        return reply | {"usage": self._usage()} | self._timings(outcome.stats)

    def opening(self) -> bytes:
        return self.chunk([])

    def chunk(self, events: list[Event], **notes: Json) -> bytes:
        return frame(self.envelope(self.chunk_object, events, self.delta(events)) | notes)

    def closing(self, finish: Finish) -> list[bytes]:
        self._outcomes.append(finish.outcome)
        chunks = [self.envelope(self.chunk_object, [finish], self.delta([finish]))]
        if self._streams_usage and self._context.last:
            chunks.append({**chunks[0], "choices": [], "usage": self._usage()})
        chunks[-1] |= self._timings(finish.outcome.stats)
        frames = [frame(chunk) for chunk in chunks]
        return [*frames, _DONE] if self._context.last else frames

    def failure(self, error: ApiError) -> list[bytes]:
        return [frame(error.body()), _DONE]

    def envelope(self, kind: str, events: list[Event], content: Json) -> Json:
        tokenizer, ids = self._context.tokenizer, self._context.request.after_sampling
        entries = [logprob_entry(tokenizer, step, ids=ids) for step in steps_of(events) if step.logprobs]
        reason = None
        if events and isinstance(events[-1], Finish):
            reason = self.called_reason if events[-1].called else events[-1].outcome.reason
        choice = {
            "index": self._context.index,
            "logprobs": self.logprobs(entries) if entries else None,
            "finish_reason": reason,
        }
        return {**self._head, "object": kind, "choices": [choice | content]}

    def _usage(self) -> Json:
        """A prompt counts once, however often it is answered."""
        outcomes = self._outcomes
        prompts = [outcome.stats for outcome in outcomes[:: self._repeats]]
        prompt_tokens = sum(stats.prompt_tokens for stats in prompts)
        output_tokens = sum(outcome.stats.output_tokens for outcome in outcomes)
        usage: Json = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
        }
        if not self._context.hides_drafting:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(stats.cached_tokens for stats in prompts)}
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": sum(outcome.prediction_accepted for outcome in outcomes),
                "rejected_prediction_tokens": sum(outcome.prediction_rejected for outcome in outcomes),
            }
        return usage

    def _timings(self, stats: Stats) -> Json:
        return {} if self._context.hides_drafting else {"timings": timings(stats)}
