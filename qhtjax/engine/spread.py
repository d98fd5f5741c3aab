"""Coefficients whose derivative each lane collects for itself.

Reverse mode would sum the derivative of every coefficient over the lanes in every bin, which costs
more than the bin. With a copy for each lane, the backward step is elementwise, and one sum follows.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.models.interface import AbstractStepper
from qhtjax.solvers import rows
from qhtjax.solvers.rows import Matrix
from qhtjax.tracing import stored

_FEWEST_LANES = 16
_MOST_ENTRIES = 128  # beyond which the copies take too long to compile


class _Entries(eqx.Module):
    """Stands for the entries of a `Matrix`, of which elementwise steps take one at a time."""

    values: Array
    copies: list[list[Array]]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, index: tuple[int, int]) -> Array:
        return _tied(self.values[index], self.copies[index[0]][index[1]])


class _Stored(eqx.Module):
    """A `matrix` whose products are computed once, and not again for each of their users."""

    matrix: Matrix

    def __call__(self, vectors: rows.Rows) -> rows.Rows:
        return rows.each(stored, self.matrix(vectors))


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
        copies = [[jnp.full(lanes, x) for x in row] for row in jnp.asarray(node.entries)]
        entries: Any = _Entries(jax.lax.stop_gradient(node.entries), copies)
        keep = None if node.keep is None else jax.lax.stop_gradient(node.keep)
        return _Stored(Matrix(entries, keep, node.pattern))

    return jax.tree.map(copy, stepping, is_leaf=lambda node: isinstance(node, Matrix))
