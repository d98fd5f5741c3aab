"""The earlier bins at which a filter keeps a chain's states apart."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Checkpoints(NamedTuple):
    """They span the detector's memory, and lie closer together in the recent past.

    They take turns in `levels`, each of which is renewed half as often as the one before. Once
    there are enough for a single level, they are simply the latest bins.

    Attributes:
        stride: The bins between any two renewals.
        groups: For each checkpoint that a bin may replace, and lastly for none: the branches
            `(history, state)` that merge, as `[forgotten state, new history]`.
    """

    levels: Array
    stride: Array
    groups: Array

    @classmethod
    def of(cls, memory: Array, states: int, count: int) -> "Checkpoints":
        levels = np.arange(1, count + 1)
        spans = (count // levels * 2.0 ** (levels - 1)).astype(memory.dtype)
        enough = jnp.append(spans[:-1] >= memory, True).argmax() + 1
        stride = jnp.ceil(jnp.maximum(memory / spans.max() / 2, 1))
        branches = np.arange(states ** (count + 1)).reshape((states,) * (count + 1))
        groups = [branches.swapaxes(i, -1).reshape(-1, states).T for i in range(count + 1)]
        return cls(*(jnp.asarray(x, jnp.int32) for x in (enough, stride, np.stack(groups))))

    def replaced(self, bins: Array) -> Array:
        """The checkpoint that the start of each bin replaces."""
        count, turn = len(self.groups) - 1, bins // self.stride
        level = jnp.minimum(jax.lax.population_count(~turn & (turn - 1)), self.levels - 1)
        renewal = turn >> jnp.minimum(level + 1, self.levels - 1)
        members = (count - 1 - level) // self.levels + 1
        return jnp.where(bins % self.stride == 0, level + self.levels * (renewal % members), count)
