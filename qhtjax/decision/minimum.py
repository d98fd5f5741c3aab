"""The minimum of a smooth function of one variable, from its values alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_OFFSETS = np.arange(-2.0, 3.0)
_DIFFERENCES = np.array([[1, -8, 0, 8, -1], [-1, 16, -30, 16, -1]]) / 12
_LONGEST_STEP = 3.0


class Parabola(NamedTuple):
    """A function's value and first two derivatives at `x`."""

    x: Array
    value: Array
    slope: Array
    curvature: Array


def stencil(x: Array) -> Array:
    """The five points whose values `parabola` needs."""
    return x + jnp.asarray(_OFFSETS * _spacing(x), x.dtype)


def parabola(x: Array, values: Array) -> Parabola:
    weights = _DIFFERENCES / _spacing(x) ** np.arange(1, 3)[:, None]
    return Parabola(x, values[2], *(jnp.asarray(weights, x.dtype) @ (values - values[2])))


def _spacing(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps) ** 0.2


def minimise(
    function: Callable[[Array], Array],
    limit: float,
    dtype: Any,
    is_enough: Callable[[Parabola], Any] = lambda _: False,
) -> Parabola:
    """Newton's method, guarded by bisection, for a function with one dip in `[-limit, limit]`.

    `function` maps a list of points to values, and may be NaN away from 0. The result is the last
    finite point, and has no derivative.
    """

    def step(state: Any) -> Any:
        x, low, high, best, _, count = state
        here = parabola(x, jax.lax.stop_gradient(function(stencil(x))))
        finite = jnp.isfinite(here.slope)
        rising = jnp.where(finite, here.slope > 0, x > 0)
        low, high = jnp.where(rising, low, x), jnp.where(rising, x, high)
        newton = jnp.where(here.curvature > 0, -here.slope / here.curvature, -jnp.sign(here.slope))
        guess = x + jnp.clip(newton, -_LONGEST_STEP, _LONGEST_STEP)
        following = jnp.where(finite & (low <= guess) & (guess <= high), guess, (low + high) / 2)
        done = (abs(following - x) < _spacing(x) ** 2) | is_enough(here) | (~finite & (count == 0))
        best = jax.tree.map(lambda a, b: jnp.where(finite, a, b), here, best)
        return following, low, high, best, done, count + 1

    zero = jnp.zeros((), dtype)
    unknown = Parabola(zero, *[zero + jnp.nan] * 3)
    start = zero, zero - limit, zero + limit, unknown, jnp.array(False), jnp.int32(0)
    found = jax.lax.while_loop(lambda state: ~state[4] & (state[5] < 80), step, start)[3]
    return jax.lax.stop_gradient(found)
