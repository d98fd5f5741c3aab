"""Drawing the path of a hidden process, given the record that it produced."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.backward import Effects, Held
from qhtjax.engine.batch import Recorded, Simulated, start_tracks
from qhtjax.engine.chunks import Layout, each_chunk, lay_out, progress_bar
from qhtjax.engine.loop import LogSum, Replay, Schedule, Track, sweep
from qhtjax.engine.noise import Words, normal_pair, threefry, trajectory_keys, uniform
from qhtjax.engine.tuning import on_host
from qhtjax.inference import gaussian_effects
from qhtjax.inference.effects import Packed, backward_stepper, cell_weights, linear_form, turned
from qhtjax.inference.replay import Run
from qhtjax.inference.smoothing.gaussian import smoothed_states
from qhtjax.models.gaussian.binning import Transition
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.gaussian.stepper import World
from qhtjax.models.interface import AbstractModel
from qhtjax.models.linear_form import AbstractLinearForm
from qhtjax.solvers import rows
from qhtjax.solvers.choice import choose
from qhtjax.tracing import compiled, forbid_derivative

_STREAM = 2  # of noise; the hypotheses have 0 and 1

_NO_DERIVATIVE = (
    "A derivative through a sampled hidden path would be a wrong zero. Simulate outside the "
    "differentiated function."
)


def check_hidden(model: AbstractModel) -> None:
    classical = isinstance(model, GaussianModel) and 2 * model.modes < model.dimension
    if not classical and model.hidden_points is None:
        raise ValueError(
            "`save_hidden` needs a classical process, and a quantum system has no path. For the "
            "Wigner function of a Gaussian model, simulate `model.as_classical()`."
        )


def draw_hidden(
    model: AbstractModel, run: Run, schedule: Schedule, noise: Simulated, progress: bool
) -> Array:
    """The `(members, edges, ...)` path for each record of `run`, from its law given that record."""
    if isinstance(model, GaussianModel):
        return _draw_gaussian(run, schedule, noise, progress)[..., 2 * model.modes :]
    form, count = linear_form(run.steppers[0]), run.count
    layout = lay_out(run.steppers, count, 3 * schedule.bins, form.space.size * schedule.segments)
    if not on_host(form, run.source, noise):
        layout = Layout(layout.tile, -(-count // layout.tile))

    def draw(first: int) -> Array:
        bounds = np.array([first, count - 1], np.int32)
        return compiled(_draw_chunk)(form, run.source, schedule, noise, layout, bounds)

    with progress_bar(count, progress and layout.chunk < count) as bar:
        cells = jnp.concatenate(list(each_chunk(draw, count, layout.chunk, bar)))[:count]
    points = model.hidden_points
    return jnp.asarray(points.reshape(-1, *points.shape[len(form.space.cells) :]))[cells]


def _keys(noise: Simulated, members: Array) -> Words:
    return trajectory_keys(noise.key, _STREAM, noise.first.plus(members))


def _draw_chunk(
    form: AbstractLinearForm,
    source: Recorded,
    schedule: Schedule,
    noise: Simulated,
    layout: Layout,
    bounds: Array,
) -> Array:
    def draw_tile(members: Array) -> Array:
        record = Recorded(source.increments[members], source.counts[members], source.root_dt)
        return _draw_cells(form, record, schedule, _keys(noise, members))

    members = jnp.minimum(bounds[0] + jnp.arange(layout.chunk, dtype=jnp.int32), bounds[1])
    cells = jax.lax.map(draw_tile, members.reshape(layout.tiles, layout.tile))
    return cells.reshape(layout.chunk, -1)


def _draw_cells(
    form: AbstractLinearForm, record: Recorded, schedule: Schedule, keys: Words
) -> Array:
    """Filter, and then step the effect back, confining it at each edge to the cell drawn there."""
    steppers, space, lanes = (form.stepper,), form.space, len(keys[0])
    members, read = jnp.arange(lanes), functools.partial(Packed(form), form.stepper)
    states = sweep(
        steppers,
        start_tracks(steppers, lanes),
        schedule,
        record.proposal(members),
        lambda tracks, edge: read(tracks[0].state, edge),
    )[1]
    states = forbid_derivative(states, _NO_DERIVATIVE)
    backward = backward_stepper(form, schedule)
    zero, length = jnp.zeros(lanes, backward.dtype), schedule.save_every

    def pick(effect: Effects, state: Held, number: Any) -> tuple[Effects, Array]:
        vectors = rows.stack(effect.vectors)
        state = jax.tree.map(jnp.transpose, state)
        weights = cell_weights(space, state, Held(vectors, effect.depths))
        word = threefry(keys, (number.astype(np.uint32), np.uint32(0)))[0]
        cells = choose(weights, uniform(word, zero.dtype))
        owners = np.arange(space.size, dtype=np.int32) // space.levels**2
        vectors = jnp.where(owners[:, None] == cells[None], vectors, 0)
        return backward.settle(effect._replace(vectors=space.lay_out(vectors)))[0], cells

    def run_segment(effect: Effects, inputs: Any) -> tuple[Effects, Array]:
        number, state, outcomes = inputs
        stepper = eqx.tree_at(lambda each: each.end, backward, (number + 1) * length)
        segment = Schedule(length, length, backward.longest_block)
        start = (Track(effect, LogSum(zero, zero)),)
        (track,) = sweep((stepper,), start, segment, Replay(outcomes), lambda *_: None)[0]
        return pick(track.state, state, number)

    outcomes: Any = turned(record, schedule.segments * length).proposal(members)
    outcomes = jax.tree.map(lambda x: x.reshape(-1, length, lanes)[::-1], outcomes.outcomes)
    numbers = jnp.arange(schedule.segments + 1, dtype=jnp.int32)
    effect, last = pick(backward.start(lanes), jax.tree.map(lambda x: x[-1], states), numbers[-1])
    inputs = numbers[:-1], jax.tree.map(lambda x: x[:-1], states), outcomes
    earlier = jax.lax.scan(run_segment, effect, inputs, reverse=True)[1]
    return jnp.concatenate([earlier, last[None]]).T


def _draw_gaussian(run: Run, schedule: Schedule, noise: Simulated, progress: bool) -> Array:
    """A fresh fluctuation, plus the smoothed mean given the record less that fluctuation's record.

    This is the simulation smoother of Durbin and Koopman.
    """
    world = run.steppers[0].world  # type: ignore[attr-defined]
    path, source = compiled(_fluctuate)(run.steppers[0], run.source, schedule, noise)
    flat = gaussian_effects.check_effect(None, run, world.scales, throw=False)[0]
    return (
        path + smoothed_states(run._replace(source=source), schedule, flat, None, progress)[0].mean
    )


def _fluctuate(
    stepper: Any, source: Recorded, schedule: Schedule, noise: Simulated
) -> tuple[Array, Recorded]:
    """A path of the model without its means, and the record less that path's."""
    world: World = stepper.world
    (count, _, currents), n = source.increments.shape, len(world.scales)
    keys = _keys(noise, jnp.arange(count, dtype=jnp.int32))

    def normals(number: Array, size: int) -> Array:
        counter = number.astype(np.uint32), jnp.arange(-(-size // 2), dtype=np.uint32)[None]
        words = threefry((keys[0][:, None], keys[1][:, None]), counter)
        return jnp.concatenate(normal_pair(words, stepper.dtype), 1)[:, :size]

    def prepare(step: Transition) -> tuple[Any, Array]:
        return step.mean, _root(step.covariance[:-1, :-1])

    prepared = gaussian_effects.each_bin(world, prepare)

    def step(state: Array, bin: Array, _: None) -> tuple[Array, Array]:
        mean, root = prepared(bin)
        change = state @ mean.entries[:-1, :n].T + normals(bin + 1, n + currents) @ root.T
        return change[:, :n] + state * mean.keep[None, :n], change[:, n:]

    first = jnp.zeros((), jnp.int32)
    initial = gaussian_effects.in_units(stepper.expose(stepper.start(1), first), world.scales)
    start = normals(first, n) @ _root(initial.covariance).T
    path, drawn = gaussian_effects.scan_segments(step, start, None, schedule, reverse=False)
    increments = source.increments - drawn.swapaxes(0, 1) * source.root_dt
    path = path.swapaxes(0, 1) * world.scales[None, None]
    return path, Recorded(increments, source.counts, source.root_dt)


def _root(covariance: Array) -> Array:
    """A Cholesky factor, also of a singular matrix."""
    variances, size = jnp.diagonal(covariance), len(covariance)
    spreads = jnp.sqrt(jnp.where(variances > 0, variances, 1))
    ridge = jnp.where(variances > 0, 8 * size * float(jnp.finfo(variances.dtype).eps), 1)
    unit = covariance / spreads[:, None] / spreads[None] + jnp.diag(ridge.astype(variances.dtype))
    return jnp.where(variances > 0, spreads, 0)[:, None] * jnp.linalg.cholesky(unit)
