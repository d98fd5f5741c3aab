"""Error probabilities of Gaussian models with no sampling, by inverting the moment function.

The false alarm is `(1/2πi)∫exp[μ(u) - uγ]du/u`, upwards through any u > 0 at which μ is finite. The
miss is the same with `μ(1 - u)` and `-γ`. The contour crosses at the saddle, where nothing cancels,
and is a hyperbola that leans to the side on which the integrand dies away.
"""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.decision.chernoff import LARGEST_THRESHOLD, certain
from qhtjax.decision.errors import check_threshold
from qhtjax.decision.minimum import Parabola, minimise
from qhtjax.decision.moments import Moment, Pair, gaussian_pair
from qhtjax.engine.estimates import Estimate
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, compiled

_NODES = 256
_LEAN = math.tan(math.pi / 8)  # half of the angle beyond which a Gaussian integrand would grow
_STRIDE, _FARTHEST = 0.5, 30.0  # in the hyperbola's parameter


class ExactErrors(eqx.Module):
    """The result of `exact_error_probabilities`. The estimates have no standard error."""

    false_alarm: Estimate
    miss: Estimate
    bayes_error: Estimate


def exact_error_probabilities(
    h0: GaussianModel, h1: GaussianModel, *, duration: float, log_threshold: Any = 0.0
) -> ExactErrors:
    """The errors of deciding for h1 when `ln Λ ≥ log_threshold`, on a continuous record.

    Their relative accuracy does not depend on how small they are, and a result that has not
    converged raises an error. Arrays over bins are taken as equal bins over `duration`.

    >>> import qhtjax as qht
    >>> errors = exact_error_probabilities(*qht.scenarios.force_detection(), duration=1000)
    >>> print(f"{errors.false_alarm.value:.6e}")
    1.878459e-12
    """
    threshold, valid = check_threshold(log_threshold)
    caller = "exact_error_probabilities"
    with gaussian_pair(h0, h1, duration, caller, threshold) as (pair, status, precision):
        threshold = array_module(threshold).asarray(threshold, precision.working)
        errors, found = compiled(_errors)(pair, threshold)
        errors = precision.finish(errors, worst(status, valid, found))
    return ExactErrors(*map(certain, errors))


def _errors(pair: Pair, threshold: Array) -> tuple[tuple[Array, Array, Array], Array]:
    threshold = jnp.clip(threshold, -LARGEST_THRESHOLD, LARGEST_THRESHOLD)
    same, status = _compare(pair)

    def tail(is_miss: Array) -> tuple[Array, Array]:
        def exponent(u: Array) -> Moment:
            value, error = pair.moment(jnp.where(is_miss, 1 - u, u))
            level = jnp.where(is_miss, -threshold, threshold).astype(u.dtype)
            return Moment(value - u * level, error)

        return _tail(exponent, same | (status > 0), pair)

    tails, converged = jax.lax.map(tail, jnp.array([False, True]))
    ties = jnp.stack([threshold <= 0, threshold > 0]).astype(tails.dtype)
    false_alarm, miss = jnp.where(same, ties, tails)
    bayes_error = jax.nn.sigmoid(threshold) * false_alarm + jax.nn.sigmoid(-threshold) * miss
    status = worst(status, flag(Status.NOT_CONVERGED, ~converged.all()))
    return (false_alarm, miss, bayes_error), status


def _compare(pair: Pair) -> tuple[Array, Array]:
    """Whether ln Λ is 0 on every record, to within rounding, and the status of μ(1/2)."""
    half = jnp.full(1, 0.5, pair.duration.dtype)
    if pair.varies:
        middle = pair.moment(half)
    else:  # constant models that differ too little to see in a short time show it in a longer one
        durations = jnp.stack([pair.duration, 16 / pair.fastest_rate()])
        middle = jax.lax.map(lambda duration: pair.moment(half, duration), durations)
    middle = jax.lax.stop_gradient(middle)
    same = (abs(middle.value) <= middle.error).all()
    if pair.eps > 1e-10:  # float32 hides differences of a part in a thousand
        same = same & pair.has_equal_numbers()
    return same, pair.status(Moment(middle.value[0], middle.error[0]))


def _tail(exponent: Callable[[Array], Moment], skip: Array, pair: Pair) -> tuple[Array, Array]:
    """`(1/2πi)∫exp[exponent(u)]du/u` and whether it converged, or 0 if `skip`."""
    dtype = pair.duration.dtype

    def underflows(at: Parabola) -> Array:  # by Chernoff's bound, with u = eˣ/2
        return skip | (at.value + at.x < math.log(jnp.finfo(dtype).tiny))

    saddle = minimise(lambda x: exponent(jnp.exp(x) / 2).value - x, 45.0, dtype, underflows)
    skip = underflows(saddle)
    centre = jnp.where(skip, 1, jnp.exp(saddle.x)) / 2
    width = centre * jax.lax.rsqrt(jnp.fmax(saddle.curvature - saddle.slope, 1))
    height = jnp.where(skip, 0, saddle.value + saddle.x)

    def integrand(t: Array, lean: Array) -> tuple[Array, Array]:
        """Its real part's integral over t > 0 is π times the tail, in units of `exp(height)`."""
        u = jax.lax.complex(centre + width * lean * (jnp.cosh(t) - 1), width * jnp.sinh(t))
        velocity = jax.lax.complex(width * jnp.cosh(t), -width * lean * jnp.sinh(t))  # du/(i·dt)
        value, error = exponent(u)
        value = jnp.where(skip, 0, value - height.astype(u.dtype))
        return jnp.exp(value) * velocity / u, error

    end, lean, ended = _survey(lambda *at: abs(integrand(*at)[0]) * centre / width, skip, dtype)
    values, errors = integrand(end * jnp.asarray(np.arange(_NODES + 1) / _NODES, dtype), lean)
    weights = jnp.full(_NODES + 1, end / (_NODES * math.pi)).at[0].multiply(0.5)
    total, coarse = weights @ values.real, 2 * weights[::2] @ values.real[::2]
    error = abs(total - coarse) + weights @ (abs(values) * errors)
    converged = skip | (ended & (error <= pair.accuracy * total))
    tail = total * jnp.exp(height)
    return jnp.where(skip, 0, jnp.where(tail > 1, 1, tail)), converged


def _survey(size: Callable, skip: Array, dtype: Any) -> tuple[Array, Array, Array]:
    """Walk out along both hyperbolas until the integrand's relative `size` on one is negligible.

    Returns how far that was, its lean, and whether it happened.
    """
    leans, negligible = jnp.array([-_LEAN, _LEAN], dtype), jnp.finfo(dtype).eps

    def walk(state: Any) -> Any:
        t, peaks, _ = state
        # A side that has grown is given up, and stays at the saddle, where μ is cheap.
        at = jnp.where(peaks < 1e3, t + _STRIDE, 0)
        sizes = jax.lax.stop_gradient(size(at, leans))
        return t + _STRIDE, jnp.maximum(peaks, sizes), sizes < negligible

    def unfinished(state: Any) -> Array:
        return ~skip & ~state[2].any() & (state[0] < _FARTHEST) & (state[1] < 1e3).any()

    start = jnp.zeros((), dtype), jnp.zeros(2, dtype), jnp.zeros(2, bool)
    end, peaks, ended = jax.lax.while_loop(unfinished, walk, start)
    return end, leans[jnp.argmin(jnp.where(ended, peaks, jnp.inf))], ended.any()
