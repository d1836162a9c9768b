"""The options that every protocol spells alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from echodraft.chat.request import ChatRequest, Spliced
from echodraft.decoding.sampling import Sampling
from echodraft.defaults import REPEAT_LAST_N
from echodraft.server.bodies import Items, Schema
from echodraft.server.errors import ApiError
from echodraft.server.protocols.wire import Body

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1_024
MAX_BIASED_CHARACTERS = 16_384
MAX_MESSAGES = 20_000
MAX_TOOLS = 1_024
MAX_ANSWERS = 32
_BAN = -100.0  # the lowest bias
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[Items[Stop], Field(max_length=MAX_STOPS)]
_OnePrompt = str | Items[int | str] | dict[str, Any]
Prompts = _OnePrompt | Items[_OnePrompt]


class SamplingBody(Body):
    """What a request leaves out is taken from the server's defaults."""

    biases_text: ClassVar[bool] = False  # OpenAI refuses a key that is no token id, and llama-server tokenises it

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
    logit_bias: dict[str, float | bool] | Items[Items[Any]] = Field({})  # llama-server's clients send pairs
    ignore_eos: bool = False
    grammar: str = ""
    draft: bool = True
    cache_prompt: bool = True

    def request_with(
        self, defaults: Sampling, max_tokens: int | None, stop: str | list[str], **more: Any
    ) -> ChatRequest:
        stops = [each for each in ([stop] if isinstance(stop, str) else stop) if each]
        limit = None if max_tokens == -1 else max_tokens
        token_bias, text_bias = self._biases()
        request = ChatRequest(
            max_tokens=limit,
            sampling=self._sampling(defaults, token_bias),
            text_bias=text_bias,
            stop=stops,
            grammar=self.grammar,
            draft=self.draft,
            ignores_end=self.ignore_eos,
            cold=not self.cache_prompt,
            **more,
        )
        if self.ignore_eos and (request.schema is not None or self.grammar or request.tools.choice == "required"):
            raise ApiError(
                400, "ignore_eos cannot go with a schema, a grammar or a required call, which must end.", "ignore_eos"
            )
        return request

    def _sampling(self, defaults: Sampling, bias: dict[int, float]) -> Sampling:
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

    def _biases(self) -> tuple[dict[int, float], dict[str, float]]:
        """Return those of token ids, and those of texts. A bias of false bans."""
        if isinstance(self.logit_bias, dict):
            pairs: list[list[Any]] = [[_id_or_text(key), value] for key, value in self.logit_bias.items()]
        else:
            pairs = self.logit_bias
        kinds = (int, str) if self.biases_text else (int,)
        if any(len(pair) != 2 or type(pair[0]) not in kinds for pair in pairs):
            what = "a token id or a text" if self.biases_text else "a token id"
            raise ApiError(400, f"Each item of logit_bias must be {what}, and its bias.", "logit_bias")
        biases = {key: _BAN if value is False else value for key, value in pairs}
        texts = {key: bias for key, bias in biases.items() if isinstance(key, str)}
        if sum(map(len, texts)) > MAX_BIASED_CHARACTERS:
            raise ApiError(400, f"logit_bias has more than {MAX_BIASED_CHARACTERS:,} characters.", "logit_bias")
        return {key: bias for key, bias in biases.items() if key not in texts}, texts


class ThinkingOptions(Schema):
    """What llama-server's and vLLM's clients send to any route that applies the chat template."""

    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_budget_tokens: int = Field(-1, ge=-1)
    thinking_budget_tokens: int = Field(-1, ge=-1)
    thinking_token_budget: int = Field(-1, ge=-1)

    @property
    def thinking_budget(self) -> int | None:
        """As in llama-server, -1 leaves it to the server."""
        given = (self.reasoning_budget_tokens, self.thinking_budget_tokens, self.thinking_token_budget)
        return next((budget for budget in given if budget >= 0), None)


def _id_or_text(key: str) -> int | str:
    try:
        return int(key)
    except ValueError:
        return key


def prompts_in(given: Prompts) -> list[str | Spliced]:
    """A list with a token id in it is one prompt, and any other list holds several."""
    if not isinstance(given, list) or not given or any(isinstance(item, int) for item in given):
        return [_prompt(given)]
    _check_answers(len(given))
    return [_prompt(each) for each in given]


def _check_answers(count: int) -> None:
    if count > MAX_ANSWERS:
        raise ApiError(400, f"A request may ask for at most {MAX_ANSWERS} answers, over all its prompts.")


def _prompt(given: Any) -> str | Spliced:
    if isinstance(given, dict):
        text = given.get("prompt_string")
        if not isinstance(text, str) or any(value for name, value in given.items() if name != "prompt_string"):
            raise ApiError(400, "A prompt that is an object may hold only text, as prompt_string.", "prompt")
        return text
    return given if isinstance(given, str) else Spliced(given)


def repeated(requests: Sequence[ChatRequest], times: int) -> list[ChatRequest]:
    """Each repeat has the next seed, or all would be alike."""
    _check_answers(len(requests) * times)

    def reseeded(request: ChatRequest, step: int) -> ChatRequest:
        seed = request.sampling.seed
        return (
            request
            if seed is None
            else replace(request, sampling=replace(request.sampling, seed=(seed + step) % 2**64))
        )

    return [reseeded(request, step) if step else request for request in requests for step in range(times)]
