"""The part of the Kalman filter that no record affects, which a whole batch shares."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.models.gaussian.binning import Transition
from qhtjax.solvers.near_identity import NearIdentity
from qhtjax.solvers.rows import Matrix


class Motion(NamedTuple):
    """Over one bin, `x ↦ keep·x + change·x + drive`; the currents' mean is `signal·x + offset`."""

    change: Any
    keep: Any
    drive: Any
    signal: Any
    offset: Any

    @classmethod
    def of(cls, step: Transition, n: int) -> "Motion":
        entries = step.mean.entries
        return cls(
            entries[:n, :n],
            step.mean.keep[:n],
            entries[:n, -1],
            entries[n:-1, :n],
            entries[n:-1, -1],
        )

    def as_matrices(self) -> tuple[Matrix, Matrix, Any, Any]:
        return Matrix(self.change, self.keep), Matrix(self.signal), self.drive, self.offset

    @staticmethod
    def shapes(n: int, k: int) -> list[tuple[int, ...]]:
        return [(n, n), (n,), (n,), (k, n), (k,)]


class Gain(NamedTuple):
    """The innovation has the covariance `spread·spreadᵀ`. Once whitened, it moves x by `gain`."""

    gain: Any
    spread: Any
    whitening: Any
    log_density: Any  # ln det(whitening), with shape (1,)

    @staticmethod
    def shapes(n: int, k: int) -> list[tuple[int, ...]]:
        return [(n, k), (k, k), (k, k), (1,)]


def to_row(*parts: Any) -> Array:
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(parts)])


def from_row(row: Any, shapes: list[tuple[int, ...]]) -> list[Any]:
    """Undo `to_row`, with slices only, so that `row` may also be a NumPy array of scalars."""
    parts, start = [], 0
    for shape in shapes:
        parts.append(row[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return parts


def update(covariance: Array, step: Transition) -> tuple[Array, Gain]:
    """The covariance after one bin, and that bin's gain.

    Joseph's form is a sum of positive terms, so an error in the gain cannot make it indefinite.
    """
    n = len(covariance)
    motion, noise = Motion.of(step, n), step.covariance[:-1, :-1]
    seen = covariance @ motion.signal.T
    innovation = motion.signal @ seen + noise[n:, n:]
    if len(innovation) == 1:  # spares a call to LAPACK in every bin
        spread = jnp.sqrt(innovation)
        whitening = 1 / spread
    else:
        spread = jnp.linalg.cholesky(innovation)
        one = jnp.eye(len(spread), dtype=spread.dtype)
        whitening = jax.scipy.linalg.solve_triangular(spread, one, lower=True)
    gain = (motion.change @ seen + motion.keep[:, None] * seen + noise[:n, n:]) @ whitening.T
    kalman = gain @ whitening
    closed = NearIdentity(motion.change - kalman @ motion.signal, motion.keep).whole
    residual = jnp.concatenate([jnp.eye(n, dtype=kalman.dtype), -kalman], 1)
    after = closed @ covariance @ closed.T + residual @ noise @ residual.T
    log_density = jnp.log(jnp.diagonal(whitening)).sum(keepdims=True)
    return (after + after.T) / 2, Gain(gain, spread, whitening, log_density)
