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
from qhtjax.tracing import stored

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
    return rows.each(stored, matrix(vectors))


@_product.def_jvp
def _product_jvp(primals: tuple, tangents: tuple) -> tuple[Rows, Rows]:
    """The change of `matrix` comes in through its copies alone."""
    (matrix, _, vectors), (_, copies, changes) = primals, tangents
    after = _product(*primals)
    moved = matrix(changes)
    for (row, column), change in copies.items():
        used = matrix.pattern is None or column in matrix.pattern[row]
        if used and change is not None and vectors[column] is not None:
            term = change * vectors[column]
            moved = rows.add(moved, tuple(term if k == row else None for k in range(len(after))))
    return after, rows.each(stored, moved)


def spread(stepper: AbstractStepper, lanes: int) -> AbstractStepper:
    """`stepper` for absorbing and drawing the bins of so many `lanes`."""
    stepping = stepper.elementwise() if lanes >= _FEWEST_LANES else None
    if stepping is None or sum(x.size for x in jax.tree.leaves(stepping)) > _MOST_ENTRIES:
        return stepper

    def copy(node: Any) -> Any:
        if not isinstance(node, Matrix):
            return node
        indices = np.ndindex(*node.entries.shape)
        return _Spread(node, {at: jnp.full(lanes, node.entries[at]) for at in indices})

    return jax.tree.map(copy, stepping, is_leaf=lambda node: isinstance(node, Matrix))
