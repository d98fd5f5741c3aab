"""A discrete model prepared for one run. The loop carries its outcome as a bin's only count."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.discrete import maps
from qhtjax.models.discrete.maps import FEW, AbstractOutcomeMaps, FewTables, Support, at_step
from qhtjax.models.interface import AbstractStepper, NoiseShape
from qhtjax.models.linear_form import AbstractLinearForm, Space
from qhtjax.models.modulated import as_matrix
from qhtjax.models.quantum.equation import is_hermitian
from qhtjax.models.quantum.stepper import Readout
from qhtjax.solvers import coordinates, holding, rows
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.choice import choose, labels
from qhtjax.solvers.classes import Classes
from qhtjax.solvers.coordinates import to_coordinates, to_matrix
from qhtjax.solvers.holding import Hold
from qhtjax.solvers.pulses import Pulses
from qhtjax.solvers.rows import Matrix, Rows
from qhtjax.tracing import array_module, complex_dtype, forbid_derivative, is_concrete, once

_UNROLLED = FEW + 1  # coordinates up to which a state is a tuple of scalars
_ROUNDING = 4  # in units of eps: a sum this much smaller than its terms is taken for zero

_NO_DERIVATIVE = (
    "A derivative through sampled outcomes would be wrong: it misses how the parameters change "
    "which outcomes occur. For a mean over trajectories, use `qht.expectation`."
)


class State(NamedTuple):
    vector: Rows  # the coordinates of the support
    hold: Hold | None


class Memory(NamedTuple):
    matrix: Array
    held: Array  # see `holding.remember`


def step_of(bins: Array, steps: int, cycle: bool) -> Array:
    return bins % steps if cycle else jnp.minimum(bins, steps - 1)


class DiscreteStepper(AbstractStepper):
    """Filters a density matrix in real coordinates.

    Attributes:
        chances: For each step, the functionals of the outcomes' probabilities.
        first: The step of the run's first bin.
        classes: Those to hold up, or `None`.
    """

    kraus: Array
    maps: AbstractOutcomeMaps
    chances: Matrix
    initial: Array
    first: Any
    classes: Classes | Pulses | None
    status: Any
    support: Support
    cycle: bool = eqx.field(static=True)
    block: int = eqx.field(static=True)

    @property
    def dtype(self) -> np.dtype:
        return self.chances.entries.dtype

    @property
    def max_counts(self) -> int:
        return self.kraus.shape[1] - 1

    @property
    def longest_block(self) -> int:
        return self.block

    @property
    def noise_shape(self) -> NoiseShape:
        return NoiseShape(0, 1, 1)

    @property
    def footprint(self) -> int:
        return self.maps.footprint + self.kraus.shape[1]

    @property
    def state_size(self) -> int:
        return 2 * self.support.dimension**2

    @property
    def _unrolled(self) -> bool:
        return isinstance(self.maps, FewTables) and len(self.support.live) <= _UNROLLED

    @property
    def shallow(self) -> bool:
        if isinstance(self.classes, Pulses):
            return False
        return self._unrolled and len(self.support.live) <= 4 and self.kraus.shape[1] <= 4

    def start(self, lanes: int, memory: Memory | None = None) -> State:
        vector: Rows
        held: Any = memory and memory.held
        if memory is not None:
            vector = to_coordinates(memory.matrix).T.astype(self.dtype)
            if len(self.kraus) > 1:
                lifts, held = holding.renew(self.classes, coordinates.populations(vector), held)
                vector = coordinates.lift(vector, lifts)
            vector = self.support.restrict(vector)
            vector = tuple(vector) if self._unrolled else vector
        elif self._unrolled:
            vector = tuple(jnp.full(lanes, self.initial[i]) for i in self.support.live)
        else:
            vector = jnp.tile(self.support.restrict(self.initial[:, None]), (1, lanes))
        return State(vector, Hold.start(self.classes, self._masses(vector), held))

    def _masses(self, vector: Rows) -> Rows:
        return coordinates.populations(self.support.embed(vector))

    def suspend(self, state: State, edge: Array) -> Memory:
        held = holding.remember(state.hold, self._masses(rows.stack(state.vector)))
        return Memory(self.expose(state, edge), held)

    def prepare(self, bins: Array) -> Array | None:
        steps = len(self.kraus)
        return None if steps == 1 else step_of(self.first + bins, steps, self.cycle)

    def _weights(self, step: Any, vector: Rows, margin: int) -> tuple[Array, ...] | Array:
        """The weight of each outcome. It is 0 where cancellation has left only rounding."""
        chances = at_step(self.chances, 0 if step is None else step)
        weights = chances(vector)
        if not self.support.coherent:
            return weights
        sizes = Matrix(jnp.abs(chances.entries), None, chances.pattern)(rows.each(jnp.abs, vector))
        limit = margin * _ROUNDING * float(jnp.finfo(self.dtype).eps)
        return rows.each(lambda x, size: jnp.where(x > limit * size, x, 0), weights, sizes)

    def absorb(self, shared: Any, state: State, outcome: Outcome) -> tuple[State, Array]:
        (outcomes,) = outcome.counts
        vector = self.maps.apply(0 if shared is None else shared, state.vector, outcomes)
        weights = self._weights(shared, state.vector, 1)
        chosen = rows.each(
            lambda x, label, found: jnp.where(label == found, x, 0),
            weights,
            labels(weights),
            rows.across(outcomes, weights),
        )
        weight = rows.total(chosen)
        exponent = once(rows.binary_exponent(weight))
        factor = jnp.where(once(weight > 0), rows.power_of_two(-exponent, self.dtype), 0)
        log = rows.log_of_power(exponent, self.dtype)
        hold = holding.count_bin(holding.note(state.hold, log))
        return State(rows.scale(vector, factor), hold), log

    def draw(self, shared: Any, state: State, noise: Noise) -> Outcome:
        # The wider margin keeps rounding from drawing what `absorb` would forbid.
        weights = forbid_derivative(self._weights(shared, state.vector, 2), _NO_DERIVATIVE)
        return Outcome((), (choose(weights, noise.uniforms[0]),))

    def settle(self, state: State) -> tuple[State, Array]:
        support, hold = self.support, state.hold
        forbidden = support.trace(state.vector) == 0
        vector, log = self._normalise(state.vector)
        if support.coherent or hold is not None:
            vector = support.embed(vector)
            vector = coordinates.repair(vector) if support.coherent else vector
            if hold is not None:
                vector = holding.saturating(vector)
                masses = coordinates.populations(vector)
                lifts, hold, shift = holding.lift_masses(self.classes, masses, hold)
                vector, log = coordinates.lift(vector, lifts), log + shift
            vector, more = self._normalise(support.restrict(vector))
            log += more
        return State(vector, hold), jnp.where(forbidden, -jnp.inf, log)

    def _normalise(self, vector: Rows) -> tuple[Rows, Array]:
        trace = self.support.trace(vector)
        factor = 1 / jnp.where(trace == 0, 1.0, trace)
        return rows.scale(vector, factor), -jnp.log(jnp.abs(factor))

    def expose(self, state: State, edge: Array) -> Array:
        return to_matrix(self.support.embed(rows.stack(state.vector)).T)

    def signals(self, state: State, edge: Array) -> Array:
        weights = self._weights(self.prepare(edge), state.vector, 1)
        return rows.stack(weights).T

    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        shape = (self.support.dimension,) * 2
        matrices = [as_matrix(each, "Each of `observables`") for each in observables]
        if any(matrix.shape != shape for matrix in matrices):
            raise ValueError(f"Each of `observables` must have the state's shape, {shape}.")
        real = is_concrete(matrices) and all(is_hermitian(np.asarray(x)) for x in matrices)
        stacked = array_module(matrices).asarray(matrices, complex_dtype(self.dtype))
        return jax.tree.map(lambda x: x[:, self.support.indices], Readout.of(stacked, real))

    def review(self, state: State, drawn: bool) -> Array:
        return jnp.asarray(holding.hold_status(state.hold))

    def linear_form(self) -> "DiscreteForm":
        dimension, stepper = self.support.dimension, self
        if not self.support.whole:  # an effect is not confined to the support of the states
            whole = Support(dimension, tuple(range(dimension**2)))
            tables, chances = maps.build(self.kraus, whole)
            stepper = dataclasses.replace(self, maps=tables, chances=chances, support=whole)
        return DiscreteForm(stepper, Space((), dimension, stepper._unrolled))


class DiscreteForm(AbstractLinearForm):
    stepper: DiscreteStepper
    space: Space

    def step(self, shared: Any, vectors: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        after = self.stepper.maps.apply(0 if shared is None else shared, vectors, *outcome.counts)
        return after, jnp.zeros((), self.stepper.dtype)

    def pack(self, state: State) -> tuple[Array, Array | None]:
        return rows.stack(state.vector), state.hold and rows.stack(state.hold.depths)

    def unpack(self, vectors: Rows) -> State:
        return State(vectors, None)

    @property
    def reviewed(self) -> bool:
        return False
