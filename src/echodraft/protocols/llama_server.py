"""llama-server's own routes: /chat/completions, /completion, /infill, /tokenize, /detokenize and /props."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from echodraft.chat.completion import steps_of, text_of
from echodraft.chat.events import Event, Finish
from echodraft.chat.infill import Infill
from echodraft.chat.request import ChatRequest, Spliced
from echodraft.config.request import RequestParams
from echodraft.config.sampling import SamplingParams
from echodraft.decoding.generation import Step
from echodraft.models.tokenizer import Tokenizer
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import BodyModel, Items
from echodraft.protocols.common_options import (
    LLAMA_CHAT,
    LLAMA_IGNORED,
    LLAMA_RAW_PROMPT,
    CompletionOptions,
    Prompts,
    SamplingBody,
    prompts_in,
    repeated,
)
from echodraft.protocols.openai_chat import ChatBody
from echodraft.protocols.wire import (
    Json,
    ReplyContext,
    ReplyWriter,
    as_probs,
    encode,
    frame,
    logprob_entry,
    spelled,
    timings,
)
from echodraft.util.errors import check_integer, check_text

MAX_TOKENISED_CHARACTERS = 1 << 20
_COMMENT = b":\n\n"
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "unavailable_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


class _NativeBody(SamplingBody, CompletionOptions):
    ignored = LLAMA_IGNORED | LLAMA_CHAT | {"verbose", "stream_options", "echo"}
    unsupported = LLAMA_RAW_PROMPT
    native = True

    logprobs: int = Field(0, ge=0, le=100)  # another name for n_probs
    return_tokens: bool = False
    response_fields: Items[str] = Field([], max_length=64)

    @property
    def probs(self) -> int:
        return self.n_probs or self.logprobs

    def requests_for(self, prompts: Sequence[str | Spliced | Infill], defaults: RequestParams) -> list[ChatRequest]:
        request = self.request_with(
            defaults,
            self.limit,
            self.stop,
            schema=self.json_schema,
            top_logprobs=self.probs or None,
            after_sampling=self.post_sampling_probs,
        )
        return repeated([replace(request, prompt=prompt) for prompt in prompts], self.repeats)

    def reply(self, context: ReplyContext) -> ReplyWriter:
        return _NativeReply(self, context)


class NativeCompletionBody(_NativeBody):
    prompt: Prompts

    def requests(self, defaults: RequestParams) -> list[ChatRequest]:
        return self.requests_for(prompts_in(self.prompt), defaults)


class NativeChatBody(ChatBody):
    """OpenAI has no chat route without /v1, so this one keeps llama-server's habits."""

    native = True
    first_content = None

    def request(self, defaults: RequestParams) -> ChatRequest:
        request = super().request(defaults)
        last = self.messages[-1]
        decided = "continue_final_message" in self.model_fields_set or self.add_generation_prompt is not None
        if decided or last.get("role") != "assistant" or last.get("tool_calls") or last.get("function_call"):
            return request
        if len(self.messages) > 1 and self.messages[-2].get("role") == "assistant":
            raise ApiError(400, "The last two messages are the assistant's, and only one can be continued.", "messages")
        return replace(request, continues=True)


class NearbyFile(BodyModel):
    filename: str = "snippet"
    text: str


class InfillBody(_NativeBody):
    input_prefix: str
    input_suffix: str
    prompt: str = ""  # the end of the prefix
    input_extra: Items[NearbyFile] = Field([], max_length=1024)

    def requests(self, defaults: RequestParams) -> list[ChatRequest]:
        files = [(file.filename, file.text) for file in self.input_extra]
        return self.requests_for([Infill(self.input_prefix + self.prompt, self.input_suffix, files)], defaults)


class TokenizeBody(BodyModel):
    ignored = frozenset({"model"})

    content: str = Field("", max_length=MAX_TOKENISED_CHARACTERS)
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    def answer(self, tokenizer: Tokenizer) -> Json:
        check_text("content", self.content)
        tokens = tokenizer.encode(self.content, control=self.parse_special, start=self.add_special)
        if self.with_pieces:
            return {"tokens": [{"id": token, "piece": _piece(tokenizer, token)} for token in tokens]}
        return {"tokens": tokens}


class DetokenizeBody(BodyModel):
    ignored = frozenset({"model"})

    tokens: Items[int] = Field([], max_length=MAX_TOKENISED_CHARACTERS)

    def answer(self, tokenizer: Tokenizer) -> Json:
        for token in self.tokens:
            check_integer("tokens: a token id", token, 0, tokenizer.size - 1)
        return {"content": spelled(tokenizer, self.tokens).decode(errors="replace")}


def settings(sampling: SamplingParams, max_tokens: int | None) -> Json:
    own = {name: value for name, value in sampling if name not in ("logit_bias", "repetition_penalty")}
    seed = -1 if sampling.seed is None else sampling.seed
    return own | {"seed": seed, "n_predict": -1 if max_tokens is None else max_tokens}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"code": error.status, "message": str(error), "type": kind} | _overflow(error)}


def chat_error_body(error: ApiError) -> Json:
    """Keep OpenAI's code too, since its clients look for that."""
    return {"error": error.body()["error"] | _overflow(error)}


def _overflow(error: ApiError) -> Json:
    overflow = error.overflow
    if not overflow:
        return {}
    return {"type": "exceed_context_size_error", "n_prompt_tokens": overflow.tokens, "n_ctx": overflow.n_ctx}


class _NativeReply:
    shows_tokens = True

    def __init__(self, body: _NativeBody, context: ReplyContext) -> None:
        self._body, self._context = body, context
        self._has_new_line = False

    @property
    def echoed_bytes(self) -> int:
        fields = self._body.response_fields
        return len(encode(self._context.prompt_text)) if not fields or "prompt" in fields else 0

    def whole(self, events: list[Event]) -> Json:
        finish = events[-1]
        assert isinstance(finish, Finish)
        context, stats = self._context, finish.outcome.stats
        output = self._output(steps_of(events), text_of(events))
        reply: Json = output | {
            "tokens": output["tokens"] if self._body.return_tokens else [],
            "stop": True,
            "model": context.model,
            "tokens_predicted": stats.output_tokens,
            "tokens_evaluated": stats.prompt_tokens,
            "generation_settings": self._settings(),
            "prompt": context.prompt_text,
            "has_new_line": self._has_new_line,
            "truncated": False,
            "stop_type": _stop_type(finish),
            "stopping_word": finish.stop or "",
        }
        if not context.hides_drafting:
            reply |= {"tokens_cached": stats.cached_tokens, "timings": timings(stats)}
        if self._body.response_fields:
            return _selected(reply, self._body.response_fields)
        return reply

    def opening(self) -> bytes:
        return _COMMENT

    def chunk(self, events: list[Event], **notes: Json) -> bytes:
        """Clients take a chunk's probabilities to be those of one token, though a pass may accept several."""
        if not events and not notes:
            return _COMMENT
        steps, text = steps_of(events), text_of(events)
        chunks = []
        while self._body.probs and len(steps) > 1:
            piece = self._context.tokenizer.pieces[steps[0].token].decode(errors="replace")
            if not text.startswith(piece):
                piece = ""
            chunks.append(self._output(steps[:1], piece))
            steps, text = steps[1:], text.removeprefix(piece)
        chunks.append(self._output(steps, text))
        return b"".join(frame(chunk | {"stop": False} | notes) for chunk in chunks)

    def closing(self, finish: Finish) -> list[bytes]:
        return [frame(self.whole([finish]))]

    def failure(self, error: ApiError) -> list[bytes]:
        return [frame(error_body(error))]

    def _settings(self) -> Json:
        """A banned token's bias is null, since JSON has no minus infinity."""
        request = self._context.request
        banned = dict.fromkeys(sorted(self._context.tokenizer.end_tokens) if request.ignores_end else ())
        biases: dict[Any, float | None] = {**request.sampling.logit_bias} | banned
        return settings(request.sampling, request.max_tokens) | {
            "stop": list(request.stops.strings),
            "ignore_eos": request.ignores_end,
            "logit_bias": [{"token": token, "bias": bias} for token, bias in biases.items()],
        }

    def _output(self, steps: Sequence[Step], text: str) -> Json:
        if "\n" in text:
            self._has_new_line = True
        output: Json = {"index": self._context.index, "content": text, "tokens": [step.token for step in steps]}
        if self._body.probs:
            entries = [logprob_entry(self._context.tokenizer, step, ids=True) for step in steps]
            if self._body.post_sampling_probs:
                entries = [as_probs(entry) for entry in entries]
            output["completion_probabilities"] = entries
        return output


def _stop_type(finish: Finish) -> str:
    if finish.stop:
        return "word"
    return "eos" if finish.outcome.end else "limit"


def _selected(reply: Json, names: Sequence[str]) -> Json:
    """A name such as timings/cache_n selects a field of an inner object."""
    fields = dict(reply)
    for name, value in reply.items():
        if isinstance(value, dict):
            fields |= {f"{name}/{key}": inner for key, inner in value.items()}
    return {name: fields[name] for name in names if name in fields}


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    """Part of a character is given as its bytes."""
    piece = spelled(tokenizer, [token])
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
