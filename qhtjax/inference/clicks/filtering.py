"""Likelihoods and filtered states from time tags, for any model that can take them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.batch import Results, Saved
from qhtjax.engine.loop import LogSum
from qhtjax.engine.tuning import on_host
from qhtjax.inference.clicks.events import Timeline
from qhtjax.inference.clicks.following import at, follow
from qhtjax.inference.clicks.widening import in_float64
from qhtjax.inference.reports import if_any
from qhtjax.models.counting import Counting, apply, check_counting
from qhtjax.models.interface import AbstractModel, check_models
from qhtjax.models.mixture.model import MixtureModel
from qhtjax.records.tags import TimeTags
from qhtjax.records.ticks import Ticks, to_ticks
from qhtjax.status import python_integer, worst
from qhtjax.tracing import array_module, as_numbers, compiled, complex_dtype, held, is_concrete


class Seen(NamedTuple):
    """What a model makes of the record, as `(members, places, ...)` arrays.

    `rates` are those of counters that are not blind. A mixture's `states` are its posterior.
    """

    log: LogSum
    states: Any = None
    rates: Any = None
    expectations: Any = None


class Request(NamedTuple):
    """The events to look at, `(members, places)`, or `None` for just the two ends."""

    places: Any = None
    moments: tuple[str, ...] = ("after",)
    states: bool = False
    observables: Sequence[Any] | None = None
    counter: int | None = None  # the only one that the tags hold
    progress: bool = True


def replay_tags(
    models: Sequence[AbstractModel],
    tags: TimeTags,
    *,
    solver: Any = None,
    progress: bool = True,
    save_every: int | None = None,
    times: Any = None,
    states: bool = False,
    observables: Sequence[Any] | None = None,
) -> tuple[Results, Any]:
    """Results with the batch shape of `tags`, whose status is not yet enforced, and their times.

    They are saved at `times` or else at the start, after every so many clicks, and at the end.
    """
    check_tags(models, tags, solver)
    timeline = Timeline.of(tags, None if times is None else _as_marks(times, tags))
    places, times = _places(timeline, save_every, times)
    ends_only = places is None
    if ends_only:
        places = array_module(timeline.end).concatenate([0 * timeline.end, timeline.end], 1)
    observables = if_any(observables)
    request = Request(
        None if ends_only else places, ("after",), states, observables, None, progress
    )
    dtype = common_dtype(models)
    if on_host(models, timeline.events, observables):
        runs = [_rounded(see_precisely(model, timeline, request), dtype) for model in models]
    else:
        runs = [_see_traced(model, dtype, timeline, request) for model in models]

    # The last place is the end, which `times` need not hold.
    seen, shown = runs[0][0]["after"], slice(times.shape[-1])
    logs = tuple(found["after"].log for found, _ in runs)
    signals = None
    if states:
        live = timeline.live(places, after=True)
        signals = array_module(live, seen.rates).where(live, seen.rates, 0)
    saved = Saved(seen.expectations, seen.states, signals, logs)
    found = (
        jax.tree.map(lambda leaf: leaf[:, shown], saved),
        *jax.tree.map(lambda leaf: leaf[:, -1], (logs, seen.states)),
        worst(*(status for _, status in runs)),
    )
    saved, logs, final, status = jax.tree.map(
        lambda leaf: jax.device_put(leaf.reshape(tags.batch_shape + leaf.shape[1:])), found
    )
    fields = {"saved": saved, "log_likelihoods": logs, "final_state": final, "status": status}
    unused: dict[str, Any] = dict.fromkeys(Results._fields)
    return Results(**unused | fields), times


def check_tags(models: Sequence[AbstractModel], tags: TimeTags, solver: Any = None) -> None:
    counters = check_models(*models)[1]
    for model in models:
        check_counting(model, "Bin the tags with `.bin(dt)`, and give that record instead.")
    if solver is not None:
        raise ValueError("Time tags are followed exactly, so they take no `solver`.")
    if counters != tags.counters:
        raise ValueError(
            f"The model has {counters} counter(s), but the tags have {tags.counters}. Give the "
            "model one for each channel, or `select` or `merge` channels. If a counter never "
            "clicked, give `qht.TimeTags` the number of `counters`."
        )


def common_dtype(models: Sequence[AbstractModel]) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.result_type(*(m.dtype for m in models))))


def see(
    model: AbstractModel, dtype: np.dtype, timeline: Timeline, request: Request
) -> tuple[dict[str, Seen], Any]:
    """What `model` makes of each moment that is requested, and each member's `Status`."""
    if isinstance(model, MixtureModel):
        parts = [see(part, dtype, timeline, request) for part in model.models]
        weights = (model.weights / model.weights.sum()).astype(dtype)
        mixed = {
            moment: compiled(_mix)(weights, _stacked([found[moment] for found, _ in parts]))
            for moment in request.moments
        }
        return mixed, worst(model.status(), *(status for _, status in parts))

    counting = Counting.of(model, dtype, timeline.tags.duration)
    if request.counter is not None:
        counting = counting._replace(flow=counting.flow.only(request.counter))
    saves = () if request.places is None else request.moments
    snapshots, status = follow(counting, timeline, saves, request.progress)

    def read(moment: str) -> Seen:
        coordinates, log = at(snapshots[moment], request.places) if saves else snapshots["ends"]
        if not request.states:
            return Seen(log)
        means = request.observables
        means = None if means is None else counting.expectations(coordinates, means)
        rates = apply(counting.flow.rates, coordinates)
        return Seen(log, counting.states(coordinates), rates, means)

    return {moment: read(moment) for moment in request.moments}, status


def see_precisely(
    model: AbstractModel, timeline: Timeline, request: Request
) -> tuple[dict[str, Seen], Any]:
    """`see` in float64, whatever JAX's precision: a rate that nearly cancels needs the digits."""
    with jax.enable_x64(True):
        return jax.device_get(see(model, np.dtype(np.float64), timeline, request))


def _see_traced(
    model: AbstractModel, dtype: np.dtype, timeline: Timeline, request: Request
) -> tuple[dict[str, Seen], Any]:
    """`see_precisely` under a transformation, rounded to `dtype`."""
    if dtype == np.float64:
        return see(model, dtype, timeline, request)

    def run(model: AbstractModel, timeline: Timeline, request: Request) -> Any:
        return _rounded(see(model, np.dtype(np.float64), timeline, request), dtype)

    return in_float64(run, model, timeline, request)


def _rounded(tree: Any, dtype: np.dtype) -> Any:
    """A log-likelihood keeps what rounding takes off in its second part."""

    def narrow(leaf: Any) -> Any:
        if isinstance(leaf, LogSum):
            xp, head = array_module(leaf), leaf.rounded
            if xp is jnp:  # XLA may skip a conversion that is later undone
                head = jax.lax.reduce_precision(head, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
            head = head.astype(dtype)
            whole, kept = (
                xp.where(xp.isfinite(head), x, 0).astype(np.float64) for x in (leaf.rounded, head)
            )
            return LogSum(head, (held(whole - kept) + leaf.error).astype(dtype))
        return leaf.astype({"f": dtype, "c": complex_dtype(dtype)}.get(leaf.dtype.kind, leaf.dtype))

    if dtype == np.float64:
        return tree
    return jax.tree.map(narrow, tree, is_leaf=lambda leaf: isinstance(leaf, LogSum))


def _stacked(parts: list[Seen]) -> Seen:
    def stack(*leaves: Any) -> Any:
        dtype = np.result_type(*(leaf.dtype for leaf in leaves))
        return array_module(leaves).stack([leaf.astype(dtype) for leaf in leaves], 2)

    return jax.tree.map(stack, *(part._replace(states=None) for part in parts))


def _mix(weights: Array, parts: Seen) -> Seen:
    """The mixture of `(members, places, parts, ...)` arrays."""
    weights, (rounded, error) = weights[None, None], parts.log
    best = jnp.where(weights > 0, jax.lax.stop_gradient(rounded), -jnp.inf).max(-1, keepdims=True)
    relative = rounded - jnp.where(best > -jnp.inf, best, 0) + error
    shift = jnp.where(weights > 0, jax.lax.stop_gradient(relative), -jnp.inf).max(-1, keepdims=True)
    shift = jnp.where(shift > -jnp.inf, shift, 0)
    masses = weights * jnp.exp(jnp.minimum(relative - shift, jnp.finfo(error.dtype).maxexp / 4))
    total = masses.sum(-1, keepdims=True)
    total = jnp.where(total > 0, total, 1)
    log, posterior = LogSum(best, jnp.zeros_like(best)).plus(shift + jnp.log(total)), masses / total
    rates, expectations = jax.tree.map(
        lambda x: (x * posterior[..., None].astype(x.dtype)).sum(2),
        (parts.rates, parts.expectations),
    )
    return Seen(jax.tree.map(lambda x: x[..., 0], log), posterior, rates, expectations)


def _places(timeline: Timeline, save_every: Any, times: Any) -> tuple[Any, Any]:
    """The events to save at, of which the last is the end, and the times to report."""
    tags, end, xp = timeline.tags, timeline.end, array_module(timeline.end)
    if times is not None:
        return xp.concatenate([timeline.marks, end], 1), np.asarray(times, np.float64)
    if save_every is None:
        return None, np.array([tags.start, tags.start + tags.duration])
    every = python_integer(save_every, "save_every")
    chosen = ..., slice(every - 1, None, every)
    edges = [np.full((*tags.batch_shape, 1), tags.start + x) for x in (0, tags.duration)]
    times = array_module(tags).concatenate([edges[0], tags.times[chosen], edges[1]], -1)
    return xp.concatenate([0 * end, timeline.clicks[chosen], end], 1), times


def _as_marks(times: Any, tags: TimeTags) -> Ticks:
    """A time that equals a click's, but for rounding, comes after that click."""
    if not is_concrete(times):
        raise ValueError(
            "`times` must be known, not traced: pass a NumPy array from outside `jit`."
        )
    times = np.asarray(as_numbers(times, "`times`"))
    valid = times.ndim == 1 and not np.iscomplexobj(times) and np.isfinite(times).all()
    ticks = to_ticks(times.astype(np.float64) - tags.start, tags.resolution) if valid else -np.inf
    rounding = np.spacing(np.abs(times).max(initial=0)) / tags.resolution if valid else 0
    if np.any((ticks < -rounding) | (ticks > tags.length + rounding)):
        raise ValueError(
            f"`times` must be a list of times from {tags.start:.9g} to "
            f"{tags.start + tags.duration:.9g}, the span of the tags."
        )
    return Ticks.of(np.clip(ticks + tags.slack, 0, tags.length))
