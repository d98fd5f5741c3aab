"""Keeping a chain's paths apart by the time since their last jump.

After a jump a detector's variables drift to their new level, so one Gaussian for a state has to
cover all stages of that drift. Here a state has one for each of several spans of age.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.detected.laws import Forgetting
from qhtjax.tracing import once

MOST_AGES = 32
LONG_AGO = 1e12  # bins

_ENOUGH = {1: 0.4, 6: 60, 16: 1500}  # spans, and the largest `Forgetting.drift` that they suit
_IF_UNKNOWN = 16


def count_ages(forgetting: Forgetting | None) -> int:
    """How many spans a detector needs. Its `forgetting` is `None` if it is traced."""
    if forgetting is None:
        return _IF_UNKNOWN
    memory, drift = forgetting
    fitting = (n for n, most in _ENOUGH.items() if drift <= most or n > 3 * memory)
    return next(fitting, MOST_AGES)


def grow_older(ages: Array, memory: Array) -> tuple[Array, Array]:
    """Add a span for the latest bin, and join the two neighbours that differ least.

    `ages` is `(spans, lanes)`, the bins since each began, from the oldest. Returns those after the
    bin and, as `(2, spans, lanes)`, whether a new span holds the one in its place and the next.
    """
    ages = jnp.pad(ages, ((0, 1), (0, 0))) + 1
    left = (1 + ages[1:] / (0.4 * memory)) ** -1.5  # about the share of the drift still to come
    left = jnp.pad(left, ((1, 1), (0, 0)), constant_values=((0, 1), (0, 0)))
    joined = once((left[2:] - left[:-2]).argmin(0).astype(jnp.int32))[None]
    places = np.arange(len(ages) - 1, dtype=np.int32)[:, None]
    holds = jnp.stack([places <= joined, places >= joined])
    return jnp.where(holds[0], ages[:-1], ages[1:]), holds
