"""The checks of time tags: when the clicks came, and on which counters."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tqdm

from qhtjax.inference.clicks.filtering import check_tags
from qhtjax.inference.clicks.rescaling import rescale
from qhtjax.inference.diagnostics import checks, statistics
from qhtjax.inference.diagnostics.result import Check
from qhtjax.models.interface import AbstractModel
from qhtjax.records.tags import TimeTags

MOST_CLICKS = 2**25


def examine_tags(
    model: AbstractModel, tags: TimeTags, random: np.random.Generator, solver: Any, progress: bool
) -> dict[str, Any]:
    """The fields of a `Diagnosis`, but for its verdict."""
    check_tags([model], tags, solver)
    if (size := int(np.sum(tags.clicks))) > MOST_CLICKS:
        raise ValueError(
            f"The tags hold {size:,} clicks, and the limit is {MOST_CLICKS:,}. Check a part of "
            "them, with `tags.window(start, stop)`."
        )
    single = not tags.batch_shape
    shown = {"unit": " trials", "delay": 1, "leave": False, "disable": not progress or single}
    places = tqdm.tqdm(list(np.ndindex(tags.batch_shape)), **shown)
    members = (tags if single else tags[place] for place in places)
    parts = [_member(model, x, random, progress and single) for x in members]
    pieces, chances, channels, times = map(np.concatenate, zip(*parts, strict=True))
    # A trial's unfinished wait goes on in the next trial, which keeps it Exp(1).
    firsts = np.r_[0, np.flatnonzero(channels >= 0) + 1]
    intervals, clicked = np.add.reduceat(np.append(pieces, 0), firsts), channels >= 0
    chances, channels, times = chances[clicked], channels[clicked], times[clicked]

    name, size = "counter 0" if tags.counters == 1 else "all counters", len(channels)
    found = [checks.rate(name, intervals, size, intervals.sum(), random)]
    found += checks.waits(name, intervals, random)
    found += _counters(chances, channels, random) if tags.counters > 1 and size else []
    found.append(_outlier(intervals, chances[np.arange(size), channels], times))
    return {
        "checks": tuple(found),
        "size": size,
        "unit": "clicks",
        "residuals": {name: statistics.normal_scores(-np.expm1(-intervals[:-1]))},
        "innovations": {name: intervals[:-1] - 1},
        "intervals": {name: intervals[:-1]},
        "times": times,
    }


def _member(
    model: AbstractModel, tags: TimeTags, random: np.random.Generator, progress: bool
) -> tuple[np.ndarray, ...]:
    """For each click up to one that is forbidden, and then for the end as the channel -1."""
    found = rescale(model, tags, progress=progress)
    count = int(np.isfinite(found.rates).sum())
    rates, intervals = found.rates[:count], np.nan_to_num(found.intervals[: count + 1], nan=0)
    # A click lies anywhere in its tick, or else coarse ticks would show as steps.
    shifts = np.diff(random.random(count + 1))
    intervals[:-1] = np.abs(intervals[:-1] + rates * tags.resolution * shifts)
    chances = np.pad(found.chances[:count], ((0, 1), (0, 0)))
    return (
        intervals,
        chances,
        np.append(tags.channels[:count], -1),
        np.append(tags.times[:count], 0),
    )


def _counters(
    chances: np.ndarray, channels: np.ndarray, random: np.random.Generator
) -> Iterator[Check]:
    """Each counter's share of the clicks, and the order in which they take turns."""
    counters = chances.shape[1]
    for counter in [chances.sum(0).argmin()] if counters == 2 else range(counters):
        chance, own = np.clip(chances[:, counter], 0, 1), channels == counter
        quiet, split = 1 - chance, random.random(len(own))
        uniforms = np.where(own, quiet + split * chance, split * quiet)
        intervals = statistics.rescale_bins(uniforms, np.maximum(quiet, math.exp(-1)), random)
        check = checks.rate(f"counter {counter}", intervals, own.sum(), chance.sum(), random)
        yield checks.sharpened(check, own - chance, chance * quiet, 1)._replace(name="share")
    chosen = np.arange(len(channels)), channels
    uniforms = chances.cumsum(1)[chosen] - chances[chosen] * random.random(len(channels))
    scores = statistics.normal_scores(uniforms)
    yield checks.memory("all counters", "turns", scores, "successive clicks' counters")


def _outlier(intervals: np.ndarray, chances: np.ndarray, times: np.ndarray) -> Check:
    """A click that cannot be, or else the longest wait, as when a detector drops out."""
    if (chances <= 0).any():
        finding = f"the model rules out the click at {times[(chances <= 0).argmax()]:.9g}"
        return Check("record", "outlier", math.inf, 0.0, finding)
    longest, place = float(intervals.max()), intervals.argmax()
    where = f"the click at {times[place]:.9g}" if place < len(times) else "the end"
    finding = f"{longest:.3g} clicks were due in the wait before {where}"
    return Check("record", "outlier", longest, min(1, len(intervals) * math.exp(-longest)), finding)
