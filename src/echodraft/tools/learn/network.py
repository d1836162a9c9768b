"""Training the head's network in NumPy: its loss, its gradients and AdamW."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.learned.head_file import Floats, HeadWeights

_STATE_WEIGHT = 6  # of the squared error of the next state, beside the cross-entropy of its logits
_DROPOUT = 0.1
_WEIGHT_DECAY = 0.1
_MOMENTUM, _SQUARES_KEPT = 0.9, 0.95
_CHUNK = 1 << 15  # numbers that are updated together, so that they stay in the cache


class Targets(NamedTuple):
    """What the model really did next, for each row of a batch."""

    states: Floats  # standardised
    output: Floats  # for each token that is scored: what a standardised state is multiplied by
    output_bias: Floats  # and what is then added
    columns: NDArray[np.intp]  # of its likeliest tokens, among those
    probabilities: Floats  # of them, or 0 for one that is not scored


class _Parameter:
    def __init__(self, values: Floats, decay: float) -> None:
        self.values, self._decay = np.ascontiguousarray(values), decay
        self.gradient = np.empty_like(self.values)
        self._mean, self._squares = np.zeros((2, values.size), np.float32)

    def update(self, rate: float, steps: int) -> None:
        step = (
            rate * (1 - _MOMENTUM) / (1 - _MOMENTUM**steps) * ((1 - _SQUARES_KEPT**steps) / (1 - _SQUARES_KEPT)) ** 0.5
        )
        all_values, all_gradients = self.values.reshape(-1), self.gradient.reshape(-1)
        for start in range(0, all_values.size, _CHUNK):
            part = slice(start, start + _CHUNK)
            values, gradient, mean, squares = (
                all_values[part],
                all_gradients[part],
                self._mean[part],
                self._squares[part],
            )
            mean *= _MOMENTUM
            mean += gradient
            squares *= _SQUARES_KEPT
            squares += np.square(gradient, out=gradient)
            change = np.sqrt(squares, out=gradient)
            change += 1e-8
            np.divide(mean, change, out=change)
            change *= step
            values *= 1 - rate * self._decay
            values -= change


class Network:
    def __init__(self, weights: HeadWeights, random: np.random.Generator) -> None:
        self._start, self._random, self._steps = weights, random, 0
        # The three matrices that read the input are one, so that each direction takes one product.
        self._first = _Parameter(np.vstack([weights.linear, weights.gate, weights.up]), _WEIGHT_DECAY)
        self._down = _Parameter(weights.down.copy(), _WEIGHT_DECAY)
        self._bias = _Parameter(weights.bias.copy(), 0)
        self._splits = [len(weights.linear), len(weights.linear) + len(weights.gate)]

    def weights(self) -> HeadWeights:
        linear, gate, up = np.split(self._first.values, self._splits)
        return self._start._replace(linear=linear, gate=gate, up=up, down=self._down.values, bias=self._bias.values)

    def train(self, inputs: Floats, targets: Targets, rate: float) -> Floats:
        """Take one step on a batch, and return the states that it predicted."""
        inputs = inputs * (self._random.random(inputs.shape, np.float32) >= _DROPOUT)
        inputs *= 1 / (1 - _DROPOUT)
        products = inputs @ self._first.values.T
        direct, gate, up = np.split(products, self._splits, axis=1)
        sigmoid = 0.5 + 0.5 * np.tanh(0.5 * gate)
        activated = gate * sigmoid
        gated = activated * up
        states: Floats = direct + gated @ self._down.values.T + self._bias.values

        by_state = _gradient_of_loss(states, targets)
        by_gated = by_state @ self._down.values
        # The gradients take the place of the products that they belong to.
        direct[:] = by_state
        gate[:] = by_gated * up * (sigmoid + activated * (1 - sigmoid))
        up[:] = by_gated * activated
        np.matmul(products.T, inputs, out=self._first.gradient)
        np.matmul(by_state.T, gated, out=self._down.gradient)
        by_state.sum(axis=0, out=self._bias.gradient)
        self._steps += 1
        for parameter in (self._first, self._down, self._bias):
            parameter.update(rate, self._steps)
        return states


def _gradient_of_loss(states: Floats, targets: Targets) -> Floats:
    by_logit = states @ targets.output.T
    by_logit += targets.output_bias
    by_logit -= by_logit.max(axis=1, keepdims=True)
    np.maximum(by_logit, -30, out=by_logit)  # or products would meet subnormal numbers, which are slow
    np.exp(by_logit, out=by_logit)
    by_logit *= targets.probabilities.sum(axis=1, keepdims=True) / by_logit.sum(axis=1, keepdims=True)
    np.subtract.at(by_logit, (np.arange(len(states))[:, None], targets.columns), targets.probabilities)
    gradient: Floats = by_logit @ targets.output
    gradient += (states - targets.states) * (2 * _STATE_WEIGHT / states.shape[1])
    gradient /= len(states)
    return gradient
