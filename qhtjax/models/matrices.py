"""Sparse matrices as models store and save them: as plain arrays, by bands or by elements."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from qhtjax.linear.sparse import Sparse
from qhtjax.tracing import array_module, is_concrete

_FEW_BANDS = 32  # which are kept as bands, however empty they are
_LEAST_FILLING = 1 / 8  # of more bands than that


class AbstractMatrix(eqx.Module):
    """A square matrix. For arithmetic, see `as_sparse`."""

    __array_ufunc__ = None  # NumPy leaves `number * self` to us
    ndim: ClassVar[int] = 2

    @property
    @abc.abstractmethod
    def dimension(self) -> int: ...

    @property
    @abc.abstractmethod
    def elements(self) -> tuple[Any, Any, Any]:
        """Rows, columns and values. A position may occur twice, and then its values add."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.dimension, self.dimension

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(x.dtype for x in jax.tree.leaves(self) if eqx.is_inexact_array(x)))

    def toarray(self) -> Any:
        rows, columns, values = self.elements
        if is_concrete(self):
            return scipy.sparse.coo_array((values, (rows, columns)), self.shape).toarray()
        return jnp.zeros(self.shape, values.dtype).at[rows, columns].add(values)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.toarray(), dtype)

    def __rmul__(self, factor: Any) -> "AbstractMatrix":
        return jax.tree.map(lambda x: factor * x if eqx.is_inexact_array(x) else x, self)


class Banded(AbstractMatrix):
    """`bands[k, i]` is the element `[i, i + offsets[k]]`, or zero if there is none."""

    offsets: tuple[int, ...] = eqx.field(static=True)
    bands: Any

    @property
    def dimension(self) -> int:
        return self.bands.shape[-1]

    @property
    def elements(self) -> tuple[Any, Any, Any]:
        columns = np.add.outer(self.offsets, np.arange(self.dimension))
        bands, rows = np.nonzero((columns >= 0) & (columns < self.dimension))
        return rows, columns[bands, rows], array_module(self).asarray(self.bands)[bands, rows]


class Scattered(AbstractMatrix):
    """A list of elements, for a matrix that has too many bands."""

    rows: Any
    columns: Any
    values: Any
    size: int = eqx.field(static=True)

    @property
    def dimension(self) -> int:
        return self.size

    @property
    def elements(self) -> tuple[Any, Any, Any]:
        return self.rows, self.columns, self.values


class Sum(AbstractMatrix):
    parts: tuple[AbstractMatrix, ...]

    @property
    def dimension(self) -> int:
        return self.parts[0].dimension

    @property
    def elements(self) -> tuple[Any, Any, Any]:
        lists = zip(*(part.elements for part in self.parts), strict=True)
        return tuple(array_module(each).concatenate(each) for each in lists)


def from_scipy(matrix: Any) -> AbstractMatrix:
    """A square SciPy sparse matrix, in memory proportional to its elements."""
    matrix = scipy.sparse.coo_array(matrix, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    size, values = matrix.shape[0], matrix.data
    values = values if np.issubdtype(values.dtype, np.inexact) else values.astype(float)
    rows, columns = matrix.row.astype(np.int32), matrix.col.astype(np.int32)
    offsets, places = np.unique(columns - rows, return_inverse=True)
    if len(offsets) > max(_FEW_BANDS, len(values) / size / _LEAST_FILLING):
        outside = rows != columns
        rest = Scattered(rows[outside], columns[outside], values[outside], size)
        return Sum((rest, Banded((0,), matrix.diagonal().astype(values.dtype)[None])))
    bands = np.zeros((max(1, len(offsets)), size), values.dtype)
    bands[places, rows] = values
    return Banded(tuple(offsets.tolist()) or (0,), bands)


def from_column_bands(offsets: Any, bands: Any) -> Banded:
    """From bands that are indexed by column, as dynamiqs keeps them. They may be traced."""
    xp, order, size = array_module(bands), np.argsort(offsets), np.shape(bands)[1]
    columns = np.add.outer(np.asarray(offsets)[order], np.arange(size))
    by_row = xp.asarray(bands)[order[:, None], columns % size]
    return Banded(tuple(sorted(offsets)), xp.where((columns >= 0) & (columns < size), by_row, 0))


def shows_zeros(matrix: Any) -> bool:
    """Whether the pattern of a stored matrix or an array is known, though its values may not be."""
    if isinstance(matrix, Sparse):
        return True
    return is_concrete(matrix.elements[:2] if isinstance(matrix, AbstractMatrix) else matrix)


def as_sparse(matrix: Any) -> Sparse:
    """A stored matrix or an array, with whatever zeros it shows left out."""
    if isinstance(matrix, Sparse):
        return matrix
    if not isinstance(matrix, AbstractMatrix):
        return Sparse.from_array(matrix)
    rows, columns, values = matrix.elements
    if not is_concrete(rows, columns):
        return Sparse.from_array(matrix.toarray())
    return Sparse.of(np.asarray(rows), np.asarray(columns), values, matrix.dimension)
