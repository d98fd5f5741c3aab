"""What differs between `(d, lanes)` kets and `(d, d, lanes)` density matrices."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers.sparse import AbstractOperator, along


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
    levels = np.arange(len(states), dtype=np.int32)
    return states[levels, levels].real


def weight(states: Array) -> Array:
    return masses(states).sum(0)


def mean(operator: AbstractOperator, states: Array) -> Array:
    """`tr(operator·ρ)` for each lane."""
    if are_kets(states):
        return (states.conj() * operator.apply(states)).sum(0)
    rows, columns, values = operator.entries
    return (values[:, None] * states[columns, rows]).sum(0)


def scale(states: Array, factors: Array) -> Array:
    """Multiply the elements of each lane by a real factor."""
    factors = along(factors, states, states.ndim - 1)
    return jax.lax.complex(states.real * factors, states.imag * factors)


def normalise(states: Array) -> tuple[Array, Array]:
    """Bring the weight to 1, and return its log. A forbidden state stays zero, with -inf."""
    total = weight(states)
    safe = jnp.where(total == 0, 1, total)
    factors = jax.lax.rsqrt(safe) if are_kets(states) else 1 / safe
    return scale(states, factors), jnp.where(total == 0, -jnp.inf, jnp.log(jnp.abs(safe)))


def log_weight(states: Array) -> Array:
    """The log of the weight by which a probability is divided; 0 for a forbidden state."""
    total = weight(states)
    return jnp.log(jnp.where(total > 0, total, 1))
