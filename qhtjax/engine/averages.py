"""The mean of a function of trajectories, and its derivative."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.batch import Results, Wanted, numbers_kept, run_chunk
from qhtjax.engine.chunks import Layout, lay_out, progress_bar
from qhtjax.engine.loop import Schedule, Steppers
from qhtjax.engine.noise import Count, Words, trajectory_keys
from qhtjax.engine.scores import Held, fold_tiles, lay_out_reversibly, score
from qhtjax.engine.tuning import on_host
from qhtjax.status import worst
from qhtjax.tracing import as_primals, held, now

_FEW = 2  # means, up to which one pass finds the derivative of each by every input


class Ensemble(eqx.Module):
    """Records drawn by the last of `steppers`, and a `function` of the first one's results.

    `function` maps the `Results` of a tile to `(lanes, size)` values.
    """

    steppers: Steppers
    wanted: Wanted
    function: Callable[[Results], Array]
    key: Array
    root_dt: Any
    schedule: Schedule = eqx.field(static=True)
    size: int = eqx.field(static=True)


class Moments(NamedTuple):
    """Of so many `samples`: their mean, and the sum of their squared deviations from it."""

    samples: Array
    mean: Array
    squares: Array
    status: Array


class _Sums(NamedTuple):
    """`surrogate` has the derivative of the values' sum. `slopes` may hold that derivative."""

    moments: Moments
    surrogate: Any = None
    slopes: Any = None


class _Source(NamedTuple):
    keys: Words
    root_dt: Any

    def proposal(self, members: Array) -> Held:
        return Held(self.keys)


@eqx.filter_custom_jvp
def average(
    plain: Ensemble, scored: Callable[[], Ensemble] | None, *, count: int, progress: bool
) -> Moments:
    """The moments of `plain`. The mean has the derivative of `scored()`, if there is one."""
    kept = numbers_kept(plain.steppers, plain.schedule, plain.wanted)
    layout = lay_out(plain.steppers, count, plain.schedule.bins, kept)
    return _fold(_values, plain, count, layout, progress).moments


@average.def_jvp
def _average_jvp(primals: tuple, tangents: tuple, *, count: int, progress: bool) -> tuple:
    plain, scored = as_primals(primals, tangents)
    mean_of = functools.partial(average, count=count, progress=progress)
    if scored is not None:
        change = eqx.filter_jvp(lambda make: mean_of(make(), None).mean, (scored,), tangents[1:])[1]
        return mean_of(plain, scored), Moments(None, change, None, None)  # type: ignore[arg-type]

    schedule = plain.schedule.for_derivatives()
    ensemble, tangent = (dataclasses.replace(x, schedule=schedule) for x in (plain, tangents[0]))
    moves = jax.tree.map(lambda _, change: change is not None, ensemble, tangent)
    moving, fixed = eqx.partition(ensemble, moves)
    kept = numbers_kept(ensemble.steppers, ensemble.schedule, ensemble.wanted)
    layout = lay_out_reversibly(ensemble.steppers, count, ensemble.schedule.bins, kept)

    if ensemble.size <= _FEW:
        sums = _fold(_slopes, (moving, fixed), count, layout, progress)
        change = _contract(sums.slopes, tangent) + jnp.zeros_like(sums.surrogate)
    else:

        def fold(moving: Ensemble) -> _Sums:
            return _fold(_scores, eqx.combine(moving, fixed), count, layout, progress)

        sums, changes = jax.jvp(fold, (moving,), (tangent,))
        change = changes.surrogate
    # The zeros that are added here carry the second derivative.
    moments = sums.moments._replace(mean=sums.moments.mean + score(sums.surrogate) / count)
    return moments, Moments(None, change / count, None, None)  # type: ignore[arg-type]


def _contract(slopes: Any, tangent: Any) -> Any:
    def product(slope: Array, change: Array) -> Array:
        return (slope * change[None]).real.reshape(len(slope), -1).sum(1)

    with jax.numpy_dtype_promotion("standard"):
        parts = jax.tree.leaves(jax.tree.map(product, slopes, tangent))
    dtype = np.result_type(*(part.dtype for part in parts)) if parts else None
    return sum(part.astype(dtype) for part in parts)


def _fold(run_tile: Callable, inputs: Any, count: int, layout: Layout, progress: bool) -> _Sums:
    eager = on_host(inputs)
    with now(eager), progress_bar(count, progress and eager) as bar:
        return fold_tiles(run_tile, _merge, inputs, count, layout, bar)


def _merge(first: _Sums, second: _Sums) -> _Sums:
    a, b = first.moments, second.moments
    count, gap = a.samples + b.samples, b.mean - a.mean
    share = b.samples / (count + (count == 0).astype(count.dtype))
    squares = a.squares + b.squares + gap**2 * a.samples * share
    moments = Moments(count, a.mean + gap * share, squares, worst(a.status, b.status))
    return _Sums(moments, *jax.tree.map(lambda x, y: x + y, first[1:], second[1:]))


def _run(
    ensemble: Ensemble, trajectories: Count, counted: Array, tuned: bool
) -> tuple[Moments, Array, Results]:
    lanes = len(counted)
    source: Any = _Source(trajectory_keys(ensemble.key, 0, trajectories), ensemble.root_dt)
    tile = Layout(lanes, 1), jnp.array([0, lanes - 1], jnp.int32)
    results = run_chunk(
        ensemble.steppers, ensemble.schedule, source, ensemble.wanted, None, *tile, tuned
    )
    values = ensemble.function(results)
    total, count = functools.partial(jnp.sum, axis=0, where=counted[:, None]), counted.sum()
    mean = total(values) / jnp.maximum(count, 1).astype(values.dtype)
    status = jnp.where(counted, results.status, 0).max()
    moments = Moments(count.astype(values.dtype), mean, total((values - mean[None]) ** 2), status)
    return held(moments), values, results


def _values(ensemble: Ensemble, *tile: Any) -> _Sums:
    return _Sums(_run(ensemble, *tile)[0])


def _scores(ensemble: Ensemble, trajectories: Count, counted: Array, tuned: bool) -> _Sums:
    moments, values, results = _run(ensemble, trajectories, counted, tuned)
    own, drawn = results.log_likelihoods[0], results.log_likelihoods[-1]
    weights = held(jnp.exp(own.minus(drawn)))[:, None]
    # Each baseline is the mean of the other lanes, which keeps the estimate free of bias.
    weighted = weights * held(values)
    others = jnp.maximum(weights.sum() - weights, 0.5)
    baselines = (weighted.sum(0, keepdims=True) - weighted) / others
    terms = weights * jnp.exp(score(own.value))[:, None] * (values - baselines)
    return _Sums(moments, terms.sum(0, where=counted[:, None]))


def _slopes(parts: tuple[Ensemble, Ensemble], *tile: Any) -> _Sums:
    def surrogate(moving: Ensemble) -> tuple[Array, _Sums]:
        sums = _scores(eqx.combine(moving, parts[1]), *tile)
        return sums.surrogate, sums

    value, pull_back, sums = jax.vjp(surrogate, parts[0], has_aux=True)
    rows = [pull_back(row)[0] for row in jnp.eye(len(value), dtype=value.dtype)]
    return sums._replace(slopes=jax.tree.map(lambda *each: jnp.stack(each), *rows))
