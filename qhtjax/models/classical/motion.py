"""Choosing how to carry a hidden process through a bin, and which classes need holding up."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.classical.process import Process
from qhtjax.solvers.classical.fokker_planck import FokkerPlanck
from qhtjax.solvers.classical.implicit import Implicit
from qhtjax.solvers.classical.transport import AbstractMotion, AbstractTransport, Tabulated
from qhtjax.solvers.near_identity import LARGEST_NORM
from qhtjax.status import Status, flag
from qhtjax.tracing import is_concrete, now, run_once

_TABULATED = 400  # cells up to which a grid's transport is a matrix
_MOST_STEPS = 1000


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


def stiffness_status(motion: AbstractMotion) -> Array:
    return flag(Status.TOO_STIFF, ~(jax.lax.stop_gradient(motion).norm <= LARGEST_NORM))


def typical_state(motion: AbstractMotion, initial: Array, bins: Array, steps: int) -> Array:
    """The mean state over a time of about `bins`. On a large grid, the initial one stands in."""
    if steps:
        return initial
    time = jnp.minimum(bins.astype(initial.dtype), 1e5 / jnp.maximum(motion.norm, 1e-9))
    identity = jnp.eye(len(initial), dtype=initial.dtype)
    mean = jnp.abs(jnp.linalg.solve(identity - time * motion.matrix, initial))
    return mean / mean.sum()


def unfed_classes(rates: Array) -> Array:
    """See `AbstractHiddenStepper.classes`. A chain in which all states communicate has none."""

    def spread(reaches: Array, _: None) -> tuple[Array, None]:
        return (reaches @ reaches > 0).astype(rates.dtype), None

    links = ((rates > 0) | np.eye(len(rates), dtype=bool)).astype(rates.dtype)
    reaches = jax.lax.scan(spread, links, length=len(rates).bit_length())[0] > 0
    together = reaches & reaches.T
    unfed = (reaches == together).all(0)
    return (together & unfed[None] & ~together.all()).astype(rates.dtype)
