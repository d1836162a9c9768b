"""What the server needs from a protocol, and the pieces that several are made of."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import Field

from echodraft.chat.events import Event, Finish
from echodraft.chat.request import ChatRequest
from echodraft.config.request import RequestParams
from echodraft.config.settings import INT32
from echodraft.decoding.generation import Stats, Step
from echodraft.models.tokenizer import Tokenizer
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import BodyModel
from echodraft.protocols.filters import CallGate, EventFilter

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass(frozen=True)
class ReplyContext:
    """What a `ReplyWriter` needs to know beside the events."""

    model: str
    tokenizer: Tokenizer
    request: ChatRequest
    prompt: Sequence[int]
    hides_drafting: bool  # whether to withhold everything that depends on how well drafting went
    index: int = 0  # among the answers of one response
    last: bool = True
    verbose: bool = False

    @property
    def prompt_text(self) -> str:
        return spelled(self.tokenizer, self.prompt).decode(errors="replace")


class ReplyWriter(Protocol):
    """Writes one answer. A stream is its opening, a chunk for each group of events, and its closing or failure."""

    shows_tokens: bool  # whether a pass that completes no text is worth a chunk

    @property
    def echoed_bytes(self) -> int:
        """How much of a whole reply, or of a stream's closing, only repeats the request."""

    def whole(self, events: list[Event]) -> Json: ...

    def opening(self) -> bytes: ...

    def chunk(self, events: list[Event], **notes: Json) -> bytes:
        """With no events, this is a chunk that says nothing. The `notes` are further fields for it."""

    def closing(self, finish: Finish) -> list[bytes]: ...

    def failure(self, error: ApiError) -> list[bytes]: ...


class Body(BodyModel):
    stream: bool = False
    return_progress: bool = False
    timings_per_token: bool = False
    # In seconds. With 0 or -1, a silent stream gets no heartbeat.
    sse_ping_interval: int | None = Field(default=None, ge=-1, le=INT32)
    return_sources: bool = False  # ours: where the guess for each piece of a stream's text came from

    @property
    def truncates(self) -> bool:
        """Whether the oldest messages are dropped from a prompt that is too long."""
        return False

    def request(self, defaults: RequestParams) -> ChatRequest:
        raise NotImplementedError

    def requests(self, defaults: RequestParams) -> list[ChatRequest]:
        """Return one for each answer that is wanted."""
        return [self.request(defaults)]

    def reply(self, context: ReplyContext) -> ReplyWriter:
        raise NotImplementedError

    def event_filter(self) -> EventFilter:
        """Return a new filter for one answer's events, on their way to its reply."""
        return CallGate()

    def gathered(self, wholes: list[Json]) -> object:
        """Make one response of the whole answers."""
        return wholes[0] if len(wholes) == 1 else wholes


def encode(value: object) -> bytes:
    """Write JSON that strict parsers accept, whatever a model or a client put in the value."""
    text = json.dumps(value, separators=(",", ":"))
    if "\\ud" in text or "Infinity" in text or "NaN" in text:
        text = json.dumps(_portable(value), separators=(",", ":"))
    return text.encode()


def _portable(value: object) -> object:
    """Replace half of a surrogate pair by U+FFFD, and a number that is not finite by null."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {_portable(key): _portable(item) for key, item in value.items()}
    return [_portable(item) for item in value] if isinstance(value, list | tuple) else value


def spelled(tokenizer: Tokenizer, tokens: Sequence[int]) -> bytes:
    return b"".join(tokenizer.pieces[token] or tokenizer.names[token].encode() for token in tokens)


def frame(value: object) -> bytes:
    return b"data: " + encode(value) + b"\n\n"


def named_frame(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + frame({"type": kind, **fields})


def logprob_entry(tokenizer: Tokenizer, step: Step, *, ids: bool = False) -> Json:
    def entry(token: int, logprob: float) -> Json:
        piece = tokenizer.pieces[token]
        fields = {"token": piece.decode(errors="replace"), "logprob": max(_IMPOSSIBLE, logprob), "bytes": list(piece)}
        if ids:
            fields["id"] = token
        return fields

    assert step.logprobs
    return entry(step.token, step.logprobs.chosen) | {"top_logprobs": [entry(*pair) for pair in step.logprobs.top]}


def as_probs(entry: Json) -> Json:
    """Give an entry with ids in llama-server's form for post_sampling_probs, without tokens that had no chance."""

    def converted(each: Json) -> Json:
        return {name: each[name] for name in ("id", "token", "bytes")} | {"prob": math.exp(each["logprob"])}

    return converted(entry) | {"top_probs": [top for top in map(converted, entry["top_logprobs"]) if top["prob"]]}


def timings(stats: Stats) -> Json:
    """Report speed under llama-server's names."""
    prefilled = stats.prompt_tokens - stats.cached_tokens
    return {
        "cache_n": stats.cached_tokens,
        "prompt_n": prefilled,
        "prompt_ms": 1000 * stats.first_token_s,
        "prompt_per_token_ms": 1000 * stats.first_token_s / prefilled,
        "prompt_per_second": prefilled / stats.first_token_s if stats.first_token_s else 0.0,
        "predicted_n": stats.output_tokens,
        "predicted_ms": 1000 * stats.decode_s,
        "predicted_per_token_ms": 1000 / stats.tokens_per_second if stats.tokens_per_second else 0.0,
        "predicted_per_second": stats.tokens_per_second,
        "draft_n": stats.drafted,
        "draft_n_accepted": stats.accepted,
    }
