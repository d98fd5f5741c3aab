"""Choosing between dense and sparse operators, and between density matrices and kets."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from qhtjax.models.interface import AbstractStepper, Clock
from qhtjax.models.quantum import planning
from qhtjax.models.quantum.equation import MasterEquation, as_density_matrix
from qhtjax.models.quantum.stepper import Memory
from qhtjax.models.quantum.truncation import Truncated
from qhtjax.tracing import complex_dtype


def gives_kets(equation: MasterEquation, initial: Any) -> bool:
    return False


def initial_state(equation: MasterEquation, initial: Any, dtype: Any) -> Array:
    return jnp.asarray(as_density_matrix(initial), complex_dtype(dtype))


def initial_memory(state: Array) -> Any:
    return Memory(
        state, jnp.eye(len(state), dtype=state.dtype), jnp.zeros(len(state), state.real.dtype)
    )


def resumed(initial: Any, memory: Any) -> Any:
    return initial


def plan(
    equation: MasterEquation,
    initial: Any,
    clock: Clock,
    solver: Any,
    dtype: Any,
    max_counts: int | None,
    draws: bool,
    truncated: Truncated,
) -> AbstractStepper:
    return planning.plan(equation, initial, clock, solver, dtype, max_counts, draws)
