"""OpenAI's /v1/completions."""

from dataclasses import replace

from pydantic import Field

from echodraft.chat.completion import text_of
from echodraft.chat.events import Event
from echodraft.chat.infill import Infill
from echodraft.chat.request import ChatRequest, Spliced
from echodraft.config.request import RequestParams
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.common_options import LLAMA_CHAT, LLAMA_RAW_PROMPT, Prompts, prompts_in, repeated
from echodraft.protocols.openai import OpenAiBody, OpenAiReply
from echodraft.protocols.wire import Json, ReplyContext, ReplyWriter

_OPENAIS_LIMIT = 16  # tokens, by default


class CompletionBody(OpenAiBody):
    ignored = OpenAiBody.ignored | LLAMA_CHAT | {"include_reasoning"}
    unsupported = OpenAiBody.unsupported | LLAMA_RAW_PROMPT

    prompt: Prompts
    logprobs: int | None = Field(None, ge=0, le=20)
    suffix: str = ""

    def requests(self, defaults: RequestParams) -> list[ChatRequest]:
        limit = next(each for each in (self.limit, defaults.max_tokens, _OPENAIS_LIMIT) if each is not None)
        request = self.request_for(defaults, limit, self.logprobs)
        requests = [replace(request, prompt=self._with_suffix(each)) for each in prompts_in(self.prompt)]
        return repeated(requests, self.repeats)

    def reply(self, context: ReplyContext) -> ReplyWriter:
        return _CompletionReply(self, context)

    def _with_suffix(self, prompt: str | Spliced) -> str | Spliced | Infill:
        if not self.suffix:
            return prompt
        if not isinstance(prompt, str):
            raise ApiError(400, "suffix needs a prompt that is text.", "suffix")
        return Infill(prompt, self.suffix, trims=False)


class _CompletionReply(OpenAiReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _offset = 0

    def answer(self, events: list[Event]) -> Json:
        return {"text": text_of(events)}

    delta = answer

    def logprobs(self, entries: list[Json]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [  # the sampled token is always among them
                {top["token"]: top["logprob"] for top in (*entry["top_logprobs"], entry)} for entry in entries
            ],
            "text_offset": offsets,
        }
