"""One population of weighted records, which is resampled as evidence builds up."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.loop import LogSum, Steppers
from qhtjax.engine.noise import Count, trajectory_keys
from qhtjax.engine.resampling import log_sum, systematic
from qhtjax.engine.scans import while_loop
from qhtjax.engine.tilted.cloud import Cloud, chance_of_h1, fitness
from qhtjax.engine.tilted.stride import fused_stride, log_weights, run_stride
from qhtjax.engine.tuning import as_one_routine
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import held

LEAP = 4.0  # in ln Λ: a stride that gains more has jumped over the values between
_RESAMPLE_AFTER = 3.0  # of `strain`
_STREAM = 2  # of noise, after those of the two hypotheses


class Tilt(NamedTuple):
    """The tilt `s`, the `threshold` on ln Λ, and the most bins that follow one hypothesis."""

    s: Array
    threshold: Array
    stride: Array


class Population(NamedTuple):
    """A finished run. Each cloud ends with two entries for all that h1, and h0, forbid.

    Attributes:
        middle: The cloud at the edge `halfway`.
        sides: `Cloud.sides` at each edge.
        strain: The most that a stride of full length spread the weights, as a variance.
        overlap: The fewest lanes that made no leap in a stride.
    """

    final: Cloud
    middle: Cloud
    sides: Array
    strain: Array
    overlap: Array
    status: Array


class _Run(NamedTuple):
    bin: Array
    states: tuple
    evidence: LogSum
    logs: Array
    shares: Array
    extremes: Array  # the lowest and the highest ln Λ so far
    forbidden: Array  # the log of each hypothesis's weight on records that the other forbids
    pending: Array  # the strain since the last resampling
    strain: Array
    overlap: Array
    status: Array

    @property
    def lanes(self) -> Cloud:
        return Cloud(self.evidence.value, self.logs)

    @property
    def cloud(self) -> Cloud:
        ends = jnp.array([-jnp.inf, jnp.inf], self.logs.dtype)
        logs = jnp.where(jnp.eye(2, dtype=bool), self.forbidden[None], -jnp.inf)
        return jax.tree.map(lambda *both: jnp.concatenate(both, -1), self.lanes, Cloud(ends, logs))


def halfway(edges: np.ndarray | Array) -> int:
    """The index of the edge from which late growth is measured."""
    return (len(edges) - 1) // 2


class Reversal(NamedTuple):
    """Asks for a run whose clouds have derivatives: the records are held, and their weights move.

    Attributes:
        longest: The most bins between two edges.
        observe: Takes the place of `Cloud.sides`.
    """

    longest: int
    observe: Callable[[Cloud, Array], Any] = Cloud.sides


def run_population(
    steppers: Steppers,
    edges: Array,
    key: Array,
    tilt: Tilt,
    lanes: int,
    number: Array,
    reversal: Reversal | None,
    backend: str,
    tuned: bool,
) -> Population:
    """Run the population with this `number` through the bins up to the last of `edges`."""
    longest, observe = reversal or (None, Cloud.sides)
    dtype = steppers[0].dtype
    members = Count(jnp.full(lanes, number, np.uint32), jnp.arange(lanes, dtype=np.uint32))
    keys = trajectory_keys(key, _STREAM, members)
    resampling_key = jax.random.fold_in(jax.random.fold_in(key, _STREAM + 1), number)
    # Beyond [0, 1] no mixture follows the tilt, and resampling does the rest.
    mismatch = jnp.maximum(2 * abs(tilt.s - chance_of_h1(tilt.s)), 1)

    def resample(run: _Run) -> _Run:
        cloud = run.lanes
        chances, shares = fitness(held(cloud), run.extremes, tilt.s, tilt.threshold)
        parents = systematic(chances, jax.random.fold_in(resampling_key, run.bin))
        logs = jnp.where(cloud.alive[None], run.logs - jnp.log(lanes * chances)[None], -jnp.inf)
        inherited = {"states": run.states, "evidence": run.evidence, "extremes": run.extremes}
        inherited |= {"logs": logs, "shares": shares}
        return run._replace(
            forbidden=log_sum(
                jnp.stack([run.forbidden, log_sum(run.logs, ~cloud.alive[None])], -1)
            ),
            pending=jnp.zeros_like(run.pending),
            **jax.tree.map(lambda leaf: leaf[..., parents], inherited),
        )

    def step(run: _Run, edge: Array) -> _Run:
        run = jax.lax.cond(run.pending > _RESAMPLE_AFTER, resample, lambda same: same, run)
        strides = jnp.maximum((edge - run.bin + tilt.stride - 1) // tilt.stride, 1)
        length, alive = (edge - run.bin + strides - 1) // strides, run.lanes.alive
        # A record that one hypothesis forbids keeps its weights, and follows the other.
        shares = jnp.where(alive, run.shares, (run.evidence.rounded > 0).astype(dtype))
        inputs = run.states, keys, shares, run.bin, run.bin + length
        states, gain, scores = (
            fused_stride(steppers, *inputs)
            if backend == "kernel"
            else as_one_routine(run_stride, steppers, *inputs, reversal is not None, tuned=tuned)
        )
        broken = (alive & jnp.isnan(gain)).any()
        gain = jnp.where(alive & ~jnp.isnan(gain), gain, 0)
        strain = (jnp.minimum(mismatch * abs(gain), LEAP) ** 2).mean()
        overlap = ((abs(gain) < LEAP) | jnp.isinf(gain)).sum(dtype=jnp.int32)
        logs = run.logs + log_weights(gain, run.shares)
        if scores is not None:
            logs, gain = logs + scores, gain + (scores[1] - scores[0])
        evidence, (lowest, highest) = run.evidence.plus(gain), run.extremes
        now = held(jnp.where(jnp.isinf(evidence.rounded), 0, evidence.value))
        return _Run(
            run.bin + length,
            states,
            evidence,
            logs,
            run.shares,
            jnp.stack([jnp.minimum(lowest, now), jnp.maximum(highest, now)]),
            run.forbidden,
            run.pending + strain,
            jnp.maximum(run.strain, strain * (tilt.stride.astype(dtype) / length.astype(dtype))),
            jnp.minimum(run.overlap, overlap),
            worst(run.status, flag(Status.BREAKDOWN, broken)),
        )

    def run_segment(carry: tuple[_Run, Cloud], edge: Array) -> tuple[tuple[_Run, Cloud], Array]:
        run = while_loop(lambda run: run.bin < edge, lambda run: step(run, edge), carry[0], longest)
        cloud, keep = run.cloud, edge == edges[halfway(edges)]
        middle = jax.tree.map(lambda new, old: jnp.where(keep, new, old), cloud, carry[1])
        return (run, middle), observe(cloud, tilt.threshold)

    zero, zeros = jnp.zeros((), dtype), jnp.zeros(lanes, dtype)
    run = _Run(
        jnp.zeros((), jnp.int32),
        tuple(stepper.start(lanes) for stepper in steppers),
        LogSum(zeros, zeros),
        jnp.full((2, lanes), -np.log(lanes), dtype),
        zeros + chance_of_h1(tilt.s),
        jnp.zeros((2, lanes), dtype),
        jnp.full(2, -jnp.inf, dtype),
        zero,
        zero,
        jnp.int32(lanes),
        jnp.int32(Status.OK),
    )
    (run, middle), sides = jax.lax.scan(run_segment, (run, run.cloud), edges)
    reviews = (each.review(state, False) for each, state in zip(steppers, run.states, strict=True))
    status = worst(run.status, jnp.max(worst(*reviews)))
    return Population(run.cloud, middle, sides, run.strain, run.overlap, status)
