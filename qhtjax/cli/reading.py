"""The options with which every command reads a record."""

import argparse
import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from qhtjax.models.interface import AbstractModel
from qhtjax.records.calibration import Calibration, rebin
from qhtjax.records.files import Pieces, read_array, read_pieces, read_record
from qhtjax.records.files.formats import holds_tags
from qhtjax.records.files.options import LAYOUT, Options
from qhtjax.records.record import Record
from qhtjax.records.tags import TimeTags

RECORD = "delimited text, or a .npy, .npz, .h5, .mat or .ptu file"
STREAMED_FROM = 2**26  # values

_LAYOUT = *LAYOUT, "columns"
_CALIBRATION = "gain", "offset", "noise_density", "iq_rotation", "reference", "reference_band"
_TAGS = "delays", "merge_channels", "dead_time"

# What the library's messages call these options.
_FLAGS = {x: f"--{x.replace('_', '-')}" for x in (*_LAYOUT, *_TAGS, "gain", "offset")}
_FLAGS |= {x: f"--{x.replace('_', '-')}" for x in ("dt", "values", "time_unit", "gaps", "rebin")}
_FLAGS |= {"start": "--start-time", "noise": "--noise-density", "rotation": "--iq-rotation"}
_FLAGS |= {"qht.rebin": "--rebin"}
_FLAGS |= {"band": "--reference-band", "calibration": "calibration (--gain or --reference)"}


def add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the record").add_argument
    add(
        "--values",
        choices=["samples", "increments", "tags"],
        help="whether currents are dY/dt, as volts are, or dY; or that each row is a click",
    )
    add(
        "--columns",
        type=_column,
        nargs="+",
        metavar="C",
        help="the channels, by name or counted from 0; for time tags, the detectors",
    )
    add("--time-column", type=_column, metavar="C", help="which may replace --dt; or none")
    add("--time-unit", type=float, metavar="T", help="the file's unit of time, in the model's")
    add("--start-time", type=float, metavar="T", help="when the record begins (default: 0)")
    add("--variable", nargs="+", metavar="NAME", help="the arrays to read, if there is a choice")
    add("--axes", nargs="+", metavar="AXIS", help="each of trials, bins or channels, in order")
    add("--gaps", action="store_true", help="take bins with NaN or empty cells as unobserved")
    add("--rebin", type=int, metavar="N", help="merge this many bins into one")
    add("--skip-rows", type=int, metavar="N", help="lines of text to ignore")
    add("--decimal", metavar="MARK", help="a point or a comma, if the text does not show which")
    add("--encoding", metavar="NAME", help="of text (default: UTF-8)")

    formula = "raw = offset + gain·exp(i·rotation)·(signal + noise), for all currents or for each"
    add = parser.add_argument_group("calibration", formula).add_argument
    numbers: dict[str, Any] = {"type": float, "nargs": "+", "metavar": "X"}
    add("--gain", **numbers, help="raw units for a unit of signal (default: 1)")
    add("--offset", **numbers, help="the raw value at zero signal (default: 0)")
    add("--noise-density", **numbers, help="two-sided, in units of the signal (default: 1)")
    add("--iq-rotation", **numbers, help="in radians (default: 0)")
    add(
        "--reference",
        type=Path,
        metavar="FILE",
        help="take offset and noise from this record of no signal, which has the same layout",
    )
    add(
        "--reference-band",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="the frequencies at which its noise is white",
    )

    add = parser.add_argument_group("time tags", "with --dt, they are binned").add_argument
    add("--delays", type=float, nargs="+", metavar="T", help="how late each channel is")
    add("--merge-channels", action="store_true", help="take all clicks as those of one counter")
    add("--dead-time", type=float, nargs="+", metavar="T", help="of all counters, or of each")


def _column(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else text


def read(options: argparse.Namespace, model: AbstractModel, *, pieces: bool = False) -> Any:
    """A `Record` or `TimeTags`. With `pieces`, a large binned record comes as `Pieces`."""
    logging.getLogger("ptufile").disabled = True  # a damaged file gets one line, and it is ours
    with _naming_flags():
        return _read(options, model, pieces)


@contextlib.contextmanager
def _naming_flags() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        flagged = re.sub(r"`([\w.]+)`", lambda x: _FLAGS.get(x[1], x[0]), str(error))
        raise ValueError(flagged) from error


class _Pieces(Pieces):
    def __iter__(self) -> Iterator[Record]:
        with _naming_flags():
            yield from super().__iter__()


def _read(options: argparse.Namespace, model: AbstractModel, pieces: bool) -> Any:
    path, layout = options.record, {name: getattr(options, name) for name in _LAYOUT}
    layout |= {"kinds": model.channel_kinds, "gaps": options.gaps}
    if options.time_column == "none":
        layout["time_column"] = False
    given = layout | {name: getattr(options, name) for name in ("values", "time_unit", "rebin")}
    given["start"] = options.start_time
    if holds_tags(path, Options(**given)):
        _refuse(options, _CALIBRATION, "time tags")
        return _corrected(read_record(path, **given), len(model.channel_kinds), options)
    _refuse(options, _TAGS, "a binned record")
    given |= {"dt": options.dt, "calibration": _calibration(options, layout)}
    if pieces and (streamed := _Pieces(path, None, Options(**given))).size > STREAMED_FROM:
        return streamed
    return read_record(path, **given)


def _refuse(options: argparse.Namespace, names: tuple[str, ...], subject: str) -> None:
    for name in names:
        if getattr(options, name):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {subject}.")


def shared_or_each(values: list[float]) -> Any:
    """One number stands for all channels."""
    return values[0] if len(values) == 1 else values


def _corrected(tags: TimeTags, counters: int, options: argparse.Namespace) -> Any:
    if options.delays:
        tags = tags.correct_delays(options.delays)
    if options.merge_channels:
        tags = tags.merge()
    if tags.counters != counters:
        raise ValueError(
            f"The tags have {tags.counters} channel(s), and the model {counters} counter(s). "
            "Choose the detectors with --columns, or join them with --merge-channels."
        )
    if options.dead_time:
        tags = tags.with_dead_time(shared_or_each(options.dead_time))
    if options.dt is None:
        return tags
    if any(tags.dead_time):
        raise ValueError("Bins know no dead time. Leave out --dt, or give --dead-time 0.")
    return tags.bin(options.dt)


def _calibration(options: argparse.Namespace, layout: dict[str, Any]) -> Calibration | None:
    found = options.gain, options.offset, options.noise_density, options.iq_rotation
    names = "gain", "offset", "noise", "rotation"
    given = {name: shared_or_each(x) for name, x in zip(names, found, strict=True) if x}
    if not options.reference:
        _refuse(options, ("reference_band",), "a record with no --reference")
        return Calibration(**given) if given else None
    if options.noise_density or set(map(abs, options.gain or ())) - {1}:
        raise ValueError(
            "--reference scales the record to unit noise, so it takes no --noise-density, and as "
            "--gain only a sign: 1 or -1."
        )
    times = {name: getattr(options, name) for name in ("dt", "time_unit", "values")}
    dt = read_pieces(options.record, **layout, **times).dt
    raw = read_array(options.reference, **layout, dt=dt, time_unit=options.time_unit)
    is_current = np.array(layout["kinds"]) == "current"
    if not is_current.any() or raw.shape[-1] * (1 + np.iscomplexobj(raw)) != len(is_current):
        raise ValueError("--reference must have the channels of the model, with some currents.")
    raw = raw if is_current.all() else raw[..., is_current]
    raw = raw / dt if options.values == "increments" else raw
    factor = options.rebin or 1  # its noise must be white in the bins that the model sees
    raw = rebin(raw, factor, drop_remainder=True)
    seen = Calibration.estimate(raw, dt=dt * factor, band=options.reference_band)
    # The noise was seen in raw units, before the rotation and the signs.
    turn = Calibration(**given | {"offset": 0}).signals(np.eye(is_current.sum()))
    return Calibration(**{"offset": seen.offset, "noise": turn.T @ seen.noise @ turn} | given)
