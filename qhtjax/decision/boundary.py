"""The records that a change of parameter moves across a threshold, from those nearest to it.

A window reaches to the k-th record on each side. A single value of ln Λ that holds as many records
as a whole side is left out: the errors jump when it crosses, and not before.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.engine.histograms import Histogram
from qhtjax.tracing import held

_NEAREST = 0.2  # of the errors, at most, on each side of a threshold
_FEW = 4  # records, which may share a cell by chance
_TIE = 4  # roundings of a bin, for each bin and each unit of the threshold
# Rounding shifts ln Λ by about eps/10 a bin. Where errors fall by a factor e in a span w of ln Λ,
# that changes their derivative by a share of about 3·shift/w². This keeps the share below 5%.
_NARROWEST = 2.5  # w, over √(eps·bins)


class Boundary(NamedTuple):
    """At each threshold.

    Attributes:
        density: The pooled weight in a unit of ln Λ.
        evidence: A number with the mean derivative of ln Λ at the threshold.
        unresolved: Whether rounding decides those.
    """

    density: Array
    evidence: Array
    unresolved: Array


def boundary(histogram: Histogram, borders: Array, places: Array, bins: Array) -> Boundary:
    """At the `borders` with these `places`, for records of so many `bins`."""
    counts, passed = histogram.counts, jnp.cumsum(histogram.counts)
    centres = jnp.concatenate([borders[:1], (borders[1:] + borders[:-1]) / 2, borders[-1:]])
    thresholds, below, logs = borders[places], passed[places], jnp.log(counts)
    left = jax.lax.cumlogsumexp(logs + centres)[places] - thresholds
    right = jax.lax.cumlogsumexp(logs - centres, reverse=True)[places + 1] + thresholds
    nearby = (jnp.exp(left) + jnp.exp(right)) / 2  # about as many records as there are errors
    errors = jnp.minimum(nearby, jnp.minimum(below, passed[-1] - below))
    # Clicks give ln Λ a density with sharp peaks, which a wider window would blur.
    nearest = jnp.maximum(jnp.minimum(_NEAREST * errors, errors ** (2 / 3)), 1)
    low = jnp.minimum(jnp.searchsorted(passed, below - nearest, side="right"), places)
    high = jnp.clip(jnp.searchsorted(passed, below + nearest), places + 1, len(borders))
    ends = jnp.stack([low, high])
    single = counts[ends] > jnp.maximum(_NEAREST * errors, _FEW)[None]

    cells = jnp.stack([counts, histogram.pooled, histogram.moment])
    sides = _inner_sums(cells, borders, low, places, high) + jnp.where(
        single[None], 0, cells[:, ends] / 2
    )
    weights = jnp.where((held(sides[0]) > 0) & (held(sides[1]) > 0), held(sides[1]), 0)
    reach = abs(centres[ends] - thresholds[None])
    width = reach.sum(0)

    rounding = float(jnp.finfo(borders.dtype).eps) * bins.astype(borders.dtype)
    tied = reach < (_TIE * rounding * (1 + abs(thresholds)))[None]
    narrow = (errors > _FEW) & (width * errors < 2 * nearest * _NARROWEST * jnp.sqrt(rounding))
    return Boundary(
        weights.sum(0) / jnp.where(width > 0, width, jnp.inf),
        _interpolated(weights, sides[2], thresholds),
        (tied & single).any(0) | (narrow & (weights > 0).any(0)),
    )


def _inner_sums(cells: Array, borders: Array, low: Array, places: Array, high: Array) -> Array:
    """`(rows, sides, thresholds)` sums of the `cells` strictly between `low` and `high`."""
    # Weights are least at either end and at ln Λ = 0. Sums start from the one that rounds least.
    starts = jnp.array([0, jnp.searchsorted(borders, 0), len(borders) + 1])
    later = jnp.arange(len(borders) + 1, dtype=starts.dtype)[None] >= starts[:, None]
    rising = jnp.cumsum(jnp.where(later[None], cells[:, None], 0), 2)
    falling = jax.lax.cumsum(jnp.where(later[None], 0, cells[:, None]), 2, reverse=True)
    sums = rising[..., :-1] - falling[..., 1:]
    best = jnp.argmin(abs(held(sums[1])[:, places]), 0).astype(places.dtype)
    return jnp.diff(sums[:, best[None], jnp.stack([low, places, high - 1])], axis=1)


def _interpolated(weights: Array, moments: Array, thresholds: Array) -> Array:
    """The line through both sides' means. A plain mean is far off if ln Λ spreads little."""
    means = moments / jnp.where(weights > 0, weights, jnp.inf)
    lower, upper = held(means)
    share = jnp.clip((thresholds - lower) / jnp.where(upper > lower, upper - lower, jnp.inf), 0, 1)
    share = jnp.where((weights > 0).all(0), share, (weights[1] > 0).astype(share.dtype))
    return (1 - share) * means[0] + share * means[1]
