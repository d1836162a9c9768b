"""The sampling options, which every protocol spells alike."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from echodraft.chat.request import ChatRequest
from echodraft.decoding.sampling import Sampling
from echodraft.defaults import REPEAT_LAST_N
from echodraft.server.bodies import Items
from echodraft.server.errors import ApiError
from echodraft.server.protocols.wire import Body

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1_024
MAX_MESSAGES = 20_000
MAX_TOOLS = 1_024
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[Items[Stop], Field(max_length=MAX_STOPS)]


class SamplingBody(Body):
    """What a request leaves out is taken from the server's defaults."""

    model: str = ""  # one model is served, under whatever name a client knows it by
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float | None = None
    repeat_penalty: float = 1.0  # llama-server's, which looks only at the last tokens
    repeat_last_n: int = Field(REPEAT_LAST_N, ge=-1)
    logit_bias: dict[str, float] = Field({})
    ignore_eos: bool = False
    draft: bool = True

    def request_with(
        self, defaults: Sampling, max_tokens: int | None, stop: str | list[str], **more: Any
    ) -> ChatRequest:
        stops = [each for each in ([stop] if isinstance(stop, str) else stop) if each]
        limit = None if max_tokens == -1 else max_tokens
        return ChatRequest(
            max_tokens=limit,
            sampling=self._sampling(defaults),
            stop=stops,
            draft=self.draft,
            ignores_end=self.ignore_eos,
            **more,
        )

    def _sampling(self, defaults: Sampling) -> Sampling:
        try:
            bias = {int(token): value for token, value in self.logit_bias.items()}
        except ValueError:
            raise ApiError(400, "The keys of logit_bias must be token ids.", "logit_bias") from None
        given: dict[str, Any] = {
            "temperature": self.temperature,
            "top_k": 0 if self.top_k == -1 else self.top_k,  # vLLM's clients send -1 for off
            "top_p": self.top_p,
            "min_p": self.min_p,
            "seed": None if self.seed == -1 else self.seed,  # and llama.cpp's for a random seed
            "repetition_penalty": self.repeat_penalty if self.repetition_penalty is None else self.repetition_penalty,
            "repetition_window": self.repeat_last_n if self.repetition_penalty is None else -1,
            "frequency_penalty": self.frequency_penalty,
            "presence_penalty": self.presence_penalty,
            "logit_bias": bias,
        }
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})
