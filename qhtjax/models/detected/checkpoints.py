"""The earlier bins at which a filter keeps a chain's states apart."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.detected.laws import Law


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
    def of(cls, law: Law, states: int, count: int) -> "Checkpoints":
        memory, levels = _memory(jax.lax.stop_gradient(law)), np.arange(1, count + 1)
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


def _memory(law: Law) -> Array:
    """About how many bins the detector's Kalman filter takes to forget, by doubling its steps."""
    k, n, carry, noise = law.pulse.shape[1], law.carry.shape[1], law.carry, law.covariance
    seen = jnp.linalg.solve(noise[:k, :k], carry[:k])
    unseen = noise[k:, k:] - noise[k:, :k] @ jnp.linalg.solve(noise[:k, :k], noise[:k, k:])

    def double(span: tuple, _: None) -> tuple[tuple, Array]:
        keep, information, covariance = span
        inverse = jnp.linalg.inv(jnp.eye(n, dtype=keep.dtype) + covariance @ information)
        information += keep.T @ information @ inverse @ keep
        covariance += keep @ inverse @ covariance @ keep.T
        return (keep @ inverse @ keep, information, covariance), jnp.linalg.norm(keep)

    first = carry[k:] - noise[k:, :k] @ seen, carry[:k].T @ seen, unseen
    kept = jnp.minimum(jnp.nan_to_num(jax.lax.scan(double, first, length=24)[1]), 1)
    return kept @ 2 ** np.arange(len(kept), dtype=kept.dtype)
