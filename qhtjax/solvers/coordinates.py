"""Density matrices in real coordinates.

A d×d Hermitian matrix is stored as d² real numbers, row by row: populations on the diagonal, the
real parts of the coherences above it, and their imaginary parts mirrored below it.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers import rows
from qhtjax.solvers.rows import Rows, each, take
from qhtjax.tracing import array_module, sqrt, with_tangent

LARGEST_EXPONENT = 20.0  # caps the factor on a component that is exactly zero
NO_WEIGHT = -1e30  # a log-weight that stands for zero


def to_coordinates(matrix: Any) -> Any:
    """`(..., d, d)` Hermitian matrices to `(..., d²)` coordinates."""
    xp = array_module(matrix)
    packed = xp.triu(matrix.real) - xp.tril(matrix.imag, -1)
    return packed.reshape(*matrix.shape[:-2], matrix.shape[-1] ** 2)


def to_matrix(coordinates: Array) -> Array:
    """`(..., d²)` coordinates to `(..., d, d)` Hermitian matrices."""
    packed = coordinates.reshape(*coordinates.shape[:-1], *[math.isqrt(coordinates.shape[-1])] * 2)
    below = jnp.tril(packed, -1)
    return jax.lax.complex(jnp.triu(packed) + jnp.triu(packed, 1).mT, below.mT - below)


def functional(observable: Array) -> Array:
    """The vector whose product with a state's coordinates is `tr(observable·ρ)`, for Hermitian."""
    xp = array_module(observable)
    doubled = 2 * observable - xp.triu(xp.tril(observable))
    return to_coordinates(doubled)


def superoperator(action: Callable[[Array], Array], dimension: int, dtype: Any) -> Array:
    """The `(d², d²)` real matrix of a linear map that keeps matrices Hermitian."""
    basis = to_matrix(jnp.eye(dimension**2, dtype=dtype))
    return to_coordinates(jax.vmap(action)(basis)).T


def act(action: Callable[[Array], Array], state: Rows) -> Rows:
    """Apply a function of one density matrix to every lane."""
    matrices = jax.vmap(action)(to_matrix(rows.stack(state).T))
    return rows.unstack(to_coordinates(matrices).T, state)


def populations(state: Rows) -> Rows:
    return take(state, range(0, len(state), math.isqrt(len(state)) + 1))


def trace(state: Rows) -> Array:
    return rows.total(populations(state))


def rescale_exactly(state: Rows, weight: Array | None = None) -> tuple[Rows, Array]:
    """Bring the trace near 1 by a power of two, and return the log of the factor taken out.

    This costs no logarithm and adds no rounding error. It divides, because XLA stores a quotient
    where it would repeat a product for each user. `state` must be stored in memory or normalised:
    see `once` for what could happen to a trace that is recomputed.
    """
    power = rows.leading_power((trace(state) if weight is None else weight) * math.sqrt(2))
    scaled = each(jnp.divide, state, rows.across(power, state))
    return scaled, rows.log_of_power(rows.binary_exponent(power), power.dtype)


def rescale(state: Rows) -> tuple[Rows, Array]:
    """Bring the trace to 1, and return the log of the factor taken out.

    A trace that rounding has made negative changes sign. One that is zero, because the record is
    forbidden, stays zero.
    """
    weight = trace(state)
    factor = 1 / jnp.where(weight == 0, 1.0, weight)
    return rows.scale(state, factor), -jnp.log(jnp.abs(factor))  # as rounded, to leave no bias


def bring_into_range(state: Rows, weight: Array) -> tuple[Rows, Array]:
    """`rescale` by a given `weight`, which is held constant.

    That keeps a map linear under transposition, where terms that cancel would drown small ones.
    """
    weight = with_tangent(jnp.asarray, jnp.zeros_like, weight)  # the kernel has no `stop_gradient`
    factor = 1 / jnp.where(weight == 0, 1.0, weight)
    return rows.scale(state, factor), -jnp.log(jnp.abs(factor))


def relative_weights(log_weights: Rows, masses: Rows) -> tuple[Rows, Array]:
    """`exp(log_weights - shift)` and `shift`, chosen so that no weighted mass is lost.

    The largest log-weight serves, unless it belongs to a zero mass and is far above the others.
    """
    present = each(lambda mass, log: jnp.where(mass != 0, log, NO_WEIGHT), masses, log_weights)
    highest, relevant = rows.largest(log_weights), rows.largest(present)
    shift = jnp.where(relevant > NO_WEIGHT, jnp.minimum(highest, relevant + 5), highest)
    weights = each(
        lambda log, shift: jnp.exp(jnp.minimum(log - shift, LARGEST_EXPONENT)),
        log_weights,
        rows.across(shift, log_weights),
    )
    return weights, shift


def _indices(state: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each coordinate: its row, its column, and the coordinate across the diagonal."""
    dimension = math.isqrt(len(state))
    row, column = np.divmod(np.arange(len(state)), dimension)
    return row, column, column * dimension + row


def conjugate_by_diagonal(state: Rows, sizes: Rows, phases: Rows | None = None) -> Rows:
    """`M ρ M†` for the diagonal `M = sizes·exp(i·phases)`, which differs from lane to lane."""
    row, column, mirror = _indices(state)
    state = each(
        lambda x, left, right: x * left * right, state, *(take(sizes, i) for i in (row, column))
    )
    if phases is None:
        return state
    cos, sin = each(jnp.cos, phases), each(jnp.sin, phases)
    turns = take(cos, row), take(sin, row), take(cos, column), take(sin, column)
    return rows.add(
        each(lambda x, a, b, c, d: x * (a * c + b * d), state, *turns),
        each(lambda x, a, b, c, d: x * (a * d - b * c), take(state, mirror), *turns),
    )


def lift(state: Rows, logs: Rows) -> Rows:
    """Multiply each population by `exp(logs)`, and the coherences to match."""
    return conjugate_by_diagonal(state, each(lambda log: jnp.exp(log / 2), logs))


def repair(state: Rows, pure: Array | None = None) -> Rows:
    """Undo rounding errors that a surprising outcome would amplify. The trace must be near 1.

    The maps are completely positive, so no population is negative and no coherence too large for
    its populations. Where `pure` is 1.0, they also keep the state pure. Nothing but rounding is
    changed, so the derivative is the identity.
    """

    def repaired(both: tuple[Rows, Any]) -> Rows:
        state, pure = both
        state = _bounded(state)
        if pure is None:
            return state
        if isinstance(state, tuple):
            return rows.select(pure > 0, _squared(state), state)
        return jax.lax.cond(pure > 0, _squared, lambda same: same, state)

    return with_tangent(repaired, lambda tangents: tangents[0], (state, pure))


def _squared(state: Rows) -> Rows:
    """ρ² with the trace of ρ, in which an impurity of ε has become ε²."""
    if isinstance(state, tuple):
        dimension = math.isqrt(len(state))
        squared = tuple(_square_entry(state, *divmod(k, dimension)) for k in range(len(state)))
    else:
        squared = act(lambda matrix: matrix @ matrix, state)
    return rows.scale(rescale(squared)[0], trace(state))


def _square_entry(state: Rows, row: int, column: int) -> Any:
    """One coordinate of ρ², elementwise."""
    dimension = math.isqrt(len(state))
    if state[row * dimension + column] is None:
        return None

    def entry(i: int, j: int) -> tuple[Any, Any]:
        low, high = sorted((i, j))
        imaginary = rows.component(state, high * dimension + low) * ((i < j) - (i > j))
        return rows.component(state, low * dimension + high), imaginary

    low, high = sorted((row, column))
    pairs = [(*entry(low, k), *entry(k, high)) for k in range(dimension)]
    if row <= column:
        return sum(a * c - b * d for a, b, c, d in pairs)
    return sum(a * d + b * c for a, b, c, d in pairs)


def _bounded(state: Rows) -> Rows:
    row, column, mirror = _indices(state)
    roots = each(lambda population: sqrt(jnp.abs(population)), populations(state))
    is_population = rows.down(row == column, state)
    operands = take(state, mirror), take(roots, row), take(roots, column), is_population
    return each(bounded_entry, state, *operands)


def bounded_entry(x: Array, partner: Array, left: Array, right: Array, diagonal: Any) -> Array:
    """One part of an element, bounded by the roots `left` and `right` of its populations."""
    size, limit = sqrt(x * x + partner * partner), left * right
    return jnp.where(diagonal, jnp.abs(x), jnp.where(size > limit, x * (limit / size), x))
