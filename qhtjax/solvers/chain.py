"""One step of the splitting scheme: a chain of stages, averaged with its reverse."""

import dataclasses
import itertools
from collections.abc import Callable
from operator import itemgetter
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.sparse import dagger, norm
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome, Structure, either
from qhtjax.solvers.coordinates import relative_weights
from qhtjax.solvers.counts import tabulated_counts
from qhtjax.solvers.generator import Generator
from qhtjax.solvers.ladder import AppliedCountsStage, counter_groups
from qhtjax.solvers.ramps import sliced_counts
from qhtjax.solvers.repeated import measure_all
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.stages import (
    AbstractStage,
    EvolutionStage,
    MatrixStage,
    Stages,
    evolution,
    run_stages,
    tabulate,
)

T = TypeVar("T")


class Chain(AbstractBinMap):
    """Stages applied in turn.

    A detector's outcome covers the whole step, so its stage cannot be halved as Strang splitting
    would. Where the order of the stages matters, the mean of both orders gives second order and
    is still completely positive and normalised.

    A ket cannot hold a mean, so it takes the two orders in turns.

    Attributes:
        ends: Half steps that are not tabulated, which come before and after either order.
        joined: The last stage and then the first, as one, if both are matrices.
        odd: For kets, the parity of the bin. See `in_bin`.
    """

    forward: Stages
    backward: Stages | None
    order_matters: Array
    ends: tuple[EvolutionStage | None, EvolutionStage | None]
    joined: MatrixStage | None
    structure: Structure = eqx.field(static=True)
    odd: Array | None = None

    def weight(self, state: Rows) -> Array:
        return self.structure.states.weight(state)

    def _through(self, end: int, state: Rows) -> Rows:
        stage = self.ends[end]
        return state if stage is None else stage.apply(state, Outcome((), ()))[0]

    def _in_each_order(self, run: Callable[[Stages], T]) -> list[T]:
        """Orders that differ only in their arrays share a loop, which halves the compilation."""
        both: Any = self.forward, self.backward
        if self.backward is not None and self.structure.states.kets:
            return [jax.lax.cond(self.odd, lambda: run(both[1]), lambda: run(both[0]))]
        if self.backward is None or len(set(map(jax.tree.structure, both))) > 1:
            return [run(stages) for stages in both if stages is not None]
        results = jax.lax.map(lambda first: run(either(first, *both)), np.array([True, False]))
        return [jax.tree.map(itemgetter(k), results) for k in range(2)]

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        given = self.structure.states, self._through(0, state), outcome
        results = self._in_each_order(lambda stages: run_stages(stages, *given)[:2])
        if len(results) == 1:
            return self._through(1, results[0][0]), results[0][1]
        (first, first_log), (second, second_log) = results
        masses = self.weight(first), self.weight(second)
        weights, shift = relative_weights((first_log, second_log), masses)
        mean = rows.add(rows.scale(first, weights[0] / 2), rows.scale(second, weights[1] / 2))
        return self._through(1, mean), shift

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        blank = Outcome((None,) * self.structure.currents, (None,) * self.structure.counters)
        given = self.structure.states, self._through(0, state), blank, noise
        drawn = self._in_each_order(lambda stages: run_stages(stages, *given)[2])
        if len(drawn) == 1:
            return drawn[0]
        swap = noise.uniforms[1] < self.order_matters[0] / 2
        return jax.tree.map(lambda a, b: jnp.where(swap, b, a), *drawn)

    @property
    def _joins(self) -> bool:
        return self.joined is not None and self.backward is None

    def begin_block(self, state: Rows) -> Rows:
        return (
            self.forward[0].apply(state, Outcome((), ()))[0]
            if self._joins
            else self._through(0, state)
        )

    def within_block(self, last: Array) -> "Chain":
        if (half := self.ends[1]) is not None:
            return dataclasses.replace(self, ends=(None, half.doubled_unless(last)))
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
        return dataclasses.replace(self, forward=tuple(forward), backward=backward, joined=joined)

    @property
    def keeps_range(self) -> bool:
        return not any(stage.reach for stage in self.forward) and any(
            self.structure.labels + self.structure.degrees + (not self.structure.tabulate,)
        )

    @property
    def elementwise(self) -> bool:
        return self.ends[1] is None and all(stage.elementwise for stage in self.forward)

    @property
    def footprint(self) -> int:
        return max(stage.footprint for stage in (*self.forward, *filter(None, self.ends)))


def in_bin(maps: T, odd: Array) -> T:
    """`maps` of kets, for a bin of this parity."""

    def is_chain(node: Any) -> bool:
        return isinstance(node, Chain)

    return jax.tree.map(
        lambda x: dataclasses.replace(x, odd=odd) if is_chain(x) else x, maps, is_leaf=is_chain
    )


def split(
    generator: Generator,
    structure: Structure,
    *,
    groups: list[list[AbstractStage]] | None = None,
    counts: AbstractStage | None = None,
    slices: Generator | None = None,
    bases: tuple = (),
) -> Chain:
    """The Strang splitting of one step of `generator`.

    Each detector of currents has its own stages. The rest, with the clicks, is solved exactly.
    `groups` replaces the stages of the currents, and `counts` that of the clicks. For `slices`,
    see `ramps`, and for `bases`, `Bin`.
    """
    measured, halves = generator.measured, []
    ordered = len(structure.channels_by_detector) > 1 and not structure.commuting
    order_matters: Any = ordered and (
        groups is not None
        or structure.clashes is not None
        or _order_matters(measured, np.array(structure.detectors))
    )
    groups = measure_all(measured, structure, bases) if groups is None else list(groups)
    if structure.counters:
        stages = [counts] if counts else _counts_stages(generator, structure, slices)
        groups[len(groups) // 2 : len(groups) // 2] = [[stage] for stage in stages]
        ordered = order_matters = len(groups) > 1
    elif groups:
        halves = [evolution(generator.flow(currents=False), 0.5, structure)]
    else:
        groups = [[evolution(generator.flow(), 1.0, structure)]]
    ends: Any = (None, None)
    if halves and not structure.tabulate:
        ends, halves = tuple(halves * 2), []
    tables: dict = {}

    def link(groups: list[list[AbstractStage]]) -> Stages:
        stages = [*halves, *itertools.chain(*groups), *halves]
        return tuple(tabulate(stages, tables) if structure.tabulate else stages)

    backward = None
    if ordered:
        backward = link([[stage.reversed() for stage in group] for group in groups[::-1]])
    forward, matters = link(groups), jnp.asarray(order_matters).astype(generator.dtype)[None]
    return Chain(forward, backward, matters, ends, _joined(forward), structure)


def _counts_stages(generator: Generator, structure: Structure, slices: Any) -> list[AbstractStage]:
    if not structure.tabulate:
        groups = range(len(counter_groups(structure)))
        return [AppliedCountsStage.of(generator, slices, structure, k) for k in groups]
    if slices is None:
        return [tabulated_counts(generator, structure)]
    return [sliced_counts(slices, structure)]


def _joined(stages: Stages) -> MatrixStage | None:
    ends: Any = stages[0], stages[-1]
    if len(stages) == 1 or not all(isinstance(end, MatrixStage) for end in ends):
        return None
    return MatrixStage((ends[0].tabulated() @ ends[1].tabulated()).as_matrix())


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
