"""The end of an exact search: SciPy's L-BFGS, whose steps need no learning rate."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from qhtjax.design.coordinates import Coordinates
from qhtjax.design.step import LEARNING_RATE, Step
from qhtjax.inference.fitting.parameters import reals

_REACH = 100.0  # units, since an objective may fall for ever
_ROUNDINGS = 8  # of the loss, up to which a gain is none


class _SpentError(Exception):
    """No evaluations are left."""


def polish(
    step_at: Callable[[Any], Step | str], coordinates: Coordinates, point: Any, most: int
) -> tuple[Any, bool]:
    """The best point within `most` evaluations from the sound `point`, and whether that is all."""
    search = _Search(step_at, coordinates, point, most)
    with contextlib.suppress(_SpentError):
        while search.descend():
            pass
        return search.as_point(search.best), search.is_within_reach
    return search.as_point(search.best), False


class _Search:
    """Works on vectors of real numbers, and keeps the `best` with its `loss` and `slope`."""

    def __init__(self, step_at: Callable, coordinates: Coordinates, point: Any, most: int) -> None:
        self._step_at, self._like, self._left = step_at, point, most + 1
        self.best, self.loss, self._rounding = _vector(point), np.inf, 0.0
        self._reach = self.best - _REACH, self.best + _REACH
        self._low = np.maximum(_vector(coordinates.low), self._reach[0])
        self._high = np.minimum(_vector(coordinates.high), self._reach[1])
        self._evaluate(self.best)

    @property
    def is_within_reach(self) -> bool:
        return not any(np.isclose(self.best, edge, atol=1e-3).any() for edge in self._reach)

    def as_point(self, vector: np.ndarray) -> Any:
        leaves, structure = jax.tree.flatten(self._like)
        parts = np.split(vector, np.cumsum([len(reals(leaf)) for leaf in leaves])[:-1])

        def as_leaf(part: np.ndarray, like: Any) -> Any:
            numbers = part.view(complex) if np.iscomplexobj(like) else part
            return jnp.asarray(numbers.reshape(like.shape).astype(like.dtype))

        return jax.tree.unflatten(structure, map(as_leaf, parts, leaves))

    def descend(self) -> bool:
        """Find a length of step that gains, and go on in units of it. Whether there was one."""
        origin, before, slope, length = self.best, self.loss, self.slope, LEARNING_RATE
        while slope.any():
            trial = (origin - length * (slope / abs(slope).max())).clip(self._low, self._high)
            trial = _vector(self.as_point(trial))  # as rounded
            if not slope @ (origin - trial) > self._rounding:
                break
            if self._evaluate(trial)[0] < before - self._rounding:
                self._quasi_newton(length, before - self.loss)
                return True
            length /= 4
        return False

    def _quasi_newton(self, length: float, gain: float) -> None:
        origin, level = self.best, self.loss

        def scaled(move: np.ndarray) -> tuple[float, np.ndarray]:
            loss, slope = self._evaluate((origin + length * move).clip(self._low, self._high))
            return (loss - level) / gain if np.isfinite(loss) else 1.0, slope * (length / gain)

        limits = scipy.optimize.Bounds(*((x - origin) / length for x in (self._low, self._high)))
        options = {"ftol": 1e-9, "gtol": 0, "maxls": 10}
        scipy.optimize.minimize(
            scaled, 0 * origin, jac=True, method="L-BFGS-B", bounds=limits, options=options
        )

    def _evaluate(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        if not self._left:
            raise _SpentError
        self._left -= 1
        if isinstance(step := self._step_at(point := self.as_point(vector)), str):
            return np.inf, 0 * vector
        loss, slope = float(step.loss), _vector(step.slope)
        if loss < self.loss:
            self.best, self.loss, self.slope = _vector(point), loss, slope
            self._rounding = _ROUNDINGS * float(jnp.finfo(step.loss.dtype).eps) * abs(loss)
        return loss, slope


def _vector(tree: Any) -> np.ndarray:
    return np.concatenate([reals(leaf) for leaf in jax.tree.leaves(tree)])
