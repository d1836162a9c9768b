"""OpenAI's /v1/responses: the reply."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import count

from echodraft.chat.completion import steps_of
from echodraft.chat.events import Event, Finish
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.blocks import Change, OutputBlock, OutputBlocks
from echodraft.protocols.function_tools import free_text_in
from echodraft.protocols.openai_responses_tools import Callee
from echodraft.protocols.token_alignment import TokenAlignment
from echodraft.protocols.wire import Json, ReplyContext, encode, logprob_entry, named_frame, timings

_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class ResponsesReply:
    def __init__(self, context: ReplyContext, callees: Mapping[str, Callee], echoed: Json, *, prewarms: bool) -> None:
        self._context, self._callees, self._blocks, self._numbers = context, callees, OutputBlocks(), count()
        self._prewarms, self._echoed = prewarms, echoed
        self.shows_tokens = context.request.top_logprobs is not None
        self._alignment = TokenAlignment(context.tokenizer.pieces)
        self._logprobs: defaultdict[int, list[list[Json]]] = defaultdict(list)  # by block, for each of its pieces
        identity = {"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time())}
        self._pending = identity | {"model": context.model, "status": "in_progress", "output": [], **echoed}

    @property
    def echoed_bytes(self) -> int:
        return len(encode(self._echoed))

    def whole(self, events: list[Event]) -> Json:
        finish = events[-1]
        assert isinstance(finish, Finish)
        for _ in self._changes(events):
            pass
        cut = finish.outcome.reason == "length" and not self._prewarms
        return self._pending | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "error": None,
            "output": [self._item(block, done=True) for block in self._blocks.whole()],
            "usage": self._usage(finish),
        }

    def opening(self) -> bytes:
        return self._frame("created", response=self._pending) + self._frame("in_progress", response=self._pending)

    def chunk(self, events: list[Event], **notes: Json) -> bytes:
        """An event that says nothing comes often, so it does not echo the long parts of the request again."""
        idle = self._pending | {"tools": [], "tool_choice": "auto", "instructions": None}
        frames = b"".join(self._frames(self._changes(events), notes))
        return frames or self._frame("in_progress", response=idle, **notes)

    def closing(self, finish: Finish) -> list[bytes]:
        frames = b"".join(self._frames(self._changes([finish]), {}))
        response = self.whole([finish])
        notes = {} if self._context.hides_drafting else {"timings": timings(finish.outcome.stats)}
        return [frames + self._frame(response["status"], response=response, **notes)]

    def failure(self, error: ApiError) -> list[bytes]:
        frames = b"".join(self._frames(self._blocks.close(cut=True), {}))
        cause = {"code": "invalid_prompt" if error.status == 400 else "server_error", "message": str(error)}
        return [frames + self._frame("failed", response=self._pending | {"status": "failed", "error": cause})]

    def _changes(self, events: list[Event]) -> Iterator[Change]:
        if self.shows_tokens:
            self._alignment.add(steps_of(events))
        for change, block in self._blocks.changes(events):
            if change == "grow" and block.kind != "call":
                steps = self._alignment.claim(block.pieces[-1]) if self.shows_tokens else []
                self._logprobs[block.index].append([logprob_entry(self._context.tokenizer, step) for step in steps])
            yield change, block

    def _frames(self, changes: Iterable[Change], notes: Json) -> Iterator[bytes]:
        for change, block in changes:
            place: Json = {"item_id": self._id(block), "output_index": block.index}
            if change == "open":
                yield self._frame("output_item.added", output_index=block.index, item=self._item(block, done=False))
            if block.kind == "call":
                yield from self._call_frames(change, block, place, notes)
            else:
                yield self._text_frames(change, block, place | {"content_index": 0}, notes)
            if change == "close":
                yield self._frame("output_item.done", output_index=block.index, item=self._item(block, done=True))

    def _text_frames(self, change: str, block: OutputBlock, place: Json, notes: Json) -> bytes:
        stream, is_text = _STREAMS[block.kind], block.kind == "text"
        if change == "open":
            return self._frame("content_part.added", **place, part=self._part(block))
        if change == "grow":
            logprobs = {"logprobs": self._logprobs[block.index][-1]} if is_text else {}
            return self._frame(f"{stream}.delta", **place, delta=block.pieces[-1], **logprobs, **notes)
        part = self._part(block)
        logprobs = {"logprobs": part["logprobs"]} if is_text else {}
        done = self._frame(f"{stream}.done", **place, text=part["text"], **logprobs)
        return done + self._frame("content_part.done", **place, part=part)

    def _call_frames(self, change: str, block: OutputBlock, place: Json, notes: Json) -> Iterator[bytes]:
        """Clients may run a call when its arguments are done, so those of a broken call never are."""
        callee = self._callees[block.name]
        ends = change == "close" and block.whole
        if callee.custom and ends:
            text = free_text_in(block.text)
            yield self._frame("custom_tool_call_input.delta", **place, delta=text)
            yield self._frame("custom_tool_call_input.done", **place, input=text)
        elif ends:
            yield self._frame("function_call_arguments.done", **place, name=callee.name, arguments=block.text)
        elif change == "grow" and not callee.custom:
            yield self._frame("function_call_arguments.delta", **place, delta=block.pieces[-1], **notes)

    def _item(self, block: OutputBlock, *, done: bool) -> Json:
        status = "in_progress"
        if done:
            status = "completed" if block.whole and not block.cut else "incomplete"
        item: Json = {"id": self._id(block), "status": status}
        if block.kind != "call":
            item["content"] = [self._part(block)] if done else []
            if block.kind == "text":
                return item | {"type": "message", "role": "assistant"}
            return item | {"type": "reasoning", "summary": []}
        callee = self._callees[block.name]
        item |= {"call_id": f"call_{block.id}", "name": callee.name}
        if callee.namespace:
            item["namespace"] = callee.namespace
        if callee.custom:
            return item | {"type": "custom_tool_call", "input": free_text_in(block.text) if block.whole else ""}
        return item | {"type": "function_call", "arguments": block.text}

    def _part(self, block: OutputBlock) -> Json:
        part: Json = {"type": _STREAMS[block.kind], "text": block.text}
        if block.kind == "text":
            part |= {"annotations": [], "logprobs": [each for piece in self._logprobs[block.index] for each in piece]}
        return part

    def _usage(self, finish: Finish) -> Json:
        stats, hides_drafting = finish.outcome.stats, self._context.hides_drafting
        cached = 0 if hides_drafting else stats.cached_tokens
        written = 0 if hides_drafting or self._context.request.cold else stats.prompt_tokens - cached
        return {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
            "output_tokens": stats.output_tokens,
            "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.output_tokens,
        }

    def _id(self, block: OutputBlock) -> str:
        return {"text": "msg_", "reasoning": "rs_", "call": "fc_"}[block.kind] + block.id

    def _frame(self, kind: str, **fields: object) -> bytes:
        return named_frame(f"response.{kind}", sequence_number=next(self._numbers), **fields)
