"""A Markov chain behind a detector: a Gaussian for the detector's variables, for each state.

Given the chain's path, a Kalman filter would be exact. Each bin branches every Gaussian into every
state, and merges the branches that reach one state (Kim's filter). Higher orders keep apart those
that differed at some earlier checkpoints. Which ones merge never depends on the record, since that
would make the likelihood too rough to differentiate.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.models.detected.chain import Chain
from qhtjax.models.detected.checkpoints import Checkpoints
from qhtjax.models.detected.laws import Law, Passages, root
from qhtjax.models.detected.normal import Normal
from qhtjax.models.detected.stepper import AbstractDetectedStepper, State
from qhtjax.models.interface import NoiseShape
from qhtjax.models.linear_form import AbstractLinearForm
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.classical.emission import choose_node
from qhtjax.status import Status, flag

_REACH = 40.0  # nats: a chance below this is none
_MOST_BLUR = 0.1  # the variance from jumps there and back within a bin, relative to its noise


class Belief(NamedTuple):
    """Gaussian `[history, state]` has the probability `masses·exp(depths)`.

    A history lists the states at the checkpoints as digits.
    """

    detector: Normal
    masses: Array
    depths: Array

    @classmethod
    def blank(cls, variables: int, order: int, states: int, dtype: Any) -> "Belief":
        shape = states ** (order - 1), states
        mean, roots, zero = (jnp.zeros((variables,) * rank + shape, dtype) for rank in (1, 2, 0))
        return cls(Normal(mean, roots), zero, zero)

    @property
    def probabilities(self) -> Array:
        return self.masses * jnp.exp(jnp.minimum(self.depths, _REACH))


class Tables(NamedTuple):
    """`added` is what each passage `[from, to]` adds to `(r, z')`."""

    carry: Array
    chances: Array
    added: Normal
    first: Normal
    checkpoints: Checkpoints | None
    status: Array


def tabulate(
    chain: Chain, rates: Array, signals: Array, dt: Array, settled: bool, order: int
) -> Tables:
    law, k = Law.of(chain, dt), signals.shape[1]
    passages = Passages.of(law, rates * dt, signals * jnp.sqrt(dt))
    chances, mean, spread = (x.swapaxes(-1, -2) for x in passages)
    blur = jnp.einsum("iiaa->ai", spread[:k, :k]) / jnp.diagonal(law.covariance)[None, :k]
    return Tables(
        carry=law.carry,
        chances=chances,
        added=Normal(mean, root(law.covariance[:, :, None, None] + spread)),
        first=Normal(chain.response @ signals.T * int(settled), root(chain.covariance)),
        checkpoints=Checkpoints.of(law, len(rates), order - 1) if order > 1 else None,
        status=flag(Status.COARSE_FOR_DETECTOR, ~(blur <= _MOST_BLUR).all()),
    )


class JumpStepper(AbstractDetectedStepper):
    """Branches lie along the axes `[history, from, to, lane]`."""

    form: AbstractLinearForm
    chain: Chain
    tables: Tables
    first_bin: Array
    status: Any
    order: int = eqx.field(static=True)

    @property
    def histories(self) -> int:
        return len(self.tables.chances) ** (self.order - 1)

    @property
    def noise_shape(self) -> NoiseShape:
        return NoiseShape(len(self.chain.floor), 1, 1)

    @property
    def footprint(self) -> int:
        return 2 * self.tables.added.root.size * self.histories

    def first_belief(self, lanes: int) -> Belief:
        initial, (mean, roots) = self.form.stepper.initial, self.tables.first
        shape = self.histories, len(initial), lanes
        first = mean[:, None, :, None], roots[:, :, None, None, None]
        detector = Normal(*(jnp.broadcast_to(x, x.shape[:-3] + shape) for x in first))
        sizes = jax.lax.stop_gradient(jnp.where(initial > 0, initial, 1))
        weights = initial / sizes, jnp.log(sizes / self.histories)
        return Belief(detector, *(jnp.broadcast_to(x[:, None], shape) for x in weights))

    def means(self, belief: Belief) -> tuple[Array, Array]:
        weights = belief.probabilities
        return weights.sum(0), (weights[None] * belief.detector.mean).sum((1, 2))

    def blind(self) -> "JumpStepper":
        k, tables = len(self.chain.floor), self.tables
        tables = tables._replace(carry=tables.carry[k:], added=tables.added.without(k))
        return dataclasses.replace(self, tables=tables)

    def prepare(self, bins: Array) -> tuple:
        checkpoints = self.tables.checkpoints
        return None, checkpoints and checkpoints.replaced(self.first_bin + bins)

    def _branches(self, belief: Belief) -> Normal:
        before = jax.tree.map(lambda x: x[..., None, :], belief.detector)
        added = jax.tree.map(lambda x: x[..., None, :, :, None], self.tables.added)
        return before.through(self.tables.carry, added)

    def _grouped(self, branches: Array, replaced: Array) -> Array:
        """`[history, from, to, lane]` to `[forgotten state, new history, to, lane]`."""
        if self.tables.checkpoints is None:
            return branches.swapaxes(-4, -3)
        flat = branches.reshape(
            *branches.shape[:-4], self.histories * branches.shape[-2], *branches.shape[-2:]
        )
        return flat[..., self.tables.checkpoints.groups[replaced], :, :]

    def draw(self, shared: Any, state: State, noise: Noise) -> Outcome:
        weights = state.belief.probabilities[:, :, None] * self.tables.chances[None, :, :, None]
        chosen = choose_node(weights.reshape(-1, weights.shape[-1]), noise.uniforms[0])
        each = self._branches(state.belief).draw(jnp.stack(noise.normals)[:, None, None, None])
        each = each.reshape(len(each), -1, len(chosen))
        return Outcome(tuple(jnp.take_along_axis(each, chosen[None, None], 1)[:, 0]), ())

    def update(self, shared: Any, belief: Belief, currents: Array) -> tuple[Belief, Array]:
        branches, _, logs = self._branches(belief).given(currents[:, None, None, None])
        priors = belief.masses[:, :, None] * self.tables.chances[None, :, :, None]
        parts = branches, priors, logs + belief.depths[:, :, None]
        branches, priors, logs = jax.tree.map(lambda x: self._grouped(x, shared), parts)

        # Priors stay outside the logs, so that a rate of zero has its derivative. For that, a
        # Gaussian that nothing reaches follows what would reach it.
        reached = (priors > math.exp(-_REACH)).any(0)
        feeding = jnp.where(reached[None], priors, 1)
        depths = jax.nn.logsumexp(
            jax.lax.stop_gradient(logs) + jnp.log(jax.lax.stop_gradient(feeding)), 0
        )
        log = jnp.where(reached, depths, -jnp.inf).max((0, 1))
        factors = jnp.exp(jnp.minimum(logs - depths[None], _REACH))
        shares = feeding * factors
        detector = branches.merged(shares / shares.sum(0, keepdims=True))

        after = Belief(detector, (priors * factors).sum(0), depths - log[None, None])
        total = jnp.log(after.probabilities.sum((0, 1)))
        return after._replace(depths=after.depths - total[None, None]), log + total
