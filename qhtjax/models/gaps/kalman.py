"""The Kalman filter with a covariance for each lane, since each has its own gaps."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.gaussian.binning import Transition
from qhtjax.models.gaussian.gains import Motion, update
from qhtjax.models.gaussian.kalman_bucy import GaussianState
from qhtjax.models.gaussian.stepper import AbstractGaussianStepper, KalmanStepper, World
from qhtjax.models.interface import NoiseShape
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.near_identity import NearIdentity
from qhtjax.tracing import run_once


class State(NamedTuple):
    mean: Array
    covariance: Array
    energy: Array  # as in `KalmanStepper`


class LaneKalman(AbstractGaussianStepper):
    """`step` is that of every bin, or `None` if it varies. A bin with no currents is a gap."""

    world: World
    initial: GaussianState
    step: Transition | None
    status: Any
    precision: np.dtype = eqx.field(static=True)

    @classmethod
    def of(cls, shared: KalmanStepper) -> "LaneKalman":
        world, step = shared.world, None
        if not world.system.varies:
            step = run_once(World.transition, world, np.zeros((), np.int32))
        initial = GaussianState(shared.initial, shared.covariances[0])
        return cls(
            world=world, initial=initial, step=step, status=shared.status, precision=shared.dtype
        )

    @property
    def dtype(self) -> np.dtype:
        return self.precision

    @property
    def noise_shape(self) -> NoiseShape:
        return NoiseShape(self.world.system.shape[0], 0, 1)

    @property
    def footprint(self) -> int:
        return 4 * sum(self.world.system.shape) ** 2

    @property
    def varies(self) -> bool:
        return self.step is None

    def start(self, lanes: int, memory: Any = None) -> State:
        moments = [jnp.broadcast_to(part, (lanes, *part.shape)) for part in self.initial]
        if memory is not None:
            (mean, covariance), scales = (x.astype(self.dtype) for x in memory), self.world.scales
            moments = [mean / scales[None], covariance / scales[None, :, None] / scales[None, None]]
        mean, covariance = (jnp.moveaxis(part, 0, -1) for part in moments)
        return State(mean, covariance, jnp.zeros(lanes, self.dtype))

    def prepare(self, bins: Array) -> Transition | None:
        return jax.vmap(self.world.transition)(bins) if self.step is None else None

    def absorb(self, shared: Any, state: State, outcome: Outcome) -> tuple[State, Array]:
        step, n = self.step or shared, len(state.mean)
        motion = Motion.of(step, n)

        def one(state: State, currents: Any) -> tuple[State, Array]:
            mean, covariance, energy = state
            kept, change = motion.keep * mean, motion.change @ mean + motion.drive
            if not currents:
                turn = NearIdentity(motion.change, motion.keep).whole
                covariance = turn @ covariance @ turn.T + step.covariance[:n, :n]
                return State(kept + change, covariance, energy), jnp.zeros_like(energy)
            currents, (covariance, gain) = jnp.stack(currents), update(covariance, step)
            white = gain.whitening @ (currents - motion.offset - motion.signal @ mean)
            mean, energy = kept + (change + gain.gain @ white), energy + currents @ currents / 2
            return State(mean, covariance, energy), gain.log_density[0] - white @ white / 2

        return jax.vmap(one, -1, -1)(state, outcome.currents)

    def draw(self, shared: Any, state: State, noise: Noise) -> Outcome:
        step = self.step or shared
        motion = Motion.of(step, len(state.mean))

        def one(state: State, normals: Any) -> Array:
            spread = update(state.covariance, step)[1].spread
            return motion.signal @ state.mean + motion.offset + spread @ jnp.stack(normals)

        return Outcome(tuple(jax.vmap(one, -1, -1)(state, noise.normals)), ())

    def settle(self, state: State) -> tuple[State, Array]:
        return state._replace(energy=state.energy * 0), state.energy

    def _moments(self, state: State, edge: Array) -> GaussianState:
        return GaussianState(state.mean.T, jnp.moveaxis(state.covariance, -1, 0))
