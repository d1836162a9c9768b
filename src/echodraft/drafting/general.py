"""The general corpus: a model's answers to varied prompts, shipped as text so that they serve any tokenizer."""

import json
import lzma
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib import resources
from itertools import chain
from weakref import WeakValueDictionary

from echodraft import _core
from echodraft.remembered import recall, remember
from echodraft.tokenizer import Tokenizer

FILE_NAME = "general.jsonl.xz"
_KIND = "general-1"
_PRACTICE_EVERY = 4  # answers
_MOST_MARKS = 256  # control tokens; some vocabularies go on with thousands that are unused
_BUILT: WeakValueDictionary[str, _core.General] = WeakValueDictionary()


def general_corpus(tokenizer: Tokenizer) -> _core.General:
    """Index the corpus for a tokenizer. Tokenising is most of that work, so its tokens are remembered."""
    if (built := _BUILT.get(tokenizer.fingerprint)) is not None:
        return built
    built = _BUILT[tokenizer.fingerprint] = _core.build_general(_answers(tokenizer), tokenizer.kinds, _PRACTICE_EVERY)
    return built


def common_tokens(tokenizer: Tokenizer) -> Iterator[int]:
    """Yield the tokens in a rough order of frequency, some more than once.

    Control tokens and those of the corpus come first. The rest go by id, since tokenizers learn common pieces first.
    """
    added, counts = set(tokenizer.added_tokens), Counter(chain.from_iterable(each for _, each in _answers(tokenizer)))
    marks = [
        *tokenizer.control_tokens.values(),
        *(token for token, name in enumerate(tokenizer.names) if name in added),
    ]
    yield from tokenizer.end_tokens
    yield from sorted(marks)[:_MOST_MARKS]
    yield from (token for token, _ in counts.most_common())
    yield from range(tokenizer.size)


def _answers(tokenizer: Tokenizer) -> list[tuple[list[int], list[int]]]:
    packed = resources.files("echodraft.drafting").joinpath(FILE_NAME).read_bytes()
    identity = f"{tokenizer.fingerprint} {zlib.crc32(packed)}"
    if (answers := recall(_KIND, identity)) is None:
        remember(_KIND, identity, answers := encoded(lzma.decompress(packed).splitlines(), tokenizer))
    return list(answers)


def encoded(lines: Iterable[bytes], tokenizer: Tokenizer) -> list[tuple[list[int], list[int]]]:
    return [(tokenizer.encode(row["prompt"]), tokenizer.encode(row["output"])) for row in map(json.loads, lines)]
