"""The backward pass of a Gaussian model. Effects are held in the units of its stepper."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.loop import LogSum, Schedule
from qhtjax.inference.replay import Run
from qhtjax.models.gaussian.effects import Decoupled, GaussianEffect, log_overlap, step_back
from qhtjax.models.gaussian.kalman_bucy import GaussianState
from qhtjax.models.gaussian.stepper import World
from qhtjax.models.gaussian.system import is_covariance
from qhtjax.status import Status, enforce, flag
from qhtjax.tracing import array_module, as_inexact, is_concrete


def check_effect(effect: Any, run: Run, scales: Any, throw: bool) -> tuple[GaussianEffect, Any]:
    """A user's `final_effect` for each member, in the units of `scales`, and its `Status`."""
    n, dtype = len(scales), scales.dtype
    if effect is None:
        effect = GaussianEffect(np.zeros(n), np.zeros((n, n)))  # type: ignore[arg-type]
    if not isinstance(effect, GaussianEffect):
        raise ValueError(
            "The `final_effect` of a Gaussian model is `qht.GaussianEffect(information, "
            "precision)`. For finding y = Cx + noise of covariance R, they are CᵀR⁻¹y and CᵀR⁻¹C."
        )
    xp = array_module(effect, scales)
    information = xp.atleast_1d(as_inexact(effect.information, "`information`"))
    precision = xp.atleast_2d(as_inexact(effect.precision, "`precision`"))
    fits = information.shape in ((n,), (*run.batch_shape, n)) and precision.shape == (n, n)
    if not fits or np.iscomplexobj(information) or np.iscomplexobj(precision):
        raise ValueError(
            f"`final_effect` needs a real `information` of the shape ({n},), or one for each "
            f"record of the batch, and one real `precision` of the shape ({n}, {n})."
        )
    status = flag(Status.BAD_EFFECT, ~(is_covariance(precision) & xp.isfinite(information).all()))
    if throw and is_concrete(status):
        enforce(None, status)
    information = xp.broadcast_to(information.reshape(-1, n), (run.count, n))
    scales = xp.asarray(scales)
    down, across = (x.astype(precision.dtype) for x in (scales[:, None], scales[None]))
    scaled = information * scales[None].astype(information.dtype), precision * down * across
    return GaussianEffect(*(part.astype(dtype) for part in scaled)), status


def each_bin(world: World, prepare: Callable[[Any], Any]) -> Callable[[Array], Any]:
    """`prepare` of a bin's transition as a function of the bin, worked out once if it can be."""
    if world.system.varies:
        return lambda bin: prepare(world.transition(bin))
    constant = prepare(world.transition(jnp.zeros((), jnp.int32)))
    return lambda bin: constant


def scan_segments(
    step: Callable, carry: Any, inputs: Array | None, schedule: Schedule, reverse: bool
) -> tuple[Any, Any]:
    """Run `step(carry, bin, input)` over all bins, forwards or backwards.

    Returns the carry at each of `schedule.edges`, and the outputs of each bin.
    """
    shape = schedule.segments, schedule.save_every
    bins = jnp.arange(shape[0] * shape[1], dtype=jnp.int32).reshape(shape)

    def run_bin(carry: Any, bin: Array) -> tuple[Any, Any]:
        index = jnp.minimum(bin, schedule.bins - 1)
        after, output = step(carry, index, None if inputs is None else inputs[index])
        return jax.tree.map(lambda a, b: jnp.where(bin == index, a, b), after, carry), output

    def run_segment(carry: Any, bins: Array) -> tuple[Any, Any]:
        carry, outputs = jax.lax.scan(run_bin, carry, bins, reverse=reverse, unroll=len(bins) == 1)
        return carry, (carry, outputs)

    saved, outputs = jax.lax.scan(run_segment, carry, bins, reverse=reverse)[1]
    order = -1 if reverse else 1
    saved = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b][::order]), carry, saved)
    return saved, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: schedule.bins], outputs)


def run_backward(
    world: World, source: Any, schedule: Schedule, final: GaussianEffect
) -> tuple[GaussianEffect, Array]:
    """The effects and the logs of their scales, with the saved edges first."""
    decoupled = each_bin(world, lambda step: Decoupled.of(step, len(world.scales)))

    def step(carry: Any, bin: Array, currents: Array) -> tuple[Any, None]:
        effect, log = step_back(carry[0], decoupled(bin), currents)
        return (effect, carry[1].plus(log)), None

    zero = jnp.zeros_like(final.information[:, 0])
    currents = (source.increments / source.root_dt).swapaxes(0, 1)
    effects, logs = scan_segments(step, (final, LogSum(zero, zero)), currents, schedule, True)[0]
    return effects, logs.value


def in_units(state: GaussianState, scales: Array) -> GaussianState:
    """A batch of states that share their covariance, in the units of `scales`."""
    covariance = state.covariance[0] / scales[:, None] / scales[None]
    return GaussianState(state.mean / scales[None], covariance)


def total_log_likelihood(
    last: GaussianState, total: LogSum, final: GaussianEffect, scales: Array
) -> Array:
    """That of the record, from the filter, with that of the final effect."""
    return total.plus(log_overlap(in_units(last, scales), final)).value


def expose(effects: GaussianEffect, scales: Array) -> GaussianEffect:
    """`run_backward`'s effects in the user's units, with the members first."""
    information = effects.information.swapaxes(0, 1) / scales[None, None]
    precision = effects.precision / scales[None, :, None] / scales[None, None]
    return GaussianEffect(
        information, jnp.broadcast_to(precision, (len(information), *precision.shape))
    )
