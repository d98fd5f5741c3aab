"""The linear form of a quantum model."""

from typing import Any

import numpy as np
from jax import Array

from qhtjax.models.linear_form import AbstractLinearForm, Space
from qhtjax.models.modulated import terms
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.models.quantum.stepper import QuantumStepper, State
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Outcome
from qhtjax.solvers.rows import Rows
from qhtjax.tracing import array_module, is_concrete

_FEW = 3  # levels, which are unrolled and leave nothing to review


class DensityForm(AbstractLinearForm):
    stepper: QuantumStepper
    space: Space

    def __init__(self, stepper: QuantumStepper) -> None:
        dimension = stepper.structure.dimension
        self.stepper = stepper
        self.space = Space((), dimension, dimension <= _FEW, stepper.basis)

    @property
    def classes(self) -> Any:
        return self.stepper.unfed

    def step(self, shared: Any, vectors: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        return (self.stepper.maps or shared).absorb(vectors, outcome)

    def pack(self, state: State) -> tuple[Array, Array | None]:
        return rows.stack(state.vector), None if state.depths is None else rows.stack(state.depths)

    def unpack(self, vectors: Rows) -> State:
        return State(vectors, None, None)

    @property
    def reviewed(self) -> bool:
        return self.space.levels > _FEW


def closed_levels(equation: MasterEquation) -> Any:
    """The levels that no operator ever empties into another, or `None` if there are none."""
    size = equation.dimension
    matrices = [[term.operator for term in terms(operator)] for operator in equation.operators]
    xp = array_module(matrices)
    links = xp.zeros((size, size), bool)
    for parts in matrices:
        pattern = xp.stack([xp.asarray(part) != 0 for part in parts]).any(0)
        links = links | pattern | (pattern.T & xp.diagonal(pattern)[None])  # L, and L†L
    closed = ~(links & ~np.eye(size, dtype=bool)).any(0)
    return None if size == 1 or (is_concrete(closed) and not closed.any()) else closed
