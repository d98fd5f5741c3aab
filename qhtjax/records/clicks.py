"""Checking and arranging lists of clicks, in NumPy. Channel -1 pads a batch's shorter members."""

from typing import Any

import numpy as np

from qhtjax.records.ticks import MOST_TICKS, to_ticks
from qhtjax.tracing import as_numbers, is_concrete

NO_CLICK = -1
LONG_AGO = -MOST_TICKS - 1
MOST_COUNTERS = 4096


def as_clicks(times: Any, channels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Times and channels of one shape, from arrays or from a list for each member of a batch."""
    if not is_concrete(times, channels):
        raise ValueError("Build `qht.TimeTags` outside `jit`, and pass it in as an argument.")
    if isinstance(times, list | tuple) and times and np.ndim(times[0]) == 1:
        each = channels if hasattr(channels, "__len__") else [channels] * len(times)
        if len(each) != len(times):
            raise ValueError("`times` and `channels` must list the same number of records.")
        return _stacked([as_clicks(*pair) for pair in zip(times, each, strict=True)])
    times, channels = (
        np.asarray(as_numbers(*x)) for x in ((times, "`times`"), (channels, "`channels`"))
    )
    if not times.ndim or channels.shape not in ((), times.shape):
        raise ValueError(
            "`times` must have the shape (..., clicks), and `channels` that shape or none, but "
            f"they have {times.shape} and {channels.shape}."
        )
    if not _is_whole(channels) or ((channels < NO_CLICK) | (channels >= MOST_COUNTERS)).any():
        raise ValueError(f"`channels` must be whole numbers from 0 to {MOST_COUNTERS - 1:,}.")
    return times, np.broadcast_to(channels, times.shape).astype(np.int32)


def _stacked(members: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    shape = len(members), max(len(times) for times, _ in members)
    dtype = np.result_type(np.int8, *(times.dtype for times, _ in members if len(times)))
    all_times, all_channels = np.zeros(shape, dtype), np.full(shape, NO_CLICK, np.int32)
    for row, (times, channels) in enumerate(members):
        all_times[row, : len(times)], all_channels[row, : len(times)] = times, channels
    return all_times, all_channels


def _is_whole(values: np.ndarray) -> bool:
    kind = values.dtype.kind
    return kind in "iu" or kind == "f" and bool((values == np.rint(values)).all())


def count_ticks(times: np.ndarray, start: float, resolution: float, whole: bool) -> np.ndarray:
    """A user's times as int64 ticks since `start`, which they are already if `whole`."""
    if np.iscomplexobj(times) or np.isnan(times).any():
        raise ValueError("`times` must be real numbers, and none NaN.")
    if not whole:
        return to_ticks(times.astype(np.float64) - start, resolution)
    if not _is_whole(times):
        raise ValueError("With a `resolution`, `times` are whole ticks. Leave it out for others.")
    return to_ticks(times, 1.0) if times.dtype.kind == "f" else times.astype(np.int64)


def in_order(ticks: np.ndarray, channels: np.ndarray, end: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorted by time, with the padding last, at `end`, and no longer than it need be."""
    ticks = np.where(channels == NO_CLICK, end + 1, ticks)
    if (ticks[..., 1:] < ticks[..., :-1]).any():
        order = np.argsort(ticks, axis=-1, kind="stable")
        ticks, channels = (np.take_along_axis(x, order, -1) for x in (ticks, channels))
    most = (channels != NO_CLICK).sum(-1).max(initial=0)
    return np.minimum(ticks[..., :most], end), channels[..., :most]


def shortest_gap(ticks: np.ndarray, chosen: np.ndarray, earlier: np.ndarray) -> int:
    """The fewest ticks between two `chosen` clicks of a record, counting from an `earlier` one."""
    marked = np.concatenate([earlier[..., None], np.where(chosen, ticks, LONG_AGO)], -1)
    gaps = ticks - np.maximum.accumulate(marked, -1)[..., :-1]
    return int(gaps.min(where=chosen, initial=MOST_TICKS + 1))


def for_each_counter(values: Any, counters: int, name: str) -> np.ndarray:
    """A finite time for each counter, from one for all or a list."""
    if not is_concrete(values):
        raise ValueError(f"`{name}` must be Python numbers, not traced values: make it static.")
    values = np.asarray(as_numbers(values, f"`{name}`"))
    if values.shape not in ((), (1,), (counters,)) or np.iscomplexobj(values):
        raise ValueError(f"`{name}` must be one time, or one for each of {counters} channel(s).")
    if not np.isfinite(values).all():
        raise ValueError(f"`{name}` must be finite, not {values}.")
    return np.broadcast_to(values.astype(np.float64), (counters,))
