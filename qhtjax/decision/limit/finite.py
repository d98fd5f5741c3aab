"""The overlap of the system and its field under two models with finitely many levels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.decision.limit.purification import Scaled, log_overlap, times
from qhtjax.decision.limit.sampling import count_bins, differ, over_time
from qhtjax.decision.limit.two_sided import TABULATED, Side, TwoSided, operator_at
from qhtjax.inference.linear import Precision
from qhtjax.linear.sparse import dagger, dense
from qhtjax.models.discrete.kraus import kraus_status
from qhtjax.models.discrete.model import DiscreteModel
from qhtjax.models.interface import Clock, controllers_status
from qhtjax.models.modulated import sample
from qhtjax.models.quantum import truncation
from qhtjax.models.quantum.equation import (
    MasterEquation,
    as_density_matrix,
    check_size,
    finite_status,
    is_hermitian,
)
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.models.quantum.structure import with_sparse_operators
from qhtjax.status import Status, enforce, flag, worst
from qhtjax.tracing import compiled, complex_dtype, is_concrete

_LEAK_BINS = 256  # in which functions of time are sampled for their peaks


def array_lengths(model: QuantumModel) -> set[int]:
    return {len(x) for x in model._equation.coefficients if not callable(x) and x.ndim}


def quantum_overlap(
    h0: QuantumModel, h1: QuantumModel, duration: float, precision: Precision, throw: bool
) -> tuple[Array, Any]:
    """The log of the overlap, and its `Status`."""
    _check_levels(h0, h1)
    check_size(h0.dimension, "The quantum limit needs one.")
    equations = [model._equation for model in (h0, h1)]
    if [type(x) for x in equations[0].detectors] != [type(x) for x in equations[1].detectors]:
        raise ValueError(Status.DIFFERENT_DETECTORS.message)
    bins, time = count_bins(*map(array_lengths, (h0, h1))), np.array(duration, precision.working)
    sides = [_side(equation) for equation in equations]
    settings = [[x for each in equation.detectors for x in each.settings] for equation in equations]
    status = worst(controllers_status(h0, h1), compiled(_status)(sides, settings, time, bins))
    if throw and is_concrete(status):
        enforce(None, status)

    arrays = any(not callable(x) and x.ndim for side in sides for x in side.coefficients)
    equation = TwoSided(sides[0], sides[1], time, bins if arrays else 1, precision.traced)
    for model, side in zip((h0, h1), sides, strict=True):
        clock = Clock.covering(duration, duration / (bins if array_lengths(model) else _LEAK_BINS))
        leaks = truncation.leak_rates(model._equation, clock, precision.working, model.truncated)
        if leaks is not None:
            leaky = dataclasses.replace(side, loss=leaks / float(clock.dt))
            alone = dataclasses.replace(equation, left=leaky, right=leaky)
            status = worst(status, compiled(_leak_status)(alone, model.initial))
    log, found = compiled(_overlap)(equation, h0.initial, h1.initial)
    return log, worst(status, found)


def _check_levels(h0: Any, h1: Any) -> None:
    if h0.dimension != h1.dimension:
        raise ValueError(
            f"The quantum limit compares states of one system, but h0 has {h0.dimension} levels "
            f"and h1 has {h1.dimension}. Write both in the larger space."
        )


def _side(equation: MasterEquation) -> Side:
    small = equation.dimension <= TABULATED
    equation = equation.map_matrices(dense) if small else with_sparse_operators(equation, False)
    jumps = *(detector.operator for detector in equation.detectors), *equation.dissipators
    return Side(equation.hamiltonian, jumps)


def _status(sides: list[Side], settings: list[list[Any]], duration: Array, bins: int) -> Array:
    def at(time: Array, bin: Array) -> Any:
        wide = complex_dtype(time.dtype)
        found = [
            flag(Status.DIFFERENT_DETECTORS, differ(*(sample(x, time, bin, wide) for x in pair)))
            for pair in zip(*settings, strict=True)
        ]
        for side in sides:
            operators = [operator_at(operator, time, bin) for operator in side.operators]
            found.append(finite_status(*jax.tree.leaves(operators)))
            if side.hamiltonian is not None:
                found.append(flag(Status.NOT_HERMITIAN, ~is_hermitian(operators[0])))
        return worst(*found)

    given = [*settings[0], *settings[1], *sides[0].coefficients, *sides[1].coefficients]
    return over_time(at, duration, bins, any(map(callable, given)))


def _overlap(equation: TwoSided, first: Array, second: Array) -> tuple[Array, Array]:
    wide = complex_dtype(equation.duration.dtype)
    return log_overlap(equation.evolve, first.astype(wide), second.astype(wide))


def _leak_status(equation: TwoSided, initial: Array) -> Any:
    """Whether the mean state loses too much weight through the top of a truncated oscillator."""
    equation, initial = jax.tree.map(_constant, (equation, initial))
    state = as_density_matrix(initial).astype(complex_dtype(equation.duration.dtype))
    end = equation.evolve(state, False)
    return worst(end.status, truncation.status(1 - jnp.trace(end.matrix).real * jnp.exp(end.log)))


def _constant(leaf: Any) -> Any:
    return jax.lax.stop_gradient(leaf) if isinstance(leaf, Array) else leaf


def discrete_overlap(
    h0: DiscreteModel, h1: DiscreteModel, duration: float, precision: Precision, throw: bool
) -> tuple[Array, Any]:
    """The same for `duration` steps, whose Kraus operators pair by outcome and position."""
    _check_levels(h0, h1)
    steps = int(Clock.covering(duration, 1).bins)
    if short := [len(x.kraus) for x in (h0, h1) if not x.cycle and len(x.kraus) < steps]:
        raise ValueError(f"`duration` counts steps here, and a model has only {min(short)}.")
    arrays = [(model.kraus, model.initial) for model in (h0, h1)]
    log, status = compiled(_discrete_overlap)(arrays, steps, complex_dtype(precision.working))
    return log, worst(status, kraus_status(h0.kraus), kraus_status(h1.kraus))


def _discrete_overlap(arrays: Any, steps: int, dtype: np.dtype) -> tuple[Array, Array]:
    (left, first), (right, second) = jax.tree.map(lambda x: x.astype(dtype), arrays)
    paired = min(left.shape[2], right.shape[2])

    def evolve(start: Array, transposed: bool) -> Scaled:
        def step(carry: tuple[Array, Array], _: None) -> tuple[Any, Array]:
            count, matrix = carry
            index = steps - 1 - count if transposed else count
            a, b = left[index % len(left), :, :paired], right[index % len(right), :, :paired]
            if transposed:
                a, b = a.swapaxes(-1, -2), b.swapaxes(-1, -2)
            matrix = (a @ matrix[None, None] @ dagger(b)).sum((0, 1))
            size = abs(jax.lax.stop_gradient(matrix)).max()
            size = jnp.where(size > 0, size, 1)
            return (count + 1, times(matrix, 1 / size)), jnp.log(size)

        (_, end), logs = jax.lax.scan(step, (jnp.int32(0), start), length=steps)
        return Scaled(end, logs.sum(), np.int32(Status.OK))

    return log_overlap(evolve, first, second)
