"""The options that every protocol spells alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from echodraft.chat.request import ChatRequest, Spliced
from echodraft.config.request import RequestParams
from echodraft.config.sampling import RANDOM_SEEDS, SamplingParams
from echodraft.protocols.bodies import Items, Schema
from echodraft.protocols.errors import ApiError
from echodraft.protocols.wire import Body

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1_024
MAX_MESSAGES = 20_000
MAX_TOOLS = 1_024
MAX_ANSWERS = 32
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[Items[Stop], Field(max_length=MAX_STOPS)]
_OnePrompt = str | Items[int | str] | dict[str, Any]
Prompts = _OnePrompt | Items[_OnePrompt]


class SamplingBody(Body, SamplingParams):
    """What a request leaves out is taken from the server's defaults."""

    model_config = Body.model_config
    biases_text: ClassVar[bool] = False  # OpenAI refuses a key that is no token id, and llama-server tokenises it

    model: str = ""  # one model is served, under whatever name a client knows it by
    ignore_eos: bool | None = None
    grammar: str = ""
    draft: bool = True
    cache_prompt: bool | None = None
    # llama-server's clients send these, for two samplers that we lack, even when those are off.
    mirostat: Literal[0] = 0
    mirostat_tau: float = 0
    mirostat_eta: float = 0
    adaptive_target: float = Field(-1, lt=0)
    adaptive_decay: float = 0

    def request_with(
        self, defaults: RequestParams, max_tokens: int | None, stop: str | list[str], **more: Any
    ) -> ChatRequest:
        if not self.biases_text and any(isinstance(key, str) for key in self.logit_bias):
            raise ApiError(400, "Each item of logit_bias must be a token id, and its bias.", "logit_bias")
        sampling, stops = (
            SamplingParams.of(self),
            [each for each in ([stop] if isinstance(stop, str) else stop) if each],
        )
        budget, variables = more.pop("thinking_budget", None), more.pop("variables", {})
        request = ChatRequest(
            max_tokens=defaults.max_tokens if max_tokens in (None, -1) else max_tokens,
            sampling=(sampling.but(seed=None) if self.seed in RANDOM_SEEDS else sampling).over(
                SamplingParams.of(defaults)
            ),
            stop=stops or defaults.stop,
            grammar=self.grammar,
            draft=self.draft and defaults.draft,
            ignores_end=defaults.ignore_eos if self.ignore_eos is None else self.ignore_eos,
            cold=not (defaults.cache_prompt if self.cache_prompt is None else self.cache_prompt),
            variables=defaults.template_variables | variables,
            thinking_budget=defaults.reasoning_budget if budget is None else budget,
            **more,
        )
        if request.grammar or request.schema is not None or request.tools.callable():
            return request
        return replace(request, grammar=defaults.grammar, schema=defaults.answer_schema)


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
        return request if seed is None else replace(request, sampling=request.sampling.but(seed=(seed + step) % 2**64))

    return [reseeded(request, step) if step else request for request in requests for step in range(times)]
