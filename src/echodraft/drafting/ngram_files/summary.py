"""Describing a cache file."""

from pathlib import Path
from typing import Any

import numpy as np

from echodraft.drafting.ngram_files.cache import pieces_of
from echodraft.drafting.ngram_files.counts import run_starts
from echodraft.drafting.ngram_files.own_format import VERSION
from echodraft.drafting.ngram_files.storage import open_cache
from echodraft.models.tokenizer import Tokenizer


def summarise(path: Path, tokenizer: Tokenizer | None, top: int) -> dict[str, Any]:
    """Check the whole file, and return its sizes and its commonest n-grams."""
    cache = open_cache(path, tokenizer, thorough=True)
    pieces = cache.pieces() | pieces_of(tokenizer)
    parts = cache.counts([2])
    commonest = []
    shown = parts if len(parts) == 1 else [part for part in parts if part.order >= 2]
    if shown:
        part = shown[0]
        rows = np.argsort(-part.counts.astype(np.int64), kind="stable")[:top]
        for tokens, count in zip(part.grams()[rows].tolist(), part.counts[rows].tolist(), strict=True):
            text = b"".join(pieces.get(token, f"<{token}>".encode()) for token in tokens).decode(errors="replace")
            commonest.append({"text": text, "tokens": tokens, "count": count})
    return {
        "path": str(path),
        "format": "llama.cpp" if cache.llama_format else f"echodraft {VERSION}",
        "bytes": path.stat().st_size,
        "integrity": "structure only: the format has no checksums" if cache.llama_format else "ok",
        "tokenizer": cache.identity._asdict() if cache.identity else None,
        "outputs": len(cache.texts),
        "output_tokens": sum(len(text.tokens) - text.lead for text in cache.texts),
        "ngrams": [
            {
                "order": part.order,
                "contexts": len(run_starts(part.grams()[:, :-1])),
                "followers": len(part.keys),
                "total": int(part.counts.sum(dtype=np.int64)),
            }
            for part in parts
        ],
        "commonest": commonest,
    }
