"""The motion of a hidden process, and the maps that carry its probabilities through a bin."""

import abc
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers.near_identity import NearIdentity, exponential
from qhtjax.solvers.rows import Matrix, Rows


class AbstractMotion(eqx.Module):
    """The generator of a forward Kolmogorov equation. Its leaves are all rates."""

    @abc.abstractmethod
    def __call__(self, state: Array) -> Array:
        """The rate of change of `(states, lanes)` probabilities."""

    @property
    @abc.abstractmethod
    def matrix(self) -> Array:
        """The same as a matrix `[to, from]`."""

    @property
    @abc.abstractmethod
    def norm(self) -> Array:
        """About the largest size of an eigenvalue."""

    def per_step(self, step: Any) -> Self:
        """The same motion with `step` as its unit of time."""
        return jax.tree.map(lambda rate: rate * jnp.asarray(step, rate.dtype), self)


class Jumps(AbstractMotion):
    """A Markov chain with `rates[from, to]`, whose diagonal is zero."""

    rates: Array

    def __call__(self, state: Array) -> Array:
        return self.matrix @ state

    @property
    def matrix(self) -> Array:
        return self.rates.T - jnp.diag(self.rates.sum(1))

    @property
    def norm(self) -> Array:
        return 2 * self.rates.sum(1).max()


class AbstractTransport(eqx.Module):
    """The exponential of a motion."""

    @abc.abstractmethod
    def enter(self, state: Rows) -> Rows:
        """From the start of a bin to its middle."""

    @abc.abstractmethod
    def leave(self, state: Rows) -> Rows:
        """From the middle of a bin to its end."""

    def cross(self, state: Rows) -> Rows:
        """From the middle of a bin to that of the next."""
        return self.enter(self.leave(state))


class Tabulated(AbstractTransport):
    half: Matrix
    whole: Matrix

    @classmethod
    def of(cls, generator: Array) -> "Tabulated":
        half = _conserving(exponential(generator / 2))
        return cls(half.as_matrix(), _conserving(half @ half).as_matrix())

    def enter(self, state: Rows) -> Rows:
        return self.half(state)

    leave = enter

    def cross(self, state: Rows) -> Rows:
        return self.whole(state)


def _conserving(step: NearIdentity) -> NearIdentity:
    """Undo the loss of probability to rounding, which each squaring of a stiff step doubles."""
    excess = jax.lax.stop_gradient(step.entries.sum(0) + (step.keep - 1))
    largest = step.whole.argmax(0), jnp.arange(len(excess))
    return NearIdentity(step.entries.at[largest].add(-excess), step.keep)
