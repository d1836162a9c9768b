"""OpenAI's /v1/completions."""

from pydantic import Field

from echodraft.chat.completion import text_of
from echodraft.chat.events import Event
from echodraft.chat.infill import Infill
from echodraft.chat.request import ChatRequest, Prompt
from echodraft.decoding.sampling import Sampling
from echodraft.server.bodies import Items
from echodraft.server.errors import ApiError
from echodraft.server.protocols.openai import OpenAiBody, OpenAiReply
from echodraft.server.protocols.options import only_prompt
from echodraft.server.protocols.wire import Json, Reply, Speaker


class CompletionBody(OpenAiBody):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: int | None = 16
    logprobs: int | None = Field(None, ge=0, le=20)
    suffix: str = ""

    def request(self, defaults: Sampling) -> ChatRequest:
        prompt: Prompt | Infill = only_prompt(self.prompt)
        if self.suffix:
            if not isinstance(prompt, str):
                raise ApiError(400, "suffix needs a prompt that is text.", "suffix")
            prompt = Infill(prompt, self.suffix)
        return self.request_for(defaults, self.max_tokens, prompt=prompt, alternatives=self.logprobs)

    def reply(self, speaker: Speaker) -> Reply:
        return _CompletionReply(self, speaker)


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
            "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries],
            "text_offset": offsets,
        }
