"""The master equation with h0's operators on the left and h1's on the right (arXiv:1408.4568).

dX/dt = -iH₀X + iXH₁ + Σ [L₀XL₁† - L₀†L₀X/2 - XL₁†L₁/2]
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.decision.limit.purification import Scaled, times
from qhtjax.inference.linear import integrate, tolerance
from qhtjax.linear.sparse import Operator, dagger, norm
from qhtjax.models.modulated import evaluate, terms
from qhtjax.solvers.near_identity import halvings, repeat, taylor_change, taylor_order
from qhtjax.solvers.rows import power_of_two
from qhtjax.status import Status, flag, worst

TABULATED = 16  # levels up to which a constant equation is solved by squaring its map

_MOST_DOUBLINGS = 52


class Side(eqx.Module):
    """One hypothesis's operators, whose matrices are arrays or `Sparse`.

    Attributes:
        loss: A rate at which each level is emptied, or `None`.
    """

    hamiltonian: Any
    jumps: tuple[Any, ...]
    loss: Any = None

    @property
    def operators(self) -> list[Any]:
        return [*([] if self.hamiltonian is None else [self.hamiltonian]), *self.jumps]

    @property
    def coefficients(self) -> list[Any]:
        return [term.coefficient for operator in self.operators for term in terms(operator)]

    def apply(self, time: Array, bin: Any, matrix: Array) -> tuple[Array, list[Operator]]:
        """`(-iH - ΣL†L/2)·matrix`, and the jump operators L."""
        jumps = [operator_at(jump, time, bin) for jump in self.jumps]
        change = jnp.zeros_like(matrix)
        if self.hamiltonian is not None:
            change -= 1j * (operator_at(self.hamiltonian, time, bin) @ matrix)
        if self.loss is not None:
            change -= times(matrix, self.loss[:, None]) / 2
        return change - sum(dagger(jump) @ (jump @ matrix) for jump in jumps) / 2, jumps


def operator_at(operator: Any, time: Array, bin: Any) -> Operator:
    return evaluate(operator, time, bin, time.dtype)


class TwoSided(eqx.Module):
    """The equation over `duration`, which arrays of coefficients cut into equal `bins`."""

    left: Side
    right: Side
    duration: Any
    bins: int = eqx.field(static=True)
    traced: bool = eqx.field(static=True)

    def change(self, time: Array, bin: Any, matrix: Array) -> Array:
        left, first = self.left.apply(time, bin, matrix)
        right, second = self.right.apply(time, bin, matrix.conj().T)
        # A channel that one hypothesis lacks is paired with zero.
        shared = (a @ matrix @ dagger(b) for a, b in zip(first, second, strict=False))
        return sum(shared, left + right.conj().T)

    def evolve(self, start: Array, transposed: bool) -> Scaled:
        """See `purification.Evolution`."""
        coefficients = self.left.coefficients + self.right.coefficients
        if len(start) > TABULATED or any(callable(x) or x.ndim for x in coefficients):
            return self._integrate(start, transposed)
        basis = jnp.eye(start.size, dtype=start.dtype).reshape(-1, *start.shape)
        rows = jax.vmap(functools.partial(self.change, 0 * self.duration, 0))(basis)
        generator = times(rows.reshape(start.size, -1), self.duration)
        end = _exponentiate(generator if transposed else generator.T, start.ravel())
        return end._replace(matrix=end.matrix.reshape(start.shape))

    def _integrate(self, start: Array, transposed: bool) -> Scaled:
        """Follow a matrix of constant norm, and apart from it the log of the true one's."""

        def change(time: Array, bin: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            matrix = jax.lax.complex(*state[0])
            if transposed:
                late = functools.partial(self.change, self.duration - time, self.bins - 1 - bin)
                (moved,) = jax.vjp(late, matrix)[1](matrix)
            else:
                moved = self.change(time, bin, matrix)
            parts = jnp.stack([moved.real, moved.imag])
            weight = (state[0] ** 2).sum()
            growth = (state[0] * parts).sum() / jnp.where(weight > 0, weight, 1)
            return parts - growth * state[0], growth

        initial = jnp.stack([start.real, start.imag]), jnp.zeros_like(self.duration)
        (parts, log), solved = integrate(change, initial, self.duration, self.bins, self.traced)
        status = flag(Status.TOO_LONG, ~solved)
        return Scaled(jax.lax.complex(*parts[0]), log[0], status, tolerance(log.dtype))


def _exponentiate(generator: Array, vector: Array) -> Scaled:
    """`exp(generator)·vector` by squaring. Each column has its own scale, so none underflows."""
    size, real = norm(generator), generator.real.dtype
    doublings, identity = halvings(size), jnp.eye(len(vector), dtype=vector.dtype)
    small = times(generator, power_of_two(-doublings, real))
    step = identity + taylor_change(small.__matmul__, identity, taylor_order(real))

    def square(half: tuple[Array, Array]) -> tuple[Array, Array]:
        product, logs = _multiply(*half, half[0])
        return product, logs + half[1]

    whole = repeat(square, (step, jnp.zeros(len(vector), real)), doublings, _MOST_DOUBLINGS)
    end, (log,) = _multiply(*whole, vector[:, None])
    rounding = jnp.finfo(real).eps * size
    accurate = (rounding <= 1e-3 * (1 + abs(log))) & (doublings <= _MOST_DOUBLINGS)
    # Where only a symmetry keeps `vector` out of a slower mode, rounding would put it there.
    largest_term = (whole[1] + jnp.log(abs(jax.lax.stop_gradient(vector)))).max()
    cancelled = log - largest_term < jnp.log(256 * jnp.finfo(real).eps)
    status = worst(flag(Status.TOO_LONG, ~accurate), flag(Status.NOT_CONVERGED, cancelled))
    return Scaled(end[:, 0], log, status)


def _multiply(matrix: Array, logs: Array, columns: Array) -> tuple[Array, Array]:
    """`matrix·diag(exp logs)·columns`, as columns of size 1 and the logs of their factors."""
    limits = jnp.finfo(logs.dtype)
    shifts = (logs[:, None] + jnp.log(abs(jax.lax.stop_gradient(columns)))).max(0)
    shifts = jnp.where(shifts > -jnp.inf, shifts, 0)
    gaps = logs[:, None] - shifts[None]
    # A huge factor on an element that is zero would only overflow the derivative.
    idle = (columns == 0) & (gaps > -2 * jnp.log(limits.eps))
    factors = jnp.where(idle, 0, jnp.exp(jnp.minimum(gaps, -jnp.log(limits.tiny))))
    product = matrix @ times(columns, factors)
    sizes = jnp.maximum(abs(jax.lax.stop_gradient(product)).max(0), limits.tiny)
    return times(product, 1 / sizes[None]), shifts + jnp.log(sizes)
