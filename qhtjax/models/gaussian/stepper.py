"""A Gaussian model prepared for one run. States are held in units of `scales`."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.gaussian import kalman_bucy
from qhtjax.models.gaussian.binning import Transition, transition, varying_transition
from qhtjax.models.gaussian.gains import Gain, Motion, from_row
from qhtjax.models.gaussian.kalman_bucy import GaussianState
from qhtjax.models.gaussian.system import LinearSystem
from qhtjax.models.interface import AbstractStepper, Clock, NoiseShape
from qhtjax.models.modulated import as_array
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.rows import Matrix, Rows
from qhtjax.solvers.stock import step_lanes
from qhtjax.status import Status, flag

_UNROLLED = 8  # variables up to which a mean is a tuple of scalars


class World(eqx.Module):
    """What relates a scaled state to the user's world.

    Attributes:
        floor: The strength of each current's white noise, if it is not 1.
        unshown: How many variables at the end of the state are a detector's, and not for users.
    """

    system: LinearSystem
    clock: Clock
    scales: Array
    substeps: int = eqx.field(static=True)
    floor: Any = None
    unshown: int = eqx.field(static=True, default=0)

    @property
    def shown(self) -> int:
        return len(self.scales) - self.unshown

    def transition(self, bin: Array) -> Transition:
        dt = self.clock.dt.astype(self.scales.dtype)
        if self.system.has_functions:
            return varying_transition(lambda x: self.at(bin, x), dt, self.substeps, self.floor)
        return transition(self.at(bin, 0.5), dt, floor=self.floor)

    def at(self, bin: Array, fraction: Any) -> LinearSystem:
        clock = self.clock
        return self.system.at(clock.time(bin, fraction), self.scales.dtype, clock.first + bin)


class Readout(eqx.Module):
    """The means of `v·x` for each vector v, and of `xᵀMx` for each matrix M."""

    observables: tuple[Array, ...]

    def __call__(self, stepper: AbstractStepper, state: Any, edge: Array) -> Array:
        return self.of(stepper.expose(state, edge))

    def of(self, states: GaussianState) -> Array:
        mean, covariance = states

        def expectation(weights: Array) -> Array:
            if weights.ndim == 1:
                return (mean * weights[None]).sum(1)
            return ((covariance + mean[:, :, None] * mean[:, None, :]) * weights[None]).sum((1, 2))

        return jnp.stack([expectation(weights) for weights in self.observables], 1)


class AbstractGaussianStepper(AbstractStepper):
    world: eqx.AbstractVar[World]

    @abc.abstractmethod
    def _moments(self, state: Any, edge: Array) -> GaussianState:
        """The scaled state, with the lanes first."""

    @property
    def max_counts(self) -> int:
        return 0

    @property
    def state_size(self) -> int:
        return self.world.shown * (self.world.shown + 1)

    def expose(self, state: Any, edge: Array) -> GaussianState:
        (mean, covariance), n = self.suspend(state, edge), self.world.shown
        return GaussianState(mean[:, :n], covariance[:, :n, :n])

    def suspend(self, state: Any, edge: Array) -> GaussianState:
        (mean, covariance), scales = self._moments(state, edge), self.world.scales[None]
        return GaussianState(mean * scales, covariance * scales[:, :, None] * scales[:, None, :])

    def signals(self, state: Any, edge: Array) -> Array:
        system, mean = self.world.at(edge, 0.0), self._moments(state, edge).mean
        return (mean[:, None] * system.observation[None]).sum(2) + system.offset[None]

    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        n, arrays = self.world.shown, [as_array(x, "An observable") for x in observables]
        if any(x.shape not in ((n,), (n, n)) or np.iscomplexobj(x) for x in arrays):
            raise ValueError(
                f"Each of `observables` must be a real vector of {n} weights, or a real "
                f"({n}, {n}) matrix M for the mean of xᵀMx."
            )
        return Readout(tuple(array.astype(self.dtype) for array in arrays))

    def review(self, state: Any, drawn: bool) -> Array:
        finite = jnp.isfinite(self._moments(state, jnp.zeros((), jnp.int32)).mean).all(1)
        return flag(Status.DIVERGED, ~finite)


class State(NamedTuple):
    mean: Rows
    energy: Array  # Σu²/2 in this block. Held apart, its rounding cancels between hypotheses.


class KalmanStepper(AbstractGaussianStepper):
    """The exact filter of a binned record.

    Attributes:
        covariances: At each bin edge. Like `table`, it ends early if its last entry holds for ever.
        table: A row for each bin: its `Gain`, then its `Motion` unless `motion` has it.
        motion: The matrices on the mean for the next mean and for the currents, then their shifts.
        sizes: The number of variables and of currents.
    """

    world: World
    initial: Array
    covariances: Array
    table: Array
    motion: Any
    status: Any
    sizes: tuple[int, int] = eqx.field(static=True)
    precision: np.dtype = eqx.field(static=True)

    @property
    def dtype(self) -> np.dtype:
        return self.precision

    @property
    def noise_shape(self) -> NoiseShape:
        return NoiseShape(self.sizes[1], 0, 1)

    @property
    def footprint(self) -> int:
        return sum(self.sizes)

    def start(self, lanes: int, memory: Any = None) -> State:
        n = self.sizes[0]
        if memory is None:
            mean = tuple(jnp.full(lanes, self.initial[i], self.dtype) for i in range(n))
        else:
            mean = tuple((memory.mean.astype(self.dtype) / self.world.scales[None]).T)
        return State(mean if n <= _UNROLLED else jnp.stack(mean), jnp.zeros(lanes, self.dtype))

    def prepare(self, bins: Array) -> Array:
        return jnp.asarray(self.table)[jnp.minimum(bins, len(self.table) - 1)]

    def _unpack(self, row: Any) -> tuple[Gain, Any]:
        if self.motion is not None:
            return Gain(*from_row(row, Gain.shapes(*self.sizes))), self.motion
        parts = from_row(row, Gain.shapes(*self.sizes) + Motion.shapes(*self.sizes))
        return Gain(*parts[:4]), Motion(*parts[4:]).as_matrices()

    def _predict(self, motion: Any, mean: Rows) -> Rows:
        return _shifted(motion[1](mean), motion[3])

    def absorb(self, shared: Any, state: State, outcome: Outcome) -> tuple[State, Array]:
        gain, motion = self._unpack(shared)
        currents = _like(outcome.currents, state.mean)
        # The offset goes first, since a large one would round the rest of the prediction.
        centred = currents if motion[3] is None else _shifted(currents, -motion[3])
        surprise = rows.each(jnp.subtract, centred, motion[1](state.mean))
        white = Matrix(gain.whitening)(surprise)
        change = _shifted(Matrix(gain.gain)(white), motion[2])
        mean = rows.add(change, motion[0](state.mean))
        energy, misfit = (rows.total(rows.each(lambda x: x * x, v)) / 2 for v in (currents, white))
        return State(mean, state.energy + energy), gain.log_density[0] - misfit

    def draw(self, shared: Any, state: State, noise: Noise) -> Outcome:
        gain, motion = self._unpack(shared)
        spread = Matrix(gain.spread)(_like(noise.normals, state.mean))
        return Outcome(tuple(rows.add(spread, self._predict(motion, state.mean))), ())

    def settle(self, state: State) -> tuple[State, Array]:
        return State(state.mean, state.energy * 0), state.energy

    def covariance_at(self, edges: Any) -> Array:
        return self.covariances[jnp.minimum(edges, len(self.covariances) - 1)]

    def _moments(self, state: State, edge: Array) -> GaussianState:
        mean, covariance = rows.stack(state.mean).T, self.covariance_at(edge)
        return GaussianState(mean, jnp.broadcast_to(covariance, (len(mean), *covariance.shape)))

    def elementwise(self) -> "KalmanStepper | None":
        unused: dict[str, Any] = dict.fromkeys(("world", "covariances", "table", "status"))
        return dataclasses.replace(self, **unused) if self.sizes[0] <= _UNROLLED else None


def _like(values: Rows, mean: Rows) -> Rows:
    return tuple(values) if isinstance(mean, tuple) else jnp.stack(values)


def _shifted(values: Rows, shift: Any) -> Rows:
    return values if shift is None else rows.add(values, rows.down(shift, values))


class StockStepper(AbstractGaussianStepper):
    """One step a bin of a diffrax solver on the Kalman-Bucy equations, in each lane."""

    world: World
    initial: GaussianState
    status: Any
    solver: diffrax.AbstractSolver = eqx.field(static=True)

    @property
    def dtype(self) -> np.dtype:
        return self.world.scales.dtype

    @property
    def noise_shape(self) -> NoiseShape:
        return NoiseShape(self.world.system.shape[0], 0, 1)

    @property
    def footprint(self) -> int:
        return 8 * self.state_size

    def start(self, lanes: int, memory: Any = None) -> Array:
        mean, covariance = self.initial
        means = jnp.broadcast_to(mean, (lanes, len(mean)))
        if memory is not None:
            means = memory.mean.astype(self.dtype) / self.world.scales[None]
        return jax.vmap(lambda mean: kalman_bucy.pack(mean, covariance, 0), out_axes=1)(means)

    def prepare(self, bins: Array) -> LinearSystem:
        return jax.vmap(lambda bin: self.world.at(bin, 0.5))(bins)

    def absorb(self, shared: Any, state: Array, outcome: Outcome) -> tuple[Array, Array]:
        stratonovich = isinstance(self.solver, diffrax.AbstractStratonovichSolver)
        dt = self.world.clock.dt.astype(self.dtype)
        terms = functools.partial(kalman_bucy.terms, shared, stratonovich=stratonovich)
        state = step_lanes(
            self.solver, terms, state, jnp.stack(outcome.currents) / jnp.sqrt(dt), dt
        )
        return state.at[-1].set(0), state[-1]

    def draw(self, shared: Any, state: Array, noise: Noise) -> Outcome:
        signals = shared.observation @ state[: len(self.world.scales)] + shared.offset[:, None]
        root = jnp.sqrt(self.world.clock.dt).astype(self.dtype)
        return Outcome(tuple(signals * root + jnp.stack(noise.normals)), ())

    def settle(self, state: Array) -> tuple[Array, Array]:
        return state, jnp.zeros_like(state[-1])

    def _moments(self, state: Array, edge: Array) -> GaussianState:
        return kalman_bucy.unpack(state.T)[0]
