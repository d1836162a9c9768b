"""Finding the repeats that the next token could extend, for DRY."""

import numpy as np

from echodraft.decoding.samplers.candidates import Breakers
from echodraft.decoding.samplers.noise import Tokens


def repeat_lengths(tokens: Tokens, shortest: int, breakers: Breakers) -> dict[int, int]:
    """For each token, return the length of the longest ending of `tokens` that it has followed before.

    An ending has at least `shortest` tokens and no breaker. A token that is a breaker by itself is left out.
    """
    backwards: list[int] = tokens[::-1].tolist()
    limit = _since_breaker(backwards, breakers)
    if len(backwards) <= shortest or limit < shortest:
        return {}
    lengths = dict.fromkeys(backwards[:-1], 0) if shortest == 0 else {}
    # The Z algorithm: what is known of the furthest match so far spares comparing its tokens again.
    matched: dict[int, int] = {}
    left = right = 0
    for back in np.flatnonzero(tokens[::-1] == tokens[-1])[1:].tolist():
        length = min(matched.get(back - left, 0), right - back) if back < right else 0
        while length < limit and back + length < len(backwards) and backwards[length] == backwards[back + length]:
            length += 1
        matched[back] = length
        if back + length > right:
            left, right = back, back + length
        if length >= shortest:
            lengths[backwards[back - 1]] = max(length, lengths.get(backwards[back - 1], 0))
    return {token: length for token, length in lengths.items() if not _is_whole_breaker(token, breakers)}


def _is_whole_breaker(token: int, breakers: Breakers) -> bool:
    return any(len(tail) == 0 for tail in breakers.get(token, ()))


def _since_breaker(backwards: list[int], breakers: Breakers) -> int:
    for back, token in enumerate(backwards):
        tails = [
            len(tail)
            for tail in breakers.get(token, ())
            if len(tail) <= back and backwards[back - len(tail) : back][::-1] == list(tail)
        ]
        if tails:
            return back - max(tails)
    return len(backwards)
