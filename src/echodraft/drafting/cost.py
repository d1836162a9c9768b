"""What a pass of k rows costs on this machine, kept current from the passes that really run.

The logarithm of a pass's time is modelled as a sum: the machine's speed just now, a value for the number of rows, and
terms for the context's length. A Kalman filter follows them all. The speed may drift quickly and the rest only slowly,
so a busy moment is not mistaken for a dear draft length.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

_KNOTS = np.array([1, 2, 3, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256])
MAX_ROWS = int(_KNOTS[-1])
_SPEED, _RESHAPE, _CONTEXT, _CONTEXT_BY_ROWS = range(4)
_ROWS = slice(4, 4 + len(_KNOTS))
_REMAINDERS = slice(_ROWS.stop, None)  # one for each number of rows that can be left over from whole tiles

_NOISE = 0.12  # of one measurement, in log time
_SPEED_DRIFT = 0.04  # a pass
_FORGETTING = 3e-4  # a pass, toward the prior's uncertainty
_LEAST_DRAFT = 0.005  # in log time; no draft is free
_OPTIMISM = 1.0  # standard deviations: a length measured once at a bad moment gets another chance
_SETTLED = 0.04  # the doubt that is left about a length in constant use, which needs no such chance


@cache
def _row_features(tile: int) -> Vector:
    rows = np.arange(MAX_ROWS + 1).clip(1)
    features = np.zeros((len(rows), _ROWS.stop + tile - 1))
    features[:, _SPEED] = 1
    features[:, _ROWS] = np.array([np.interp(np.log(rows), np.log(_KNOTS), unit) for unit in np.eye(len(_KNOTS))]).T
    remainder_weight = np.where(rows > tile, np.minimum((2 * tile - 1) / rows, 1), 0)
    features[:, _REMAINDERS] = (rows[:, None] % tile == np.arange(1, tile)) * remainder_weight[:, None]
    return features


def _prior(tile: int) -> tuple[Vector, Vector]:
    mean, spread = np.zeros((2, _ROWS.stop + tile - 1))
    doublings = np.log2(_KNOTS)
    mean[_ROWS] = np.log(1 + 0.3 * (_KNOTS - 1))
    mean[[_RESHAPE, _CONTEXT]] = 0.02, 0.2
    # Building a graph again is next to nothing beside a large model's pass, and a sixth of a small mixture of experts'.
    spread[[_RESHAPE, _CONTEXT, _CONTEXT_BY_ROWS]] = 0.12, 0.2, 0.04
    mean[_REMAINDERS] = np.linspace(0.16, 0.06, tile - 1)
    spread[_REMAINDERS] = spread[_ROWS] = 0.08
    covariance = np.diag(spread**2)
    # Neighbouring sizes cost about the same, and the whole curve may be much flatter or steeper.
    covariance[_ROWS, _ROWS] += 0.04 * np.minimum.outer(doublings, doublings) + 0.09 * np.outer(doublings, doublings)
    return mean, covariance


_LOG_ROWS = np.log2(np.arange(MAX_ROWS + 1).clip(1))


class CostModel:
    def __init__(self, tile: int = 1) -> None:
        """`tile` is the number of rows that the back end's kernels take at a time."""
        self._tile = tile
        self._mean, self._covariance = _prior(tile)
        self._relapse = _FORGETTING * self._covariance
        self._relapse[_SPEED, _SPEED] = _SPEED_DRIFT**2
        self.last_rows = self._repeats = 0
        self.observed = 0

    def observe(self, rows: int, context: int, seconds: float) -> None:
        if not 1 <= rows <= MAX_ROWS or seconds <= 0:
            return
        # A run of like passes says little that is new, and an update costs a small model 1% of a pass.
        self._repeats = self._repeats + 1 if rows == self.last_rows else 0
        if self._repeats > 1 and self._repeats % 4:
            return
        features = self._features(slice(rows, rows + 1), context)[0]
        features[_RESHAPE] = rows != self.last_rows
        surprise = math.log(seconds) - features @ self._mean
        if not self.last_rows:  # the first pass of a run says only how fast the machine is today
            self._mean[_SPEED] += surprise
            self._covariance[_SPEED, _SPEED] += 0.25
        else:
            self._covariance *= 1 - _FORGETTING
            self._covariance += self._relapse
            link = self._covariance @ features
            variance = features @ link + _NOISE**2
            # A pass that was interrupted can take any time at all, so a great delay counts for less.
            variance = max(variance, surprise**2 / 4, surprise * math.sqrt(variance))
            self._mean += link * (surprise / variance)
            self._covariance -= np.outer(link, link) / variance
            self.observed += 1
        self.last_rows = rows

    def forget_speed(self) -> None:
        """Take the machine's speed from the next pass, as after a change in the number of threads."""
        self.last_rows = 0

    @property
    def reshaping(self) -> float:
        """The time, in passes, that engines take to rebuild their graph when the number of rows changes."""
        return max(float(self._mean[_RESHAPE]), 0.0)

    def curve(self, rows: int, longest: int, context: int) -> list[float]:
        """Return the times of passes with 0 to `longest` rows more than `rows`, over the first, without reshaping."""
        features = self._features(slice(min(rows, MAX_ROWS), rows + longest + 1), context)
        features -= features[0].copy()
        doubt = np.sqrt(np.maximum(((features @ self._covariance) * features).sum(axis=1), 0))
        logs = features @ self._mean - _OPTIMISM * (np.minimum(doubt, 0.2) - _SETTLED).clip(0)
        # Filling up a tile can make a pass cheaper. Any other saving from more rows is an error of measurement.
        floor = min(logs[: 1 + -rows % self._tile].min(), 0) if rows > 1 else 0
        logs[1:] = np.maximum(logs[1:], floor) + _LEAST_DRAFT
        times: list[float] = np.exp(logs.clip(-1, 20)).tolist()
        return times

    def seconds(self, rows: int, context: int) -> float:
        """Return the time to run this many rows, in as many passes as that takes."""
        most = min(max(rows, 1), MAX_ROWS)
        return math.exp(min(self._features(slice(most, most + 1), context)[0] @ self._mean, 20)) * max(rows / most, 1)

    def state(self) -> dict[str, Any]:
        return {"mean": self._mean.tolist(), "covariance": self._covariance.tolist(), "observed": self.observed}

    @classmethod
    def restore(cls, state: Any, tile: int = 1) -> "CostModel":
        """Rebuild a model from `state()`. Anything else gives a new model: it can always be measured again."""
        model = cls(tile)
        try:
            mean, covariance = np.array(state["mean"], float), np.array(state["covariance"], float)
            fits = (mean.shape, covariance.shape) == (model._mean.shape, model._covariance.shape)
            if fits and np.abs(mean).max() < 50 and np.linalg.eigvalsh(covariance).min() > -1e-9:
                model._mean, model._covariance, model.observed = mean, covariance, int(state["observed"])
        except (LookupError, TypeError, ValueError):
            pass
        return model

    def _features(self, rows: slice, context: int) -> Vector:
        features = _row_features(self._tile)[rows].copy()
        depth = math.log2(1 + context / 2048)
        features[:, _CONTEXT] = depth
        features[:, _CONTEXT_BY_ROWS] = depth * _LOG_ROWS[rows]
        return features
