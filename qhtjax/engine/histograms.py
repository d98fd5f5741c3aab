"""Histograms of ln Λ whose weights have derivatives, from direct or from tilted records."""

import functools
import operator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.batch import start_tracks
from qhtjax.engine.chunks import progress_bar
from qhtjax.engine.loop import LogSum, Schedule, Steppers, Tracks, sweep
from qhtjax.engine.noise import Count, trajectory_keys
from qhtjax.engine.scores import Either, fold_tiles, lay_out_reversibly, score
from qhtjax.engine.tilted.cloud import Cloud
from qhtjax.engine.tilted.population import Tilt
from qhtjax.engine.tilted.sampler import Sampler
from qhtjax.tracing import held

_STREAM = 4  # of noise, after those of the hypotheses and of tilted runs


def around(dtype: Any, steps: int = 255) -> np.ndarray:
    """Borders around 0 in geometric `steps` on each side, from below rounding up to 1e4."""
    reach = np.geomspace(float(jnp.finfo(dtype).eps) / 4, 1e4, steps)
    return np.r_[-reach[::-1], 0, reach].astype(dtype)


class Histogram(NamedTuple):
    """Sums over the records in each cell of ln Λ, along a last axis. Cell c ends at border c.

    Attributes:
        counts: The number of records.
        masses: Their weights under h0 and h1, on the axis before the cells.
        pooled: Both weights together where ln Λ is finite, with no derivative.
        moment: The sum of `pooled·ln Λ`, with the derivative of ln Λ alone.
    """

    counts: Array
    masses: Array
    pooled: Array
    moment: Array

    @classmethod
    def of(cls, cloud: Cloud, borders: Array) -> "Histogram":
        cells = jnp.searchsorted(borders, held(cloud.evidence), side="right")
        logs = held(cloud.logs)
        present = (logs > -jnp.inf).any(0).astype(logs.dtype)
        pooled = jnp.where(cloud.alive, jnp.exp(logs).sum(0), 0)
        terms = present, *jnp.exp(cloud.logs), pooled, pooled * cloud.finite_evidence
        sums = [jnp.zeros(len(borders) + 1, logs.dtype).at[cells].add(x) for x in terms]
        return cls(sums[0], jnp.stack(sums[1:3]), *sums[3:])

    def shared_by(self, estimates: int) -> "Histogram":
        """The mean of a sum of so many `estimates`, with all their `counts`."""
        return Histogram(self.counts, *(x / float(estimates) for x in self[1:]))


def _around(cloud: Cloud, threshold: Array) -> Histogram:
    return Histogram.of(cloud, threshold + around(threshold.dtype))


class DirectRecords(eqx.Module):
    """`count` records of each hypothesis, all of which serve both. See `inference.scoring`."""

    filters: Steppers
    judges: Steppers
    drawers: Steppers
    key: Array
    schedule: Schedule = eqx.field(static=True)
    count: int = eqx.field(static=True)

    @property
    def edges(self) -> np.ndarray:
        return self.schedule.edges

    def histograms(self, threshold: Array, borders: Array) -> tuple[Histogram, ...]:
        """One `around` the `threshold` for each saved edge, and a final one with `borders`."""
        steppers = self.filters + self.judges + self.drawers
        schedule, count = self.schedule.for_derivatives(), 2 * self.count
        layout = lay_out_reversibly(steppers, count, schedule.bins, schedule.segments)
        inputs = steppers, schedule, self.key, threshold, borders
        with progress_bar(count, False) as bar:
            sums = fold_tiles(_direct_tile, _add, inputs, count, layout, bar)
        return tuple(each.shared_by(self.count) for each in sums)


def _add(first: Any, second: Any) -> Any:
    return jax.tree.map(operator.add, first, second)


def _direct_tile(
    inputs: tuple, trajectories: Count, counted: Array, tuned: bool
) -> tuple[Histogram, Histogram]:
    """Even trajectories follow h0 and odd ones h1. Weights are against the sum of both laws."""
    steppers, schedule, key, threshold, borders = inputs

    def observe(tracks: Tracks, edge: Array) -> Cloud:
        sums = [track.log_likelihood for track in tracks]

        def log_weight(own: LogSum) -> Array:
            weight = -jnp.logaddexp(*(held(drawn.minus(own)) for drawn in sums[-2:]))
            allowed = counted & (own.rounded > -jnp.inf)
            return jnp.where(allowed, weight + score(own.value), -jnp.inf)

        evidence = sums[1].minus(sums[0])
        if judges := sums[2:-2]:  # which give NaN for a stray click that both forbid
            exact = held(judges[1].minus(judges[0]))
            evidence = jnp.where(jnp.isnan(exact), evidence, exact + score(evidence))
        return Cloud(evidence, jnp.stack([log_weight(own) for own in sums[:2]]))

    proposal = Either(trajectory_keys(key, _STREAM, trajectories), trajectories.low % 2 == 1)
    clouds = sweep(steppers, start_tracks(steppers, len(counted)), schedule, proposal, observe)[1]
    final = jax.tree.map(lambda leaf: leaf[-1], clouds)
    return jax.vmap(_around, (0, None))(clouds, threshold), Histogram.of(final, borders)


class TiltedRecords(eqx.Module):
    """The populations that `sampler` gives for `steppers` at this `tilt`."""

    steppers: Steppers
    key: Array
    tilt: Tilt
    sampler: Sampler = eqx.field(static=True)

    @property
    def edges(self) -> np.ndarray:
        return self.sampler.edges

    def histograms(self, threshold: Array, borders: Array) -> tuple[Histogram, ...]:
        """As for `DirectRecords`. The tilt holds the `threshold`."""
        found = self.sampler.reversibly(self.steppers, self.key, self.tilt, _around)
        final = jax.vmap(functools.partial(Histogram.of, borders=borders))(found.final)
        sums = jax.tree.map(lambda leaf: leaf.sum(0), (found.sides, final))
        return tuple(each.shared_by(self.sampler.populations) for each in sums)
