"""Choosing the format of an operator from its pattern of zeros."""

from typing import Any

import numpy as np
import scipy.sparse

from qhtjax.solvers.sparse import AbstractOperator, Banded, Dense, Scattered, shift
from qhtjax.tracing import array_module, is_concrete

_FEW_BANDS = 32  # which are kept as bands, however empty they are
_LEAST_FILLING = 1 / 8  # of more bands than that


def from_scipy(matrix: Any) -> AbstractOperator:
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
        return Banded.from_diagonal(matrix.diagonal().astype(values.dtype)) + rest
    bands = np.zeros((max(1, len(offsets)), size), values.dtype)
    bands[places, rows] = values
    return Banded(tuple(offsets.tolist()) or (0,), bands)


def from_column_bands(offsets: Any, bands: Any) -> Banded:
    """From bands that are indexed by column, as dynamiqs keeps them. They may be traced."""
    xp = array_module(bands)
    bands = xp.asarray(bands)
    return Banded.merging(
        list(offsets), xp.stack([shift(x, k) for k, x in zip(offsets, bands, strict=True)])
    )


def structured(matrix: Any) -> AbstractOperator:
    """An array as an operator, which is sparse if it is concrete and mostly zeros."""
    if isinstance(matrix, AbstractOperator):
        return matrix
    if not is_concrete(matrix):
        return Dense(matrix)
    matrix = np.asarray(matrix)
    if np.count_nonzero(matrix) > len(matrix) * max(5, len(matrix) / 4):
        return Dense(matrix)
    sparse = from_scipy(matrix)
    banded = isinstance(sparse, Banded) and len(sparse.offsets) <= max(7, len(matrix) / 3)
    return sparse if banded or len(matrix) > 512 else Dense(matrix)


def dense(matrix: Any) -> Any:
    """An array or an operator as an array."""
    return matrix.toarray() if isinstance(matrix, AbstractOperator) else matrix
