"""Time tags from a PicoQuant file, or from a table with a row for each click."""

import numbers
import re
from pathlib import Path
from typing import Any

import numpy as np

from qhtjax.records.files.options import LAYOUT, Options
from qhtjax.records.files.table import Table, check_size, damage_in, joined, listing, optional
from qhtjax.records.files.timing import time_column
from qhtjax.records.tags import TimeTags

_MOST_CHANNELS = 2**10
_PICOSECOND = 1e-12
_SYNC = -2
_TAG = 48  # bytes in an entry of a PTU header
_SPLIT = "Split the file."


def ptu_tags(path: Path, options: Options) -> TimeTags:
    """The photons of a T2 or T3 file. Markers and overflows are no clicks."""
    options.refuse("a PTU file", *LAYOUT, "start")
    ptufile, what = optional("ptufile", "ptu"), "PicoQuant PTU file"
    check_size(path.stat().st_size // 4, _SPLIT)
    with damage_in(what), path.open("rb") as handle, ptufile.PtuFile(handle) as file:
        handle.seek(file.record_offset - _TAG)
        if not handle.read(_TAG).startswith(b"Header_End"):
            raise ValueError("its header breaks off")
        stated = file.tags.get("TTResult_NumberOfRecords", 0)  # 0 if the run was interrupted
        words = np.fromfile(handle, "<u4")[: stated if stated > 0 else None]
        if len(words) < max(stated, 1):
            raise ValueError(f"it announces {stated:,} records and holds {len(words):,}")
        events = file.decode_records(words)
        ticks, channels = events["time"].astype(np.int64), events["channel"].astype(np.int16)
        resolution = file.global_resolution
        if not 0 < resolution < 1:
            raise ValueError(f"its resolution is {resolution:g} s")
        if file.is_t3:
            ticks = _t3_ticks(ticks, events["dtime"], resolution, file.tcspc_resolution)
            resolution = _PICOSECOND
        elif file.record_type != ptufile.PtuRecordType.PicoHarpT2:
            channels[words >> 25 == 0b1000000] = _SYNC  # ptufile adds these to channel 0
            if file.record_type != ptufile.PtuRecordType.HydraHarpT2:
                ticks = _t2_ticks(words)
        stopped = file.tags.get("TTResult_StopAfter", 0) * 1e-3 if stated > 0 else 0
    unit, clicked = options.time_unit or 1.0, channels != -1
    duration = options.duration or max(stopped, _span(ticks) * resolution) * unit
    timing = {"resolution": resolution * unit, "duration": duration}
    return _tags(ticks[clicked], channels[clicked], options, **timing)


def _t2_ticks(words: np.ndarray) -> np.ndarray:
    """One record may count many overflows, and ptufile loses the time of each 128 of them."""
    low = (words & (2**25 - 1)).astype(np.int64)
    overflows = words >> 25 == 0b1111111
    return (np.cumsum(overflows * np.maximum(low, 1)) << 25) + ~overflows * low


def _t3_ticks(syncs: np.ndarray, delays: np.ndarray, period: float, step: float) -> np.ndarray:
    """Picoseconds, with the whole part of the period in integers so that hours lose none."""
    whole, fraction = divmod(period / _PICOSECOND, 1)
    rest = syncs * fraction + delays * (step / _PICOSECOND)
    return syncs * int(whole) + np.rint(rest).astype(np.int64)


def table_tags(table: Table, options: Options) -> TimeTags:
    """A column of times and, if there are several detectors, one of channel numbers."""
    unit = options.time_unit
    if unit is None:
        raise ValueError(
            "Give `time_unit`, the unit of the tags in the model's unit of time, such as 1e-12."
        )
    if table.batch_shape:
        raise ValueError("A table of tags holds one record, with a row for each click.")
    time = time_column(table, options) or 0
    others = [k for k in range(len(table.labels)) if k != time and k not in table.notes]
    named = [k for k in others if re.search("ch|det", " ".join(table.labels[k]), re.IGNORECASE)]
    if len(named or others) > 1:
        raise ValueError(
            'Tags need a column of times and at most one other, or one named "channel".'
        )
    if table.doubt:
        raise ValueError(table.doubt)
    check_size(table.bins, _SPLIT)
    times, *rest = joined(list(table.blocks([time, *(named or others)], table.bins)))
    channels = rest[0] if rest else np.zeros(len(times), int)
    if np.iscomplexobj(times) or not np.isfinite(times).all() or not _is_whole(channels):
        raise ValueError("The times must be real and finite, and the channels whole numbers.")
    _check_digits(times)
    _check_rising(times, channels)
    first, last, start = times.min().item() * unit, times.max().item() * unit, options.start or 0.0
    if options.start is None and first > last - first and len(times) > 16:
        raise ValueError(f"The first click comes only at {first:.9g}. Give the record's `start`.")
    timing: dict[str, Any] = {"start": start, "duration": options.duration or last - start}
    if _is_whole(times):
        if max(abs(start / unit), abs(last / unit)) >= 2**63:
            raise ValueError("The times or `start` are beyond 2⁶³ ticks. Check `time_unit`.")
        times, timing["resolution"] = times.astype(np.int64) - round(start / unit), unit
        timing["duration"] = options.duration or _span(times) * unit
    else:
        times = times.astype(float) * unit
    return _tags(times, channels.astype(np.int64), options, **timing)


def _check_digits(times: np.ndarray) -> None:
    """Floats must hold whole ticks exactly, and other times to a hundredth of the mean wait."""
    if times.dtype.kind != "f":
        return
    finest = 1 if _is_whole(times) else 0.01 * (float(np.ptp(times)) or np.inf) / len(times)
    if (rounding := np.spacing(abs(times).max())) > finest:
        raise ValueError(
            f"As {times.dtype}, such large times have lost digits, and come in steps of "
            f"{rounding:g}. Save them as whole ticks, with no decimal point or exponent."
        )


def _check_rising(times: np.ndarray, channels: np.ndarray) -> None:
    """Sorting would hide a clock that starts again, and fold the record onto itself."""
    if (times[1:] >= times[:-1]).all():
        return
    rows = np.argsort(channels, kind="stable")
    falls = (times[rows[1:]] < times[rows[:-1]]) & (np.diff(channels[rows]) == 0)
    if falls.any():
        raise ValueError(
            f"Click {rows[1:][falls].min() + 1:,} is earlier than the one before on its channel, "
            "as when a clock overflows or a new run begins. Unwrap the times, or split the file. "
            "If only the rows are out of order, sort them."
        )


def _span(ticks: np.ndarray) -> int:
    """Until after the last tick, even when that is rounded to a float."""
    return int(ticks.max()) + 1 + (int(ticks.max()) >> 50)


def _is_whole(values: np.ndarray) -> bool:
    return not np.iscomplexobj(values) and bool(
        (np.isfinite(values) & (values == values.round())).all()
    )


def _tags(times: np.ndarray, channels: np.ndarray, options: Options, **timing: Any) -> TimeTags:
    """Channels keep their numbers, unless `columns` picks some and numbers them from 0."""
    present = np.unique(channels).tolist()
    known = listing("sync" if x == _SYNC else str(x) for x in present) or "none"
    if options.columns is None:
        if present and not 0 <= present[0] <= present[-1] < _MOST_CHANNELS:
            raise ValueError(f"Choose the detectors with `columns`. It has the channels {known}.")
        return TimeTags(times=times, channels=channels, **timing)
    picked = [_SYNC if x == "sync" else x for x in options.columns]
    valid = all(isinstance(x, numbers.Integral) for x in picked) and len(set(picked)) == len(picked)
    # A detector may be silent, but one in place of another is a miscount.
    silent, left_out = set(picked) - set(present), set(present) - set(picked) - {_SYNC}
    if not valid or not set(picked) & set(present) or (silent and left_out):
        raise ValueError(
            f"`columns` must be different channels, and those with clicks are {known}."
        )
    renumbered = np.select([channels == x for x in picked], range(len(picked)), -1)
    return TimeTags(times=times, channels=renumbered, counters=len(picked), **timing)
