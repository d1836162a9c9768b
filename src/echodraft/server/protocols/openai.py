"""What OpenAI's two completion protocols share: most options, and the envelope of a reply."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

from pydantic import Field

from echodraft import __version__
from echodraft.chat.completion import outcome_of, steps_of
from echodraft.chat.events import Event, Finish
from echodraft.chat.request import ChatRequest
from echodraft.chat.templates import content_text
from echodraft.decoding.generation import Outcome, Stats
from echodraft.decoding.sampling import Sampling
from echodraft.server.bodies import Schema
from echodraft.server.errors import ApiError
from echodraft.server.protocols.options import SamplingBody, Stop, Stops
from echodraft.server.protocols.wire import Json, Speaker, frame, logprob_entry, timings

_DONE = b"data: [DONE]\n\n"


class StreamOptions(Schema):
    include_usage: bool | None = None


class Prediction(Schema):
    type: Literal["content"] = "content"
    content: str | list[Any]


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None
    shape: dict[str, Any] | None = Field(default=None, alias="schema")

    def wanted(self) -> tuple[Json | None, bool]:
        """Return the schema, from any of the places where clients put it, and whether it is strict."""
        wrapper = self.json_schema or {}
        bare = {key: value for key, value in wrapper.items() if key not in ("name", "description", "strict", "schema")}
        if self.type == "json_schema" and self.json_schema is None and self.shape is None:
            raise ApiError(400, "response_format of type json_schema needs json_schema.", "response_format")
        shape = next(
            each for each in (wrapper.get("schema"), self.shape, bare or {"type": "object"}) if each is not None
        )
        if not isinstance(shape, dict):
            raise ApiError(400, "The schema of response_format must be an object.", "response_format")
        return None if self.type == "text" else shape, wrapper.get("strict") is True


class OpenAiBody(SamplingBody):
    harmless = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "include_reasoning", "usage"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "cache_control"}
        | {"id_slot", "timings_per_token", "return_progress", "n_keep", "keep_alive"}
    )
    lacking: ClassVar[dict[str, object]] = {
        "n": 1,
        "best_of": 1,
        "echo": False,
        "suffix": "",
        "modalities": ["text"],
        "reasoning_effort": "none",
        "verbosity": "medium",
    }

    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    stop: Stop | Stops = Field([])
    prediction: Prediction | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    json_schema: dict[str, Any] | None = None  # llama-server's short form of it

    def request_for(self, defaults: Sampling, max_tokens: int | None, **more: Any) -> ChatRequest:
        prediction = content_text(self.prediction.content, "prediction.content", "") if self.prediction else None
        schema, strict = self.response_format.wanted()
        if self.json_schema is not None:
            if schema is not None:
                raise ApiError(400, "Give a schema in json_schema or in response_format, not in both.", "json_schema")
            schema = self.json_schema
        return self.request_with(
            defaults, max_tokens, self.stop, prediction=prediction, schema=schema, strict=strict, **more
        )


class OpenAiReply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: OpenAiBody, speaker: Speaker) -> None:
        self._speaker = speaker
        self.shows_tokens = speaker.request.alternatives is not None
        self._streams_usage = body.stream_options.include_usage
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": speaker.model,
            "system_fingerprint": f"echodraft-{__version__}",
        }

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
        reply = self.envelope(self.whole_object, events, self.answer(events))
        return reply | {"usage": self._usage(outcome)} | self._timings(outcome.stats)

    def opening(self) -> bytes:
        return self.chunk([])

    def chunk(self, events: list[Event]) -> bytes:
        return frame(self.envelope(self.chunk_object, events, self.delta(events)))

    def closing(self, finish: Finish) -> list[bytes]:
        chunks = [self.envelope(self.chunk_object, [finish], self.delta([finish]))]
        if self._streams_usage:
            chunks.append({**chunks[0], "choices": [], "usage": self._usage(finish.outcome)})
        chunks[-1] |= self._timings(finish.outcome.stats)
        return [*map(frame, chunks), _DONE]

    def failure(self, error: ApiError) -> list[bytes]:
        return [frame(error.body()), _DONE]

    def envelope(self, kind: str, events: list[Event], content: Json) -> Json:
        entries = [logprob_entry(self._speaker.tokenizer, step) for step in steps_of(events) if step.logprobs]
        reasons = (
            "tool_calls" if last.called else last.outcome.reason for last in events[-1:] if isinstance(last, Finish)
        )
        choice = {
            "index": 0,
            "logprobs": self.logprobs(entries) if entries else None,
            "finish_reason": next(reasons, None),
        }
        return {**self._head, "object": kind, "choices": [choice | content]}

    def _usage(self, outcome: Outcome) -> Json:
        stats = outcome.stats
        usage: Json = {
            "prompt_tokens": stats.prompt_tokens,
            "completion_tokens": stats.output_tokens,
            "total_tokens": stats.prompt_tokens + stats.output_tokens,
        }
        if not self._speaker.discreet:
            usage["prompt_tokens_details"] = {"cached_tokens": stats.cached_tokens}
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": outcome.prediction_accepted,
                "rejected_prediction_tokens": outcome.prediction_rejected,
            }
        return usage

    def _timings(self, stats: Stats) -> Json:
        return {} if self._speaker.discreet else {"timings": timings(stats)}
