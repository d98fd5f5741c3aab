"""What Markov and diffusion models share."""

import abc
from typing import Any

import diffrax
import jax.numpy as jnp
from jax import Array

from qhtjax.models.classical import planning
from qhtjax.models.classical.hidden import Memory
from qhtjax.models.classical.process import Process
from qhtjax.models.interface import AbstractModel, AbstractStepper, Clock
from qhtjax.solvers.classical.zakai import Zakai
from qhtjax.solvers.holding import nothing_held
from qhtjax.solvers.terms import refuse_counters
from qhtjax.status import enforce


class AbstractClassicalModel(AbstractModel):
    """A hidden classical process that gives currents, then counts. States are probabilities."""

    @abc.abstractmethod
    def process(self) -> Process:
        """The model on its nodes."""

    @property
    @abc.abstractmethod
    def points(self) -> Any:
        """The value of the hidden process at each node, in the shape of a state."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Of a state."""

    @property
    def hidden_points(self) -> Any:
        return self.points

    def initial_state(self) -> Array:
        process = self.process()
        return jnp.asarray(process.initial, self.dtype).reshape(process.shape)

    def initial_memory(self) -> Memory:
        state = self.initial_state().ravel()
        return Memory(state, nothing_held(len(state), state.dtype), jnp.zeros((), state.dtype))

    def plan(
        self, clock: Clock, *, solver: Any, dtype: Any, max_counts: int | None, draws: bool
    ) -> AbstractStepper:
        process = self.process().astype(dtype)
        return planning.plan(process, self.points, clock, solver, max_counts, draws)

    # The linear filtering equation dg = 𝓛g dt + Σ hg dY, for diffrax. The likelihood is Σg.

    def to_coordinates(self, state: Any = None) -> Array:
        """A state as one vector; by default, the initial one."""
        return jnp.asarray(self.initial_state() if state is None else state, self.dtype).ravel()

    def from_coordinates(self, coordinates: Array) -> Array:
        """The weights g in the shape of a state. Divide by their sum for the probabilities."""
        return coordinates.reshape(*coordinates.shape[:-1], *self.shape)

    def drift(self, time: Any, coordinates: Array, args: Any = None) -> Array:
        """The Itô drift `𝓛g`, where 𝓛 is the forward Kolmogorov generator."""
        return self._equation(False).drift(time, coordinates)

    def diffusion(self, time: Any, coordinates: Array, args: Any = None) -> Array:
        """`hg` for the signal h of each current, as a `(nodes, currents)` matrix."""
        return self._equation(False).diffusion(time, coordinates)

    def terms(self, control: Any, *, stratonovich: bool = False) -> diffrax.MultiTerm:
        """The equation as diffrax terms, driven by `control`, the path Y of shape `(currents,)`.

        Set `stratonovich` for a Stratonovich solver such as `diffrax.Heun`.
        """
        refuse_counters(self.channels[1])
        return self._equation(stratonovich).terms(control)

    def _equation(self, stratonovich: bool) -> Zakai:
        process = self.process().astype(self.dtype)
        signals = enforce(jnp.asarray(process.emission.signals), process.status)
        return Zakai(process.motion, signals, stratonovich)
