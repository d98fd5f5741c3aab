"""One population of weighted true-state trajectories, given an observed record.

A particle is a lane of the stepper of a completed model. In each bin a guide proposes the
unobserved outcome, the stepper absorbs it together with the observed one, and the particle's weight
gains the ratio of the likelihood to the proposal's density. Any guide gives the right limit.
"""

import abc
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.loop import LogSum, Schedule
from qhtjax.engine.noise import Count, block_noise, trajectory_keys
from qhtjax.engine.resampling import normalise, systematic
from qhtjax.inference.unobserved.orders import absorb_in_any_order
from qhtjax.models.interface import AbstractStepper, NoiseShape
from qhtjax.solvers.bin_map import Noise, Outcome

_BLOCK = 16  # bins whose noise is drawn together
_RESAMPLE_BELOW = 0.6  # the effective share of the particles


class AbstractGuide(eqx.Module):
    """What the particles of one record are for: how they move, what counts, and what is kept."""

    @property
    @abc.abstractmethod
    def stepper(self) -> AbstractStepper: ...

    @property
    @abc.abstractmethod
    def noise_shape(self) -> NoiseShape: ...

    @abc.abstractmethod
    def start(self, lanes: int, key: Array) -> Any:
        """Equally weighted states of the stepper."""

    @abc.abstractmethod
    def propose(self, shared: Any, state: Any, bin: Array, noise: Noise) -> tuple[Outcome, Array]:
        """The whole outcome of `bin`, and the log of the density that it was drawn from."""

    @abc.abstractmethod
    def look_ahead(self, state: Any, edge: Array) -> tuple[Any, Any, Array]:
        """`state`, perhaps rescaled, the log of that scale, and how well it fits the future."""

    @abc.abstractmethod
    def tally(self, state: Any, weights: Array, edge: Array) -> Any:
        """Means over the particles, whose `weights` sum to 1."""

    def finish(self, tallies: Any) -> Any:
        """What is left to do to the tallies of all saved edges, along a first axis."""
        return tallies

    def review(self, state: Any, weights: Array) -> Array:
        """The `Status` that the stepper gives the final particles."""
        return jnp.where(weights > 0, self.stepper.review(state, False), 0).max()


class History(NamedTuple):
    """A population at the saved edges.

    Attributes:
        log_mass: The log of the mean weight.
        concentration: The largest `Σw²` since the edge before: one over the effective number of
            particles. It is 1 once all have died.
    """

    tallies: Any
    log_mass: LogSum
    concentration: Array


class _Cloud(NamedTuple):
    state: Any
    logs: Array  # a particle stands for `state·exp(logs + log_mass)`
    log_mass: LogSum


def run_population(
    guide: AbstractGuide, schedule: Schedule, lanes: int, key: Array
) -> tuple[History, Array]:
    """Run `lanes` particles through all bins. Also returns the stepper's `Status`."""
    stepper, dtype = guide.stepper, guide.stepper.dtype
    start_key, noise_key, order_key, resampling_key = jax.random.split(key, 4)
    words = trajectory_keys(noise_key, 0, Count.of(0).plus(jnp.arange(lanes, dtype=np.uint32)))
    block = min(_BLOCK, stepper.longest_block)

    def weigh(cloud: _Cloud, edge: Array) -> tuple[_Cloud, Array, Array]:
        state, scale, heights = guide.look_ahead(cloud.state, edge)
        logs = cloud.logs + scale
        weights, total = normalise(jnp.where(heights > 0, logs + jnp.log(heights), -jnp.inf))
        shift = total - math.log(lanes)
        logs -= jnp.where(shift > -jnp.inf, shift, 0)
        return _Cloud(state, logs, cloud.log_mass.plus(shift)), weights, heights

    def run_bin(bin: Array, shared: Any, noise: Noise, cloud: _Cloud, history: History) -> Any:
        outcome, density = guide.propose(shared, cloud.state, bin, noise)
        order = jax.random.fold_in(order_key, bin)
        state, log = absorb_in_any_order(stepper, shared, cloud.state, outcome, order)
        edge = bin + 1
        cloud, weights, heights = weigh(
            _Cloud(state, cloud.logs + log - density, cloud.log_mass), edge
        )
        squares = (weights * weights).sum()
        slot = bin // schedule.save_every + 1
        worst = jnp.maximum(history.concentration[slot], jnp.where(squares > 0, squares, 1))
        saved = History(tally(cloud.state, weights, edge), cloud.log_mass, worst)
        history = jax.tree.map(lambda all, one: all.at[slot].set(one), history, saved)

        def resample(cloud: _Cloud) -> _Cloud:
            chosen = systematic(weights, jax.random.fold_in(resampling_key, bin))
            state = jax.tree.map(lambda leaf: leaf[..., chosen], cloud.state)
            return _Cloud(state, -jnp.log(heights[chosen]), cloud.log_mass)

        uneven = squares * lanes * _RESAMPLE_BELOW > 1
        return jax.lax.cond(uneven, resample, lambda same: same, cloud), history

    def tally(state: Any, weights: Array, edge: Array) -> Any:
        if schedule.save_every == 1:
            return guide.tally(state, weights, edge)
        saved = (edge % schedule.save_every == 0) | (edge == schedule.bins)
        return jax.lax.cond(saved, lambda: guide.tally(state, weights, edge), lambda: first.tallies)

    def run_block(index: Array, carry: tuple[_Cloud, History]) -> tuple[_Cloud, History]:
        bin = index * block
        bins = jnp.minimum(bin + jnp.arange(block, dtype=jnp.int32), schedule.bins - 1)
        noise = block_noise(words, bin, block, block % 2 == 0, guide.noise_shape, dtype)
        inputs = stepper.prepare(bins), noise

        def step(offset: Array, carry: Any) -> Any:
            shared, noise = jax.tree.map(lambda leaf: leaf[offset], inputs)
            return run_bin(bin + offset, shared, noise, *carry)

        count = jnp.minimum(block, schedule.bins - bin)
        cloud, history = jax.lax.fori_loop(np.int32(0), count, step, carry)
        state, log = stepper.settle(cloud.state)
        return _Cloud(state, cloud.logs + log, cloud.log_mass), history

    zero, edge = jnp.zeros((), dtype), jnp.zeros((), jnp.int32)
    cloud = _Cloud(guide.start(lanes, start_key), jnp.zeros(lanes, dtype), LogSum(zero, zero))
    cloud, weights, _ = weigh(cloud, edge)
    first = History(guide.tally(cloud.state, weights, edge), cloud.log_mass, zero)
    history = jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, (schedule.segments + 1, *leaf.shape)), first
    )
    blocks = np.int32(math.ceil(schedule.bins / block))
    cloud, history = jax.lax.fori_loop(np.int32(0), blocks, run_block, (cloud, history))
    cloud, weights, _ = weigh(cloud, jnp.int32(schedule.bins))
    history = history._replace(tallies=guide.finish(history.tallies))
    return history, guide.review(cloud.state, weights)
