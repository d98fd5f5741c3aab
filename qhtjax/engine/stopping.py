"""Monte Carlo of a test that stops: only the trajectories that are still running are stepped.

A cohort of trajectories moves through time together, a round of bins at a time. In each round its
tiles are stepped in turn, and their survivors are packed to the front, so the tiles grow fewer.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from jax import Array

from qhtjax.engine.batch import review, start_tracks
from qhtjax.engine.chunks import lay_out
from qhtjax.engine.hosts import shared_chunks
from qhtjax.engine.loop import Draw, Schedule, Steppers, Tracks, advance, close_block, open_block
from qhtjax.engine.noise import Count, Words, trajectory_keys
from qhtjax.engine.tuning import as_one_routine, call, on_host
from qhtjax.status import Status, enforce, flag, worst

_ROUND = Schedule(32, 32)
_MOST_TILES = 64  # in a cohort: enough that its last few survivors cost little
_MOST_NUMBERS = 2**25  # in the states of a cohort


class Rule(NamedTuple):
    """Stop once the evidence for the truth rises to `thresholds[0]` or falls to `thresholds[1]`.

    Attributes:
        edges: The ascending bin edges at which to count. The run ends at the last.
    """

    thresholds: Array
    edges: Any


class Stops(NamedTuple):
    """What became of a cohort. Those that never stopped count as stopping at the end.

    Attributes:
        weight: The sum of `exp(-overshoot)` over those that stopped rightly.
        running: How many had not stopped, at each of the rule's edges.
        mean: Of the stopping bin. `squares` sums the squared deviations from it.
    """

    size: Array
    wrong: Array
    weight: Array
    running: Array
    mean: Array
    squares: Array
    status: Array


class _Lanes(NamedTuple):
    tracks: Tracks
    keys: Words
    numbers: Array


class _Ends(NamedTuple):
    edge: Array  # 0 while a trajectory runs
    evidence: Array


def run_until_stopped(
    steppers: Steppers,
    truth: int,
    key: Array,
    rule: Rule,
    bins: int,
    count: int,
    *,
    chunk: int | None,
    progress: tqdm.tqdm,
    throw: bool,
) -> Stops:
    """Simulate `count` trajectories of `steppers[truth]`. Results have a first axis of cohorts."""
    ordered = steppers[truth], steppers[1 - truth]
    tile = lay_out(ordered, count, bins, chunk=chunk).tile
    room = (chunk or _MOST_NUMBERS // sum(each.footprint for each in ordered)) // tile
    tiles = max(1, min(_MOST_TILES, room, 1 << (-(-count // tile) - 1).bit_length()))
    cohort = tile * tiles

    def run(first: Any) -> Stops:
        span = first + np.zeros((), np.int32), np.array(count, np.int32)
        return call(_run_cohort, ordered, np.array(truth, np.uint32), key, rule, span, tile, tiles)

    if not on_host(ordered, key, rule):
        return jax.lax.map(run, np.arange(0, count, cohort, dtype=np.int32))
    cohorts = []
    for stops in shared_chunks(run, count, cohort, progress):
        cohorts.append(jax.device_get(stops))
        if throw:
            enforce(None, cohorts[-1].status)
    return jax.tree.map(lambda *parts: np.stack(parts), *cohorts)


def _run_cohort(
    steppers: Steppers,
    truth: Array,
    key: Array,
    rule: Rule,
    span: tuple[Array, Array],
    tile: int,
    tiles: int,
    tuned: bool,
) -> Stops:
    numbers, bins = jnp.arange(tile * tiles, dtype=jnp.int32), rule.edges[-1]
    size, zero = jnp.minimum(span[1] - span[0], len(numbers)), jnp.zeros((), jnp.int32)
    keys = trajectory_keys(key, truth, Count.of(0).plus(span[0] + numbers))

    def run_round(carry: tuple) -> tuple:
        first, running = carry[:2]
        each_bin = jnp.minimum(first + jnp.arange(_ROUND.block, dtype=jnp.int32), bins - 1)
        shared = [stepper.prepare(each_bin) for stepper in steppers]

        def run_tile(index: Array, carry: tuple) -> tuple:
            kept, cohort, ends, status = carry
            lanes = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, index * tile, tile, -1), cohort
            )
            live = index * tile + numbers[:tile] < running
            inputs = shared, lanes.tracks, lanes.keys, first, rule
            tracks, end = as_one_routine(_step, steppers, *inputs, tuned=tuned)
            found = worst(
                review(steppers, tracks, drawn=False),
                flag(Status.BREAKDOWN, jnp.isnan(end.evidence)),
            )
            places = jnp.where(live, lanes.numbers, len(numbers))
            ends = jax.tree.map(lambda x, new: x.at[places].set(new, mode="drop"), ends, end)
            survives = live & (end.edge == 0)
            order = jnp.nonzero(survives, size=tile)[0]
            # They land at or before this tile, so no lane that is still to run is overwritten.
            cohort = jax.tree.map(
                lambda x, new: jax.lax.dynamic_update_slice_in_dim(x, new[..., order], kept, -1),
                cohort,
                lanes._replace(tracks=tracks),
            )
            status = worst(status, jnp.where(live, found, 0).max())
            return kept + survives.sum(dtype=jnp.int32), cohort, ends, status

        after = jax.lax.fori_loop(zero, -(-running // tile), run_tile, (zero, *carry[2:]))
        return first + _ROUND.block, *after

    cohort = _Lanes(start_tracks(steppers, len(numbers)), keys, numbers)
    ends = _Ends(jnp.zeros_like(numbers), jnp.zeros(len(numbers), steppers[0].dtype))
    *_, ends, status = jax.lax.while_loop(
        lambda carry: (carry[0] < bins) & (carry[1] > 0),
        run_round,
        (zero, size, cohort, ends, zero),
    )
    return _summarise(ends, numbers < size, rule, status)


def _step(
    steppers: Steppers, shared: list, tracks: Tracks, keys: Words, first: Array, rule: Rule
) -> tuple[Tracks, _Ends]:
    """One round of a tile, with the rule applied at every bin edge."""
    proposal = Draw(keys)
    noise = proposal.block(steppers, _ROUND, first, None)

    def run_bin(index: Array, carry: tuple[Tracks, _Ends]) -> tuple[Tracks, _Ends]:
        tracks, end = carry
        common, given = jax.tree.map(lambda leaf: leaf[index], (shared, noise))
        block = advance(steppers, proposal, open_block(tracks), common, given, None)[0]
        tracks = close_block(steppers, tracks, block)
        return tracks, _judge(end, tracks, first + index + 1, rule)

    evidence = jnp.zeros_like(tracks[0].log_likelihood.rounded)
    start = tracks, _Ends(jnp.zeros(len(evidence), jnp.int32), evidence)
    bins = jnp.minimum(_ROUND.block, rule.edges[-1] - first)
    return jax.lax.fori_loop(np.int32(0), bins, run_bin, start)


def _judge(end: _Ends, tracks: Tracks, edge: Array, rule: Rule) -> _Ends:
    evidence = tracks[0].log_likelihood.minus(tracks[1].log_likelihood)
    evidence = jnp.where(end.edge == 0, evidence, end.evidence)
    inside = (rule.thresholds[1] < evidence) & (evidence < rule.thresholds[0])
    return _Ends(jnp.where((end.edge == 0) & ~inside, edge, end.edge), evidence)


def _summarise(ends: _Ends, counted: Array, rule: Rule, status: Array) -> Stops:
    dtype, stopped = ends.evidence.dtype, ends.edge > 0
    size, right = counted.sum(dtype=jnp.int32), stopped & (ends.evidence > 0)
    overshoot = jnp.where(ends.evidence > rule.thresholds[0], ends.evidence - rule.thresholds[0], 0)
    slots = jnp.searchsorted(rule.edges, ends.edge)
    finished = jnp.zeros(len(rule.edges), jnp.int32).at[slots].add(stopped.astype(jnp.int32))
    bins = jnp.where(stopped, ends.edge, rule.edges[-1]).astype(dtype)
    mean = bins.mean(where=counted)
    return Stops(
        size,
        (stopped & ~right).sum(dtype=jnp.int32),
        jnp.exp(-overshoot).sum(where=right),
        size - finished.cumsum(dtype=jnp.int32),
        mean,
        ((bins - mean) ** 2).sum(where=counted),
        status,
    )
