"""A monitored master equation as its user wrote it, and its operators at any instant."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.models.detectors import (
    AbstractCurrentDetector,
    AbstractDetector,
    Counter,
    dark_rate_status,
    efficiency_status,
)
from qhtjax.models.modulated import OperatorSum, Term, evaluate, map_matrices, sample, terms
from qhtjax.solvers.coordinates import dagger
from qhtjax.solvers.generator import Generator, above_zero
from qhtjax.solvers.sparse import AbstractOperator, Banded, probes
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, complex_dtype

INPUT_TOLERANCE = 1e-5  # lets through what was rounded to float32, and no more
_LARGEST_MATRIX = 4096  # levels of a density matrix


class MasterEquation(eqx.Module):
    hamiltonian: Any
    dissipators: tuple[Any, ...]
    detectors: tuple[AbstractDetector, ...]
    dimension: int = eqx.field(static=True)

    @property
    def operators(self) -> list[Any]:
        driven = [] if self.hamiltonian is None else [self.hamiltonian]
        return [*driven, *self.dissipators, *(detector.operator for detector in self.detectors)]

    @property
    def coefficients(self) -> list[Any]:
        factors = [term.coefficient for operator in self.operators for term in terms(operator)]
        return factors + [setting for detector in self.detectors for setting in detector.settings]

    @property
    def varies(self) -> bool:
        return any(callable(value) or value.ndim for value in self.coefficients)

    @property
    def has_functions(self) -> bool:
        return any(map(callable, self.coefficients))

    @property
    def has_ramps(self) -> bool:
        """Whether a local oscillator can change within a bin."""
        return any(callable(counter.local_oscillator) for counter in self.counters)

    @property
    def current_detectors(self) -> list[AbstractCurrentDetector]:
        return [each for each in self.detectors if isinstance(each, AbstractCurrentDetector)]

    @property
    def counters(self) -> list[Counter]:
        return [each for each in self.detectors if isinstance(each, Counter)]

    @property
    def current_operators(self) -> list[Any]:
        """The operator behind each current, up to a factor."""
        return [each.operator for each in self.current_detectors for _ in each.kinds]

    @property
    def current_sources(self) -> tuple[int, ...]:
        """For each current, the number of its detector."""
        detectors = enumerate(self.current_detectors)
        return tuple(number for number, each in detectors for _ in each.kinds)

    @property
    def channel_kinds(self) -> tuple[str, ...]:
        return tuple(kind for detector in self.detectors for kind in detector.kinds)

    @property
    def channel_order(self) -> np.ndarray:
        """For each channel in the detectors' order, its place among currents and then counters."""
        counted = [kind == "counts" for kind in self.channel_kinds]
        return np.argsort(np.argsort(counted, kind="stable"))

    def map_matrices(self, function: Callable[[Any], Any]) -> "MasterEquation":
        return self._with_operators([map_matrices(function, each) for each in self.operators])

    def with_coefficients(self, values: list[Any]) -> "MasterEquation":
        """The equation whose `coefficients` are `values`."""
        given = iter(values)
        sums = [tuple(Term(next(given), x.operator) for x in terms(y)) for y in self.operators]
        changed = self._with_operators(list(map(OperatorSum, sums)))
        detectors = tuple(
            eqx.tree_at(lambda x: x.settings, each, tuple(next(given) for _ in each.settings))
            for each in changed.detectors
        )
        return dataclasses.replace(changed, detectors=detectors)

    def _with_operators(self, changed: list[Any]) -> "MasterEquation":
        hamiltonian = None if self.hamiltonian is None else changed.pop(0)
        dissipators = tuple(changed.pop(0) for _ in self.dissipators)
        detectors = tuple(
            eqx.tree_at(lambda each: each.operator, detector, operator)
            for detector, operator in zip(self.detectors, changed, strict=True)
        )
        return MasterEquation(hamiltonian, dissipators, detectors, self.dimension)

    def generator(self, time: Any, dtype: Any, bin: Any = None) -> Generator:
        """The operators at `time`, which lies in `bin`, with the precision of `dtype`."""
        wide, shape = complex_dtype(dtype), (self.dimension,) * 2

        def matrix(operator: Any) -> Any:
            return evaluate(operator, time, bin, dtype)

        def matrices(values: list[Any]) -> Any:
            return jnp.stack(values) if values else jnp.zeros((0, *shape), wide)

        def settings(values: list[Any], dtype: Any = dtype) -> Any:
            return jnp.asarray([sample(value, time, bin, dtype) for value in values], dtype)

        currents = [
            (amplitude * matrix(detector.operator), detector.efficiency)
            for detector in self.current_detectors
            for amplitude in detector.amplitudes(*settings(list(detector.settings[1:]), wide))
        ]
        counters = matrices([matrix(counter.operator) for counter in self.counters])
        oscillators = settings([counter.local_oscillator for counter in self.counters], wide)
        return Generator(
            jnp.zeros(shape, wide) if self.hamiltonian is None else matrix(self.hamiltonian),
            matrices([matrix(operator) for operator in self.dissipators]),
            matrices([operator for operator, _ in currents]),
            jnp.asarray([above_zero(sample(x, time, bin, dtype)) for _, x in currents], dtype),
            counters,
            settings([counter.efficiency for counter in self.counters]),
            settings([counter.dark_rate for counter in self.counters]),
            oscillators,
            counters + oscillators[:, None, None] * jnp.eye(self.dimension, dtype=wide)[None],
        )


def is_hermitian(matrix: Any) -> Any:
    """Compared element by element, so that one large frequency hides no fault in a small one."""
    if isinstance(matrix, AbstractOperator):
        return _is_hermitian_operator(matrix)
    size = abs(matrix) + abs(dagger(matrix))
    allowed = INPUT_TOLERANCE * size + 16 * jnp.finfo(matrix.dtype).eps * size.max()
    return (abs(matrix - dagger(matrix)) <= allowed).all()


def _is_hermitian_operator(matrix: AbstractOperator) -> Any:
    """A sparse one is compared row by row, and its diagonal on its own."""
    outside = matrix - Banded.from_diagonal(matrix.diagonal)
    excess = (outside - outside.dagger).apply(probes(matrix.dimension, 1, matrix.dtype))[:, 0]
    rounding = 16 * jnp.finfo(matrix.dtype).eps * matrix.column_sums.max()
    real = abs(matrix.diagonal.imag) <= INPUT_TOLERANCE * abs(matrix.diagonal) + rounding
    return (real & (abs(excess) <= 2 * INPUT_TOLERANCE * outside.column_sums + rounding)).all()


def finite_status(*arrays: Any) -> Any:
    xp = array_module(arrays)
    return worst(*(flag(Status.NOT_FINITE, ~xp.isfinite(array).all()) for array in arrays))


def generator_status(generator: Generator) -> Any:
    """Whether the operators at one instant make a valid master equation."""
    return worst(
        finite_status(*jax.tree.leaves(generator)),
        flag(Status.NOT_HERMITIAN, ~is_hermitian(generator.hamiltonian)),
        efficiency_status(generator.current_efficiencies),
        efficiency_status(generator.counter_efficiencies),
        dark_rate_status(generator.dark_rates),
    )


def check_size(dimension: int, advice: str) -> None:
    if dimension > _LARGEST_MATRIX:
        raise ValueError(
            f"The model has {dimension:,} levels, and the limit for density matrices is "
            f"{_LARGEST_MATRIX:,}. {advice}"
        )


def as_density_matrix(initial: Any) -> Any:
    """A ket or a density matrix as a density matrix of trace 1."""
    xp = array_module(initial)
    initial = xp.asarray(initial)
    matrix = xp.outer(initial, initial.conj()) if initial.ndim == 1 else initial
    return matrix / xp.trace(matrix)


def state_status(initial: Any) -> Any:
    xp = array_module(initial)
    initial = np.asarray(initial) if xp is np else jax.lax.stop_gradient(initial)
    if initial.shape not in (initial.shape[:1], initial.shape[:1] * 2):
        raise ValueError("This is a batch of models. Map over it with `jax.vmap`.")
    if initial.ndim == 1:
        valid = abs((abs(initial) ** 2).sum() - 1) <= INPUT_TOLERANCE
    else:
        lowest = xp.linalg.eigvalsh(xp.nan_to_num(initial))[0]
        unit = abs(xp.trace(initial) - 1) <= INPUT_TOLERANCE
        valid = unit & is_hermitian(initial) & (lowest >= -INPUT_TOLERANCE)
    return flag(Status.NOT_A_STATE, ~valid)
