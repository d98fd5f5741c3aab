"""A Markov chain behind a detector: a Gaussian for the detector's variables, for each state.

Given the chain's path, a Kalman filter would be exact. Each bin branches every Gaussian into every
state, and merges the branches that reach one state (Kim's filter), unless their last jumps lie far
apart in time. Higher orders also keep apart those that differed at some earlier checkpoints. Which
ones merge never depends on the record, since that would make the likelihood too rough to
differentiate.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.detected.ages import LONG_AGO, MOST_AGES, grow_older
from qhtjax.models.detected.chain import Chain
from qhtjax.models.detected.checkpoints import Checkpoints
from qhtjax.models.detected.laws import Forgetting, Law, Passages, root
from qhtjax.models.detected.normal import Normal
from qhtjax.models.detected.stepper import AbstractDetectedStepper, State
from qhtjax.models.interface import NoiseShape
from qhtjax.models.linear_form import AbstractLinearForm
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.classical.emission import Emission, choose_node
from qhtjax.solvers.classical.offset import common_offsets
from qhtjax.solvers.coordinates import NO_WEIGHT
from qhtjax.status import Status, flag

_REACH = 40.0  # nats: a chance below this is none
_MOST_BLUR = 0.1  # the variance from jumps there and back within a bin, relative to its noise


class Parts(NamedTuple):
    """Gaussians, each of which has the probability `masses·exp(depths)`."""

    detector: Normal
    masses: Array
    depths: Array

    @property
    def probabilities(self) -> Array:
        return self.masses * jnp.exp(jnp.minimum(self.depths, _REACH))

    def each(self, function: Any, *others: "Parts") -> "Parts":
        return jax.tree.map(function, self, *others)

    def moved(self, shift: Array) -> "Parts":
        mean = self.detector.mean + shift[:, None, None, None, None]
        return self._replace(detector=self.detector._replace(mean=mean))

    def only(self, allowed: Any) -> "Parts":
        masses, depths = jnp.where(allowed, self.masses, 0), self.depths
        return Parts(self.detector, masses, jnp.where(allowed, depths, NO_WEIGHT))

    def merged(self) -> "Parts":
        """Along their first axis.

        Masses stay outside the logs, so that a rate of zero has its derivative. For that, a
        Gaussian that nothing reaches follows what would reach it.
        """
        axes = self.masses.shape[1:]
        flat = self.each(lambda x: _reshaped(x, len(axes), (-1,)))
        return flat._merged().each(lambda x: _reshaped(x, 1, axes))

    def _merged(self) -> "Parts":
        reached = (self.masses > math.exp(-_REACH)).any(0)
        feeding, logs = jnp.where(reached[None], self.masses, 1), self.depths
        depths = jax.nn.logsumexp(
            jax.lax.stop_gradient(logs) + jnp.log(jax.lax.stop_gradient(feeding)), 0
        )
        factors = jnp.exp(jnp.minimum(logs - depths[None], _REACH))
        shares = feeding * factors
        detector = self.detector.merged(shares / shares.sum(0, keepdims=True))
        return Parts(detector, (self.masses * factors).sum(0), depths)


def _reshaped(values: Array, axes: int, shape: tuple[int, ...]) -> Array:
    """`values` with `shape` in place of its last `axes`.

    Sums need few axes: on a CPU, JAX 0.10 is wrong on arrays that have 8, and `vmap` adds some.
    """
    known = math.prod(size for size in shape if size > 0)
    rest = math.prod(values.shape[-axes:]) // known
    return values.reshape(*values.shape[:-axes], *(size if size > 0 else rest for size in shape))


class Belief(NamedTuple):
    """`parts` has the axes `[age, history, state, lane]`, and `ages` is for `grow_older`.

    A history lists the states at the checkpoints as digits.
    """

    parts: Parts
    ages: Array

    @classmethod
    def blank(cls, variables: int, order: int, states: int, dtype: Any) -> "Belief":
        """In the form of `portable`."""
        shape = MOST_AGES, states ** (order - 1), states
        mean, zero = (jnp.zeros((variables,) * rank + shape, dtype) for rank in (1, 0))
        roots = jnp.eye(variables, dtype=dtype)[..., None, None, None] + mean[None]
        return cls(Parts(Normal(mean, roots), zero, zero), jnp.zeros(MOST_AGES, dtype))


class Tables(NamedTuple):
    """`added` is what each passage `[from, to]` adds to `(r, z')`.

    The filter follows r and z less their `steady` response to any large offset of the signals.
    """

    carry: Array
    chances: Array
    added: Normal
    first: Normal
    steady: tuple[Array, Array]
    forgetting: Forgetting
    checkpoints: Checkpoints | None
    status: Array


def tabulate(
    chain: Chain, rates: Array, signals: Array, dt: Array, settled: bool, order: int
) -> Tables:
    law, k = Law.of(chain, dt), signals.shape[1]
    scaled = signals * jnp.sqrt(dt)
    offsets = common_offsets(Emission(scaled, scaled[:, :0])) / jnp.sqrt(dt)
    signals, rest = signals - offsets[None], chain.response @ offsets
    first = chain.response @ signals.T if settled else jnp.tile(-rest[:, None], len(rates))
    passages = Passages.of(law, rates * dt, signals * jnp.sqrt(dt))
    chances, mean, spread = (x.swapaxes(-1, -2) for x in passages)
    blur = jnp.einsum("iiaa->ai", spread[:k, :k]) / jnp.diagonal(law.covariance)[None, :k]
    jumps = jnp.where((rates > 0)[None], signals.T[:, :, None] - signals.T[:, None], 0) * dt**0.5
    forgetting = Forgetting.of(*jax.lax.stop_gradient((law, jumps.reshape(k, -1))))
    memory = forgetting.memory
    return Tables(
        carry=law.carry,
        chances=chances,
        added=Normal(mean, root(law.covariance[:, :, None, None] + spread)),
        first=Normal(first, root(chain.covariance)),
        steady=((chain.output @ rest + chain.direct @ offsets) * jnp.sqrt(dt), rest),
        # In whole octaves, so that a small change of a setting seldom changes what merges.
        forgetting=forgetting._replace(memory=2 ** jnp.round(jnp.log2(jnp.maximum(memory, 1)))),
        checkpoints=Checkpoints.of(memory, len(rates), order - 1) if order > 1 else None,
        status=flag(Status.COARSE_FOR_DETECTOR, ~(blur <= _MOST_BLUR).all()),
    )


class JumpStepper(AbstractDetectedStepper):
    """Branches lie along the axes `[age, history, from, to, lane]`."""

    form: AbstractLinearForm
    chain: Chain
    tables: Tables
    first_bin: Array
    status: Any
    order: int = eqx.field(static=True)
    ages: int = eqx.field(static=True)

    @property
    def histories(self) -> int:
        return len(self.tables.chances) ** (self.order - 1)

    @property
    def noise_shape(self) -> NoiseShape:
        return NoiseShape(len(self.chain.floor), 1, 1)

    @property
    def footprint(self) -> int:
        return 2 * self.tables.added.root.size * self.histories * self.ages

    def first_belief(self, lanes: int) -> Belief:
        initial, (mean, roots) = self.form.stepper.initial, self.tables.first
        shape = self.ages, self.histories, len(initial), lanes
        first = mean[:, None, None, :, None], roots[:, :, None, None, None, None]
        detector = Normal(*(jnp.broadcast_to(x, x.shape[:-4] + shape) for x in first))
        sizes = jax.lax.stop_gradient(jnp.where(initial > 0, initial, 1))
        weights = initial / sizes, jnp.log(sizes / (self.ages * self.histories))
        parts = Parts(detector, *(jnp.broadcast_to(x[:, None], shape) for x in weights))
        return Belief(parts, jnp.full((self.ages, lanes), LONG_AGO, self.dtype))

    def portable(self, belief: Belief) -> Belief:
        """Padded with old, empty spans, since another plan may keep more of them."""
        spans = np.arange(self.ages - MOST_AGES, self.ages, dtype=np.int32)
        parts = belief.parts.moved(self.tables.steady[1])
        parts = parts.each(lambda x: x[..., np.maximum(spans, 0), :, :, :])
        ages = jnp.where(spans[:, None] > 0, belief.ages[np.maximum(spans, 0)], LONG_AGO)
        return super().portable(Belief(parts.only(spans[:, None, None, None] >= 0), ages))

    def restore(self, belief: Belief) -> Belief:
        (parts, ages), cut = super().restore(belief), MOST_AGES - self.ages + 1
        parts = parts.moved(-self.tables.steady[1])
        oldest = parts.each(lambda x: x[..., :cut, :, :, :]).merged()
        parts = parts.each(
            lambda x, old: x[..., cut - 1 :, :, :, :].at[..., 0, :, :, :].set(old), oldest
        )
        return Belief(parts, ages[cut - 1 :])

    def means(self, belief: Belief) -> tuple[Array, Array]:
        weights = belief.parts.probabilities
        mean = (weights[None] * belief.parts.detector.mean).sum((1, 2, 3))
        return weights.sum((0, 1)), mean + self.tables.steady[1][:, None]

    def blind(self) -> "JumpStepper":
        k, tables = len(self.chain.floor), self.tables
        tables = tables._replace(carry=tables.carry[k:], added=tables.added.without(k))
        return dataclasses.replace(self, tables=tables)

    def prepare(self, bins: Array) -> tuple:
        checkpoints = self.tables.checkpoints
        return None, checkpoints and checkpoints.replaced(self.first_bin + bins)

    def _branches(self, belief: Belief) -> Normal:
        """With `[age, history, from]` as one axis."""
        lanes, states = belief.ages.shape[-1], np.arange(len(self.tables.chances), dtype=np.int32)
        origins = np.tile(states, self.ages * self.histories)
        before = jax.tree.map(lambda x: _reshaped(x, 4, (-1, 1, lanes)), belief.parts.detector)
        added = jax.tree.map(lambda x: x[..., origins, :, None], self.tables.added)
        return before.through(self.tables.carry, added)

    def _grouped(self, branches: Array, replaced: Array) -> Array:
        """`[age, history, from, to, lane]` to `[forgotten state, age, new history, to, lane]`."""
        if self.tables.checkpoints is None:
            return jnp.moveaxis(branches, -3, -5)
        flat = branches.reshape(
            *branches.shape[:-4], self.histories * branches.shape[-2], *branches.shape[-2:]
        )
        return flat[..., self.tables.checkpoints.groups[replaced], :, :].swapaxes(-4, -5)

    def draw(self, shared: Any, state: State, noise: Noise) -> Outcome:
        weights = state.belief.parts.probabilities[..., None, :] * self._chances
        chosen = choose_node(weights.reshape(-1, weights.shape[-1]), noise.uniforms[0])
        normals = jnp.stack(noise.normals)[:, None, None]
        each = self._branches(state.belief).draw(normals).reshape(len(normals), -1, len(chosen))
        currents = jnp.take_along_axis(each, chosen[None, None], 1)[:, 0]
        return Outcome(tuple(currents + self.tables.steady[0][:, None]), ())

    @property
    def _chances(self) -> Array:
        return self.tables.chances[None, None, :, :, None]

    def update(self, shared: Any, belief: Belief, currents: Array) -> tuple[Belief, Array]:
        (_, masses, depths), ages = belief
        currents -= self.tables.steady[0][: len(currents), None]
        detector, _, logs = self._branches(belief).given(currents[:, None, None])
        axes = *masses.shape[:-1], *masses.shape[-2:]
        detector, logs = jax.tree.map(lambda x: _reshaped(x, 3, axes), (detector, logs))
        branches = Parts(
            detector, masses[..., None, :] * self._chances, logs + depths[..., None, :]
        )
        branches = branches.each(lambda x: self._grouped(x, shared))
        parts, ages = (
            self._by_age(branches, ages, shared) if self.ages > 1 else (branches.merged(), ages)
        )

        log = jnp.where(parts.masses > math.exp(-_REACH), parts.depths, -jnp.inf).max((0, 1, 2))
        parts = parts._replace(depths=parts.depths - log[None, None, None])
        total = jnp.log(parts.probabilities.sum((0, 1, 2)))
        parts = parts._replace(depths=parts.depths - total[None, None, None])
        return Belief(parts, ages), log + total

    def _by_age(self, branches: Parts, ages: Array, replaced: Array) -> tuple[Parts, Array]:
        """Merge grouped `branches`: those that stay grow older, and those that jump start anew."""
        same = np.tile(np.eye(len(self.tables.chances), dtype=bool), (1, self.histories, 1, 1))
        stays = self._grouped(jnp.asarray(same[..., None]), replaced)
        jumps = branches.only(~stays).each(lambda x: x.reshape(*x.shape[:-5], -1, 1, *x.shape[-3:]))
        spans = (
            branches.only(stays).merged().each(lambda *x: jnp.concatenate(x, -4), jumps.merged())
        )
        pairs = spans.each(lambda x: jnp.stack([x[..., :-1, :, :, :], x[..., 1:, :, :, :]], -5))
        ages, holds = grow_older(ages, self.tables.forgetting.memory)
        return pairs.only(holds[:, :, None, None]).merged(), ages
