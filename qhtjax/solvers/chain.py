"""One step of the splitting scheme: a chain of stages, averaged with its reverse."""

import dataclasses
from collections.abc import Callable
from operator import itemgetter
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome, Structure, either
from qhtjax.solvers.coordinates import dagger, relative_weights, trace
from qhtjax.solvers.counts import DirectCountsStage, tabulated_counts
from qhtjax.solvers.generator import Generator
from qhtjax.solvers.near_identity import NearIdentity, norm
from qhtjax.solvers.ramps import direct_slices, sliced_counts
from qhtjax.solvers.repeated import measure_all
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.stages import (
    AbstractStage,
    FlowStage,
    MatrixStage,
    Stages,
    Taylor,
    run_stages,
    tabulate,
)

T = TypeVar("T")


class Chain(AbstractBinMap):
    """Stages applied in turn.

    A detector's outcome covers the whole step, so its stage cannot be halved as Strang splitting
    would. Where the order of the stages matters, the mean of both orders gives second order and
    is still completely positive and normalised.

    Attributes:
        joined: The last stage and then the first, as one, if both are matrices.
    """

    forward: Stages
    backward: Stages | None
    order_matters: Array
    joined: MatrixStage | None
    structure: Structure = eqx.field(static=True)

    def _in_each_order(self, run: Callable[[Stages], T]) -> list[T]:
        """Orders that differ only in their arrays share a loop, which halves the compilation."""
        both: Any = self.forward, self.backward
        if self.backward is None or len(set(map(jax.tree.structure, both))) > 1:
            return [run(stages) for stages in both if stages is not None]
        results = jax.lax.map(lambda first: run(either(first, *both)), np.array([True, False]))
        return [jax.tree.map(itemgetter(k), results) for k in range(2)]

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        results = self._in_each_order(lambda stages: run_stages(stages, state, outcome)[:2])
        if self.backward is None:
            return results[0]
        (first, first_log), (second, second_log) = results
        weights, shift = relative_weights((first_log, second_log), (trace(first), trace(second)))
        mean = rows.add(rows.scale(first, weights[0] / 2), rows.scale(second, weights[1] / 2))
        return mean, shift

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        blank = Outcome((None,) * self.structure.currents, (None,) * self.structure.counters)
        drawn = self._in_each_order(lambda stages: run_stages(stages, state, blank, noise)[2])
        if self.backward is None:
            return drawn[0]
        swap = noise.uniforms[1] < self.order_matters[0] / 2
        return jax.tree.map(lambda a, b: jnp.where(swap, b, a), *drawn)

    @property
    def _joins(self) -> bool:
        return self.joined is not None and self.backward is None

    def begin_block(self, state: Rows) -> Rows:
        return self.forward[0].apply(state, Outcome((), ()))[0] if self._joins else state

    def within_block(self, last: Array) -> "Chain":
        if not self._joins:
            return self
        end: Any = either(last, self.forward[-1], self.joined)
        return dataclasses.replace(self, forward=(*self.forward[1:-1], end), joined=None)

    def pruned(self) -> "Chain":
        forward: Any = [stage.pruned() for stage in self.forward]
        backward = joined = None
        if self.backward is not None and jax.device_get(self.order_matters)[0]:
            backward = tuple(stage.pruned() for stage in self.backward)
        if self.joined is not None:
            end, both = forward[-1].matrix, self.joined.matrix
            matrices = [
                both.pruned(end),
                *(x.matrix for x in forward if isinstance(x, MatrixStage)),
            ]
            # Stages that pass every coordinate on reach none within a bin that its end lacks.
            if all(matrix.keep is not None for matrix in matrices):
                forward[-1], joined = MatrixStage(end.pruned(both)), MatrixStage(matrices[0])
        return Chain(tuple(forward), backward, self.order_matters, joined, self.structure)

    @property
    def elementwise(self) -> bool:
        return all(stage.elementwise for stage in self.forward)

    @property
    def footprint(self) -> int:
        return max(stage.footprint for stage in self.forward)


def split(
    generator: Generator,
    structure: Structure,
    taylor: Taylor,
    *,
    groups: list[list[AbstractStage]] | None = None,
    counts: AbstractStage | None = None,
    slices: Generator | None = None,
) -> Chain:
    """The chain for one step of `generator`.

    Each detector of currents has its own stages. The rest, with the clicks, is solved exactly.
    `groups` replaces the stages of the currents, and `counts` that of the clicks. For `slices`,
    see `ramps`.
    """
    rest = generator.flow(currents=False, clicks=False)
    measured = generator.measured
    ends: list[AbstractStage] = []
    order_matters = _order_matters(measured, np.array(structure.detectors))
    order_matters |= groups is not None
    groups = measure_all(measured, structure) if groups is None else list(groups)
    if structure.counters:
        most = structure.max_counts
        if counts is None and structure.tabulate:
            counts = (
                tabulated_counts(rest, generator.clicks, most)
                if slices is None
                else sliced_counts(slices, structure)
            )
        elif counts is None:
            longer = Taylor(taylor.steps, taylor.order + 2 * most)
            parts = None if slices is None else direct_slices(slices)
            counts = DirectCountsStage(rest, generator.clicks, longer, most, parts)
        groups.insert(len(groups) // 2, [counts])
        order_matters = jnp.array(True)
    elif groups:
        ends = [FlowStage(rest.times(0.5), taylor)]
    else:
        groups = [[FlowStage(rest, taylor)]]

    tables: dict = {}

    def link(groups: list[list[AbstractStage]]) -> Stages:
        stages = sum(groups, ends) + ends
        return tuple(tabulate(stages, tables) if structure.tabulate else stages)

    backward = None
    if len(structure.channels_by_detector) + bool(structure.counters) > 1:
        backward = link([[stage.reversed() for stage in group] for group in groups[::-1]])
    forward, matters = link(groups), order_matters.astype(generator.dtype)[None]
    return Chain(forward, backward, matters, _joined(forward), structure)


def _joined(stages: Stages) -> MatrixStage | None:
    ends: Any = stages[0], stages[-1]
    if len(stages) == 1 or not all(isinstance(end, MatrixStage) for end in ends):
        return None
    first, last = (NearIdentity(end.matrix.entries, end.matrix.keep) for end in ends)
    return MatrixStage((first @ last).as_matrix())


def _order_matters(operators: Array, detectors: np.ndarray) -> Array:
    """Whether some operator fails to commute with another detector's, or with its adjoint."""
    operators = jax.lax.stop_gradient(operators)
    left = operators[:, None]
    sizes = norm(operators)
    limit = 16 * jnp.finfo(operators.dtype).eps * sizes[:, None] * sizes[None, :]
    clashes = [
        norm(left @ x[None] - x[None] @ left) > limit for x in (operators, dagger(operators))
    ]
    return ((clashes[0] | clashes[1]) & (detectors[:, None] != detectors[None, :])).any()
