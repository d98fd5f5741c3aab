"""A master equation laid over the bins of a run."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.sparse import Operator, Sparse, concatenate, dagger, dense, norm, probes
from qhtjax.models.interface import Clock
from qhtjax.models.modulated import sample
from qhtjax.models.quantum.equation import MasterEquation, generator_status
from qhtjax.solvers.bin_map import AbstractBinMap, Outcome, Structure, either
from qhtjax.solvers.centring import Centring
from qhtjax.solvers.classes import MOST_LINKED
from qhtjax.solvers.generator import Generator
from qhtjax.solvers.ramps import is_steep
from qhtjax.solvers.solver import AbstractBinSolver, Bin
from qhtjax.solvers.stages import evolution
from qhtjax.solvers.survey import Survey, couplings, profile, survey
from qhtjax.status import worst
from qhtjax.tracing import compiled, complex_dtype, held, is_concrete, now, run_once

_NODES, WEIGHTS = np.polynomial.legendre.leggauss(13)
POINTS, WEIGHTS = (_NODES + 1) / 2, WEIGHTS / 2
_MOST_MISSED = 0.05  # nats in a bin
_TYPICAL_BINS = 2048  # over which the mean state is followed
NEGLIGIBLE = 3e-3  # radians a bin, against which errors are judged where all else is smaller


class Timeline(eqx.Module):
    """Attributes:
    bases: See `Bin`.
    judged: Whether `survey` judges each step on all levels. If not, a `Profile` must.
    """

    equation: MasterEquation
    clock: Clock
    dtype: np.dtype = eqx.field(static=True)
    centring: Centring = eqx.field(static=True, default=Centring())
    bases: tuple = ()
    judged: bool = eqx.field(static=True, default=True)

    def at(self, bin: Array, fraction: Any) -> Generator:
        time = self.clock.time(bin, fraction)
        return self.equation.generator(time, self.dtype, self.clock.first + bin)

    def at_edge(self, edge: Array) -> Generator:
        """The operators, in the user's units, at the start of the bin `edge`."""
        return self.at(edge, 0.0)

    def centred(self, bin: Array, fraction: Any = 0.5) -> Generator:
        """The operators as a solver sees them, in the units of one bin."""
        there, middle = (self.at(bin, x).per_step(self.clock.dt) for x in (fraction, 0.5))
        return self.centring.apply(there, middle)

    def build(
        self, bin: Array, solver: AbstractBinSolver, structure: Structure, sliced: bool = False
    ) -> AbstractBinMap:
        def at(fraction: Any) -> Generator:
            generator = self.at(bin, fraction).per_step(self.clock.dt)
            hamiltonian = (generator.hamiltonian + dagger(generator.hamiltonian)) / 2
            return dataclasses.replace(generator, hamiltonian=hamiltonian)

        varies = self.equation.has_functions
        return self.centring.build(
            at, lambda at: solver.build(Bin(at, varies, sliced, self.bases), structure)
        )

    def build_all(self, bins: Array, solver: AbstractBinSolver, structure: Structure) -> Any:
        """The maps of `bins`, along a first axis. Steep ones are sliced; see `ramps`."""
        ramps = solver.slices and self.equation.has_ramps and not structure.states.kets
        direct = ramps and not solver.tabulates_counts(structure)
        maps = jax.vmap(lambda bin: self.build(bin, solver, structure, direct))(bins)
        if direct or not ramps:
            return maps
        steep = jax.vmap(self._is_steep)(bins)

        def refined(bin: Array, steep: Array, plain: AbstractBinMap) -> AbstractBinMap:
            return either(steep, self.build(bin, solver, structure, sliced=True), plain)

        return jax.lax.cond(steep.any(), lambda: jax.vmap(refined)(bins, steep, maps), lambda: maps)

    def _is_steep(self, bin: Array) -> Array:
        return is_steep(self.at(bin, 0.05), self.at(bin, 0.95))

    def misses_clicks(
        self, bin: Array, states: Any, ends: tuple[Array, Array], counts: Any
    ) -> Array:
        """Whether an oscillator's variance over the bin would show in the chance of its `counts`.

        Kets, given at both `ends` of the bin, cannot hold that variance.
        """
        early, middle, late = (self.at(bin, 0.5 + x / 12**0.5) for x in (-1, 0, 1))
        variances = abs(late.local_oscillators - early.local_oscillators)[:, None] ** 2 / 4
        means, counts = states.means(middle.signals[len(middle.currents) :]), jnp.stack(counts)
        first, last = (held(means(x) / states.weight(x)[None]) for x in ends)
        rates = jnp.where(counts > 1, jnp.fmin(first, last), first)
        return (counts.astype(rates.dtype) * variances > _MOST_MISSED * abs(rates)).any(0)

    def _bins_at_once(self, numbers: int) -> int:
        """How many bins have about so many `numbers` in each operator."""
        dimension, sparse = self.equation.dimension, getattr(self.equation, "is_sparse", False)
        return max(1, numbers // dimension ** (2 - sparse))

    def survey(self) -> tuple[Survey, Array, Generator]:
        """The hardest that any bin is, and the `Status` of the operators over all bins.

        Lastly, a step in which each number has the value that is largest in any bin.
        """

        def one(bin: Array) -> tuple[Survey, Array, Generator]:
            generator = held(self.at(bin, 0.5))
            step = generator.per_step(self.clock.dt)
            status = worst(generator_status(generator), self.centring.status(step))
            step = self.centring.apply(step)
            found = survey(step)
            return found.judged(profile(step)) if self.judged else found, status, step

        if not self.equation.varies:
            return one(np.zeros((), np.int32))  # type: ignore[arg-type]
        return hardest(self.clock, one, self._bins_at_once(4096))

    def surveyed(self) -> tuple[Survey, Any, Generator]:
        """`survey` with the least compilation. Concrete results hold NumPy arrays."""
        if not is_concrete(self):
            return compiled(Timeline.survey)(self)
        with now(True), np.errstate(all="ignore"):  # what is not finite gets a status
            plain = not self.equation.varies and type(self.equation) is MasterEquation
            return jax.device_get(self.survey() if plain else run_once(Timeline.survey, self))

    def typical_populations(self, initial: Array, bins: Array, structure: Structure) -> Array:
        """Those of the mean state, summed over the first bins."""

        def stage(bin: Array) -> Any:
            return evolution(self.centred(bin).flow(), 1.0, structure)

        def step(bin: Array, both: tuple[Array, Array]) -> tuple[Array, Array]:
            state = (constant or stage(bin)).apply(both[0], Outcome((), ()))[0]
            return state, both[1] + state

        constant = None if self.equation.varies else stage(jnp.int32(0))
        start = initial[:, None], initial[:, None]
        total = jax.lax.fori_loop(np.int32(0), jnp.minimum(bins, _TYPICAL_BINS), step, start)[1]
        return structure.states.populations(total)[:, 0]

    def variation(self, steps: Array) -> Array:
        """The relative error of taking functions of time at the middle of each of `steps` steps.

        It is judged bin by bin, against the size of the terms that vary and of the damping.
        """
        silenced = jax.tree.map(
            lambda x: np.zeros(()) if callable(x) else x, self, is_leaf=callable
        )

        def operators(timeline: Timeline, bin: Array, fraction: Any) -> tuple[Operator, Operator]:
            """The drift and all jumps, and each counter's L + α."""
            generator = jax.lax.stop_gradient(timeline.centred(bin, fraction))
            flow, seen = generator.flow(clicks=False), [click.jumps for click in generator.clicks]
            return concatenate(
                [flow.drift[None], flow.jumps, generator.measured, *seen]
            ), generator.displaced

        def one(bin: Array) -> Array:
            steady = operators(silenced, bin, 0.5)

            def step(index: Array, sums: Array) -> Array:
                count = steps.astype(self.clock.dt.dtype)
                fractions = (
                    index.astype(count.dtype) + jnp.asarray(POINTS.tolist(), count.dtype)
                ) / count
                samples = jax.vmap(lambda x: operators(self, bin, x))(fractions)
                parts = steps.astype(self.dtype)
                sums += _step_error(samples[0], steady[0], parts)
                return sums.at[0].add(_nulling_error(samples[1], steady[1]) / parts**2)

            error, size = jax.lax.fori_loop(jnp.int32(0), steps, step, jnp.zeros(2, self.dtype))
            return error / (jnp.minimum(size, 1) + NEGLIGIBLE)

        return hardest(self.clock, one, self._bins_at_once(1024))


class Couplings(eqx.Module):
    """The largest `couplings` in the `steps` of a bin."""

    timeline: Timeline
    steps: int = eqx.field(static=True)

    def __call__(self, bin: Array) -> Array:
        clock = self.timeline.clock
        bin = jnp.minimum(bin, clock.bins - 1)
        fractions = (jnp.arange(self.steps, dtype=clock.dt.dtype) + 0.5) / self.steps
        each = jax.vmap(lambda x: couplings(self.timeline.centred(bin, x)))(fractions)
        largest = jax.tree.map(lambda x: x.max(0), each)
        return dense(largest).real if len(largest) <= MOST_LINKED else largest


def hardest(clock: Clock, measure: Callable[[Array], Any], size: int) -> Any:
    """Each number of `measure(bin)` where it is largest in size, taking `size` bins at a time."""

    def block(index: Array, largest: Any) -> Any:
        bins = jnp.minimum(index * size + jnp.arange(size, dtype=jnp.int32), clock.bins - 1)
        return jax.tree.map(_larger, largest, jax.vmap(measure)(bins))

    first = jnp.zeros((), jnp.int32)
    start = jax.tree.map(jnp.zeros_like, jax.eval_shape(measure, first))
    return jax.lax.fori_loop(first, (clock.bins - 1) // size + 1, block, start)


def _larger(first: Array, others: Array) -> Array:
    if not jnp.issubdtype(first.dtype, jnp.inexact):
        return jnp.maximum(first, others.max(0))
    if jnp.iscomplexobj(first):
        return jax.lax.complex(_larger(first.real, others.real), _larger(first.imag, others.imag))
    highest, lowest = jnp.maximum(first, others.max(0)), jnp.minimum(first, others.min(0))
    return jnp.where(-lowest > highest, lowest, highest)


def envelope(equation: MasterEquation, clock: Clock, dtype: Any) -> MasterEquation:
    """The constant equation in which each coefficient that varies has its largest size."""
    if not equation.varies:
        return equation
    values = equation.coefficients
    varying = {k: value for k, value in enumerate(values) if callable(value) or value.ndim}
    concrete = is_concrete(varying, clock)
    with now(concrete):
        peaks = compiled(_peaks)(varying, clock, np.dtype(dtype))
    peaks = jax.device_get(peaks) if concrete else peaks
    return equation.with_coefficients([peaks.get(k, value) for k, value in enumerate(values)])


def _peaks(coefficients: dict[int, Any], clock: Clock, dtype: np.dtype) -> dict[int, Array]:
    def sizes(bin: Array) -> dict[int, Array]:
        instant = clock.time(bin, 0.5), clock.first + bin, complex_dtype(dtype)
        values = {k: sample(coefficient, *instant) for k, coefficient in coefficients.items()}
        return jax.tree.map(jnp.abs, jax.lax.stop_gradient(values))

    return hardest(clock, sizes, 256)


def _step_error(samples: Operator, steady: Operator, steps: Array) -> Array:
    """One step's share of a bin's error and size, from its drift and jumps at `POINTS`."""

    def combined(weights: np.ndarray) -> Operator:
        return jax.tree.map(
            lambda x: jnp.tensordot(weights.astype(x.dtype), x - x[len(x) // 2][None], 1), samples
        )

    middle = jax.tree.map(lambda x: x[len(x) // 2], samples)[0]
    mean, slope = combined(WEIGHTS), combined(WEIGHTS * (POINTS - 0.5))[0]
    largest = jax.vmap(norm)(samples).max(0)
    to_rates = largest.at[0].set(1)  # a jump operator enters squared
    if isinstance(middle, Sparse):  # whose products may fill up
        probe = probes(len(middle), 1, middle.dtype)
        ordering = abs(slope @ (middle @ probe) - middle @ (slope @ probe)).max()
    else:
        ordering = norm(slope @ middle - middle @ slope)
    varying = jax.vmap(lambda each: norm(each[0] - steady[0]))(samples).max()
    error = (norm(mean) * to_rates).sum() + ordering / steps  # the last is Magnus's second term
    return jnp.stack([error, varying + (largest[1:] ** 2).sum()]) / steps


def _nulling_error(samples: Operator, steady: Operator) -> Array:
    """The error in pairs of clicks, in a step where a local oscillator changes by its own size."""
    size = jax.vmap(lambda each: norm(each - steady))(samples).max(0)
    change = norm(jax.tree.map(lambda x: x[-1] - x[0], samples))
    share = jnp.minimum(change / jnp.where(size > 0, size, 1), 1)
    return (share**2 * jax.vmap(norm)(samples).max(0) ** 4).sum() / 6
