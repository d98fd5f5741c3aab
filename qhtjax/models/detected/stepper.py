"""What the two filters behind a detector share."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.detected.chain import Chain
from qhtjax.models.interface import AbstractStepper
from qhtjax.models.linear_form import AbstractLinearForm
from qhtjax.solvers.bin_map import Outcome


class State(NamedTuple):
    belief: Any  # about the system and the detector together
    energy: Array  # Σr²/2 in this block. Held apart, its rounding cancels between hypotheses.
    watcher: Any  # a state of the ideal filter that follows the belief, to find its faults


class Memory(NamedTuple):
    belief: Any
    ideal: Any
    begun: Array  # 0.0 before the first bin, when the rest is only a placeholder


class Readout(eqx.Module):
    ideal: Callable[..., Array]

    def __call__(self, stepper: "AbstractDetectedStepper", state: State, edge: Array) -> Array:
        return self.ideal(stepper.form.stepper, stepper.ideal_state(state), edge)


class AbstractDetectedStepper(AbstractStepper):
    """Filters a system and its detector together, and shows the system as `form` does."""

    form: eqx.AbstractVar[AbstractLinearForm]
    chain: eqx.AbstractVar[Chain]

    @abc.abstractmethod
    def first_belief(self, lanes: int) -> Any: ...

    @abc.abstractmethod
    def update(self, shared: Any, belief: Any, currents: Array) -> tuple[Any, Array]:
        """The normalised belief after a bin, and that bin's ln density without powers of 2π."""

    @abc.abstractmethod
    def means(self, belief: Any) -> tuple[Array, Array]:
        """The system's vector and the detector's variables."""

    @abc.abstractmethod
    def blind(self) -> Self:
        """A copy that absorbs bins with no currents, in which the detector ran unseen."""

    def portable(self, belief: Any) -> Any:
        """`belief` with the lanes first, in a form that any plan can `restore`."""
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), belief)

    def restore(self, belief: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1).astype(self.dtype), belief)

    @property
    def dtype(self) -> np.dtype:
        return self.chain.floor.dtype

    @property
    def max_counts(self) -> int:
        return 0

    @property
    def state_size(self) -> int:
        return self.form.stepper.state_size

    @property
    def varies(self) -> bool:
        return self.form.stepper.varies

    def start(self, lanes: int, memory: Memory | None = None) -> State:
        belief, ideal = self.first_belief(lanes), self.form.stepper
        if memory is not None:
            both = self.restore(memory.belief), belief
            belief = jax.tree.map(lambda *x: jax.vmap(jnp.where, -1, -1)(memory.begun, *x), *both)
        return State(belief, jnp.zeros(lanes, self.dtype), ideal.start(lanes, memory and memory[1]))

    def suspend(self, state: State, edge: Array) -> Memory:
        ideal = self.form.stepper.suspend(state.watcher, edge)
        return Memory(self.portable(state.belief), ideal, jnp.ones_like(state.energy))

    def prepare(self, bins: Array) -> tuple:
        return self.form.stepper.prepare(bins), None

    def absorb(self, shared: tuple, state: State, outcome: Outcome) -> tuple[State, Array]:
        currents = jnp.asarray(outcome.currents, self.dtype).reshape(-1, len(state.energy))
        watcher = state.watcher
        belief, log = self.update(shared[1], state.belief, currents)
        if self.form.reviewed:
            watcher = self._watch(shared[0], state)
        return State(belief, state.energy + (currents**2).sum(0) / 2, watcher), log

    def _watch(self, shared: Any, state: State) -> Any:
        """The ideal filter takes a step from the belief, in which it checks its own truncation."""
        ideal, blank = self.form.stepper, (jnp.zeros_like(state.energy),) * len(self.chain.floor)
        watcher = state.watcher._replace(vector=self.ideal_state(state).vector)
        after = ideal.absorb(shared, jax.lax.stop_gradient(watcher), Outcome(blank, ()))[0]
        return ideal.settle(after)[0]

    def settle(self, state: State) -> tuple[State, Array]:
        return state._replace(energy=state.energy * 0), state.energy

    def ideal_state(self, state: State) -> Any:
        return self.form.unpack(self.form.space.lay_out(self.means(state.belief)[0]))

    def expose(self, state: State, edge: Array) -> Any:
        return self.form.space.expose(self.means(state.belief)[0])

    def signals(self, state: State, edge: Array) -> Array:
        ideal = self.form.stepper.signals(self.ideal_state(state), edge)
        return ideal @ self.chain.direct.T + (self.chain.output @ self.means(state.belief)[1]).T

    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        return Readout(self.form.stepper.readout(observables))

    def linear_form(self) -> NoReturn:
        raise ValueError(
            "A `qht.DetectedModel` only runs forwards: it has no retrofilter, smoother or hidden "
            "path. Use `qht.filter`."
        )

    def review(self, state: State, drawn: bool) -> Array:
        return self.form.stepper.review(state.watcher, False)
