"""Detectors that do not commute, on particles that are kets.

A density matrix takes the mean of the two orders in which detectors could act in a bin. A ket takes
one, by the parity of the bin, which is as good on average over records, but not on a given one: a
click would be off by about `√dt`. So each particle takes an order at random.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.models.interface import AbstractStepper
from qhtjax.models.quantum.stepper import QuantumStepper
from qhtjax.solvers.bin_map import Outcome


def absorb_in_any_order(
    stepper: AbstractStepper, shared: Any, state: Any, outcome: Outcome, key: Array
) -> tuple[Any, Array]:
    """`stepper.absorb`, for an even number of lanes."""
    if not (isinstance(stepper, QuantumStepper) and stepper.takes_turns):
        return stepper.absorb(shared, state, outcome)
    swap = jax.random.bernoulli(key, shape=(state.vector.shape[1] // 2,))

    def swapped(first: Array, second: Array) -> list[Array]:
        chosen = jnp.broadcast_to(swap, first.shape)
        return [jnp.where(chosen, second, first), jnp.where(chosen, first, second)]

    def absorb(half: tuple) -> tuple[Any, Array]:
        return stepper.absorb((*shared[:2], half[0]), *half[1])

    halves = jax.tree.map(lambda x: jnp.stack(swapped(*jnp.split(x, 2, -1))), (state, outcome))
    after = jax.lax.map(absorb, (jnp.array([False, True]), halves))
    return jax.tree.map(lambda leaf: jnp.concatenate(swapped(*leaf), -1), after)
