"""A filter's step as a linear map from edge to edge, whose transpose is the retrofilter."""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.sparse import dagger
from qhtjax.solvers import coordinates, rows
from qhtjax.solvers.bin_map import Outcome
from qhtjax.solvers.classes import Classes
from qhtjax.solvers.coordinates import to_coordinates, to_matrix
from qhtjax.solvers.pulses import Pulses
from qhtjax.solvers.rows import Rows
from qhtjax.tracing import complex_dtype


class Space(eqx.Module):
    """Vectors that hold one Hermitian matrix for each of some classical cells, cell by cell.

    A quantum system has one cell, and a classical process has matrices of size 1. States and
    effects are both such vectors. Their masses are the diagonal elements.

    Attributes:
        cells: The shape of the classical part.
        dimension: The levels of the quantum part, or `None`.
        unrolled: Whether steps take vectors as tuples. See `rows`.
        basis: The basis of the matrices, if it is not the user's.
    """

    cells: tuple[int, ...] = eqx.field(static=True, default=())
    dimension: int | None = eqx.field(static=True, default=None)
    unrolled: bool = eqx.field(static=True, default=False)
    basis: Any = None

    @property
    def levels(self) -> int:
        return self.dimension or 1

    @property
    def size(self) -> int:
        return math.prod(self.cells) * self.levels**2

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one state or effect, as users write it."""
        return self.cells + (() if self.dimension is None else (self.dimension,) * 2)

    def identity(self, dtype: Any) -> np.ndarray:
        return np.tile(np.eye(self.levels, dtype=dtype).ravel(), math.prod(self.cells))

    def uniform(self, lanes: int, dtype: Any) -> Array:
        """The fully mixed state, stacked."""
        identity = self.identity(dtype)
        return jnp.broadcast_to((identity / identity.sum())[:, None], (self.size, lanes))

    def metric(self, dtype: Any) -> Any:
        """The weights with which two vectors multiply to `tr(Eρ)`."""
        return 2 - self.identity(dtype)

    def lay_out(self, vectors: Array) -> Rows:
        return tuple(vectors) if self.unrolled else vectors

    def masses(self, vectors: Rows) -> Rows:
        if self.levels == 1:
            return vectors
        return rows.take(vectors, np.flatnonzero(self.identity(bool)).astype(np.int32))

    def trace(self, vectors: Rows) -> Array:
        return rows.total(self.masses(vectors))

    def _by_cell(self, function: Any, *operands: Array) -> Array:
        """Apply a function of one cell's stacked rows to all cells."""
        lanes, cells = operands[0].shape[1], math.prod(self.cells)
        return jax.vmap(function)(*(x.reshape(cells, -1, lanes) for x in operands)).reshape(
            -1, lanes
        )

    def weigh(self, vectors: Array, logs: Array) -> Array:
        """Multiply each mass by `exp(logs)`, and the coherences to match."""
        if self.levels == 1:
            return vectors * jnp.exp(logs)
        return self._by_cell(coordinates.lift, vectors, logs)

    def repair(self, vectors: Array) -> Array:
        """Undo the rounding that has left a vector not quite positive."""
        if self.levels == 1:
            return vectors - jax.lax.stop_gradient(jnp.minimum(vectors, 0))
        return self._by_cell(coordinates.repair, vectors)

    def blocks(self, vectors: Array) -> Array:
        """`(size, lanes)` vectors as `(lanes, *cells, levels, levels)` matrices in `basis`."""
        return to_matrix(vectors.T.reshape(-1, *self.cells, self.levels**2))

    def from_blocks(self, matrices: Array) -> Array:
        return to_coordinates(matrices).reshape(len(matrices), -1).T

    def expose(self, vectors: Array) -> Array:
        """`(size, lanes)` vectors as users write them, with the lanes first."""
        if self.dimension is None:
            return vectors.T.reshape(-1, *self.cells)
        matrices = self.blocks(vectors)
        if self.basis is None:
            return matrices
        basis = jnp.asarray(self.basis).astype(matrices.dtype)
        return basis @ matrices @ dagger(basis)

    def conceal(self, values: Array, dtype: Any) -> Array:
        """The inverse of `expose`."""
        if self.dimension is None:
            return values.reshape(len(values), -1).T.astype(dtype)
        matrices = values.astype(complex_dtype(dtype))
        if self.basis is not None:
            basis = jnp.asarray(self.basis).astype(matrices.dtype)
            matrices = dagger(basis) @ matrices @ basis
        return self.from_blocks(matrices)


class AbstractLinearForm(eqx.Module):
    """The unnormalised filter of `stepper`, on the vectors of `space`."""

    stepper: eqx.AbstractVar[Any]
    space: eqx.AbstractVar[Space]

    @abc.abstractmethod
    def step(self, shared: Any, vectors: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        """One bin, from edge to edge: the vectors, and the log of a factor left out of them."""

    @abc.abstractmethod
    def pack(self, state: Any) -> tuple[Array, Array | None]:
        """A settled state as stacked vectors, and the depths of its masses (see `holding`)."""

    @abc.abstractmethod
    def unpack(self, vectors: Rows) -> Any:
        """Vectors of trace 1 as a state that the stepper's readouts accept."""

    @property
    def classes(self) -> Classes | Pulses | None:
        """Those of the masses, if there are several."""
        return self.stepper.classes

    @property
    def settings(self) -> int:
        """How many real numbers a controller sets in each bin, from the record so far."""
        return 0

    def settings_at(self, state: Any, edge: Array) -> Array:
        """Those `(settings, lanes)` numbers for the bin from `edge`, given the filter's state.

        `step` gets them back as further currents, after those of the record.
        """
        raise TypeError("This model has no controller.")

    @property
    def reviewed(self) -> bool:
        """Whether the stepper's `review` can find fault, so that the filter must be run too."""
        return True

    def transposed_step(self, shared: Any, effects: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        """The effects before a bin, given those after it, and the log of a factor left out."""
        space, lane = self.space, jax.tree.leaves(effects)[0]
        metric = space.metric(lane.dtype)
        # A step may skip what its state lacks, so it is differentiated where nothing is lacking.
        uniform = space.uniform(lane.shape[-1], lane.dtype)

        def step(vectors: Rows) -> tuple[Rows, Array]:
            after, log = self.step(shared, vectors, outcome)
            return rows.conform(after, vectors), log + jnp.zeros(lane.shape[-1], lane.dtype)

        (after, log), pull_back = jax.vjp(step, space.lay_out(uniform))
        weighted = rows.each(jnp.multiply, effects, rows.down(metric, effects))
        (before,) = pull_back((weighted, rows.total(rows.each(jnp.multiply, weighted, after))))
        return rows.each(jnp.multiply, before, rows.down(1 / metric, before)), log
