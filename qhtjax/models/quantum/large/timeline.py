"""A master equation of sparse operators, laid over the bins of a run."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.detectors import dark_rate_status, efficiency_status
from qhtjax.models.interface import Clock
from qhtjax.models.modulated import sample, terms
from qhtjax.models.quantum.equation import MasterEquation, finite_status, is_hermitian
from qhtjax.models.quantum.timeline import NEGLIGIBLE, POINTS, WEIGHTS, hardest
from qhtjax.solvers.generator import above_zero
from qhtjax.solvers.large.flows import Links
from qhtjax.solvers.large.generator import (
    Clicks,
    Currents,
    SparseGenerator,
    multiple_of_identity,
    times,
)
from qhtjax.solvers.large.step import Recipe, Step, measure
from qhtjax.solvers.large.survey import Bounds, bounds
from qhtjax.solvers.sparse import AbstractOperator, Banded, probes, total
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import complex_dtype, is_concrete


def is_known(value: Any, expected: float) -> bool:
    """Whether a detector's setting is concretely `expected` at all times."""
    return (
        not callable(value) and is_concrete(value) and bool((np.asarray(value) == expected).all())
    )


class SparseTimeline(eqx.Module):
    """The counterpart of `Timeline`.

    Attributes:
        bases: For each detector of currents, a basis that makes its operator diagonal, or `None`.
        lossy: For each detector of currents and then each counter, whether η may be below 1.
        displaced: For each counter, whether it may have a local oscillator.
    """

    equation: MasterEquation
    clock: Clock
    bases: list[Any]
    dtype: np.dtype = eqx.field(static=True)
    lossy: tuple[bool, ...] = eqx.field(static=True)
    displaced: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def of(
        cls, equation: MasterEquation, clock: Clock, bases: list, dtype: Any
    ) -> "SparseTimeline":
        detectors = [*equation.current_detectors, *equation.counters]
        lossy = tuple(not is_known(detector.efficiency, 1) for detector in detectors)
        displaced = tuple(not is_known(each.local_oscillator, 0) for each in equation.counters)
        clock = clock if equation.varies else Clock(clock.dt, 1)
        return cls(equation, clock, bases, np.dtype(dtype), lossy, displaced)

    def at(self, bin: Any, fraction: Any = 0.5, step: Any = None) -> SparseGenerator:
        """The operators at `fraction` of `bin`, with `step` (by default, a bin) as unit of time."""
        equation, real, wide = self.equation, self.dtype, complex_dtype(self.dtype)
        time, step = self.clock.time(bin, fraction), self.clock.dt if step is None else step
        step = jnp.asarray(step, real)
        root = jnp.sqrt(step)

        def value(coefficient: Any, dtype: Any = real) -> Array:
            return sample(coefficient, time, self.clock.first + bin, dtype)

        def matrix(operator: Any) -> AbstractOperator:
            parts = terms(operator)
            return total([x.operator.astype(wide) * value(x.coefficient, wide) for x in parts])

        def currents(detector: Any, lossy: bool) -> Currents:
            amplitudes = detector.amplitudes(*(value(x, wide) for x in detector.settings[1:]))
            operator = times(matrix(detector.operator), root)
            efficiency = above_zero(value(detector.efficiency))
            return Currents(operator, efficiency, jnp.asarray(amplitudes, wide), lossy)

        def clicks(counter: Any, lossy: bool, displaced: bool) -> Clicks:
            operator, amplitude = matrix(counter.operator), value(counter.local_oscillator, wide)
            both = operator + multiple_of_identity(amplitude, operator) if displaced else operator
            return Clicks(
                times(operator, root),
                value(counter.efficiency),
                value(counter.dark_rate) * step,
                amplitude * root.astype(wide) if displaced else None,
                times(both, root),
                lossy,
            )

        hamiltonian: AbstractOperator = Banded.from_diagonal(jnp.zeros(equation.dimension, wide))
        if equation.hamiltonian is not None:
            hamiltonian = times(matrix(equation.hamiltonian), step)
        lossy_counters = self.lossy[len(equation.current_detectors) :]
        return SparseGenerator(
            hamiltonian,
            tuple(times(matrix(jump), root) for jump in equation.dissipators),
            tuple(map(currents, equation.current_detectors, self.lossy)),
            tuple(map(clicks, equation.counters, lossy_counters, self.displaced)),
        )

    def steady_measurements(self, recipe: Recipe) -> list[Links | None]:
        """The stages of each detector of currents that does not depend on time."""
        stages = self._measure(self.at(jnp.int32(0)), recipe)
        alone = [MasterEquation(None, (), (x,), 0) for x in self.equation.current_detectors]
        return [None if each.varies else x for each, x in zip(alone, stages, strict=True)]

    def _measure(self, generator: SparseGenerator, recipe: Recipe) -> list[Links]:
        wide = complex_dtype(self.dtype)
        bases = [None if basis is None else jnp.asarray(basis).astype(wide) for basis in self.bases]
        return list(map(measure, generator.currents, recipe.series, bases))

    def build(self, bin: Any, recipe: Recipe, steady: list[Links | None] | None = None) -> Step:
        """The step of `bin`, which takes what it can from `steady_measurements`."""
        generator = self.at(bin)
        stages = self._measure(generator, recipe)
        if steady is not None:
            stages = [kept or fresh for kept, fresh in zip(steady, stages, strict=True)]
        return Step.of(generator, recipe, stages)

    def survey(self, recipe: Recipe) -> tuple[Bounds, Array, Array]:
        """The hardest that any bin is, `Survey.variation`, and the `Status` of the operators."""

        def one(bin: Array) -> tuple[Bounds, Array, Array]:
            generator = jax.lax.stop_gradient(self.at(bin))
            found = bounds(generator, recipe)
            variation = self._variation(bin) if self.equation.has_functions else 0 * found.clicks
            return found, variation, _status(generator)

        if not self.equation.varies:
            return one(jnp.int32(0))
        return hardest(self.clock, one, max(1, 1024 // self.equation.dimension))

    def _variation(self, bin: Array) -> Array:
        """`Timeline.variation` for one bin, with operators sized on a probe."""
        wide = complex_dtype(self.dtype)
        probe = probes(self.equation.dimension, 1, wide)[:, 0]
        silenced = jax.tree.map(
            lambda x: np.zeros(()) if callable(x) else x, self, is_leaf=callable
        )

        def effects(timeline: SparseTimeline, fraction: Any) -> Array:
            generator = jax.lax.stop_gradient(timeline.at(bin, fraction))
            seen = [x.measured * x.amplitudes[0] for x in generator.currents]
            seen += [x.measured for x in generator.counters]
            dark = [jnp.full(len(probe), jnp.sqrt(x.dark_rate), wide) for x in generator.counters]
            operators = generator.hamiltonian, *generator.jumps, *seen
            return jnp.stack([*(operator.apply(probe) for operator in operators), *dark])

        def size(values: Array) -> Array:
            return jnp.abs(values).max(-1)

        points = jnp.asarray(POINTS.tolist(), self.clock.dt.dtype)
        samples = jax.vmap(lambda fraction: effects(self, fraction))(points)
        mean = jnp.tensordot(WEIGHTS.astype(wide), samples - samples[len(points) // 2][None], 1)
        largest = size(samples).max(0)
        # Magnus's second term, from the Hamiltonian at two Gauss points.
        early, late = (self.at(bin, 0.5 + x / 12**0.5).hamiltonian for x in (-1, 1))
        ordering = size(early.apply(late.apply(probe)) - late.apply(early.apply(probe))) / 48**0.5
        missed = (size(mean) * largest.at[0].set(1)).sum() + jax.lax.stop_gradient(ordering)
        varying = size(samples[:, 0] - effects(silenced, 0.5)[:1]).max() + (largest[1:] ** 2).sum()
        return missed / (jnp.minimum(varying, 1) + NEGLIGIBLE)


def _status(generator: SparseGenerator) -> Array:
    return worst(
        jnp.int32(Status.OK),
        finite_status(*jax.tree.leaves(generator)),
        flag(Status.NOT_HERMITIAN, ~is_hermitian(generator.hamiltonian)),
        *(efficiency_status(detector.efficiency) for detector in generator.detectors),
        *(dark_rate_status(counter.dark_rate) for counter in generator.counters),
    )
