"""Which tests each kind of series gets, and their effect sizes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from qhtjax.inference.diagnostics import statistics
from qhtjax.inference.diagnostics.ranks import DRAWS, Ranks
from qhtjax.inference.diagnostics.result import Check
from qhtjax.inference.diagnostics.statistics import normal_scores

_FEWEST_INTERVALS = 10  # with fewer, where the record ends would bias their distribution
_MOST_SKEW = 0.1  # of a sum that is taken for normal


def quantiles(ranks: Ranks, random: np.random.Generator) -> np.ndarray:
    """Ranks spread at random over their ties, which makes them uniform on (0, 1)."""
    return (ranks.below + (ranks.equal + 1) * random.random(ranks.below.shape)) / (DRAWS + 1)


def innovations(ranks: Ranks) -> np.ndarray:
    """They are in units of the r.m.s. predicted spread, or of 1 where the model predicts none."""
    return (ranks.value - ranks.mean) / (math.sqrt(ranks.variance.mean()) or 1.0)


def mean(channel: str, ranks: Ranks, uniforms: np.ndarray) -> Check:
    value = float(innovations(ranks).mean())
    p_value = statistics.mean_test(normal_scores(uniforms))
    return Check(channel, "mean", value, p_value, f"off by {value:+.2g} standard deviations")


def correlation(channel: str, pair: Ranks, uniforms: np.ndarray) -> Check:
    value = float(innovations(pair).mean())
    p_value = statistics.mean_test(normal_scores(uniforms))
    return Check(channel, "correlation", value, p_value, f"{value:+.2g} beyond the predicted")


def spread(channel: str, ranks: Ranks, uniforms: np.ndarray, dt: float) -> Iterator[Check]:
    """The variance and the whiteness."""
    scores, errors = normal_scores(uniforms), innovations(ranks)
    errors = errors - errors.mean()
    ratio = max(float(np.mean(errors**2)) - 1 / DRAWS, 0.0)  # less the noise of the prediction
    finding = f"{ratio:.3g} times the predicted"
    yield Check(channel, "variance", ratio, statistics.variance_test(scores), finding)
    lagged = float(np.clip(errors[1:] @ errors[:-1] / len(errors) / ratio, -1, 1)) if ratio else 0.0
    band = statistics.whiteness_test(scores)
    finding = f"neighbours correlate at {lagged:+.2g}; {_power(band, dt)}"
    yield Check(channel, "whiteness", lagged, band.p_value, finding)


def shape(channel: str, uniforms: np.ndarray, dt: float) -> Iterator[Check]:
    """The distribution, and whether the size of the noise comes and goes."""
    distance, p_value = statistics.shape_test(uniforms)
    yield Check(channel, "shape", distance, p_value, f"quantiles off by up to {distance:.2g}")
    band = statistics.whiteness_test(normal_scores(np.abs(2 * uniforms - 1)))
    yield Check(channel, "steadiness", band.power, band.p_value, f"the noise's {_power(band, dt)}")


def _power(band: statistics.Band, dt: float) -> str:
    low, high = f"{band.low / dt:.3g}", f"{band.high / dt:.3g}"
    where = f"frequency {low}" if low == high else f"frequencies {low} to {high}"
    return f"power is {band.power:.3g} times the mean at {where}"


def rescaled(ranks: Ranks, uniforms: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The rescaled intervals of binned counts. A bin's rivals tell its chance of no click."""
    quiet = np.maximum(ranks.zeros + (ranks.value == 0), 1) / (DRAWS + 1)
    return statistics.rescale_bins(uniforms, quiet, random)


def binned_rate(
    channel: str, ranks: Ranks, intervals: np.ndarray, random: np.random.Generator
) -> Check:
    check = rate(channel, intervals, ranks.value.sum(), ranks.mean.sum(), random)
    # Given the values in a bin, the real one is any of them: these are its deviation and variance.
    excess = (ranks.value - ranks.mean) * DRAWS / (DRAWS + 1)
    variances = ranks.variance * (DRAWS - 1) / (DRAWS + 1) + excess**2 / DRAWS
    return sharpened(check, excess, variances, np.sqrt(DRAWS * variances))


def sharpened(rate: Check, excess: np.ndarray, variances: np.ndarray, reach: Any) -> Check:
    """Test the sum of the `excess` counts itself if it is near normal. None exceeds its `reach`."""
    if np.sum(variances * reach) >= _MOST_SKEW * variances.sum() ** 1.5:
        return rate
    return rate._replace(p_value=statistics.normal_test(excess.sum(), variances.sum()))


def rate(
    channel: str, intervals: np.ndarray, seen: float, predicted: float, random: np.random.Generator
) -> Check:
    """By the number of rescaled clicks, which is sound however few there are."""
    p_value = statistics.total_test(len(intervals) - 1, intervals.sum(), random)
    ratio = float(seen / predicted) if predicted else math.inf if seen else 1.0
    return Check(channel, "rate", ratio, p_value, f"{seen:,.0f} seen, {predicted:,.1f} predicted")


def waits(channel: str, intervals: np.ndarray, random: np.random.Generator) -> Iterator[Check]:
    """The time-rescaling test: `intervals` should be Exp(1), and independent."""
    if len(intervals) < _FEWEST_INTERVALS:
        return
    intervals = np.append(intervals[:-1], intervals[-1] + random.exponential())
    uniforms = -np.expm1(-intervals)
    distance, p_value = statistics.shape_test(uniforms)
    finding = f"quantiles of the rescaled waits off by up to {distance:.2g}"
    yield Check(channel, "intervals", distance, p_value, finding)
    scores = normal_scores(uniforms)
    ratio = float(scores.var())  # it shows a few waits too short, as from afterpulses, or too few
    finding = f"the waits' scores have {ratio:.3g} times the predicted variance"
    yield Check(channel, "bunching", ratio, statistics.variance_test(scores), finding)
    yield memory(channel, "memory", scores, "successive waits")


def memory(channel: str, name: str, scores: np.ndarray, what: str) -> Check:
    centred = scores - scores.mean()
    lagged = float(centred[1:] @ centred[:-1] / (centred @ centred or 1))
    p_value = statistics.whiteness_test(scores).p_value
    return Check(channel, name, lagged, p_value, f"{what} correlate at {lagged:+.2g}")


def outlier(surprises: np.ndarray, where: str) -> Check:
    """`surprises` are `ln q/p`, for the model's likelihood p and any wide distribution q.

    The mean of `q/p` is at most 1 under the model, so by Markov's inequality its inverse is a
    p-value. Ranks cannot tell a huge glitch from a small one, and this can.
    """
    worst = float(surprises.max())
    if worst == math.inf:
        return Check("record", "outlier", worst, 0.0, f"the model rules out {where}")
    evidence = worst + math.log(np.exp(surprises - worst).mean())
    finding = f"the most surprising is {where}"
    return Check("record", "outlier", worst, math.exp(-max(evidence, 0.0)), finding)
