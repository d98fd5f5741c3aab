"""What the filters of classical and hybrid models share."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.classical.guard import Guard, Shadow, verdict
from qhtjax.models.classical.layers import absorb_by_class
from qhtjax.models.classical.twin import Twin, with_derivative_of
from qhtjax.models.interface import AbstractStepper, NoiseShape
from qhtjax.models.linear_form import AbstractLinearForm, Space
from qhtjax.solvers import holding, rows
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome
from qhtjax.solvers.classes import Classes
from qhtjax.solvers.classical.midpoint import Midpoint
from qhtjax.solvers.classical.offset import Offset
from qhtjax.solvers.holding import Hold
from qhtjax.solvers.pulses import Pulses
from qhtjax.solvers.rows import Matrix, Rows
from qhtjax.solvers.substeps import Substeps
from qhtjax.status import Status, worst


class State(NamedTuple):
    """A `Midpoint` map joins its half steps, so `vector` is then at the middle of the next bin."""

    vector: Rows
    behind: Rows | None  # for such a map: the state before the half step to the last edge,
    pending: Array | None  # or, while this is 0.0, at the first edge
    hold: Hold | None
    peaks: dict[Status, Array]
    leaked: Array | None  # out of a hybrid's truncated oscillator
    shadow: Shadow | None = None
    twin: Twin | None = None


class Memory(NamedTuple):
    vector: Array
    held: Array  # see `holding.remember`
    leaked: Array


class AbstractHiddenStepper(AbstractStepper):
    """Filters a vector that holds a probability, or a density matrix, at each node.

    Attributes:
        classes: Those of the masses, or `None` if none has to be held up.
        members: Those of `absorb_by_class`, if it takes the place of holding up; else `None`.
        twinned: Whether derivatives need a `Twin`.
    """

    space: eqx.AbstractVar[Space]
    initial: eqx.AbstractVar[Array]
    guard: eqx.AbstractVar[Guard]
    classes: eqx.AbstractVar[Classes | Pulses | None]
    members: eqx.AbstractVar[Any]
    twinned: eqx.AbstractVar[bool]
    block: eqx.AbstractVar[int]
    noise: eqx.AbstractVar[NoiseShape]
    most_counts: eqx.AbstractVar[int]

    @abc.abstractmethod
    def bin_map(self, shared: Any) -> AbstractBinMap: ...

    @property
    @abc.abstractmethod
    def midpoint(self) -> Midpoint | None:
        """The map, if its half steps are joined. Its transport is the same in every bin."""

    @abc.abstractmethod
    def node_masses(self, vector: Rows) -> Rows: ...

    @property
    def leaks(self) -> Array | None:
        """The row whose product with a vector leaves a truncated oscillator in one bin."""
        return None

    @property
    def dtype(self) -> np.dtype:
        return self.initial.dtype

    @property
    def longest_block(self) -> int:
        return self.block

    @property
    def noise_shape(self) -> NoiseShape:
        return self.noise

    @property
    def max_counts(self) -> int:
        return self.most_counts

    def start(self, lanes: int, memory: Memory | None = None) -> State:
        vector: Rows
        if memory is not None:
            memory = self._renewed(memory) if self.varies else memory
            vector = self.space.lay_out(memory.vector.T.astype(self.dtype))
        elif self.space.unrolled:
            vector = tuple(jnp.full(lanes, self.initial[i]) for i in range(len(self.initial)))
        else:
            vector = jnp.broadcast_to(self.initial[:, None], (len(self.initial), lanes))
        hold = Hold.start(self.classes, self.space.masses(vector), memory and memory.held)
        peaks = self.guard.measure(self.node_masses(vector), vector)
        zero, leaked = jnp.zeros(lanes, self.dtype), None
        if self.leaks is not None:
            leaked = zero if memory is None else memory.leaked.astype(self.dtype)
        state = State(vector, None, None, hold, peaks, leaked)
        if (midpoint := self.midpoint) is not None and self.members is None:
            ahead = midpoint.move(midpoint.transport.enter, vector)
            state = state._replace(vector=ahead, behind=vector, pending=zero)
        if self.twinned:
            state = state._replace(twin=Twin.of(state._replace(hold=None), zero))
        if self.guard.grid is not None:
            state = state._replace(shadow=Shadow(jnp.zeros_like(self.node_masses(vector)), zero))
        return state

    def _renewed(self, memory: Memory) -> Memory:
        """For the classes of this piece of a stream. With `members`, each keeps its own depth."""
        classes: Any = self.classes
        if self.members is not None:
            classes = Classes(classes.reaches & classes.reaches.T, classes.labels, classes.count)
        vector = memory.vector.T.astype(self.dtype)
        lifts, held = holding.renew(classes, self.space.masses(vector), memory.held)
        return Memory(self.space.weigh(vector, lifts).T, held, memory.leaked)

    def bring_into_range(self, vector: Rows) -> tuple[Rows, Any]:
        """`vector` with a weight near 1, and the log of the factor taken out."""
        exponent = rows.binary_exponent(self.space.trace(vector) * math.sqrt(2))
        scaled = rows.scale(vector, rows.power_of_two(-exponent, self.dtype))
        return scaled, rows.log_of_power(exponent, self.dtype)

    def at_edge(self, state: State) -> Rows:
        """The vector of a settled state, at its edge."""
        if state.pending is None or (midpoint := self.midpoint) is None:
            return state.vector
        moved = midpoint.move(midpoint.transport.leave, state.behind)
        return rows.select(state.pending > 0, moved, state.behind)

    def shown(self, state: State) -> Rows:
        """`at_edge`, for results."""
        vector = self.at_edge(state)
        if (twin := state.twin) is None:
            return vector
        return with_derivative_of(
            rows.select(twin.trusted, self.at_edge(twin.state), vector), vector
        )

    def suspend(self, state: State, edge: Array) -> Memory:
        vector = rows.stack(self.at_edge(state))
        leaked = jnp.zeros_like(vector[0]) if state.leaked is None else state.leaked
        return Memory(vector.T, holding.remember(state.hold, self.space.masses(vector)), leaked)

    def absorb(self, shared: Any, state: State, outcome: Outcome) -> tuple[State, Array]:
        step = self.bin_map(shared)
        after, log = self._advance(step, state, outcome)
        masses = self.node_masses(after.vector)
        after = after._replace(peaks=self.guard.measure(masses, after.vector, state.peaks))
        if (twin := state.twin) is not None:
            after = after._replace(twin=twin.after(*self._advance(step, twin.state, outcome), log))
        if state.shadow is None or (inner := _midpoint_in(step)) is None:
            return after, log
        grid = self.space.cells
        if after.behind is not None:
            stages = self.node_masses(after.behind), masses
            return after._replace(shadow=state.shadow.moved(inner.transport, grid, *stages)), log
        stages = self.node_masses(state.vector), masses
        shadow = state.shadow.across(inner.transport, grid, self.noise.substeps, *stages)
        return after._replace(shadow=shadow), log

    def _advance(self, step: AbstractBinMap, state: State, outcome: Outcome) -> tuple[State, Array]:
        offset = step if isinstance(step, Offset) else None
        if offset is not None:
            step, outcome = offset.step, offset.centred(outcome)
        vector, scale = self.bring_into_range(state.vector)
        if not len(outcome.currents) + len(outcome.counts):  # a gap keeps an `Offset`'s sum exact
            vector, scale = state.vector, jnp.zeros_like(self.space.trace(vector))
        hold, behind = holding.count_bin(holding.note(state.hold, scale)), state.behind
        if self.members is not None and hold is not None:
            vector, depths, log = absorb_by_class(step, self.members, vector, hold.depths, outcome)
            hold = hold._replace(depths=depths)
        elif isinstance(step, Midpoint) and behind is not None:
            behind, log = step.measurement.absorb(vector, outcome)
            vector = step.move(step.transport.cross, behind)
        else:
            vector, log = step.absorb(vector, outcome)
        state = state._replace(vector=vector, behind=behind, hold=hold)
        if offset is None:
            return state, log + scale
        factor, log = offset.restore(log + scale, outcome)
        return _change(state, lambda x: rows.scale(x, factor)), log

    def draw(self, shared: Any, state: State, noise: Noise) -> Outcome:
        def at_middle(step: Any) -> Any:
            if isinstance(step, Offset):
                return dataclasses.replace(step, step=at_middle(step.step))
            return step.measurement if isinstance(step, Midpoint) else step

        return at_middle(self.bin_map(shared)).draw(state.vector, noise)

    def settle(self, state: State) -> tuple[State, Array]:
        if state.hold is not None:
            state = _change(state, holding.saturating)
        state, log = self._settle(state)
        if (twin := state.twin) is None:
            return state, log
        settled = self._settle(_change(twin.state, holding.saturating))
        twin, log = twin.after(*settled, log).review(log)
        return state._replace(twin=twin), log

    def _settle(self, state: State) -> tuple[State, Array]:
        forbidden = self.space.trace(state.vector) == 0
        state, log = self._normalise(state)
        state = state._replace(hold=holding.note(state.hold, log))
        if state.pending is not None:
            state = state._replace(pending=jnp.ones_like(log))
        if self.space.levels > 1:
            state, more = self._normalise(_change(state, self.space.repair))
            log += more
        if state.hold is not None and self.members is None:
            state, shift = self._hold_up(state, state.hold)
            state, more = self._normalise(state)
            log += shift + more
        return state, jnp.where(forbidden, -jnp.inf, log)

    def _normalise(self, state: State) -> tuple[State, Array]:
        weight = self.space.trace(state.vector)
        factor = 1 / jnp.where(weight == 0, 1.0, weight)
        return _change(state, lambda x: rows.scale(x, factor)), -jnp.log(factor)

    def _hold_up(self, state: State, hold: Hold) -> tuple[State, Array]:
        masses = self.space.masses(state.vector)
        lifts, hold, shift = holding.lift_masses(self.classes, masses, hold)

        def lift(vector: Rows) -> Rows:
            if isinstance(vector, tuple):
                return rows.each(lambda x, log: x * jnp.exp(log), vector, lifts)
            return self.space.weigh(vector, lifts)

        return _change(state, lift)._replace(hold=hold), shift

    def expose(self, state: State, edge: Array) -> Any:
        return self.space.expose(rows.stack(self.shown(state)))

    def review(self, state: State, drawn: bool) -> Array:
        status = worst(verdict(state.peaks), holding.hold_status(state.hold))
        if drawn or state.shadow is None:  # a record of its own does not surprise a model
            return status
        return worst(status, state.shadow.status)

    def linear_form(self) -> "HiddenForm":
        return HiddenForm(self, self.space)


def _change(state: State, function: Callable[[Rows], Rows]) -> State:
    parts = {name: getattr(state, name) for name in ("vector", "behind")}
    return state._replace(**{name: function(x) for name, x in parts.items() if x is not None})


def _midpoint_in(step: AbstractBinMap) -> Midpoint | None:
    """The plain step inside a map, if it has one."""
    step = step.step if isinstance(step, Offset) else step
    step = step.at(0) if isinstance(step, Substeps) else step
    return step if isinstance(step, Midpoint) else None


class HiddenForm(AbstractLinearForm):
    stepper: AbstractHiddenStepper
    space: Space

    def step(self, shared: Any, vectors: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        def linear(step: Any) -> Any:
            if isinstance(step, Substeps | Offset):
                return dataclasses.replace(step, step=linear(step.step))
            return dataclasses.replace(step, clips=False) if isinstance(step, Midpoint) else step

        return linear(self.stepper.bin_map(shared)).absorb(vectors, outcome)

    def pack(self, state: State) -> tuple[Array, Array | None]:
        depths = state.hold and rows.stack(state.hold.depths)
        return rows.stack(self.stepper.at_edge(state)), depths

    def unpack(self, vectors: Rows) -> State:
        return State(vectors, None, None, None, {}, None)

    @property
    def reviewed(self) -> bool:
        return not self.stepper.guard.idle or self.space.levels > 1


class Readout(eqx.Module):
    """The means of the rows of a matrix, which may have an `imaginary` part."""

    real: Matrix
    imaginary: Matrix | None = None
    elementwise: ClassVar[bool] = True  # on unrolled states

    def __call__(self, stepper: AbstractHiddenStepper, state: State, edge: Array) -> Array:
        vector = stepper.shown(state)
        real = rows.stack(self.real(vector)).T
        return real if self.imaginary is None else jax.lax.complex(real, self.imaginary(vector).T)
