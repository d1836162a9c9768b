"""Opening, saving, merging and exporting cache files of either format."""

import mmap
import os
from collections.abc import Sequence
from pathlib import Path

from echodraft.drafting.ngram_files import llama_format, own_format
from echodraft.drafting.ngram_files.cache import CLASSIC_ORDERS, Cache, VocabularyId, pieces_of
from echodraft.drafting.ngram_files.counts import by_order
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import PathLike
from echodraft.util.writing import replacing


def open_cache(path: PathLike, tokenizer: Tokenizer | None = None, *, thorough: bool = False) -> Cache:
    """Map a cache file, or with `thorough` read and check all of it. It must suit `tokenizer`, if one is given."""
    try:
        with Path(path).open("rb") as file:
            mappable = not thorough and os.fstat(file.fileno()).st_size > 0
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if mappable else file.read()
        if not len(data):
            raise own_format.Unreadable("is empty")
        if own_format.MAGIC.startswith(data[: len(own_format.MAGIC)]):
            cache = own_format.read(data, thorough=thorough)
        else:
            cache = Cache.of(llama_format.read(data), [], None, {})
            cache.llama_format = True
    except OSError as error:
        raise EchodraftError(f"Cannot read the cache {path}: {error.strerror}.") from None
    except own_format.Unreadable as fault:
        way_out = "Upgrade echodraft." if "newer version" in str(fault) else "Copy or build it again."
        raise EchodraftError(f"{path} {fault}. {way_out}") from None
    if tokenizer:
        _check_tokenizer(path, cache, VocabularyId(tokenizer.size, tokenizer.fingerprint), "this model")
    return cache


def save_cache(cache: Cache, path: PathLike, mode: int = 0o666) -> None:
    with replacing(path, mode) as scratch, scratch.open("wb") as file:
        own_format.write(cache, file)


def export_cache(cache: Cache, path: PathLike, mode: int = 0o666) -> None:
    """Write llama.cpp's format, which has no room for contexts over four tokens."""
    parts = [part for part in cache.counts(CLASSIC_ORDERS) if part.order in CLASSIC_ORDERS]
    if not parts:
        raise EchodraftError(f"There are no n-grams to write to {path}.")
    with replacing(path, mode) as scratch, scratch.open("wb") as file:
        llama_format.write(parts, file)


def merge_caches(paths: Sequence[PathLike], tokenizer: Tokenizer | None = None) -> Cache:
    caches = [open_cache(path, tokenizer, thorough=True) for path in paths]
    named = [(cache.identity, str(path)) for path, cache in zip(paths, caches, strict=True) if cache.identity]
    identity, owner = named[0] if named else (VocabularyId.of(tokenizer), "this model")
    pieces = pieces_of(tokenizer)
    for path, cache in zip(paths, caches, strict=True):
        if identity:
            _check_tokenizer(path, cache, identity, owner)
        pieces |= cache.pieces()
    counts = by_order(part for cache in caches for part in cache.counts())
    return Cache.of(counts, [text for cache in caches for text in cache.texts], identity, pieces)


def _check_tokenizer(path: PathLike, cache: Cache, wanted: VocabularyId, owner: str) -> None:
    if cache.identity and cache.identity.fingerprint != wanted.fingerprint:
        theirs = "different ones" if cache.identity.size == wanted.size else f"{wanted.size:,}"
        detail = f"{cache.identity.size:,} tokens; {owner} has {theirs}"
    elif cache.token_limit > wanted.size:
        detail = f"it holds token id {cache.token_limit - 1:,}; {owner} has {wanted.size:,} tokens"
    else:
        return
    raise EchodraftError(
        f"{path} was built for another tokenizer ({detail}).\n"
        f"Rebuild it: echodraft cache build -m MODEL -o {path} CORPUS"
    )
