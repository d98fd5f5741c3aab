"""The derivatives of sampled error probabilities.

A parameter changes which records are likely, and it also moves ln Λ across the threshold γ:

    ∇P(ln Λ ≥ γ) = E[1{ln Λ ≥ γ}·∇ln p] + density(γ)·E[∇ln Λ - ∇γ | ln Λ = γ]

The second term comes from the records nearest to γ. It cancels exactly in the Bayes error.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.decision.boundary import boundary
from qhtjax.decision.unresolved import unless_unresolved
from qhtjax.engine.histograms import DirectRecords, Histogram, TiltedRecords, around
from qhtjax.engine.monte_carlo import Test
from qhtjax.engine.resampling import without_derivative
from qhtjax.engine.scores import score
from qhtjax.tracing import as_primals, compiled, held, is_concrete

_MOST_STEPS = 2**14  # of the borders on one side of all thresholds together
_NO_SECOND = "Sampled error probabilities have a first derivative only."


def with_slopes(
    estimates: Any, records: Callable[[], DirectRecords | TiltedRecords], test: Test, throw: bool
) -> Any:
    """The estimates at the end, over time and on the ROC curve, whose values get derivatives."""
    if is_concrete(records, test):
        return estimates
    _, by_time, by_threshold = estimates
    values = [[each.value for each in group] for group in (by_time, by_threshold)]
    over_time, roc = _slopes(records, test, values, throw=throw)
    over_time[2] += score(jax.nn.sigmoid(test.log_threshold)) * (values[0][0] - values[0][1])

    def move(estimate: Any, zeros: Array) -> Any:
        return dataclasses.replace(estimate, value=estimate.value + zeros)

    by_time = list(map(move, by_time, over_time))
    final = jax.tree.map(lambda leaf: leaf[-1], by_time)
    return final, by_time, list(map(move, by_threshold, roc))


@eqx.filter_custom_jvp
def _slopes(records: Any, test: Test, values: Any, *, throw: bool) -> Any:
    """Zeros with the derivatives of `values`, at fixed priors."""
    return jax.tree.map(jnp.zeros_like, values)


@_slopes.def_jvp
def _slopes_jvp(primals: tuple, tangents: tuple, *, throw: bool) -> tuple:
    def surrogates(plan: Any, test: Test) -> Any:
        records = plan()
        fixed, edges = held(test), records.edges.astype(np.int32)
        borders = compiled(_borders)(fixed.others)
        histograms = records.histograms(fixed.log_threshold, borders)
        return compiled(_surrogates)(*histograms, test, borders, edges)

    inputs = without_derivative(as_primals(primals, tangents)[:2], _NO_SECOND)
    (_, unresolved), (slopes, _) = eqx.filter_jvp(surrogates, inputs, tangents[:2])
    for group, flags in zip(slopes, unresolved, strict=True):
        group[:2] = (unless_unresolved(each, flags, throw) for each in group[:2])
    return _slopes(*primals, throw=throw), slopes


def _borders(thresholds: Array) -> Array:
    """Of cells that are narrow beside each of `thresholds`, so that none passes for a jump.

    The ln Λ of nearly equal hypotheses lies near 0, so cells there are narrow at any scale.
    """
    steps = int(np.clip(_MOST_STEPS // len(thresholds), 8, 256))
    reach = np.geomspace(min(2 / steps**2, 0.5 / 1.15**steps), 0.5, steps)
    beside = thresholds[:, None] + np.r_[-reach, 0, reach].astype(thresholds.dtype)[None]
    central = around(thresholds.dtype, min(8 * len(thresholds), _MOST_STEPS // 4) + 255)
    return jnp.sort(jnp.append(beside, central))


def _surrogates(
    by_time: Histogram, final: Histogram, test: Test, borders: Array, edges: Array
) -> tuple[list, list]:
    """Numbers with the derivatives of the errors, and where those are unresolved."""
    threshold = test.log_threshold[None]
    near = held(threshold) + around(borders.dtype)
    over_time = jax.vmap(_errors, (0, None, None, 0))(by_time, near, threshold, edges)
    *over_time, unresolved = (each[:, 0] for each in over_time)
    *roc, _, on_curve = _errors(final, borders, test.others, edges[-1])
    return [over_time, roc], [unresolved, on_curve]


def _errors(histogram: Histogram, borders: Array, thresholds: Array, bins: Array) -> list[Array]:
    """For false alarms, misses and the Bayes error, at `thresholds` among the `borders`."""
    fixed = held(thresholds)
    places = jnp.minimum(jnp.searchsorted(borders, fixed), len(borders) - 1)
    below = jnp.cumsum(histogram.masses, 1)[:, places]
    above = jax.lax.cumsum(histogram.masses, 1, reverse=True)[:, places + 1]
    # Each total is 1, so its sampled derivative is noise that an error shares by its chance.
    totals, errors = above + below, jnp.stack([above[0], below[1]])
    alarms, misses = errors - held(errors / totals) * totals
    density, evidence, unresolved = boundary(histogram, borders, places, bins)
    crossing = density * score(evidence - thresholds)
    null, rival = jax.nn.sigmoid(fixed), jax.nn.sigmoid(-fixed)
    bayes = null * alarms + rival * misses
    return [alarms + rival * crossing, misses - null * crossing, bayes, unresolved]
