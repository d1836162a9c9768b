"""OpenAI's /v1/completions."""

from dataclasses import replace

from pydantic import Field

from echodraft.chat.completion import text_of
from echodraft.chat.events import Event
from echodraft.chat.infill import Infill
from echodraft.chat.request import ChatRequest, Spliced
from echodraft.config.sampling import SamplingParams
from echodraft.server.errors import ApiError
from echodraft.server.protocols.openai import OpenAiBody, OpenAiReply
from echodraft.server.protocols.options import Prompts, prompts_in, repeated
from echodraft.server.protocols.wire import Json, Reply, Speaker


class CompletionBody(OpenAiBody):
    prompt: Prompts
    max_tokens: int | None = 16
    logprobs: int | None = Field(None, ge=0, le=20)
    suffix: str = ""

    def requests(self, defaults: SamplingParams) -> list[ChatRequest]:
        request = self.request_for(defaults, self.max_tokens, top_logprobs=self.logprobs)
        return repeated([replace(request, prompt=self._ended(each)) for each in prompts_in(self.prompt)], self.n)

    def reply(self, speaker: Speaker) -> Reply:
        return _CompletionReply(self, speaker)

    def _ended(self, prompt: str | Spliced) -> str | Spliced | Infill:
        if not self.suffix:
            return prompt
        if not isinstance(prompt, str):
            raise ApiError(400, "suffix needs a prompt that is text.", "suffix")
        return Infill(prompt, self.suffix)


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
