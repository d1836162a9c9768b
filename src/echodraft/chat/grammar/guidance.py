"""Compiling a grammar in llguidance's Lark dialect, and holding the output to it."""

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import llguidance
import numpy as np

from echodraft.chat.grammar.constraints.wrapper import Mask
from echodraft.chat.grammar.vocabulary import Vocabulary
from echodraft.util.errors import EchodraftError

MAX_VALUES = 32_768  # in a schema
_SHALLOW = 24  # values; any thread has the stack for these
_STACK_FOR_A_VALUE = 1 << 14  # bytes, of which few are touched
_stack_size_lock = threading.Lock()
_PREAMBLE = re.compile(r"at \d+\(\d+\): (failed to compile JSON schema: )?")  # a place in our grammar, not the user's


class Unenforceable(EchodraftError):
    reason: str


class Guidance:
    """Compiles grammars for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._size = len(vocabulary.tokens)
        wrapper = llguidance.TokenizerWrapper(vocabulary)
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=vocabulary.end_tokens)

    def compile(self, lark: str, subject: str, limits: llguidance.LLParserLimits | None = None) -> "GrammarConstraint":
        """An error begins with the `subject`."""
        values = sum(lark.count(sign) for sign in "{[,\n")  # roughly: each value begins after one of these
        if values > MAX_VALUES:
            raise _unenforceable(subject, f"it holds more than {MAX_VALUES:,} values.")
        grammar = llguidance.LLMatcher.grammar_from_lark(lark)
        compile = partial(llguidance.LLMatcher, self._tokenizer, grammar, log_level=0, limits=limits)
        matcher = compile() if values <= _SHALLOW else _with_stack(compile, _STACK_FOR_A_VALUE * values)
        if matcher.is_error():
            raise _unenforceable(subject, _reason_in(matcher.get_error()))
        return GrammarConstraint(matcher, self._size)


class GrammarConstraint:
    def __init__(self, matcher: llguidance.LLMatcher, size: int) -> None:
        self.matcher = matcher
        self._size = size

    def allowed(self) -> Mask:
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self.matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        return self.matcher.compute_ff_tokens()

    def valid_length(self, tokens: Sequence[int]) -> int:
        return self.matcher.validate_tokens(list(tokens))

    def copy(self) -> "GrammarConstraint":
        return GrammarConstraint(self.matcher.deep_copy(), self._size)

    def after(self, tokens: list[int]) -> "GrammarConstraint | None":
        """Return a copy that has accepted these tokens, or None if the grammar does not allow them."""
        later = self.copy()
        return later if later.matcher.try_consume_tokens(tokens) == len(tokens) else None

    def _check(self) -> None:
        if self.matcher.is_error():
            raise EchodraftError(f"The grammar failed: {_reason_in(self.matcher.get_error())}")


def _unenforceable(subject: str, reason: str) -> Unenforceable:
    error = Unenforceable(f"{subject} cannot be enforced: {reason}")
    error.reason = reason
    return error


def _reason_in(error: str) -> str:
    """An error in a pattern has its reason on a later line, below the pattern."""
    lines = error.splitlines()
    reason = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])
    return _PREAMBLE.sub("", reason)[:300]


def _with_stack(work: Callable[[], llguidance.LLMatcher], size: int) -> llguidance.LLMatcher:
    """llguidance recurses along references and properties, with no limit, and overflowing a stack ends the process."""
    with ThreadPoolExecutor(1) as pool:
        with _stack_size_lock:
            usual = threading.stack_size(((size >> 20) + 8) << 20)
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()
