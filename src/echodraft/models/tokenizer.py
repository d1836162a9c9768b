"""What the other layers need from a model's tokenizer. Each back end implements it."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType

# Text on which tokenizers that share a vocabulary tend to differ.
PROBE_TEXT = (
    "It's 12345.678, isn't it? WE'LL see: a+=b[0x1F];\n\n\tif (x)  {\r\n        return  42;\n}\n"
    "naïve café — 你好, мир ½ ٣٤ \U0001f600\u00a0end  \n \n#tag_name __init__(self) camelCaseWord 'd.'s\n\n\n/a/b\n"
)
# Tokenizers join a space to what follows it and keep letters apart from line ends, so a cut here changes no token.
SAFE_CUT = r"(?:\S(?= )|[^\W\d_](?=\n))"
# A token's kind is the first of these to fit its start. A copy seldom breaks inside a word, and often at a stop.
_KINDS = re.compile(
    rb"""(\Z) | (.*\n) | (\s+\Z) | ([ ]?\d)  # a control token, a line end, spaces, a number
    | ([ ][A-Z]) | ([A-Z]) | ([ ][a-z\x80-\xff]) | ([a-z\x80-\xff])  # letters that start a word, or go on with one
    | (.*") | ([.!?]\Z) | (,\Z) | ([ ]) | ()  # punctuation""",
    re.VERBOSE,
)


def _kind_of(piece: bytes) -> int:
    match = _KINDS.match(piece)
    if match and match.lastindex:
        return match.lastindex
    return 0


class Tokenizer(ABC):
    size: int
    end_tokens: frozenset[int]
    chat_template: str | None
    tool_template: str | None = None  # some models keep a second template for requests with tools
    infill_tokens: Mapping[str, int] = MappingProxyType({})  # "prefix", "suffix", "middle", "repository", "separator"
    suppressed: Sequence[int] = ()  # tokens that the model must never write
    advised_sampling: Mapping[str, str] = MappingProxyType({})  # the file's general.sampling.*, by the keys' ends
    bos_text: str
    eos_text: str

    @abstractmethod
    def encode(self, text: str, *, control: bool = False, start: bool = False) -> list[int]:
        """Tokenise `text`. `control` reads the text of control tokens as those tokens; `start` adds any BOS."""

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenise text that goes on from other text, so without the space that SentencePiece puts before it."""
        newline = self.encode("\n")
        whole = self.encode("\n" + text)
        return whole[len(newline) :] if whole[: len(newline)] == newline else self.encode(text)

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """Each token as the vocabulary spells it."""

    @property
    @abstractmethod
    def pieces(self) -> Sequence[bytes]:
        """The bytes that each token adds to the output; none for a control token."""

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        spelled = enumerate(zip(self.names, self.pieces, strict=True))
        return {name: token for token, (name, piece) in spelled if name and not piece}

    @cached_property
    def added_tokens(self) -> Sequence[str]:
        """Name the tokens that are no control tokens, and yet are matched whole wherever their text stands."""
        return ()

    @cached_property
    def kinds(self) -> bytes:
        """A number for what each token looks like, which the drafter takes as evidence."""
        return bytes(map(_kind_of, self.pieces))

    @cached_property
    def fingerprint(self) -> str:
        """Identify the vocabulary, alike for a GGUF file and for the Hugging Face model it came from."""
        names = list(self.names)
        while names and re.fullmatch(r"(\[PAD\d+\])?", names[-1]):  # converters pad up to the embedding's size
            names.pop()
        spelling = "\0".join(names).replace("▁", " ")
        return hashlib.sha256(spelling.encode(errors="replace")).hexdigest()[:32]

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")
