"""Turning texts into an encoder's inputs. One that is too long is refused, unless cutting it was asked for."""

from collections.abc import Sequence

from echodraft.backends.llama.encoder import EncoderInput
from echodraft.backends.llama.encoder_tokenizer import EncoderTokenizer
from echodraft.chat.prompt_limits import ContextOverflow
from echodraft.util.errors import EchodraftError, check_integer, check_text

_CHARACTERS_A_TOKEN = 8  # in a first guess at how much of a text can fit
_UNSURE_TOKENS = 128  # at the end of a text's start, which might be others if the text went on


class EncoderInputs:
    """In each method, `cut_to` is the most tokens to keep, or None to refuse a text that is too long."""

    def __init__(self, tokenizer: EncoderTokenizer, longest: int) -> None:
        self._tokenizer, self._longest = tokenizer, longest

    def of_text(self, name: str, text: str, cut_to: int | None) -> EncoderInput:
        tokens, is_whole = self._leading_tokens(name, text)
        marks = len(self._tokenizer.opening) + len(self._tokenizer.closing)
        room = self._room(name, len(tokens), marks, cut_to, is_whole=is_whole)
        marked = [*self._tokenizer.opening, *tokens[:room], *self._tokenizer.closing]
        if not marked:
            raise EchodraftError(f"{name} is empty.")
        return EncoderInput(marked)

    def of_tokens(self, name: str, tokens: Sequence[int], cut_to: int | None) -> EncoderInput:
        """They must have the model's marks, if it begins each text with one."""
        tokenizer = self._tokenizer
        if not tokens:
            raise EchodraftError(f"{name} is empty.")
        is_marked = list(tokens[:1]) == tokenizer.opening or not tokenizer.opening
        if not is_marked or min(tokens) < 0 or max(tokens) >= tokenizer.size:
            start = f" and begin with {tokenizer.opening[0]}" if tokenizer.opening else ""
            raise EchodraftError(
                f"{name} does not hold this model's tokens, which are under {tokenizer.size:,}{start}. Send the text, "
                "or what /tokenize gives with add_special. LangChain's OpenAIEmbeddings sends the tokens of OpenAI's "
                "models, unless it is given check_embedding_ctx_length=False."
            )
        closing = tokenizer.closing if list(tokens[len(tokens) - len(tokenizer.closing) :]) == tokenizer.closing else []
        inner = tokens[len(tokenizer.opening) : len(tokens) - len(closing)]
        room = self._room(name, len(inner), len(tokens) - len(inner), cut_to)
        return EncoderInput([*tokenizer.opening, *inner[:room], *closing])

    def of_pairs(self, query: str, documents: Sequence[tuple[str, str]], cut_to: int | None) -> list[EncoderInput]:
        """Each document comes with its name. As in sentence-transformers, the longer of a pair is cut first."""
        tokenizer, inputs = self._tokenizer, []
        asked, query_is_whole = self._leading_tokens("query", query)
        if tokenizer.pair_template:
            marks = len(tokenizer.encode_templated("", ""))
        else:
            marks = len(tokenizer.opening) + len(tokenizer.between) + len(tokenizer.closing)
        for name, document in documents:
            found, is_whole = self._leading_tokens(name, document)
            with_query = f"{name} with the query"
            room = self._room(with_query, len(asked) + len(found), marks, cut_to, is_whole=is_whole and query_is_whole)
            query_room = _first_share(len(asked), len(found), room)
            first, second = asked[:query_room], found[: room - query_room]
            if not tokenizer.pair_template:
                start = [*tokenizer.opening, *first, *tokenizer.between]
                inputs.append(EncoderInput([*start, *second, *tokenizer.closing], len(start)))
            elif len(asked) + len(found) <= room:
                inputs.append(self._templated(with_query, query, document, cut_to))
            else:
                inputs.append(self._templated(with_query, tokenizer.decode(first), tokenizer.decode(second), cut_to))
        return inputs

    def _templated(self, name: str, query: str, document: str, cut_to: int | None) -> EncoderInput:
        """Where the texts meet the template there may be a token or two more than they had apart."""
        tokens = self._tokenizer.encode_templated(query, document)
        while len(tokens) > (room := self._room(name, len(tokens), 0, cut_to)):
            if not query and not document:
                raise EchodraftError(f"The model's template alone has more than {room:,} tokens.")
            if document:
                document = document[:-1]
            else:
                query = query[:-1]
            tokens = self._tokenizer.encode_templated(query, document)
        return EncoderInput(tokens)

    def _leading_tokens(self, name: str, text: str) -> tuple[list[int], bool]:
        """Tokenise a huge text only until it is clearly too long. Also tells whether that was all of it."""
        check_text(name, text)
        enough = self._longest + _UNSURE_TOKENS
        length = _CHARACTERS_A_TOKEN * enough
        while True:
            tokens = self._tokenizer.encode(text[:length])
            if length >= len(text) or len(tokens) > enough:
                return tokens, length >= len(text)
            length *= 4

    def _room(self, name: str, tokens: int, marks: int, cut_to: int | None, *, is_whole: bool = True) -> int:
        """Return how many tokens fit beside the marks."""
        if cut_to is not None:
            check_integer("The length to cut to", cut_to, marks + 1, max(self._longest, marks + 1))
            return min(cut_to, self._longest) - marks
        if tokens + marks > self._longest:
            error = ContextOverflow(
                f"{name} is too long: it has {'' if is_whole else 'over '}{tokens + marks:,} tokens, and this model's "
                f"maximum context length is {self._longest:,} tokens. Split it, or set truncate to cut it."
            )
            error.tokens, error.n_ctx = tokens + marks, self._longest
            raise error
        return self._longest - marks


def _first_share(first: int, second: int, room: int) -> int:
    """Return how many tokens of a pair's first text are kept, if the longer text always loses the next."""
    if first <= second:
        return min(first, room // 2)
    return min(first, room - min(second, room // 2))
