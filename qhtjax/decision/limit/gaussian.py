"""The overlap for the same Gaussian modes under two forces, each known or random.

Given the paths of the forces, one state of modes and field is the other times `exp(iO)`, with
`O = ∫δf·x dt`, so that `F = exp(-Var O)`. Its mean over the paths is `E[exp(∫δf·ξ dt)]`, where ξ
moves as x does but with -2 times its covariance. That weight keeps a Gaussian law Gaussian.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from qhtjax.decision.limit.sampling import differ, over_time
from qhtjax.inference import linear
from qhtjax.inference.linear import Precision, Process
from qhtjax.models.gaussian.building import symplectic
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.gaussian.system import natural_scales
from qhtjax.status import Status, enforce, flag, worst
from qhtjax.tracing import compiled, is_concrete


def gaussian_overlap(
    h0: GaussianModel, h1: GaussianModel, duration: float, precision: Precision, throw: bool
) -> tuple[Array, Any]:
    """The log of the root mean square overlap, and its `Status`."""
    if not h0.modes or h0.modes != h1.modes:
        raise ValueError(Status.DIFFERENT_MODES.message)
    pair = [linear.process_of(model, "quantum_limit") for model in (h0, h1)]
    dtype, size, bins = precision.working, 2 * h0.modes, linear.count_bins(*pair)
    time = np.array(duration, dtype)
    status = worst(
        compiled(_status)(pair, time, size, bins),
        *(linear.process_status(process, time, dtype) for process in pair),
    )
    if throw and is_concrete(status):
        enforce(None, status)
    scales = [natural_scales(*process, duration).astype(dtype) for process in pair]
    log, solved = compiled(_log_fidelity)(pair, scales, time, size, bins, precision.traced)
    return log / 2, worst(status, flag(Status.TOO_LONG, ~solved))


def _status(pair: list[Process], duration: Array, n: int, bins: int) -> Array:
    """Whether the first `n` variables are the same modes, on which the rest act only as forces."""

    def parts(process: Process, time: Array, bin: Array) -> tuple[list[Array], list[Array]]:
        dynamics, noise, observation, correlation, _, offset = process.system.at(
            time, time.dtype, bin
        )
        covariance = process.covariance.astype(time.dtype)
        square, wide = (dynamics, noise, covariance), (observation, correlation)
        shared = [*(x[:n, :n] for x in square), *(x[:, :n] for x in wide), offset]
        return shared, [*(x[n:, :n] for x in square), *(x[:, n:] for x in wide)]

    def at(time: Array, bin: Array) -> Any:
        (first, absent), (second, more) = (parts(process, time, bin) for process in pair)
        faults = [*map(differ, first, second), *((x != 0).any() for x in absent + more)]
        return flag(Status.DIFFERENT_MODES, jnp.stack(faults).any())

    return over_time(at, duration, bins, any(x.system.has_functions for x in pair))


def _log_fidelity(
    pair: list[Process], scales: list[Array], duration: Array, n: int, bins: int, traced: bool
) -> tuple[Array, Array]:
    """The variables are ξ, then the classical ones of h0 and of h1, in units of their scales."""
    dtype = duration.dtype
    units = jnp.concatenate([scales[0], scales[1][n:]])
    areas, omega = jnp.outer(units, units), symplectic(n, dtype)

    def blocks(first: Array, second: Array, factor: float) -> Array:
        return block_diag(factor * first[:n, :n], first[n:, n:], second[n:, n:])

    def vector(modes: Array, first: Array, second: Array) -> Array:
        return jnp.concatenate([modes, first[n:], second[n:]])

    def pull(first: Array, second: Array) -> Array:
        """The weight on the variables that the difference of two drives or means gives."""
        return vector(omega @ (second[:n] - first[:n]), 0 * first, 0 * second) * units

    def change(time: Array, bin: Array, state: Any) -> Any:
        mean, covariance = state[1:3]
        a, b = (process.system.at(time, dtype, bin) for process in pair)
        dynamics = blocks(a.dynamics, b.dynamics, 1) * units[None] / units[:, None]
        forces = omega @ jnp.hstack([0 * omega, -a.dynamics[:n, n:], b.dynamics[:n, n:]])
        coupling = jnp.pad(forces, ((0, len(units) - n), (0, 0))) * areas
        coupling, slope = coupling + coupling.T, pull(a.drive, b.drive)
        moved = dynamics @ covariance + covariance @ coupling @ covariance / 2
        drive = vector(0 * mean[:n], a.drive, b.drive) / units
        return (
            0 * state[0],
            dynamics @ mean + drive + covariance @ (coupling @ mean + slope),
            moved + moved.T + blocks(a.process_noise, b.process_noise, -2) / areas,
            ((coupling * covariance).sum() + mean @ coupling @ mean) / 2 + slope @ mean,
        )

    means = [process.mean.astype(dtype) for process in pair]
    first, second = (process.covariance.astype(dtype) for process in pair)
    covariance = blocks(first, second, -2) / areas
    kick = pull(*means)
    mean = vector(0 * kick[:n], *means) / units + covariance @ kick
    # `integrate` stops if its first matrix turns very negative, which this covariance may.
    start = jnp.zeros((1, 1), dtype), mean, covariance, kick @ covariance @ kick / 2
    end, solved = linear.integrate(change, start, duration, bins, traced)
    return end[3][0], solved
