"""The time loop: several filters absorb one record, which a proposal supplies bin by bin.

Bins come in blocks, after which states are normalised, and blocks in segments, after which an
observer takes what it wants to keep.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.noise import Words, block_noise
from qhtjax.engine.scans import MOST_KEPT, counted_scan, recomputed, scan
from qhtjax.engine.spread import spread
from qhtjax.models.interface import LONGEST_BLOCK, AbstractStepper
from qhtjax.solvers.bin_map import Outcome, either
from qhtjax.tracing import with_tangent


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How `bins` are cut into segments of `save_every`, and those into equal blocks.

    `differentiated` says that reverse mode is likely to follow, and changes only the speed.
    """

    bins: int
    save_every: int
    longest_block: int = LONGEST_BLOCK
    differentiated: bool = False

    def for_derivatives(self) -> "Schedule":
        return dataclasses.replace(self, differentiated=True)

    @property
    def block(self) -> int:
        """A length that divides a segment if a good one does, since padding costs a mask."""
        lengths = range(self.longest_block, 7, -1)
        fitting = sorted((n for n in lengths if self.save_every % n == 0), key=lambda n: n % 2)
        blocks = -(-self.save_every // self.longest_block)
        return fitting[0] if fitting else -(-self.save_every // blocks)

    @property
    def blocks(self) -> int:
        return -(-self.save_every // self.block)

    @property
    def segments(self) -> int:
        return -(-self.bins // self.save_every)

    @property
    def padded(self) -> bool:
        return self.segments * self.blocks * self.block != self.bins

    @property
    def even(self) -> bool:
        return self.block % 2 == 0 and self.save_every % 2 == 0

    @property
    def edges(self) -> np.ndarray:
        """The bin edges at which results are saved: the first, then each segment's last."""
        return np.minimum(np.arange(self.segments + 1) * self.save_every, self.bins)

    def bounds(self, segment: Any, block: Any) -> tuple[Array, Array]:
        """The first bin of a block, and the end of its segment."""
        start = segment * self.save_every
        return start + block * self.block, start + jnp.minimum(self.save_every, self.bins - start)

    def arrange(self, values: Array) -> Array:
        """`(bins, lanes)` to `(segments, blocks, block, lanes)`, padded with zeros."""
        values = jnp.pad(values, ((0, self.segments * self.save_every - self.bins), (0, 0)))
        values = values.reshape(self.segments, self.save_every, -1)
        values = jnp.pad(values, ((0, 0), (0, self.blocks * self.block - self.save_every), (0, 0)))
        return values.reshape(self.segments, self.blocks, self.block, -1)

    def flatten(self, values: Array) -> Array:
        """The inverse of `arrange`."""
        lanes = values.shape[-1]
        values = values.reshape(self.segments, -1, lanes)[:, : self.save_every]
        return values.reshape(-1, lanes)[: self.bins]


class LogSum(NamedTuple):
    """A sum of logs with its rounding error, so that float32 lasts over millions of bins."""

    rounded: Array
    error: Array

    def plus(self, term: Array) -> "LogSum":
        """The error is added back each time, so that it stays too small to lose digits itself."""
        rounded, lost = _exact_sum(self.rounded, term)
        return LogSum(*_exact_sum(rounded, self.error + lost))

    def minus(self, other: "LogSum") -> Array:
        return (self.rounded - other.rounded) + (self.error - other.error)

    @property
    def value(self) -> Array:
        return self.rounded + self.error


def _exact_sum(first: Array, second: Array) -> tuple[Array, Array]:
    """The rounded sum, which has the whole derivative, and what the rounding lost."""
    rounded = first + second
    added = rounded - first
    lost = (first - (rounded - added)) + (second - added)
    lost = jnp.where(jnp.abs(rounded) < jnp.inf, lost, 0.0)
    return rounded, with_tangent(jnp.asarray, jnp.zeros_like, lost)


class Track(NamedTuple):
    """One filter's state, and the log-likelihood of the bins so far."""

    state: Any
    log_likelihood: LogSum


Tracks = tuple[Track, ...]
Steppers = tuple[AbstractStepper, ...]


class AbstractProposal(eqx.Module):
    """Where the bins come from."""

    def supplies(self, schedule: Schedule) -> Any:
        """Arrays with the leading axes `(segments, blocks)`, which `block` gets slice by slice."""
        return None

    @abc.abstractmethod
    def block(self, steppers: Steppers, schedule: Schedule, first: Array, supplied: Any) -> Any:
        """What `outcome` needs for each bin of the block from `first`, along a first axis."""

    @abc.abstractmethod
    def outcome(
        self, steppers: Steppers, shared: Sequence, states: Sequence, given: Any
    ) -> Outcome: ...


class Replay(AbstractProposal):
    """The bins of a record, as `(bins, lanes)` arrays."""

    outcomes: Outcome

    def supplies(self, schedule: Schedule) -> Outcome:
        return jax.tree.map(schedule.arrange, self.outcomes)

    def block(self, steppers: Steppers, schedule: Schedule, first: Array, supplied: Any) -> Any:
        return supplied

    def outcome(
        self, steppers: Steppers, shared: Sequence, states: Sequence, given: Any
    ) -> Outcome:
        return given


class Draw(AbstractProposal):
    """Bins drawn by the first stepper, from each lane's own noise."""

    keys: Words

    def block(self, steppers: Steppers, schedule: Schedule, first: Array, supplied: Any) -> Any:
        shape, dtype = steppers[0].noise_shape, steppers[0].dtype
        return block_noise(self.keys, first, schedule.block, schedule.even, shape, dtype)

    def outcome(
        self, steppers: Steppers, shared: Sequence, states: Sequence, given: Any
    ) -> Outcome:
        return steppers[0].draw(shared[0], states[0], given)


def advance(
    steppers: Steppers,
    proposal: AbstractProposal,
    block: tuple,
    shared: Sequence,
    given: Any,
    valid: Any,
) -> tuple[tuple, Outcome]:
    """One bin. `block` holds each filter's state and its log-likelihood within the block.

    A bin that is not `valid` is padding and changes nothing; `None` means valid.
    """
    outcome = proposal.outcome(steppers, shared, [state for state, _ in block], given)
    after = []
    for stepper, common, (state, total) in zip(steppers, shared, block, strict=True):
        state, log = stepper.absorb(common, state, outcome)
        after.append((state, total + log))
    if valid is None:
        return tuple(after), outcome
    return either(valid, tuple(after), block), outcome


def open_block(tracks: Tracks) -> tuple:
    return tuple((track.state, jnp.zeros_like(track.log_likelihood.rounded)) for track in tracks)


def close_block(steppers: Steppers, tracks: Tracks, block: tuple) -> Tracks:
    closed = []
    for stepper, track, (state, total) in zip(steppers, tracks, block, strict=True):
        state, log = stepper.settle(state)
        closed.append(Track(state, track.log_likelihood.plus(total).plus(log)))
    return tuple(closed)


def sweep(
    steppers: Steppers,
    tracks: Tracks,
    schedule: Schedule,
    proposal: AbstractProposal,
    observe: Callable[[Tracks, Array], Any],
    keep_outcomes: bool = False,
) -> tuple[Tracks, Any, Outcome | None]:
    """Run all bins.

    Returns the final tracks, what `observe(tracks, edge)` gave at each of `schedule.edges` along a
    first axis, and if asked the outcomes as `(bins, lanes)` arrays.
    """

    lanes = len(tracks[0].log_likelihood.rounded)
    stepping = tuple(spread(each, lanes) if schedule.differentiated else each for each in steppers)
    joins = schedule.block > 2

    def run_bin(block: tuple, inputs: Any) -> tuple[tuple, Any]:
        last, *rest = inputs
        within = tuple(each.within_block(last) for each in stepping) if joins else stepping
        block, outcome = advance(within, proposal, block, *rest)
        return block, outcome if keep_outcomes else None

    def run_block(
        segment: Array, index: Array, tracks: Tracks, supplied: Any
    ) -> tuple[Tracks, Any]:
        first, stop = schedule.bounds(segment, index)
        bins = first + jnp.arange(schedule.block, dtype=jnp.int32)
        shared = [stepper.prepare(jnp.minimum(bins, stop - 1)) for stepper in steppers]
        given = proposal.block(steppers, schedule, first, supplied)
        block = open_block(tracks)
        if joins:
            begun = tuple((x.begin_block(y[0]), y[1]) for x, y in zip(stepping, block, strict=True))
            block = either(first < stop, begun, block) if schedule.padded else begun
        last = bins + 1 == jnp.minimum(first + schedule.block, stop)
        each_bin = last, shared, given, bins < stop if schedule.padded else None
        block, outcomes = scan(run_bin, block, each_bin, schedule.block)
        return close_block(steppers, tracks, block), outcomes

    def run_segment(segment: Array, tracks: Tracks, supplied: Any) -> tuple[Tracks, Any]:
        # Reverse mode keeps one state a block, and recomputes the bins in between.
        step = recomputed(functools.partial(run_block, segment), keep=True)
        tracks, outcomes = counted_scan(step, tracks, supplied, schedule.blocks)
        return tracks, (observe(tracks, schedule.bounds(segment, 0)[1]), outcomes)

    initial = observe(tracks, jnp.zeros((), jnp.int32))
    supplied = proposal.supplies(schedule)
    nested = min(schedule.segments, schedule.blocks) > 1
    many = nested and schedule.segments * schedule.blocks > MOST_KEPT
    each_segment = recomputed(run_segment) if many else run_segment
    tracks, (seen, outcomes) = counted_scan(each_segment, tracks, supplied, schedule.segments)
    seen = jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), initial, seen)
    return tracks, seen, jax.tree.map(schedule.flatten, outcomes)
