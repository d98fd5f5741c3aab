"""Tests of scores that should be independent standard normals, and of rescaled clicks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft, special

_FEWEST_BANDS, _NARROWING = 4, 8  # of the widest bands of frequency, and from one width to the next


class Band(NamedTuple):
    """The band that departs most from a flat spectrum. Frequencies are in cycles a sample."""

    low: float
    high: float
    power: float  # over the mean of all frequencies
    p_value: float


def least_of(p_values: Sequence[float]) -> float:
    """One p-value for the least of several (Šidák): exact if they are independent."""
    return _any_of(min(p_values, default=1), len(p_values))


def _any_of(chance: float, tries: int) -> float:
    return 1.0 if chance >= 1 else -math.expm1(tries * math.log1p(-chance))


def _two_sided(below: float, above: float) -> float:
    return min(1.0, 2 * float(min(below, above)))


def normal_scores(uniforms: np.ndarray) -> np.ndarray:
    tiny = np.finfo(float).epsneg
    return special.ndtri(np.clip(uniforms, tiny, 1 - tiny))


def normal_test(total: float, variance: float) -> float:
    return math.erfc(abs(total) / math.sqrt(2 * variance))


def mean_test(scores: np.ndarray) -> float:
    return normal_test(scores.sum(), len(scores))


def variance_test(scores: np.ndarray) -> float:
    given = len(scores) - 1, len(scores) * scores.var()
    return _two_sided(special.chdtr(*given), special.chdtrc(*given)) if given[0] else 1.0


def shape_test(uniforms: np.ndarray) -> tuple[float, float]:
    """Kolmogorov's distance from the uniform distribution, and its p-value (Stephens's form)."""
    count, root = len(uniforms), math.sqrt(len(uniforms))
    distance = np.abs(np.sort(uniforms) - (np.arange(count) + 0.5) / count).max() + 0.5 / count
    return float(distance), float(special.kolmogorov(distance * (root + 0.12 + 0.11 / root)))


def periodogram(scores: np.ndarray) -> np.ndarray:
    """The power at `1/n`, `2/n`... cycles a sample: independent Exp(1) values for white noise."""
    return np.abs(fft.rfft(scores)[1 : (len(scores) + 1) // 2]) ** 2 / len(scores)


def whiteness_test(scores: np.ndarray) -> Band:
    """Search bands of all widths, so that a narrow line shows as well as a broad slope.

    A band's share of the power has a beta distribution, whatever the mean and the variance.
    """
    power = periodogram(scores)
    count, total = len(power), power.sum()
    if count < _FEWEST_BANDS:
        return Band(0.0, 0.5, 1.0, 1.0)
    found, bands = [], _FEWEST_BANDS
    while bands < count * _NARROWING:
        edges = np.linspace(0, count, min(bands, count) + 1).round().astype(int)
        widths = np.diff(edges)
        shares = np.add.reduceat(power, edges[:-1]) / total
        means = shares * count / widths
        sides = [(means.argmax(), special.betaincc)]
        if widths.min() >= _NARROWING:  # a narrower band has no dip that could be told
            sides.append((means.argmin(), special.betainc))
        for k, tail in sides:
            chance = _any_of(tail(widths[k], count - widths[k], shares[k]), len(widths))
            low, high = (edges[k : k + 2] + 0.5) / len(scores)
            found.append(Band(low, high, means[k], chance))
        bands *= _NARROWING
    worst = min(found, key=lambda band: (band.p_value, -abs(band.power - 1)))
    return worst._replace(p_value=least_of([band.p_value for band in found]))


def total_test(clicks: int, expected: float, random: np.random.Generator) -> float:
    """Of a Poisson count, whose own probability is split at random between the two tails."""
    if not expected:
        return float(not clicks)
    own = math.exp(special.xlogy(clicks, expected) - expected - math.lgamma(clicks + 1))
    fewer = special.pdtr(clicks - 1, expected) if clicks else 0.0
    split = random.random()
    return _two_sided(fewer + split * own, special.pdtrc(clicks, expected) + (1 - split) * own)


def rescale_bins(
    uniforms: np.ndarray, quiet: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Binned counts as the intervals of a Poisson process of rate 1, the last one unfinished.

    A bin with the chance `quiet` of no click lasts `-ln quiet`. Its count, given as a quantile,
    becomes the Poisson count with that quantile, and these clicks fall anywhere in the bin.
    """
    lengths = -np.log(quiet)
    edges = np.cumsum(lengths)
    times = []
    bins = np.flatnonzero(uniforms > quiet)
    while len(bins):
        times.append(edges[bins] - lengths[bins] * random.random(len(bins)))
        bins = bins[1 - uniforms[bins] < special.pdtrc(len(times), lengths[bins])]
    return np.diff(np.sort(np.concatenate([[0.0], *times, edges[-1:]])))
