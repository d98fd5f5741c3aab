"""Drawing time tags: each wait is found digit by digit, from the chance of no click so far.

A blind counter changes nothing in the source, so dead time only strikes clicks from the list.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.chunks import progress_bar
from qhtjax.engine.noise import Count, Words, threefry, trajectory_keys, uniform
from qhtjax.engine.tuning import on_host
from qhtjax.inference.clicks.filtering import common_dtype
from qhtjax.models.counting import Counting
from qhtjax.models.interface import AbstractModel
from qhtjax.models.mixture.model import MixtureModel
from qhtjax.records.clicks import NO_CLICK
from qhtjax.records.tags import TimeTags
from qhtjax.records.ticks import WORD, Ticks
from qhtjax.solvers.choice import choose
from qhtjax.solvers.clicks.flow import ClickFlow
from qhtjax.solvers.clicks.table import Digits, tabulate
from qhtjax.status import Status, flag, python_integer, worst
from qhtjax.tracing import array_module, compiled, forbid_derivative, once

MOST_CLICKS = 2**27  # in one call
_NO_DERIVATIVE = (
    "A derivative through sampled clicks would be wrong: it misses how the parameters change which "
    "clicks occur. For a mean over trajectories, use `qht.expectation` with a `dt`."
)


class Walker(NamedTuple):
    """Each lane just after a click. `ready` is when each counter can see again."""

    state: Array
    time: Ticks
    ready: Ticks
    running: Array


def draw_tags(
    model: AbstractModel,
    key: Array,
    first: int,
    trajectories: int | None,
    max_clicks: int | None,
    progress: bool,
    *,
    dead_time: Any,
    **span: Any,
) -> tuple[TimeTags, Any]:
    """The trajectories from `first` on, over a `duration` from a `start`, and their `Status`."""
    count = 1 if trajectories is None else python_integer(trajectories, "trajectories")
    _check_room(count)
    span |= {"counters": model.channels[1], "dead_time": 0 if dead_time is None else dead_time}
    empty = TimeTags(times=np.zeros((count, 0)), channels=0, **span)
    found = _draw(model, empty, key, first, max_clicks, progress)
    return jax.tree.map(lambda leaf: leaf[0], found) if trajectories is None else found


def _draw(
    model: AbstractModel,
    empty: TimeTags,
    key: Array,
    first: int,
    max_clicks: int | None,
    progress: bool,
) -> tuple[TimeTags, Any]:
    (count,), dtype = empty.batch_shape, common_dtype([model])
    stepwise = on_host(model, key)
    if max_clicks is not None:
        max_clicks = python_integer(max_clicks, "max_clicks")
    elif not stepwise:
        check = [x for x in jax.tree.leaves(model) if eqx.is_inexact_array(x)]
        forbid_derivative(check, _NO_DERIVATIVE)
        raise ValueError("Under `jit` or `vmap`, give `max_clicks`: the room for each trajectory.")
    _check_room(count * (max_clicks or 0))

    parts, weights = zip(*_alternatives(model, np.ones((), dtype)), strict=True)
    weights = array_module(weights).stack(weights)
    keys, chosen = compiled(_seed)(key, Count.of(first), weights, count)
    countings = [Counting.of(part, dtype, empty.duration) for part in parts]
    status = worst(*(each.status for each in countings))
    if stepwise and status:
        return empty, np.broadcast_to(status, count)

    drawn = []
    for number, counting in enumerate(countings):
        running = (np.asarray(chosen) if stepwise else chosen) == number
        if stepwise and max_clicks is None:
            _check_room(running.sum() * _typical_clicks(counting.flow, empty.duration))
        *found, unfinished = _walk(
            counting.flow, empty, keys, running, max_clicks, stepwise, progress
        )
        status = worst(status, flag(Status.TOO_MANY_CLICKS, unfinished))
        drawn.append(found)
    return _filled(empty, drawn, max_clicks), status


def _alternatives(model: Any, weight: Any) -> list[tuple[Any, Any]]:
    """The plain models within any mixtures, each with its probability."""
    if not isinstance(model, MixtureModel):
        return [(model, weight)]
    shares = weight * model.weights.astype(weight.dtype)
    return [x for k, part in enumerate(model.models) for x in _alternatives(part, shares[k])]


def _seed(key: Array, first: Count, weights: Array, count: int) -> tuple[Words, Array]:
    keys = trajectory_keys(key, 0, first.plus(jnp.arange(count, dtype=np.uint32)))
    chance = uniform(threefry(keys, (np.uint32(0), np.uint32(1)))[0], weights.dtype)
    masses = jnp.broadcast_to(
        forbid_derivative(weights, _NO_DERIVATIVE)[:, None], (len(weights), count)
    )
    return keys, choose(masses, chance)


def _typical_clicks(flow: ClickFlow, duration: float) -> float:
    """The mean number of clicks in a time that is exponential with the mean `duration`."""
    flow = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), flow)
    whole = (flow.silent + flow.clicks.sum(0)) * duration
    resolvent = np.eye(len(whole)) - whole
    resolvent[0] = flow.trace  # which is conserved, whatever the rounding
    scales = abs(resolvent).max(1)
    mean = np.linalg.lstsq(resolvent / scales[:, None], np.r_[1, flow.initial[1:]] / scales)[0]
    return float(flow.rates.sum(0) @ mean) * duration


def _check_room(clicks: float) -> None:
    if clicks > MOST_CLICKS:
        raise ValueError(
            f"This needs room for about {clicks:.2g} clicks, and the limit is {MOST_CLICKS:,}. "
            "Check that the rates and `duration` use one unit of time, or use fewer `trajectories`."
        )


def _walk(
    flow: ClickFlow,
    empty: TimeTags,
    keys: Words,
    running: Any,
    max_clicks: int | None,
    stepwise: bool,
    progress: bool,
) -> tuple[Ticks, Any, Any]:
    """`(lanes, steps)` times and channels, and which lanes have not reached the end."""
    lanes, size, dtype = len(running), len(flow.trace), flow.trace.dtype
    digits = Digits(2 * WORD, 5 if size <= 16 else 2 if size <= 64 else 1)
    span = np.asarray(empty.resolution * 2.0**digits.bits, dtype)
    flow = flow if stepwise else forbid_derivative(flow, _NO_DERIVATIVE)
    table = compiled(tabulate)(flow, np.zeros((1, empty.counters), dtype), span, digits)[0]
    state = array_module(flow).broadcast_to(flow.initial[:, None], (size, lanes))
    time, ready = (Ticks.of(np.zeros(shape)) for shape in (lanes, (empty.counters, lanes)))
    walker = Walker(state, time, ready, running)
    fixed = table, flow, keys, Ticks.of(empty.length), Ticks.of(empty.dead_ticks[:, None]), digits
    if not stepwise:
        assert max_clicks is not None
        walker, found = compiled(_steps)(*fixed, walker, np.uint32(0), max_clicks + 1)
        return *found, walker.running

    parts: list[Any] = []
    steps, limit = max(1024 // lanes, 16), np.inf if max_clicks is None else max_clicks
    with progress_bar(100, progress) as bar:
        bar.unit = "%"
        while np.any(walker.running) and len(parts) * steps <= limit or not parts:
            _check_room(len(parts) * steps * lanes / 4)
            done = np.asarray(len(parts) * steps, np.uint32)
            walker, found = jax.device_get(compiled(_steps)(*fixed, walker, done, steps))
            parts.append(found)
            bar.update(int(walker.time.whole.min()) * 100 // empty.length - bar.n)
    times, channels = jax.tree.map(lambda *x: np.concatenate(x, 1), *parts)
    beyond = max_clicks is not None and max_clicks < channels.shape[1]
    late = beyond and times.whole[:, max_clicks] < empty.length
    return times, channels, walker.running | late


def _steps(
    table: Any,
    flow: ClickFlow,
    keys: Words,
    end: Ticks,
    dead: Ticks,
    digits: Digits,
    walker: Walker,
    done: Array,
    steps: int,
) -> tuple[Walker, tuple[Ticks, Array]]:
    dtype, counters = flow.trace.dtype, jnp.arange(len(flow.clicks), dtype=np.int32)[:, None]
    matrices = jax.tree.map(lambda leaf: jnp.moveaxis(leaf[: digits.rows], 0, -1), table).plain
    matrices = jnp.moveaxis(matrices, -1, 0).reshape(digits.count, -1, *flow.silent.shape)[::-1]
    survivals = (flow.trace[None, None, :, None] * matrices).sum(2)

    def act(choices: Array, chosen: Array, state: Array) -> Array:
        return (jnp.moveaxis(jnp.take(choices, chosen, 0, mode="clip"), 0, -1) * state[None]).sum(1)

    def click(walker: Walker, number: Array) -> tuple[Walker, tuple[Ticks, Array]]:
        level, which = (uniform(word, dtype) for word in threefry(keys, (number, np.uint32(0))))
        level = jnp.minimum(level, 1 - 4 * float(jnp.finfo(dtype).eps))

        def descend(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            passed = (inputs[1][1:, :, None] * state[None]).sum(1) < level[None]
            values = jnp.arange(len(passed), dtype=np.int32)[:, None]
            digit = once(jnp.where(passed, values, len(passed)).min(0))
            return act(inputs[0], digit, state), digit

        state, found = jax.lax.scan(descend, walker.state, (matrices, survivals))
        words = (found << (digits.places() % WORD)[:, None]).reshape(2, -1, len(level))
        time = walker.time.plus(Ticks(*words.sum(1, dtype=np.int32)))
        running = walker.running & time.below(end)

        rates = jnp.maximum((flow.rates[..., None] * state[None]).sum(1), 0)
        possible, counter = once(rates.sum(0) > 0), choose(rates, which)
        state = jnp.where(possible[None], act(flow.clicks, counter, state), state)
        state = state / (flow.trace[:, None] * state).sum(0, keepdims=True)

        now = jax.tree.map(lambda leaf: leaf[None], time)
        seen = (counters == counter[None]) & (running & possible)[None] & ~now.below(walker.ready)
        ready = jax.tree.map(lambda x, y: jnp.where(seen, x, y), now.plus(dead), walker.ready)
        time = jax.tree.map(lambda x, y: jnp.where(running, x, y), time, end)
        channel = jnp.where(seen.any(0), counter, NO_CLICK)
        return Walker(state, time, ready, running), (time, channel)

    walker, found = jax.lax.scan(click, walker, done + jnp.arange(steps, dtype=np.uint32))
    return walker, jax.tree.map(jnp.transpose, found)


def _filled(empty: TimeTags, drawn: list, max_clicks: int | None) -> TimeTags:
    xp = array_module(drawn)
    times, channels = jax.tree.map(lambda *leaves: xp.concatenate(leaves, 1), *drawn)
    most = (channels != NO_CLICK).sum(1).max() if xp is np else max_clicks
    order = xp.argsort(channels == NO_CLICK, 1, stable=True)[:, :most]
    times, channels = jax.tree.map(lambda x: xp.take_along_axis(x, order, 1), (times, channels))
    end = Ticks.of(empty.length)
    times = jax.tree.map(lambda x, y: xp.where(channels == NO_CLICK, y, x), times, end)
    return eqx.tree_at(lambda tags: (tags.stamps, tags.channels), empty, (times, channels))
