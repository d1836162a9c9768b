"""Having the model answer many prompts at once, and recording what it knew at each token."""

from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.base import OUTPUT_STATES, HiddenStates, Logits
from echodraft.chat.request import ChatRequest
from echodraft.engine.runtime import Runtime
from echodraft.tools.learn.answers import Answer, AnswerFolder
from echodraft.tools.learn.prompts import Prompts

_TOP = 12  # tokens a row
_NEGLIGIBLE = 12.0  # a logit this far under the best
_FEWEST_TOKENS = 4  # of an answer that is kept
_POLL_S = 0.5
_LARGEST_HALF = np.finfo(np.float16).max


class Recording:
    """Submits a request that does not draft. The back end must expose its output states."""

    def __init__(self, runtime: Runtime, request: ChatRequest) -> None:
        self._rows: list[tuple[NDArray[np.float16], NDArray[np.int32], Logits]] = []
        completion = runtime.prepare(request)
        self._generation = completion.generation
        self._generation.observer = self._observe
        self.handle = runtime.submit(completion)

    def __len__(self) -> int:
        return len(self._rows)

    def answer(self) -> Answer | None:
        """Wait for its end. Returns nothing if it is too short to learn from."""
        self.handle.result()
        generation, noise = self._generation, self._generation.sampler.known_noise()
        prompt, output = np.split(np.array(generation.tokens, np.int32), [generation.stats.prompt_tokens])
        # An end token has a row, and is not in the output.
        if not _FEWEST_TOKENS <= len(output) <= len(self._rows):
            return None
        states, tokens, logits = map(np.array, zip(*self._rows[: len(output)], strict=True))
        return Answer(prompt, np.array([noise.key if noise else 0], np.uint64), output, states, tokens, logits)

    def _observe(self, logits: Logits, hidden: HiddenStates) -> None:
        """Runs on the scheduler's thread."""
        if OUTPUT_STATES in hidden:
            state = hidden[OUTPUT_STATES][0].clip(-_LARGEST_HALF, _LARGEST_HALF).astype(np.float16)
            self._rows.append((state, *_top_of(logits[0])))


class _Wanted(NamedTuple):
    number: int
    held_out: bool


def answer_prompts(runtime: Runtime, prompts: Prompts, folder: AnswerFolder) -> Generator[int, None, None]:
    """Yield, every moment, how many new tokens there are to learn from. Closing it keeps the unfinished answers."""
    queue = _wanted(prompts, folder)
    running: dict[_Wanted, Recording] = {}
    kept_tokens = 0

    def keep(wanted: _Wanted) -> int:
        recording = running.pop(wanted)
        answer = recording.answer()
        if answer is None:
            return 0
        folder.add(wanted.number, answer, held_out=wanted.held_out, was_cut=recording.handle.ended.result().cancelled)
        return 0 if wanted.held_out else len(answer.output)

    try:
        while True:
            while len(running) <= runtime.info.slots:
                wanted = next(queue)
                running[wanted] = Recording(runtime, prompts.request(wanted.number, held_out=wanted.held_out))
            wait([recording.handle.ended for recording in running.values()], _POLL_S, FIRST_COMPLETED)
            for wanted in [each for each, recording in running.items() if recording.handle.ended.done()]:
                kept_tokens += keep(wanted)
            yield kept_tokens + sum(len(recording) for each, recording in running.items() if not each.held_out)
    finally:
        for recording in running.values():
            recording.handle.cancel()
        for wanted in list(running):
            keep(wanted)


def _wanted(prompts: Prompts, folder: AnswerFolder) -> Iterator[_Wanted]:
    """The two kinds of answers alternate, so that even a short run has both."""
    missing = [number for number in range(len(prompts.held_out)) if not folder.has_whole_held_out(number)]
    for number in count(folder.next_number()):
        yield _Wanted(number, held_out=False)
        if missing:
            yield _Wanted(missing.pop(0), held_out=True)


def _top_of(logits: Logits) -> tuple[NDArray[np.int32], Logits]:
    near = np.flatnonzero(logits >= logits.max() - _NEGLIGIBLE)
    best = near[np.argsort(-logits[near])[:_TOP]]
    tokens, values = np.zeros(_TOP, np.int32), np.full(_TOP, -np.inf, np.float32)
    tokens[: len(best)], values[: len(best)] = best, logits[best]
    return tokens, values
