"""Weighted records, and which of them deserve children.

Many children follow the tilted law `p₀^(1-s)·p₁^s`, which suits errors that build up gradually.
That law alone would lose the records of a rare hidden event, which matter only later. So others
follow each hypothesis, and the rest are spread evenly over cells of ln Λ and of its retreat from
an earlier extreme, which is what such an event looks like.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from qhtjax.engine.resampling import log_histogram, log_sum, normalise

PLAIN_SHARE = 0.1  # of the children, for each hypothesis
_TILTED_SHARE, _EVEN_SHARE = 0.4, 0.4
_LEAST_CHANCE = 0.05  # of following either hypothesis, which bounds the weights
_CELLS = 40  # on each side of the threshold: 1 wide near it, and a quarter of their distance beyond
_RETREATS, _RETREAT_WIDTH = 16, 2.5


class Cloud(NamedTuple):
    """Records along a last axis. Sums of their weights estimate probabilities without bias.

    Attributes:
        evidence: Each record's ln Λ.
        logs: The logs of its weights under h0 and h1, on the axis before the records.
    """

    evidence: Array
    logs: Array

    @property
    def alive(self) -> Array:
        """Whether both hypotheses allow the record."""
        return jnp.isfinite(self.evidence)

    @property
    def finite_evidence(self) -> Array:
        return jnp.where(self.alive, self.evidence, 0)

    def tilted(self, s: Array) -> Array:
        """The logs of weights whose sum estimates `exp μ(s)`, without the forbidden records."""
        return jnp.where(self.alive, self.logs[..., 0, :] + s * self.finite_evidence, -jnp.inf)

    def mean_evidence(self, weights: Array) -> Array:
        return (weights * self.finite_evidence).sum(-1)

    def sides(self, threshold: Array) -> Array:
        """For each hypothesis, the log of its chance to be below `threshold`, and not to be."""
        above = (self.evidence >= threshold)[..., None, :]
        return jnp.stack([log_sum(self.logs, ~above), log_sum(self.logs, above)], -1)


def chance_of_h1(s: Array) -> Array:
    """How often a lane follows h1, to come close to the tilt s."""
    return jnp.clip(s, _LEAST_CHANCE, 1 - _LEAST_CHANCE)


def fitness(cloud: Cloud, extremes: Array, s: Array, threshold: Array) -> tuple[Array, Array]:
    """Each record's share of the children, and the `chance_of_h1` for those children."""
    tilted = cloud.tilted(s)
    logs = jnp.stack([cloud.tilted(0 * s), tilted, cloud.tilted(0 * s + 1)])
    laws = normalise(logs)[0]
    means = (laws * cloud.finite_evidence[None]).sum(1)

    def cell(evidence: Array) -> Array:
        position = jnp.round(4 * jnp.arcsinh((evidence - threshold) / 4))
        return jnp.clip(position, -_CELLS, _CELLS).astype(jnp.int32) + _CELLS

    cells, ends = cell(cloud.finite_evidence), cell(means)
    between = cloud.alive & (ends.min() <= cells) & (cells <= ends.max())
    retreats = jnp.minimum(
        _retreat(cloud.finite_evidence, extremes) / _RETREAT_WIDTH, _RETREATS - 1
    )
    rows = retreats.astype(jnp.int32)
    cells = cells * _RETREATS + rows
    within = tilted - log_histogram(tilted, cells, (2 * _CELLS + 1) * _RETREATS)[cells]
    even = normalise(jnp.where(between, within, -jnp.inf))[0]

    null, rival = PLAIN_SHARE * laws[0], PLAIN_SHARE * laws[2]
    aimed, spread = _TILTED_SHARE * laws[1], _EVEN_SHARE * even
    total = null + aimed + spread + rival
    pull = aimed * chance_of_h1(s) + spread * jnp.where(rows > 0, 0.5, chance_of_h1(s)) + rival
    pull = pull / jnp.where(total > 0, total, 1)
    total = jnp.where(cloud.alive.any(), total, 1)
    return total / total.sum(), chance_of_h1(pull)


def _retreat(evidence: Array, extremes: Array) -> Array:
    """How much of its evidence for either hypothesis a record has lost again."""
    lowest, highest = extremes
    return jnp.maximum(highest - jnp.maximum(evidence, 0), jnp.minimum(evidence, 0) - lowest)
