"""A quantum model prepared for one run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.native import most_parts
from qhtjax.linear.sparse import Operator, dagger, dense, stack
from qhtjax.models.density_form import DensityForm
from qhtjax.models.interface import AbstractStepper, NoiseShape
from qhtjax.models.matrices import as_sparse, shows_zeros
from qhtjax.models.modulated import as_matrix
from qhtjax.models.quantum import truncation
from qhtjax.models.quantum.equation import is_hermitian
from qhtjax.models.quantum.structure import rotate
from qhtjax.models.quantum.timeline import Timeline
from qhtjax.solvers import coordinates, holding, rows
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome, Structure
from qhtjax.solvers.centring import absorb_scaled
from qhtjax.solvers.chain import in_bin
from qhtjax.solvers.classes import Classes
from qhtjax.solvers.coordinates import to_coordinates
from qhtjax.solvers.holding import Hold
from qhtjax.solvers.ladder import counter_groups
from qhtjax.solvers.pulses import Pulses
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.solver import AbstractBinSolver
from qhtjax.solvers.states import AbstractStates, DensityMatrices
from qhtjax.solvers.survey import Profile
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import (
    array_module,
    compiled,
    complex_dtype,
    forbid_derivative,
    is_concrete,
    is_differentiated,
    is_staging,
)

UNROLLED = 3  # levels up to which a state is a tuple of scalars
_FEWEST_LANES, _FULL_VECTOR, _MOST_LANES = 16, 64, 512  # of a tile
_LARGEST_IN_LANES = 2**21  # footprint


class State(NamedTuple):
    vector: Rows
    visited: Array | None  # the sum of the populations so far, if the step is to be judged on them
    hold: Hold | None
    leaked: Array | None = None  # see `truncation`
    missed: Array | None = None  # see `Timeline.misses_clicks`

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


def initial_memory(state: Array) -> KetMemory | Memory:
    held, leaked = (
        holding.nothing_held(len(state), state.real.dtype),
        jnp.zeros((), state.real.dtype),
    )
    if state.ndim == 1:
        return KetMemory(state, held, leaked)
    return Memory(state, jnp.eye(len(state), dtype=state.dtype), held, leaked)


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


def are_hermitian(matrices: Sequence[Any]) -> bool:
    return is_concrete(matrices) and all(is_hermitian(jax.device_get(x)) for x in matrices)


def stepped_operators(
    matrices: Sequence[Any], levels: Any, basis: Any, sparse: bool, dtype: Any
) -> Operator:
    """A stack of the user's `matrices`, on the `levels` and in the `basis` of a plan."""
    wide = complex_dtype(dtype)
    sparse = sparse and basis is None and all(map(shows_zeros, matrices))
    if sparse:
        matrices = [
            as_sparse(x).restricted(np.array(levels)) if levels else as_sparse(x) for x in matrices
        ]
        return stack([x.astype(wide) for x in matrices], matrices[0])
    matrices = [array_module(x).asarray(dense(x)) for x in matrices]
    matrices = [x[np.ix_(levels, levels)] for x in matrices] if levels else matrices
    matrices = matrices if basis is None else [rotate(x, basis) for x in matrices]
    return array_module(matrices).asarray(matrices, wide)


class Readout(eqx.Module):
    """The expectations of a stack of operators. `imaginary` is `None` for Hermitian ones."""

    real: Any
    imaginary: Any
    elementwise: ClassVar[bool] = True  # on unrolled states

    @classmethod
    def of(
        cls, operators: Operator, hermitian: bool, states: AbstractStates | None = None
    ) -> "Readout":
        """By default, on all the coordinates of density matrices."""
        states = states or DensityMatrices(operators.shape[-1])
        return cls(states.means(operators), None if hermitian else states.means(operators * -1j))

    def __call__(self, stepper: AbstractStepper, state: State, edge: Array) -> Array:
        real = rows.stack(self.real(state.vector)).T
        if self.imaginary is None:
            return real
        return jax.lax.complex(real, rows.stack(self.imaginary(state.vector)).T)


class Embedding(eqx.Module):
    """The `levels` that are stepped, of a model's `dimension`. Results may hold `kets`."""

    levels: tuple[int, ...] = eqx.field(static=True)
    dimension: int = eqx.field(static=True)
    kets: bool = eqx.field(static=True)

    def filled_up(self, states: Array, axes: int) -> Array:
        places = np.full(self.dimension, len(self.levels), np.int32)
        places[list(self.levels)] = np.arange(len(self.levels))
        for axis in (
            range(states.ndim - axes, states.ndim) if len(self.levels) < self.dimension else ()
        ):
            states = jnp.take(states, places, axis, fill_value=0)
        return states


class QuantumStepper(AbstractStepper):
    """Filters density matrices or kets in real coordinates, in the given `basis`.

    Attributes:
        maps: The map of every bin, or `None` if it varies.
        strong: Whether a current is drawn by a discrete choice, which has no derivative.
        pure: `[1.0]` if the state stays pure; `[0.0]` or `None` if not.
        classes: The classes of levels to hold up, or `None`.
        support: The coordinates of `initial` that may be non-zero.
        profile: For `review` to judge the step on the levels visited, or `None`.
        embedding: Which levels are stepped, and how results show them.
        leaks: The means of `truncation.leak_rates`, up to `largest_leak`, and of 1; or `None`.
        links: For `Pulses`, the `Survey.links` that are on in some bin, and those in every bin.
        ramps: Whether kets are given clicks under a local oscillator that changes within a bin.
        first: For kets, the number of the run's first bin.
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
    precision: np.dtype = eqx.field(static=True)
    leaks: Any = None
    profile: Profile | None = None
    embedding: "Embedding | None" = None
    links: Any = None
    first: Any = None
    largest_leak: Any = None
    ramps: bool = eqx.field(static=True, default=False)
    traced: bool = eqx.field(static=True, default=False)

    @property
    def states(self) -> Any:
        return self.structure.states

    @property
    def _is_sparse(self) -> bool:
        return getattr(self.timeline and self.timeline.equation, "is_sparse", False)

    @property
    def unrolled(self) -> bool:
        """Products of matrices differentiate faster than a traced qutrit's many scalars."""
        small = self.structure.dimension <= UNROLLED - self.traced
        return small and not self.states.kets and not self._is_sparse

    @property
    def takes_turns(self) -> bool:
        """Whether detectors act in opposite orders in odd and even bins."""
        currents = len(self.structure.channels_by_detector)
        stages = currents + len(counter_groups(self.structure))
        return (
            self.states.kets and stages > 1 and (stages > currents or not self.structure.commuting)
        )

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
        return (
            not self.varies
            and self.classes is None
            and self.leaks is None
            and self.embedding is None
        )

    @property
    def noise_shape(self) -> NoiseShape:
        currents, turns = self.structure.currents, len(counter_groups(self.structure)[1:])
        return NoiseShape(currents, 2 + currents + turns, self.solver.steps)

    @property
    def footprint(self) -> int:
        given = self.timeline, np.zeros((), np.int32), self.solver, self.structure
        maps = self.maps or eqx.filter_eval_shape(compiled(Timeline.build), *given)
        return self.states.size * maps.footprint

    def tile(self, fitting: int, most: int) -> int:
        """The sparse operation needs whole vectors of trajectories more than the cache."""
        if not self._is_sparse or self.footprint > _LARGEST_IN_LANES:
            return fitting
        parts = 1 if is_concrete(self) and not is_staging() else most_parts()  # else no threads
        fewest = np.clip(_LARGEST_IN_LANES // self.footprint, _FEWEST_LANES, _FULL_VECTOR)
        return parts * min(max(2 * fitting, int(fewest)), _MOST_LANES)

    @property
    def state_size(self) -> int:
        if self.embedding is None:
            return 2 * self.structure.dimension**2
        return 2 * self.embedding.dimension ** (2 - self.embedding.kets)

    def start(self, lanes: int, memory: Any = None) -> State:
        """For kets, `memory` may also be a `(lanes, d)` array of them."""
        states, classes, held = self.states, self.classes, None
        vector: Rows
        if memory is None and self.unrolled:
            filled = {i: jnp.full(lanes, self.initial[i], self.dtype) for i in self.support}
            vector = self._reachable(tuple(map(filled.get, range(len(self.initial)))))
        elif memory is None:
            vector = jnp.broadcast_to(self.initial[:, None], (len(self.initial), lanes))
        elif states.kets:
            vector, held = self._recall_kets(memory)
        else:
            vector, held = recall(memory, self._frame, classes)
            vector = tuple(vector) if self.unrolled else states.part_of(vector)
        masses = states.populations(vector)
        leaked = None if self.leaks is None else jnp.zeros(lanes, self.dtype)
        if getattr(memory, "leaked", None) is not None:
            leaked = memory.leaked.astype(self.dtype)
        visited = None if self.profile is None else rows.stack(masses)
        missed = jnp.zeros(lanes, bool) if self.ramps else None
        return State(vector, visited, Hold.start(classes, masses, held), leaked, missed)

    def _recall_kets(self, memory: Any) -> tuple[Array, Any]:
        states, held = self.states, None
        kets = jnp.asarray(getattr(memory, "ket", memory)).astype(complex_dtype(self.dtype))
        vector = states.from_arrays(kets if self.basis is None else kets @ self._frame.conj())
        if isinstance(memory, KetMemory):
            lifts, held = holding.renew(self.classes, states.populations(vector), memory.held)
            vector = self._lifted(vector, lifts)
        return states.normalised(vector)[0], held

    def _lifted(self, vector: Rows, logs: Rows) -> Rows:
        return self.states.by_diagonal(vector, None, rows.each(lambda log: jnp.exp(log / 2), logs))

    @property
    def _frame(self) -> Array:
        basis = np.eye(self.structure.dimension) if self.basis is None else self.basis
        return jnp.asarray(basis).astype(complex_dtype(self.dtype))

    def suspend(self, state: State, edge: Array) -> Memory | KetMemory:
        held = holding.remember(state.hold, self.states.populations(rows.stack(state.vector)))
        leaked = jnp.zeros(len(held), self.dtype) if state.leaked is None else state.leaked
        if self.states.kets:
            return KetMemory(self.condense(state, edge), held, leaked)
        matrices = self.states.to_arrays(state.vector)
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

    def prepare(self, bins: Array) -> Any:
        """The maps that vary. Kets also get the bin, and its parity in the stream."""
        maps = None if self.maps else self.timeline.build_all(bins, self.solver, self.structure)
        return (maps, bins, (self.first + bins) % 2 == 1) if self.states.kets else maps

    def _maps(self, shared: Any) -> Any:
        if self.states.kets:
            return in_bin(self.maps or shared[0], shared[2])
        return self.maps or shared

    def begin_block(self, state: State) -> State:
        if self.maps is None:
            return state
        vector = self.maps.begin_block(state.vector)
        return state._replace(vector=rows.conform(vector, state.vector))

    def within_block(self, last: Array) -> "QuantumStepper":
        return dataclasses.replace(self, maps=self.maps and self.maps.within_block(last))

    def _in_range(self, maps: AbstractBinMap, vector: Rows) -> tuple[Rows, Any]:
        if maps.keeps_range:
            return vector, 0.0
        if self.states.kets:
            return self.states.in_range(vector)
        return coordinates.rescale_exactly(vector, self.states.weight(vector))

    def absorb(self, shared: Any, state: State, outcome: Outcome) -> tuple[State, Array]:
        maps, states = self._maps(shared), self.states
        vector, scale = self._in_range(maps, state.vector)
        if not len(outcome.currents) + len(outcome.counts):  # a gap keeps an `Offset`'s sum exact
            vector, scale = state.vector, 0.0
        if self.leaks is not None and state.leaked is not None:
            leaving, weight = (rows.component(self.leaks(vector), k) for k in range(2))
            leaked = truncation.add_leak(
                state.leaked, leaving / jnp.where(weight > 0, weight, 1), self.largest_leak
            )
            state = state._replace(leaked=leaked)
        vector, log = absorb_scaled(maps, states, vector, outcome, scale)
        if state.missed is not None:
            missed = self.timeline.misses_clicks(
                shared[1], states, (state.vector, vector), outcome.counts
            )
            state = state._replace(missed=state.missed | missed)
        kept = log if maps.keeps_range and self.structure.counters else scale
        vector, hold = rows.conform(vector, state.vector), holding.note(state.hold, kept)
        return state._replace(vector=vector, hold=holding.count_bin(hold)), log

    def draw(self, shared: Any, state: State, noise: Noise) -> Outcome:
        maps = self._maps(shared)
        outcome = maps.draw(self._in_range(maps, state.vector)[0], noise)
        if self.surely_strong:
            return forbid_derivative((outcome, state), Status.STRONG_DERIVATIVE.message)[0]
        return outcome

    def settle(self, state: State) -> tuple[State, Array]:
        states = self.states
        weight = states.weight(state.vector)
        vector, log = states.normalised(state.vector, weight)
        hold, log = holding.note(state.hold, log), jnp.where(weight == 0, -jnp.inf, log)
        if self.solver.positive and not states.kets:
            pure = None if self.pure is None else self.pure[0]
            vector, more = states.normalised(states.repaired(vector, pure))
            log += more
        if hold is not None:
            vector = holding.saturating(vector)
            lifts, hold, shift = holding.lift_masses(self.classes, states.populations(vector), hold)
            vector, more = states.normalised(self._lifted(vector, lifts))
            log += shift + more
        visited = state.visited
        if visited is not None:
            visited += rows.stack(states.populations(vector))
        return state._replace(vector=vector, visited=visited, hold=hold), log

    def expose(self, state: State, edge: Array) -> Array:
        return self.expand(self.condense(state, edge))

    def condense(self, state: State, edge: Array) -> Array:
        arrays = self.states.to_arrays(state.vector)
        if self.basis is None:
            return arrays
        return (
            arrays @ self._frame.T
            if self.states.kets
            else self._frame @ arrays @ dagger(self._frame)
        )

    def expand(self, condensed: Array) -> Array:
        if self.embedding is None:
            return condensed
        shown = self.embedding.filled_up(condensed, 2 - self.states.kets)
        if self.states.kets and not self.embedding.kets:
            return shown[..., :, None] * shown[..., None, :].conj()
        return shown

    def signals(self, state: State, edge: Array) -> Array:
        timeline = self.timeline
        operators = timeline.at_edge(edge).signals[timeline.equation.channel_order]
        return Readout.of(operators, True, self.states)(self, state, edge)

    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        levels = self.embedding and self.embedding.levels
        matrices = as_observables(
            observables, self.embedding.dimension if self.embedding else self.structure.dimension
        )
        operators = stepped_operators(matrices, levels, self.basis, self._is_sparse, self.dtype)
        return Readout.of(operators, are_hermitian(matrices), self.states)

    def review(self, state: State, drawn: bool) -> Array:
        status = np.int32(Status.OK)
        if drawn and not self.surely_strong:
            refused = self.strong & (is_differentiated(rows.stack(state.vector)) > 0)
            status = flag(Status.STRONG_DERIVATIVE, refused)
        if state.leaked is not None:
            status = worst(status, truncation.status(state.leaked))
        if state.missed is not None:
            status = worst(status, flag(Status.STEEP_OSCILLATOR, state.missed))
        status = worst(status, holding.hold_status(state.hold))
        if self.profile is None or state.visited is None:
            return jnp.asarray(status)
        typical = jnp.nan_to_num(jax.lax.stop_gradient(state.visited)).sum(1)
        coarse = flag(
            Status.TOO_COARSE, self.profile.errors(typical)[0] > self.solver.allowed_error
        )
        return worst(status, coarse, self.profile.status(typical))

    def linear_form(self) -> DensityForm:
        return DensityForm(self)

    @property
    def shallow(self) -> bool:
        """The routine's compile time and memory explode on a qutrit's longer chains of products."""
        small = self.structure.dimension <= 2 and self.structure.currents <= 2
        one_detector = len(self.structure.channels_by_detector) <= 1
        return small and one_detector and self.elementwise() is not None

    def elementwise(self) -> "QuantumStepper | None":
        if not self.unrolled or self.maps is None or not self.maps.elementwise:
            return None
        if self.leaks is not None or self.profile is not None:
            return None
        unused: dict[str, Any] = dict.fromkeys(("timeline", "basis", "status", "strong"))
        return dataclasses.replace(self, **unused)
