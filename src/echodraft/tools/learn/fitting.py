"""Fitting a head to examples: a linear map in closed form at first, and then the whole network by gradient descent."""

import timeit
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.learned.head_file import Floats, HeadWeights
from echodraft.tools.learn.examples import Examples, Rows
from echodraft.tools.learn.network import Network, Targets

HIDDEN = 1024
SHORT_LIST = 8192  # tokens
BATCH = 384
_PEAK_RATE = 7e-4
_WARM_UP_STEPS = 15
_RIDGE = 1000
_MOST_FOR_LINEAR_MAP = 40_000  # examples
_FED_BACK = 0.25  # of a batch: it starts from the head's own states, as the later places of a draft do
# A batch scores the commonest tokens, those that it has as targets, and a sample that stands for the rest of the list.
_ALWAYS_SCORED, _SAMPLED = 1024, 768
_TYPICALLY_SCORED = 2400
_OVERHEAD = 1.4  # of a step, over its matrix products
_LEAST_TARGET = 0.02  # probability


def first_weights(examples: Examples, random: np.random.Generator) -> HeadWeights:
    states = examples.states(examples.sampled_rows)
    width, hidden = states.shape[1], min(HIDDEN, states.shape[1])
    gate, up = random.standard_normal((2, hidden, 2 * width), np.float32) * np.float32((6 * width) ** -0.5)
    deviation = states.std(axis=0)
    weights = HeadWeights(
        linear=np.empty(0, np.float32),
        gate=gate,
        up=up,
        down=np.zeros((width, hidden), np.float32),
        bias=np.empty(0, np.float32),
        mean=states.mean(axis=0),
        deviation=np.maximum(deviation, 1e-3 * deviation.mean() + 1e-12),
        embedding_mean=examples.embeddings(examples.sampled_rows).mean(axis=0),
        logit_scale=np.array([examples.logit_scale()], np.float32),
        tokens=np.empty(0, np.int32),
    )
    return _with_linear_map(weights, examples, random.permutation(examples.rows)[:_MOST_FOR_LINEAR_MAP])


def seconds_an_example(width: int) -> float:
    """Estimate the time of training on one, from that of a matrix product."""
    first, second = np.ones((2, BATCH, 2048), np.float32)
    seconds = min(timeit.repeat(lambda: first @ second.T, number=1, repeat=5))
    hidden = min(HIDDEN, width)
    # Each weight is multiplied forward, and again for its own gradient or that of its input, or for both.
    products = 2 * (width + 2 * hidden) * 2 * width + 3 * hidden * width + 2 * _TYPICALLY_SCORED * width
    return _OVERHEAD * products * seconds / (BATCH * first.size)


class Fitting:
    def __init__(self, weights: HeadWeights, examples: Examples, random: np.random.Generator) -> None:
        self._examples, self._random = examples, random
        # Among tokens that never came, tokenizers have learned the common ones first.
        tokens = np.argsort(-examples.token_weights(), kind="stable")[:SHORT_LIST].astype(np.int32)
        self._start = weights._replace(tokens=tokens)
        self._network = Network(self._start, random)
        self._places = np.full(len(examples.matrices.output.data), -1)  # of each token in the list
        self._places[tokens] = np.arange(len(tokens))
        output = examples.matrices.output.take(tokens).floats() * weights.logit_scale
        self._output, self._output_bias = output * weights.deviation, output @ weights.mean
        self._batches = self._shuffled_rows()
        self._fed_rows: Rows = np.empty(0, np.intp)
        self._fed_states = np.empty((0, len(weights.mean)), np.float32)
        self.steps = 0

    @property
    def epochs(self) -> float:
        return self.steps * min(BATCH / len(self._examples.rows), 1)

    def weights(self) -> HeadWeights:
        return self._network.weights()

    def step(self, time_left: float) -> None:
        """`time_left` falls from 1 to 0, and the rate of learning with it."""
        self.steps += 1
        fresh = next(self._batches)
        rows = np.concatenate([fresh, self._fed_rows])
        states = np.vstack([self._start.standardised(self._examples.states(fresh)), self._fed_states])
        inputs = np.hstack([states, self._start.normalised(self._examples.embeddings(rows))])
        rate = _PEAK_RATE * min(self.steps / _WARM_UP_STEPS, time_left)
        predicted = self._network.train(inputs, self._targets(rows + 1), rate)
        going_on = self._random.permutation(np.flatnonzero(self._examples.has_next[rows + 1]))
        going_on = going_on[: int(_FED_BACK * BATCH)]
        self._fed_rows, self._fed_states = rows[going_on] + 1, predicted[going_on]

    def _shuffled_rows(self) -> Iterator[Rows]:
        rows = self._examples.rows
        while True:
            yield from np.array_split(self._random.permutation(rows), max(len(rows) // int((1 - _FED_BACK) * BATCH), 1))

    def _targets(self, rows: Rows) -> Targets:
        places, probabilities = self._places[self._examples.top_tokens[rows]], self._examples.probabilities[rows]
        is_target = (places >= 0) & (probabilities >= _LEAST_TARGET)
        scored, log_weights = self._scored_places(places[is_target])
        columns = np.zeros(len(self._output), np.intp)
        columns[scored] = np.arange(len(scored))
        return Targets(
            self._start.standardised(self._examples.states(rows)),
            self._output[scored],
            self._output_bias[scored] + log_weights,
            columns[places],
            np.where(is_target, probabilities, np.float32(0)),
        )

    def _scored_places(self, targets: NDArray[np.intp]) -> tuple[NDArray[np.intp], Floats]:
        """Return places in the list, and the logarithm of the number that each stands for."""
        is_certain = np.arange(len(self._output)) < _ALWAYS_SCORED
        is_certain[targets] = True
        certain, others = np.flatnonzero(is_certain), np.flatnonzero(~is_certain)
        sampled = self._random.permutation(others)[:_SAMPLED]
        log_weights = np.zeros(len(certain) + len(sampled), np.float32)
        log_weights[len(certain) :] = np.log(max(len(others) / _SAMPLED, 1))
        return np.concatenate([certain, sampled]), log_weights


def _with_linear_map(weights: HeadWeights, examples: Examples, rows: Rows) -> HeadWeights:
    """Ridge regression of the next state on the input. Both have a mean of about 0."""
    width = len(weights.mean)
    squares, products = np.zeros((2 * width, 2 * width), np.float32), np.zeros((2 * width, width), np.float32)
    for part in np.array_split(rows, len(rows) // 2048 + 1):
        states = weights.standardised(examples.states(part))
        inputs = np.hstack([states, weights.normalised(examples.embeddings(part))])
        squares += inputs.T @ inputs
        products += inputs.T @ weights.standardised(examples.states(part + 1))
    squares[np.diag_indices_from(squares)] += _RIDGE
    linear = np.linalg.solve(squares, products).T.astype(np.float32)
    return weights._replace(linear=linear, bias=np.zeros(width, np.float32))
