"""The covariance of a Gaussian model's filter on a continuous record."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.inference import linear
from qhtjax.inference.linear import Process
from qhtjax.models.gaussian.kalman_bucy import covariance_change
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.solvers import doubling
from qhtjax.solvers.doubling import Flow, Riccati, fastest_rate, plus_one, symmetric
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, as_inexact, compiled, full_precision


def riccati(model: GaussianModel, times: Any) -> Array:
    """Solve `dΣ/dt = AΣ + ΣAᵀ + D - (ΣCᵀ + Γᵀ)(CΣ + Γ)` (Eq. 64) from the start at time 0.

    The result has the shape `(*times.shape, n, n)`. Arrays over bins are taken as equal bins from
    0 to the latest of `times`.

    >>> import qhtjax as qht
    >>> riccati(qht.scenarios.force_detection()[0], [0, 20])[:, 0, 0].round(4).tolist()
    [0.5, 0.3931]
    """
    process, times = linear.process_of(model, "riccati"), as_inexact(times, "`times`")
    if not times.size or jnp.iscomplexobj(times):
        raise ValueError("`times` must hold at least one real number.")
    with linear.best_precision([model], process, times) as precision:
        process = linear.process_of(model, "riccati")  # with its functions in that precision
        xp, dtype = array_module(times), precision.working
        times = xp.asarray(times, dtype)
        valid = xp.isfinite(times) & (times >= 0)
        times = xp.where(valid, times, 0)
        end = times.max() if xp is np else jax.lax.stop_gradient(times.max())
        process, scales = linear.in_natural_units(process, end, dtype)
        status = worst(
            linear.process_status(process, end, dtype), flag(Status.BAD_TIME, ~valid.all())
        )
        values, solved = compiled(_solve)(process, xp.ravel(times), precision.traced)
        values = _rescale(values, scales).reshape(times.shape + values.shape[1:])
        return precision.finish(values, worst(status, flag(Status.TOO_MANY_STEPS, ~solved)))


def _solve(process: Process, times: Array, traced: bool) -> tuple[Array, Array]:
    def change(time: Array, bin: Array, covariance: Array) -> Array:
        return covariance_change(process.system.at(time, times.dtype, bin), covariance)

    end, order = times.max(), jnp.argsort(times)
    fractions = jnp.minimum(times[order] / jnp.where(end > 0, end, 1), 1)
    start, bins = process.covariance.astype(times.dtype), linear.count_bins(process)
    values, solved = linear.integrate(change, start, end, bins, traced, fractions)
    return jax.vmap(symmetric)(values)[jnp.argsort(order)], solved


def _rescale(covariance: Any, scales: Any) -> Any:
    scales = scales.astype(covariance.dtype).reshape((1,) * (covariance.ndim - 1) + (-1,))
    return covariance * scales * scales.swapaxes(-1, -2)


@full_precision
def steady_covariance(model: GaussianModel) -> Array:
    """The `(n, n)` covariance to which the filter settles from any start, with implicit gradients.

    Raises an error if there is none, as when a mode that the record does not show is undamped.

    >>> model = GaussianModel(
    ...     dynamics=-1, process_noise=1, observation=1, initial_mean=0, initial_covariance=0
    ... )
    >>> round(steady_covariance(model).item(), 6)
    0.414214
    """
    process = linear.process_of(model, "steady_covariance")
    if any(callable(x) or x.ndim > 2 for x in process.system[:4]):
        raise ValueError("A steady state needs constant matrices. Use `qht.riccati` instead.")
    with linear.best_precision([model], process) as precision:
        n, k = model.dimension, model.channels[0]
        system = process.system._replace(drive=np.zeros(n), offset=np.zeros(k))
        process = linear.in_natural_units(process._replace(system=system), 0.0, precision.working)[
            0
        ]
        rate = fastest_rate(linear.equation_of(process.system))
        time = 1 / array_module(rate).where(rate > 0, rate, 1)
        # The start has no bearing on the answer, so only the noise sets the units where it can.
        start = Process(system, np.zeros(n), np.zeros((n, n)))
        process, scales = linear.in_natural_units(start, time, precision.working)
        status = linear.process_status(process, time, precision.working)
        covariance, settled = compiled(_steady)(linear.equation_of(process.system))
        status = worst(status, flag(Status.NO_STEADY_STATE, ~settled))
        return precision.finish(_rescale(covariance, scales), status)


def _steady(equation: Riccati) -> tuple[Array, Array]:
    fixed = jax.lax.stop_gradient(equation)
    eps = float(jnp.finfo(fixed.drift.dtype).eps)

    def newton(covariance: Array, _: None) -> tuple[Array, Array]:
        shifted = fixed.around(covariance)
        step = symmetric(_lyapunov(shifted.drift, shifted.noise))
        return covariance - step, step

    root, steps = jax.lax.scan(newton, _settle(fixed), length=4)
    spreads = jnp.sqrt(abs(jnp.diagonal(root)) + eps)
    converged = (abs(steps[-1]) <= eps ** (1 / 3) * jnp.outer(spreads, spreads)).all()
    # Rounding alone damps an undamped mode a little, so the slowest decay must stand clear of it.
    decay = -jnp.linalg.eigvals(fixed.around(root).drift).real.max()
    rounding = eps * (fastest_rate(fixed) + abs(fixed.information * root).sum())
    return _as_root(equation, root), converged & (decay > 100 * rounding)


@jax.custom_jvp
def _as_root(equation: Riccati, root: Array) -> Array:
    """`root`, with the derivatives that keep `equation.change(root)` at zero."""
    return root


@_as_root.defjvp
@full_precision
def _root_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    equation, root = primals[0], _as_root(*primals)
    push = jax.jvp(lambda moved: moved.change(root), (equation,), (tangents[0],))[1]
    return root, -symmetric(_lyapunov(equation.around(root).drift, push))


def _lyapunov(drift: Array, value: Array) -> Array:
    """The X with `drift·X + X·driftᵀ = value`."""
    one = jnp.eye(len(drift), dtype=drift.dtype)
    matrix = jnp.kron(drift, one) + jnp.kron(one, drift)
    return jnp.linalg.solve(matrix, value.ravel()).reshape(value.shape)


def _settle(equation: Riccati) -> Array:
    """Double the time until the filter forgets a start that is uncertain in every variable."""
    eps = float(jnp.finfo(equation.drift.dtype).eps)
    first = doubling.short_flow(equation, doubling.REACH / fastest_rate(equation))
    transition = plus_one(first.growth)
    start = first.noise + transition @ jnp.linalg.solve(plus_one(first.information), transition.T)
    shifted = equation.around(symmetric(start))

    def remembers(state: tuple[Flow, Array]) -> Array:
        return (abs(plus_one(state[0].growth)).max() > eps**0.5) & (
            state[1] < doubling.MOST_DOUBLINGS
        )

    flow = doubling.short_flow(shifted, doubling.REACH / fastest_rate(shifted))
    flow = jax.lax.while_loop(
        remembers, lambda state: (doubling.doubled(state[0])[0], state[1] + 1), (flow, jnp.int32(0))
    )[0]
    return symmetric(start + flow.noise)
