"""OpenAI's /v1/responses: the reply."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping
from itertools import count
from typing import NamedTuple

from echodraft.chat.events import Event, Finish
from echodraft.server.errors import ApiError
from echodraft.server.protocols.blocks import Block, Blocks
from echodraft.server.protocols.wire import Json, Speaker, named_frame, timings

_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class Callee(NamedTuple):
    name: str
    namespace: str | None
    custom: bool  # it takes free text, which the model writes as a function's one argument

    @property
    def full_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class ResponsesReply:
    shows_tokens = False

    def __init__(self, speaker: Speaker, callees: Mapping[str, Callee], echoed: Json) -> None:
        self._speaker, self._callees, self._blocks, self._numbers = speaker, callees, Blocks(), count()
        identity = {"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time())}
        self._pending = identity | {
            "model": speaker.model,
            "status": "in_progress",
            "output": [],
            "tools": [],
            **echoed,
        }

    def whole(self, events: list[Event]) -> Json:
        finish = events[-1]
        assert isinstance(finish, Finish)
        stats, cut = finish.outcome.stats, finish.outcome.reason == "length"
        return self._pending | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "error": None,
            "output": [self._item(block, done=True) for block in self._blocks.whole(events)],
            "usage": {
                "input_tokens": stats.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0 if self._speaker.discreet else stats.cached_tokens},
                "output_tokens": stats.output_tokens,
                "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
                "total_tokens": stats.prompt_tokens + stats.output_tokens,
            },
        }

    def opening(self) -> bytes:
        return self._frame("created", response=self._pending) + self.chunk([])

    def chunk(self, events: list[Event], **notes: Json) -> bytes:
        return b"".join(self._frames(events, notes)) or self._frame("in_progress", response=self._pending, **notes)

    def closing(self, finish: Finish) -> list[bytes]:
        frames, response = b"".join(self._frames([finish], {})), self.whole([finish])
        notes = {} if self._speaker.discreet else {"timings": timings(finish.outcome.stats)}
        return [frames + self._frame(response["status"], response=response, **notes)]

    def failure(self, error: ApiError) -> list[bytes]:
        cause = {"code": error.code or "server_error", "message": str(error)}
        return [self._frame("failed", response=self._pending | {"status": "failed", "error": cause})]

    def _frames(self, events: list[Event], notes: Json) -> Iterator[bytes]:
        for change, block in self._blocks.changes(events):
            stream, is_call = _STREAMS[block.kind], block.kind == "call"
            place: Json = {"item_id": self._id(block), "output_index": block.index} | (
                {} if is_call else {"content_index": 0}
            )
            extra: Json = {"logprobs": []} if block.kind == "text" else {}
            streamed = not (is_call and self._callees[block.name].custom)
            if change == "open":
                yield self._frame("output_item.added", output_index=block.index, item=self._item(block, done=False))
                if not is_call:
                    yield self._frame("content_part.added", **place, part=_part(block, ""))
            elif change == "grow" and streamed:
                yield self._frame(f"{stream}.delta", **place, delta=block.pieces[-1], **extra, **notes)
            elif (
                change == "close" and block.whole
            ):  # clients run a call when it is done, so one that was cut off never is
                if not is_call:
                    yield self._frame(f"{stream}.done", **place, text=block.text, **extra)
                    yield self._frame("content_part.done", **place, part=_part(block, block.text))
                elif streamed:
                    yield self._frame(
                        f"{stream}.done", **place, name=self._callees[block.name].name, arguments=block.text
                    )
                yield self._frame("output_item.done", output_index=block.index, item=self._item(block, done=True))

    def _item(self, block: Block, *, done: bool) -> Json:
        item: Json = {"id": self._id(block), "status": "completed" if done else "in_progress"}
        if block.kind != "call":
            item["content"] = [_part(block, block.text)] if done else []
            return item | (
                {"type": "message", "role": "assistant"}
                if block.kind == "text"
                else {"type": "reasoning", "summary": []}
            )
        callee, arguments = self._callees[block.name], block.text if done else ""
        item |= {"call_id": f"call_{block.id}", "name": callee.name} | (
            {"namespace": callee.namespace} if callee.namespace else {}
        )
        if callee.custom:
            text = json.loads(arguments).get("input") if done else ""
            return item | {"type": "custom_tool_call", "input": text if isinstance(text, str) else arguments}
        return item | {"type": "function_call", "arguments": arguments}

    def _id(self, block: Block) -> str:
        return {"text": "msg_", "reasoning": "rs_", "call": "fc_"}[block.kind] + block.id

    def _frame(self, kind: str, **fields: object) -> bytes:
        return named_frame(f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _part(block: Block, text: str) -> Json:
    return {"type": _STREAMS[block.kind], "text": text} | ({"annotations": []} if block.kind == "text" else {})
