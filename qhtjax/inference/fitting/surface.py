"""The shape of ln L near a point, measured with steps that the function itself sets.

A step is as long as it takes to bend ln L by a small, fixed number of nats. Nats have no unit,
so nothing here depends on the units of a parameter.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qhtjax.inference.fitting.box import Box
from qhtjax.inference.fitting.likelihood import Likelihood

BEND = 1e-3  # nats over a step, which is then 0.03 standard errors

_SMALLEST, _LARGEST = 1e-36, 1e36  # the range in which a step from 0 is sought
_LARGEST_ANGLE = 0.03
_SLOPE_STEP = 0.1  # of a step
_ROUNDING = 1e-12  # of ln L, relative
_FAINT, _FAINTEST = 1e-2, 1e-8  # curvatures, relative to those of the parameters alone


class Step(NamedTuple):
    """A step, and the second difference over it: 0 if it has no effect, NaN if refused."""

    length: float
    bend: float


class Shape(NamedTuple):
    """ln L near a point, in coordinates divided by `scales`.

    Attributes:
        scales: The standard error of each coordinate, were the others known.
        axes, curvatures: The eigenvectors, in columns, and eigenvalues of minus the Hessian.
            A curvature too faint to measure is 0.
        refused: Whether each coordinate is at the edge of the values that have a likelihood.
    """

    value: float
    scales: np.ndarray
    slope: np.ndarray
    axes: np.ndarray
    curvatures: np.ndarray
    refused: np.ndarray

    @property
    def whitening(self) -> np.ndarray:
        """In columns, a move of one standard error along each axis on which ln L has a top."""
        steep = self.curvatures > 0
        return self.scales[:, None] * self.axes[:, steep] / np.sqrt(self.curvatures[steep])

    @property
    def distance(self) -> float:
        """To the top of the parabola, in standard errors. Infinite if there is no top."""
        if self.refused.any() or (self.curvatures < 0).any():
            return np.inf
        curvatures = np.where(self.curvatures > 0, self.curvatures, 1)
        return float(np.linalg.norm(self.slope @ self.axes / np.sqrt(curvatures)))


def target_bend(value: float) -> float:
    """`BEND`, or more where the rounding of a large ln L would show in it."""
    return float(np.clip(1e-10 * abs(value), BEND, 0.1))


def find_step(
    along: Callable[[float], float], value: float, guess: float, largest: float = _LARGEST
) -> Step:
    """The step over which the function `along`, which is `value` at 0, bends by the target."""
    target, length, found = target_bend(value), min(guess, largest), Step(guess, np.nan)
    too_short, too_long, felt, walled = 0.0, np.inf, False, False
    for _ in range(60):
        ends = np.array([along(length), along(-length)]) - value
        felt |= bool((abs(ends[np.isfinite(ends)]) > _ROUNDING * max(abs(value), 1)).any())
        if np.isfinite(ends).all():
            # On a long straight slope, the change itself must limit the step.
            size = abs(ends.sum()) + 1e-4 * np.ptp(ends)
            found = Step(length, ends.sum() if size > 1e-5 * target else 0.0)
        else:
            size, walled = 1e4 * target, True
        short = size < target
        too_short, too_long = (length, too_long) if short else (too_short, length)
        if target / 4 <= size <= 4 * target:
            return found
        exhausted = short and length >= largest
        if (
            exhausted
            or too_long < 2 * too_short
            or length < 1e-8 * guess
            or (walled and too_short and not felt)
        ):
            break
        length = min(length * np.clip(np.sqrt(target / max(size, 1e-300)), 1e-3, 100), largest)
        if not too_short < length < too_long:
            length = np.sqrt(too_short * too_long)
    return (
        Step(found.length, np.nan) if walled and felt and abs(found.bend) < target / 1e3 else found
    )


def first_guess(point: np.ndarray) -> np.ndarray:
    """Steps that are too short rather than too long, since a wild model can be slow to run."""
    return np.where(point == 0, _SMALLEST, 1e-4 * abs(point))


class Surface:
    """ln L in the coordinates of a `Box`. `report` is told each value."""

    def __init__(self, likelihood: Likelihood, box: Box, report: Callable[[float], None]) -> None:
        self.likelihood, self.box, self.report = likelihood, box, report

    def value(self, point: np.ndarray) -> float:
        self.report(value := self.likelihood.value(self.box.values(point)))
        return value

    def slope(
        self, point: np.ndarray, value: float, scales: np.ndarray, rough: bool = False
    ) -> np.ndarray:
        """The gradient at a `point` that has this `value`. A `rough` one costs half as much."""
        if (exact := self._exact_slope(point)) is not None:
            return exact
        steps = _SLOPE_STEP * np.sqrt(target_bend(value)) * scales
        moves = np.diag(steps)
        up = np.array([self.value(point + move) for move in moves]) - value
        if rough and np.isfinite(up).all():
            return up / steps
        sides = np.array([up, value - np.array([self.value(point - move) for move in moves])])
        taken = np.isfinite(sides)  # beside a refusal, the other side serves alone
        return sides.sum(0, where=taken) / (taken.sum(0).clip(1) * steps)

    def shape(self, point: np.ndarray, scales: np.ndarray | None) -> Shape:
        """Measure it, starting from the `scales` of a point nearby."""
        value = self.value(point)
        root = np.sqrt(target_bend(value))
        guesses = first_guess(point) if scales is None else root * scales
        largest = np.where(self.box.closed, _LARGEST_ANGLE, _LARGEST)
        found = [
            find_step(self._along(point, axis), value, *limits)
            for axis, *limits in zip(np.eye(len(point)), guesses, largest, strict=True)
        ]
        steps, bends = np.array(found).T
        felt = abs(bends) > 0
        steps = np.where(felt, steps, first_guess(point))
        hessian = self._second_differences(point, value, steps, np.where(felt, bends, 0))
        refused = np.isnan(bends) | ~np.isfinite(hessian).all(1)
        units = np.where(felt, np.sqrt(abs(bends).clip(1e-3 * root**2)), root)
        hessian = np.where(np.isfinite(hessian), hessian, 0) / np.outer(units, units)
        curvatures, axes = np.linalg.eigh(-hessian)
        scales = steps / units
        for k in np.flatnonzero(abs(curvatures) < _FAINT):
            along = self._along(point, scales * axes[:, k] * felt)
            curvatures[k] = _faint_curvature(along, value, curvatures[k])
        slope = self.slope(point, value, np.minimum(scales, steps / root)) * scales
        return Shape(value, scales, slope, axes, curvatures, refused)

    def _along(self, point: np.ndarray, direction: np.ndarray) -> Callable[[float], float]:
        return lambda length: self.value(point + length * direction)

    def _exact_slope(self, point: np.ndarray) -> np.ndarray | None:
        gradient = self.likelihood.gradient(self.box.values(point))
        if gradient is None or not np.isfinite(gradient := gradient[self.box.free]).all():
            return None
        return gradient * self.box.slopes(point)

    def _second_differences(
        self, point: np.ndarray, value: float, steps: np.ndarray, bends: np.ndarray
    ) -> np.ndarray:
        """The Hessian times the steps on each side, whose diagonal is `bends`."""
        moves, felt, result = np.diag(steps), np.flatnonzero(bends), np.diag(bends)
        for k in felt:
            up, down = (self._exact_slope(point + sign * moves[k]) for sign in (1, -1))
            if up is None or down is None:
                break
            result[k, felt] = ((up - down) * steps / 2)[felt]
            self.report(value)
        else:
            return (result + result.T) / 2
        result = np.diag(bends)
        for j, k in itertools.combinations(felt, 2):
            both = moves[j] + moves[k]
            bend = self.value(point + both) + self.value(point - both) - 2 * value
            result[j, k] = result[k, j] = (bend - bends[j] - bends[k]) / 2
        return result


def _faint_curvature(along: Callable[[float], float], value: float, rough: float) -> float:
    """Measure along the axis itself, since the Hessian's errors may be all of `rough`."""
    length = np.sqrt(target_bend(value) / max(abs(rough), _FAINTEST))
    near, far = ((2 * value - along(x) - along(-x)) / x**2 for x in (length, 2 * length))
    if not np.isfinite(near + far):
        return rough if abs(rough) > _FAINT / 10 else 0.0
    curvature = (4 * near - far) / 3  # without the fourth power, by which a bent ridge falls
    leak = 100 * (curvature - rough) ** 2  # from the steep axes, through errors in this one
    real = (
        abs(curvature) > max(0.3 * abs(far), leak, _FAINTEST) and not -_FAINT / 100 < curvature < 0
    )
    return curvature if real else 0.0
