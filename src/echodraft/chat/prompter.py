"""One request on its way down: it is checked, and becomes tokens. The slow work is done here, not in a pass."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

import jinja2
import numpy as np

from echodraft.chat.completion import Completion
from echodraft.chat.formats import format_of, hermes, with_hermes_calls
from echodraft.chat.infill import Infill, encode_infill
from echodraft.chat.limits import Limits, strings_in
from echodraft.chat.parsing.parser import Parser, open_reasoning
from echodraft.chat.request import ChatRequest, Spliced
from echodraft.chat.respellings import respellings
from echodraft.chat.templates import ChatTemplate, Rendered, compile_template, plain_messages
from echodraft.chat.text import TextStream
from echodraft.decoding.generation import Cold, Constraint, Generation
from echodraft.decoding.noise import DenseNoise, Noise
from echodraft.decoding.sampling import Sampler, Sampling
from echodraft.decoding.stops import Stops
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.proposer import Sources
from echodraft.errors import EchodraftError, check_integer, check_text
from echodraft.tokenizer import Tokenizer

if TYPE_CHECKING:
    from echodraft.chat.grammar import Grammars

_PROMPT_TAIL = 200  # characters, enough to show the parser what the template left open


@dataclass(frozen=True)
class ChatSettings:
    template: str | None = None  # in place of the model's own
    format: str | None = None  # in place of the one that the template shows
    thinking_budget: int | None = None  # for requests that give none; None or -1 for no limit

    def __post_init__(self) -> None:
        if self.thinking_budget is not None:
            check_integer("The thinking budget", self.thinking_budget, -1)
        format_of("", self.format)
        try:
            compile_template(self.template or "")
        except jinja2.TemplateSyntaxError as error:
            raise EchodraftError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message})."
            ) from None


class Encoded(NamedTuple):
    tokens: list[int]
    texts: list[str]  # in the prompt, to be respelled
    rendered: Rendered | None = None
    references: Sequence[list[int]] = ()


class Prompter:
    def __init__(
        self, tokenizer: Tokenizer, n_ctx: int, noise: type[Noise] = DenseNoise, settings: ChatSettings = ChatSettings()
    ) -> None:
        self.tokenizer = tokenizer
        self.noise = noise
        self.n_ctx = n_ctx
        self.template = ChatTemplate(tokenizer, settings.template)
        self.format = format_of(self.template.tool_source, settings.format)
        self._forces_format = settings.format is not None
        self._limits = Limits(tokenizer, n_ctx)

    def prepare(self, request: ChatRequest, lookup: Lookup, owner: Hashable = None) -> Completion:
        """A prompt that is in the KV cache is reused only for the `owner` that put it there."""
        owner = Cold() if request.cold else owner
        encoded = self.encode(request)
        self._limits.check_count(len(tokens := encoded.tokens))
        sampling = self._sampling(request)
        prediction = self._encode_prediction(request.prediction)
        parser, constraint, markers = self._reading(request, encoded.rendered)
        pieces = self._pieces_showing([*request.stop, *markers])
        references = [*encoded.references, *self._respellings(request, encoded.texts)] if request.draft else []
        banned = [*self.tokenizer.suppressed, *(self.tokenizer.end_tokens if request.ignores_end else ())]
        generation = Generation(
            list(tokens),
            min(request.max_tokens or self.n_ctx, self.n_ctx - len(tokens)),
            Sampler(sampling, tokens, self.noise, banned),
            self.tokenizer.end_tokens,
            sources=Sources(lookup, prediction, references, request.draft_model, owner) if request.draft else None,
            stops=Stops(
                pieces, [stop.encode() for stop in request.stop], request.least_indent, request.line_deadline_s
            ),
            constraint=constraint,
            alternatives=request.alternatives,
            after_sampling=request.after_sampling,
            keeps_scores=request.keeps_scores,
            owner=owner,
            boundaries=[at for at, token in enumerate(tokens) if not self.tokenizer.pieces[token]],
        )
        return Completion(
            generation, TextStream(pieces, request.stop, request.least_indent), parser, request.tools.parallel
        )

    def encode(self, request: ChatRequest) -> Encoded:
        """Turn the prompt into tokens. One that is only a little too long for the context is not refused here."""
        prompt, tools = request.prompt, request.tools.offered
        if isinstance(prompt, Infill):
            self._limits.check_text(prompt.prefix + prompt.suffix)
            self._limits.check_nearby(prompt.files)
            check_text("The prompt", "".join([*prompt.texts, *(name for name, _ in prompt.files)]))
            tokens, others = encode_infill(
                prompt, self.tokenizer, self.n_ctx - min(request.max_tokens or 256, self.n_ctx // 2)
            )
            encoded = Encoded(tokens, prompt.texts, None, others)
        elif isinstance(prompt, Spliced):
            encoded = self._splice(prompt.parts)
        elif _holds_ids(prompt):
            self._limits.check_count(len(prompt))
            encoded = Encoded(self._check_ids("The prompt", prompt), [])
        elif isinstance(prompt, str):
            check_text("The prompt", prompt)
            self._limits.check_text(prompt)
            encoded = Encoded(self.tokenizer.encode(prompt, control=True, start=True) if prompt else [], [prompt])
        else:
            self._limits.check_messages(prompt, tools, request.variables)
            messages = plain_messages(prompt)  # type: ignore[arg-type]  # checks what it is given
            texts = [message["content"] for message in messages]
            calls = [message.get("tool_calls") for message in messages]
            self._limits.check_text("".join([*texts, *strings_in([calls, tools])]))
            rendered = self.template.render(messages, tools, request.variables, request.continues)
            encoded = Encoded(rendered.tokens if any(texts) or tools else [], texts, rendered)
        if not encoded.tokens:
            raise EchodraftError("The prompt is empty.")
        return encoded

    def _splice(self, parts: Sequence[int | str]) -> Encoded:
        self._limits.check_count(len(parts))
        texts = [part for part in parts if isinstance(part, str)]
        check_text("The prompt", "".join(texts))
        self._limits.check_text("".join(texts))
        tokens: list[int] = []
        for part in parts:
            tokens += self.tokenizer.encode(part, control=True, start=not tokens) if isinstance(part, str) else [part]
        return Encoded(self._check_ids("The prompt", tokens), texts)

    def _reading(
        self, request: ChatRequest, rendered: Rendered | None
    ) -> tuple[Parser | None, Constraint | None, list[str]]:
        """Return the parser and the grammar, if there are any, and the markers that they must see."""
        tools = request.tools.callable()
        as_text = bool(rendered and rendered.tools_as_text) and not self._forces_format
        format = with_hermes_calls(self.format) if as_text else self.format
        tail = rendered.text[-_PROMPT_TAIL:] if rendered and not request.continues else ""
        parser = Parser(format, tools, tail) if request.parsed else None
        markers = format.markers(calls=bool(tools)) if parser else []
        if request.grammar:
            return parser, self._grammars.for_gbnf(request.grammar), markers
        if request.schema is None and request.tools.choice != "required" and not any(tool.get("strict") for tool in tools):
            return parser, None, markers
        from echodraft.chat.grammar import Opening

        opener, closer = format.reasoning[0]
        may_think = (opener in self.template.source or format.channels) and not tail.rstrip().endswith(closer)
        thinking = "open" if open_reasoning(format, tail) else "allowed" if may_think and tail else ""
        opening = Opening(format, thinking, not as_text) if tail else Opening(hermes.FORMAT, "", False)
        return parser, self._grammars.for_request(request, opening), markers

    @cached_property
    def _grammars(self) -> "Grammars":
        from echodraft.chat.grammar import Grammars

        return Grammars(self.tokenizer, self._pieces_showing(with_hermes_calls(self.format).markers(calls=True)))

    def _sampling(self, request: ChatRequest) -> Sampling:
        self._check_ids("logit_bias", list(request.sampling.logit_bias))
        if not request.text_bias:
            return request.sampling
        check_text("logit_bias", "".join(request.text_bias))
        spelled = {token: bias for text, bias in request.text_bias.items() for token in self.tokenizer.encode(text)}
        return replace(request.sampling, logit_bias={**spelled, **request.sampling.logit_bias})

    def _encode_prediction(self, prediction: str | Sequence[int] | None) -> list[int] | None:
        if not isinstance(prediction, str):
            return None if prediction is None else self._check_ids("prediction", prediction)
        check_text("prediction", prediction)
        # The output cannot be longer than the context, so neither need its guess be, by much.
        return self.tokenizer.encode(prediction[: 16 * self.n_ctx].replace("\r\n", "\n"))

    def _respellings(self, request: ChatRequest, texts: list[str]) -> list[list[int]]:
        writes_json = request.schema is not None or bool(request.tools.offered)
        return [self.tokenizer.encode(text) for text in respellings(texts, writes_json=writes_json)]

    def _pieces_showing(self, wanted: Iterable[str]) -> Sequence[bytes]:
        """Control tokens add no text, except those that a stop string or the parser names."""
        text, ends = "\0".join(wanted), self.tokenizer.end_tokens
        shown = {
            token: name for name, token in self.tokenizer.control_tokens.items() if name in text and token not in ends
        }
        if not shown:
            return self.tokenizer.pieces
        pieces = list(self.tokenizer.pieces)
        for token, name in shown.items():
            pieces[token] = name.encode()
        return pieces

    def _check_ids(self, name: str, tokens: object) -> list[int]:
        tokens = tokens.tolist() if isinstance(tokens, np.ndarray) else tokens
        if not isinstance(tokens, list | tuple):
            raise EchodraftError(f"{name} must be a string or a list of token ids, not {type(tokens).__name__}.")
        for token in tokens:
            check_integer(f"{name}: a token id", token, 0, self.tokenizer.size - 1)
        return [int(token) for token in tokens]


def _holds_ids(prompt: object) -> bool:
    listed = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Integral)
    return listed or (isinstance(prompt, np.ndarray) and prompt.ndim == 1)
