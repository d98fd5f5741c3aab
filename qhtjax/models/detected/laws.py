"""What one bin does to a detector's variables z, and to its outputs `r = dY/√dt`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.detected.chain import Chain
from qhtjax.models.gaussian.binning import Transition, transition
from qhtjax.models.gaussian.system import LinearSystem

_DOUBLINGS = 14
_LEAST_CHANCE = 1e-17  # whose inverse square still fits float32


class Law(NamedTuple):
    """`(r, z') = carry·z + pulse·s + noise of this covariance`, for a steady signal `s/√dt`.

    Attributes:
        parts: The matrices on `(r, z)` of ever longer parts of the bin, up to a half.
        first_pulse: The `pulse` of the shortest.
    """

    carry: Array
    pulse: Array
    covariance: Array
    parts: Array
    first_pulse: Array

    @classmethod
    def of(cls, chain: Chain, dt: Array) -> "Law":
        k, n = chain.output.shape
        zero, none = jnp.zeros((k, k), dt.dtype), jnp.zeros(k, dt.dtype)
        steady = LinearSystem(zero, zero, jnp.diag(none + dt**-0.5), zero, none, none)
        first = transition(chain.after(steady), dt, 2.0**-_DOUBLINGS, chain.floor)

        def double(step: Transition, _: None) -> tuple[Transition, Array]:
            return step.then(step), step.mean.whole

        whole, parts = jax.lax.scan(double, first, length=_DOUBLINGS)
        kept = np.roll(np.arange(k, n + 2 * k, dtype=np.int32), k)  # from (s, z, r, 1)
        mean, parts = whole.mean.whole[kept], parts[:, kept]
        covariance = whole.covariance[kept][:, kept]
        return cls(mean[:, k : k + n], mean[:, :k], covariance, parts[:, :, kept], parts[0, :, :k])


class Forgetting(NamedTuple):
    """How a detector's Kalman filter forgets a change of the signal.

    Attributes:
        memory: About how many bins it takes.
        drift: The largest squared signal-to-noise ratio of its transient after a jump.
    """

    memory: Array
    drift: Array

    @classmethod
    def of(cls, law: Law, jumps: Array) -> "Forgetting":
        """Found by doubling the filter's steps, for `(currents, jumps)` changes of the signal."""
        k, n, carry, noise = law.pulse.shape[1], law.carry.shape[1], law.carry, law.covariance
        seen = jnp.linalg.solve(noise[:k, :k], carry[:k])
        unseen = noise[k:, k:] - noise[k:, :k] @ jnp.linalg.solve(noise[:k, :k], noise[:k, k:])
        one = jnp.eye(n, dtype=carry.dtype)

        def double(span: tuple, _: None) -> tuple[tuple, Array]:
            keep, information, covariance = span
            inverse = jnp.linalg.inv(one + covariance @ information)
            information += keep.T @ information @ inverse @ keep
            covariance += keep @ inverse @ covariance @ keep.T
            return (keep @ inverse @ keep, information, covariance), jnp.linalg.norm(keep)

        first = carry[k:] - noise[k:, :k] @ seen, carry[:k].T @ seen, unseen
        (_, information, covariance), kept = jax.lax.scan(double, first, length=24)
        kept = jnp.minimum(jnp.nan_to_num(kept), 1)

        joint = carry @ covariance @ carry.T + noise
        gain = jnp.linalg.solve(joint[:k, :k], joint[:k, k:]).T
        pushed = (law.pulse[k:] - gain @ law.pulse[:k]) @ jumps
        shifts = jnp.linalg.solve(one - carry[k:] + gain @ carry[:k], pushed)
        visible = jnp.linalg.solve(one + information @ covariance, information)
        drift = (shifts * (visible @ shifts)).sum(0).max()
        return cls(kept @ 2 ** np.arange(len(kept), dtype=kept.dtype), drift)


class Passages(NamedTuple):
    """A Markov chain's ways through a bin. The last two axes are `[to, from]`.

    Attributes:
        mean: Of what its signal adds to `(r, z')`, over all paths between the two states.
        spread: The covariance of that.
    """

    chances: Array
    mean: Array
    spread: Array

    @classmethod
    def of(cls, law: Law, rates: Array, signals: Array) -> "Passages":
        """`rates[from, to]` and `signals[state, current]` are in the units of one bin."""
        stays = jnp.eye(len(rates), dtype=rates.dtype)

        def conserved(chances: Array) -> Array:  # rounding a chance near 1 would lose the jumps
            moves = chances * (1 - stays)
            return moves + jnp.diag(1 - moves.sum(0))

        def double(half: Passages, part: Array) -> tuple[Passages, None]:
            # The last three axes are [to, middle, from].
            ways = half.chances[:, :, None] * half.chances[None]
            ends = stays[:, :, None] + stays[None]  # the way taken as a rate of zero starts to grow
            shares = jnp.where(ways.sum(1, keepdims=True) > _LEAST_CHANCE, ways, ends)
            shares = shares / shares.sum(1, keepdims=True)
            each = half.mean[..., None] + jnp.tensordot(part, half.mean, 1)[:, None]
            mean = (shares[None] * each).sum(2)
            apart = each - mean[:, :, None]
            earlier = jnp.einsum("ij,jkab,lk->ilab", part, half.spread, part)
            spreads = half.spread[..., None] + earlier[:, :, None] + apart[:, None] * apart[None]
            return cls(conserved(ways.sum(1)), mean, (shares[None, None] * spreads).sum(3)), None

        change = (rates.T - jnp.diag(rates.sum(1))) * 2.0**-_DOUBLINGS
        each = law.first_pulse @ signals.T
        mean = (each[:, :, None] + each[:, None]) / 2
        spread = jnp.zeros((len(mean), *mean.shape), mean.dtype)
        first = cls(conserved(change + change @ change / 2), mean, spread)
        return jax.lax.scan(double, first, law.parts)[0]


def root(covariance: Array) -> Array:
    """Cholesky's factor on the first two axes, of a matrix that rounding may have made singular."""
    matrices = jnp.moveaxis(covariance, (0, 1), (-2, -1))
    margin = 1 + 4 * jnp.finfo(matrices.dtype).eps * np.eye(len(covariance), dtype=matrices.dtype)
    roots = jnp.linalg.cholesky(matrices * jnp.broadcast_to(margin, matrices.shape))
    return jnp.moveaxis(roots, (-2, -1), (0, 1))
