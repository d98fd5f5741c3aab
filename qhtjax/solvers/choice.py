"""Drawing one of several alternatives in each lane."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers import rows
from qhtjax.solvers.reductions import tail_sums
from qhtjax.solvers.rows import Rows
from qhtjax.tracing import once


def labels(like: Rows) -> Rows:
    """The index of each component, as an operand of `rows.each`."""
    indices: Any = np.arange(len(like), dtype=np.int32)
    return rows.down(indices, like)


def choose(weights: Rows, uniform: Array) -> Array:
    """For each lane, an index drawn in proportion to `weights`: never one of weight zero."""
    if isinstance(weights, tuple):
        filled = [0.0 if weight is None else weight for weight in weights]
        tails: Rows = tuple(itertools.accumulate(filled[::-1]))[::-1]
    else:
        tails = tail_sums(weights)
    tails = rows.each(lambda weight, tail: jnp.where(weight > 0, tail, 0), weights, tails)
    level = uniform * rows.largest(tails) * (1 - 8 * float(jnp.finfo(uniform.dtype).eps))
    reached = rows.each(
        lambda tail, level, index: jnp.where((level <= tail) & (tail > 0), index, np.int32(0)),
        tails,
        rows.across(level, tails),
        labels(tails),
    )
    return once(rows.largest(reached))
