"""Matrices held as their difference from the identity, and their exponential and inverse root."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.linear.sparse import dagger, norm
from qhtjax.solvers.rows import Matrix, binary_exponent, power_of_two
from qhtjax.tracing import bounded_loop, once

T = TypeVar("T")

MAX_DOUBLINGS = 22
LARGEST_NORM = 2.0 ** (MAX_DOUBLINGS - 2)


class NearIdentity(eqx.Module):
    """The matrix `diag(keep) + entries`, where `keep` is 1 for diagonal elements near 1, else 0.

    The map of a short step is 1 plus something small. Rounding it as a whole would make the same
    error in every bin, and the total would grow as the step shrinks. Held apart, both the small
    part and elements that have decayed to nearly 0 keep their relative precision.
    """

    entries: Array
    keep: Array

    @classmethod
    def one_plus(cls, entries: Array) -> "NearIdentity":
        return cls(entries, jnp.ones(len(entries), entries.real.dtype))

    @property
    def kept(self) -> Array:
        return self.keep.astype(self.entries.dtype)

    @property
    def whole(self) -> Array:
        return self.entries + jnp.diag(self.kept)

    @property
    def minus_one(self) -> Array:
        return self.entries + jnp.diag(self.kept - 1)

    @property
    def dagger(self) -> "NearIdentity":
        return NearIdentity(dagger(self.entries), self.keep)

    def __matmul__(self, other: "NearIdentity") -> "NearIdentity":
        entries = (
            self.entries @ other.entries
            + self.kept[:, None] * other.entries
            + self.entries * other.kept[None, :]
        )
        keep = self.keep * other.keep
        decayed = jnp.where(once(jnp.diagonal(entries).real < -0.5), keep, 0)
        return NearIdentity(entries + jnp.diag(decayed.astype(entries.dtype)), keep - decayed)

    def conjugation_change(self, state: Array) -> Array:
        """`M ρ M†`, less the elements of ρ that `keep` passes through."""
        left = self.entries @ state
        return (left + self.kept[:, None] * state) @ dagger(self.entries) + left * self.kept[None]

    @property
    def conjugation_keep(self) -> Array:
        """Which coordinates of ρ pass through `M ρ M†`."""
        return jnp.outer(self.keep, self.keep).ravel()

    def as_matrix(self) -> Matrix:
        return Matrix(self.entries, self.keep)


def taylor_order(dtype: Any) -> int:
    """Terms that give `exp` to rounding for a norm up to 1."""
    return 11 if jnp.finfo(dtype).bits == 32 else 18


def halvings(size: Array) -> Array:
    """How often to halve `size` to bring it below 1."""
    return once(jnp.where(size >= 1, binary_exponent(size) + 1, 0))


def taylor_change(apply: Callable[[Array], Array], start: Array, order: int) -> Array:
    """`exp(A)·start - start` by Horner's rule, where `apply` multiplies by A."""

    def term(change: Array, inverse: Array) -> tuple[Array, None]:
        return apply(start + change) * inverse, None

    inverses = (1 / jnp.arange(order, 0, -1, dtype=start.real.dtype)).astype(start.dtype)
    return jax.lax.scan(term, jnp.zeros_like(start), inverses)[0]


def repeat(function: Callable[[T], T], value: T, times: Array, most: int = MAX_DOUBLINGS) -> T:
    """Apply `function` a traced number of `times`, in a way that reverse mode can follow."""
    return bounded_loop(times, lambda _, value: function(value), value, most)


def exponential(matrix: Array) -> NearIdentity:
    """`exp(matrix)`, by scaling and squaring."""
    doublings = halvings(norm(matrix))
    small = matrix * power_of_two(-doublings, matrix.real.dtype).astype(matrix.dtype)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    change = taylor_change(small.__matmul__, identity, taylor_order(matrix.dtype))
    return repeat(lambda half: half @ half, NearIdentity.one_plus(change), doublings)


def inverse_root(matrix: NearIdentity) -> NearIdentity:
    """`matrix^(-1/2)` of a positive matrix, by the Newton-Schulz iteration.

    Unlike an eigendecomposition, it has derivatives where eigenvalues coincide.
    """
    change = matrix.minus_one
    identity = jnp.eye(len(change), dtype=change.dtype)
    shrink = jnp.where(once(norm(change) > 1), 1 / (1 + norm(change)), 1).astype(change.dtype)

    def refine(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        root, inverse = pair
        step = -(root + inverse + inverse @ root) / 2
        return root + step + root @ step, inverse + step + step @ inverse

    start = shrink * change + (shrink - 1) * identity, jnp.zeros_like(change)
    inverse = jax.lax.fori_loop(0, 16, refine, start)[1]
    return NearIdentity.one_plus(jnp.sqrt(shrink) * inverse + (jnp.sqrt(shrink) - 1) * identity)
