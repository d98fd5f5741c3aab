"""The derivatives of sampled error probabilities.

A parameter changes which records are likely, and it also moves ln Λ across the threshold γ:

    ∇P(ln Λ ≥ γ) = E[1{ln Λ ≥ γ}·∇ln p] + density(γ)·E[∇ln Λ - ∇γ | ln Λ = γ]

The second term comes from the records nearest to γ. It cancels exactly in the Bayes error.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.histograms import AROUND, DirectRecords, Histogram, TiltedRecords
from qhtjax.engine.monte_carlo import Test
from qhtjax.engine.resampling import without_derivative
from qhtjax.engine.scores import score
from qhtjax.tracing import as_primals, compiled, held, is_concrete

_NEAREST = 0.2  # of the errors, at most, on each side of a threshold
_MOST_STEPS = 2**14  # of the borders on one side of all thresholds together
_NO_SECOND = "Sampled error probabilities have a first derivative only."


def with_slopes(estimates: Any, records: DirectRecords | TiltedRecords, test: Test) -> Any:
    """The estimates at the end, over time and on the ROC curve, whose values get derivatives."""
    if is_concrete(records, test):
        return estimates
    _, by_time, by_threshold = estimates
    values = [[each.value for each in group[:2]] for group in (by_time, by_threshold)]
    over_time, roc = _slopes(records, test, values)
    prior, (alarms, misses) = jax.nn.sigmoid(test.log_threshold), values[0]
    bayes = held(prior) * over_time[0] + held(1 - prior) * over_time[1]
    over_time = [*over_time, bayes + score(prior) * (alarms - misses)]

    def move(estimate: Any, zeros: Array) -> Any:
        return dataclasses.replace(estimate, value=estimate.value + zeros)

    by_time = list(map(move, by_time, over_time))
    final = jax.tree.map(lambda leaf: leaf[-1], by_time)
    return final, by_time, list(map(move, by_threshold, roc))


@eqx.filter_custom_jvp
def _slopes(records: Any, test: Test, values: Any) -> Any:
    """Zeros with the derivatives of `values`."""
    return jax.tree.map(jnp.zeros_like, values)


@_slopes.def_jvp
def _slopes_jvp(primals: tuple, tangents: tuple) -> tuple:
    def surrogates(records: Any, test: Test) -> Any:
        fixed = held(test)
        borders = compiled(_borders)(fixed.others)
        return compiled(_surrogates)(
            *records.histograms(fixed.log_threshold, borders), test, borders
        )

    inputs = without_derivative(as_primals(primals, tangents)[:2], _NO_SECOND)
    return _slopes(*primals), eqx.filter_jvp(surrogates, inputs, tangents[:2])[1]


def _borders(thresholds: Array) -> Array:
    """Of cells that are narrow beside each of `thresholds`, so that none passes for a jump."""
    steps = int(np.clip(_MOST_STEPS // len(thresholds), 8, 64))
    reach = np.geomspace(2 / steps**2, 0.5, steps)
    beside = thresholds[:, None] + np.r_[-reach, 0, reach].astype(thresholds.dtype)[None]
    return jnp.sort(jnp.append(beside, AROUND.astype(thresholds.dtype)))


def _surrogates(by_time: Histogram, final: Histogram, test: Test, borders: Array) -> Any:
    threshold = test.log_threshold[None]
    around = held(threshold) + AROUND.astype(borders.dtype)
    over_time = jax.vmap(_errors, (0, None, None))(by_time, around, threshold)
    return [[each[:, 0] for each in over_time], _errors(final, borders, test.others)]


def _errors(histogram: Histogram, borders: Array, thresholds: Array) -> list[Array]:
    """Numbers with the derivatives of false alarms and misses, at `thresholds` among `borders`."""
    fixed = held(thresholds)
    places = jnp.minimum(jnp.searchsorted(borders, fixed), len(borders) - 1)
    below = jnp.cumsum(histogram.masses, 1)[:, places]
    above = jax.lax.cumsum(histogram.masses, 1, reverse=True)[:, places + 1]
    # Each total is 1, so its sampled derivative is noise that an error shares by its chance.
    totals, errors = above + below, jnp.stack([above[0], below[1]])
    alarms, misses = errors - held(errors / totals) * totals
    pooled, drift = _densities(histogram, borders, places)
    crossing = drift - held(pooled) * score(thresholds)
    return [alarms + jax.nn.sigmoid(-fixed) * crossing, misses - jax.nn.sigmoid(fixed) * crossing]


def _densities(histogram: Histogram, borders: Array, places: Array) -> Array:
    """The `pooled` weight and the `drift` in a unit of ln Λ, at the borders with these `places`.

    A window reaches to the k-th record on each side. A single value of ln Λ that holds as many
    records as a whole window is left out: the errors jump when it crosses, and not before.
    """
    counts, passed = histogram.counts, jnp.cumsum(histogram.counts)
    centres = jnp.concatenate([borders[:1], (borders[1:] + borders[:-1]) / 2, borders[-1:]])
    below, logs = passed[places], jnp.log(counts)
    left = jax.lax.cumlogsumexp(logs + centres)[places] - borders[places]
    right = jax.lax.cumlogsumexp(logs - centres, reverse=True)[places + 1] + borders[places]
    nearby = (jnp.exp(left) + jnp.exp(right)) / 2  # about as many records as there are errors
    errors = jnp.minimum(nearby, jnp.minimum(below, passed[-1] - below))
    nearest = jnp.maximum(jnp.minimum(_NEAREST * errors, errors**0.8), 1)
    low = jnp.minimum(jnp.searchsorted(passed, below - nearest, side="right"), places)
    high = jnp.clip(jnp.searchsorted(passed, below + nearest), places + 1, len(borders))
    width = centres[high] - centres[low]

    ends = [jnp.where(counts[x] > jnp.maximum(_NEAREST * errors, 4), 0, 0.5) for x in (low, high)]

    # Weights are least at either end and at ln Λ = 0. Sums start from the one that rounds least.
    starts = jnp.array([0, jnp.searchsorted(borders, 0), len(counts)])
    later = jnp.arange(len(counts), dtype=starts.dtype)[None] >= starts[:, None]
    cells = jnp.stack([histogram.pooled, histogram.drift])[:, None]
    rising = jnp.cumsum(jnp.where(later[None], cells, 0), 2)
    falling = jax.lax.cumsum(jnp.where(later[None], 0, cells), 2, reverse=True)
    sums = rising[..., :-1] - falling[..., 1:]
    best = jnp.argmin(abs(held(sums[0])[:, places]), 0).astype(places.dtype)
    total = sums[:, best, high - 1] - sums[:, best, low]
    total += ends[0][None] * cells[:, 0, low] + ends[1][None] * cells[:, 0, high]
    return total / jnp.where(width > 0, width, jnp.inf)[None]
