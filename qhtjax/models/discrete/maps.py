"""The map `ρ ↦ ΣKρK†` of each outcome: as matrices on coordinates, or as operators."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.sparse import dagger
from qhtjax.models.discrete.kraus import effects
from qhtjax.solvers import rows
from qhtjax.solvers.coordinates import functional, to_coordinates, to_matrix
from qhtjax.solvers.rows import Matrix, Rows
from qhtjax.tracing import is_concrete, run_once

FEW = 8  # with no more outcomes than this, applying all of their maps beats looking one up

_MOST_ENTRIES = 2**24
_PRODUCT_GAIN = 64  # one large real product beats many small complex ones by about this factor


class Support(eqx.Module):
    """The `live` coordinates of a density matrix. All others stay zero, and are not stored."""

    dimension: int = eqx.field(static=True)
    live: tuple[int, ...] = eqx.field(static=True)

    @property
    def indices(self) -> np.ndarray:
        return np.array(self.live, np.int32)

    @property
    def whole(self) -> bool:
        return len(self.live) == self.dimension**2

    @property
    def populations(self) -> np.ndarray:
        return np.flatnonzero(self.indices % (self.dimension + 1) == 0).astype(np.int32)

    @property
    def coherent(self) -> bool:
        return len(self.populations) < len(self.live)

    def trace(self, vectors: Rows) -> Array:
        return rows.total(rows.take(vectors, self.populations) if self.coherent else vectors)

    def embed(self, vectors: Rows) -> Rows:
        if self.whole:
            return vectors
        if isinstance(vectors, tuple):
            filled = dict(zip(self.live, vectors, strict=True))
            return tuple(map(filled.get, range(self.dimension**2)))
        zeros = jnp.zeros((self.dimension**2, vectors.shape[1]), vectors.dtype)
        return zeros.at[self.indices].set(vectors)

    def restrict(self, vectors: Rows) -> Rows:
        return vectors if self.whole else rows.take(vectors, self.indices)


class AbstractOutcomeMaps(eqx.Module):
    @abc.abstractmethod
    def apply(self, step: Any, vectors: Rows, outcomes: Array) -> Rows:
        """Each lane's vector after its own outcome of the measurement `step`."""

    @property
    @abc.abstractmethod
    def footprint(self) -> int: ...


class FewTables(AbstractOutcomeMaps):
    """A matrix for each outcome, with a first axis over steps. Each lane keeps one result."""

    matrices: tuple[Matrix, ...]

    def apply(self, step: Any, vectors: Rows, outcomes: Array) -> Rows:
        result = at_step(self.matrices[0], step)(vectors)
        for outcome, matrix in enumerate(self.matrices[1:], 1):
            result = rows.select(outcomes == outcome, at_step(matrix, step)(vectors), result)
        return rows.conform(result, vectors)

    @property
    def footprint(self) -> int:
        return len(self.matrices) * self.matrices[0].entries.shape[-1]


class ManyTables(AbstractOutcomeMaps):
    """`(steps, outcomes)` matrices, of which each lane looks up its own."""

    entries: Array

    def apply(self, step: Any, vectors: Rows, outcomes: Array) -> Rows:
        products = self.entries[step, outcomes] * rows.stack(vectors).T[:, None]
        return rows.unstack(products.sum(-1).T, vectors)

    @property
    def footprint(self) -> int:
        return self.entries.shape[-1] ** 2


class Operators(AbstractOutcomeMaps):
    kraus: Array
    support: Support

    def apply(self, step: Any, vectors: Rows, outcomes: Array) -> Rows:
        states = to_matrix(rows.stack(self.support.embed(vectors)).T)
        kraus = jnp.asarray(self.kraus)[step, outcomes]
        after = to_coordinates((kraus @ states[:, None] @ dagger(kraus)).sum(1)).T
        return rows.unstack(self.support.restrict(after), vectors)

    @property
    def footprint(self) -> int:
        return 4 * self.kraus.shape[2] * self.support.dimension**2


def at_step(matrix: Matrix, step: Any) -> Matrix:
    return Matrix(matrix.entries[step], None, matrix.pattern)


def build(kraus: Any, support: Support) -> tuple[AbstractOutcomeMaps, Matrix]:
    """The cheapest maps, and for each step the functionals of the outcomes' probabilities."""
    steps, outcomes, operators, dimension = kraus.shape[:4]
    size = len(support.live)
    cheap = min(outcomes, FEW) * size**2 <= _PRODUCT_GAIN * operators * dimension**3
    tabulate = cheap and steps * outcomes * operators * size * dimension**2 <= _MOST_ENTRIES
    maps, chances = run_once(_build, kraus, support, tabulate)
    if is_concrete(kraus) and isinstance(maps, FewTables) and size <= FEW + 1:
        return FewTables(tuple(matrix.pruned() for matrix in maps.matrices)), chances.pruned()
    return maps, chances


def _build(kraus: Array, support: Support, tabulate: bool) -> tuple[AbstractOutcomeMaps, Matrix]:
    chances = Matrix(functional(effects(kraus))[..., support.indices])
    if not tabulate:
        return Operators(kraus, support), chances
    basis = to_matrix(support.embed(jnp.eye(len(support.live), dtype=kraus.real.dtype)).T)

    def image(matrix: Array) -> Array:
        return to_coordinates((kraus @ matrix @ dagger(kraus)).sum(2))[..., support.indices]

    entries = jax.vmap(image, out_axes=-1)(basis)
    if kraus.shape[1] > FEW:
        return ManyTables(entries), chances
    return FewTables(tuple(map(Matrix, entries.swapaxes(0, 1)))), chances
