"""Means over weighted true states."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers import rows
from qhtjax.solvers.coordinates import functional, to_coordinates, to_matrix, trace
from qhtjax.solvers.rows import Rows


class Moments(NamedTuple):
    """The mean of the true state, of its purity and, if wanted, of its entropy."""

    state: Any
    purity: Array
    entropy: Array | None
    occupations: Array | None = None  # of a fixed set of true states

    @classmethod
    def of(cls, vectors: Rows, weights: Array, entropy: bool) -> "Moments":
        """From the coordinates of unnormalised states, with `weights` that sum to 1."""
        counts = weights > 0
        vectors = rows.scale(
            vectors, jnp.where(counts, 1 / jnp.where(counts, trace(vectors), 1), 0)
        )
        purities = purity_of(vectors)
        entropies = _entropy_of(vectors, purities) if entropy else None
        means = rows.stack(vectors) @ weights, weights @ purities
        return cls(*means, None if entropies is None else weights @ entropies)

    @classmethod
    def of_kets(cls, kets: Array, weights: Array) -> "Moments":
        """From `(members, d)` kets of norm 1."""
        kets = jnp.where(weights[:, None] > 0, kets, 0)
        mean = kets.T @ (weights.astype(kets.dtype)[:, None] * kets.conj())
        return cls(to_coordinates(mean), weights.sum(), 0 * weights.sum())

    @classmethod
    def known(cls, state: Array, entropy: bool) -> "Moments":
        """Of one certain density matrix."""
        return cls.of(to_coordinates(state)[:, None], jnp.ones(1, state.real.dtype), entropy)

    def with_matrices(self) -> "Moments":
        return self._replace(state=to_matrix(self.state))


def smoothed_weights(effect: Array, vectors: Array) -> Array:
    """`tr(Eρ)` for each of some stacked coordinates, normalised."""
    weights = jnp.maximum(functional(effect) @ vectors, 0)
    weights = jnp.where(trace(vectors) > 1e3 * jnp.finfo(weights.dtype).tiny, weights, 0)
    return weights / weights.sum()


def purity_of(vectors: Rows) -> Array:
    """`tr ρ²` for each lane."""
    dtype = trace(vectors).dtype
    metric = 2 - np.eye(math.isqrt(len(vectors)), dtype=dtype).ravel()
    return rows.total(rows.each(lambda x, g: g * x * x, vectors, rows.down(metric, vectors)))


def _entropy_of(vectors: Rows, purities: Array) -> Array:
    def term(probability: Array) -> Array:
        return -probability * jnp.log(jnp.where(probability > 0, probability, 1))

    if len(vectors) != 4:
        return term(jnp.linalg.eigvalsh(to_matrix(rows.stack(vectors).T))).sum(-1)
    squared = jnp.maximum(2 * purities - 1, jnp.finfo(purities.dtype).tiny)  # of the Bloch vector
    return term((1 - jnp.sqrt(squared)) / 2) + term((1 + jnp.sqrt(squared)) / 2)
