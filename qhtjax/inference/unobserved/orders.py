"""Detectors that do not commute, on particles that are kets.

A density matrix takes the mean of the two orders in which detectors could act in a bin. A ket takes
one, by the parity of the bin, which is as good on average over records, but not on a given one: a
click would be off by about `√dt`. So each particle takes an order at random.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.models.interface import AbstractStepper
from qhtjax.models.quantum.large.stepper import LargeStepper
from qhtjax.solvers.bin_map import Outcome


def absorb_in_any_order(
    stepper: AbstractStepper, shared: Any, state: Any, outcome: Outcome, key: Array
) -> tuple[Any, Array]:
    """`stepper.absorb`, for an even number of lanes."""
    recipe = stepper.recipe if isinstance(stepper, LargeStepper) else None
    if recipe is None or not (recipe.kets and recipe.order_matters):
        return stepper.absorb(shared, state, outcome)
    swap = jax.random.bernoulli(key, shape=(len(state.leaked) // 2,))

    def swapped(first: Array, second: Array) -> list[Array]:
        chosen = jnp.broadcast_to(swap, first.shape)
        return [jnp.where(chosen, second, first), jnp.where(chosen, first, second)]

    def absorb(half: tuple) -> tuple[Any, Array]:
        turned = eqx.tree_at(lambda x: x.clock.first, stepper, replace_fn=lambda x: x + half[0])
        return turned.absorb(shared, *half[1])

    halves = jax.tree.map(lambda x: jnp.stack(swapped(*jnp.split(x, 2, -1))), (state, outcome))
    after = jax.lax.map(absorb, (jnp.arange(2, dtype=jnp.int32), halves))
    return jax.tree.map(lambda leaf: jnp.concatenate(swapped(*leaf), -1), after)
