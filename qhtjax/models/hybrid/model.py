"""The hybrid model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.classical.base import AbstractClassicalModel
from qhtjax.models.classical.functions import flatten_points, tracing_advice
from qhtjax.models.classical.hidden import Memory
from qhtjax.models.hybrid import planning
from qhtjax.models.hybrid.equation import HybridEquation
from qhtjax.models.hybrid.nodes import Nodes
from qhtjax.models.interface import AbstractModel, AbstractStepper, Clock
from qhtjax.models.linear_form import Space
from qhtjax.models.modulated import lift_functions
from qhtjax.models.quantum.equation import as_density_matrix
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.solvers.holding import nothing_held
from qhtjax.solvers.terms import refuse_counters
from qhtjax.tracing import RealLeaves, complex_dtype, is_concrete

MOST_NUMBERS = 2**26  # in one state


class HybridModel(AbstractModel):
    """A quantum system whose operators depend on a hidden classical process x (Tsang's Eq. 13).

    A state is a matrix for each value of x, of shape `(*hidden shape, d, d)`. Its trace is the
    probability of that value; see `marginals`.

    Args:
        hidden: A `MarkovModel` or a `DiffusionModel`, with no channels of its own.
        system: A function from x to a `QuantumModel`, which JAX can trace. For a Markov chain, x is
            the number of the state, and a list with a model for each state serves too.

    >>> import qhtjax as qht
    >>> from qhtjax.operators import ground, sigma_minus, sigma_x
    >>> switch = qht.MarkovModel(rates=[[0, 0.1], [0.1, 0]], initial=[0.5, 0.5])
    >>> def atom(rabi):
    ...     detectors = [qht.Counter(sigma_minus)]
    ...     return qht.QuantumModel(hamiltonian=rabi * sigma_x, initial=ground, detectors=detectors)
    >>> model = HybridModel(hidden=switch, system=[atom(0.0), atom(1.0)])
    >>> state = qht.filter(model, qht.Record(dt=0.1, counts=[0, 0, 1])).final_state
    >>> bool(model.marginals(state)[0][1] > 0.95)  # a click shows that the drive is on
    True
    """

    hidden: AbstractClassicalModel
    system: Any
    kinds: tuple[str, ...] = eqx.field(static=True)
    dimension: int = eqx.field(static=True)

    def __init__(
        self, *, hidden: AbstractClassicalModel, system: Callable | Sequence[QuantumModel]
    ) -> None:
        if not isinstance(hidden, AbstractClassicalModel) or hidden.channel_kinds:
            raise ValueError(
                "`hidden` must be a `qht.MarkovModel` or a `qht.DiffusionModel` with no signals "
                "and no clicks. All detectors belong to `system`."
            )
        self.hidden, self.system = hidden, tuple(system) if isinstance(system, Sequence) else system
        example = self._example()
        if not isinstance(example, QuantumModel) or example.controllers:
            raise ValueError("`system` must give a `qht.QuantumModel` with no adaptive detectors.")
        self.kinds, self.dimension = example.channel_kinds, example.dimension
        if (size := self._space.size) > MOST_NUMBERS:
            raise ValueError(f"A state would hold {size:,} numbers; the limit is {MOST_NUMBERS:,}.")

    @property
    def _nodes(self) -> np.ndarray:
        return flatten_points(self.hidden.points, self.hidden.shape)

    def _example(self) -> Any:
        with tracing_advice("`system`"):
            return self._systems(lambda system: system).example

    def _system_at(self, x: Any) -> QuantumModel:
        if not isinstance(self.system, tuple):
            return self.system(x)
        shapes = [jax.tree.map(np.shape, each) for each in self.system]
        if x.dtype != np.int32 or len(shapes) != len(self._nodes) or not eqx.tree_equal(*shapes):
            raise ValueError(
                "As a list, `system` needs a model for each state of a Markov chain, all with the "
                "same terms, detectors and dissipators. Write a missing one as `0 * operator`."
            )

        def pick(*values: Any) -> Any:
            same = is_concrete(values) and all(np.array_equal(v, values[0]) for v in values)
            with jax.numpy_dtype_promotion("standard"):
                return values[0] if same else jnp.stack(values)[x]

        return jax.tree.map(pick, *self.system)

    def _systems(self, function: Callable[[QuantumModel], Any]) -> Nodes:
        return Nodes.of(
            lambda x: lift_functions(function(self._system_at(x))), self._nodes, len(self._nodes)
        )

    @property
    def _space(self) -> Space:
        return Space(self.hidden.shape, self.dimension)

    @property
    def channel_kinds(self) -> tuple[str, ...]:
        return self.kinds

    @property
    def dtype(self) -> np.dtype:
        return self.hidden.dtype

    @property
    def hidden_points(self) -> Any:
        return self.hidden.points

    def initial_state(self) -> Array:
        dtype = complex_dtype(self.dtype)
        states = self._systems(lambda system: system.initial).map(as_density_matrix).astype(dtype)
        weights = self.hidden.initial_state().astype(dtype)
        return weights[..., None, None] * states.reshape(self._space.shape)

    def initial_memory(self) -> Memory:
        vector = self.to_coordinates()
        held = nothing_held(len(self._space.masses(vector)), vector.dtype)
        return Memory(vector, held, 0 * vector[0])

    def marginals(self, states: Array) -> tuple[Array, Array]:
        """The probabilities of x, and the density matrix of the system, for each of `states`."""
        hidden = range(-2 - len(self.hidden.shape), -2)
        return jnp.trace(states, axis1=-2, axis2=-1).real, states.sum(tuple(hidden))

    def plan(
        self, clock: Clock, *, solver: Any, dtype: Any, max_counts: int | None, draws: bool
    ) -> AbstractStepper:
        process, systems = self.hidden.process().astype(dtype), self._systems(lambda same: same)
        return planning.plan(process, self.hidden.points, systems, clock, solver, max_counts, draws)

    # The linear filtering equation (Eq. 13), for diffrax. The likelihood is the total trace.

    def to_coordinates(self, state: Any = None) -> Array:
        """The real coordinates of a state; by default, of the initial one."""
        state = self.initial_state() if state is None else jnp.asarray(state)
        return self._space.conceal(state[None], self.dtype)[:, 0]

    def from_coordinates(self, coordinates: Array) -> Array:
        """The matrices f(x) of `(..., size)` coordinates. Divide by their total trace."""
        space = self._space
        states = space.expose(coordinates.reshape(-1, space.size).T)
        return states.reshape(*coordinates.shape[:-1], *space.shape)

    def drift(self, time: Any, coordinates: Array, args: Any = None) -> Array:
        """The Itô drift `𝓛(x)f`, which holds the forward Kolmogorov generator."""
        return self._equation().drift(time, coordinates)

    def diffusion(self, time: Any, coordinates: Array, args: Any = None) -> Array:
        """`𝒞f` for each current, as a `(size, currents)` matrix."""
        return self._equation().diffusion(time, coordinates)

    def terms(self, control: Any, *, stratonovich: bool = False) -> Any:
        """The equation as diffrax terms. See `QuantumModel.terms`."""
        refuse_counters(self.channels[1])
        return dataclasses.replace(self._equation(), stratonovich=stratonovich).terms(control)

    def _equation(self) -> HybridEquation:
        motion = self.hidden.process().astype(self.dtype).motion
        return HybridEquation(motion, RealLeaves(self._systems(lambda system: system._equation)))
