"""The exact map of a Markov chain that only clicks."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.classical.emission import AbstractClassicalMap, Emission
from qhtjax.solvers.counts import count_powers, count_weights, counts_stage
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.series import expand
from qhtjax.solvers.stages import AbstractStage


class Counted(AbstractClassicalMap):
    stage: AbstractStage
    counters: int = eqx.field(static=True)

    @classmethod
    def of(cls, generator: Array, emission: Emission) -> "Counted":
        clicks = [jnp.diag(means) for means in emission.means.T]
        powers = count_powers(len(clicks), emission.max_counts)
        series = expand(generator - sum(clicks), clicks, powers)
        weights = count_weights(series, masses=lambda state: state)
        return cls(counts_stage(series, weights, emission.max_counts), len(clicks))

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        return self.stage.apply(state, outcome)

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        return self.stage.draw(state, noise, Outcome((), (None,) * self.counters))

    @property
    def elementwise(self) -> bool:
        return self.stage.elementwise

    @property
    def footprint(self) -> int:
        return self.stage.footprint
