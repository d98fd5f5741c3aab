"""The linear form under adaptive detectors: a matrix for each state of the finite controllers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.models.adaptive.steered import Settings, steer
from qhtjax.models.adaptive.switched import block_coordinates, spread
from qhtjax.models.linear_form import AbstractLinearForm, Space
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Outcome
from qhtjax.solvers.rows import Rows


class BlockForm(AbstractLinearForm):
    stepper: Any
    space: Space

    def __init__(self, stepper: Any) -> None:
        equation, basis = stepper.equation, stepper.joint.basis
        cells, levels = (equation.blocks,) * bool(equation.controls), equation.system.dimension
        basis = None if basis is None else basis[:levels, :levels]
        self.stepper = stepper
        self.space = Space(cells, levels, basis=basis)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.stepper.equation.blocks, self.space.levels

    @property
    def classes(self) -> Any:
        return self.stepper.joint.classes

    @property
    def settings(self) -> int:
        structure = self.stepper.joint.structure
        return (structure.currents + 2 * structure.counters) * bool(self.stepper.controls)

    def settings_at(self, state: Any, edge: Array) -> Array:
        stepper = self.stepper
        amplitudes, phases = stepper.settings(state, stepper.time(edge), stepper.clock.dt)
        return jnp.concatenate([phases, amplitudes.real, amplitudes.imag])

    def step(self, shared: Any, vectors: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        maps, currents = self.stepper.joint.maps or shared[0], self.stepper.joint.structure.currents
        if self.settings:
            given = jnp.stack(outcome.currents[currents:])
            amplitudes = jax.lax.complex(*jnp.split(given[currents:], 2))
            maps = steer(maps, Settings(amplitudes, given[:currents]))
            outcome = outcome._replace(currents=outcome.currents[:currents])
        after, log = maps.absorb(spread(vectors, *self._shape), outcome)
        return after[block_coordinates(*self._shape)], log

    def pack(self, state: Any) -> tuple[Array, Array | None]:
        depths = state.joint.depths
        vectors = rows.stack(state.vector)[block_coordinates(*self._shape)]
        return vectors, None if depths is None else rows.stack(depths)

    def unpack(self, vectors: Rows) -> Any:
        state = self.stepper.start(vectors.shape[1])
        return state._replace(joint=state.joint._replace(vector=spread(vectors, *self._shape)))
