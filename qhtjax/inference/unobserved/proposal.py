"""Unobserved outcomes of known density: Gaussian currents and Poisson counts."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Outcome
from qhtjax.tracing import once

_NODE = math.sqrt(3)  # of the three-point Gauss-Hermite rule, whose weights are 1, 4 and 1
_LARGEST_MEAN = 60  # whose Poisson terms float32 holds


def draw_currents(means: Sequence[Array], normals: Sequence[Array]) -> tuple[tuple, Any]:
    """Currents of unit variance, and their log-density relative to white noise."""
    pairs = list(zip(means, normals, strict=True))
    return tuple(m + z for m, z in pairs), sum(m * (z + m / 2) for m, z in pairs)


def draw_index(terms: Sequence[Array], uniform: Array) -> tuple[Array, Array]:
    """An index drawn in proportion to `terms`, and its probability."""
    *tails, total = itertools.accumulate(reversed(terms))  # from the small end
    index = once(rows.total(tuple((uniform * total <= tail).astype(jnp.int32) for tail in tails)))
    chosen = terms[0]
    for position, term in enumerate(terms[1:], 1):
        chosen = jnp.where(index == position, term, chosen)
    return index, chosen / total


def poisson_terms(mean: Array, most: int) -> list[Array]:
    """`meanⁿ/n!` for n up to `most`."""
    terms = [jnp.ones_like(mean)]
    for count in range(1, most + 1):
        terms.append(terms[-1] * mean * (1 / count))
    return terms


def joined(observed: Outcome, unobserved: Outcome, lanes: int) -> Outcome:
    """The outcome of a completed model, whose unobserved channels come last."""
    whole = Outcome(
        *((*first, *second) for first, second in zip(observed, unobserved, strict=True))
    )
    return jax.tree.map(lambda value: jnp.broadcast_to(value, (lanes,)), whole)


def probes(channels: tuple[int, int], dtype: Any) -> Outcome:
    """Unobserved outcomes to try: nothing, each current high and then low, and each one click."""
    currents, counters = channels
    table = np.zeros((currents + counters, 1 + 2 * currents + counters))
    table[:currents, 1 : 1 + 2 * currents] = np.kron(np.eye(currents), [_NODE, -_NODE])
    table[currents:, 1 + 2 * currents :] = np.eye(counters)
    return Outcome(tuple(table[:currents].astype(dtype)), tuple(table[currents:].astype(np.int32)))


def follow_probes(
    heights: Sequence[Array],
    observed: Outcome,
    normals: Sequence[Array],
    uniforms: Sequence[Array],
    floors: Array,
    max_counts: int,
) -> tuple[Outcome, Array]:
    """Draw a bin's outcome, given how likely each of the `probes` makes the rest of the record.

    `floors` keeps each counter's mean above zero, for a click that only another makes possible.
    """
    quiet, *others = (jnp.maximum(height, 0) for height in heights)
    means = []
    for high, low in zip(others[0::2][: len(normals)], others[1::2], strict=False):
        total = high + 4 * quiet + low
        means.append(jnp.where(total > 0, _NODE * (high - low) / total, 0))
    currents, density = draw_currents(means, normals)

    counts, largest = [], min(max(max_counts / 3, 1), _LARGEST_MEAN)
    for k, (click, uniform) in enumerate(zip(others[2 * len(normals) :], uniforms, strict=True)):
        mean = jnp.where(quiet > 0, jnp.minimum(click / quiet + floors[k], largest), 1)
        count, chance = draw_index(poisson_terms(mean, max_counts), uniform)
        counts.append(count)
        density = density + jnp.log(chance)
    if counts:
        possible = rows.total((*counts, *observed.counts)) <= max_counts
        counts = [jnp.where(possible, count, 0) for count in counts]
        density = jnp.where(possible, density, jnp.inf)
    return joined(observed, Outcome(currents, tuple(counts)), len(quiet)), density
