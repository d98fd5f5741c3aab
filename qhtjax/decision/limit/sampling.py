"""Checking two models against each other at instants throughout a run."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_SAMPLES = 1024  # of functions of time
_TOLERANCE = 1e-6  # relative; lets through what was rounded to float32


def count_bins(*lengths: set[int]) -> int:
    """The one length of all arrays over bins, or 1 if there are none."""
    found = set().union(*lengths)
    if len(found) > 1:
        raise ValueError(f"Arrays over bins must all have one length, not {sorted(found)}.")
    return max(found, default=1)


def differ(first: Array, second: Array) -> Array:
    return ~(abs(first - second) <= _TOLERANCE * (abs(first) + abs(second))).all()


def over_time(
    status: Callable[[Array, Array], Any], duration: Array, bins: int, functions: bool
) -> Array:
    """The worst `status(time, bin)` in each bin and, for `functions` of time, within the bins."""
    each = -(-_SAMPLES // bins) if functions else 1

    def at(index: Array) -> Array:
        fraction = (index.astype(duration.dtype) + 0.5) / (bins * each)
        return jnp.asarray(status(fraction * duration, index // each))

    return jax.lax.map(at, jnp.arange(bins * each, dtype=jnp.int32)).max()
