"""The overlap of two purified states, carried through a two-sided evolution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.linear.sparse import dagger
from qhtjax.models.quantum.equation import as_density_matrix, state_status
from qhtjax.status import worst


class Scaled(NamedTuple):
    """The matrix `matrix·exp(log)`, the `Status` of computing it, and its relative error."""

    matrix: Array
    log: Array
    status: Any
    tolerance: float = 0.0  # beyond rounding


# From X(0) to X(T) or, if the flag is set, the transpose of that map.
Evolution = Callable[[Array, bool], Scaled]


def log_overlap(evolve: Evolution, first: Array, second: Array) -> tuple[Array, Array]:
    """`ln|tr X(T)|` for two kets or density matrices of a complex type, and its `Status`.

    Mixed states start from `X(0) = √ρ₀ U √ρ₁`. Every unitary U is a purification and gives a bound.
    The one that leaves the most overlap at the end gives the tightest (Uhlmann's theorem).
    """
    status = worst(state_status(first), state_status(second))
    if first.ndim == second.ndim == 1:
        start = jnp.outer(_unit(first), _unit(second).conj())
    else:
        left, right = (_root(as_density_matrix(state)) for state in (first, second))
        weights = evolve(jnp.eye(len(first), dtype=first.dtype), True)
        start = left @ dagger(_polar(right @ weights.matrix.T @ left)) @ right
        status = worst(status, weights.status)
    end = evolve(start, False)
    size, terms = abs(jnp.trace(end.matrix)), abs(jnp.diagonal(end.matrix)).sum()
    vanishes = size <= 8 * (float(jnp.finfo(size.dtype).eps) + end.tolerance) * terms
    log = jnp.where(vanishes, -jnp.inf, jnp.log(jnp.where(vanishes, 1, size)) + end.log)
    return log, worst(status, end.status)


def times(matrix: Array, factor: Array) -> Array:
    """A complex array times a real one."""
    return matrix * factor.astype(matrix.dtype)


def _unit(ket: Array) -> Array:
    return times(ket, jax.lax.rsqrt(jnp.vdot(ket, ket).real))


def _over_sums(matrix: Array, values: Array) -> Array:
    """`matrix[i, j]/(values[i] + values[j])`, or 0 where both values vanish."""
    sums = values[:, None] + values[None]
    kept = sums > len(values) * jnp.finfo(sums.dtype).eps * values.max()
    return times(matrix, jnp.where(kept, 1 / jnp.where(kept, sums, 1), 0))


def _spectral_roots(state: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(state)
    kept = values > 4 * jnp.finfo(values.dtype).eps
    return jnp.where(kept, jnp.sqrt(jnp.where(kept, values, 1)), 0), vectors


# JAX's own derivatives of these two are NaN where eigenvalues or singular values coincide.


@jax.custom_jvp
def _root(state: Array) -> Array:
    roots, vectors = _spectral_roots(state)
    return times(vectors, roots[None]) @ dagger(vectors)


@_root.defjvp
def _root_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    roots, vectors = _spectral_roots(*primals)
    change = _over_sums(dagger(vectors) @ tangents[0] @ vectors, roots)
    return _root(*primals), vectors @ change @ dagger(vectors)


@jax.custom_jvp
def _polar(matrix: Array) -> Array:
    """The unitary factor of a square matrix."""
    left, _, right = jnp.linalg.svd(matrix, full_matrices=False)
    return left @ right


@_polar.defjvp
def _polar_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    left, values, right = jnp.linalg.svd(primals[0], full_matrices=False)
    change = dagger(left) @ tangents[0] @ dagger(right)
    return _polar(*primals), left @ _over_sums(change - dagger(change), values) @ right
