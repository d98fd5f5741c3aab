"""The checks of a binned record."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from qhtjax.inference.diagnostics import checks
from qhtjax.inference.diagnostics.ranks import Ranks, Series, rank_bins, series_of
from qhtjax.inference.diagnostics.result import Check
from qhtjax.inference.diagnostics.statistics import normal_scores
from qhtjax.inference.replay import plan_run
from qhtjax.models.interface import AbstractModel
from qhtjax.records.record import Record

MOST_VALUES = 2**25  # bins times members times series

_NAMES = {
    "current": "current {}",
    "counts": "counter {}",
    "outcomes": "outcomes",
    "outcome": "outcome {}",
    "pair": "currents {} and {}",
    "merged": "all counters",
}


def most_bins(model: AbstractModel) -> int:
    """How many bins, over all members of a batch, can be checked in one call."""
    return MOST_VALUES // len(series_of(model))


def examine_bins(
    model: AbstractModel,
    record: Record,
    key: Array,
    random: np.random.Generator,
    solver: Any,
    progress: bool,
) -> dict[str, Any]:
    """The fields of a `Diagnosis`, but for its verdict."""
    if (size := math.prod(record.batch_shape) * record.bins) > most_bins(model):
        raise ValueError(
            f"The record has {size:,} bins, and the limit for this model is {most_bins(model):,}. "
            "Check a part of it, such as `record.window(0, 10**6)` or `record[:1000]`."
        )
    if record.observed is not None and not record.observed.any():
        raise ValueError("The record has nothing but gaps, so there is nothing to check.")
    run = plan_run([model], record, solver=solver, throw=True, draws=True, partial=True)
    series = series_of(model)
    ranks, logs = rank_bins(run, series, key, progress)
    forbidden = np.isneginf(logs)
    used = forbidden.cumsum(1) == forbidden  # up to the first bin that the model forbids
    if record.observed is not None:
        used &= np.reshape(record.observed, used.shape)

    def by_bin(values: np.ndarray) -> np.ndarray:
        laid_out = np.full(used.shape, np.nan, np.float32)
        laid_out[used] = values
        return laid_out.reshape(*record.batch_shape, record.bins)

    found: list[Check] = []
    fields: dict[str, Any] = {"residuals": {}, "innovations": {}, "intervals": {}}
    surprises = -logs[used].astype(float)
    for index, each in enumerate(series):
        name = _NAMES[each.kind].format(*each.columns)
        own = jax.tree.map(lambda leaf, k=index: leaf[..., k][used].astype(float), ranks)
        uniforms, intervals = checks.quantiles(own, random), None
        if each.kind in ("counts", "merged", "outcome"):
            intervals = checks.rescaled(own, uniforms, random)
            fields["intervals"][name] = intervals[:-1]
        if each.kind in ("current", "counts", "outcomes"):
            fields["residuals"][name] = by_bin(normal_scores(uniforms))
            fields["innovations"][name] = by_bin(checks.innovations(own))
            surprises += _wide(each, own, logs.dtype)
        found += _checks(each, name, own, uniforms, intervals, record.dt, random)
    times = record.start + (np.arange(record.bins) + 0.5) * record.dt
    member, bin = divmod(np.flatnonzero(used)[surprises.argmax()], record.bins)
    where = f"bin {bin:,}" + (f" of trial {member:,}" if record.batch_shape else "")
    found.append(checks.outlier(surprises, where))
    unit = "outcomes" if model.alternatives else "bins"
    return fields | {"checks": tuple(found), "size": len(surprises), "unit": unit, "times": times}


def _checks(
    series: Series,
    name: str,
    ranks: Ranks,
    uniforms: np.ndarray,
    intervals: np.ndarray | None,
    dt: float,
    random: np.random.Generator,
) -> Iterator[Check]:
    if not ranks.variance.any() and (ranks.value == ranks.mean).all():
        return  # all is as surely predicted, and only the breaking of ties would be tested
    kind = series.kind
    if kind == "pair":
        yield checks.correlation(name, ranks, uniforms)
    if kind in ("current", "outcomes"):
        yield checks.mean(name, ranks, uniforms)
    if kind in ("current", "counts", "outcomes"):
        yield from checks.spread(name, ranks, uniforms, dt)
    if kind == "current":
        yield from checks.shape(name, uniforms, dt)
    if intervals is not None:
        if kind != "merged":
            yield checks.binned_rate(name, ranks, intervals, random)
        yield from checks.waits(name, intervals, random)


def _wide(series: Series, ranks: Ranks, dtype: Any) -> np.ndarray:
    """The log of a heavy-tailed likelihood for each bin, in the terms of `log_likelihood`."""
    if series.kind != "current":
        return -np.log((ranks.value + 1) * (ranks.value + 2))
    width, energy = np.sqrt(ranks.variance), ranks.value**2 / 2
    cauchy = np.log(width / np.pi) - 2 * np.log(np.hypot(width, ranks.value - ranks.mean))
    rounding = 16 * np.finfo(dtype).eps * (energy + ranks.mean**2 / 2)  # of the model's likelihood
    return cauchy + energy + math.log(2 * math.pi) / 2 - rounding
