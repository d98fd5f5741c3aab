"""Batches of small vectors, and the real matrices that act on them.

`Rows` holds one vector for each lane (trajectory) in one of two layouts:

- stacked: an array of shape `(size, lanes)`, on which a matrix acts by one product;
- unrolled: a tuple of `(lanes,)` arrays, with `None` for a component that is always zero. Every
  operation is then elementwise, which XLA vectorises best.

Code written against this module runs on both.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Rows: TypeAlias = Any
_MOST_UNROLLED = 64  # components


def each(function: Callable[..., Array], first: Rows, *others: Rows) -> Rows:
    """Apply `function` componentwise. It must give zero where `first` is zero."""
    if not isinstance(first, tuple):
        return function(first, *others)
    return tuple(
        None if row is None else function(row, *(0.0 if o is None else o for o in rest))
        for row, *rest in zip(first, *others, strict=True)
    )


def across(lanes: Array, like: Rows) -> Rows:
    """One value for each lane, as an operand of `each`."""
    return (lanes,) * len(like) if isinstance(like, tuple) else lanes[None]


def down(values: Array, like: Rows) -> Rows:
    """One value for each component, as an operand of `each`."""
    return (
        tuple(values[i] for i in range(len(like))) if isinstance(like, tuple) else values[:, None]
    )


def take(rows: Rows, indices: Iterable[int]) -> Rows:
    return tuple(rows[i] for i in indices) if isinstance(rows, tuple) else rows[np.array(indices)]


def scale(rows: Rows, factor: Array) -> Rows:
    """Multiply each lane by its factor."""
    return each(jnp.multiply, rows, across(factor, rows))


def add(first: Rows, second: Rows) -> Rows:
    if not isinstance(first, tuple):
        return first + second
    return tuple(_fold(jnp.add, pair) for pair in zip(first, second, strict=True))


def select(condition: Array, first: Rows, second: Rows) -> Rows:
    """`first` in the lanes where `condition` holds, else `second`."""
    first, second = conform(first, second), conform(second, first)
    return each(lambda a, b, c: jnp.where(c, a, b), first, second, across(condition, first))


def total(rows: Rows) -> Array:
    """The sum of the components."""
    return _fold(jnp.add, rows) if isinstance(rows, tuple) else rows.sum(0)


def largest(rows: Rows) -> Array:
    return _fold(jnp.maximum, rows) if isinstance(rows, tuple) else rows.max(0)


def component(rows: Rows, index: int) -> Any:
    return 0.0 if rows[index] is None else rows[index]


def stack(rows: Rows) -> Array:
    """`rows` in the stacked layout."""
    if not isinstance(rows, tuple):
        return rows
    zero = jnp.zeros_like(jax.tree.leaves(rows)[0])
    return jnp.stack([zero if row is None else row for row in rows])


def unstack(array: Array, like: Rows) -> Rows:
    """A stacked array in the layout of `like`."""
    return tuple(array) if isinstance(like, tuple) else array


def conform(rows: Rows, like: Rows) -> Rows:
    """Write out as zeros the components that `rows` lacks and `like` has."""
    if not isinstance(rows, tuple):
        return rows
    return tuple(
        jnp.zeros_like(other) if row is None and other is not None else row
        for row, other in zip(rows, like, strict=True)
    )


def _fold(operation: Callable, rows: Iterable[Array | None]) -> Any:
    present = [row for row in rows if row is not None]
    return functools.reduce(operation, present) if present else None


def binary_exponent(value: Array) -> Array:
    """`floor(log2 |value|)` read from the bits, as int32; 0 for zero."""
    info = jnp.finfo(value.dtype)
    bits = jax.lax.bitcast_convert_type(value, f"int{info.bits}")
    biased = ((bits >> info.nmant) & (2**info.nexp - 1)).astype(jnp.int32)
    return jnp.where(biased == 0, 0, biased - (info.maxexp - 1))


def leading_power(value: Array) -> Array:
    """`±2**binary_exponent(value)`, with the sign of `value`; 1 for zero."""
    info = jnp.finfo(value.dtype)
    bits = jax.lax.bitcast_convert_type(value, f"int{info.bits}") & -(2**info.nmant)
    power = jax.lax.bitcast_convert_type(bits, value.dtype)
    return jnp.where(power == 0, 1.0, power)


def power_of_two(exponent: Array, dtype: Any) -> Array:
    """Exactly `2**exponent`, saturating at 0 and at the largest power that `dtype` holds."""
    info = jnp.finfo(dtype)
    biased = jnp.minimum(jnp.maximum(exponent + (info.maxexp - 1), 0), 2 * info.maxexp - 2)
    return jax.lax.bitcast_convert_type(biased.astype(f"int{info.bits}") << info.nmant, dtype)


def log_of_power(exponent: Array, dtype: Any) -> Array:
    """`ln 2**exponent`."""
    return exponent.astype(dtype) * math.log(2)


class Matrix(eqx.Module):
    """The real matrix `diag(keep) + entries`, shared by all lanes. See `NearIdentity` for `keep`.

    `pattern` lists, for each row, the columns of `entries` that are not zero; `None` means all.
    """

    entries: Array
    keep: Array | None = None
    pattern: tuple[tuple[int, ...], ...] | None = eqx.field(static=True, default=None)

    def __call__(self, rows: Rows) -> Rows:
        if not isinstance(rows, tuple):
            product = self.entries @ rows
        else:
            pattern = self.pattern or [range(len(rows))] * self.entries.shape[0]
            product = tuple(
                _fold(jnp.add, (self.entries[i, j] * rows[j] for j in js if rows[j] is not None))
                for i, js in enumerate(pattern)
            )
        if self.keep is None:
            return product
        return add(product, each(jnp.multiply, rows, down(self.keep, rows)))

    def pruned(self, *others: "Matrix") -> "Matrix":
        """The same concrete matrix, with the zeros that `others` share known to the compiler."""
        entries = np.stack([np.asarray(each.entries) for each in (self, *others)])
        used = (entries != 0).reshape(-1, *entries.shape[-2:]).any(0)
        pattern = tuple(tuple(np.flatnonzero(row).tolist()) for row in used)
        pattern = pattern if used.shape[1] <= _MOST_UNROLLED else None  # type: ignore[assignment]
        keep = self.keep if self.keep is not None and np.asarray(self.keep).any() else None
        return Matrix(self.entries, keep, pattern)
