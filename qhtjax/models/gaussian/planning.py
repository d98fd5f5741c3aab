"""Preparing a Gaussian model for a run: its covariances and gains, once for the whole batch."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.sparse import norm
from qhtjax.models.gaussian.binning import Transition, transition, varying_transition
from qhtjax.models.gaussian.gains import Motion, to_row, update
from qhtjax.models.gaussian.kalman_bucy import GaussianState
from qhtjax.models.gaussian.stepper import KalmanStepper, StockStepper, World
from qhtjax.models.gaussian.system import (
    LinearSystem,
    in_natural_units,
    start_status,
    system_status,
    white_noise,
)
from qhtjax.models.interface import AbstractStepper, Clock
from qhtjax.models.modulated import lift_functions
from qhtjax.solvers.near_identity import LARGEST_NORM
from qhtjax.solvers.solver import TOLERANCE, AbstractBinSolver
from qhtjax.solvers.stock import LARGEST_STEP, Stock
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import compiled, float64_if, is_concrete, now

_WINDOW = 512  # bins between checks of whether a constant model's covariance has settled
_MOST_NUMBERS = 2**30  # in the tables
_SUBSTEPS, _TRACED_SUBSTEPS, _WANTED_ERROR = (4, 16, 64, 256), 8, 1e-4


class Tables(NamedTuple):
    covariances: Any  # at each bin edge
    rows: Any  # each bin's `Gain`, then its `Motion` if that varies
    motion: Motion | None
    stiffness: Array  # the largest norm of dt·A
    error: Array  # of the sub-steps, relative
    status: Array


def plan(
    system: LinearSystem,
    start: GaussianState,
    clock: Clock,
    solver: Any,
    dtype: Any,
    floor: Any = None,
    unshown: int = 0,
) -> AbstractStepper:
    """See `AbstractModel.plan`, and `World` for `floor` and `unshown`."""
    status = worst(start_status(*start), clock.check_lengths(system.array_lengths))
    if system.has_functions:
        status = worst(status, clock.check_resolution())
    system = lift_functions(system)
    scaled, mean, covariance, scales = in_natural_units(system, *start, float(clock.dt))
    mean = mean.astype(dtype)

    substeps = getattr(solver, "substeps", None)
    tables, steps = _tables(scaled, floor, covariance, clock, substeps, dtype)
    stock = solver is not None and not isinstance(solver, AbstractBinSolver)
    status = worst(
        status,
        tables.status,
        flag(
            Status.TOO_COARSE,
            (tables.error > TOLERANCE) | (stock & (tables.stiffness > LARGEST_STEP)),
        ),
        flag(Status.TOO_STIFF, tables.stiffness > LARGEST_NORM),
    )
    common = World(scaled, clock, scales.astype(dtype), steps, floor, unshown)
    if stock:
        initial = GaussianState(mean, covariance.astype(dtype))
        return StockStepper(
            world=common, initial=initial, status=status, solver=Stock(solver=solver).solver
        )
    matrices: Any = tables.motion and tables.motion.as_matrices()
    if matrices and is_concrete(matrices):
        shifts = (shift if np.any(shift) else None for shift in matrices[2:])
        matrices = matrices[0].pruned(), matrices[1].pruned(), *shifts
    sizes = len(mean), system.shape[0]
    return KalmanStepper(
        common, mean, tables.covariances, tables.rows, matrices, status, sizes, np.dtype(dtype)
    )


def _tables(
    system: LinearSystem,
    floor: Any,
    covariance: Any,
    clock: Clock,
    substeps: int | None,
    dtype: Any,
) -> tuple[Tables, int]:
    """The tables, and the steps a bin that functions of time were given."""
    bins, (k, n), steps = int(clock.bins), system.shape, 1
    timing = clock if system.varies else Clock(clock.dt, 1)
    concrete = is_concrete(system, floor, covariance, timing)
    # Known numbers are worked in float64, which only an outermost call may switch on.
    double = concrete and not system.has_functions
    working = np.dtype(np.float64 if double else dtype)

    def check_size(size: int) -> None:
        if size * (2 + system.varies) * (n + k) ** 2 > _MOST_NUMBERS:
            raise ValueError(
                f"This model's covariance keeps changing, and {bins:,} bins of it would not fit in "
                "memory. Use a larger `dt`, on which the filter is still exact, or a stream."
            )

    def tabulate(size: int, steps: int = 1, covariance: Any = covariance) -> Tables:
        check_size(size)
        with now(concrete), float64_if(double):
            tables = compiled(_tabulate)(system, floor, covariance, timing, size, steps, working)
        return jax.device_get(tables) if concrete else tables

    if system.has_functions:
        for steps in (substeps,) if substeps else _SUBSTEPS if concrete else (_TRACED_SUBSTEPS,):
            tables = tabulate(bins, steps)
            if not concrete or not tables.error > _WANTED_ERROR:
                break
    elif system.varies or not concrete:
        tables = tabulate(bins)
    else:
        windows = [tabulate(_WINDOW)]
        while len(windows) * _WINDOW < bins and not _has_settled(windows):
            check_size(len(windows) * _WINDOW)
            windows.append(tabulate(_WINDOW, covariance=windows[-1].covariances[-1]))
        tables = _join(windows)
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tables), steps


def _has_settled(windows: list[Tables]) -> bool:
    """Whether the covariance has stood still for the last quarter of the time so far."""
    last = windows[-1].covariances[-1]
    roots = np.sqrt(abs(last.diagonal()))
    window, bin = divmod(3 * len(windows) * _WINDOW // 4, _WINDOW)
    earlier = np.stack([windows[window].covariances[bin], windows[-1].covariances[-2]])
    return not (abs(earlier - last) > 1e-12 * np.outer(roots, roots)).any()


def _join(windows: list[Tables]) -> Tables:
    """One table, padded to one of a few lengths so that the loop seldom compiles again."""
    padding = (4 ** math.ceil(math.log(len(windows), 4)) - len(windows)) * _WINDOW
    if len(windows) > 256:
        padding = 0
    covariances = [windows[0].covariances[:1], *(each.covariances[1:] for each in windows)]
    return windows[0]._replace(
        covariances=np.pad(np.concatenate(covariances), ((0, padding), (0, 0), (0, 0)), "edge"),
        rows=np.pad(
            np.concatenate([each.rows for each in windows]), ((0, padding), (0, 0)), "edge"
        ),
    )


def _tabulate(
    system: LinearSystem,
    floor: Any,
    covariance: Array,
    clock: Clock,
    size: int,
    steps: int,
    dtype: np.dtype,
) -> Tables:
    dt, covariance, n = clock.dt.astype(dtype), covariance.astype(dtype), len(covariance)

    compared = steps // 2 if steps > 2 else 2 * steps  # the error of each falls as its square

    def one_bin(bin: Array) -> tuple[Transition, Any]:
        def at(fraction: Any) -> LinearSystem:
            return system.at(clock.time(bin, fraction), dtype, clock.first + bin)

        checks = norm(at(0.5).dynamics * dt), system_status(at(0.5), floor)
        if not system.has_functions:
            return transition(at(0.5), dt, floor=floor), (*checks, jnp.zeros((2, 1), dtype))
        used, other = (varying_transition(at, dt, count, floor) for count in (steps, compared))
        shot_noise = jnp.pad(white_noise(floor, system.shape[0], dtype), (n, 1))
        first, second = (
            jnp.concatenate([x.mean.minus_one, x.covariance - shot_noise]) for x in (used, other)
        )
        sums = jnp.stack([jnp.abs(first - second).sum(1), jnp.abs(first).sum(1)])
        return used, (*checks, jax.lax.stop_gradient(sums))

    constant: Any = None
    transitions = None
    if system.varies:
        transitions, checks = jax.lax.map(
            one_bin, jnp.arange(size, dtype=jnp.int32), batch_size=max(1, 4096 // n**2)
        )
    else:
        constant, checks = one_bin(jnp.zeros((), jnp.int32))

    def advance(covariance: Array, step: Transition | None) -> tuple[Array, tuple[Array, Array]]:
        after, gain = update(covariance, step or constant)
        return after, (after, to_row(gain, step and Motion.of(step, n)))

    covariances, rows = jax.lax.scan(advance, covariance, transitions, size)[1]
    differences, sizes = checks[2].reshape(-1, *checks[2].shape[-2:]).max(0)
    rounding = 1e5 * float(jnp.finfo(dtype).eps)  # shot noise of 1 limits what can be resolved
    return Tables(
        covariances=jnp.concatenate([covariance[None], covariances]),
        rows=rows,
        motion=constant and Motion.of(constant, n),
        stiffness=checks[0].max(),
        error=(differences / (sizes + rounding)).max() / abs(1 - (steps / compared) ** 2),
        status=checks[1].max(),
    )
