"""Spelling DRY's sequence breakers in tokens."""

from collections import defaultdict

from echodraft.decoding.samplers.candidates import Breakers
from echodraft.models.tokenizer import Tokenizer

_LONGEST_TAIL = 20  # tokens, as in llama.cpp


def breaker_tokens(tokenizer: Tokenizer, texts: tuple[str, ...]) -> Breakers:
    """A token begins a breaker if it holds all of it, or ends with a part of it that other tokens may complete."""
    words = [piece or name.encode() for piece, name in zip(tokenizer.pieces, tokenizer.names, strict=True)]
    found: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    for text in texts:
        whole, first = text.encode(), text[0].encode()
        tails = {text[:at].encode(): tokenizer.encode(text[at:])[:_LONGEST_TAIL] for at in range(1, len(text))}
        for token, word in enumerate(words):
            if first not in word:
                continue
            if whole in word:
                found[token].add(())
            else:
                found[token] |= {tuple(tail) for start, tail in tails.items() if word.endswith(start)}
    return {token: list(tails) for token, tails in found.items() if tails}
