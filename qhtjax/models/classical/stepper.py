"""A classical model prepared for one run."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.classical.functions import as_observables
from qhtjax.models.classical.guard import Guard, follow_error
from qhtjax.models.classical.hidden import AbstractHiddenStepper, Readout, State
from qhtjax.models.interface import NoiseShape
from qhtjax.models.linear_form import Space
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import AbstractBinMap, Outcome
from qhtjax.solvers.classical.midpoint import Midpoint
from qhtjax.solvers.classical.mixing import MixedEmission
from qhtjax.solvers.rows import Matrix, Rows
from qhtjax.status import Status


class ClassicalStepper(AbstractHiddenStepper):
    """`rates` holds the signals and then the click rates, as `(channels, nodes)`."""

    maps: AbstractBinMap
    space: Space
    initial: Array
    points: Any
    rates: Array
    guard: Guard
    classes: Any
    members: Any
    status: Any
    shadowed: bool = eqx.field(static=True)
    block: int = eqx.field(static=True)
    noise: NoiseShape = eqx.field(static=True)
    most_counts: int = eqx.field(static=True)

    def bin_map(self, shared: Any) -> AbstractBinMap:
        return self.maps

    @property
    def midpoint(self) -> Midpoint | None:
        return self.maps if isinstance(self.maps, Midpoint) else None

    def start(self, lanes: int, memory: Any = None) -> State:
        state = super().start(lanes, memory)
        return state._replace(shadow=jnp.zeros_like(state.vector)) if self.shadowed else state

    def absorb(self, shared: Any, state: State, outcome: Outcome) -> tuple[State, Array]:
        after, log = super().absorb(shared, state, outcome)
        if state.shadow is None or (midpoint := self.midpoint) is None:
            return after, log
        steps = state.shadow, state.vector, after.behind, after.vector
        shadow, error = follow_error(midpoint.transport, self.space.cells, *steps)
        peak = {Status.COARSE_GRID: jnp.maximum(after.peaks[Status.COARSE_GRID], error)}
        return after._replace(shadow=shadow, peaks=after.peaks | peak), log

    def bring_into_range(self, vector: Rows) -> tuple[Rows, Any]:
        mixed = isinstance(self.maps, Midpoint) and isinstance(self.maps.measurement, MixedEmission)
        return (vector, 0.0) if mixed else super().bring_into_range(vector)

    def node_masses(self, vector: Rows) -> Rows:
        return vector

    @property
    def footprint(self) -> int:
        return len(self.initial) * self.maps.footprint

    @property
    def state_size(self) -> int:
        return len(self.initial)

    @property
    def shallow(self) -> bool:
        return self.space.unrolled and self.guard.idle and self.maps.elementwise

    def prepare(self, bins: Array) -> None:
        return None

    def signals(self, state: State, edge: Array) -> Array:
        return (self.rates @ rows.stack(self.at_edge(state))).T

    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        values = as_observables(observables, np.asarray(self.points), self.space.cells)
        return Readout(Matrix(values.astype(self.dtype)))
