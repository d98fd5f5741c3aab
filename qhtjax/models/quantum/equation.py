"""A monitored master equation as its user wrote it, and its operators at any instant."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.linear.sparse import Operator, Sparse, dagger, stack, times
from qhtjax.models.detectors import (
    AbstractCurrentDetector,
    AbstractDetector,
    Counter,
    dark_rate_status,
    efficiency_status,
)
from qhtjax.models.matrices import AbstractMatrix, as_sparse
from qhtjax.models.modulated import OperatorSum, Term, evaluate, map_matrices, sample, terms
from qhtjax.solvers.generator import Generator, above_zero
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, complex_dtype

INPUT_TOLERANCE = 1e-5  # lets through what was rounded to float32, and no more
_LARGEST_MATRIX = 4096  # levels of a density matrix


class MasterEquation(eqx.Module):
    """Attributes:
    plain: For each detector, whether its phase or local oscillator is known to be 0, so that
        sparse operators need no room for it. Empty if that is not known.
    """

    hamiltonian: Any
    dissipators: tuple[Any, ...]
    detectors: tuple[AbstractDetector, ...]
    dimension: int = eqx.field(static=True)
    plain: tuple[bool, ...] = eqx.field(static=True, default=())

    @property
    def operators(self) -> list[Any]:
        driven = [] if self.hamiltonian is None else [self.hamiltonian]
        return [*driven, *self.dissipators, *(detector.operator for detector in self.detectors)]

    @property
    def matrices(self) -> list[Any]:
        return [term.operator for operator in self.operators for term in terms(operator)]

    @property
    def is_sparse(self) -> bool:
        """Whether the jump operators are `Sparse`, or the Hamiltonian if there are none."""
        return any(isinstance(each, Sparse) for each in self.matrices[-1:])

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
        return self.with_operators([map_matrices(function, each) for each in self.operators])

    def with_coefficients(self, values: list[Any]) -> "MasterEquation":
        """The equation whose `coefficients` are `values`."""
        given = iter(values)
        sums = [tuple(Term(next(given), x.operator) for x in terms(y)) for y in self.operators]
        changed = self.with_operators(list(map(OperatorSum, sums)))
        detectors = tuple(
            eqx.tree_at(lambda x: x.settings, each, tuple(next(given) for _ in each.settings))
            for each in changed.detectors
        )
        return dataclasses.replace(changed, detectors=detectors)

    def with_operators(self, changed: list[Any]) -> "MasterEquation":
        hamiltonian = None if self.hamiltonian is None else changed.pop(0)
        dissipators = tuple(changed.pop(0) for _ in self.dissipators)
        detectors = tuple(
            eqx.tree_at(lambda each: each.operator, detector, operator)
            for detector, operator in zip(self.detectors, changed, strict=True)
        )
        return MasterEquation(hamiltonian, dissipators, detectors, self.dimension, self.plain)

    def generator(self, time: Any, dtype: Any, bin: Any = None) -> Generator:
        """The operators at `time`, which lies in `bin`, with the precision of `dtype`."""
        wide, size = complex_dtype(dtype), self.dimension
        one: Any = Sparse.identity(size, wide) if self.is_sparse else np.eye(size, dtype=wide)
        plain = {id(x) for x, known in zip(self.detectors, self.plain, strict=False) if known}

        def matrix(operator: Any) -> Operator:
            return evaluate(operator, time, bin, dtype)

        def settings(values: list[Any], dtype: Any = dtype) -> Any:
            values = [sample(value, time, bin, dtype) for value in values]
            return array_module(values).asarray(values, dtype)

        def measured(detector: Any) -> list[Operator]:
            operator = matrix(detector.operator)
            if id(detector) in plain and len(detector.kinds) == 1:
                return [operator]
            amplitudes = detector.amplitudes(*settings(list(detector.settings[1:]), wide))
            return [times(amplitude, operator) for amplitude in amplitudes]

        currents = [(x, each) for each in self.current_detectors for x in measured(each)]
        efficiencies = [above_zero(sample(x.efficiency, time, bin, dtype)) for _, x in currents]
        counters = displaced = stack([matrix(counter.operator) for counter in self.counters], one)
        oscillators = np.zeros(len(counters), dtype if self.plain else wide)
        if any(id(counter) not in plain for counter in self.counters):
            oscillators = settings([counter.local_oscillator for counter in self.counters], wide)
            displaced = counters + times(oscillators, one)
        return Generator(
            one * 0 if self.hamiltonian is None else matrix(self.hamiltonian),
            stack([matrix(operator) for operator in self.dissipators], one),
            stack([operator for operator, _ in currents], one),
            array_module(efficiencies).asarray(efficiencies, dtype),
            counters,
            settings([counter.efficiency for counter in self.counters]),
            settings([counter.dark_rate for counter in self.counters]),
            oscillators,
            displaced,
        )


def is_hermitian(matrix: Any) -> Any:
    """Compared element by element, so that one large frequency hides no fault in a small one."""
    matrix = as_sparse(matrix) if isinstance(matrix, AbstractMatrix) else matrix
    size = abs(matrix) + abs(dagger(matrix))
    excess = abs(matrix - dagger(matrix)) - size * INPUT_TOLERANCE
    size, excess = (x.values if isinstance(x, Sparse) else x for x in (size, excess))
    return (excess <= 16 * float(jnp.finfo(matrix.dtype).eps) * size.max(initial=0)).all()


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
