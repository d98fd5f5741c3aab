"""Many detectors of one kind as a loop, so that compilation does not grow with their number."""

import collections
import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.sparse import Operator, dense
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Noise, Outcome, Structure
from qhtjax.solvers.coordinates import bring_into_range, trace
from qhtjax.solvers.currents import measure
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.stages import AbstractStage, Stages, run_stages, tabulate
from qhtjax.solvers.states import DensityMatrices

_FEWEST = 3  # detectors that are worth a loop


class RepeatedStage(AbstractStage):
    """`stages` has a first axis over detectors, each of which numbers its `channels` from 0.

    They act in the given `order`, which is its own inverse.
    """

    stages: Stages
    channels: tuple[range, ...] = eqx.field(static=True)
    order: Array

    @classmethod
    def of(cls, stages: Stages, channels: tuple[range, ...]) -> "RepeatedStage":
        return cls(stages, channels, jnp.arange(len(channels), dtype=jnp.int32))

    def _gather(self, values: Rows, offset: int = 0) -> tuple[Array, ...]:
        """For each of a detector's channels, the `(detectors, lanes)` values."""
        columns = zip(*self.channels, strict=True)
        return tuple(rows.stack(rows.take(values, [offset + k for k in x])) for x in columns)

    def _run(
        self, state: Rows, outcome: Outcome, noise: Noise | None
    ) -> tuple[Rows, Array, Outcome]:
        def step(vectors: Rows, detector: Array) -> tuple[Rows, Any]:
            stages, *given = jax.tree.map(
                lambda x: jnp.asarray(x)[detector], (self.stages, outcome, noise)
            )
            vectors, scale = bring_into_range(vectors, trace(vectors))
            after, log, own = run_stages(
                stages, DensityMatrices(math.isqrt(len(vectors))), vectors, *given
            )
            return rows.conform(after, vectors), (scale + log, own)

        start = rows.unstack(rows.stack(state), state)
        state, (logs, drawn) = jax.lax.scan(step, start, self.order)
        return state, logs.sum(0), jax.tree.map(lambda x: x[self.order], drawn)

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        return self._run(state, Outcome(self._gather(outcome.currents), ()), None)[:2]

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        own = Noise(self._gather(noise.normals), (None, None, *self._gather(noise.uniforms, 2)))
        drawn = self._run(state, Outcome((None,) * len(own.normals), ()), own)[2].currents
        currents = list(outcome.currents)
        for detector, channels in enumerate(self.channels):
            for values, channel in zip(drawn, channels, strict=True):
                currents[channel] = values[detector]
        return outcome._replace(currents=tuple(currents))

    def pruned(self) -> "RepeatedStage":
        return dataclasses.replace(self, stages=tuple(stage.pruned() for stage in self.stages))

    def reversed(self) -> "RepeatedStage":
        return dataclasses.replace(self, order=self.order[::-1])

    @property
    def footprint(self) -> int:
        return max(stage.footprint for stage in self.stages)


def measure_all(
    measured: Operator, structure: Structure, bases: tuple
) -> list[list[AbstractStage]]:
    """The stages of all detectors of currents, in groups that may act in any order."""
    detectors = structure.channels_by_detector

    def kind_of(channels: range) -> Any:
        first = channels.start
        if any(each and each[first] for each in (structure.labels, structure.degrees)):
            return first  # its patterns are its own
        return len(channels), structure.diagonal[first], structure.nilpotency[first]

    kinds = list(map(kind_of, detectors))
    numbers = collections.Counter(kinds)
    groups = []
    for position, (channels, kind) in enumerate(zip(detectors, kinds, strict=True)):
        if numbers[kind] < _FEWEST:
            groups.append(measure(measured, channels, structure, bases))
        elif kinds.index(kind) == position:
            alike = tuple(x for x, other in zip(detectors, kinds, strict=True) if other == kind)
            groups.append([_repeat(measured, alike, structure)])
    return groups


def _repeat(measured: Array, detectors: tuple[range, ...], structure: Structure) -> RepeatedStage:
    first = slice(detectors[0].start, detectors[0].stop)
    alone = dataclasses.replace(
        structure,
        diagonal=structure.diagonal[first],
        nilpotency=structure.nilpotency[first],
        labels=(),
        degrees=(),
    )

    def stages(operators: Array) -> Stages:
        chain = measure(operators, range(len(operators)), alone)
        return tuple(tabulate(chain, {}) if structure.tabulate else chain)

    return RepeatedStage.of(jax.vmap(stages)(dense(measured)[np.array(detectors)]), detectors)
