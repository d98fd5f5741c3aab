"""One step of an Optax optimiser."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from qhtjax.design.coordinates import Coordinates

LEARNING_RATE = 0.05

# Gives the objective at some parameters and a key, and a function of it that is to fall.
Score = Callable[[Any, Array | None], tuple[Array, Array]]


class Step(NamedTuple):
    """What was found at a point, and where the optimiser goes from there."""

    value: Array
    loss: Array
    finite: Array
    sloped: Array
    slope: Any
    point: Any
    state: Any


def take_step(
    score: Score, optimiser: Any, coordinates: Coordinates, point: Any, state: Any, key: Any
) -> Step:
    def loss(point: Any) -> tuple[Array, Array]:
        return score(coordinates.parameters(point), key)[::-1]

    (level, value), gradient = jax.value_and_grad(loss, has_aux=True)(point)
    # JAX's gradient by x + iy is ∂/∂x - i∂/∂y, and descent needs its conjugate.
    gradient = jax.tree.map(jnp.conj, gradient)
    slope = coordinates.unblocked(gradient, point)
    with jax.numpy_dtype_promotion("standard"):  # Optax mixes real and complex numbers
        extra = {"value": level, "grad": slope, "value_fn": lambda point: loss(point)[0]}
        updates, after = optimiser.update(slope, state, point, **extra)
        moved = optax.apply_updates(point, updates)
    # A moment that overflows would stall the search. Line searches start with an infinite value.
    kept = jax.tree.map(
        lambda new, old: jnp.isfinite(new) | ~jnp.isfinite(old), *_floats(after, state)
    )
    finite = _all(kept, jax.tree.map(jnp.isfinite, (value, level, gradient, moved)))
    sloped = ~_all(jax.tree.map(lambda x: x == 0, gradient))
    return Step(value, level, finite, sloped, slope, coordinates.clip(moved), strongly_typed(after))


def strongly_typed(state: Any) -> Any:
    """Weak types would change from one step to the next, and compile it again."""
    return jax.tree.map(lambda x: x.astype(x.dtype) if getattr(x, "weak_type", False) else x, state)


def _floats(*trees: Any) -> Any:
    return eqx.filter(trees, eqx.is_inexact_array)


def _all(*trees: Any) -> Array:
    return jnp.stack([leaf.all() for leaf in jax.tree.leaves(trees)]).all()


def default_optimiser(steps: int) -> optax.GradientTransformation:
    """Adam on gradients relative to the first, so that its ε is no floor on the objective."""

    def relative(gradient: Any, size: Array, parameters: Any = None) -> tuple[Any, Array]:
        largest = jnp.stack([abs(x).max(initial=0) for x in jax.tree.leaves(gradient)]).max()
        size = jnp.where(size > 0, size, largest.astype(size.dtype))
        divisor = jnp.where(size > 0, size, 1)
        return jax.tree.map(lambda x: x / divisor.astype(x.real.dtype), gradient), size

    return optax.chain(
        optax.GradientTransformation(lambda _: jnp.zeros(()), relative),
        optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, steps), b2=0.99),
    )
