"""The general corpus: a model's answers to varied prompts, shipped as text so that they serve any tokenizer."""

import json
import lzma
import zlib
from collections.abc import Iterable
from importlib import resources
from weakref import WeakValueDictionary

from echodraft import _core
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.disk_cache import cache_get, cache_put

FILE_NAME = "general.jsonl.xz"
_KIND = "general-1"
_PRACTICE_EVERY = 4  # answers
_BUILT: WeakValueDictionary[str, _core.GeneralCorpus] = WeakValueDictionary()


def general_corpus(tokenizer: Tokenizer) -> _core.GeneralCorpus:
    """Index the corpus for a tokenizer. Tokenising is most of that work, so its tokens are cached."""
    built = _BUILT.get(tokenizer.fingerprint)
    if built is not None:
        return built
    built = _BUILT[tokenizer.fingerprint] = _core.build_general(answers_of(tokenizer), tokenizer.kinds, _PRACTICE_EVERY)
    return built


def answers_of(tokenizer: Tokenizer) -> list[tuple[list[int], list[int]]]:
    packed = resources.files("echodraft.drafting").joinpath(FILE_NAME).read_bytes()
    identity = f"{tokenizer.fingerprint} {zlib.crc32(packed)}"
    answers = cache_get(_KIND, identity)
    if answers is None:
        answers = encoded(lzma.decompress(packed).splitlines(), tokenizer)
        cache_put(_KIND, identity, answers)
    return list(answers)


def encoded(lines: Iterable[bytes], tokenizer: Tokenizer) -> list[tuple[list[int], list[int]]]:
    return [(tokenizer.encode(row["prompt"]), tokenizer.encode(row["output"])) for row in map(json.loads, lines)]
