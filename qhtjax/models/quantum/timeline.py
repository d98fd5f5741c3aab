"""A master equation laid over the bins of a run."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.interface import Clock
from qhtjax.models.modulated import sample
from qhtjax.models.quantum.equation import MasterEquation, generator_status
from qhtjax.solvers.bin_map import AbstractBinMap, Structure, either
from qhtjax.solvers.centring import Centring
from qhtjax.solvers.coordinates import rescale, to_matrix
from qhtjax.solvers.generator import Generator
from qhtjax.solvers.near_identity import norm
from qhtjax.solvers.ramps import is_steep
from qhtjax.solvers.solver import AbstractBinSolver, Bin
from qhtjax.solvers.survey import Survey, couplings, survey
from qhtjax.status import worst
from qhtjax.tracing import compiled, complex_dtype, is_concrete, now

_NODES, WEIGHTS = np.polynomial.legendre.leggauss(13)
POINTS, WEIGHTS = (_NODES + 1) / 2, WEIGHTS / 2
NEGLIGIBLE = 3e-3  # radians a bin, against which errors are judged where all else is smaller


class Timeline(eqx.Module):
    equation: MasterEquation
    clock: Clock
    dtype: np.dtype = eqx.field(static=True)
    centring: Centring = eqx.field(static=True, default=Centring())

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
            return eqx.tree_at(lambda x: x.hamiltonian, generator, replace_fn=_hermitian_part)

        varies = self.equation.has_functions
        return self.centring.build(at, lambda at: solver.build(Bin(at, varies, sliced), structure))

    def build_all(self, bins: Array, solver: AbstractBinSolver, structure: Structure) -> Any:
        """The maps of `bins`, along a first axis. Steep ones are sliced; see `ramps`."""
        ramps = solver.slices and self.equation.has_ramps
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

    def is_ever_steep(self) -> Array:
        return hardest(self.clock, self._is_steep, 16)

    def survey(self, typical: Array | None = None) -> tuple[Survey, Array]:
        """The hardest that any bin is, and the `Status` of the operators over all bins."""

        def one(bin: Array) -> tuple[Survey, Array]:
            generator = jax.lax.stop_gradient(self.at(bin, 0.5))
            step = generator.per_step(self.clock.dt)
            status = worst(generator_status(generator), self.centring.status(step))
            return survey(self.centring.apply(step), typical), status

        if not self.equation.varies:
            return one(jnp.zeros((), jnp.int32))
        return hardest(self.clock, one, max(1, 4096 // self.equation.dimension**2))

    def typical_state(self, initial: Array, bins: Array) -> Array:
        """The mean state of a constant equation, averaged over a time of about `bins`."""
        flow = self.centred(jnp.zeros((), jnp.int32)).flow().matrix
        resolvent = jnp.eye(len(flow), dtype=self.dtype) - bins.astype(self.dtype) * flow
        return to_matrix(rescale(jnp.linalg.solve(resolvent, initial)[:, None])[0][:, 0])

    def variation(self, steps: Array) -> Array:
        """The relative error of taking functions of time at the middle of each of `steps` steps.

        It is judged bin by bin, against the size of the terms that vary and of the damping.
        """
        silenced = jax.tree.map(
            lambda x: np.zeros(()) if callable(x) else x, self, is_leaf=callable
        )

        def operators(timeline: Timeline, bin: Array, fraction: Any) -> tuple[Array, Array]:
            """The drift and all jumps, and each counter's L + α."""
            generator = jax.lax.stop_gradient(timeline.centred(bin, fraction))
            flow, seen = generator.flow(clicks=False), [click.jumps for click in generator.clicks]
            every = jnp.concatenate([flow.drift[None], flow.jumps, generator.measured, *seen])
            return every, generator.displaced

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

        return hardest(self.clock, one, max(1, 1024 // self.equation.dimension**2))


class Couplings(eqx.Module):
    """The largest `couplings` in the `steps` of a bin."""

    timeline: Timeline
    steps: int = eqx.field(static=True)

    def __call__(self, bin: Array) -> Array:
        clock = self.timeline.clock
        bin = jnp.minimum(bin, clock.bins - 1)
        fractions = (jnp.arange(self.steps, dtype=clock.dt.dtype) + 0.5) / self.steps
        return jax.vmap(lambda x: couplings(self.timeline.centred(bin, x)))(fractions).max(0)


def hardest(clock: Clock, measure: Callable[[Array], Any], size: int) -> Any:
    """The largest of each leaf of `measure(bin)` over the bins, `size` of them at a time."""

    def block(index: Array, largest: Any) -> Any:
        bins = jnp.minimum(index * size + jnp.arange(size, dtype=jnp.int32), clock.bins - 1)
        return jax.tree.map(lambda a, b: jnp.maximum(a, b.max(0)), largest, jax.vmap(measure)(bins))

    first = jnp.zeros((), jnp.int32)
    start = jax.tree.map(jnp.zeros_like, jax.eval_shape(measure, first))
    return jax.lax.fori_loop(first, (clock.bins - 1) // size + 1, block, start)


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


def _step_error(samples: Array, steady: Array, steps: Array) -> Array:
    """One step's share of a bin's error and size, from its drift and jumps at `POINTS`."""
    middle = samples[len(samples) // 2]
    mean, slope = (
        jnp.tensordot(weights.astype(samples.dtype), samples - middle[None], 1)
        for weights in (WEIGHTS, WEIGHTS * (POINTS - 0.5))
    )
    largest = norm(samples).max(0)
    to_rates = largest.at[0].set(1)  # a jump operator enters squared
    ordering = norm(slope[0] @ middle[0] - middle[0] @ slope[0]) / steps  # Magnus's second term
    varying = norm(samples[:, 0] - steady[:1]).max()
    error = (norm(mean) * to_rates).sum() + ordering
    return jnp.stack([error, varying + (largest[1:] ** 2).sum()]) / steps


def _nulling_error(samples: Array, steady: Array) -> Array:
    """The error in pairs of clicks, in a step where a local oscillator changes by its own size."""
    size, change = norm(samples - steady[None]).max(0), norm(samples[-1] - samples[0])
    share = jnp.minimum(change / jnp.where(size > 0, size, 1), 1)
    return (share**2 * norm(samples).max(0) ** 4).sum() / 6


def _hermitian_part(matrix: Array) -> Array:
    return (matrix + matrix.conj().T) / 2
