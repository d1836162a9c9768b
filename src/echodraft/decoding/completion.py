"""One request as its caller sees it: a prompt in, text out."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

from echodraft.decoding.generation import FinishReason, Generation, Stats, Step
from echodraft.decoding.noise import DenseNoise, Noise
from echodraft.decoding.respellings import respellings
from echodraft.decoding.sampling import Sampler, Sampling
from echodraft.decoding.templates import ChatTemplate, Message, Tool, plain_messages
from echodraft.decoding.text import TextStream
from echodraft.drafting.drafter import Drafter, Request
from echodraft.errors import EchodraftError, check_integer, check_text
from echodraft.tokenizer import Tokenizer

if TYPE_CHECKING:
    from echodraft.decoding.grammar import Grammars

Prompt = str | Sequence[Message] | Sequence[int]


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = 256  # None runs to the end of the context
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    prediction: str | Sequence[int] | None = None
    tools: Sequence[Tool] = ()
    grammar: str | None = None  # in llguidance's Lark dialect
    alternatives: int | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, 1)
        if not isinstance(self.stop, list | tuple):
            raise EchodraftError(f"stop must be a string or a list of strings, not {type(self.stop).__name__}.")
        for stop in self.stop:
            check_text("stop", stop)
            if not stop:
                raise EchodraftError("stop holds an empty string, which would end every output at once.")


@dataclass(frozen=True)
class Chunk:
    """What one pass added. Text lags the tokens while a character or a possible stop string is incomplete."""

    text: str
    tokens: list[int]


@dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]  # without the end token
    finish_reason: FinishReason
    stats: Stats


class Completion:
    def __init__(self, generation: Generation, stream: TextStream) -> None:
        self.generation = generation
        self._stream = stream
        self._texts: list[str] = []
        self._taken = 0

    def take(self) -> tuple[str, list[Step]]:
        """Return the text and the tokens that are new since the last call."""
        self._texts.append(self._stream.take(final=self.generation.done))
        steps = self.generation.steps[self._taken :]
        self._taken += len(steps)
        return self._texts[-1], steps

    def result(self) -> Result:
        self.take()
        tokens = [step.token for step in self.generation.steps]
        return Result("".join(self._texts), tokens, self.generation.finish_reason or "length", self.generation.stats)


class Prompter:
    """Checks requests and turns them into generations for one model."""

    def __init__(self, tokenizer: Tokenizer, n_ctx: int, noise: type[Noise] = DenseNoise) -> None:
        self.tokenizer = tokenizer
        self.noise = noise
        self._n_ctx = n_ctx
        self._template = ChatTemplate(tokenizer)
        self._longest_piece = max(map(len, [*tokenizer.pieces, *tokenizer.control_texts]))

    def prepare(self, prompt: Prompt, options: Options, drafter: Drafter | None, owner: Hashable = None) -> Completion:
        tokens, texts = self._encode(prompt, options.tools)
        self._check_ids("logit_bias", list(options.sampling.logit_bias))
        if isinstance(options.prediction, str):
            check_text("prediction", options.prediction)
        elif options.prediction is not None:
            self._check_ids("prediction", options.prediction)
        stream = TextStream(self.tokenizer.pieces, options.stop)
        generation = Generation(
            list(tokens),
            min(options.max_tokens or self._n_ctx, self._n_ctx - len(tokens)),
            Sampler(options.sampling, tokens, self.noise),
            self.tokenizer.end_tokens,
            start_drafting=partial(self._start_drafting, drafter, tokens, texts, options) if drafter else None,
            ends_text=stream.add,
            constraint=self._grammars.constraint(options.grammar) if options.grammar else None,
            alternatives=options.alternatives,
            owner=owner,
        )
        return Completion(generation, stream)

    @cached_property
    def _grammars(self) -> "Grammars":
        from echodraft.decoding.grammar import Grammars

        return Grammars(self.tokenizer)

    def _encode(self, prompt: Prompt, tools: Sequence[Tool]) -> tuple[list[int], list[str]]:
        """Return the prompt's tokens, and the texts in it."""
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], int):
            tokens, texts = self._check_ids("The prompt", prompt), []
        elif isinstance(prompt, str):
            check_text("The prompt", prompt)
            self._check_size(texts := [prompt])
            tokens = self.tokenizer.encode(prompt, control=True, start=True) if prompt else []
        else:
            messages = plain_messages(prompt)  # type: ignore[arg-type]  # checks what it is given
            self._check_size(texts := [message["content"] for message in messages])
            tokens = self._template.encode(messages, tools) if any(texts) or tools else []
        if not tokens:
            raise EchodraftError("The prompt is empty.")
        if len(tokens) >= self._n_ctx:
            raise self._too_long(f"{len(tokens):,}")
        return tokens, texts

    def _check_size(self, texts: Sequence[str]) -> None:
        """Refuse a huge prompt before spending time on tokenising it."""
        if (fewest := sum(map(len, texts)) // self._longest_piece) >= self._n_ctx:
            raise self._too_long(f"over {fewest:,}")

    def _too_long(self, size: str) -> EchodraftError:
        return ContextOverflow(
            f"The prompt has {size} tokens, which leaves no room in the context length of {self._n_ctx:,}. "
            "Shorten it, or raise the context (-c, n_ctx)."
        )

    def _check_ids(self, name: str, tokens: object) -> list[int]:
        if not isinstance(tokens, list | tuple):
            raise EchodraftError(f"{name} must be a string or a list of token ids, not {type(tokens).__name__}.")
        for token in tokens:
            check_integer(f"{name}: a token id", token, 0, self.tokenizer.size - 1)
        return [int(token) for token in tokens]

    def _start_drafting(self, drafter: Drafter, tokens: list[int], texts: list[str], options: Options) -> Request:
        prediction = options.prediction
        if isinstance(prediction, str):
            # The output cannot be longer than the context, so neither need its guess be, by much.
            text = prediction[: 16 * self._n_ctx]
            prediction = self.tokenizer.encode(text.replace("\r\n", "\n"))
        others = respellings(texts, writes_json=bool(options.grammar or options.tools))
        return drafter.start(tokens, prediction, _references=[self.tokenizer.encode(text) for text in others])


class ContextOverflow(EchodraftError):
    """Clients look for this case by name, to shorten their history."""
