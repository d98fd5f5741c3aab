"""What differs between `(d, lanes)` kets and `(d, d, lanes)` density matrices."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers.sparse import AbstractOperator, Banded, along, total

_FEW_BANDS = 5


def are_kets(states: Array) -> bool:
    return states.ndim == 2


def adjoint(states: Array) -> Array:
    return states.swapaxes(0, 1).conj()


def conjugate(multiply: Callable[[Array], Array], states: Array) -> Array:
    """`Mψ` or `MρM†`, where `multiply` applies M along the first axis."""
    return multiply(states if are_kets(states) else adjoint(multiply(states)))


def by_level(values: Array, like: Array) -> Array:
    """`(d, lanes)` values, shaped to multiply the first axis of `like`."""
    values = values.astype(like.dtype)
    return values if are_kets(like) else values[:, None]


def conjugate_by_diagonal(values: Array, states: Array) -> Array:
    """`conjugate` by a diagonal operator that differs from lane to lane."""
    left = by_level(values, states) * states
    return left if are_kets(states) else left * adjoint(by_level(values, states))


def masses(states: Array) -> Array:
    """The `(d, lanes)` populations."""
    if are_kets(states):
        return states.real**2 + states.imag**2
    return _diagonal(states.real)


def _diagonal(matrices: Array, below: int = 0) -> Array:
    """The elements `[i + below, i]`, by a slice: a gather would make XLA copy the whole state."""
    size, flat = len(matrices), matrices.reshape(-1, matrices.shape[-1])
    first = below * size if below > 0 else -below
    return jax.lax.slice_in_dim(
        flat, first, first + (size - abs(below) - 1) * (size + 1) + 1, size + 1
    )


def weight(states: Array) -> Array:
    return masses(states).sum(0)


def mean(operator: AbstractOperator, states: Array) -> Array:
    """`tr(operator·ρ)` for each lane."""
    if are_kets(states):
        return (states.conj() * operator.apply(states)).sum(0)
    if not (isinstance(operator, Banded) and len(operator.offsets) <= _FEW_BANDS):
        rows, columns, values = operator.entries
        return (values[:, None] * states[columns, rows]).sum(0)
    terms = []
    for offset, band in zip(operator.offsets, operator.bands, strict=True):
        met = jax.lax.complex(_diagonal(states.real, offset), _diagonal(states.imag, offset))
        terms.append((band[max(0, -offset) :][: len(met), None] * met).sum(0))
    return total(terms)


def scale(states: Array, factors: Array) -> Array:
    """Multiply the elements of each lane by a real factor."""
    factors = along(factors, states, states.ndim - 1)
    return jax.lax.complex(states.real * factors, states.imag * factors)


def normalise(states: Array) -> tuple[Array, Array]:
    """Bring the weight to 1, and return its log. A forbidden state stays zero, with -inf."""
    whole = weight(states)
    safe = jnp.where(whole == 0, 1, whole)
    factors = jax.lax.rsqrt(safe) if are_kets(states) else 1 / safe
    return scale(states, factors), jnp.where(whole == 0, -jnp.inf, jnp.log(jnp.abs(safe)))


def log_weight(states: Array) -> Array:
    """The log of the weight by which a probability is divided; 0 for a forbidden state."""
    whole = weight(states)
    return jnp.log(jnp.where(whole > 0, whole, 1))
