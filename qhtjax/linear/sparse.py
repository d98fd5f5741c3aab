"""Complex sparse matrices with a static pattern, and functions that take them or arrays alike.

Real and imaginary parts are separate entries, so a real matrix or an imaginary one costs a quarter
of a complex one in a product. All arithmetic is the one sparse operation. It runs in NumPy on
NumPy values, which compiles nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import scipy.sparse

from qhtjax.linear.pattern import Pattern, Static, analysis, matches
from qhtjax.linear.product import SparseMap, multiply
from qhtjax.tracing import array_module, complex_dtype, held, is_concrete


class Entries(NamedTuple):
    """Real numbers in a stack of matrices. `parts` is 0 for a real part and 1 for an imaginary."""

    members: Any
    rows: Any
    columns: Any
    parts: Any

    def take(self, indices: Any) -> "Entries":
        return Entries(*(each[indices] for each in self))


class Layout(Static):
    """The distinct `entries` that may be non-zero, in a matrix or in a stack of `count` of them."""

    def __init__(self, keys: np.ndarray, dimension: int, count: int | None) -> None:
        self.dimension, self.count, self._keys = dimension, count, keys.astype(np.int64)
        self._identify(self._keys, dimension, -1 if count is None else count)

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def entries(self) -> Entries:
        """Not kept, since a plan holds many layouts and these are four times their size."""
        shape = self.count or 1, self.dimension, self.dimension, 2
        return Entries(*np.unravel_index(self._keys, shape))

    @classmethod
    def of(cls, entries: Entries, dimension: int, count: int | None) -> tuple["Layout", np.ndarray]:
        """The layout of `entries`, which may repeat, and the place of each in it."""
        indices = tuple(np.asarray(each, np.int64) for each in np.broadcast_arrays(*entries))
        keys = np.ravel_multi_index(indices, (count or 1, dimension, dimension, 2))
        keys, places = np.unique(keys, return_inverse=True)
        return cls(keys, dimension, count), places

    @functools.cached_property
    def has_diagonal(self) -> bool:
        return bool(np.equal(*self.entries[1:3]).any())

    @functools.cached_property
    def has_single_entries(self) -> bool:
        """Whether no row and no column holds two elements, as in a lowering operator."""
        entries = self.elements[0].entries
        return all(len(np.unique(x)) == len(x) for x in (entries.rows, entries.columns))

    @functools.cached_property
    def elements(self) -> tuple["Layout", np.ndarray]:
        """The layout with one entry for each element, and the element of each entry."""
        return Layout.of(self.entries._replace(parts=0), self.dimension, self.count)


def signed(values: Any) -> Any:
    """A table in which the slot `len(values) + k` holds minus the slot k."""
    return _cast(_with_negatives(len(values)), values)


@analysis
def _with_negatives(size: int) -> SparseMap:
    signs, places = np.divmod(np.arange(2 * size), max(size, 1))
    return weighted_sums(np.arange(2 * size), 1 - 2 * signs, places, (2 * size, size))


def signed_pattern(*entries: Any, sizes: tuple) -> Pattern:
    """A `Pattern` for a `signed` table, from rows, slots, whether to negate them, and columns."""
    rows, slots, negative, columns = entries
    return Pattern(rows, slots + sizes[1] * negative, columns, (sizes[0], 2 * sizes[1], sizes[2]))


def weighted_sums(rows: Any, factors: Any, columns: Any, shape: tuple[int, int]) -> SparseMap:
    """The constant map `result[rows] += factors · vector[columns]`."""
    table, slots = np.unique(np.broadcast_to(factors, np.shape(rows)), return_inverse=True)
    return SparseMap(
        table.astype(float), Pattern(rows, slots, columns, (shape[0], len(table), shape[1]))
    )


class Sparse(eqx.Module):
    """A square matrix or a stack of them, with the arithmetic of an array."""

    __array_ufunc__ = None  # NumPy leaves `array @ self` to us
    __array_priority__ = 1000.0

    values: Any
    layout: Layout = eqx.field(static=True)

    @classmethod
    def of(
        cls, rows: Any, columns: Any, values: Any, dimension: int, members: Any = None
    ) -> "Sparse":
        """From elements at concrete places, which add up. Concrete zeros are left out."""
        xp = array_module(values)
        values = xp.asarray(values)
        values = xp.concatenate([values.real, values.imag]) if xp.iscomplexobj(values) else values
        kept = np.flatnonzero(values) if xp is np else np.arange(len(values))
        parts, elements = np.divmod(kept, max(len(rows), 1))
        count, members = (
            (None, 0) if members is None else (int(members.max()) + 1, members[elements])
        )
        entries = Entries(members, rows[elements], columns[elements], parts)
        layout, places = Layout.of(entries, dimension, count)
        return cls(
            _cast(weighted_sums(places, 1, kept, (len(layout), len(values))), values), layout
        )

    @classmethod
    def from_array(cls, matrix: Any) -> "Sparse":
        """A traced array shows no zeros."""
        matrix = np.asarray(matrix) if is_concrete(matrix) else matrix
        rows, columns = np.nonzero(matrix if is_concrete(matrix) else np.ones(matrix.shape))
        return cls.of(rows, columns, matrix[rows, columns], len(matrix))

    @classmethod
    def identity(cls, dimension: int, dtype: Any) -> "Sparse":
        return cls(np.ones(dimension, np.finfo(dtype).dtype), _identity_layout(dimension))

    @property
    def shape(self) -> tuple[int, ...]:
        count, size = self.layout.count, self.layout.dimension
        return (size, size) if count is None else (count, size, size)

    @property
    def dtype(self) -> np.dtype:
        return complex_dtype(self.values.dtype)

    def astype(self, dtype: Any) -> "Sparse":
        return Sparse(self.values.astype(np.finfo(dtype).dtype), self.layout)

    def __len__(self) -> int:
        return self.shape[0]

    def _moved(self, move: Callable, *settings: Any) -> "Sparse":
        layout, linear = _moves(move, self.layout, *settings)
        return Sparse(_cast(linear, self.values), layout)

    def __getitem__(self, index: Any) -> "Sparse":
        """Members of a stack. `None` makes a stack of one matrix."""
        if index is None:
            return self._moved(_members, (0,))
        chosen = np.arange(len(self))[index]
        return self._moved(_members, tuple(chosen.tolist()) if chosen.ndim else int(chosen))

    def __iter__(self) -> Any:
        return (self[k] for k in range(len(self)))

    def sum(self, axis: int) -> "Sparse":
        """Over a stack."""
        assert axis == 0 and self.layout.count is not None
        return self._moved(_merged)

    @property
    def dagger(self) -> "Sparse":
        return self._moved(_adjoint)

    def restricted(self, levels: np.ndarray) -> "Sparse":
        """The matrix on these `levels` alone."""
        return self._moved(_on_levels, tuple(levels.tolist()))

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Sparse):
            return self if isinstance(other, int) and other == 0 else self.toarray() + other
        return _joined([self, other], stack=False)

    __radd__ = __add__

    def __neg__(self) -> "Sparse":
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __mul__(self, factor: Any) -> "Sparse":
        """Times a number or, for a stack, one for each member. A Python number shows its zeros."""
        if type(factor) in (int, float, complex):
            return self._moved(_times, complex(factor))
        xp = array_module(factor)
        factor = xp.asarray(factor)
        parts = [factor.real, factor.imag] if xp.iscomplexobj(factor) else [factor]
        numbers = xp.stack(parts, -1).ravel().astype(self.values.dtype)
        layout, pattern = _scaling(self.layout, factor.shape, len(parts))
        return Sparse(
            multiply(pattern, signed(numbers) if len(parts) > 1 else numbers, self.values), layout
        )

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Sparse":
        return self * (1 / divisor)

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, Sparse):
            layout, pattern = _matrix_product(self.layout, other.layout)
            return Sparse(multiply(pattern, signed(self.values), other.values), layout)
        xp, count = array_module(self, other), self.layout.count
        if count is None and other.ndim == 3:  # the stack becomes further columns
            flat = xp.moveaxis(other, 0, 1).reshape(other.shape[1], -1)
            return xp.moveaxis((self @ flat).reshape(len(self), len(other), -1), 1, 0)
        planes = xp.stack([other.real, other.imag]).reshape(-1, other.shape[-1])
        pattern = on_planes(self.layout, other.ndim == 3 and len(other) > 1)
        result = multiply(pattern, signed(self.values), planes)
        return as_complex(*result.reshape(2, *self.shape[:-1], other.shape[-1]))

    def __rmatmul__(self, other: Any) -> Any:
        return dagger(self.dagger @ dagger(other))

    def __abs__(self) -> "Sparse":
        layout, pattern = _squares(self.layout)
        values = held(self.values)
        if len(layout) == len(self.layout):  # each element is real or imaginary
            return Sparse(abs(values), layout)
        xp = array_module(values)
        scale = xp.maximum(abs(values).max(initial=0), np.finfo(values.dtype).tiny)
        sizes = xp.sqrt(multiply(pattern, values / scale, values / scale)) * scale
        # A square can underflow, but a size is no less than that of either part.
        return Sparse(xp.maximum(sizes, _cast(_part_sums(self.layout), abs(values)) / 2), layout)

    def read(self, what: str) -> Any:
        """For each row: its "diagonal" element, the sum of the "row", or that of the "column"."""
        found = _cast(_lines(self.layout, what), self.values)
        found = found.reshape(1 + (len(found) > np.prod(self.shape[:-1])), *self.shape[:-1])
        return found[0] if len(found) == 1 else as_complex(*found)

    @property
    def elements(self) -> tuple[np.ndarray, np.ndarray, Any]:
        """The rows, the columns and the complex values."""
        entries = self.layout.elements[0].entries
        values = _cast(_by_element(self.layout), self.values)
        return entries.rows, entries.columns, as_complex(*values.reshape(2, -1))

    def toarray(self) -> Any:
        xp, (members, rows, columns, parts) = array_module(self), self.layout.entries
        places = np.full((2, self.layout.count or 1, *self.shape[-2:]), len(rows), np.int32)
        places[parts, members, rows, columns] = np.arange(len(rows))
        padded = xp.concatenate([self.values, xp.zeros(1, self.values.dtype)])
        return as_complex(*padded[places]).reshape(self.shape)

    def to_scipy(self) -> scipy.sparse.csr_array:
        rows, columns, values = jax.tree.map(np.asarray, self).elements
        return scipy.sparse.csr_array((values.astype(complex), (rows, columns)), self.shape)


Operator = Any  # an array or a `Sparse`


def as_complex(real: Any, imaginary: Any) -> Any:
    if is_concrete(real, imaginary) and isinstance(real, np.ndarray | np.generic):
        return real + imaginary * np.array(1j, complex_dtype(real.dtype))
    return jax.lax.complex(real, imaginary)


def _cast(constant: SparseMap, values: Any) -> Any:
    return multiply(constant.pattern, constant.table.astype(values.dtype), values)


@analysis
def _identity_layout(dimension: int) -> Layout:
    levels = np.arange(dimension)
    return Layout.of(Entries(0, levels, levels, 0), dimension, None)[0]


# Each move gives new entries, their factors and old places, and the new dimension and count.


@analysis
def _moves(move: Callable, layout: Layout, *settings: Any) -> tuple[Layout, SparseMap]:
    entries, factors, sources, *shape = move(layout, *settings)
    new, places = Layout.of(entries, *shape)
    return new, weighted_sums(places, factors, sources, (len(new), len(layout)))


def _members(layout: Layout, chosen: Any) -> tuple:
    members, sources = matches(np.array(chosen, int).ravel(), layout.entries.members)
    count = len(chosen) if isinstance(chosen, tuple) else None
    return (
        layout.entries.take(sources)._replace(members=members),
        1,
        sources,
        layout.dimension,
        count,
    )


def _merged(layout: Layout) -> tuple:
    return layout.entries._replace(members=0), 1, np.arange(len(layout)), layout.dimension, None


def _adjoint(layout: Layout) -> tuple:
    members, rows, columns, parts = layout.entries
    entries = Entries(members, columns, rows, parts)
    return entries, 1 - 2 * parts, np.arange(len(layout)), layout.dimension, layout.count


def _on_levels(layout: Layout, levels: tuple[int, ...]) -> tuple:
    places = np.full(layout.dimension, -1)
    places[list(levels)] = np.arange(len(levels))
    entries = layout.entries
    entries = entries._replace(rows=places[entries.rows], columns=places[entries.columns])
    kept = np.flatnonzero((entries.rows >= 0) & (entries.columns >= 0))
    return entries.take(kept), 1, kept, len(levels), layout.count


def _times(layout: Layout, factor: complex) -> tuple:
    weights = np.array([factor.real, factor.imag])
    turns = np.flatnonzero(weights).repeat(len(layout))
    sources = np.arange(len(turns)) % max(len(layout), 1)
    entries = layout.entries.take(sources)
    factors = weights[turns] * (1 - 2 * (turns & entries.parts))
    entries = entries._replace(parts=entries.parts ^ turns)
    return entries, factors, sources, layout.dimension, layout.count


@analysis
def _joining(layouts: tuple[Layout, ...], stack: bool) -> tuple[Layout, SparseMap]:
    """Of a sum, in which one matrix is added to each of a stack, or of a longer `stack`."""
    counts = [each.count for each in layouts]
    count = sum(counts) if stack else max(counts, key=lambda x: -1 if x is None else x)  # type: ignore[arg-type]
    parts, sources, size, first = [], [], 0, 0
    for layout in layouts:
        entries, places = layout.entries, np.arange(len(layout))
        if not stack and layout.count != count:
            entries, _, places, *_ = _members(layout, (0,) * count)  # type: ignore[operator]
        parts.append(entries._replace(members=entries.members + first))
        sources.append(places + size)
        size, first = size + len(layout), first + (layout.count or 0) * stack
    entries = Entries(*map(np.concatenate, zip(*parts, strict=True)))
    new, places = Layout.of(entries, layouts[0].dimension, count)
    return new, weighted_sums(places, 1, np.concatenate(sources), (len(new), size))


def _joined(operators: Sequence[Sparse], stack: bool) -> Sparse:
    layout, linear = _joining(tuple(each.layout for each in operators), stack)
    values = array_module(operators).concatenate([each.values for each in operators])
    return Sparse(_cast(linear, values), layout)


@analysis
def _scaling(layout: Layout, shape: tuple[int, ...], parts: int) -> tuple[Layout, Pattern]:
    count = shape[0] if shape else layout.count
    entries, sources = layout.entries, np.arange(len(layout))
    if count != layout.count:
        entries, _, sources, *_ = _members(layout, (0,) * count)  # type: ignore[operator]
    turns, again = np.divmod(np.arange(parts * len(sources)), max(len(sources), 1))
    entries = entries.take(again)
    new, places = Layout.of(entries._replace(parts=entries.parts ^ turns), layout.dimension, count)
    slots = entries.members * parts * bool(shape) + turns
    sizes = len(new), parts * int(np.prod(shape)), len(layout)
    if parts == 1:
        return new, Pattern(places, slots, sources[again], sizes)
    return new, signed_pattern(places, slots, turns & entries.parts, sources[again], sizes=sizes)


@analysis
def _matrix_product(first: Layout, second: Layout) -> tuple[Layout, Pattern]:
    counts = [each.count for each in (first, second) if each.count is not None]
    paired = len(counts) == 2 and counts[0] == counts[1]
    left, right, span = first.entries, second.entries, first.dimension * paired
    i, j = matches(left.members * span + left.columns, right.members * span + right.rows)
    left, right = left.take(i), right.take(j)
    members = np.maximum(left.members, right.members)
    entries = Entries(members, left.rows, right.columns, left.parts ^ right.parts)
    count = (0 if 0 in counts else max(counts)) if counts else None
    new, places = Layout.of(entries, first.dimension, count)
    sizes = len(new), len(first), len(second)
    return new, signed_pattern(places, i, left.parts & right.parts, j, sizes=sizes)


@analysis
def on_planes(layout: Layout, paired: bool = False) -> Pattern:
    """From `signed` values and real parts above imaginary ones, to the product in that form.

    If `paired`, each member of a stack has its own vectors.
    """
    turns, sources = np.divmod(np.arange(2 * len(layout)), max(len(layout), 1))
    entries, size = layout.entries.take(sources), layout.dimension
    height = size * (1 if layout.count is None else layout.count)
    width = height if paired else size
    rows = (entries.parts ^ turns) * height + entries.members * size + entries.rows
    columns = turns * width + entries.members * size * paired + entries.columns
    sizes = 2 * height, len(layout), 2 * width
    return signed_pattern(rows, sources, entries.parts & turns, columns, sizes=sizes)


@analysis
def _squares(layout: Layout) -> tuple[Layout, Pattern]:
    (new, places), each = layout.elements, np.arange(len(layout))
    return new, Pattern(places, each, each, (len(new), len(layout), len(layout)))


@analysis
def _part_sums(layout: Layout) -> SparseMap:
    new, places = layout.elements
    return weighted_sums(places, 1, np.arange(len(layout)), (len(new), len(layout)))


@analysis
def _by_element(layout: Layout) -> SparseMap:
    new, places = layout.elements
    rows = layout.entries.parts * len(new) + places
    return weighted_sums(rows, 1, np.arange(len(layout)), (2 * len(new), len(layout)))


@analysis
def _lines(layout: Layout, what: str) -> SparseMap:
    members, rows, columns, parts = layout.entries
    size = layout.dimension * (1 if layout.count is None else layout.count)
    kept = np.flatnonzero(rows == columns) if what == "diagonal" else np.arange(len(rows))
    places = parts * size + members * layout.dimension + (columns if what == "column" else rows)
    shape = size * (1 + int(parts[kept].any())), len(layout)
    return weighted_sums(places[kept], 1, kept, shape)


# What follows takes arrays too.


def dense(operator: Any) -> Any:
    return operator.toarray() if hasattr(operator, "toarray") else operator


def dagger(operator: Operator) -> Operator:
    return operator.dagger if isinstance(operator, Sparse) else operator.conj().swapaxes(-1, -2)


def diagonal(operator: Operator) -> Any:
    if isinstance(operator, Sparse):
        return operator.read("diagonal")
    return operator.diagonal(axis1=-2, axis2=-1)


def identity_like(operator: Operator) -> Operator:
    if isinstance(operator, Sparse):
        return Sparse.identity(operator.shape[-1], operator.dtype)
    return array_module(operator).eye(operator.shape[-1], dtype=operator.dtype)


def times(factor: Any, operator: Operator) -> Operator:
    """`operator` times a number, or each of a stack times its own. One matrix may serve for all."""
    if isinstance(operator, Sparse):
        return operator * factor
    factor = array_module(factor).asarray(factor).astype(operator.dtype)
    if factor.ndim:
        factor, operator = factor[:, None, None], operator.reshape(-1, *operator.shape[-2:])
    return factor * operator


def concatenate(stacks: Sequence[Operator]) -> Operator:
    if all(isinstance(each, Sparse) for each in stacks):
        return _joined(stacks, stack=True)
    return array_module(stacks).concatenate(list(map(dense, stacks)))


def stack(operators: Sequence[Operator], like: Operator) -> Operator:
    """A stack, which may be empty, of matrices of the form and the type of `like`."""
    if isinstance(like, Sparse):
        return concatenate([each[None] for each in operators] or [like[None][:0]])
    xp = array_module(operators, like)
    return xp.stack(list(map(dense, operators))) if operators else like[None][:0]


def absolute_sums(operator: Operator) -> tuple[Any, Any]:
    """Those of each row and of each column, with no derivative."""
    sizes = abs(held(operator))
    if isinstance(sizes, Sparse):
        return sizes.read("row"), sizes.read("column")
    return sizes.sum(-1), sizes.sum(-2)


def norm(operator: Operator) -> Any:
    """A bound on the spectral norm, with no derivative."""
    rows, columns = absolute_sums(operator)
    xp = array_module(rows)
    return xp.sqrt(rows.max(-1)) * xp.sqrt(columns.max(-1))


def probes(dimension: int, count: int, dtype: Any) -> np.ndarray:
    """Fixed vectors of arbitrary phases, on which operators are compared and sized."""
    return np.exp(2j * np.pi * np.random.default_rng(0).random((dimension, count))).astype(dtype)
