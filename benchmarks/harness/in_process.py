"""Generations that run in this process and take turns pass by pass, so that all meet the same noise."""

import time
from collections.abc import Iterator

from echodraft.decoding.generation import Generation
from echodraft.engine.runtime import Runtime


def turns_of(runtime: Runtime, generation: Generation, turn_tokens: int) -> Iterator[int]:
    """Step the loop by hand, since the scheduler would run ahead, and yield the number of tokens in each turn.

    The first turn is the prefill. Each later one lasts until it has at least `turn_tokens`.
    """
    decoder = runtime.decoder
    written = 0
    wanted = 1
    decoder.admit(generation)
    try:
        while not generation.done:
            decoder.step([generation])
            written += len(generation.take_update().steps)
            if written >= wanted or generation.done:
                yield written
                written = 0
                wanted = turn_tokens
    finally:
        decoder.release(generation, finished=generation.done)


def decode_speeds(contenders: dict[str, Iterator[int]]) -> dict[str, float]:
    """Give the next turn to whichever contender is behind, and return each one's tokens a second after prefill."""
    tokens = {name: next(turns) for name, turns in contenders.items()}
    seconds = dict.fromkeys(contenders, 0.0)
    running = list(contenders)
    while running:
        name = min(running, key=tokens.get)
        started = time.perf_counter()
        written = next(contenders[name], None)
        seconds[name] += time.perf_counter() - started
        if written is None:
            running.remove(name)
        else:
            tokens[name] += written
    return {name: (tokens[name] - 1) / seconds[name] for name in contenders}
