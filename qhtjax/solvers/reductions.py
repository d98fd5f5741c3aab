"""Sums over an axis before the lanes, in the forms that XLA vectorises on a CPU.

It stores every term of a plain sum first, and then often adds them one number at a time.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.tracing import tuned_for_cpu, with_tangent

_WRITTEN_OUT = 12  # terms
_SUMMED_IN_TURN = 16  # rows, beyond which a walk down a column misses the cache
_LONGEST = 512  # rows, beyond which only a plain sum keeps its digits
_SLABS = 4
_AS_A_PRODUCT = 64  # rows


def sum_over(array: Array, axis: int) -> Array:
    if not tuned_for_cpu():
        return array.sum(axis)
    if 0 < array.shape[axis] <= _WRITTEN_OUT:
        return functools.reduce(
            jnp.add, (array[(slice(None),) * axis + (k,)] for k in range(array.shape[axis]))
        )
    if axis or array.ndim != 2 or len(array) > _LONGEST:
        return array.sum(axis)
    summed = _in_turn if len(array) <= _SUMMED_IN_TURN else _in_slabs
    return with_tangent(summed, lambda change: change.sum(0), array)


def _in_turn(array: Array) -> Array:
    """XLA fuses a reduction that it does not know for a sum."""
    return jax.lax.reduce(array, np.zeros((), array.dtype), lambda a, b: a - -b, (0,))


def _in_slabs(array: Array) -> Array:
    """A few slabs of rows are added as they are computed, and their sum goes into a product."""
    size, left = divmod(len(array), _SLABS)
    slab = _in_turn(array[left:].reshape(_SLABS, size, -1))
    return functools.reduce(jnp.add, array[:left], jnp.ones(size, array.dtype) @ slab)


def tail_sums(values: Array) -> Array:
    """Entry n is the sum of the entries from n on, with no larger ones taken off again."""
    if tuned_for_cpu() and values.ndim == 2 and len(values) <= _AS_A_PRODUCT:
        return np.tri(len(values), dtype=values.dtype).T @ jnp.asarray(values)
    return jax.lax.cumsum(values, reverse=True)
