"""Sizing up the motion of a hidden process, and choosing how to carry it through a bin."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.classical.process import Process
from qhtjax.solvers.classical.fokker_planck import FokkerPlanck
from qhtjax.solvers.classical.implicit import Implicit
from qhtjax.solvers.classical.midpoint import midpoint_errors
from qhtjax.solvers.classical.transport import AbstractMotion, AbstractTransport, Jumps, Tabulated
from qhtjax.solvers.near_identity import LARGEST_NORM
from qhtjax.solvers.substeps import Lattice
from qhtjax.status import Status, flag
from qhtjax.tracing import array_module, is_concrete, now, run_once

_TABULATED = 400  # cells up to which a grid's transport is a matrix
_MOST_STEPS = 1000
_STIFFEST = 1e9  # of a bin's motion on a large grid
_AFFORDABLE, _MOST_NUMBERS = 2**22, 2**27  # that sub-steps handle in a bin, and at once
_RARE = 2.5  # how far above the tolerance the error of a bin with a jump may be
_SPARE = 1e-2  # the weight of the nodes that the typical state leaves out


def known(value: Any) -> Any:
    """`value` on the host if it has one now, as it has under `grad` without `jit`; else `None`."""
    value = value if is_concrete(value) else jax.lax.stop_gradient(value)
    return jax.device_get(value) if is_concrete(value) else None


def implicit_steps(process: Process, dt: Any, asked: int | None) -> tuple[int, Any]:
    """The steps in half a bin, or 0 if the transport is a matrix; and their `Status`."""
    if not process.on_grid or process.nodes <= _TABULATED:
        return 0, np.int32(Status.OK)
    with now(is_concrete(process.motion)):
        courant = run_once(_courant, process.motion, dt)
    value = known(courant)
    needed = 1 if value is None else math.ceil(np.clip(np.nan_to_num(value / 2), 1, _MOST_STEPS))
    steps = asked or needed
    return steps, flag(Status.TOO_STIFF, (courant if value is None else value) > 4 * steps)


def _courant(motion: FokkerPlanck, dt: Any) -> Array:
    return jax.lax.stop_gradient(motion).per_step(dt).courant


def transport(motion: AbstractMotion, steps: int) -> AbstractTransport:
    """`motion` is per bin, and `steps` from `implicit_steps`."""
    if steps and isinstance(motion, FokkerPlanck):
        return Implicit.of(motion, steps)
    return Tabulated.of(motion.matrix)


class Survey(eqx.Module):
    """How well one `Midpoint` step follows some functions of the hidden state.

    Attributes:
        errors: From each node, about the error in the log-likelihood of one bin.
        error: Their typical mean.
        jump: The same error, in a bin that holds a chain's largest jump.
        haste: The relative error in the functions' effect, from their changing within a bin.
    """

    errors: Array
    error: Array
    jump: Array
    haste: Array
    status: Array

    @property
    def worst(self) -> Any:
        """What the solver's tolerance bounds. It falls as the square of the step."""
        xp = array_module(self.error)
        return xp.maximum(xp.maximum(self.error, self.haste), self.jump / _RARE)


def survey(process: Process, values: Array, dt: Array, bins: Array, steps: int) -> Survey:
    """`values` is `(nodes, functions)`, in units in which a difference of 1 shows in one bin."""
    process, values = jax.lax.stop_gradient((process, values))
    motion = process.motion.per_step(dt)
    typical = _typical_state(motion, process.initial, bins, steps)
    values -= values[typical.argmax()][None]
    variance, curvature = midpoint_errors(transport(motion, steps), values)

    # A function that relaxes at the rate γ has the curvature (1 - exp(-γ/2))²/6 of its spread.
    weights = (typical + _SPARE / len(typical)) / (1 + _SPARE)
    spread = weights @ ((values - (weights @ values)[None]) ** 2).sum(1)
    relative = jnp.sqrt(weights @ curvature**2 / jnp.where(spread > 0, spread, 1))
    rate = -2 * jnp.log(jnp.maximum(1 - jnp.sqrt(6 * relative), 1e-3))

    jump = jnp.zeros_like(dt)
    if isinstance(motion, Jumps):
        products = values @ values.T
        squares = jnp.diagonal(products)[:, None] + jnp.diagonal(products)[None] - 2 * products
        jump = jnp.where(motion.rates > 0, squares, 0).max() / 12
    errors = variance + curvature
    status = flag(Status.TOO_STIFF, ~(motion.norm <= (_STIFFEST if steps else LARGEST_NORM)))
    return Survey(errors, errors @ typical, jump, rate**2 / 24, status)


def substeps_for(solver: Any, error: float | None, lattice: Lattice, numbers: int) -> int:
    """The steps in a bin that bring `error` within the tolerance, if they are affordable."""
    needed = 1 if error is None else max(1, math.ceil(math.sqrt(error / solver.tolerance)))
    steps = solver.substeps or min(needed, _MOST_STEPS)
    lattice = dataclasses.replace(lattice, steps=steps)
    if steps > 1 and solver.substeps and lattice.edges_a_step * numbers > _MOST_NUMBERS:
        raise ValueError(f"{steps} `substeps` would not fit in memory. Use a smaller `dt`.")
    return steps if solver.substeps or lattice.cost * numbers <= _AFFORDABLE else 1


def _typical_state(motion: AbstractMotion, initial: Array, bins: Array, steps: int) -> Array:
    """The mean state over a time of about `bins`. On a large grid, the initial one stands in."""
    if steps:
        return initial
    time = jnp.minimum(bins.astype(initial.dtype), 1e5 / jnp.maximum(motion.norm, 1e-9))
    identity = jnp.eye(len(initial), dtype=initial.dtype)
    mean = jnp.abs(jnp.linalg.solve(identity - time * motion.matrix, initial))
    return mean / mean.sum()
