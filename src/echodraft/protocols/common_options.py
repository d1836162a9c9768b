"""The options that every protocol spells alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from echodraft.chat.request import ChatRequest, ReasoningBudget, Spliced
from echodraft.chat.text_stream import StopRules
from echodraft.config.request import RequestParams, thinking_variables
from echodraft.config.sampling import RANDOM_SEEDS, SOFT_LIMITS, SamplingParams
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import BodyModel, Items
from echodraft.protocols.wire import Body, Json

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1_024
MAX_MESSAGES = 20_000
MAX_TOOLS = 1_024
MAX_ANSWERS = 32
StopString = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
StopStrings = Annotated[Items[StopString], Field(max_length=MAX_STOPS)]
_OnePrompt = str | Items[int | str] | dict[str, Any]
Prompts = _OnePrompt | Items[_OnePrompt]


# llama-server's options that cannot change an answer here. They tune its cache, slots and drafts, or its context
# shift, or are read only beside an option that we refuse. The last few are in its replies, which clients send back.
LLAMA_IGNORED = frozenset(
    {"id_slot", "n_keep", "n_discard", "n_cache_reuse", "t_max_prompt_ms", "backend_sampling"}
    | {f"speculative.{name}" for name in ("n_max", "n_min", "p_min", "type", "types")}
    | {f"speculative.ngram_{name}" for name in ("size_n", "size_m", "min_hits")}
    | {"reasoning_control", "grammar_type"}
    | {"chat_format", "reasoning_in_content", "generation_prompt"}
)
# Those by which a raw prompt is given what a chat template would give it, each with the value that asks for nothing.
# With a template, llama-server ignores them.
LLAMA_RAW_PROMPT: dict[str, object] = {
    "grammar_lazy": False,
    "grammar_triggers": [],
    "preserved_tokens": [],
    "reasoning_budget_start_tag": "",
    "reasoning_budget_end_tag": "",
    "reasoning_budget_end_tags": [],
}
# Its options for chat, which do nothing for a raw prompt.
LLAMA_CHAT = frozenset(
    {"reasoning_format", "parse_tool_calls", "continue_final_message"}
    | {"reasoning_budget_tokens", "reasoning_budget_message"}
)


class Adapter(BodyModel):
    id: int
    scale: float = Field(0.0, ge=-100, le=100)


class SamplingBody(Body, SamplingParams):
    """What a request leaves out is taken from the server's defaults."""

    model_config = Body.model_config
    # Whether the route is llama-server's alone. There a key of logit_bias may be a text, and a temperature or a top_p
    # past its limit means the limit. OpenAI and Anthropic refuse both.
    native: ClassVar[bool] = False

    model: str = ""  # one model is served, under whatever name a client knows it by
    ignore_eos: bool | None = None
    grammar: str = ""
    draft: bool = True
    cache_prompt: bool | None = None
    store: bool = True  # whether the answer may join the history
    n_predict: int | None = Field(None, ge=-1)  # it goes before the protocol's own limit
    n_indent: int = Field(0, ge=0, le=1000)
    t_max_predict_ms: float = 0
    lora: Items[Adapter] = Field([], max_length=256)

    @model_validator(mode="before")
    @classmethod
    def _as_llama_server_reads(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = dict(given)
        for name, (lowest, highest) in SOFT_LIMITS.items():
            is_soft = cls.native or name not in ("temperature", "top_p")
            if is_soft and type(given.get(name)) in (int, float):
                given[name] = min(max(given[name], lowest), highest)
        if type(given.get("dry_base")) in (int, float) and given["dry_base"] < 1:
            del given["dry_base"]
        return given

    def request_with(
        self, defaults: RequestParams, max_tokens: int | None, stop: str | list[str], **more: Any
    ) -> ChatRequest:
        if not self.native and any(isinstance(key, str) for key in self.logit_bias):
            raise ApiError(400, "Each item of logit_bias must be a token id, and its bias.", "logit_bias")
        if self.n_predict is not None:
            max_tokens = self.n_predict
        sampling = SamplingParams.of(self)
        if self.seed in RANDOM_SEEDS:
            sampling = sampling.replace(seed=None)
        given_stops = [stop] if isinstance(stop, str) else stop
        stops = StopRules(
            [each for each in given_stops if each] or defaults.stop,
            least_indent=self.n_indent,
            line_deadline_s=self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None,
        )
        caches = defaults.cache_prompt if self.cache_prompt is None else self.cache_prompt
        request = ChatRequest(
            max_tokens=defaults.max_tokens if max_tokens in (None, -1) else max_tokens,
            sampling=sampling.with_defaults(SamplingParams.of(defaults)),
            stops=stops,
            grammar=self.grammar,
            draft=self.draft and defaults.draft,
            ignores_end=defaults.ignore_eos if self.ignore_eos is None else self.ignore_eos,
            cold=not caches,
            keeps_history=caches and self.store,
            **more,
        )
        if request.grammar or request.schema is not None or request.tools.callable():
            return request
        return replace(request, grammar=defaults.grammar, schema=defaults.answer_schema)


class CompletionOptions(BodyModel):
    """What llama-server takes on its own routes and on OpenAI's two completion routes alike."""

    n: int = Field(1, ge=1)
    n_cmpl: int | None = Field(None, ge=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: StopString | StopStrings = Field([])
    n_probs: int = Field(0, ge=0, le=100)
    post_sampling_probs: bool = False
    json_schema: dict[str, Any] | None = None

    @property
    def repeats(self) -> int:
        return self.n_cmpl or self.n

    @property
    def limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class ThinkingOptions(BodyModel):
    """What llama-server's, vLLM's and Qwen's clients send to any route that applies the chat template."""

    chat_template_kwargs: dict[str, Any] = Field({})
    enable_thinking: bool | None = None
    reasoning_budget_tokens: int = Field(-1, ge=-1)
    thinking_budget_tokens: int = Field(-1, ge=-1)
    thinking_token_budget: int = Field(-1, ge=-1)
    reasoning_budget_message: str | None = Field(None, max_length=MAX_STOP_CHARACTERS)

    @property
    def thinking_budget(self) -> int | None:
        """As in llama-server, -1 leaves it to the server."""
        given = (self.reasoning_budget_tokens, self.thinking_budget_tokens, self.thinking_token_budget)
        return next((budget for budget in given if budget >= 0), None)

    def template_fields(self, defaults: RequestParams, variables: Json, budget: int | None = None) -> Json:
        """Return a request's fields for the template and for thinking, given what its protocol's own options say."""
        if self.enable_thinking is not None:
            variables = variables | thinking_variables(self.enable_thinking)
        if budget is None:
            budget = self.thinking_budget
        if budget is None:
            budget = defaults.reasoning_budget
        message = self.reasoning_budget_message
        if message is None:
            message = defaults.reasoning_budget_message
        return {
            "variables": defaults.template_variables | variables | self.chat_template_kwargs,
            "budget": ReasoningBudget(budget, message),
        }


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

    return [_reseeded(request, step) for request in requests for step in range(times)]


def _reseeded(request: ChatRequest, step: int) -> ChatRequest:
    seed = request.sampling.seed
    if seed is None or step == 0:
        return request
    return replace(request, sampling=request.sampling.replace(seed=(seed + step) % 2**64))
