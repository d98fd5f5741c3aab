"""The project's own format: a NumPy archive with a name and a version."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qhtjax.records.atomic import atomic_file, check_target
from qhtjax.records.files.arrays import Variable
from qhtjax.records.files.options import LAYOUT, Options
from qhtjax.records.files.table import Binned, check_size
from qhtjax.records.record import Record
from qhtjax.records.tags import TimeTags
from qhtjax.status import python_number
from qhtjax.tracing import is_concrete

VERSION = 1
MARK = "qhtjax_version"

_PARTS = "increments", "counts", "outcomes"
_SUBJECT = "a file from `write_record`, which describes itself"


def write_record(
    path: str | os.PathLike, record: Record | TimeTags, *, overwrite: bool = False
) -> None:
    """Save a record as a `.npz` file, which `read_record` reads back with no options.

    The file appears whole or not at all. One that exists is replaced only with `overwrite`.

    >>> import tempfile, qhtjax as qht
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     qht.write_record(f"{folder}/run.npz", qht.Record(dt=0.5, counts=[0, 2]))
    ...     qht.read_record(f"{folder}/run.npz").duration
    1.0
    """
    check_destination(path, overwrite=overwrite)
    if not isinstance(record, Record | TimeTags) or not is_concrete(record):
        raise ValueError("`record` must be a `Record` or `TimeTags`, written outside `jit`.")
    if isinstance(record, TimeTags):
        names: tuple[str, ...] = "ticks", "channels", "duration", "resolution", "start", "dead_time"
        fields = {name: getattr(record, name) for name in names} | {"earlier": record.earlier.whole}
    else:
        names = "dt", "start", *_PARTS, "gaps", "lengths"
        fields = {name: getattr(record, name) for name in names}
        if np.any(record.status()):
            raise ValueError("The record holds values that no detector gives, such as NaN.")
    arrays: Any = {name: np.asarray(x, order="C") for name, x in fields.items() if x is not None}
    with atomic_file(path, overwrite=overwrite) as file:
        np.savez(file, **{MARK: np.array(VERSION)} | arrays)


def check_destination(path: str | os.PathLike, *, overwrite: bool) -> None:
    if Path(path).suffix.lower() != ".npz":
        raise ValueError(f"Records are written as NumPy archives, so {path} must end in .npz.")
    check_target(path, overwrite=overwrite)


def check_native(variables: Mapping[str, Variable], options: Options) -> None:
    version = _field(variables, MARK)
    if version.shape or version != VERSION:
        raise ValueError(
            f"It has version {version} of the format, and this release reads version {VERSION}. "
            "Upgrade qhtjax."
        )
    options.refuse(_SUBJECT, *LAYOUT, "time_unit", "start", "duration", "calibration", "gaps")
    if options.values not in (None, "tags" if "ticks" in variables else "increments"):
        options.refuse(_SUBJECT, "values")


def native_tags(variables: Mapping[str, Variable], options: Options) -> TimeTags:
    names = "channels", "duration", "resolution", "start", "dead_time", "earlier"
    fields: dict[str, Any] = {name: _field(variables, name) for name in names}
    tags = TimeTags(times=_field(variables, "ticks"), counters=fields["dead_time"].size, **fields)
    return tags.select(options.columns) if options.columns else tags


def native_binned(variables: Mapping[str, Variable], options: Options) -> Binned:
    options.refuse(_SUBJECT, "columns")
    parts = {name: variables[name] for name in _PARTS if name in variables}
    shapes = {x.shape[:-1] for x in parts.values()}
    if "gaps" in variables:
        shapes.add(variables["gaps"].shape)
    if len(shapes) != 1 or not parts or not (shape := shapes.pop()) or 0 in shape:
        raise ValueError("Its arrays are missing, or not all of the shape (..., bins, channels).")
    dt = python_number(_field(variables, "dt"), "dt")
    start = python_number(_field(variables, "start"), "start", positive=False)
    if options.dt is not None and not math.isclose(options.dt, dt, rel_tol=1e-6):
        raise ValueError(f"It has dt={dt:g}, not {options.dt:g}. Leave `dt` out.")
    width = math.prod(shape[:-1]) * sum(x.shape[-1] for x in parts.values())
    lengths = _field(variables, "lengths") if "lengths" in variables else None
    if lengths is not None and not ((lengths >= 0) & (lengths <= shape[-1])).all():
        raise ValueError(f"Its `lengths` must be from 0 to its {shape[-1]} bins.")

    def records(dt: float, bins: int | None) -> Iterator[Record]:
        size = min(bins or shape[-1], shape[-1])
        check_size(width * size)
        for first in range(0, shape[-1], size):
            index = *(slice(None) for _ in shape[:-1]), slice(first, first + size)
            fields = {name: x.read((*index, slice(None))) for name, x in parts.items()}
            if "gaps" in variables:
                fields["gaps"] = variables["gaps"].read(index)
            if lengths is not None:
                fields["lengths"] = np.clip(lengths - first, 0, min(size, shape[-1] - first))
            yield Record(dt=dt, start=start + first * dt, **fields)

    return Binned(lambda: dt, records, shape[-1], width)


def _field(variables: Mapping[str, Variable], name: str) -> np.ndarray:
    if name not in variables or variables[name].dtype.kind not in "iuf":
        raise ValueError(f"It lacks the numbers {name!r}, which its format requires.")
    return variables[name].whole()
