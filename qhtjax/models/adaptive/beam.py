"""Steered counters on a coherent beam, a system of one level, whose counts are Poisson's."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from qhtjax.models.adaptive.steered import AbstractSteered, DisplacedCountsStage, Settings
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.counts import count_powers, draw_counts
from qhtjax.solvers.reductions import tail_sums
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.stages import AbstractStage


class BeamCountsStage(AbstractStage, AbstractSteered):
    """`DisplacedCountsStage` in closed form."""

    decay: Array
    dark: Array
    centres: Array
    efficiencies: Array
    max_counts: int = eqx.field(static=True)
    settings: Settings | None = None

    @classmethod
    def of(cls, stage: DisplacedCountsStage) -> "BeamCountsStage":
        dark = stage.clicks[:, 0, 0]
        return cls(stage.decay, dark, stage.centres, stage.efficiencies, stage.max_counts)

    def _means(self, state: Rows) -> tuple[Array, Array]:
        """Each counter's mean count in each lane, and the log of the factor for no counts."""
        assert self.settings is not None
        amplitudes = self.centres[:, None] + self.settings.covering(state).oscillators
        light = self.efficiencies[:, None] * (amplitudes.real**2 + amplitudes.imag**2)
        return light + self.dark[:, None], -self.decay - rows.total(tuple(light))

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        means, log = self._means(state)
        vector = rows.stack(state)
        log_factorials = scipy.special.gammaln(np.arange(self.max_counts + 1) + 1)
        for mean, count in zip(means, outcome.counts, strict=True):
            log += count.astype(log.dtype) * jnp.log(jnp.where(mean > 0, mean, 1))
            log -= jnp.take(jnp.asarray(log_factorials, log.dtype), count, mode="clip")
            # A mean of 0 goes into the state, which then has the derivative of its power.
            vanishing = jnp.where(count == 1, mean, mean * mean * (count == 2).astype(mean.dtype))
            vector *= jnp.where((mean > 0) | (count == 0), 1, vanishing)[None]
        return rows.unstack(vector, state), log

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        means, quiet = self._means(state)
        exponents = count_powers(len(means), self.max_counts).exponents.astype(means.dtype)
        logs = quiet[None] - scipy.special.gammaln(exponents + 1).sum(1, keepdims=True)
        for mean, powers in zip(means, exponents.T, strict=True):
            logs += powers[:, None] * jnp.log(jnp.maximum(mean, jnp.finfo(mean.dtype).tiny))[None]
        tails = tail_sums(jnp.exp(logs))
        counts = draw_counts(tails, noise.uniforms[0], len(means), self.max_counts)
        return outcome._replace(counts=counts)

    @property
    def footprint(self) -> int:
        return count_powers(self.dark.shape[-1], self.max_counts).size
