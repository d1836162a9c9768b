"""Dropping a conversation's oldest messages, for a client that asks for that in place of a refusal."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from echodraft.chat.prompt_limits import ContextOverflow
from echodraft.chat.prompter import Prompter
from echodraft.chat.request import ChatRequest
from echodraft.chat.templates.messages import Message

_INSTRUCTIONS = ("system", "developer")


def truncated(request: ChatRequest, prompter: Prompter) -> ChatRequest:
    """Leave a request that fits as it is. Otherwise make room for the answer too, up to a quarter of the context.

    Instructions and the last message stay, and a call goes only with its results.
    """
    messages, n_ctx = cast(Sequence[Message], request.prompt), prompter.n_ctx

    def beginning_at(start: int) -> ChatRequest:
        kept = [message for message in messages[:start] if message["role"] in _INSTRUCTIONS]
        return replace(request, prompt=[*kept, *messages[start:]])

    def leaves_room(candidate: ChatRequest, room: int) -> bool:
        try:
            return len(prompter.encode(candidate).tokens) + room <= n_ctx
        except ContextOverflow:
            return False

    starts = [at for at, message in enumerate(messages) if message["role"] not in ("tool", *_INSTRUCTIONS)]
    if not starts or leaves_room(request, 1):
        return request
    room = min(n_ctx if request.max_tokens is None else request.max_tokens, n_ctx // 4)
    # Find the earliest start that leaves room, or else take the last.
    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: leaves_room(beginning_at(start), room))
    return beginning_at(starts[first])
