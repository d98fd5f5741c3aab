"""The likelihood of what is still to come, as a Gaussian function of a linear system's state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.models.gaussian.binning import Transition
from qhtjax.models.gaussian.gains import Motion
from qhtjax.models.gaussian.kalman_bucy import GaussianState


class GaussianEffect(NamedTuple):
    """`E(x) = exp(information·x - xᵀ·precision·x/2)`, with shapes `(..., n)` and `(..., n, n)`.

    The precision is singular where nothing is known. Here, the first axis of `information` is
    over members, which share one `precision`.
    """

    information: Array
    precision: Array


def blur(effect: GaussianEffect, covariance: Array) -> tuple[GaussianEffect, Array]:
    """The mean of `E(x + noise)` for noise of that covariance, and the log of a factor on it."""
    information, precision = effect
    n = len(precision)
    factors = jax.scipy.linalg.lu_factor(jnp.eye(n, dtype=precision.dtype) + precision @ covariance)
    both = jax.scipy.linalg.lu_solve(factors, jnp.concatenate([precision, information.T], 1))
    blurred = GaussianEffect(both[:, n:].T, (both[:, :n] + both[:, :n].T) / 2)
    log_determinant = jnp.log(jnp.abs(jnp.diagonal(factors[0]))).sum()
    return blurred, ((information @ covariance * blurred.information).sum(1) - log_determinant) / 2


def shift(effect: GaussianEffect, offsets: Array) -> tuple[GaussianEffect, Array]:
    """`E(x + offsets)`, and the log of a factor on it."""
    pull = offsets @ effect.precision
    log = ((effect.information - pull / 2) * offsets).sum(1)
    return GaussianEffect(effect.information - pull, effect.precision), log


def log_overlap(state: GaussianState, effect: GaussianEffect) -> Array:
    """The log of the mean of the effect in a state."""
    centred, first = shift(effect, state.mean)
    return first + blur(centred, state.covariance)[1]


class Decoupled(NamedTuple):
    """A bin whose process noise is split into what its currents reveal, and the rest."""

    motion: Motion
    whitening: Array  # of the currents' noise
    gain: Array  # from that noise, whitened, to the state
    rest: Array

    @classmethod
    def of(cls, step: Transition, n: int) -> "Decoupled":
        noise = step.covariance[:-1, :-1]
        spread = jnp.linalg.cholesky(noise[n:, n:])
        one = jnp.eye(len(spread), dtype=spread.dtype)
        whitening = jax.scipy.linalg.solve_triangular(spread, one, lower=True)
        gain = noise[:n, n:] @ whitening.T
        return cls(Motion.of(step, n), whitening, gain, noise[:n, :n] - gain @ gain.T)


def step_back(
    effect: GaussianEffect, bin: Decoupled, currents: Array
) -> tuple[GaussianEffect, Array]:
    """The effect before a bin with the `(members, k)` currents dY/√dt, and the log of a factor."""
    motion = bin.motion
    white, signal = (
        (currents - motion.offset[None]) @ bin.whitening.T,
        bin.whitening @ motion.signal,
    )
    effect, first = blur(effect, bin.rest)
    effect, second = shift(effect, motion.drive[None] + white @ bin.gain.T)
    change = motion.change - bin.gain @ signal

    def pull(values: Array) -> Array:
        return values @ change + values * motion.keep[None]

    precision = pull(pull(effect.precision).T) + signal.T @ signal
    misfit = ((white - currents) * (white + currents)).sum(1) / 2
    log = first + second - misfit + jnp.log(jnp.diagonal(bin.whitening)).sum()
    return GaussianEffect(pull(effect.information) + white @ signal, precision), log


def condition(filtered: GaussianState, effect: GaussianEffect, true: Array) -> GaussianState:
    """The smoothed state, where one who knew everything would be left with the covariance `true`.

    The true mean has the covariance `V - true` given the past, and Bayes's rule applies to it.
    A classical state can be known exactly, so there `true` is zero.
    """
    effect = blur(shift(effect, filtered.mean)[0], true)[0]
    spread = filtered.covariance - true
    one = jnp.eye(len(spread), dtype=spread.dtype)
    left = jnp.linalg.solve(one + spread @ effect.precision, spread)
    left = (left + left.T) / 2
    return GaussianState(filtered.mean + effect.information @ left, true + left)
