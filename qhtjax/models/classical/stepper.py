"""A classical model prepared for one run."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from qhtjax.models.classical.functions import as_observables
from qhtjax.models.classical.guard import Guard
from qhtjax.models.classical.hidden import AbstractHiddenStepper, Readout, State
from qhtjax.models.interface import NoiseShape
from qhtjax.models.linear_form import Space
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import AbstractBinMap
from qhtjax.solvers.classical.midpoint import Midpoint
from qhtjax.solvers.classical.mixing import MixedEmission
from qhtjax.solvers.classical.offset import Offset
from qhtjax.solvers.rows import Matrix, Rows

_FEW_NODES = 256


class ClassicalStepper(AbstractHiddenStepper):
    """`rates` holds the signals and then the click rates, as `(channels, nodes)`.

    `step_error` is the relative error in a rate that planning expects of the solver.
    """

    maps: AbstractBinMap
    space: Space
    initial: Array
    points: Any
    rates: Array
    guard: Guard
    classes: Any
    members: Any
    status: Any
    step_error: Any
    twinned: bool = eqx.field(static=True)
    block: int = eqx.field(static=True)
    noise: NoiseShape = eqx.field(static=True)
    most_counts: int = eqx.field(static=True)

    def bin_map(self, shared: Any) -> AbstractBinMap:
        return self.maps

    @property
    def midpoint(self) -> Midpoint | None:
        step = self.maps.step if isinstance(self.maps, Offset) else self.maps
        return step if isinstance(step, Midpoint) else None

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
    def forgets(self) -> bool:
        small = self.state_size <= _FEW_NODES  # one record of more fills the vectors by itself
        return small and self.classes is None and self.guard.idle and not self.twinned

    @property
    def shallow(self) -> bool:
        return self.space.unrolled and self.guard.idle and self.maps.elementwise

    def prepare(self, bins: Array) -> None:
        return None

    def signals(self, state: State, edge: Array) -> Array:
        return (self.rates @ rows.stack(self.shown(state))).T

    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        values = as_observables(observables, np.asarray(self.points), self.space.cells)
        return Readout(Matrix(values.astype(self.dtype)))
