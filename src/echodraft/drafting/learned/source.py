"""A learned head as a draft source. It has no memory of its own, so it can go on from any token of a tree."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from echodraft.backends.base import OUTPUT_STATES, BatchEntry, HiddenStates
from echodraft.backends.llama.context import Context
from echodraft.backends.llama.step_graph import StepGraph, StepWeights
from echodraft.backends.llama.weight_rows import WeightRows
from echodraft.drafting.draft import Draft
from echodraft.drafting.learned.head_file import Floats, HeadWeights
from echodraft.drafting.source import DraftInputs, DraftLogits, DraftSource, Guess
from echodraft.drafting.step_times import StepTimes

Path = tuple[int, ...]  # guessed tokens
_MOST_ROWS = 16  # of a step
_ROW_COST = 0.3  # of each row of a step but the first, in steps
# What the head is expected to add to the chance of a place's best guess, at first and after it has not run for a while.
_EXPECTED_GAIN = 0.2
_FADING, _RETURNING = 0.03, 0.005  # a pass in which it runs, and one in which it does not
# Lookup is copying if it expects this many more tokens with this probability, and then the head has nothing to add.
_COPY_LENGTH, _COPY_SURVIVAL = 3, 0.6


@dataclass
class _Slot:
    enabled: bool = False
    last_token: int = 0  # chosen, and not yet run by the model
    end: int = 0  # the sequence's length after its last pass
    states: Floats | None = None  # of that pass's last rows
    gain: float = _EXPECTED_GAIN
    next_states: dict[Path, Floats] = field(default_factory=dict)  # the head's own, for the places that it has scored


class _Place(NamedTuple):
    worth: float  # of scoring it, in passes
    guess: Guess
    path: Path
    state: Floats  # from which the token before it was chosen


class LearnedHead(DraftSource):
    name = "learned"
    is_head = True
    hidden_layers = (OUTPUT_STATES,)

    def __init__(self, weights: HeadWeights, context: Context) -> None:
        matrices = context.model.token_matrices
        step_weights = StepWeights(
            linear=WeightRows.quantised(weights.linear),
            gate=WeightRows.quantised(weights.gate),
            up=WeightRows.quantised(weights.up),
            down=WeightRows.quantised(weights.down),
            output=matrices.output.take(weights.tokens),
            bias=WeightRows.of_floats(weights.bias),
            scale=WeightRows.of_floats(weights.deviation * weights.logit_scale),
            shift=WeightRows.of_floats(weights.mean * weights.logit_scale),
        )
        self._graph = StepGraph(step_weights, context)
        in_graph = np.empty(0, np.float32)
        self._weights = weights._replace(linear=in_graph, gate=in_graph, up=in_graph, down=in_graph)
        self._embeddings = matrices.embeddings
        self._slots = [_Slot() for _ in range(context.config.slots)]
        self._step_times = StepTimes()
        for _ in range(4):  # the first packs the weights
            self.step([np.zeros_like(weights.mean)], [0])

    @property
    def step_seconds(self) -> float:
        """For one row."""
        return statistics.median(self._step_times.latest)

    def step(self, states: Sequence[Floats], tokens: Sequence[int]) -> tuple[Floats, Floats]:
        """Given standardised states and the tokens chosen from them, return the next states and their logits."""
        started = time.perf_counter()
        embeddings = self._weights.normalised(self._embeddings.take(tokens).floats())
        results = self._graph.run(np.concatenate([states, embeddings], axis=1))
        self._step_times.add((time.perf_counter() - started) / _steps_for(len(tokens)))
        return results

    def start(self, slot: int, tokens: list[int], inputs: DraftInputs) -> None:
        self._slots[slot].enabled, self._slots[slot].gain = inputs.uses_networks, _EXPECTED_GAIN

    def extend(self, slot: int, tokens: list[int]) -> None:
        if tokens:
            self._slots[slot].last_token = tokens[-1]

    def observe(self, entry: BatchEntry, start: int, hidden: HiddenStates) -> None:
        slot = self._slots[entry.slot]
        slot.end, slot.states = start + len(entry.tokens), hidden.get(OUTPUT_STATES)

    def vote(self, guesses: Sequence[Guess], pass_seconds: float) -> None:
        """Each step scores the places that are most worth it, among those whose parents have been scored."""
        self._step_times.count_pass()
        for guess in guesses:
            slot = self._slots[guess.request.slot]
            slot.next_states.clear()
            slot.gain += _RETURNING * (_EXPECTED_GAIN - slot.gain)
        while True:
            step_cost = self.step_seconds / pass_seconds
            places = [place for guess in guesses for place in self._places(guess)]
            places = [place for place in places if place.worth > _ROW_COST * step_cost]
            places = sorted(places, key=lambda place: -place.worth)[:_MOST_ROWS]
            if sum(place.worth for place in places) <= step_cost * _steps_for(len(places)):
                return
            self._score(places)

    def close(self) -> None:
        self._graph.close()

    def _places(self, guess: Guess) -> Iterator[_Place]:
        slot = self._slots[guess.request.slot]
        row = guess.request.length - 2 - slot.end  # from the end; that of the token before the last
        if not slot.enabled or slot.states is None or not -len(slot.states) <= row < 0:
            return
        tree, times = guess.tree, guess.curve.times
        paths = tree.paths()
        longest = min(guess.request.limit, len(times) - 1)
        for rows, (path, survival) in enumerate(zip([(), *paths], [1.0, *tree.survival], strict=True)):
            is_next = path not in slot.next_states and (not path or path[:-1] in slot.next_states)
            if rows >= longest or not is_next or _is_copying(tree, paths, path, survival):
                continue
            # A guess pays only if its probability is over `needed`, and few are far over that.
            token_worth = survival * times[0]
            needed = (times[rows + 1] - times[rows]) / token_worth
            worth = token_worth * slot.gain * (1 - min(max(needed, 0), 1)) ** 2
            state = slot.next_states[path[:-1]] if path else self._weights.standardised(slot.states[row])
            yield _Place(worth, guess, path, state)

    def _score(self, places: Sequence[_Place]) -> None:
        slots = [self._slots[place.guess.request.slot] for place in places]
        tokens = [place.path[-1] if place.path else slot.last_token for place, slot in zip(places, slots, strict=True)]
        states, logits = self.step([place.state for place in places], tokens)
        for (_, guess, path, _), slot, state, row in zip(places, slots, states, logits, strict=True):
            slot.next_states[path] = state
            before = 0.0 if path else _first_probability(guess.tree)
            guess.vote(path, DraftLogits(row, self._weights.tokens))
            if not path:
                slot.gain += _FADING * (_first_probability(guess.tree) - before - slot.gain)


def _steps_for(rows: int) -> float:
    return 1 + _ROW_COST * (rows - 1)


def _first_probability(draft: Draft) -> float:
    return draft.survival[0] if draft.tokens else draft.next_probability


def _is_copying(tree: Draft, paths: Sequence[Path], path: Path, survival: float) -> bool:
    for later, its_survival in zip(paths, tree.survival, strict=True):
        if its_survival < _COPY_SURVIVAL * survival:
            break
        if len(later) == len(path) + _COPY_LENGTH and later[: len(path)] == path:
            return True
    return False
