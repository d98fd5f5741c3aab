"""The linear form of a quantum model."""

from typing import Any

from jax import Array

from qhtjax.models.linear_form import AbstractLinearForm, Space
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Outcome
from qhtjax.solvers.rows import Rows

_FEW = 3  # levels, which leave nothing to review


class DensityForm(AbstractLinearForm):
    stepper: Any
    space: Space

    def __init__(self, stepper: Any) -> None:
        dimension = stepper.structure.dimension
        self.stepper = stepper
        self.space = Space((), dimension, stepper.unrolled, stepper.basis)

    @property
    def classes(self) -> Any:
        return self.stepper.classes

    def step(self, shared: Any, vectors: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        return (self.stepper.maps or shared).absorb(vectors, outcome)

    def pack(self, state: Any) -> tuple[Array, Array | None]:
        return rows.stack(state.vector), None if state.depths is None else rows.stack(state.depths)

    def unpack(self, vectors: Rows) -> Any:
        return self.stepper.start(1)._replace(vector=vectors, visited=None, hold=None, leaked=None)

    @property
    def reviewed(self) -> bool:
        return self.space.levels > _FEW
