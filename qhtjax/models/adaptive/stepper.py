"""A quantum model with adaptive detectors, prepared for one run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.exponential import LARGEST_NORM
from qhtjax.linear.sparse import dense
from qhtjax.models.adaptive.block_form import BlockForm
from qhtjax.models.adaptive.phased import PhasedStage
from qhtjax.models.adaptive.steered import Settings, is_steered, steer
from qhtjax.models.adaptive.wiring import Wired
from qhtjax.models.interface import AbstractStepper, Clock, NoiseShape
from qhtjax.models.modulated import as_matrix
from qhtjax.models.quantum.stepper import QuantumStepper
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.rows import Rows
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import complex_dtype, is_differentiated


class State(NamedTuple):
    joint: Any  # of the finite-state controllers and the system
    controls: tuple  # of each general controller
    fault: Array | None  # the worst `Status` that their settings have had

    @property
    def vector(self) -> Rows:
        return self.joint.vector


class Memory(NamedTuple):
    joint: Any
    controls: tuple


class AdaptiveStepper(AbstractStepper):
    """Steps `joint` with the settings that each lane's `controls` choose at the start of a bin."""

    status: Any
    joint: QuantumStepper
    controls: tuple[Wired, ...]
    clock: Clock
    room: Any  # the largest `Σ|α|²dt` of the controllers' oscillators for which counts are prepared

    @property
    def dtype(self) -> np.dtype:
        return self.joint.dtype

    @property
    def max_counts(self) -> int:
        return self.joint.max_counts

    @property
    def noise_shape(self) -> NoiseShape:
        return self.joint.noise_shape

    @property
    def footprint(self) -> int:
        return self.joint.footprint

    def tile(self, fitting: int, most: int) -> int:
        return self.joint.tile(fitting, most)

    @property
    def state_size(self) -> int:
        return 2 * self.equation.system.dimension**2

    @property
    def longest_block(self) -> int:
        return self.joint.longest_block

    @property
    def varies(self) -> bool:
        return self.joint.varies

    @property
    def equation(self) -> Any:
        """The `SwitchedEquation` that `joint` steps."""
        return self.joint.timeline.equation

    def start(self, lanes: int, memory: Memory | None = None) -> State:
        fault = jnp.zeros(lanes, jnp.int32) if self.controls else None
        if memory is not None:
            controls = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), memory.controls)
            return State(self.joint.start(lanes, memory.joint), controls, fault)
        first = tuple(each.init() for each in self.controls)
        controls = jax.tree.map(lambda leaf: jnp.repeat(leaf[..., None], lanes, -1), first)
        return State(self.joint.start(lanes), controls, fault)

    def suspend(self, state: State, edge: Array) -> Memory:
        controls = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), state.controls)
        return Memory(self.joint.suspend(state.joint, edge), controls)

    def prepare(self, bins: Array) -> tuple[Any, Array | None]:
        return self.joint.prepare(bins), self.time(bins) if self.controls else None

    def time(self, edge: Array) -> Array:
        return self.clock.time(edge).astype(self.dtype)

    def settings(self, state: State, time: Array, step: Any) -> Settings:
        """What the general controllers choose, with `step` as the unit of time."""
        structure, wide = self.joint.structure, complex_dtype(self.dtype)

        def one(states: tuple, lane: Any) -> Settings:
            amplitudes = [jnp.zeros((), wide)] * structure.counters
            phases = [jnp.zeros((), self.dtype)] * structure.currents
            for each, own in zip(self.controls, states, strict=True):
                added, turned = each.settings(own, time)
                for channel, value in zip(each.counters, added, strict=True):
                    amplitudes[channel] = value.astype(wide)
                for channel, value in zip(each.currents, turned, strict=True):
                    phases[channel] = value.astype(self.dtype)
            root = jnp.sqrt(jnp.asarray(step, self.dtype)).astype(wide)
            return Settings(jnp.asarray(amplitudes, wide) * root, jnp.asarray(phases, self.dtype))

        return jax.vmap(one, -1, -1)(state.controls, state.fault)

    def _steered(self, shared: Any, state: State) -> tuple[QuantumStepper, Any]:
        """`joint` with the map of this bin, and the `Status` of each lane's settings."""
        maps, time = self.joint.maps or shared[0], shared[1]
        if not self.controls:
            return dataclasses.replace(self.joint, maps=maps), None
        settings = self.settings(state, time, self.clock.dt)
        amplitudes, phases = jax.lax.stop_gradient(settings)
        size = (amplitudes.real**2 + amplitudes.imag**2).sum(0)
        stages = [x for x in jax.tree.leaves(maps, is_steered) if isinstance(x, PhasedStage)]
        spectra = [stage.spectrum for stage in stages if stage.spectrum is not None]
        fault = worst(
            flag(Status.NOT_FINITE, ~jnp.isfinite(size + phases.sum(0))),
            flag(Status.TOO_STIFF, size > LARGEST_NORM / 8),
            flag(Status.TOO_MANY_COUNTS, size > self.room),
            *(flag(Status.STRONG_DERIVATIVE, each.strong.any()) for each in spectra),
        )
        return dataclasses.replace(self.joint, maps=steer(maps, settings)), fault

    def absorb(self, shared: Any, state: State, outcome: Outcome) -> tuple[State, Array]:
        stepper, fault = self._steered(shared, state)
        joint, log = stepper.absorb(None, state.joint, outcome)
        dt = jnp.asarray(self.clock.dt, self.dtype)
        controls = tuple(
            jax.vmap(each.update, (-1, None, None, -1), -1)(own, shared[1], dt, outcome)
            for each, own in zip(self.controls, state.controls, strict=True)
        )
        return State(joint, controls, None if fault is None else worst(fault, state.fault)), log

    def draw(self, shared: Any, state: State, noise: Noise) -> Outcome:
        return self._steered(shared, state)[0].draw(None, state.joint, noise)

    def settle(self, state: State) -> tuple[State, Array]:
        joint, log = self.joint.settle(state.joint)
        return state._replace(joint=joint), log

    def blocks(self, state: State) -> Array:
        """`(lanes, states, d, d)`: the part of the state that goes with each controller state."""
        shape = self.equation.blocks, self.equation.system.dimension
        matrices = self.joint.expose(state.joint, jnp.int32(0)).reshape(-1, *shape, *shape)
        return jnp.moveaxis(jnp.diagonal(matrices, axis1=1, axis2=3), -1, 1)

    def expose(self, state: State, edge: Array) -> Array:
        return self.blocks(state).sum(1)

    def signals(self, state: State, edge: Array) -> Array:
        if not self.controls:
            return self.joint.signals(state.joint, edge)
        generator, order = self.joint.timeline.at_edge(edge), self.equation.channel_order

        def one(settings: Settings, vector: Array) -> Array:
            return self.joint.states.means(settings.applied_to(generator).signals[order])(
                vector[:, None]
            )[:, 0]

        settings = self.settings(state, self.time(edge), 1.0)
        return jax.vmap(one, -1)(settings, rows.stack(state.vector))

    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        """Of operators on the system, or on finite-state controllers ⊗ system."""
        if not isinstance(observables, Sequence) and np.ndim(observables) != 3:
            raise ValueError("`observables` must be a list of operators.")
        levels, joint = self.equation.system.dimension, self.equation.dimension
        matrices = [dense(as_matrix(each, "Each of `observables`")) for each in observables]
        if any(len(matrix) not in (levels, joint) for matrix in matrices):
            raise ValueError(
                f"Each of `observables` must have the shape {levels, levels}, as the state has."
            )
        lifted = [x if len(x) == joint else self.equation.lift(x) for x in matrices]
        return self.joint.readout(lifted)

    def review(self, state: State, drawn: bool) -> Array:
        status = self.joint.review(state.joint, drawn)
        if state.fault is None:
            return status
        refused = drawn & (is_differentiated(rows.stack(state.vector)) > 0)
        harmless = (state.fault == int(Status.STRONG_DERIVATIVE)) & ~refused
        return worst(status, jnp.where(harmless, 0, state.fault))

    def linear_form(self) -> BlockForm:
        return BlockForm(self)
