"""The links from which a bin's map is chained, and those that do not depend on the outcome."""

import abc
import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.coordinates import act, bring_into_range, superoperator, trace
from qhtjax.solvers.generator import Flow
from qhtjax.solvers.near_identity import NearIdentity, exponential, taylor_change
from qhtjax.solvers.rows import Matrix, Rows
from qhtjax.tracing import apart

TAYLOR_REACH = 2.0  # the largest norm that one Taylor step covers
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
        """By how many factors of 1e6 the worst outcome can move the trace."""
        return FULL_REACH

    @property
    def elementwise(self) -> bool:
        return False

    @property
    def footprint(self) -> int:
        return 1


Stages = tuple[AbstractStage, ...]


def run_stages(
    stages: Stages, state: Rows, outcome: Outcome, noise: Noise | None = None
) -> tuple[Rows, Array, Outcome]:
    """Apply the stages. Given `noise`, each first draws its own channels of `outcome`."""
    logs, reach = [jnp.zeros_like(trace(state))], 0
    for stage in stages:
        reach += stage.reach
        if reach > FULL_REACH:
            state, log = bring_into_range(state, trace(state))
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


class Taylor(eqx.Module):
    """How to apply an exponential without forming it: `steps` series of `order` terms."""

    steps: int = eqx.field(static=True)
    order: int = eqx.field(static=True)

    @classmethod
    def covering(cls, norm: float, dtype: Any, steps: int | None = None) -> "Taylor":
        """The cheapest choice that is exact to rounding for generators up to `norm`."""
        steps = steps or max(1, math.ceil(norm / TAYLOR_REACH))
        size, order = min(norm / steps, TAYLOR_REACH), 4
        while size**order / math.factorial(order + 1) > jnp.finfo(dtype).eps:
            order += 2
        return cls(steps, order)

    def evolve(self, apply: Any, state: Array) -> Array:
        """`exp(A)·state`, where `apply` multiplies by A."""

        def step(_: Array, state: Array) -> Array:
            return state + taylor_change(lambda x: apply(x) / self.steps, state, self.order)

        return jax.lax.fori_loop(0, self.steps, step, state)


class FlowStage(AbstractStage):
    """Unobserved evolution, `exp(flow)`."""

    reach: ClassVar[int] = 0
    flow: Flow
    taylor: Taylor

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, None]:
        return act(lambda matrix: self.taylor.evolve(self.flow, matrix), state), None

    def tabulated(self) -> NearIdentity:
        return exponential(self.flow.matrix)


def tabulate(chain: list[AbstractStage], tables: dict[int, NearIdentity]) -> list[AbstractStage]:
    """Merge each run of fixed stages into one matrix. `tables` remembers stages seen before."""
    merged: list[Any] = []
    for stage in chain:
        if not isinstance(stage, ConjugationStage | FlowStage):
            merged.append(stage)
            continue
        if id(stage) not in tables:
            tables[id(stage)] = stage.tabulated()
        if merged and isinstance(merged[-1], NearIdentity):
            merged[-1] = tables[id(stage)] @ merged[-1]
        else:
            merged.append(tables[id(stage)])
    return [MatrixStage(x.as_matrix()) if isinstance(x, NearIdentity) else x for x in merged]
