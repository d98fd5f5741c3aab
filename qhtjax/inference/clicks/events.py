"""Time tags as events: clicks, counters that wake from dead time, and times to save at."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from qhtjax.records.clicks import NO_CLICK
from qhtjax.records.tags import TimeTags
from qhtjax.records.ticks import Ticks
from qhtjax.tracing import array_module

MOST_BLIND = 10  # counters that have a dead time


class Events(NamedTuple):
    """`(members, events)` arrays. Events that are all zero do nothing.

    Attributes:
        gap: Since the last event.
        pattern: Which counters are blind in that gap, as a row of `Timeline.dead`.
        click: The counter that then clicks, counted from 1, or 0.
    """

    gap: Ticks
    pattern: Any
    click: Any


class Timeline(NamedTuple):
    """The events of a flattened batch. The first is its start.

    Attributes:
        dead: `(patterns, counters)`, 1 where a counter is blind.
        clicks: `(members, clicks)`, which event each click is.
        marks: `(members, marks)`, the same for the times asked for.
        end: `(members, 1)`, the same for the end of the record.
    """

    tags: TimeTags
    events: Events
    dead: np.ndarray
    clicks: Any
    marks: Any
    end: Any

    @classmethod
    def of(cls, tags: TimeTags, marks: Ticks | None = None) -> "Timeline":
        xp, members = array_module(tags, marks), math.prod(tags.batch_shape)
        stamps, channels, earlier = jax.tree.map(
            lambda leaf: xp.asarray(leaf).reshape(members, leaf.shape[-1]),
            (tags.stamps, tags.channels, tags.earlier),
        )
        start, end = Ticks.of([[0]]), Ticks.of([[tags.length]])
        asked = Ticks.of([[]]) if marks is None else jax.tree.map(lambda x: x[None], marks)
        bits, dead = _patterns(tags)
        blinding = xp.asarray(bits)[channels + 1]

        # Each part is (time, change of pattern, click). At equal times they keep this order.
        parts = [(start, 0, 0)]
        if bits.any():
            wakes, woken = _wakes(tags, earlier, stamps, channels)
            carried = xp.where(start.below(wakes), bits[None, 1:], 0)
            parts = [
                (start, carried.sum(1, keepdims=True), 0),
                (_where(carried > 0, wakes, start), -carried, 0),
                (woken, -blinding, 0),
            ]
        parts += [(stamps, blinding, channels - NO_CLICK), (asked, 0, 0), (end, 0, 0)]
        sizes = [time.low.shape[1] for time, *_ in parts]
        times, changes, clicks = jax.tree.map(lambda *x: _joined(xp, x, members, sizes), *parts)

        keys = (times.whole,) if xp is np else (times.low, times.high)
        order = xp.lexsort(keys, axis=1)
        times, changes, clicks = jax.tree.map(
            lambda x: xp.take_along_axis(x, order, 1), (times, changes, clicks)
        )
        times = _where(end.below(times), end, times)
        previous = jax.tree.map(lambda x: xp.concatenate([x[:, :1], x[:, :-1]], 1), times)
        events = Events(times.minus(previous), changes.cumsum(1, np.int32) - changes, clicks)
        places = xp.split(xp.argsort(order, 1, stable=True), np.cumsum(sizes)[:-1].tolist(), 1)
        return cls(tags, events, dead, *places[-3:])

    def live(self, places: Any, *, after: bool) -> Any:
        """`(members, places, counters)`: which counters see, before or after these events."""
        xp, pattern = array_module(self.events, places), self.events.pattern
        places = xp.minimum(places + int(after), pattern.shape[1] - 1)
        return xp.asarray(self.dead == 0)[xp.take_along_axis(pattern, places, 1)]


def _wakes(tags: TimeTags, earlier: Ticks, stamps: Ticks, channels: Any) -> tuple[Ticks, Ticks]:
    """When the dead time of each earlier click and each click ends: at the latest, at the next."""
    xp, count = array_module(earlier, stamps, channels), tags.counters
    own = xp.broadcast_to(np.arange(count, dtype=np.int32), (len(channels), count))
    channels, stamps = jax.tree.map(
        lambda *x: xp.concatenate(x, 1), (own, earlier), (channels, stamps)
    )
    order = xp.argsort(channels, 1, stable=True)
    channels, stamps = jax.tree.map(lambda x: xp.take_along_axis(x, order, 1), (channels, stamps))
    waits = Ticks.of(np.r_[0, np.maximum(tags.dead_ticks - tags.slack, 1)])
    wakes = stamps.plus(jax.tree.map(lambda x: xp.asarray(x)[channels + 1], waits))
    following = jax.tree.map(lambda x: xp.roll(x, -1, 1), stamps)
    same = xp.diff(channels, axis=1, append=np.int32(count)) == 0
    wakes, back = _where(same & following.below(wakes), following, wakes), xp.argsort(order, 1)
    first, rest = (
        jax.tree.map(lambda x, at=at: xp.take_along_axis(x, at, 1), wakes)
        for at in (back[:, :count], back[:, count:])
    )
    return first, rest


def _patterns(tags: TimeTags) -> tuple[np.ndarray, np.ndarray]:
    """The bit that each `click` sets in a pattern, and each pattern's blind counters."""
    blind = np.flatnonzero(tags.dead_ticks)
    if len(blind) > MOST_BLIND:
        raise ValueError(
            f"At most {MOST_BLIND} counters can have a dead time, not {len(blind)}. `select` fewer."
        )
    bits = np.zeros(tags.counters + 1, np.int32)
    bits[blind + 1] = 1 << np.arange(len(blind))
    return bits, np.arange(2 ** len(blind))[:, None] & bits[None, 1:] > 0


def _joined(xp: Any, parts: tuple, members: int, sizes: list[int]) -> Any:
    pairs = zip(parts, sizes, strict=True)
    return xp.concatenate(
        [xp.broadcast_to(xp.asarray(x, np.int32), (members, n)) for x, n in pairs], 1
    )


def _where(chosen: Any, first: Ticks, second: Ticks) -> Ticks:
    return jax.tree.map(lambda x, y: array_module(chosen).where(chosen, x, y), first, second)
