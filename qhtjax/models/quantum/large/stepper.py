"""A large quantum model prepared for one run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.density_form import DensityForm
from qhtjax.models.interface import AbstractStepper, Clock, NoiseShape
from qhtjax.models.quantum import planning, truncation
from qhtjax.models.quantum.equation import as_density_matrix, check_size, is_hermitian
from qhtjax.models.quantum.large.timeline import SparseTimeline
from qhtjax.models.quantum.stepper import KetMemory, Memory, as_observables, recall
from qhtjax.solvers import coordinates, holding
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.classes import Classes
from qhtjax.solvers.formats import structured
from qhtjax.solvers.holding import Hold
from qhtjax.solvers.large import forms
from qhtjax.solvers.large.flows import Links
from qhtjax.solvers.large.planes import Planes
from qhtjax.solvers.large.step import Recipe, Step
from qhtjax.solvers.large.survey import Profile
from qhtjax.solvers.sparse import AbstractOperator
from qhtjax.solvers.splitting import Splitting
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import complex_dtype, is_concrete, is_differentiated, with_tangent

_LARGEST_IN_LANES = 2**19  # footprint
_LONG_ROW = 24  # levels
_LARGEST_IN_CACHE = 128  # levels, above which wide tiles of density matrices leave the cache


class LargeState(NamedTuple):
    state: Planes  # kets or density matrices, of weight 1
    visited: Array  # the sum of the populations so far
    hold: Hold | None
    leaked: Array  # see `truncation`


class _Drawn(Outcome):
    """An outcome that remembers the step that drew it, which `absorb` then need not repeat."""

    before: Planes | None = None
    after: tuple[Planes, Array]


class SparseReadout(eqx.Module):
    operators: list[AbstractOperator]
    hermitian: bool = eqx.field(static=True)

    def __call__(self, stepper: AbstractStepper, state: LargeState, edge: Array) -> Array:
        means = [forms.mean(operator, state.state).full for operator in self.operators]
        return jnp.stack([x.real if self.hermitian else x.as_complex() for x in means], 1)


class LargeStepper(AbstractStepper):
    """Filters kets or density matrices, in the user's basis.

    Attributes:
        profile: Of the step, with each coefficient that varies at its largest.
        step: The step of every bin, or `None` if it varies.
        steady: If it varies, the measurements that do not.
        leaks: See `truncation.leak_rates`.
        dimension: Of the model, of which only the levels of `initial` are stepped; see `reach`.
        shows_kets: Whether results hold kets. The others are as in `QuantumStepper`.
    """

    timeline: SparseTimeline
    profile: Profile
    step: Step | None
    steady: list[Links | None] | None
    initial: Any
    clock: Clock
    status: Any
    strong: Any
    classes: Classes | None
    leaks: Any
    dimension: int = eqx.field(static=True)
    block: int = eqx.field(static=True)
    recipe: Recipe = eqx.field(static=True)
    solver: Splitting = eqx.field(static=True)
    shows_kets: bool = eqx.field(static=True)
    truncated: truncation.Truncated = eqx.field(static=True)

    @property
    def dtype(self) -> np.dtype:
        return self.timeline.dtype

    @property
    def max_counts(self) -> int:
        return self.recipe.max_counts

    @property
    def longest_block(self) -> int:
        return self.block

    @property
    def noise_shape(self) -> NoiseShape:
        currents = self.recipe.currents
        return NoiseShape(currents, 2 + currents + len(self.recipe.counter_groups), 1)

    @property
    def footprint(self) -> int:
        return self.recipe.footprint * len(self.initial) ** (2 - self.recipe.kets)

    def tile(self, fitting: int, most: int) -> int:
        """Vectors run along the lanes, which matters more than the cache. One lane has its rows."""
        if self.footprint > _LARGEST_IN_LANES:
            return fitting
        if self.recipe.kets:
            wide = min(64 if most < 512 else 128, _LARGEST_IN_LANES // self.footprint)
            return min(max(fitting, wide), 256)
        if most < forms.PACKED_LANES and len(self.initial) >= _LONG_ROW:
            return 1
        narrow = most < 128 or len(self.initial) > _LARGEST_IN_CACHE
        return min(max(fitting, forms.PACKED_LANES * (1 if narrow else 2)), 128)

    @property
    def state_size(self) -> int:
        return 2 * self.dimension ** (2 - self.shows_kets)

    def start(self, lanes: int, memory: Any = None) -> LargeState:
        """`memory` may also be an array of `(lanes, d)` kets."""
        dimension, wide = len(self.initial), complex_dtype(self.dtype)
        held, lifts, leaked = None, None, jnp.zeros(lanes, self.dtype)
        if isinstance(memory, Memory | KetMemory) and not self.recipe.kets:
            vectors, held = recall(memory, jnp.eye(dimension, dtype=wide), self.classes)
            array, leaked = jnp.moveaxis(coordinates.to_matrix(vectors.T), 0, -1), memory.leaked
        elif isinstance(memory, KetMemory):
            array, leaked = memory.ket.T.astype(wide), memory.leaked
            lifts, held = holding.renew(self.classes, Planes.of(array).squared_size, memory.held)
        elif memory is not None:
            array = jnp.asarray(memory).T.astype(wide)
        else:
            initial = self.initial if self.recipe.kets else as_density_matrix(self.initial)
            initial = jnp.asarray(initial).astype(wide)
            array = jnp.broadcast_to(initial[..., None], (*initial.shape, lanes))
        state = forms.from_array(array)
        state = forms.normalise(state if lifts is None else _lifted(state, lifts))[0]
        hold = Hold.start(self.classes, forms.masses(state), held)
        return LargeState(state, forms.masses(state), hold, leaked.astype(self.dtype))

    def suspend(self, state: LargeState, edge: Array) -> KetMemory | Memory:
        held = holding.remember(state.hold, state.visited)
        shown = self.expose(state, edge)
        if self.shows_kets:
            return KetMemory(shown, held, state.leaked)
        basis = jnp.broadcast_to(jnp.eye(len(self.initial), dtype=shown.dtype), shown.shape)
        return Memory(shown, basis, held, state.leaked)

    def prepare(self, bins: Array) -> Array:
        """Only the bins: a block of steps that vary would outweigh the states."""
        return bins

    def begin_block(self, state: LargeState) -> LargeState:
        return state._replace(state=self.step.begin_block(state.state)) if self.step else state

    def within_block(self, last: Array) -> "LargeStepper":
        return dataclasses.replace(self, step=self.step and self.step.within_block(last))

    def _run(self, bin: Array, state: Planes, *given: Any) -> tuple[Planes, Array, Outcome]:
        step = self.step or self.timeline.build(bin, self.recipe, self.steady)
        return step.run((self.clock.first + bin) % 2 == 1, state, *given)

    def absorb(
        self, shared: Array, state: LargeState, outcome: Outcome
    ) -> tuple[LargeState, Array]:
        if isinstance(outcome, _Drawn) and outcome.before is state.state:
            after, log = outcome.after
        else:
            after, log, _ = self._run(shared, state.state, outcome)
        leaked = state.leaked
        if self.leaks is not None:
            leaked = truncation.add_leak(leaked, self.leaks @ forms.masses(after), self.leaks)
        hold = holding.note(state.hold, log) if self.recipe.counters else state.hold
        return state._replace(state=after, hold=hold, leaked=leaked), log

    def draw(self, shared: Array, state: LargeState, noise: Noise) -> Outcome:
        after, log, outcome = self._run(shared, state.state, None, noise)
        drawn = _Drawn(*outcome)
        drawn.before, drawn.after = state.state, (after, log)
        return drawn

    def settle(self, state: LargeState) -> tuple[LargeState, Array]:
        settled, hold, log = state.state, state.hold, jnp.zeros_like(state.leaked)
        if not self.recipe.kets:
            settled = with_tangent(forms.repaired, lambda tangent: tangent, settled)
        settled = forms.normalise(settled)[0]
        if hold is not None:
            settled = holding.saturating(settled)
            lifts, hold, log = holding.lift_masses(self.classes, forms.masses(settled), hold)
            settled, more = forms.normalise(_lifted(settled, lifts))
            log += more
        visited = state.visited + forms.masses(settled)
        return LargeState(settled, visited, hold, state.leaked), log

    def expose(self, state: LargeState, edge: Array) -> Array:
        return self.expand(self.condense(state, edge))

    def condense(self, state: LargeState, edge: Array) -> Array:
        return jnp.moveaxis(forms.to_array(state.state), -1, 0)

    def expand(self, condensed: Array) -> Array:
        axes, empty = 2 - self.recipe.kets, self.dimension - len(self.initial)
        shown = jnp.pad(condensed, [(0, 0)] * (condensed.ndim - axes) + [(0, empty)] * axes)
        if self.recipe.kets and not self.shows_kets:
            return shown[..., :, None] * shown[..., None, :].conj()
        return shown

    def signals(self, state: LargeState, edge: Array) -> Array:
        generator, columns = self.timeline.at(edge, 0.0, 1.0), []
        for detector in generator.currents:
            mean = forms.mean(detector.measured, state.state).as_complex()
            columns += [2 * (amplitude * mean).real for amplitude in detector.amplitudes]
        columns += [forms.mean(counter.rate, state.state).real for counter in generator.counters]
        stacked = jnp.asarray(columns, self.dtype).reshape(len(columns), len(state.leaked))
        return stacked[self.timeline.equation.channel_order].T

    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        operators = [structured(each) for each in as_observables(observables, self.dimension)]
        hermitian = is_concrete(operators) and all(
            is_hermitian(each.astype(complex_dtype(each.dtype)))
            for each in jax.tree.map(np.asarray, operators)
        )
        if len(self.initial) < self.dimension:
            operators = [operator.head(len(self.initial)) for operator in operators]
        wide = complex_dtype(self.dtype)
        return SparseReadout([operator.astype(wide) for operator in operators], hermitian)

    def review(self, state: LargeState, drawn: bool) -> Array:
        visited = jnp.nan_to_num(jax.lax.stop_gradient(state.visited)).sum(1)
        typical = visited / visited.sum()
        refused = drawn & self.strong.any() & (is_differentiated(state.visited) > 0)
        return worst(
            self.profile.status(typical, self.recipe, self.solver.tolerance),
            flag(Status.STRONG_DERIVATIVE, refused),
            truncation.status(state.leaked),
            holding.hold_status(state.hold),
        )

    def linear_form(self) -> DensityForm:
        check_size(len(self.initial), "A retrofilter needs them.")
        arguments = self.initial, self.clock, self.solver, self.dtype, self.max_counts, False
        return DensityForm(
            planning.plan(self.timeline.equation, *arguments, truncated=self.truncated)
        )


def _lifted(states: Planes, logs: Array) -> Planes:
    return forms.conjugate_by_diagonal(Planes(jnp.exp(logs / 2)), states)
