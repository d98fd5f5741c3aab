"""Coefficients whose derivative each lane collects for itself.

Reverse mode would sum the derivative of every coefficient over the lanes in every bin, which costs
more than the bin. With a copy for each lane, the backward step is elementwise, and one sum follows.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.interface import AbstractStepper
from qhtjax.solvers import rows
from qhtjax.solvers.rows import Matrix, Rows
from qhtjax.tracing import held, stored

_FEWEST_LANES = 16
_MOST_ENTRIES = 160  # beyond which the copies take too long to compile


class _Spread(eqx.Module):
    """A `matrix`, whose entries have their derivatives from their `copies`."""

    matrix: Matrix
    copies: dict[tuple[int, int], Array]

    def __call__(self, vectors: Rows) -> Rows:
        return _product(self.matrix, self.copies, vectors)


@eqx.filter_custom_jvp
def _product(matrix: Matrix, copies: Any, vectors: Rows) -> Rows:
    return matrix(vectors)


@_product.def_jvp
def _product_jvp(primals: tuple, tangents: tuple) -> tuple[Rows, Rows]:
    matrix, copies, vectors = primals

    def product(copies: Any, vectors: Rows) -> Rows:
        entries: Any = _Entries(matrix.entries, copies)
        return rows.each(stored, Matrix(entries, matrix.keep, matrix.pattern)(vectors))

    return eqx.filter_jvp(product, (copies, vectors), tangents[1:])


class _Entries(eqx.Module):
    """Stands for the entries of a `Matrix`, of which elementwise steps take one at a time."""

    values: Array
    copies: dict[tuple[int, int], Array]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, index: Any) -> Array:
        return _tied(self.values[index], self.copies[index])


@jax.custom_jvp
def _tied(value: Array, copies: Array) -> Array:
    return jnp.broadcast_to(value, copies.shape)


_tied.defjvp(lambda primals, tangents: (_tied(*primals), tangents[1]))


def spread(stepper: AbstractStepper, lanes: int) -> AbstractStepper:
    """`stepper` for absorbing and drawing the bins of so many `lanes`."""
    stepping = stepper.elementwise() if lanes >= _FEWEST_LANES else None
    if stepping is None or sum(x.size for x in jax.tree.leaves(stepping)) > _MOST_ENTRIES:
        return stepper

    def copy(node: Any) -> Any:
        if not isinstance(node, Matrix):
            return node
        indices = np.ndindex(*node.entries.shape)
        return _Spread(held(node), {at: jnp.full(lanes, node.entries[at]) for at in indices})

    return jax.tree.map(copy, stepping, is_leaf=lambda node: isinstance(node, Matrix))
