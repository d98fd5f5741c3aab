"""A quantum model prepared for one run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.interface import AbstractStepper, NoiseShape
from qhtjax.models.modulated import as_matrix
from qhtjax.models.quantum import truncation
from qhtjax.models.quantum.equation import is_hermitian
from qhtjax.models.quantum.structure import rotate
from qhtjax.models.quantum.timeline import Timeline
from qhtjax.solvers import coordinates, holding, rows
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome, Structure
from qhtjax.solvers.centring import absorb_scaled
from qhtjax.solvers.classes import Classes
from qhtjax.solvers.coordinates import dagger, functional, to_coordinates, to_matrix
from qhtjax.solvers.formats import dense
from qhtjax.solvers.holding import Hold
from qhtjax.solvers.pulses import Pulses
from qhtjax.solvers.rows import Matrix, Rows
from qhtjax.solvers.solver import AbstractBinSolver
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import (
    array_module,
    complex_dtype,
    forbid_derivative,
    is_concrete,
    is_differentiated,
)

_UNROLLED = 3  # levels up to which a state is a tuple of scalars


class State(NamedTuple):
    vector: Rows
    visited: Array | None  # the sum of the states so far, if the step is to be judged on them
    hold: Hold | None
    leaked: Array | None = None  # see `truncation`

    @property
    def depths(self) -> Rows | None:
        return self.hold and self.hold.depths


class Memory(NamedTuple):
    """A state in the `basis` of its plan, where its small populations keep their precision."""

    matrix: Array
    basis: Array
    held: Array  # see `holding.remember`
    leaked: Any = None


class KetMemory(NamedTuple):
    ket: Array
    held: Array  # see `holding.remember`
    leaked: Array


def recall(memory: Memory | KetMemory, frame: Array, classes: Any) -> tuple[Array, Array]:
    """Stacked coordinates in the basis `frame`, and what stays held of them in the `classes`."""
    if isinstance(memory, KetMemory):
        matrices = memory.ket[:, :, None] * memory.ket[:, None].conj()
        memory = Memory(matrices, jnp.eye(len(frame))[None], memory.held)
    old = memory.basis[0].astype(frame.dtype)
    same, vector = (old == frame).all(), to_coordinates(memory.matrix.astype(old.dtype)).T
    options = (
        holding.renew(x, coordinates.populations(vector), memory.held) for x in (classes, None)
    )
    lifts, kept = jax.tree.map(lambda a, b: jnp.where(same, a, b), *options)
    vector = coordinates.lift(vector, lifts)
    turned = coordinates.act(lambda x: rotate(x, dagger(old) @ frame), vector)
    return jnp.where(same, vector, turned), kept


def as_observables(observables: Sequence[Any], dimension: int) -> list[Any]:
    shape = (dimension,) * 2
    if not isinstance(observables, Sequence) and np.ndim(observables) != 3:
        raise ValueError("`observables` must be a list of operators.")
    matrices = [as_matrix(each, "Each of `observables`") for each in observables]
    if any(matrix.shape != shape for matrix in matrices):
        raise ValueError(f"Each of `observables` must have the shape {shape}, as the state has.")
    return matrices


class Readout(eqx.Module):
    """The expectations of a stack of operators. `imaginary` is `None` for Hermitian ones."""

    real: Matrix
    imaginary: Matrix | None
    elementwise: ClassVar[bool] = True  # on unrolled states

    @classmethod
    def of(cls, operators: Any, hermitian: bool) -> "Readout":
        parts = (operators + dagger(operators)) / 2, (operators - dagger(operators)) / 2j
        return cls(
            Matrix(functional(parts[0])), None if hermitian else Matrix(functional(parts[1]))
        )

    def __call__(self, stepper: AbstractStepper, state: State, edge: Array) -> Array:
        real = rows.stack(self.real(state.vector)).T
        if self.imaginary is None:
            return real
        return jax.lax.complex(real, rows.stack(self.imaginary(state.vector)).T)


class QuantumStepper(AbstractStepper):
    """Filters a density matrix in real coordinates, in the given `basis`.

    Attributes:
        maps: The map of every bin, or `None` if it varies.
        strong: Whether a current is drawn by a discrete choice, which has no derivative.
        pure: `[1.0]` if the state stays pure; `[0.0]` or `None` if not.
        classes: The classes of levels to hold up, or `None`.
        support: The coordinates of `initial` that may be non-zero.
        watch: Whether `review` judges the step on the states visited.
        leaks: The functional of `truncation.leak_rates`, or `None`.
        links: For `Pulses`, the `Survey.links` that are on in some bin, and those in every bin.
        traced: Whether the maps were built from traced values.
    """

    timeline: Timeline
    maps: AbstractBinMap | None
    initial: Array
    basis: Any
    status: Any
    strong: Any
    pure: Array | None
    classes: Classes | Pulses | None
    block: int = eqx.field(static=True)
    surely_strong: bool = eqx.field(static=True)
    solver: AbstractBinSolver = eqx.field(static=True)
    structure: Structure = eqx.field(static=True)
    support: tuple[int, ...] = eqx.field(static=True)
    watch: bool = eqx.field(static=True)
    precision: np.dtype = eqx.field(static=True)
    leaks: Matrix | None = None
    links: Any = None
    traced: bool = eqx.field(static=True, default=False)

    @property
    def unrolled(self) -> bool:
        """Products of matrices differentiate faster than a traced qutrit's many scalars."""
        return self.structure.dimension <= _UNROLLED - self.traced

    @property
    def max_counts(self) -> int:
        return self.structure.max_counts

    @property
    def dtype(self) -> np.dtype:
        return self.precision

    @property
    def longest_block(self) -> int:
        return self.block

    @property
    def varies(self) -> bool:
        return self.maps is None

    @property
    def forgets(self) -> bool:
        return not self.varies and self.classes is None and self.leaks is None

    @property
    def noise_shape(self) -> NoiseShape:
        return NoiseShape(self.structure.currents, 2 + self.structure.currents, self.solver.steps)

    @property
    def footprint(self) -> int:
        maps = self.maps or eqx.filter_eval_shape(self._build, np.zeros((), np.int32))
        return self.structure.dimension**2 * maps.footprint

    @property
    def state_size(self) -> int:
        return 2 * self.structure.dimension**2

    def start(self, lanes: int, memory: Memory | None = None) -> State:
        unrolled, classes, held = self.unrolled, self.classes, None
        vector: Rows
        if memory is not None:
            vector, held = recall(memory, self._frame, classes)
            vector = tuple(vector) if unrolled else vector
        elif unrolled:
            filled = {i: jnp.full(lanes, self.initial[i], self.dtype) for i in self.support}
            vector = self._reachable(tuple(map(filled.get, range(len(self.initial)))))
        else:
            vector = jnp.broadcast_to(self.initial[:, None], (len(self.initial), lanes))
        visited = vector if self.watch else None
        leaked = None if self.leaks is None else jnp.zeros(lanes, self.dtype)
        if memory is not None and memory.leaked is not None:
            leaked = memory.leaked.astype(self.dtype)
        hold = Hold.start(classes, coordinates.populations(vector), held)
        return State(vector, visited, hold, leaked)

    @property
    def _frame(self) -> Array:
        basis = np.eye(self.structure.dimension) if self.basis is None else self.basis
        return jnp.asarray(basis).astype(complex_dtype(self.dtype))

    def suspend(self, state: State, edge: Array) -> Memory:
        matrices = to_matrix(rows.stack(state.vector).T)
        held = holding.remember(state.hold, coordinates.populations(rows.stack(state.vector)))
        leaked = jnp.zeros(len(matrices), self.dtype) if state.leaked is None else state.leaked
        return Memory(matrices, jnp.broadcast_to(self._frame, matrices.shape), held, leaked)

    def _reachable(self, vector: Rows) -> Rows:
        """Write out the coordinates that can ever be non-zero. The others cost nothing."""
        maps, lane = self.maps, jax.tree.leaves(vector)[0]
        counts = (jax.ShapeDtypeStruct(lane.shape, jnp.int32),) * self.structure.counters
        outcome = Outcome((lane,) * self.structure.currents, counts)
        while maps is not None and (live := len(jax.tree.leaves(vector))) < len(vector):
            after = jax.eval_shape(lambda *both: maps.absorb(*both)[0], vector, outcome)
            vector = rows.conform(vector, after)
            if len(jax.tree.leaves(vector)) == live:
                break
        return vector

    def _build(self, bin: Array) -> AbstractBinMap:
        return self.timeline.build(bin, self.solver, self.structure)

    def prepare(self, bins: Array) -> AbstractBinMap | None:
        if self.maps is not None:
            return None
        return self.timeline.build_all(bins, self.solver, self.structure)

    def begin_block(self, state: State) -> State:
        if self.maps is None:
            return state
        vector = self.maps.begin_block(state.vector)
        return state._replace(vector=rows.conform(vector, state.vector))

    def within_block(self, last: Array) -> "QuantumStepper":
        return dataclasses.replace(self, maps=self.maps and self.maps.within_block(last))

    def absorb(self, shared: Any, state: State, outcome: Outcome) -> tuple[State, Array]:
        vector, scale = coordinates.rescale_exactly(state.vector)
        if not len(outcome.currents) + len(outcome.counts):  # a gap keeps an `Offset`'s sum exact
            vector, scale = state.vector, jnp.zeros_like(scale)
        if self.leaks is not None and state.leaked is not None:
            weight = coordinates.trace(vector)
            leaving = rows.component(self.leaks(vector), 0) / jnp.where(weight > 0, weight, 1)
            leaked = truncation.add_leak(state.leaked, leaving, self.leaks.entries)
            state = state._replace(leaked=leaked)
        vector, log = absorb_scaled(self.maps or shared, vector, outcome, scale)
        vector, hold = rows.conform(vector, state.vector), holding.note(state.hold, scale)
        return state._replace(vector=vector, hold=holding.count_bin(hold)), log

    def draw(self, shared: Any, state: State, noise: Noise) -> Outcome:
        outcome = (self.maps or shared).draw(coordinates.rescale_exactly(state.vector)[0], noise)
        if self.surely_strong:
            return forbid_derivative((outcome, state), Status.STRONG_DERIVATIVE.message)[0]
        return outcome

    def settle(self, state: State) -> tuple[State, Array]:
        vector, log = coordinates.rescale(state.vector)
        hold = holding.note(state.hold, log)
        log = jnp.where(coordinates.trace(state.vector) == 0, -jnp.inf, log)
        if self.solver.positive:
            pure = None if self.pure is None else self.pure[0]
            vector, more = coordinates.rescale(coordinates.repair(vector, pure))
            log += more
        if hold is not None:
            vector = holding.saturating(vector)
            masses = coordinates.populations(vector)
            lifts, hold, shift = holding.lift_masses(self.classes, masses, hold)
            vector, more = coordinates.rescale(coordinates.lift(vector, lifts))
            log += shift + more
        visited = None if state.visited is None else state.visited + vector
        return State(vector, visited, hold, state.leaked), log

    def expose(self, state: State, edge: Array) -> Array:
        matrices = to_matrix(rows.stack(state.vector).T)
        return matrices if self.basis is None else self._frame @ matrices @ dagger(self._frame)

    def signals(self, state: State, edge: Array) -> Array:
        timeline = self.timeline
        operators = timeline.at_edge(edge).signals[timeline.equation.channel_order]
        return Readout.of(operators, hermitian=True)(self, state, edge)

    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        matrices = list(map(dense, as_observables(observables, self.structure.dimension)))
        real = is_concrete(matrices) and all(is_hermitian(np.asarray(x)) for x in matrices)
        if self.basis is not None:
            matrices = [rotate(matrix, self.basis) for matrix in matrices]
        stacked = array_module(matrices).asarray(matrices, complex_dtype(self.dtype))
        return Readout.of(stacked, real)

    def review(self, state: State, drawn: bool) -> Array:
        status = np.int32(Status.OK)
        if drawn and not self.surely_strong:
            refused = self.strong & (is_differentiated(rows.stack(state.vector)) > 0)
            status = flag(Status.STRONG_DERIVATIVE, refused)
        if state.leaked is not None:
            status = worst(status, truncation.status(state.leaked))
        status = worst(status, holding.hold_status(state.hold))
        if state.visited is None:
            return jnp.asarray(status)
        typical = to_matrix(coordinates.rescale(state.visited.sum(1, keepdims=True))[0][:, 0])
        survey = self.timeline.survey(typical)[0]
        return worst(status, self.solver.status(survey, self.structure))

    @property
    def shallow(self) -> bool:
        """The routine's compile time and memory explode on a qutrit's longer chains of products."""
        small = self.structure.dimension <= 2 and self.structure.currents <= 2
        one_detector = len(self.structure.channels_by_detector) <= 1
        return small and one_detector and self.elementwise() is not None

    def elementwise(self) -> "QuantumStepper | None":
        if not self.unrolled or self.maps is None or not self.maps.elementwise:
            return None
        if self.leaks is not None:
            return None
        unused: dict[str, Any] = dict.fromkeys(("timeline", "basis", "status", "strong"))
        return dataclasses.replace(self, **unused)
