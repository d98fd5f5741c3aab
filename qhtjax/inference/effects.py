"""The backward pass of a model that has a linear form, and how its effects meet states."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.backward import Backward, Held
from qhtjax.engine.batch import Recorded, Results, Wanted, run_batch
from qhtjax.engine.loop import LogSum, Schedule, Track
from qhtjax.inference.replay import Run, plan_run
from qhtjax.models.interface import AbstractModel, check_models
from qhtjax.models.linear_form import AbstractLinearForm, Space
from qhtjax.models.modulated import as_array
from qhtjax.models.quantum.equation import INPUT_TOLERANCE, is_hermitian
from qhtjax.records.record import Record
from qhtjax.solvers.coordinates import NO_WEIGHT
from qhtjax.status import Status, enforce, flag
from qhtjax.tracing import array_module, compiled, is_concrete


def plan_linear(
    model: AbstractModel, record: Record, solver: Any, throw: bool
) -> tuple[Run, AbstractLinearForm]:
    check_models(model)
    run = plan_run([model.as_linear()], record, solver=solver, throw=throw)
    form = linear_form(run.steppers[0])
    return run._replace(steppers=(form.stepper,)), form


def linear_form(stepper: Any) -> AbstractLinearForm:
    form = stepper.linear_form()
    if form is None:
        raise ValueError(
            "This filter has no linear step to run backwards, as a `DetectedModel` or a diffrax "
            "`solver` has none. Use a plain model and the default `solver`."
        )
    return form


def check_effect(effect: Any, space: Space, run: Run, throw: bool) -> tuple[Any, Any]:
    """A user's `final_effect` as a `(1 or members, *space.shape)` array, and its `Status`."""
    effect = as_array(effect, "`final_effect`")
    xp, levels = array_module(effect), space.levels
    effect = xp.asarray(effect)
    if space.dimension is not None:
        if effect.shape in ((levels,), (levels, 1)):
            effect = xp.outer(effect, effect.conj())
        if effect.shape == (levels, levels):
            effect = xp.broadcast_to(effect, space.shape)
    if effect.shape not in (space.shape, run.batch_shape + space.shape) or (
        space.dimension is None and np.iscomplexobj(effect)
    ):
        kind = "real values" if space.dimension is None else "a ket, or an operator"
        raise ValueError(
            f"`final_effect` has the shape {effect.shape}. Give {kind} of the shape {space.shape}, "
            "or one of that shape for each record of the batch."
        )
    effect = effect.reshape(-1, *space.shape)
    blocks = effect.reshape(len(effect), -1, levels, levels)
    blocks = blocks if xp is np else jax.lax.stop_gradient(blocks)
    values = xp.linalg.eigvalsh(xp.nan_to_num(blocks))
    lowest, highest = values.min((1, 2)), values.max((1, 2))
    valid = xp.isfinite(blocks).all((1, 2, 3)) & is_hermitian(xp.nan_to_num(blocks))
    valid &= (highest > 0) & (lowest >= -INPUT_TOLERANCE * highest * (levels > 1))
    status = flag(Status.BAD_EFFECT, ~valid)
    if throw and is_concrete(status):
        enforce(None, status)
    return effect, xp.broadcast_to(status, (run.count,)).reshape(run.batch_shape)


def backward_stepper(form: AbstractLinearForm, schedule: Schedule) -> Backward:
    """Its run is padded to whole segments, so that it saves the edges that the filter saves."""
    end = schedule.segments * schedule.save_every
    edge, bins = (np.array(x, np.int32) for x in (end, schedule.bins))
    classes = form.classes and form.classes.reversed(edge)
    return Backward(
        form=form, classes=classes, end=edge, bins=bins, padded=end > schedule.bins, status=None
    )


def run_backward(
    run: Run, stepper: Backward, schedule: Schedule, effect: Any, wanted: Wanted, progress: bool
) -> Results:
    """The results of the retrofilter, with a flat batch and the edges in the order of time."""
    end = schedule.segments * schedule.save_every
    space, dtype = stepper.form.space, stepper.dtype
    source = run.source
    if stepper.form.settings:
        wanted_settings = Wanted(_Settings(stepper.form))
        settings = run.forward(Schedule(schedule.bins, 1), wanted_settings, progress=progress)
        source = compiled(_with_settings)(source, settings.saved.expectations)
    source, start = compiled(_begin)(source, end, space, effect, dtype)
    padded = dataclasses.replace(schedule, bins=end, longest_block=stepper.longest_block)
    results = run_batch(
        (stepper,), padded, source, wanted, run.count, resume=start, progress=progress
    )
    return results._replace(saved=compiled(_flip)(results.saved))


class _Settings(eqx.Module):
    form: AbstractLinearForm

    @property
    def size(self) -> int:
        return self.form.settings

    def __call__(self, stepper: Any, state: Any, edge: Array) -> Array:
        return self.form.settings_at(state, edge).T


def _with_settings(source: Recorded, settings: Array) -> Recorded:
    increments = jnp.concatenate([source.increments, settings[:, :-1] * source.root_dt], -1)
    return Recorded(increments, source.counts, source.root_dt)


def turned(source: Recorded, end: int) -> Recorded:
    """The record padded to `end` bins, and reversed."""
    padding = (0, 0), (end - source.counts.shape[1], 0), (0, 0)
    increments, counts = (jnp.pad(x[:, ::-1], padding) for x in (source.increments, source.counts))
    return Recorded(increments, counts, source.root_dt)


def _begin(
    source: Recorded, end: int, space: Space, effect: Any, dtype: Any
) -> tuple[Recorded, Track]:
    """The reversed record, and the effect that it starts from."""
    vectors = space.identity(dtype)[:, None] if effect is None else space.conceal(effect, dtype)
    vectors = jnp.broadcast_to(vectors, (space.size, len(source.counts)))
    trace = space.trace(vectors)
    start = Track(Held((vectors / trace[None]).T, None), LogSum(jnp.log(trace), 0 * trace))
    return turned(source, end), start


def _flip(saved: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[:, ::-1], saved)


class Packed(eqx.Module):
    """A readout of states or effects as `Held` vectors, with the lanes first."""

    form: AbstractLinearForm

    @property
    def size(self) -> int:
        return 2 * self.form.space.size

    def __call__(self, stepper: Any, state: Any, edge: Array) -> Any:
        if isinstance(stepper, Backward):
            return stepper.suspend(state, edge)
        return jax.tree.map(jnp.transpose, Held(*self.form.pack(state)))


def largest_exponent(like: Array) -> float:
    return math.log(jnp.finfo(like.dtype).max) - 3


def balance(space: Space, state: Held, effect: Held) -> tuple[Array, Array]:
    """The log of a weight for each mass, and of a factor left out of all the weights.

    They undo the depths of both, and bring the largest product of two masses to 1.
    """
    masses = [jax.lax.stop_gradient(space.masses(held.vectors)) for held in (state, effect)]
    depths = jnp.zeros_like(masses[0])
    depths += sum(held.depths for held in (state, effect) if held.depths is not None)
    logs = jnp.log(masses[0]) + jnp.log(masses[1]) - jax.lax.stop_gradient(depths)
    shift = jnp.where((masses[0] > 0) & (masses[1] > 0), logs, NO_WEIGHT).max(0)
    shift = jnp.where(shift > NO_WEIGHT, shift, 0)
    return jnp.minimum(-depths - shift[None], largest_exponent(shift)), shift


def cell_weights(space: Space, state: Held, effect: Held) -> Array:
    """`tr(Eρ)` in each cell, up to a factor for each lane, as `(cells, lanes)`."""
    weighed = space.weigh(state.vectors, balance(space, state, effect)[0])
    products = weighed * effect.vectors * space.metric(weighed.dtype)[:, None]
    weights = products.reshape(-1, space.levels**2, weighed.shape[1]).sum(1)
    return weights - jax.lax.stop_gradient(jnp.minimum(weights, 0))


def log_overlap(space: Space, state: Held, effect: Held) -> Array:
    """`ln tr(Eρ)` for each lane."""
    overlap, shift = cell_weights(space, state, effect).sum(0), balance(space, state, effect)[1]
    return jnp.where(overlap <= 0, -jnp.inf, jnp.log(jnp.where(overlap <= 0, 1, overlap)) + shift)
