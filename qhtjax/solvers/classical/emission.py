"""What a bin shows of a hidden process that stands still: Gaussian currents and Poisson counts."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome
from qhtjax.solvers.choice import choose
from qhtjax.solvers.coordinates import relative_weights
from qhtjax.solvers.counts import draw_counts
from qhtjax.solvers.reductions import tail_sums
from qhtjax.solvers.rows import Rows, across, down, each
from qhtjax.tracing import forbid_derivative

_NO_DERIVATIVE = (
    "A derivative through a sampled hidden state would be wrong: it misses how the parameters "
    "change which state occurs. For a mean over trajectories, use `qht.expectation`."
)
_MANY = 100  # counts, above which float32 loses digits in the plain formula


class AbstractClassicalMap(AbstractBinMap):
    def weight(self, state: Rows) -> Array:
        return rows.total(state)


def choose_node(masses: Rows, uniform: Array) -> Array:
    """For each lane, a node drawn in proportion to its `masses`."""
    return choose(forbid_derivative(masses, _NO_DERIVATIVE), uniform)


class Emission(AbstractClassicalMap):
    """Bayes's rule for classes, each with constant means in the units of one bin.

    Attributes:
        signals: `(classes, currents)`, the mean of each `dY/√dt`.
        means: `(classes, counters)`, the mean counts.
        max_counts: The most counts in a bin.
    """

    signals: Array
    means: Array
    max_counts: int = eqx.field(static=True, default=0)

    def per_step(self, step: Array | float) -> "Emission":
        """The same with `step` as the length of a bin."""
        step = jnp.asarray(step, self.signals.dtype)
        return Emission(self.signals * jnp.sqrt(step), self.means * step, self.max_counts)

    def likelihoods(self, masses: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        """Each class's likelihood, less a factor that keeps the weighted `masses` in range."""
        logs = each(jnp.zeros_like, masses)
        common, possible = jnp.zeros_like(masses[0]), each(jnp.ones_like, masses)
        for channel, current in enumerate(outcome.currents):
            # Measured from one class's signal, so that a common offset costs no digits.
            base, signals = self.signals[0, channel], self.signals[:, channel]
            offsets = down(signals - base, masses), across(current - base, masses)
            logs = each(lambda log, s, u: log + s * (u - s / 2), logs, *offsets)
            common += base * (current - base / 2)
        for channel, counts in enumerate(outcome.counts):
            counts = counts.astype(common.dtype)
            operands = down(self.means[:, channel], masses), across(counts, masses)
            logs = each(lambda log, mean, n: log + self._log_poisson(mean, n), logs, *operands)
            possible = each(lambda x, mean, n: x * _power_of_zero(mean, n), possible, *operands)
            common += self._log_rest(counts)
        least = float(jnp.finfo(common.dtype).tiny) ** 0.75
        present = each(lambda mass, x: jnp.where(jnp.abs(mass * x) > least, 1, 0), masses, possible)
        weights, shift = relative_weights(logs, present)
        return each(jnp.multiply, weights, possible), shift + common

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        weights, log = self.likelihoods(state, outcome)
        return each(jnp.multiply, state, weights), log

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        index = choose_node(state, noise.uniforms[0])
        signals, means = (_look_up(x, index, state) for x in (self.signals, self.means))
        return Outcome(
            tuple(mean + normal for mean, normal in zip(signals, noise.normals, strict=True)),
            tuple(
                self._draw_poisson(*both) for both in zip(means, noise.uniforms[1:], strict=True)
            ),
        )

    def _draw_poisson(self, mean: Array, uniform: Array) -> Array:
        counts = np.arange(self.max_counts + 1, dtype=mean.dtype)[:, None]
        logs = self._log_poisson(mean[None], counts) + self._log_rest(jnp.asarray(counts))
        chances = jnp.exp(logs) * _power_of_zero(mean[None], counts)
        return draw_counts(tail_sums(chances), uniform, 1, self.max_counts)[0]

    def _log_poisson(self, mean: Array, counts: Any) -> Array:
        """With `_log_rest`, the log of Poisson's formula. It leaves 0ⁿ to `_power_of_zero`."""
        safe = jnp.where(mean > 0, mean, 1)
        if self.max_counts <= _MANY:
            return counts * jnp.log(safe) - mean
        # Measured from a mean equal to the counts, so that large terms never cancel.
        centre = jnp.maximum(counts, 1)
        close = safe > centre / 2
        near = jnp.log1p(jnp.where(close, safe - centre, 0) / centre)
        return counts * jnp.where(close, near, jnp.log(safe / centre)) - (mean - counts)

    def _log_rest(self, counts: Array) -> Array:
        rest = -jax.lax.lgamma(counts + 1)
        if self.max_counts <= _MANY:
            return rest
        n = jnp.maximum(counts, 1)
        stirling = (
            -jnp.log(2 * np.pi * n) / 2 - (1 / 12 - (1 / 360 - 1 / (1260 * n * n)) / (n * n)) / n
        )
        return jnp.where(counts > 32, stirling, rest + counts * (jnp.log(n) - 1))

    @property
    def elementwise(self) -> bool:
        return not self.means.shape[-1]

    @property
    def footprint(self) -> int:
        return 1 + self.max_counts // self.means.shape[-2]


def _power_of_zero(mean: Array, counts: Any) -> Array:
    """`meanⁿ` with its derivative where the mean is zero, and 1 elsewhere."""
    return jnp.where((mean > 0) | (counts == 0), 1, jnp.where(counts == 1, mean, 0))


def _look_up(table: Array, index: Array, like: Rows) -> list[Array]:
    """For each column of `table`, each lane's entry. It is elementwise for unrolled states."""
    if not isinstance(like, tuple):
        return [column[index] for column in table.T]
    return [
        rows.total(tuple(jnp.where(index == i, table[i, k], 0) for i in range(len(like))))
        for k in range(table.shape[1])
    ]
