"""One request on its way down: it is checked, and becomes tokens. The slow work is done here, not in a pass."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from echodraft.chat.completion import Completion
from echodraft.chat.parser import Parser
from echodraft.chat.request import ChatRequest
from echodraft.chat.respellings import respellings
from echodraft.chat.templates import ChatTemplate, plain_messages
from echodraft.chat.text import TextStream
from echodraft.decoding.generation import Generation
from echodraft.decoding.noise import DenseNoise, Noise
from echodraft.decoding.sampling import Sampler
from echodraft.decoding.stops import Stops
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.proposer import Sources
from echodraft.errors import EchodraftError, check_integer, check_text
from echodraft.tokenizer import Tokenizer

if TYPE_CHECKING:
    from echodraft.chat.grammar import Grammars

_PROMPT_TAIL = 16  # tokens, enough to show the parser what the template left open


class ContextOverflow(EchodraftError):
    """Clients look for this case by name, to shorten their history."""


class Prompter:
    def __init__(self, tokenizer: Tokenizer, n_ctx: int, noise: type[Noise] = DenseNoise) -> None:
        self.tokenizer = tokenizer
        self.noise = noise
        self._n_ctx = n_ctx
        self._template = ChatTemplate(tokenizer)
        self._longest_piece = max(map(len, [*tokenizer.pieces, *tokenizer.control_tokens]))

    def prepare(self, request: ChatRequest, lookup: Lookup, owner: Hashable = None) -> Completion:
        """A prompt that is in the KV cache is reused only for the `owner` that put it there."""
        tokens, texts = self._encode(request)
        self._check_ids("logit_bias", list(request.sampling.logit_bias))
        prediction = self._encode_prediction(request.prediction)
        constrained = request.schema is not None or request.tools.choice == "required"
        parser = Parser(request.tools, "" if constrained else self._tail(tokens)) if request.parsed else None
        pieces = self._pieces_showing([*request.stop, *(parser.markers if parser else ())])
        generation = Generation(
            list(tokens),
            min(request.max_tokens or self._n_ctx, self._n_ctx - len(tokens)),
            Sampler(request.sampling, tokens, self.noise),
            self.tokenizer.end_tokens,
            sources=Sources(lookup, prediction, self._references(request, texts), request.draft_model, owner)
            if request.draft
            else None,
            stops=Stops(pieces, [stop.encode() for stop in request.stop]) if request.stop else None,
            constraint=self._grammars.for_request(request) if constrained else None,
            alternatives=request.alternatives,
            keeps_scores=request.keeps_scores,
            owner=owner,
        )
        return Completion(generation, TextStream(pieces, request.stop), parser)

    @cached_property
    def _grammars(self) -> "Grammars":
        from echodraft.chat.grammar import Grammars

        return Grammars(self.tokenizer)

    def _encode(self, request: ChatRequest) -> tuple[list[int], list[str]]:
        """Return the prompt's tokens, and the texts in it."""
        prompt, tools = request.prompt, request.tools.offered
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

    def _encode_prediction(self, prediction: str | Sequence[int] | None) -> list[int] | None:
        if not isinstance(prediction, str):
            return None if prediction is None else self._check_ids("prediction", prediction)
        check_text("prediction", prediction)
        # The output cannot be longer than the context, so neither need its guess be, by much.
        return self.tokenizer.encode(prediction[: 16 * self._n_ctx].replace("\r\n", "\n"))

    def _references(self, request: ChatRequest, texts: list[str]) -> list[list[int]]:
        writes_json = request.schema is not None or bool(request.tools.offered)
        return [self.tokenizer.encode(text) for text in respellings(texts, writes_json=writes_json)]

    def _tail(self, tokens: list[int]) -> str:
        pieces, names = self.tokenizer.pieces, self.tokenizer.names
        return b"".join(pieces[token] or names[token].encode() for token in tokens[-_PROMPT_TAIL:]).decode(
            errors="replace"
        )

    def _pieces_showing(self, wanted: Iterable[str]) -> Sequence[bytes]:
        """Control tokens add no text, except those that a stop string or the parser names."""
        text = "\0".join(wanted)
        shown = {token: name for name, token in self.tokenizer.control_tokens.items() if name in text}
        if not shown:
            return self.tokenizer.pieces
        pieces = list(self.tokenizer.pieces)
        for token, name in shown.items():
            pieces[token] = name.encode()
        return pieces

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
