"""Climbing to a maximum: SciPy's L-BFGS, restarted in coordinates in which the hill is round."""

from typing import NamedTuple

import numpy as np
import scipy.optimize

from qhtjax.inference.fitting.surface import BEND, Shape, Surface

CLOSE_ENOUGH = 0.05  # standard errors from the top, if the search can get no closer

_CLOSE = 1e-3
_BIAS = 0.2  # standard errors, that the solver's own error may leave
_ROUND = 25  # iterations between two measurements of the shape, and 2 more for each parameter
_LEAST_CURVATURE = 1e-3  # so that a first step along a ridge is not wild
_DISTANCES = 3.0 * 2.0 ** np.arange(7)  # in standard errors, at which to look for a higher hill
_CLEARLY, _HOPELESS = 1.0, 200.0  # nats above and below the summit
_MOST_AXES = 16
_MOST_DOUBLINGS = 10  # of a distance from a bound


class Summit(NamedTuple):
    """`inwards` is the error of each value that is `on_bound`, once it has been measured."""

    point: np.ndarray
    shape: Shape
    on_bound: np.ndarray
    iterations: int
    inwards: np.ndarray | float = 0.0


def search(surface: Surface, point: np.ndarray, most_iterations: int) -> Summit:
    """Start from a `point` for which the solver is sized."""
    summit = _nearest_summit(surface, point, 0, most_iterations)
    while summit.shape.distance < CLOSE_ENOUGH and summit.iterations < most_iterations:
        if (higher := _look_around(surface, summit)) is None:
            break
        _size_solver(surface, higher, summit.shape.scales)
        found = _nearest_summit(surface, higher, summit.iterations + 1, most_iterations)
        if not found.shape.value > summit.shape.value:
            break
        summit = found
    return summit


def _look_around(surface: Surface, summit: Summit) -> np.ndarray | None:
    """A clearly higher point along an axis of the summit, which may be a mere ripple."""
    shape, best, to_beat = summit.shape, None, summit.shape.value + _CLEARLY
    for k in np.flatnonzero(shape.curvatures > 0)[-_MOST_AXES:]:
        error = shape.scales * shape.axes[:, k] / np.sqrt(shape.curvatures[k])
        for sign in (1, -1):
            for distance in _DISTANCES:
                point = summit.point + sign * distance * error
                if (value := surface.value(point)) > to_beat:
                    best, to_beat = point, value
                if not value > shape.value - _HOPELESS:
                    break
    return best


def _nearest_summit(
    surface: Surface, point: np.ndarray, iterations: int, most_iterations: int
) -> Summit:
    shape = surface.shape(point, None)
    while shape.distance > _CLOSE and iterations < most_iterations:
        most = min(_ROUND + 2 * len(point), most_iterations - iterations)
        better, gain, used = _climb(surface, point, shape, most)
        iterations += max(used, 1)
        if gain <= 0:
            break
        point = _settle_on_bounds(surface, better, shape.value + gain, shape.scales)
        _size_solver(surface, point, shape.scales)
        shape = surface.shape(point, shape.scales)
        if gain < _CLOSE**2:
            break
    return Summit(point, shape, point == surface.box.nearest_bound(point), iterations)


def remove_bias(surface: Surface, summit: Summit, precision: float) -> Summit:
    """Follow the top as the solver is refined, until its bias is small beside the error bars.

    The bias falls as the square of the sub-step, so a third of the last move is left. The moves
    are far too small to change the curvature, and Newton's step makes them.
    """
    point, shape, distance = summit.point, summit.shape, np.inf
    whitening = shape.whitening
    while distance / 3 > _BIAS and surface.likelihood.refine(surface.box.values(point), precision):
        if not np.isfinite(value := surface.value(point)):
            break
        move = surface.slope(point, value, shape.scales) @ whitening
        moved = np.where(summit.on_bound, point, point + whitening @ move)
        if (better := surface.value(moved)) > value:
            point, value = moved, better
        shape, distance = shape._replace(value=value), float(np.linalg.norm(move))
    return summit._replace(point=point, shape=shape)


def with_inward_errors(surface: Surface, summit: Summit) -> Summit:
    """Measure how far from its bound each value takes ln L down by ½, as the others follow it.

    The curvature at the fold shows only the slope of ln L at the bound, which may be 0.
    """
    point, shape, box = summit.point, summit.shape, surface.box
    whitening, inwards = shape.whitening * ~summit.on_bound[:, None], np.zeros(len(point))

    def excess(length: float, axis: np.ndarray) -> float:
        if not np.isfinite(value := surface.value(at := point + length * axis)):
            return 1.0
        regained = 0.0
        if whitening.any():
            regained = np.square(surface.slope(at, value, shape.scales) @ whitening).sum() / 2
        return min(shape.value - value - regained - 0.5, 1.0)

    for k in np.flatnonzero(summit.on_bound):
        axis, most = np.eye(len(point))[k], np.pi / 2 if box.closed[k] else np.inf
        short = 0.0
        for length in np.minimum(shape.scales[k] * 2.0 ** np.arange(-2, _MOST_DOUBLINGS), most):
            if excess(length, axis) > 0:
                length = scipy.optimize.brentq(excess, short, length, (axis,), 1e-4 * length)
                break
            if (short := length) == most:
                break
        inwards[k] = abs(box.values(point + length * axis) - box.values(point))[box.free][k]
    return summit._replace(inwards=inwards)


def _size_solver(surface: Surface, point: np.ndarray, scales: np.ndarray) -> None:
    moves = [sign * 0.3 * step for step in np.diag(scales) if step.any() for sign in (1, -1)]
    values = surface.box.values
    surface.likelihood.size_solver(values(point), [values(point + move) for move in moves])


def _climb(
    surface: Surface, point: np.ndarray, shape: Shape, most: int
) -> tuple[np.ndarray, float, int]:
    """A better point, the nats gained, and the iterations used."""
    curvatures = np.where(shape.curvatures == 0, 1, abs(shape.curvatures).clip(_LEAST_CURVATURE))
    basis = shape.scales[:, None] * shape.axes / np.sqrt(curvatures)
    steepness = float(np.linalg.norm(shape.slope @ shape.axes / np.sqrt(curvatures)))
    stride = max(1.0, steepness / 4)  # SciPy's first trial, as a part of Newton's step
    best, most_gained = point, 0.0

    def loss(where: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, most_gained, steepness
        at = point + stride * basis @ where
        gain = (value := surface.value(at)) - shape.value
        if gain > most_gained:
            best, most_gained = at, gain
        if gain < -1 - most_gained:  # refused, or so bad that a line search needs no more detail
            return 1 + most_gained, np.zeros_like(where)
        slope = surface.slope(at, value, shape.scales, rough=steepness > 1) @ basis
        steepness = float(np.linalg.norm(slope))
        return -gain, -stride * slope

    # A symmetry or a bound can put the start at the bottom of a valley, where there is no slope.
    valleys = (shape.curvatures < 0) & (abs(shape.slope @ shape.axes) < 0.1)
    start = 0.1 / stride * valleys * np.where(shape.slope @ shape.axes < 0, -1, 1)
    options = {"maxiter": most, "maxcor": 50, "gtol": stride * _CLOSE / 10, "ftol": 1e-14}
    result = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options)
    return best, most_gained, result.nit


def _settle_on_bounds(
    surface: Surface, point: np.ndarray, value: float, scales: np.ndarray
) -> np.ndarray:
    """Put a coordinate on its bound if it is all but there."""
    bounds = surface.box.nearest_bound(point)
    for k in np.flatnonzero((abs(point - bounds) < scales) & (point != bounds)):
        moved = np.where(np.arange(len(point)) == k, bounds, point)
        if surface.value(moved) > value - BEND / 1e3:
            point = moved
    return point
