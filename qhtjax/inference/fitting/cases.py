"""Pairing what `build` gives with the records that it describes."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from qhtjax.models.interface import AbstractModel, check_testable
from qhtjax.records.calibration import Calibration
from qhtjax.records.record import Record
from qhtjax.records.tags import TimeTags


class Case(NamedTuple):
    """A model, its record in unit noise, and what the calibration adds to ln L."""

    model: AbstractModel
    record: Record | TimeTags
    baseline: Any


def check_build(build: Any) -> None:
    if not callable(build):
        raise ValueError("`build` must be a function that takes parameters and gives a model.")


def as_list(record: Any) -> list:
    """A user's `record` argument."""
    records = list(record) if isinstance(record, list | tuple) else [record]
    if not records or not all(isinstance(x, Record | TimeTags | Mapping) for x in records):
        raise ValueError(
            "`record` must be a `qht.Record`, `qht.TimeTags`, a dict of raw values such as "
            "`dict(dt=..., samples=...)`, or a list of one or more of these."
        )
    return records


def batched(records: list) -> list:
    """The records with like ones stacked, since each shape is compiled and run on its own."""
    groups = collections.defaultdict(list)
    for number, x in enumerate(records):
        single = isinstance(x, Record) and not x.batch_shape
        size = x.bins.bit_length() // 2 if single else None  # so that padding is at most fourfold
        groups[(x.dt, x.start, x.channels, size) if single else number].append(x)
    return [x for each in groups.values() for x in ([Record.stack(each)] if each[2:] else each)]


def pair_up(built: Any, records: list) -> list[Case]:
    each = built if isinstance(built, list) else [built] * len(records)
    if len(each) != len(records):
        raise ValueError(
            f"`build` gave a list of {len(each)} models for {len(records)} record(s). Give one "
            "model, or one for each record of a list."
        )
    return [_case(*pair) for pair in zip(each, records, strict=True)]


def _case(built: Any, record: Any) -> Case:
    if not isinstance(built, tuple):
        if isinstance(record, Mapping):
            raise ValueError("For raw values, `build` must give `(model, calibration)`.")
        return Case(in_double_precision(built), record, 0.0)
    if len(built) != 2 or not isinstance(built[1], Calibration):
        raise ValueError(
            "`build` must give one model or `(model, calibration)`. From a scenario's pair, "
            "choose one."
        )
    model, calibration = built
    record = calibration.record(**_raw(record))
    return Case(in_double_precision(model), record, calibration.log_density(record))


def _raw(record: Any) -> Mapping:
    """The arguments of `Calibration.record`."""
    if isinstance(record, Mapping):
        if "dt" not in record:
            raise ValueError("Raw values need `dt`: give `dict(dt=..., samples=...)`.")
        return record
    if getattr(record, "increments", None) is None:
        raise ValueError("Only currents are calibrated, and this record has none.")
    names = "dt", "increments", "counts", "start", "gaps", "lengths"
    return {name: value for name in names if (value := getattr(record, name)) is not None}


def in_double_precision(model: Any) -> AbstractModel:
    """A model that was built from float32 arrays would be run in float32."""
    check_testable(model)
    if model.dtype == np.float64:
        return model

    def widen(leaf: Any) -> Any:
        inexact = eqx.is_inexact_array(leaf)
        return leaf.astype(np.promote_types(leaf.dtype, float)) if inexact else leaf

    return jax.tree.map(widen, model)
