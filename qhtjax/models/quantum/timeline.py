"""A master equation laid over the bins of a run."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.interface import Clock
from qhtjax.models.modulated import sample
from qhtjax.models.quantum.equation import MasterEquation, generator_status
from qhtjax.solvers.bin_map import AbstractBinMap, Structure
from qhtjax.solvers.generator import Generator
from qhtjax.solvers.solver import AbstractBinSolver, Bin
from qhtjax.solvers.survey import Survey, survey
from qhtjax.tracing import complex_dtype

_GAUSS_POINTS = 0.5 + math.sqrt(0.15) * np.array([-1.0, 0.0, 1.0])


class Timeline(eqx.Module):
    equation: MasterEquation
    clock: Clock
    dtype: np.dtype = eqx.field(static=True)

    def _at(self, bin: Array, fraction: Any) -> Generator:
        time = self.clock.time(bin, fraction)
        return self.equation.generator(time, self.dtype, self.clock.first + bin)

    def at_edge(self, edge: Array) -> Generator:
        """The operators, in the user's units, at the start of the bin `edge`."""
        return self._at(edge, 0.0)

    def build(self, bin: Array, solver: AbstractBinSolver, structure: Structure) -> AbstractBinMap:
        def at(fraction: Any) -> Generator:
            generator = self._at(bin, fraction).per_step(self.clock.dt)
            return eqx.tree_at(lambda x: x.hamiltonian, generator, replace_fn=_hermitian_part)

        return solver.build(Bin(at, any(map(callable, self.equation.coefficients))), structure)

    def survey(self, typical: Array | None = None) -> tuple[Survey, Array]:
        """The hardest that any bin is, and the `Status` of the operators over all bins."""

        def one(bin: Array) -> tuple[Survey, Array]:
            generator = jax.lax.stop_gradient(self._at(bin, 0.5))
            return survey(generator.per_step(self.clock.dt), typical), generator_status(generator)

        first = jnp.zeros((), jnp.int32)
        if not self.equation.varies:
            return one(first)
        size = max(1, 4096 // self.equation.dimension**2)

        def block(index: Array, carry: Any) -> Any:
            bins = index * size + jnp.arange(size, dtype=jnp.int32)
            inside = jnp.minimum(bins, self.clock.bins - 1)
            found = jax.tree.map(lambda x: x.max(0), jax.vmap(one)(inside))
            bends = jnp.where((bins == inside)[:, None, None], jax.vmap(self._bends)(inside), 0)
            return jax.tree.map(jnp.maximum, carry[0], found), carry[1] + bends.sum(0)

        start = jax.tree.map(
            jnp.zeros_like, jax.eval_shape(lambda: (one(first), self._bends(first)))
        )
        blocks = (self.clock.bins - 1) // size + 1
        (hardest, status), (bend, level) = jax.lax.fori_loop(first, blocks, block, start)
        variation = jnp.max(jnp.where(level > 0, bend / level, 0), initial=0)
        return eqx.tree_at(lambda x: x.variation, hardest, variation), status

    def _bends(self, bin: Array) -> Array:
        """For each function of time: how far its mid-bin value is from its mean, and its size."""
        functions = filter(callable, self.equation.coefficients)
        times, dtype = (
            [self.clock.time(bin, float(x)) for x in _GAUSS_POINTS],
            complex_dtype(self.dtype),
        )
        values = jnp.asarray([[sample(f, t, bin, dtype) for t in times] for f in functions], dtype)
        before, middle, after = jax.lax.stop_gradient(values).reshape(-1, 3).T
        bend = jnp.abs(before - 2 * middle + after) * 5 / 18
        return jnp.stack([bend, (jnp.abs(before) + jnp.abs(middle) + jnp.abs(after)) / 3])


def _hermitian_part(matrix: Array) -> Array:
    return (matrix + matrix.conj().T) / 2
