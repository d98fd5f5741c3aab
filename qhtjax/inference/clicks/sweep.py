"""Carrying a state through events, each a short product of matrices from a table.

One long record of a small model is cut into segments. Their matrices are multiplied out side by
side and then joined, which is far faster than one step after another.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.loop import LogSum
from qhtjax.engine.scans import counted_scan, recomputed
from qhtjax.inference.clicks.events import Events
from qhtjax.solvers.clicks.scaled import Scaled
from qhtjax.solvers.clicks.table import Digits, look_up
from qhtjax.tracing import array_module

_LN2_HEAD = 0.693359375  # has nine bits, so that its product with a power is exact
_LARGEST_SEGMENTED = 9  # coordinates
_LANES = 256


class Track(NamedTuple):
    """A `(size, columns, lanes)` state of trace 1, and the log of what was taken out of it."""

    state: Scaled
    log: LogSum

    def settled(self, trace: Array) -> "Track":
        """A trace that rounding has made negative changes sign. One that is zero gives -inf."""
        columns = trace if self.state.mantissa.shape[1] > 1 else trace[:1]
        state, size, power = self.state.divided_by_sum(jnp.outer(trace, columns))
        log = jnp.where(size == 0, -jnp.inf, jnp.log(jnp.abs(jnp.where(size == 0, 1, size))))
        rest = log + power * (math.log(2) - _LN2_HEAD)
        return Track(state, self.log.plus(power * _LN2_HEAD).plus(rest))

    def snapshot(self) -> "Snapshot":
        return Snapshot(self.state.plain[:, 0].T, self.log)


class Snapshot(NamedTuple):
    """`(..., size)` coordinates, and the log-likelihood so far."""

    coordinates: Any
    log: LogSum


class Layout(NamedTuple):
    """The events of one call, cut into `segments` of so many `steps`."""

    segments: int
    steps: int

    @classmethod
    def covering(cls, events: int, members: int, size: int) -> "Layout":
        """Rounded up, so that records of similar lengths share a compilation."""
        side = 1 << math.isqrt(events).bit_length() - 1
        segments = min(side, _LANES >> (members - 1).bit_length())
        if size > _LARGEST_SEGMENTED or events <= 256 or segments < 8:
            segments = 1
        steps = -(-events // segments)
        grain = max(1 << steps.bit_length() >> 4, 64)
        return cls(segments, -(-steps // grain) * grain)

    @property
    def events(self) -> int:
        return math.prod(self)


def start(initial: Array, members: int) -> Track:
    xp = array_module(initial)
    column = xp.broadcast_to(xp.asarray(initial)[:, None, None], (len(initial), 1, members))
    zeros: Any = np.zeros(members, initial.dtype)
    return Track(Scaled(column, xp.zeros_like(column), zeros), LogSum(zeros, zeros))


def sweep(
    table: Scaled,
    trace: Array,
    track: Track,
    events: Events,
    digits: Digits,
    layout: Layout,
    saves: tuple[str, ...],
) -> tuple[Track, dict[str, Snapshot]]:
    """The track after `events`, and the `(members, events)` snapshots "before" or "after" each."""
    members = len(events.click)
    lanes = members * layout.segments

    def step(track: Track, event: Events, saves: tuple[str, ...]) -> tuple[Track, dict]:
        gap = digits.rows_of(event.gap) + (event.pattern * digits.rows)[None]
        click = len(table.shift) - 1 - event.click

        def multiply(pair: tuple[Scaled, Scaled], rows: Array) -> tuple[Any, None]:
            return (pair[1], look_up(table, rows).times(pair[1])), None

        states = jax.lax.scan(multiply, (track.state,) * 2, jnp.concatenate([gap, click[None]]))[0]
        before, after = (Track(state, track.log).settled(trace) for state in states)
        found = {"before": before, "after": after}
        return after, {name: found[name].snapshot() for name in saves}

    def run(track: Track, saves: tuple[str, ...]) -> tuple[Track, dict]:
        body = recomputed(lambda _, track, event: step(track, event, saves))
        by_step = jax.tree.map(lambda leaf: leaf.reshape(lanes, layout.steps).T, events)
        return counted_scan(body, track, by_step, layout.steps)

    def flatten(leaf: Array) -> Array:
        return leaf.swapaxes(0, 1).reshape(members, layout.events, *leaf.shape[2:])

    end, starts = None, track
    if layout.segments > 1:
        ones = Scaled.identity(len(trace), lanes, trace.dtype)
        identity = Track(ones, LogSum(ones.shift, ones.shift))
        products = run(identity, ())[0]
        end, starts = _join(products, track, trace, layout.segments)
        if not saves:
            return end, {}
    last, saved = run(starts, saves)
    return end or last, jax.tree.map(flatten, saved)


def _join(products: Track, track: Track, trace: Array, segments: int) -> tuple[Track, Track]:
    """The track after all segments, and the one with which each lane starts."""

    def cross(track: Track, product: Track) -> tuple[Track, Track]:
        log = track.log.plus(product.log.rounded).plus(product.log.error)
        return Track(product.state.times(track.state), log).settled(trace), track

    def by_segment(leaf: Array) -> Array:
        return jnp.moveaxis(leaf.reshape(*leaf.shape[:-1], -1, segments), -1, 0)

    def by_lane(leaf: Array) -> Array:
        return jnp.moveaxis(leaf, 0, -1).reshape(*leaf.shape[1:-1], -1)

    end, starts = jax.lax.scan(cross, track, jax.tree.map(by_segment, products))
    return end, jax.tree.map(by_lane, starts)
