"""A record of clicks, each with its time and its channel."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from qhtjax.records import clicks
from qhtjax.records.clicks import LONG_AGO, NO_CLICK
from qhtjax.records.record import Record
from qhtjax.records.ticks import MOST_TICKS, Ticks, finest_resolution, to_ticks
from qhtjax.status import python_integer, python_number
from qhtjax.tracing import is_concrete

MOST_BINNED = 2**29  # counts that `bin` makes
_JITTER = 0.01  # of a dead time, by which a click may come early


class TimeTags(eqx.Module):
    """When the counters clicked, between `start` and `start + duration`.

    Times are held as exact ticks, so they lose nothing under JAX's 32-bit default.

    Args:
        times: `(..., clicks)`, in any order. Leading axes are a batch, and so is a list of lists
            of any lengths.
        channels: The counter of each click, from 0, or one for all. -1 marks padding.
        resolution: The length of a tick. With it, `times` are whole ticks since `start`.
        counters: How many there are. By default, up to the highest that clicked.
        dead_time: How long a counter is blind after each of its tags: one time, or one for each.
            A click in the last 1% of it is taken for jitter, and ends it.
        earlier: `(..., counters)`, each one's last click before `start`, given as `times` are.

    >>> tags = TimeTags(times=[150, 420, 430], channels=[0, 1, 0], duration=1e-9, resolution=1e-12)
    >>> tags.bin(0.25e-9).counts.T.tolist(), tags.window(0.4e-9).ticks.tolist()
    ([[1, 1, 0, 0], [0, 1, 0, 0]], [20, 30])
    """

    stamps: Ticks
    channels: Any
    earlier: Ticks
    duration: float = eqx.field(static=True)
    resolution: float = eqx.field(static=True)
    start: float = eqx.field(static=True)
    dead_time: tuple[float, ...] = eqx.field(static=True)

    def __init__(
        self,
        *,
        times: Any,
        channels: Any,
        duration: float,
        resolution: float | None = None,
        start: float = 0.0,
        counters: int | None = None,
        dead_time: Any = 0.0,
        earlier: Any = None,
    ) -> None:
        self.duration = python_number(duration, "duration")
        self.start = python_number(start, "start", positive=False)
        whole = resolution is not None
        self.resolution = python_number(
            resolution if whole else finest_resolution(self.duration), "resolution"
        )
        if not 1 <= self.length <= MOST_TICKS:
            raise ValueError(
                f"`duration` must be from 1 to 2⁶⁰ times the `resolution`, not "
                f"{self.duration / self.resolution:.3g}. Check that both use one unit of time."
            )
        times, channels = clicks.as_clicks(times, channels)
        least = max(int(channels.max(initial=0)), 0) + 1
        count = least if counters is None else python_integer(counters, "counters", least=least)
        self.dead_time = tuple(clicks.for_each_counter(dead_time, count, "dead_time").tolist())

        scale = self.start, self.resolution, whole
        ticks = clicks.count_ticks(np.where(channels == NO_CLICK, 0, times), *scale)
        self._check_range(ticks[channels != NO_CLICK])
        ticks, self.channels = clicks.in_order(ticks, channels, self.length)
        before = LONG_AGO if earlier is None else clicks.count_ticks(np.asarray(earlier), *scale)
        shape = (*ticks.shape[:-1], count)
        if np.shape(before) not in ((), (count,), shape) or np.any(before > 0):
            raise ValueError("`earlier` must hold a time before `start` for each channel.")
        self.stamps = Ticks.of(ticks)
        self.earlier = Ticks.of(np.broadcast_to(np.maximum(before, LONG_AGO), shape))

    def _check_range(self, ticks: np.ndarray) -> None:
        if ticks.size and (ticks.min() < 0 or ticks.max() > self.length + self.slack):
            first, last = (self.start + x * self.resolution for x in (ticks.min(), ticks.max()))
            raise ValueError(
                f"The clicks must lie between {self.start:.9g} and {self.start + self.duration:.9g}"
                f", but reach from {first:.9g} to {last:.9g} or beyond. Check `duration`, `start` "
                "and, if `times` are ticks, `resolution`."
            )

    def __check_init__(self) -> None:
        if 0 in self.batch_shape:
            raise ValueError("The batch is empty: it needs at least one record.")
        if min(self.dead_time) < 0:
            raise ValueError(f"`dead_time` must be at least 0, not {min(self.dead_time):g}.")
        for channel, dead in enumerate(self.dead_ticks):
            least = max(dead - math.ceil(_JITTER * dead), 1) - self.slack
            if dead and (gap := self._shortest_gap(channel)) < least:
                raise ValueError(
                    f"Channel {channel} clicks inside its dead time of "
                    f"{self.dead_time[channel]:.9g}: the shortest gap seen is "
                    f"{gap * self.resolution:.9g}. Give a dead time no longer than that."
                )

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.channels.shape[:-1]

    @property
    def counters(self) -> int:
        return len(self.dead_time)

    @property
    def clicks(self) -> Any:
        """How many clicks each member of the batch has."""
        return (self.channels != NO_CLICK).sum(-1)

    @property
    def length(self) -> int:
        """The duration in ticks."""
        return int(to_ticks(self.duration, self.resolution))

    @property
    def slack(self) -> int:
        """How many ticks the rounding of times in float64 can amount to."""
        rounding = 2 * math.ulp(abs(self.start) + self.duration) / self.resolution
        return int(min(rounding, self.length))

    @property
    def dead_ticks(self) -> np.ndarray:
        return np.minimum(to_ticks(self.dead_time, self.resolution), MOST_TICKS)

    @property
    def ticks(self) -> np.ndarray:
        """`(..., clicks)`, since `start`, in NumPy's int64. Padding lies at the end."""
        if not is_concrete(self):
            raise ValueError("Time tags can be cut, merged and binned only outside `jit`.")
        return self.stamps.whole

    @property
    def times(self) -> Any:
        """`(..., clicks)`, in float64 whatever JAX's precision, unless traced."""
        ticks = self.ticks if is_concrete(self) else self.stamps.as_float(float)
        return self.start + ticks * self.resolution

    def shortest_gaps(self) -> np.ndarray:
        """The least time between two clicks of each channel, which bounds its dead time."""
        gaps = np.array([self._shortest_gap(channel) for channel in range(self.counters)])
        return np.where(gaps > MOST_TICKS, np.inf, gaps * self.resolution)

    def __getitem__(self, index: Any) -> "TimeTags":
        """Select from the batch."""
        if not self.batch_shape:
            raise IndexError("This is one record, not a batch. Use `window` to select times.")
        index = (*(index if isinstance(index, tuple) else (index,)), slice(None))
        chosen = jax.tree.map(lambda leaf: leaf[index], self)
        return chosen._with() if is_concrete(chosen) else chosen

    def with_dead_time(self, dead_time: Any) -> "TimeTags":
        """The same clicks, from counters that are blind for this long after each."""
        return self._with(dead_time=dead_time)

    def window(self, start: float, stop: float | None = None) -> "TimeTags":
        """The clicks from the time `start` until before `stop`. Dead time carries over."""
        stop = self.start + self.duration if stop is None else stop
        edges = [python_number(*x, positive=False) for x in ((start, "start"), (stop, "stop"))]
        first, last = to_ticks(np.subtract(edges, self.start), self.resolution).tolist()
        return self._cut(self.ticks, self.earlier.whole, max(first, 0), min(last, self.length))

    def correct_delays(self, delays: Any) -> "TimeTags":
        """Move each channel's clicks earlier by its delay, and keep the span that all cover."""
        lags = to_ticks(clicks.for_each_counter(delays, self.counters, "delays"), self.resolution)
        first, last = max(-int(lags.min()), 0), self.length - max(int(lags.max()), 0)
        earlier = np.where(self.earlier.whole > LONG_AGO, self.earlier.whole - lags, LONG_AGO)
        return self._cut(self.ticks - lags[np.asarray(self.channels)], earlier, first, last)

    def select(self, channels: int | Sequence[int]) -> "TimeTags":
        """Only these channels, numbered from 0 in the order given."""
        kept = np.atleast_1d(channels).tolist()
        known = all(type(x) is int and 0 <= x < self.counters for x in kept)
        if not kept or not known or len(set(kept)) < len(kept):
            raise ValueError(f"Select different channels from 0 to {self.counters - 1}: {kept}.")
        numbers = np.full(self.counters + 1, NO_CLICK)
        numbers[kept] = range(len(kept))
        return self._with(
            channels=numbers[np.asarray(self.channels)],
            counters=len(kept),
            dead_time=np.take(self.dead_time, kept),
            earlier=self.earlier.whole[..., kept],
        )

    def merge(self) -> "TimeTags":
        """All clicks as those of one counter."""
        if self.counters > 1 and any(self.dead_time):
            raise ValueError(
                "Merged channels have no dead time of their own. Give the model a counter for "
                "each, or ignore the dead time with `.with_dead_time(0)`."
            )
        return self._with(
            channels=np.minimum(np.asarray(self.channels), 0),
            counters=1,
            dead_time=self.dead_time[0],
            earlier=self.earlier.whole.max(-1, keepdims=True),
        )

    def bin(self, dt: float) -> Record:
        """The counts in each whole bin of width `dt`. A `Record` knows no dead time."""
        dt, members = python_number(dt, "dt"), math.prod(self.batch_shape)
        ratio = self.duration / dt * (1 + 1e-12)
        if not 1 <= ratio <= MOST_BINNED / (members * self.counters):
            raise ValueError(
                f"`dt` cuts the record into {ratio:.3g} bins. It must give at least 1, and at most "
                f"{MOST_BINNED:,} counts in all. Change `dt`, or take a `window` first."
            )
        bins, width = int(ratio), dt / self.resolution
        if math.isclose(width, round(width), rel_tol=1e-15):
            width = round(width)  # so that a click on an edge is placed exactly
        places = (self.ticks // width).astype(np.int64).reshape(members, -1)
        if math.isclose(bins, ratio, rel_tol=2e-12):
            places = np.minimum(places, bins - 1)
        channels = np.asarray(self.channels).reshape(members, -1)
        counts = np.zeros((members, bins, self.counters), np.int32)
        seen = np.nonzero((channels != NO_CLICK) & (places < bins))
        np.add.at(counts, (seen[0], places[seen], channels[seen]), 1)
        return Record(dt=dt, counts=counts.reshape(*self.batch_shape, bins, -1), start=self.start)

    def _shortest_gap(self, channel: int) -> int:
        chosen = np.asarray(self.channels) == channel
        return clicks.shortest_gap(self.ticks, chosen, self.earlier.whole[..., channel])

    def _cut(self, ticks: np.ndarray, earlier: np.ndarray, first: int, last: int) -> "TimeTags":
        if first >= last:
            raise ValueError(
                f"Nothing is left of the record, which lasts from {self.start:.9g} to "
                f"{self.start + self.duration:.9g}. Check the unit of time."
            )
        channels = np.asarray(self.channels)
        latest = [
            ticks.max(-1, where=(channels == channel) & (ticks < first), initial=LONG_AGO)
            for channel in range(self.counters)
        ]
        earlier = np.maximum(earlier, np.stack(latest, -1))
        inside = (ticks >= first) & (ticks < last + (last == self.length))
        return self._with(
            times=ticks - first,
            channels=np.where(inside, channels, NO_CLICK),
            start=self.start + first * self.resolution,
            duration=(last - first) * self.resolution,
            earlier=np.where(earlier > LONG_AGO, earlier - first, LONG_AGO),
        )

    def _with(self, **changes: Any) -> "TimeTags":
        names = "channels", "duration", "resolution", "start", "counters", "dead_time"
        same: dict[str, Any] = {"times": self.ticks, "earlier": self.earlier.whole}
        return TimeTags(**same | {name: getattr(self, name) for name in names} | changes)
