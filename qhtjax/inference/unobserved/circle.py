"""Smoothing by the Fokker-Planck equation of the true state's angle (Eqs. 37 and 38)."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.inference.unobserved.great_circle import (
    RealQubit,
    grid_kets,
    push,
    real_qubit,
    unobserved_flow,
)
from qhtjax.inference.unobserved.moments import Moments
from qhtjax.inference.unobserved.result import overlap
from qhtjax.inference.unobserved.task import Task, observed_outcomes
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Outcome
from qhtjax.solvers.counts import count_powers
from qhtjax.solvers.near_identity import exponential
from qhtjax.solvers.series import expand, rank
from qhtjax.status import Status, flag, python_integer
from qhtjax.tracing import compiled, complex_dtype

_MOST_POINTS = 4096
_ALLOWED = 1e-3  # change in a state on a grid half as fine, where errors are 8 to 16 times larger


class FokkerPlanck(eqx.Module):
    """A `method` of `smooth` for a qubit whose true state stays on a great circle.

    It needs constant operators, a pure `initial` and an unobserved `Homodyne`. The error is of
    fourth order in the spacing of the `points`, and of second order in `dt` for observed currents.
    """

    points: int = eqx.field(static=True, default=256)

    def __check_init__(self) -> None:
        if python_integer(self.points, "points", least=16) is not self.points:
            raise ValueError(f"`points` must be a Python int, not {self.points!r}.")
        if self.points > _MOST_POINTS:
            raise ValueError(f"`points` is {self.points:,}, and the limit is {_MOST_POINTS:,}.")


def integrate_circle(task: Task, method: FokkerPlanck) -> tuple[Moments, Array, Any]:
    """The moments, their `Status`, and the kets of the grid."""
    observer, channels = task.run.steppers[0], task.model.channels
    dtype, most = observer.dtype, observer.max_counts
    qubit = real_qubit(task.model, task.unobserved, task.record.dt, dtype)
    if observer.noise_shape.substeps > 1:
        raise ValueError("`qht.FokkerPlanck` takes no sub-steps. Use a smaller `dt`.")
    if channels[1]:
        count_powers(channels[1], most).check_size(method.points**2, "Use fewer `points`.")
    inputs = task.schedule.edges, observed_outcomes(task.run), task.effects[:, task.schedule.edges]

    def solve(points: int) -> tuple[Moments, Any]:
        kets = (qubit.basis @ grid_kets(points, float)).T.astype(complex_dtype(dtype))
        return compiled(_integrate)(qubit, kets, most, *inputs), kets

    (moments, kets), (coarse, _) = solve(method.points), solve(method.points // 2)
    return moments, compiled(_converged)(moments.state, coarse.state), kets


def _converged(fine: Array, coarse: Array) -> Array:
    return flag(Status.COARSE_CIRCLE, ~(abs(fine - coarse) <= _ALLOWED).all((1, 2, 3)))


def _integrate(
    qubit: RealQubit, kets: Array, most: int, edges: Array, observed: Outcome, effects: Array
) -> Moments:
    points, dtype = len(kets), qubit.drift.dtype
    channels = len(observed.currents), len(observed.counts)
    flow = unobserved_flow(qubit, channels, points)
    clicks = [push(jump, jnp.eye(points, dtype=dtype)) for jump in qubit.jumps[: channels[1]]]
    if clicks:
        powers = count_powers(len(clicks), most)
        series = expand(flow / 2, [click / 2 for click in clicks], powers)
        halves, exponents, patterns = series.whole, series.exponents, powers.exponents
    else:
        halves, exponents = exponential(flow / 2).whole[None], jnp.zeros(1, jnp.int32)

    def step(weights: Array, outcome: Outcome) -> tuple[Array, Array]:
        """Half a bin, the currents, and the other half, over all ways to share the counts."""
        early = _measure(qubit.currents[: channels[0]], outcome.currents, (halves @ weights).T)
        if clicks:
            rest = [n - patterns[:, k].astype(np.int32) for k, n in enumerate(outcome.counts)]
            fits = functools.reduce(jnp.minimum, rest) >= 0
            index = rank(tuple(jnp.where(fits, n, 0) for n in rest), most)
            sizes = jnp.where(fits, exponents + exponents[index], -(2**30))
            early = early * rows.power_of_two(sizes - sizes.max(), dtype)[None]
            early = jnp.zeros_like(early).at[:, index].add(early)
        weights = jnp.einsum("nij,jn->i", halves, early)
        return (weights / weights.sum(),) * 2

    states = kets[:, :, None] * kets.conj()[:, None, :]

    def one_record(record: tuple) -> Moments:
        observed, effects = record
        start = jnp.zeros(points, dtype).at[0].set(1)
        past = jnp.concatenate([start[None], jax.lax.scan(step, start, observed)[1]])[edges]
        weights = past * overlap(effects[:, None], states[None])
        weights /= weights.sum(1, keepdims=True)
        zero = jnp.zeros(len(edges), dtype)
        mean = jnp.tensordot(weights.astype(states.dtype), states, 1)
        return Moments(mean, zero + 1, zero, weights)

    return jax.lax.map(one_record, (observed, effects))


def _measure(operators: Array, currents: tuple, weights: Array) -> Array:
    """Apply `exp(uL - L²/2)` for each current: the mean of both orders, up to a factor."""
    if not currents:
        return weights
    factors = []
    for operator, current in zip(operators, currents, strict=True):
        exponent = current * operator - operator @ operator / 2
        largest = jax.lax.stop_gradient(jnp.diagonal(exponent).max())
        factors.append(exponential(exponent - largest * jnp.eye(2, dtype=largest.dtype)).whole)
    orders = [factors, factors[::-1]][: min(len(factors), 2)]
    return rows.total(tuple(push(functools.reduce(jnp.matmul, x), weights) for x in orders))
