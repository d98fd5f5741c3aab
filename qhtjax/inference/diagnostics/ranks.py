"""Each bin of a record beside bins that the model draws in its place, given the same past.

If the model is true, the real bin and its `DRAWS` rivals are exchangeable. Its rank among them is
then uniform and independent of the past, however coarse the bins or strong the signal.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from jax import Array

from qhtjax.engine.batch import Recorded, review, start_tracks
from qhtjax.engine.chunks import each_chunk, progress_bar
from qhtjax.engine.loop import Schedule, Track, advance, open_block
from qhtjax.engine.noise import Count, block_noise, trajectory_keys
from qhtjax.engine.tuning import call
from qhtjax.inference.replay import Run
from qhtjax.models.interface import AbstractModel, AbstractStepper
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.status import enforce, worst
from qhtjax.tracing import run_once

DRAWS = 31

_MOST_APART = 8  # outcomes up to which each is followed alone, and currents paired in all ways
_NUMBERS, _WIDEST = 2**21, 256  # numbers, and bins of all lanes, in the draws made at once
_BLOCKS = 256  # in one call from the host


class Series(NamedTuple):
    """A number in each bin, made from the record's `columns`.

    Its `kind` is "current", "counts", "outcomes", "merged" (the sum of all counters), "pair" (the
    product of two currents' innovations), or "outcome" (whether the one in `columns` occurred).
    """

    kind: str
    columns: tuple[int, ...] = ()


class Ranks(NamedTuple):
    """`(members, bins, series)` arrays. `below`, `equal` and `zeros` count rivals."""

    value: Any
    mean: Any
    variance: Any
    below: Any
    equal: Any
    zeros: Any


def series_of(model: AbstractModel) -> tuple[Series, ...]:
    """The channels in the record's order, then what is derived from them."""
    if count := model.alternatives:
        apart = range(count if count <= _MOST_APART else 0)
        return Series("outcomes", (0,)), *(Series("outcome", (k,)) for k in apart)
    currents, counters = map(range, model.channels)
    few = len(currents) <= _MOST_APART
    pairs = itertools.combinations(currents, 2) if few else itertools.pairwise(currents)
    return (
        *(Series("current", (k,)) for k in currents),
        *(Series("counts", (k,)) for k in counters),
        *(Series("pair", pair) for pair in pairs),
        *([Series("merged")] if len(counters) > 1 else []),
    )


def rank_bins(
    run: Run, series: tuple[Series, ...], key: Array, progress: bool
) -> tuple[Ranks, np.ndarray]:
    """The ranks, and the `(members, bins)` log-likelihood of each bin given those before it."""
    (stepper,), source, bins = run.steppers, jax.device_get(run.source), int(run.clock.bins)
    room = max(1, min(_NUMBERS // (DRAWS * stepper.footprint), _WIDEST))
    lanes = min(run.count, max(1, room // 8))
    block = max(2, min(room // lanes, bins + 1) // 2 * 2)
    span = block * min(_BLOCKS, -(-bins // block))
    schedule = Schedule(span, block, block)

    def run_lanes(first: int) -> Any:
        members = np.minimum(first + np.arange(lanes, dtype=np.int32), run.count - 1)
        track, found = run_once(_start, stepper, lanes), []
        for start in range(0, bins, span):
            where = np.ix_(members, np.minimum(np.arange(start, start + span), bins - 1))
            piece = Recorded(source.increments[where], source.counts[where], source.root_dt)
            place = members, np.array([start, bins], np.int32), key
            track, *seen, status = call(_rank, stepper, track, piece, place, schedule, series)
            found.append(jax.device_get(seen))
            bar.update(min(lanes, run.count - first) * min(span, bins - start))
        return *jax.tree.map(lambda *x: np.concatenate(x, 1)[:, :bins], *found), status

    shown = {"unit": " bins", "unit_scale": True, "delay": 1, "leave": False}
    with tqdm.tqdm(total=run.count * bins, disable=not progress, **shown) as bar:
        chunks = list(each_chunk(run_lanes, run.count, lanes, progress_bar(0, False)))
    ranks, logs, status = jax.tree.map(lambda *x: np.concatenate(x)[: run.count], *chunks)
    possible = ~np.isneginf(logs).any(1)  # what follows a forbidden bin means nothing
    enforce(None, worst(run.status, np.where(possible, status, 0)))
    return ranks, logs


def _start(stepper: AbstractStepper, lanes: int) -> Track:
    return start_tracks((stepper,), lanes)[0]


def _rank(
    stepper: AbstractStepper,
    track: Track,
    piece: Recorded,
    place: tuple[Array, Array, Array],
    schedule: Schedule,
    series: tuple[Series, ...],
    tuned: bool,
) -> tuple[Track, Ranks, Array, Array]:
    """Only the filter goes bin by bin. A block's rivals are then drawn all at once."""
    members, (start, stop), key = place
    steppers, length = (stepper,), schedule.block
    proposal, numbers = piece.proposal(jnp.arange(len(members))), Count.of(0).plus(members)
    keys = jax.vmap(lambda draw: trajectory_keys(key, draw, numbers))(jnp.arange(DRAWS))
    keys = keys[0].ravel(), keys[1].ravel()

    def run_bin(before: Track, inputs: Any) -> tuple[Track, Any]:
        shared, given, valid = inputs
        block, outcome = advance(steppers, proposal, open_block((before,)), [shared], given, valid)
        state, rest = stepper.settle(block[0][0])
        log = block[0][1] + rest
        return Track(state, before.log_likelihood.plus(log)), (before.state, outcome, log)

    def run_block(track: Track, inputs: Any) -> tuple[Track, Any]:
        first, given = inputs
        bins = first + jnp.arange(length, dtype=jnp.int32)
        shared = stepper.prepare(jnp.minimum(bins, stop - 1))
        track, (states, outcomes, logs) = jax.lax.scan(run_bin, track, (shared, given, bins < stop))
        noise = block_noise(keys, first, length, True, stepper.noise_shape, stepper.dtype)
        rivals = _draw(stepper, shared, states, noise)
        return track, (_compare(outcomes, rivals, series, stepper.dtype), logs)

    firsts = start + jnp.arange(schedule.segments, dtype=jnp.int32) * length
    supplied = jax.tree.map(lambda leaf: leaf[:, 0], proposal.supplies(schedule))
    track, found = jax.lax.scan(run_block, track, (firsts, supplied))
    ranks, logs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]).swapaxes(0, 1), found)
    return track, ranks, logs, review(steppers, (track,), drawn=False)


def _draw(stepper: AbstractStepper, shared: Any, states: Any, noise: Noise) -> Outcome:
    """Steppers are fast along their lanes, so the rivals, and if possible the bins, lie there."""
    states, bins = (
        jax.tree.map(lambda x: jnp.tile(x, DRAWS), states),
        len(jax.tree.leaves(noise)[0]),
    )

    def fold(leaf: Array) -> Array:
        return jnp.moveaxis(leaf, 0, -2).reshape(*leaf.shape[1:-1], -1)

    if jax.tree.leaves(shared):
        drawn = jax.vmap(stepper.draw, out_axes=-2)(shared, states, noise)
    else:
        drawn = stepper.draw(shared, *jax.tree.map(fold, (states, noise)))
    return Outcome(
        *(tuple(x.reshape(bins, DRAWS, -1).swapaxes(0, 1) for x in part) for part in drawn)
    )


def _compare(real: Outcome, rivals: Outcome, series: tuple[Series, ...], dtype: Any) -> Ranks:
    def together(own: rows.Rows, others: rows.Rows) -> list[Array]:
        """For each channel, `(1 + DRAWS, bins, lanes)` values."""
        return [
            jnp.concatenate([x[None].astype(dtype), y.astype(dtype)])
            for x, y in zip(own, others, strict=False)  # a last count may mark gaps
        ]

    currents, counts = (
        together(real.currents, rivals.currents),
        together(real.counts, rivals.counts),
    )

    def ranks(kind: str, columns: tuple[int, ...]) -> Ranks:
        if kind == "pair":
            first, second = (currents[k] - currents[k].mean(0, keepdims=True) for k in columns)
            values = first * second
        elif kind == "outcome":
            values = (counts[0] == columns[0]).astype(dtype)
        elif kind == "merged":
            values = sum(counts[1:], counts[0])
        else:
            values = (currents if kind == "current" else counts)[columns[0]]
        own, others = values[:1], values[1:]
        tallies = (x.sum(0, dtype=jnp.int32) for x in (others < own, others == own, others == 0))
        moments = others.mean(0), others.var(0, ddof=1)
        return Ranks(own[0], *moments, *(x.astype(jnp.int8) for x in tallies))

    return jax.tree.map(lambda *leaves: jnp.stack(leaves, -1), *itertools.starmap(ranks, series))
