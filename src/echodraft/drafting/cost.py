"""What a pass of k rows costs on this machine, kept current from the passes that really run.

The logarithm of a pass's time is modelled as a sum: the machine's speed just now, a value for the number of rows, and
terms for the context's length. A Kalman filter follows them all. The speed may drift quickly and the rest only slowly,
so a busy moment is not mistaken for a dear draft length.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

_KNOTS = np.array([1, 2, 3, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256])
_TILE = 4  # kernels work in tiles of this many rows, and what is left over costs extra
MAX_ROWS = int(_KNOTS[-1])
_SPEED, _RESHAPE, _CONTEXT, _CONTEXT_BY_ROWS = range(4)
_REMAINDERS = slice(4, 7)
_ROWS = slice(7, 7 + len(_KNOTS))
_SIZE = _ROWS.stop

_NOISE = 0.12  # of one measurement, in log time
_SPEED_DRIFT = 0.04  # a pass
_FORGETTING = 3e-4  # a pass, toward the prior's uncertainty
_OPTIMISM = 1.0  # standard deviations: a length measured once at a bad moment gets another chance


def _row_features() -> Vector:
    rows = np.arange(MAX_ROWS + 1).clip(1)
    features = np.zeros((len(rows), _SIZE))
    features[:, _SPEED] = 1
    features[:, _ROWS] = np.array([np.interp(np.log(rows), np.log(_KNOTS), unit) for unit in np.eye(len(_KNOTS))]).T
    remainder_weight = np.where(rows > _TILE, np.minimum(7 / rows, 1), 0)
    features[:, _REMAINDERS] = (rows[:, None] % _TILE == [1, 2, 3]) * remainder_weight[:, None]
    return features


def _prior() -> tuple[Vector, Vector]:
    mean, spread = np.zeros(_SIZE), np.zeros(_SIZE)
    doublings = np.log2(_KNOTS)
    mean[_ROWS] = np.log(1 + 0.3 * (_KNOTS - 1))
    mean[[_RESHAPE, _CONTEXT]] = 0.02, 0.2
    spread[[_RESHAPE, _CONTEXT, _CONTEXT_BY_ROWS]] = 0.02, 0.2, 0.04
    mean[_REMAINDERS] = 0.15, 0.12, 0.06
    spread[_REMAINDERS] = spread[_ROWS] = 0.08
    covariance = np.diag(spread**2)
    # Neighbouring sizes cost about the same, and the whole curve may be much flatter or steeper.
    covariance[_ROWS, _ROWS] += 0.04 * np.minimum.outer(doublings, doublings) + 0.09 * np.outer(doublings, doublings)
    return mean, covariance


_FEATURES = _row_features()
_LOG_ROWS = np.log2(np.arange(MAX_ROWS + 1).clip(1))
_PRIOR_MEAN, _PRIOR_COVARIANCE = _prior()
_RELAPSE = _FORGETTING * _PRIOR_COVARIANCE
_RELAPSE[_SPEED, _SPEED] = _SPEED_DRIFT**2


class CostModel:
    def __init__(self) -> None:
        self._mean, self._covariance = _PRIOR_MEAN.copy(), _PRIOR_COVARIANCE.copy()
        self._last_rows = self._repeats = 0
        self.observed = 0

    def observe(self, rows: int, context: int, seconds: float) -> None:
        if not 1 <= rows <= MAX_ROWS or seconds <= 0:
            return
        # A run of like passes says little that is new, and an update costs a small model 1% of a pass.
        self._repeats = self._repeats + 1 if rows == self._last_rows else 0
        if self._repeats > 1 and self._repeats % 4:
            return
        features = self._features(slice(rows, rows + 1), context)[0]
        features[_RESHAPE] = rows != self._last_rows  # engines rebuild their graph when a pass changes shape
        surprise = math.log(seconds) - features @ self._mean
        if not self._last_rows:  # the first pass of a run says only how fast the machine is today
            self._mean[_SPEED] += surprise
            self._covariance[_SPEED, _SPEED] += 0.25
        else:
            self._covariance *= 1 - _FORGETTING
            self._covariance += _RELAPSE
            link = self._covariance @ features
            variance = features @ link + _NOISE**2
            # A pass that was interrupted can take any time at all, so a great delay counts for less.
            variance = max(variance, surprise**2 / 4, surprise * math.sqrt(variance))
            self._mean += link * (surprise / variance)
            self._covariance -= np.outer(link, link) / variance
            self.observed += 1
        self._last_rows = rows

    def curve(self, rows: int, longest: int, context: int) -> list[float]:
        """Return the times of passes with 0 to `longest` rows more than `rows`, as multiples of the first."""
        features = self._features(slice(min(rows, MAX_ROWS), rows + longest + 1), context)
        features -= features[0].copy()
        doubt = np.sqrt(np.maximum(((features @ self._covariance) * features).sum(axis=1), 0))
        logs = features @ self._mean - _OPTIMISM * np.minimum(doubt, 0.2)
        # Filling up a tile can make a pass cheaper. Any other saving from more rows is an error of measurement.
        floor = min(logs[: 1 + -rows % _TILE].min(), 0) if rows > 1 else 0
        logs[1:] = np.maximum(logs[1:], floor) + max(self._mean[_RESHAPE], 0.005)
        times: list[float] = np.exp(logs.clip(-1, 20)).tolist()
        return times

    def state(self) -> dict[str, Any]:
        return {"mean": self._mean.tolist(), "covariance": self._covariance.tolist(), "observed": self.observed}

    @classmethod
    def restore(cls, state: Any) -> "CostModel":
        """Rebuild a model from `state()`. Anything else gives a new model: it can always be measured again."""
        model = cls()
        try:
            mean, covariance = np.array(state["mean"], float), np.array(state["covariance"], float)
            fits = mean.shape == (_SIZE,) and covariance.shape == (_SIZE, _SIZE)
            if fits and np.abs(mean).max() < 50 and np.linalg.eigvalsh(covariance).min() > -1e-9:
                model._mean, model._covariance, model.observed = mean, covariance, int(state["observed"])
        except (LookupError, TypeError, ValueError):
            pass
        return model

    @staticmethod
    def _features(rows: slice, context: int) -> Vector:
        features = _FEATURES[rows].copy()
        depth = math.log2(1 + context / 2048)
        features[:, _CONTEXT] = depth
        features[:, _CONTEXT_BY_ROWS] = depth * _LOG_ROWS[rows]
        return features
