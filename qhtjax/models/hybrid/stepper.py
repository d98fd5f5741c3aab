"""A hybrid model prepared for one run."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.classical.functions import on_points
from qhtjax.models.classical.guard import Guard
from qhtjax.models.classical.hidden import AbstractHiddenStepper, Readout, State
from qhtjax.models.hybrid.nodes import Nodes
from qhtjax.models.interface import NoiseShape
from qhtjax.models.linear_form import Space
from qhtjax.models.modulated import as_array
from qhtjax.models.quantum import stepper as quantum
from qhtjax.models.quantum import truncation
from qhtjax.models.quantum.equation import is_hermitian
from qhtjax.models.quantum.structure import rotate
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome
from qhtjax.solvers.centring import Centred, Shifted, shared_offsets
from qhtjax.solvers.classical.emission import choose_node
from qhtjax.solvers.classical.midpoint import Midpoint
from qhtjax.solvers.classical.offset import Offset
from qhtjax.solvers.classical.transport import AbstractTransport
from qhtjax.solvers.coordinates import populations, relative_weights, rescale, trace
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.substeps import Substeps
from qhtjax.status import worst
from qhtjax.tracing import array_module, complex_dtype, is_concrete

_UNROLLED = 3  # levels


class AtEachNode(AbstractBinMap):
    """A quantum map for each node, on `(nodes·d², lanes)` states.

    Attributes:
        offsets: `(nodes, currents)`, by which each map is `Shifted`; or `None`.
    """

    maps: Nodes
    dimension: int = eqx.field(static=True)
    offsets: Array | None = None

    def _map(self, function: Callable[..., Any], *arguments: Any) -> Any:
        def one(step: AbstractBinMap, offsets: Array | None, *each: Any) -> Any:
            return function(step if offsets is None else Shifted(step, offsets), *each)

        return self.maps.map(one, self.offsets, *arguments)

    def _by_node(self, state: Array) -> Array:
        return state.reshape(-1, self.dimension**2, state.shape[1])

    def _lay_out(self, vector: Array) -> Rows:
        return tuple(vector) if self.dimension <= _UNROLLED else vector

    def masses(self, state: Array) -> Array:
        return jax.vmap(trace)(self._by_node(state))

    def weight(self, state: Rows) -> Array:
        return self.masses(state).sum(0)

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        def one(step: AbstractBinMap, vector: Array) -> tuple[Array, Array]:
            after, log = step.absorb(self._lay_out(vector), outcome)
            return rows.stack(after), log

        after, logs = self._map(one, self._by_node(state))
        weights, shift = relative_weights(logs, jax.vmap(trace)(after))
        return (after * weights[:, None]).reshape(state.shape), shift

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        node = choose_node(self.masses(state), noise.uniforms[-1])
        vector = jnp.take_along_axis(self._by_node(state), node[None, None], 0)[0]
        vector = self._lay_out(rescale(vector)[0])
        outcomes = self._map(lambda step: step.draw(vector, noise))
        return jax.tree.map(lambda x: jnp.take_along_axis(x, node[None], 0)[0], outcomes)

    @property
    def footprint(self) -> int:
        return self.maps.example.footprint


class HybridStepper(AbstractHiddenStepper):
    """`systems` holds the `QuantumStepper` of each node, and `transport` is that of a sub-step."""

    systems: Nodes
    transport: AbstractTransport
    space: Space
    initial: Array
    points: Any
    guard: Guard
    classes: Any
    members: Any
    status: Any
    step_error: Any  # the relative error in a rate that planning expects of the solver
    twinned: bool = eqx.field(static=True)
    clips: bool = eqx.field(static=True)
    block: int = eqx.field(static=True)
    noise: NoiseShape = eqx.field(static=True)
    most_counts: int = eqx.field(static=True)

    def _midpoint(self, maps: Nodes, offsets: Array | None = None) -> Midpoint:
        measurement = AtEachNode(maps, self.space.levels, offsets)
        return Midpoint(self.transport, measurement, maps.count, self.clips)

    @property
    def midpoint(self) -> Midpoint | None:
        return self._midpoint(self.systems) if self.noise.substeps == 1 else None

    @property
    def varies(self) -> bool:
        return self.systems.example.varies

    def prepare(self, bins: Array) -> Any:
        if not self.varies:
            return None
        maps = self.systems.map(lambda system: system.prepare(bins))
        return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), maps)

    def bin_map(self, shared: Any) -> AbstractBinMap:
        maps = Nodes(self.systems.varying.maps, self.systems.common.maps, self.systems.count)
        if shared is not None:
            maps = Nodes(shared, jax.tree.map(lambda _: None, shared), maps.count)
        if not isinstance(maps.example, Centred):
            return self._joint_map(maps, None)
        coarse, fine = maps.map(lambda each: (each.offsets, each.step.offsets))
        common = shared_offsets(coarse)
        offsets = ((coarse - common[None]) + fine) / math.sqrt(self.noise.substeps)
        plain = Nodes(maps.varying.step.step, maps.common.step.step, maps.count)
        return Offset(self._joint_map(plain, offsets), common)

    def _joint_map(self, maps: Nodes, offsets: Array | None) -> AbstractBinMap:
        if self.noise.substeps == 1:
            return self._midpoint(maps, offsets)
        inner, steps = maps.example, Nodes(maps.varying.step, maps.common.step, maps.count)
        if not inner.varies:
            return Substeps(self._midpoint(steps, offsets), inner.lattice, False)
        by_step = jax.vmap(
            lambda x: self._midpoint(dataclasses.replace(steps, varying=x), offsets), 1
        )
        return Substeps(by_step(steps.varying), inner.lattice, True)

    @property
    def leaks(self) -> Array | None:
        if self.systems.example.leaks is None:
            return None
        return self.systems.map(
            lambda x: jax.grad(lambda state: x.leaks(state)[0, 0])(x.initial[:, None])
        ).ravel()

    def absorb(self, shared: Any, state: State, outcome: Outcome) -> tuple[State, Array]:
        state, log = super().absorb(shared, state, outcome)
        if state.leaked is None or (leaks := self.leaks) is None:
            return state, log
        weight = self.space.trace(state.vector)
        leaked = jax.lax.stop_gradient(leaks @ state.vector / jnp.where(weight == 0, 1, weight))
        return state._replace(leaked=state.leaked + leaked), log

    def node_masses(self, vector: Rows) -> Rows:
        return AtEachNode(self.systems, self.space.levels).masses(vector)

    @property
    def footprint(self) -> int:
        return 2 * self.systems.count * self.space.levels**2 * self._map_footprint()

    def _map_footprint(self) -> int:
        shared = eqx.filter_eval_shape(self.prepare, np.zeros(1, np.int32))
        return (shared or self.systems.example.maps).footprint

    @property
    def state_size(self) -> int:
        return 2 * self.space.size

    def _by_node(self, state: State) -> Array:
        return self.shown(state).reshape(self.systems.count, self.space.levels**2, -1)

    def signals(self, state: State, edge: Array) -> Array:
        def one(system: quantum.QuantumStepper, vector: Array) -> Array:
            return system.signals(quantum.State(vector, None, None), edge)

        return self.systems.map(one, self._by_node(state)).sum(0)

    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        operators = [self._operators(each) for each in observables]
        real = is_concrete(operators) and all(map(is_hermitian, operators))
        xp, dtype = array_module(operators, self.space.basis), complex_dtype(self.dtype)
        if self.space.basis is not None:
            operators = [rotate(each, self.space.basis) for each in operators]
        parts = quantum.Readout.of(xp.asarray(operators, dtype), real)
        parts = jax.tree.map(lambda values: values.reshape(len(operators), -1), parts)
        return Readout(parts.real, parts.imaginary)

    def _operators(self, observable: Any) -> Any:
        """An observable as an operator at each node."""
        cells, levels, name = self.space.cells, self.space.levels, "Each of `observables`"
        function = callable(observable) and not hasattr(observable, "full")
        values = observable if function else as_array(observable, name)
        if function or values.shape == (levels, levels):
            points = np.asarray(self.points)
            values = on_points(values, name, points=points, shape=cells, real=False)
        if values.shape == cells:
            values = (
                values[..., None, None] * np.eye(levels, dtype=values.dtype)[(None,) * len(cells)]
            )
        if values.shape != self.space.shape:
            raise ValueError(
                f"{name} must be an operator of the shape {(levels, levels)}, or a function of the "
                "hidden state that gives such an operator or a number."
            )
        return values.reshape(-1, levels, levels)

    def review(self, state: State, drawn: bool) -> Array:
        """Large systems have their step judged on the last state, summed over the nodes."""
        vector = self._by_node(state).sum(0)
        last = quantum.State(vector, populations(vector), None)
        systems = self.systems.map(lambda system: system.review(last, False))
        leaked = [] if state.leaked is None else [truncation.status(state.leaked)]
        return worst(super().review(state, drawn), systems.max(), *leaked)
