"""OpenAI's /v1/chat/completions: the reply."""

from collections.abc import Collection

from echodraft.chat.completion import text_of
from echodraft.chat.events import CallArguments, CallEnd, CallStart, Event, Finish, Reasoning, new_call_id
from echodraft.chat.reply import reply_of
from echodraft.protocols.function_tools import free_text_in
from echodraft.protocols.openai import OpenAiBody, OpenAiReply
from echodraft.protocols.wire import Json, ReplyContext, as_probs, frame


class ChatReply(OpenAiReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, body: OpenAiBody, context: ReplyContext, first_content: str | None, custom: Collection[str]
    ) -> None:
        """`custom` names the tools that take free text."""
        super().__init__(body, context)
        self._first_delta = {"content": first_content, "role": "assistant"}
        self._custom = custom
        self._index = -1  # of the call that is being streamed; the events' own numbers skip calls that were dropped
        self._name = ""
        self._custom_pieces: list[str] = []

    def opening(self) -> bytes:
        return frame(self.envelope(self.chunk_object, [], {"delta": self._first_delta}))

    def answer(self, events: list[Event]) -> Json:
        reply = reply_of(events)
        calls = [self._call(call.name, call.arguments) for call in reply.tool_calls]
        message = {"role": "assistant", "content": reply.content or (None if calls else "")}
        return {"message": message | _filled({"reasoning_content": reply.reasoning, **self.call_fields(calls)})}

    def delta(self, events: list[Event]) -> Json:
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        calls = self.call_fields(self._call_deltas(events))
        fields = _filled({"content": text_of(events), "reasoning_content": reasoning, **calls})
        ends = any(isinstance(event, Finish) for event in events)
        if not fields and not ends:
            fields = {"content": ""}
        return {"delta": fields}

    def logprobs(self, entries: list[Json]) -> Json:
        return {"content": [*map(as_probs, entries)] if self._context.request.after_sampling else entries}

    def call_fields(self, calls: list[Json]) -> Json:
        return {"tool_calls": calls}

    def _call(self, name: str, arguments: str) -> Json:
        call: Json = {"id": new_call_id()}
        if name in self._custom:
            return call | {"type": "custom", "custom": {"name": name, "input": free_text_in(arguments)}}
        return call | {"type": "function", "function": {"name": name, "arguments": arguments}}

    def _call_deltas(self, events: list[Event]) -> list[Json]:
        calls: dict[int, Json] = {}
        for event in events:
            if isinstance(event, CallStart):
                self._index += 1
                self._name = event.name
                self._custom_pieces = []
                if event.name not in self._custom:
                    calls[self._index] = self._call(event.name, "")
            elif isinstance(event, CallArguments) and self._name in self._custom:
                self._custom_pieces.append(event.text)
            elif isinstance(event, CallArguments):
                call = calls.setdefault(self._index, {"function": {"arguments": ""}})
                call["function"]["arguments"] += event.text
            elif isinstance(event, CallEnd) and self._name in self._custom:
                calls[self._index] = self._call(self._name, "".join(self._custom_pieces))
        return [{"index": index, **call} for index, call in calls.items()]


class FunctionsReply(ChatReply):
    """The reply to a request that has `functions`, the older form of tools."""

    called_reason = "function_call"

    def call_fields(self, calls: list[Json]) -> Json:
        return {"function_call": calls[0]["function"]} if calls else {}


def _filled(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}
