"""Refusing a huge prompt before time is spent on rendering and tokenising all of it."""

from collections.abc import Iterator, Mapping, Sequence

from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError

_COUNTED_CONTEXTS = 4  # up to this many contexts, a prompt's tokens are counted exactly
_BLOCK = 1 << 14  # characters
_TOKENS_A_MESSAGE = 2  # at the least


class ContextOverflow(EchodraftError):
    """Clients look for this case by name, to shorten their history."""

    tokens: int  # that the prompt has, at the least
    n_ctx: int


class PromptLimits:
    def __init__(self, tokenizer: Tokenizer, n_ctx: int) -> None:
        self._tokenizer, self._n_ctx = tokenizer, n_ctx
        self._longest_piece = max(map(len, [*tokenizer.pieces, *tokenizer.control_tokens]))

    def check_count(self, tokens: int) -> None:
        if tokens >= self._n_ctx:
            raise self._too_long(tokens, counted=True)

    def check_messages(self, messages: object, *more: object) -> None:
        """Weigh all that a template is given, whether or not it would show it."""
        count = len(messages) if isinstance(messages, Sequence) else 0
        fewest = _TOKENS_A_MESSAGE * count
        if fewest < self._n_ctx:
            fewest = sum(map(len, strings_in([messages, *more]))) // self._longest_piece
        if fewest >= self._n_ctx:
            raise self._too_long(fewest)

    def check_text(self, text: str) -> None:
        fewest = len(text) // self._longest_piece
        if fewest >= self._n_ctx:
            raise self._too_long(fewest)
        most = _COUNTED_CONTEXTS * self._n_ctx
        if len(text) <= 2 * most:  # short enough to tokenise whole
            return
        tokens = 0
        for at in range(0, len(text), _BLOCK):
            block = text[at : at + _BLOCK].encode(errors="replace").decode()
            tokens += len(self._tokenizer.encode(block, control=True))
            if tokens > most:
                raise self._too_long(most)

    def check_nearby(self, files: object) -> None:
        """Files that do not fit the context are still drafted from, so they may be larger than it."""
        most = max(1 << 20, 16 * self._n_ctx)
        if sum(map(len, strings_in(files))) > most:
            raise EchodraftError(f"The nearby files have more than {most:,} characters.", param="input_extra")

    def _too_long(self, tokens: int, *, counted: bool = False) -> EchodraftError:
        error = ContextOverflow(
            f"The prompt is too long: it has {'' if counted else 'over '}{tokens:,} tokens, and this model's maximum "
            f"context length is {self._n_ctx:,} tokens, the answer included. Shorten it, or raise the context "
            "(-c, n_ctx)."
        )
        error.tokens, error.n_ctx = tokens, self._n_ctx
        return error


def strings_in(value: object) -> Iterator[str]:
    return (item for item in values_in(value) if isinstance(item, str))


def values_in(value: object) -> Iterator[object]:
    """Yield a value and all that it holds, keys included, however deep. A shared or circular part is entered once."""
    pending, seen = [value], set[int]()
    while pending:
        item = pending.pop()
        yield item
        if isinstance(item, Mapping | list | tuple) and id(item) not in seen:
            seen.add(id(item))
            pending += [*item, *item.values()] if isinstance(item, Mapping) else item
