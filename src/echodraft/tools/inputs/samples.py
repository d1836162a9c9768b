"""A prompt with its own settings, as the commands that measure a model or make a corpus take it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from echodraft.chat.request import ChatRequest, request_for
from echodraft.chat.templates.messages import plain_messages
from echodraft.config.request import GenerateOptions, RequestParams
from echodraft.util.errors import EchodraftError, naming

if TYPE_CHECKING:
    from echodraft.engine.runtime import Runtime


class _OfWorkload(Protocol):
    @property
    def workload(self) -> str: ...


W = TypeVar("W", bound=_OfWorkload)


@dataclass(frozen=True)
class Sample:
    place: str  # the file and line, for messages
    workload: str
    prompt: str | list[dict[str, Any]]
    output: str | None = None
    prediction: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # its own settings, as OpenAI spells them
    labelled: bool = False  # whether the row names its workload, which otherwise has the name of a file

    @classmethod
    def of_message(cls, place: str, workload: str, text: str) -> "Sample":
        return cls(place, workload, [{"role": "user", "content": text}])

    def request(self, base: ChatRequest) -> ChatRequest:
        """Put this prompt into `base`, which has the command's limit and sampling. The row's settings override it."""
        if self.options:
            base = self._with_own_settings(base)
        return replace(base, prompt=self.prompt, prediction=self.prediction)

    def _with_own_settings(self, base: ChatRequest) -> ChatRequest:
        from echodraft.protocols.api_error import ApiError
        from echodraft.protocols.bodies import parse_body
        from echodraft.protocols.openai_chat import ChatBody

        fields = {"messages": [{}], "max_tokens": base.max_tokens, **self.options}
        try:
            body = parse_body(json.dumps(fields).encode(), ChatBody, 0)
            request = body.request(RequestParams.of(base.sampling))
        except ApiError as error:
            raise EchodraftError(str(error)) from None
        return replace(request, parsed=False)

    def with_system_and_schema(self, options: GenerateOptions) -> "Sample":
        """Add a command's system message and schema, as `batch` would."""
        if not options.system and options.json_schema is None:
            return self
        request = request_for(self.prompt, options)
        settings = dict(self.options)
        if request.schema:
            response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}
            settings = {"response_format": response_format, **settings}
        return replace(self, prompt=plain_messages(cast(Any, request.prompt)), options=settings)

    @property
    def prompt_field(self) -> str:
        """The name of the prompt in a request's body."""
        return "prompt" if isinstance(self.prompt, str) else "messages"

    @property
    def texts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else [message["content"] for message in self.prompt]


def by_workload(items: Iterable[W]) -> dict[str, list[W]]:
    groups: dict[str, list[W]] = {}
    for item in items:
        groups.setdefault(item.workload, []).append(item)
    return groups


def check_prompts(runtime: "Runtime", base: ChatRequest, samples: Sequence[Sample]) -> None:
    """Find a prompt that cannot be run before the work starts, and not an hour into it."""
    for sample in samples:
        with naming(sample.place):
            request = sample.request(base)
            check_has_output(request)
            runtime.prepare(replace(request, draft=False))


def check_has_output(request: ChatRequest) -> None:
    if request.max_tokens == 0:
        raise EchodraftError("max_tokens (-n) is 0, which leaves no output to measure.")
