"""Checking a request, and preparing it for the decoding loop. The slow work is done here, not in a pass."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from echodraft.chat.completion import Completion
from echodraft.chat.dry_breakers import breaker_tokens
from echodraft.chat.formats import format_of, hermes, with_hermes_calls
from echodraft.chat.formats.definition import Format
from echodraft.chat.grammar.constraints.after_reasoning import AfterReasoning
from echodraft.chat.grammar.constraints.no_calls import CallOpenings, NoCalls
from echodraft.chat.grammar.constraints.thinking import ReasoningTracker, WithinBudget
from echodraft.chat.grammar.vocabulary import Vocabulary
from echodraft.chat.infill import Infill, encode_infill
from echodraft.chat.parsing.parser import Parser
from echodraft.chat.prompt_limits import PromptLimits, strings_in
from echodraft.chat.reply import reply_of
from echodraft.chat.request import ChatRequest, ReasoningBudget, Spliced
from echodraft.chat.respellings import respellings
from echodraft.chat.templates.chat_template import ChatTemplate, Rendered
from echodraft.chat.templates.messages import plain_messages
from echodraft.chat.templates.presets import preset_variables
from echodraft.chat.templates.reasoning_spacing import ReasoningSpacing, reasoning_spacing
from echodraft.chat.text_stream import StopDetector, TextStream
from echodraft.config.request import thinking_variables
from echodraft.decoding.generation import CachePolicy, Constraint, Generation
from echodraft.decoding.samplers.sampler import Sampler
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.source import DraftInputs
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError, check_integer, check_text

if TYPE_CHECKING:
    from echodraft.chat.grammar.compiler import GrammarCompiler

_COUNTING_CONTEXT = 1 << 18  # a prompt is counted up to four times this many tokens
_OWNERS_OF_GRAMMARS = 16  # whose compiled grammars are kept
_PROMPT_TAIL = 200  # characters, enough to show the parser what the template left open


class Encoded(NamedTuple):
    tokens: list[int]
    texts: list[str]  # in the prompt, to be respelled
    rendered: Rendered | None = None
    references: Sequence[list[int]] = ()


class Prompter:
    def __init__(
        self, tokenizer: Tokenizer, n_ctx: int, template: str | None = None, format: str | None = None
    ) -> None:
        """`template` and `format` take the place of the model's own."""
        self.tokenizer = tokenizer
        self.n_ctx = n_ctx
        self.template = ChatTemplate(tokenizer, template)
        self.format = format_of(self.template.tool_source, format)
        self._forces_format = format is not None
        self._call_openings: dict[Format, CallOpenings] = {}
        self._limits = PromptLimits(tokenizer, n_ctx)
        self._owners_grammars = lru_cache(_OWNERS_OF_GRAMMARS)(lambda owner: self._grammars.fresh())
        self._breakers = lru_cache(8)(partial(breaker_tokens, tokenizer))

    def prepare(self, request: ChatRequest, lookup: Lookup, owner: Hashable = None) -> Completion:
        """A prompt that is in the KV cache is reused only for the `owner` that put it there."""
        encoded = self.encode(request)
        tokens = encoded.tokens
        self._limits.check_count(len(tokens))
        prediction = self._encode_prediction(request.prediction)
        format = self._format_for(encoded.rendered)
        tools = request.tools.callable()
        tail = encoded.rendered.text[-_PROMPT_TAIL:] if encoded.rendered and not request.continues else ""
        parser = Parser(format, tools, tail, strict=request.tools.strict) if request.parsed else None
        markers = format.markers(calls=bool(tools)) if parser else []
        pieces = self._pieces_showing([*request.stops.strings, *markers])
        new_stream = partial(TextStream, pieces, request.stops, format if parser else None, tail)
        stops = None
        if request.stops.can_stop:
            stops = StopDetector(new_stream(), pieces, request.stops.line_deadline_s)
        max_tokens = self.n_ctx - len(tokens)
        if request.max_tokens is not None:
            max_tokens = min(max_tokens, request.max_tokens)
        draft_inputs = None
        if request.draft and max_tokens > 0:
            references = [*encoded.references, *self._respellings(request, encoded.texts)]
            # A cold request's drafts must not draw on what a draft source has kept of others, either.
            draft_owner = object() if request.cold else owner
            draft_inputs = DraftInputs(lookup, prediction, references, request.draft_model, draft_owner)
        generation = Generation(
            list(tokens),
            max_tokens,
            self._sampler(request, tokens),
            self.tokenizer.end_tokens,
            draft_inputs=draft_inputs,
            stops=stops,
            constraint=self._constraint(request, format, tail, owner),
            check=self._check(request, format, tail, owner),
            top_logprobs=request.top_logprobs,
            after_sampling=request.after_sampling,
            keeps_scores=request.keeps_scores,
            owner=owner,
            cache=_cache_policy(request),
            keeps_history=request.keeps_history,
            boundaries=[at for at, token in enumerate(tokens) if not self.tokenizer.pieces[token]],
        )
        return Completion(generation, lookup, new_stream(), parser, request.tools)

    def encode(self, request: ChatRequest) -> Encoded:
        """Turn the prompt into tokens. One that is only a little too long for the context is not refused here."""
        prompt = request.prompt
        if isinstance(prompt, Infill):
            self._limits.check_nearby(prompt.files)
            check_text("The prompt", "".join([*prompt.texts, *(name for name, _ in prompt.files)]))
            answer_room = min(request.max_tokens or 256, self.n_ctx // 2)
            tokens, left_out = encode_infill(prompt, self.tokenizer, self.n_ctx - answer_room)
            encoded = Encoded(tokens, prompt.texts, references=left_out)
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
            encoded = self._encode_messages(request)
        if not encoded.tokens:
            raise EchodraftError("The prompt is empty.")
        return encoded

    @cached_property
    def counter(self) -> "Prompter":
        """A copy for counting tokens. That is done to learn how much of a prompt must go, so it need not fit."""
        counter = copy(self)
        counter.n_ctx = max(self.n_ctx, _COUNTING_CONTEXT)
        counter._limits = PromptLimits(self.tokenizer, counter.n_ctx)
        return counter

    @cached_property
    def always_opens_reasoning(self) -> bool:
        """Whether the template opens the reasoning even when told not to think. Only a budget of 0 then closes it."""
        probe = ChatRequest([{"role": "user", "content": "Hello."}], variables=thinking_variables(False))
        try:
            rendered = self.counter.encode(probe).rendered
        except EchodraftError:  # a request's own rendering reports what is wrong
            return False
        return bool(rendered and self.format.opener_ending(rendered.text))

    def _encode_messages(self, request: ChatRequest) -> Encoded:
        tools = request.tools.offered
        self._limits.check_messages(request.prompt, tools, request.variables)
        messages = plain_messages(request.prompt)  # type: ignore[arg-type]  # checks what it is given
        texts = [message["content"] for message in messages]
        calls = [message.get("tool_calls") for message in messages]
        self._limits.check_text("".join([*texts, *strings_in([calls, tools])]))
        source = self.template.tool_source if tools else self.template.source
        presets = preset_variables(source) if request.presets else {}
        rendered = self.template.render(messages, tools, {**presets, **request.variables}, request.continues)
        is_empty = not (any(texts) or any(calls) or tools)
        return Encoded([] if is_empty else rendered.tokens, texts, rendered)

    def _splice(self, parts: Sequence[int | str]) -> Encoded:
        self._limits.check_count(len(parts))
        texts = [part for part in parts if isinstance(part, str)]
        check_text("The prompt", "".join(texts))
        self._limits.check_text("".join(texts))
        tokens: list[int] = []
        for part in parts:
            if isinstance(part, str):
                tokens += self.tokenizer.encode(part, control=True, start=not tokens)
            else:
                tokens.append(part)
        return Encoded(self._check_ids("The prompt", tokens), texts)

    def _format_for(self, rendered: Rendered | None) -> Format:
        as_text = rendered and rendered.tools_as_text and not self._forces_format
        return with_hermes_calls(self.format) if as_text else self.format

    def _constraint(self, request: ChatRequest, format: Format, tail: str, owner: Hashable) -> Constraint | None:
        """`tail` is the end of the prompt if that leaves the model at the start of its turn."""
        tools = request.tools
        # Harmony's prompt ends with the very text that closes its reasoning.
        closed = not format.channels and any(tail.rstrip().endswith(closer) for _, closer in format.reasoning)
        constraint: Constraint | None = None
        if request.grammar:
            constraint = self._grammars.for_gbnf(request.grammar)
            thinking = ReasoningTracker(format, tail)
            spells_closer = any(closer in request.grammar for closer in format.closers_of(thinking.opener))
            if thinking.opener and not spells_closer:
                constraint = AfterReasoning(constraint, thinking, self._vocabulary)
        elif request.schema is not None or tools.choice == "required" or tools.strict:
            from echodraft.chat.grammar.compiler import PromptEnding

            may_think = not closed and (format.channels or format.reasoning[0][0] in self.template.source)
            if tail:
                ending = PromptEnding(format, tail, may_think, several_calls=format is self.format)
            else:  # the answer has begun, or there is no template
                ending = PromptEnding(replace(format, answer_opener=""), "", may_think=False, several_calls=False)
            constraint = self._grammars_for(request, owner).for_request(request, ending)
        elif tools.choice == "none" and (tools.offered or tools.found):
            if format not in self._call_openings:
                self._call_openings[format] = CallOpenings(self._vocabulary, format)
            constraint = NoCalls(self._call_openings[format])
        if request.budget.tokens >= 0 and tail:
            constraint = self._within_budget(constraint, request.budget, ReasoningTracker(format, tail))
        return constraint

    def _within_budget(
        self, inner: Constraint | None, budget: ReasoningBudget, thinking: ReasoningTracker
    ) -> Constraint:
        self._limits.check_text(budget.message)
        for _, closer in self.format.reasoning:
            if closer in budget.message:
                cause = f"The reasoning budget's message holds {closer}. Leave that out, since it is added for you."
                raise EchodraftError(cause, param="reasoning_budget_message")
        spacings = self._reasoning_spacings
        return WithinBudget(inner, self._vocabulary, thinking, spacings, budget.tokens, budget.message)

    @cached_property
    def _reasoning_spacings(self) -> dict[str, ReasoningSpacing]:
        openers = {opener for opener, _ in self.format.reasoning}
        return {each: reasoning_spacing(self.template, each, self.format.closers_of(each)[0]) for each in openers}

    def _check(
        self, request: ChatRequest, format: Format, tail: str, owner: Hashable
    ) -> Callable[[list[int]], None] | None:
        """Return a check of the finished output, if the grammar ignores a keyword of its schema."""
        schema = request.schema
        if schema is None or self._grammars_for(request, owner).enforces_all(schema, strict=request.strict):
            return None
        from echodraft.chat.grammar.schema_check import check_answer

        def check(tokens: list[int]) -> None:
            parser = Parser(format if tail else hermes.FORMAT, request.tools.callable(), tail)
            text = b"".join(self._vocabulary.pieces[token] for token in tokens).decode(errors="replace")
            reply = reply_of([*parser.feed(text), *parser.finish("stop")])
            if not reply.tool_calls:
                check_answer(reply.content, schema)

        return check

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self._pieces_showing(with_hermes_calls(self.format).markers(calls=True)))

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        from echodraft.chat.grammar.compiler import GrammarCompiler

        return GrammarCompiler(self._vocabulary)

    def _grammars_for(self, request: ChatRequest, owner: Hashable) -> "GrammarCompiler":
        return self._grammars.fresh() if request.cold else self._owners_grammars(owner)

    def _sampler(self, request: ChatRequest, prompt: list[int]) -> Sampler:
        params, biases = request.sampling, dict[int, float]()
        for key, bias in params.logit_bias.items():
            tokens = self.tokenizer.encode(key) if isinstance(key, str) else self._check_ids("logit_bias", [key])
            biases |= dict.fromkeys(tokens, bias)
        banned = list(self.tokenizer.suppressed)
        if request.ignores_end:
            banned += self.tokenizer.end_tokens
        breakers = self._breakers(tuple(params.dry_sequence_breakers)) if params.dry_multiplier else {}
        return Sampler(params, prompt, biases | dict.fromkeys(banned, -math.inf), breakers)

    def _encode_prediction(self, prediction: str | Sequence[int] | None) -> list[int] | None:
        if prediction is None:
            return None
        if not isinstance(prediction, str):
            return self._check_ids("prediction", prediction)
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
    if isinstance(prompt, np.ndarray):
        return prompt.ndim == 1
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Integral)


def _cache_policy(request: ChatRequest) -> CachePolicy:
    if request.cold:
        return CachePolicy.BYPASS
    return CachePolicy.TRANSIENT if request.one_off else CachePolicy.KEEP
