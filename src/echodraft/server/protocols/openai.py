"""What OpenAI's two completion protocols share: most options, and the envelope of a reply."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from echodraft.chat.completion import outcome_of, steps_of
from echodraft.chat.events import Event, Finish
from echodraft.chat.request import ChatRequest, Prompt
from echodraft.chat.templates import content_text
from echodraft.decoding.generation import Outcome, Stats
from echodraft.decoding.sampling import Sampling
from echodraft.server.bodies import Schema
from echodraft.server.errors import ApiError
from echodraft.server.protocols.wire import Body, Json, Speaker, frame

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1_024
_DONE = b"data: [DONE]\n\n"
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


class StreamOptions(Schema):
    include_usage: bool | None = None


class Prediction(Schema):
    type: Literal["content"] = "content"
    content: str | list[Any]


class JsonSchema(Schema):
    shape: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def shape(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and not self.json_schema:
            raise ApiError(400, "response_format of type json_schema needs json_schema.", "response_format")
        return None if self.type == "text" else self.json_schema.shape if self.json_schema else {"type": "object"}


class OpenAiBody(Body):
    harmless = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier"}
        | {"prompt_cache_key", "prompt_cache_retention", "cache_prompt"}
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

    model: str = ""  # one model is served, under whatever name a client knows it by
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
    logit_bias: dict[str, float] = {}  # noqa: RUF012  # pydantic copies defaults
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)] = []  # noqa: RUF012
    prediction: Prediction | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    draft: bool = True

    def request_for(self, prompt: Prompt, max_tokens: int | None, **more: Any) -> ChatRequest:
        stops = [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]
        prediction = content_text(self.prediction.content, "prediction.content") if self.prediction else None
        limit, schema = None if max_tokens == -1 else max_tokens, self.response_format.shape()
        return ChatRequest(prompt, limit, self._sampling(), stops, prediction, self.draft, schema=schema, **more)

    def _sampling(self) -> Sampling:
        try:
            bias = {int(token): value for token, value in self.logit_bias.items()}
        except ValueError:
            raise ApiError(400, "The keys of logit_bias must be token ids.", "logit_bias") from None
        return Sampling(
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


class OpenAiReply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: OpenAiBody, speaker: Speaker) -> None:
        self._speaker = speaker
        self._streams_usage = body.stream_options.include_usage
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": speaker.model,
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
        entries = [
            self._entry(step.token, step.logprobs.chosen)
            | {"top_logprobs": [self._entry(*p) for p in step.logprobs.top]}
            for step in steps_of(events)
            if step.logprobs
        ]
        reasons = (
            "tool_calls" if last.called else last.outcome.reason for last in events[-1:] if isinstance(last, Finish)
        )
        choice = {
            "index": 0,
            "logprobs": self.logprobs(entries) if entries else None,
            "finish_reason": next(reasons, None),
        }
        return {**self._head, "object": kind, "choices": [choice | content]}

    def _entry(self, token: int, logprob: float) -> Json:
        piece = self._speaker.pieces[token]
        return {"token": piece.decode(errors="replace"), "logprob": max(_IMPOSSIBLE, logprob), "bytes": list(piece)}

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
        """Report speed under llama-server's names."""
        read = stats.prompt_tokens - stats.cached_tokens
        timings = {
            "cache_n": stats.cached_tokens,
            "prompt_n": read,
            "prompt_ms": 1000 * stats.first_token_s,
            "prompt_per_token_ms": 1000 * stats.first_token_s / read,
            "prompt_per_second": read / stats.first_token_s if stats.first_token_s else 0.0,
            "predicted_n": stats.output_tokens,
            "predicted_ms": 1000 * stats.decode_s,
            "predicted_per_token_ms": 1000 / stats.tokens_per_second if stats.tokens_per_second else 0.0,
            "predicted_per_second": stats.tokens_per_second,
            "draft_n": stats.drafted,
            "draft_n_accepted": stats.accepted,
        }
        return {} if self._speaker.discreet else {"timings": timings}
