"""The links from which a bin's map is chained, and those that do not depend on the outcome."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.exponential import Size, evolve
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Noise, Outcome, Structure
from qhtjax.solvers.coordinates import act, superoperator
from qhtjax.solvers.generator import Flow
from qhtjax.solvers.near_identity import NearIdentity, exponential
from qhtjax.solvers.rows import Matrix, Rows
from qhtjax.solvers.states import AbstractStates
from qhtjax.tracing import apart

FULL_REACH = 6  # factors of 1e6 that float32 holds


class AbstractStage(eqx.Module):
    """A completely positive map, which may depend on some channels of the outcome."""

    @abc.abstractmethod
    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, Any]:
        """The new state, and the log of a factor left out of it (or `None`)."""

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        """`outcome` with this stage's channels filled in."""
        return outcome

    def pruned(self) -> Self:
        return self

    def reversed(self) -> Self:
        """The stage with its detectors, if it has several, in the opposite order."""
        return self

    @property
    def reach(self) -> int:
        """By how many factors of 1e6 the worst outcome can move the trace; 0 if it normalises."""
        return FULL_REACH

    @property
    def elementwise(self) -> bool:
        return False

    @property
    def footprint(self) -> int:
        return 1


Stages = tuple[AbstractStage, ...]


def run_stages(
    stages: Stages,
    states: AbstractStates,
    state: Rows,
    outcome: Outcome,
    noise: Noise | None = None,
) -> tuple[Rows, Array, Outcome]:
    """Apply the stages. Given `noise`, each first draws its own channels of `outcome`."""
    logs, reach = (
        [jnp.zeros(jax.tree.leaves(state)[0].shape[-1], jax.tree.leaves(state)[0].dtype)],
        0,
    )
    for stage in stages:
        reach += stage.reach
        if reach > FULL_REACH:
            state, log = states.in_range(state)
            logs.append(log)
            reach = stage.reach
        if noise is not None:
            outcome = stage.draw(state, noise, outcome)
        state, log = stage.apply(state, outcome)
        logs.append(log)
    return state, rows.total(tuple(logs)), outcome


class MatrixStage(AbstractStage):
    """A fixed map, as a superoperator."""

    reach: ClassVar[int] = 0
    matrix: Matrix

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, None]:
        # Each row would repeat the stage before. Traced maps do, as `apart` slows reverse mode.
        if isinstance(state, tuple) and getattr(self.matrix, "pattern", None):
            return apart(lambda x: self.matrix(x), state), None
        return self.matrix(state), None

    def tabulated(self) -> NearIdentity:
        return NearIdentity(self.matrix.entries, self.matrix.keep)  # type: ignore[arg-type]

    def pruned(self) -> "MatrixStage":
        return MatrixStage(self.matrix.pruned())

    @property
    def elementwise(self) -> bool:
        return True


class ConjugationStage(AbstractStage):
    """`ρ ↦ MρM†` for a fixed operator."""

    reach: ClassVar[int] = 0
    operator: NearIdentity

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, None]:
        kept = rows.each(jnp.multiply, state, rows.down(self.operator.conjugation_keep, state))
        return rows.add(act(self.operator.conjugation_change, state), kept), None

    def tabulated(self) -> NearIdentity:
        keep = self.operator.conjugation_keep
        change = self.operator.conjugation_change
        return NearIdentity(superoperator(change, len(self.operator.keep), keep.dtype), keep)


class EvolutionStage(AbstractStage):
    """Unobserved evolution, `exp(time·generator)`, applied to the state as a polynomial."""

    reach: ClassVar[int] = 0
    generator: Callable[[Array], Array]
    size: Size
    time: Any

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, None]:
        return rows.unstack(
            evolve(self.generator, rows.stack(state), self.size, self.time), state
        ), None

    def doubled_unless(self, condition: Array) -> "EvolutionStage":
        return dataclasses.replace(self, time=jnp.where(condition, self.time, 2 * self.time))

    @property
    def footprint(self) -> int:
        return 3


def evolution(flow: Flow, time: float, structure: Structure) -> MatrixStage | EvolutionStage:
    """The stage for `exp(time·flow)`."""
    states = structure.states
    if structure.tabulate:
        return MatrixStage(exponential(time * states.matrix(flow)).as_matrix())
    return EvolutionStage(
        states.generator(flow), flow.size(states.kets), np.array(time, flow.weights.dtype)
    )


def tabulate(chain: list[AbstractStage], tables: dict[int, NearIdentity]) -> list[AbstractStage]:
    """Merge each run of fixed stages into one matrix. `tables` remembers stages seen before."""
    merged: list[Any] = []
    for stage in chain:
        if not isinstance(stage, ConjugationStage | MatrixStage):
            merged.append(stage)
            continue
        if id(stage) not in tables:
            tables[id(stage)] = stage.tabulated()
        if merged and isinstance(merged[-1], NearIdentity):
            merged[-1] = tables[id(stage)] @ merged[-1]
        else:
            merged.append(tables[id(stage)])
    return [MatrixStage(x.as_matrix()) if isinstance(x, NearIdentity) else x for x in merged]
