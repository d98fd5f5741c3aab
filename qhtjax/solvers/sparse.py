"""Operators that act on states without being written out as d×d arrays.

Concrete ones compute with NumPy, so that building and checking a model compiles nothing.
"""

import abc
import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.tracing import array_module

_UNROLLED = 16  # bands that are applied in one fused pass
_MOST_PAIRS = 256  # of bands, in a product that is multiplied out


class AbstractOperator(eqx.Module):
    """A square matrix. Operators add, multiply by numbers, and compose with `@`."""

    __array_ufunc__ = None  # NumPy leaves `number * self` to us
    ndim: ClassVar[int] = 2

    @property
    @abc.abstractmethod
    def dimension(self) -> int: ...

    @abc.abstractmethod
    def apply(self, states: Any, axis: int = 0) -> Any:
        """Multiply along one axis of `states`, which has the operator's dtype."""

    @property
    @abc.abstractmethod
    def dagger(self) -> "AbstractOperator": ...

    @property
    def diagonal(self) -> Any:
        """As much of the diagonal as is stored as such."""
        return array_module(self).zeros(self.dimension, self.dtype)

    @property
    def entries(self) -> tuple[Any, Any, Any]:
        """Rows, columns and values. A position may occur twice, and then its values add."""
        return Dense(self.toarray()).entries

    @property
    def shape(self) -> tuple[int, int]:
        return self.dimension, self.dimension

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(x.dtype for x in jax.tree.leaves(self) if eqx.is_inexact_array(x)))

    def map(self, function: Callable[[Any], Any]) -> Self:
        """The operator with an elementwise `function`, which keeps zeros, applied to its values."""
        return jax.tree.map(lambda x: function(x) if eqx.is_inexact_array(x) else x, self)

    def astype(self, dtype: Any) -> Self:
        return self.map(lambda values: values.astype(dtype))

    def conj(self) -> Self:
        return self.map(lambda values: values.conj())

    def head(self, levels: int) -> "AbstractOperator":
        """The operator on the lowest `levels` alone."""
        columns = array_module(self).eye(self.dimension, levels, dtype=self.dtype)
        return Dense(self.apply(columns)[:levels])

    def toarray(self) -> Any:
        return self.apply(array_module(self).eye(self.dimension, dtype=self.dtype))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.toarray(), dtype)

    @property
    def column_sums(self) -> Any:
        """For each column, a bound on the sum of its absolute values. It has no derivative."""
        xp = array_module(self)
        sizes = (self if xp is np else jax.lax.stop_gradient(self)).map(abs)
        return sizes.dagger.apply(xp.ones(self.dimension, sizes.dtype))

    @property
    def norm(self) -> Any:
        """A bound on the spectral norm."""
        return self.column_sums.max() ** 0.5 * self.dagger.column_sums.max() ** 0.5

    def __mul__(self, factor: Any) -> "AbstractOperator":
        return self.map(lambda values: values * factor)

    def __rmul__(self, factor: Any) -> "AbstractOperator":
        return self * factor

    def __neg__(self) -> "AbstractOperator":
        return self * -1

    def __sub__(self, other: "AbstractOperator") -> "AbstractOperator":
        return self + -other

    def __add__(self, other: Any) -> "AbstractOperator":
        if eqx.is_array(other):
            other = Dense(other)
        if not isinstance(other, AbstractOperator):
            return NotImplemented
        parts = [part for x in (self, other) for part in (x.parts if isinstance(x, Sum) else [x])]
        if any(isinstance(part, Dense) for part in parts):
            return Dense(total([part.toarray() for part in parts]))
        banded = [part for part in parts if isinstance(part, Banded)]
        parts = [part for part in parts if not isinstance(part, Banded)]
        if banded:
            bands = array_module(banded).concatenate([part.bands for part in banded])
            parts.append(Banded.merging([k for part in banded for k in part.offsets], bands))
        return parts[0] if len(parts) == 1 else Sum(tuple(parts))

    def __radd__(self, other: Any) -> "AbstractOperator":
        return self + other

    def __matmul__(self, other: "AbstractOperator") -> "AbstractOperator":
        if isinstance(other, Dense):
            return Dense(self.apply(other.matrix))
        if isinstance(self, Dense):
            return (other.dagger @ self.dagger).dagger
        banded = isinstance(self, Banded) and isinstance(other, Banded)
        if banded and len(self.offsets) * len(other.offsets) <= _MOST_PAIRS:  # type: ignore[attr-defined]
            return _banded_product(self, other)  # type: ignore[arg-type]
        return Product(self, other)


class Banded(AbstractOperator):
    """`bands[k, i]` is the element `[i, i + offsets[k]]`, or zero if there is none."""

    offsets: tuple[int, ...] = eqx.field(static=True)
    bands: Any

    @classmethod
    def from_diagonal(cls, values: Any) -> "Banded":
        return cls((0,), values[None])

    @classmethod
    def merging(cls, offsets: Any, bands: Any) -> "Banded":
        """The sum of bands whose `offsets` may repeat. Concrete ones that cancel are dropped."""
        distinct = [k for k in np.unique(offsets).tolist() if abs(k) < bands.shape[1]] or [0]
        xp, belongs = array_module(bands), np.equal(np.array(distinct)[:, None], offsets)
        if xp is np:
            sums = np.stack([np.asarray(bands)[each].sum(0) for each in belongs])
            if not (kept := sums.any(1)).any():
                return cls.from_diagonal(sums[0])
            return cls(tuple(np.array(distinct)[kept].tolist()), sums[kept])
        if len(offsets) > _UNROLLED:
            return cls(tuple(distinct), belongs.astype(bands.dtype) @ bands)
        groups, zero = [np.flatnonzero(each).tolist() for each in belongs], xp.zeros_like(bands[0])
        return cls(tuple(distinct), xp.stack([sum((bands[i] for i in x), zero) for x in groups]))

    @property
    def dimension(self) -> int:
        return self.bands.shape[-1]

    def head(self, levels: int) -> "Banded":
        xp = array_module(self)
        inside = np.add.outer(self.offsets, np.arange(levels)) < levels
        return Banded.merging(self.offsets, xp.where(inside, xp.asarray(self.bands)[:, :levels], 0))

    def _columns(self, sign: int = 1) -> Any:
        """The column of each element. Those outside the matrix wrap round."""
        levels = array_module(self).arange(self.dimension, dtype=np.int32)
        return (levels[None] + sign * np.array(self.offsets, np.int32)[:, None]) % self.dimension

    def apply(self, states: Any, axis: int = 0) -> Any:
        if len(self.offsets) <= _UNROLLED or array_module(self, states) is np:
            pairs = zip(self.offsets, self.bands, strict=True)
            return total([along(band, states, axis) * shift(states, k, axis) for k, band in pairs])
        twice = jnp.concatenate([states, states], axis)

        def add(result: Any, pair: Any) -> tuple[Any, None]:
            shifted = jax.lax.dynamic_slice_in_dim(twice, pair[0], self.dimension, axis)
            return result + along(pair[1], states, axis) * shifted, None

        starts = np.array(self.offsets, np.int32) % self.dimension
        return jax.lax.scan(add, jnp.zeros_like(states), (starts, self.bands))[0]

    @property
    def dagger(self) -> "Banded":
        xp = array_module(self)
        if len(self.offsets) > _UNROLLED:
            bands = xp.take_along_axis(self.bands, self._columns(-1), 1)
        else:
            bands = xp.stack([shift(x, -k) for k, x in zip(self.offsets, self.bands, strict=True)])
        return Banded(tuple(-k for k in self.offsets), bands.conj())

    @property
    def diagonal(self) -> Any:
        return self.bands[self.offsets.index(0)] if 0 in self.offsets else super().diagonal

    @property
    def entries(self) -> tuple[Any, Any, Any]:
        rows = np.tile(np.arange(self.dimension, dtype=np.int32), len(self.offsets))
        return rows, self._columns().ravel(), self.bands.ravel()


class Scattered(AbstractOperator):
    """A list of elements, for a sparse matrix that has too many bands."""

    rows: Any
    columns: Any
    values: Any
    size: int = eqx.field(static=True)

    @property
    def dimension(self) -> int:
        return self.size

    def apply(self, states: Any, axis: int = 0) -> Any:
        xp = array_module(self, states)
        taken = xp.moveaxis(xp.asarray(states), axis, 0)[self.columns]
        return xp.moveaxis(tally(along(self.values, taken) * taken, self.rows, self.size), 0, axis)

    @property
    def dagger(self) -> "Scattered":
        return Scattered(self.columns, self.rows, self.values.conj(), self.size)

    @property
    def entries(self) -> tuple[Any, Any, Any]:
        return self.rows, self.columns, self.values


class Dense(AbstractOperator):
    matrix: Any

    @property
    def dimension(self) -> int:
        return self.matrix.shape[-1]

    def apply(self, states: Any, axis: int = 0) -> Any:
        xp = array_module(self, states)
        return xp.moveaxis(xp.tensordot(self.matrix, states, (1, axis)), 0, axis)

    @property
    def dagger(self) -> "Dense":
        return Dense(self.matrix.conj().T)

    @property
    def diagonal(self) -> Any:
        return self.matrix.diagonal()

    @property
    def entries(self) -> tuple[Any, Any, Any]:
        xp = array_module(self)
        rows, columns = xp.divmod(xp.arange(self.matrix.size, dtype=np.int32), self.dimension)
        return rows, columns, self.matrix.ravel()

    def toarray(self) -> Any:
        return self.matrix


class Sum(AbstractOperator):
    parts: tuple[AbstractOperator, ...]

    @property
    def dimension(self) -> int:
        return self.parts[0].dimension

    def apply(self, states: Any, axis: int = 0) -> Any:
        return total([part.apply(states, axis) for part in self.parts])

    @property
    def dagger(self) -> "Sum":
        return Sum(tuple(part.dagger for part in self.parts))

    @property
    def diagonal(self) -> Any:
        return total([part.diagonal for part in self.parts])

    @property
    def entries(self) -> tuple[Any, Any, Any]:
        lists = zip(*(part.entries for part in self.parts), strict=True)
        return tuple(map(array_module(self).concatenate, lists))  # type: ignore[return-value]

    def __mul__(self, factor: Any) -> "Sum":
        return Sum(tuple(part * factor for part in self.parts))


class Product(AbstractOperator):
    left: AbstractOperator
    right: AbstractOperator

    @property
    def dimension(self) -> int:
        return self.left.dimension

    def apply(self, states: Any, axis: int = 0) -> Any:
        return self.left.apply(self.right.apply(states, axis), axis)

    @property
    def dagger(self) -> "Product":
        return Product(self.right.dagger, self.left.dagger)

    def __mul__(self, factor: Any) -> "Product":
        return Product(self.left * factor, self.right)


def _banded_product(left: Banded, right: Banded) -> Banded:
    xp = array_module(left, right)
    if len(left.offsets) > _UNROLLED:
        met = xp.asarray(right.bands)[:, left._columns()].swapaxes(0, 1)
    else:
        met = xp.stack([shift(right.bands, k, 1) for k in left.offsets])
    products = (left.bands[:, None] * met).reshape(-1, left.dimension)
    return Banded.merging(np.add.outer(left.offsets, right.offsets).ravel(), products)


def is_diagonal(matrix: AbstractOperator) -> bool:
    return isinstance(matrix, Banded) and matrix.offsets == (0,)


def total(terms: Any) -> Any:
    """The sum of at least one array or operator."""
    return functools.reduce(operator.add, terms)


def along(values: Any, like: Any, axis: int = 0) -> Any:
    """A vector, shaped to multiply one axis of `like`."""
    return values.reshape([-1 if each == axis else 1 for each in range(like.ndim)])


def shift(values: Any, offset: int, axis: int = 0) -> Any:
    """Element i is `values[i + offset]` along `axis`, or zero if there is none."""
    if array_module(values) is np:
        sources = np.arange(values.shape[axis]) + offset
        inside = along((sources >= 0) & (sources < len(sources)), values, axis)
        return np.where(inside, np.roll(values, -offset, axis), 0)
    widths = [(-offset, offset, 0) if each == axis else (0, 0, 0) for each in range(values.ndim)]
    return jax.lax.pad(values, np.zeros((), values.dtype), widths) if offset else values


def tally(values: Any, places: Any, size: int) -> Any:
    """For each of `size` places, the sum of the `values` that belong there."""
    if array_module(values, places) is not np:
        return jax.ops.segment_sum(values, places, size)
    sums = np.zeros((size, *values.shape[1:]), values.dtype)
    np.add.at(sums, np.asarray(places), np.asarray(values))
    return sums


def probes(dimension: int, count: int, dtype: Any) -> np.ndarray:
    """Fixed vectors of arbitrary phases, on which operators are compared and sized."""
    return np.exp(2j * np.pi * np.random.default_rng(0).random((dimension, count))).astype(dtype)
