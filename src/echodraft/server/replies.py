"""Putting a job's output into OpenAI's response objects, whole or as chunks."""

import json
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from echodraft.decoding.generation import Generation, Step
from echodraft.server.scheduler import Update
from echodraft.server.schemas import Body, ChatBody
from echodraft.server.tool_calls import CallParser
from echodraft.tokenizer import Tokenizer

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass
class Delta:
    text: str = ""
    steps: list[Step] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)


class Reply:
    def __init__(self, body: Body, generation: Generation, tokenizer: Tokenizer, model: str, discreet: bool) -> None:
        """A `discreet` reply withholds everything that depends on how well drafting went."""
        self._body = body
        self._chat = body if isinstance(body, ChatBody) else None
        self._generation = generation
        self._pieces = tokenizer.pieces
        self._discreet = discreet
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._parser = CallParser({f.name for f in self._chat.callable_functions()} if self._chat else ())
        self._called = False
        self._offset = 0

    def read(self, update: Update) -> Delta:
        delta = Delta(self._parser.add(update.text), update.steps)
        if update.last:
            rest, calls = self._parser.finish()
            delta.text += rest
            for index, call in enumerate(calls if self._chat and self._chat.parallel_tool_calls else calls[:1]):
                identifier = secrets.token_hex(5)[:9]  # Mistral's templates insist on nine letters or digits
                delta.calls.append({"index": index, "id": identifier, "type": "function", "function": call._asdict()})
            self._called = bool(calls)
        return delta

    def whole(self, delta: Delta) -> Json:
        choice = {"index": 0, "logprobs": self._logprobs(delta.steps), "finish_reason": self._finish_reason()}
        if self._chat:
            message: Json = {"role": "assistant", "content": delta.text or (None if delta.calls else "")}
            if delta.calls:
                message["tool_calls"] = [{k: v for k, v in call.items() if k != "index"} for call in delta.calls]
            choice["message"] = message
        else:
            choice["text"] = delta.text
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": [choice], "usage": self._usage(), **self._timings()}

    def opening(self) -> Json:
        chunk = self.chunk(Delta())
        if self._chat:
            chunk["choices"][0]["delta"]["role"] = "assistant"
        return chunk

    def chunk(self, delta: Delta, finish_reason: str | None = None) -> Json:
        choice: Json = {"index": 0, "logprobs": self._logprobs(delta.steps), "finish_reason": finish_reason}
        if self._chat:
            choice["delta"] = {"tool_calls": delta.calls} if delta.calls else {}
            if delta.text or not (delta.calls or finish_reason):
                choice["delta"]["content"] = delta.text
        else:
            choice["text"] = delta.text
        return {
            **self._head,
            "object": "chat.completion.chunk" if self._chat else "text_completion",
            "choices": [choice],
        }

    def closing(self) -> list[Json]:
        chunks = [self.chunk(Delta(), self._finish_reason())]
        if self._body.stream_options.include_usage:
            chunks.append({**chunks[0], "choices": [], "usage": self._usage()})
        chunks[-1] |= self._timings()
        return chunks

    def _finish_reason(self) -> str | None:
        reason = self._generation.finish_reason
        return "tool_calls" if self._called and reason == "stop" else reason

    def _usage(self) -> Json:
        generation, stats = self._generation, self._generation.stats
        usage: Json = {
            "prompt_tokens": stats.prompt_tokens,
            "completion_tokens": stats.output_tokens,
            "total_tokens": stats.prompt_tokens + stats.output_tokens,
        }
        if not self._discreet:
            usage["prompt_tokens_details"] = {"cached_tokens": stats.cached_tokens}
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": generation.prediction_accepted,
                "rejected_prediction_tokens": generation.prediction_rejected,
            }
        return usage

    def _timings(self) -> Json:
        stats = self._generation.stats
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
        return {} if self._discreet else {"timings": timings}

    def _logprobs(self, steps: list[Step]) -> Json | None:
        entries = [
            self._entry(step.token, step.logprobs.chosen)
            | {"top_logprobs": [self._entry(*p) for p in step.logprobs.top]}
            for step in steps
            if step.logprobs
        ]
        if not entries:
            return None
        if self._chat:
            return {"content": entries}
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> Json:
        piece = self._pieces[token]
        return {"token": piece.decode(errors="replace"), "logprob": max(_IMPOSSIBLE, logprob), "bytes": list(piece)}


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def event(value: object) -> bytes:
    return b"data: " + encode(value) + b"\n\n"


DONE = b"data: [DONE]\n\n"
