"""What all populations of weighted particles share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.tracing import forbid_derivative, held


def systematic(weights: Array, key: Array) -> Array:
    """The parents of a new generation, each of which has its mean number of children, rounded."""
    lanes, running = len(weights), jnp.cumsum(weights)
    offset = jax.random.uniform(key, (), weights.dtype)
    # Rounding makes a parallel sum uneven, which must not give children to a weight of zero.
    ends = jnp.where(weights > 0, jnp.ceil(running * (lanes / running[-1]) - offset), 0)
    starts = jnp.pad(jax.lax.cummax(ends.astype(jnp.int32))[:-1], (1, 0))
    parents = jnp.where(weights > 0, jnp.arange(lanes, dtype=jnp.int32), 0)
    return jax.lax.cummax(jnp.zeros(lanes, jnp.int32).at[starts].max(parents, mode="drop"))


def without_derivative(tree: Any, message: str) -> Any:
    """`tree`, whose concrete leaves stay concrete. A derivative through it raises `message`."""

    def guard(leaf: Any) -> Any:
        return forbid_derivative(leaf, message) if isinstance(leaf, jax.core.Tracer) else leaf

    return jax.tree.map(guard, tree)


def normalise(logs: Array) -> tuple[Array, Array]:
    """Weights that sum to 1 along the last axis, or are all 0, and the log of their former sum."""
    top = jnp.maximum(held(logs).max(-1, keepdims=True), jnp.finfo(logs.dtype).min)
    weights = jnp.exp(logs - top)
    total = weights.sum(-1, keepdims=True)
    empty, total = total == 0, jnp.where(total == 0, 1, total)
    return weights / total, jnp.where(empty, -jnp.inf, top + jnp.log(total))[..., 0]


def log_sum(logs: Array, where: Any = True) -> Array:
    """The log of the sum of the chosen weights along the last axis."""
    return normalise(jnp.where(where, logs, -jnp.inf))[1]


def log_histogram(logs: Array, cells: Array, count: int) -> Array:
    """The log of the sum of the weights in each of `count` cells, however unequal those are."""
    tops = jnp.full(count, jnp.finfo(logs.dtype).min, logs.dtype).at[cells].max(logs)
    return tops + jnp.log(jnp.zeros_like(tops).at[cells].add(jnp.exp(logs - tops[cells])))
