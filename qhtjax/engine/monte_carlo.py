"""Monte Carlo of ln Λ: one pass simulates a hypothesis, runs both filters and keeps tallies."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from jax import Array

from qhtjax.engine import kernel
from qhtjax.engine.batch import review, start_tracks
from qhtjax.engine.chunks import lay_out
from qhtjax.engine.journal import gather_chunks
from qhtjax.engine.loop import Draw, Schedule, Steppers, Tracks, sweep
from qhtjax.engine.noise import Count, Words, trajectory_keys
from qhtjax.engine.tuning import as_one_routine, call, on_host
from qhtjax.status import Status, enforce, flag, worst

_FILLS_VECTORS = 32  # lanes


class Tally(NamedTuple):
    """How many trajectories ended in a wrong decision.

    Attributes:
        by_time: At each saved edge, for the main threshold.
        by_threshold: At the end, for each of the other thresholds.
    """

    by_time: Count
    by_threshold: Count
    status: Array


class Test(NamedTuple):
    """Thresholds on ln Λ: the main one, and ascending others for the ROC curve."""

    log_threshold: Array
    others: Array


def count_errors(
    steppers: Steppers,
    truth: int,
    schedule: Schedule,
    key: Array,
    test: Test,
    count: int,
    *,
    chunk: int | None,
    backend: str,
    progress: tqdm.tqdm,
    throw: bool,
) -> Tally:
    """Simulate `count` trajectories of `steppers[truth]`, and count the errors of `test`."""
    ordered = steppers[truth], steppers[1 - truth]
    layout = lay_out(ordered, count, schedule.bins, schedule.segments, chunk)
    tile = max(layout.tile, kernel.LANES) if backend == "kernel" else layout.tile
    size = layout.tiles * tile

    def run(first: int, size: int) -> Tally:
        span = Count.of(first), Count.of(min(first + size, count))
        hypothesis = np.array(truth, np.uint32)  # traced, so that both can share a compilation
        given = ordered, hypothesis, schedule, key, test, span, tile, backend
        return call(_run_chunk, *given, in_turn=tile >= _FILLS_VECTORS)

    def check(tally: Tally) -> None:
        if throw:
            enforce(None, tally.status)

    if not on_host(ordered, key, test):
        return run(0, count)
    return gather_chunks(run, count, size, progress, _merge, check)[0]


def _merge(first: Tally, second: Tally) -> Tally:
    def add(a: Count, b: Count) -> Count:
        return a.plus(b.low, b.high)

    by_time, by_threshold = map(add, first[:2], second[:2])
    return Tally(by_time, by_threshold, worst(first.status, second.status))


def _run_chunk(
    steppers: Steppers,
    truth: Array,
    schedule: Schedule,
    key: Array,
    test: Test,
    span: tuple[Count, Count],
    tile: int,
    backend: str,
    tuned: bool,
) -> Tally:
    """The trajectories from `span[0]` up to `span[1]`."""
    start, stop = span
    log_ratios = (
        kernel.log_ratios if backend == "kernel" else functools.partial(_log_ratios, tuned=tuned)
    )

    def run_tile(carry: tuple[Count, Tally]) -> tuple[Count, Tally]:
        first, tally = carry
        indices = first.plus(jnp.arange(tile, dtype=np.uint32))
        ratios, status = log_ratios(steppers, schedule, trajectory_keys(key, truth, indices))
        ratios = jnp.where(truth == 1, ratios, -ratios)
        counted = indices.below(stop)
        wrong = ((ratios >= test.log_threshold) != (truth == 1)) & counted[None]
        # Entry k of `misses` counts the trajectories that end below threshold k.
        passed = jnp.searchsorted(test.others, ratios[-1], side="right")
        histogram = (
            jnp.zeros(len(test.others) + 1, jnp.int32).at[passed].add(counted.astype(jnp.int32))
        )
        misses = histogram.cumsum(dtype=jnp.int32)
        status = worst(status, flag(Status.BREAKDOWN, jnp.isnan(ratios[-1])))
        return first.plus(np.uint32(tile)), Tally(
            tally.by_time.plus(wrong.sum(1, dtype=jnp.int32)),
            tally.by_threshold.plus(jnp.where(truth == 1, misses[:-1], misses[-1] - misses[:-1])),
            worst(tally.status, jnp.where(counted, status, 0).max()),
        )

    def zeros(size: int) -> Count:
        return Count(*jnp.zeros((2, size), np.uint32))

    empty = Tally(zeros(schedule.segments + 1), zeros(len(test.others)), jnp.zeros((), jnp.int32))
    return jax.lax.while_loop(lambda carry: carry[0].below(stop), run_tile, (start, empty))[1]


def _log_ratios(
    steppers: Steppers, schedule: Schedule, keys: Words, tuned: bool
) -> tuple[Array, Array]:
    """The `(edges, lanes)` evidence for the first stepper, which draws, and each lane's status."""

    def observe(tracks: Tracks, edge: Array) -> Array:
        return tracks[0].log_likelihood.minus(tracks[1].log_likelihood)

    def run(steppers: Steppers, keys: Words) -> tuple[Tracks, Array]:
        return sweep(steppers, start_tracks(steppers, len(keys[0])), schedule, Draw(keys), observe)[
            :2
        ]

    tracks, ratios = as_one_routine(run, steppers, keys, tuned=tuned)
    return ratios, review(steppers, tracks, drawn=False)
