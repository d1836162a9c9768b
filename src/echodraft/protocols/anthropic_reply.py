"""Anthropic's /v1/messages: the reply."""

import secrets
from collections.abc import Iterable
from datetime import datetime, timezone

from echodraft.chat.events import Event, Finish
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.blocks import Change, OutputBlock, OutputBlocks
from echodraft.protocols.function_tools import parsed_arguments
from echodraft.protocols.wire import Json, ReplyContext, named_frame

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}

# For each kind of block: the type of its deltas, and the field that holds their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = str(error)
    if overflow := error.overflow:  # clients know by these words to shorten their history, and read the numbers
        message = f"prompt is too long: {overflow.tokens} tokens > {min(overflow.n_ctx, overflow.tokens - 1)} maximum"
    return {"type": "error", "error": {"type": kind, "message": message}}


def model_card(name: str, created: int, n_ctx: int) -> Json:
    return {
        "type": "model",
        "display_name": name,
        "created_at": f"{datetime.fromtimestamp(created, timezone.utc):%Y-%m-%dT%H:%M:%SZ}",
        "lifecycle": "active",
        "max_input_tokens": n_ctx,
    }


class MessagesReply:
    shows_tokens = False
    echoed_bytes = 0

    def __init__(self, context: ReplyContext) -> None:
        self._context, self._blocks = context, OutputBlocks()
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": context.model,
        }

    def whole(self, events: list[Event]) -> Json:
        finish = events[-1]
        assert isinstance(finish, Finish)
        content = [_content(block, block.text) for block in self._blocks.whole(events)]
        return self._head | {"content": content, **self._ending(finish), "usage": self._usage(finish)}

    def opening(self) -> bytes:
        usage = {"input_tokens": len(self._context.prompt), "output_tokens": 0}
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_frame("message_start", message=message)

    def chunk(self, events: list[Event], **notes: Json) -> bytes:
        frames = self._frames(self._blocks.changes(events))
        return frames + named_frame("ping", **notes) if notes or not frames else frames

    def closing(self, finish: Finish) -> list[bytes]:
        ending = named_frame("message_delta", delta=self._ending(finish), usage=self._usage(finish))
        return [self._frames(self._blocks.changes([finish])) + ending, named_frame("message_stop")]

    def failure(self, error: ApiError) -> list[bytes]:
        return [self._frames(self._blocks.close()) + named_frame("error", error=error_body(error)["error"])]

    def _frames(self, changes: Iterable[Change]) -> bytes:
        frames = []
        for change, block in changes:
            if change == "open":
                frames.append(named_frame("content_block_start", index=block.index, content_block=_content(block, "")))
            elif change == "grow":
                kind, key = _DELTAS[block.kind]
                delta = {"type": kind, key: block.pieces[-1]}
                frames.append(named_frame("content_block_delta", index=block.index, delta=delta))
            else:
                frames.append(named_frame("content_block_stop", index=block.index))
        return b"".join(frames)

    def _ending(self, finish: Finish) -> Json:
        if finish.called:
            reason = "tool_use"
        elif finish.outcome.reason == "stop":
            reason = "stop_sequence" if finish.stop else "end_turn"
        elif finish.outcome.stats.output_tokens == self._context.request.max_tokens:
            reason = "max_tokens"
        else:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": finish.stop}

    def _usage(self, finish: Finish) -> Json:
        stats = finish.outcome.stats
        cached = 0 if self._context.hides_drafting else stats.cached_tokens
        return {
            "input_tokens": stats.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "output_tokens": stats.output_tokens,
        }


def _content(block: OutputBlock, text: str) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": parsed_arguments(text or "{}"),
        }
    if block.kind == "text":
        return {"type": "text", "text": text}
    return {"type": "thinking", "thinking": text, "signature": ""}
