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

    def request(self, asked: ChatRequest) -> ChatRequest:
        """The row's own settings go before the limit and the sampling that the command `asked` for."""
        if self.options:
            from echodraft.protocols.api_error import ApiError
            from echodraft.protocols.bodies import parse_body
            from echodraft.protocols.openai_chat import ChatBody

            body = {"messages": [{}], "max_tokens": asked.max_tokens, **self.options}
            try:
                asked = replace(
                    parse_body(json.dumps(body).encode(), ChatBody, 0).request(RequestParams.of(asked.sampling)),
                    parsed=False,
                )
            except ApiError as error:
                raise EchodraftError(str(error)) from None
        return replace(asked, prompt=self.prompt, prediction=self.prediction)

    def instructed(self, options: GenerateOptions) -> "Sample":
        """Add a command's system message and schema, as `batch` would."""
        if not options.system and options.json_schema is None:
            return self
        request = request_for(self.prompt, options)
        shape = {
            "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}
        }
        return replace(
            self,
            prompt=plain_messages(cast(Any, request.prompt)),
            options={**(shape if request.schema else {}), **self.options},
        )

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


def check_prompts(runtime: "Runtime", asked: ChatRequest, samples: Sequence[Sample]) -> None:
    """Find a prompt that cannot be run now, and not an hour into the work."""
    for sample in samples:
        with naming(sample.place):
            check_has_output(sample.request(asked))
            runtime.prepare(replace(sample.request(asked), draft=False))


def check_has_output(request: ChatRequest) -> None:
    if request.max_tokens == 0:
        raise EchodraftError("max_tokens (-n) is 0, which leaves no output to measure.")
