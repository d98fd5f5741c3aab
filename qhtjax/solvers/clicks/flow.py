"""A linear process seen by counters, and its propagators over 1, 2, 4, ... ticks.

They come from repeated squaring, which needs no eigenvectors. Squaring doubles an error each time,
so two small quantities are carried apart from the matrix, each with its own relative precision:
the chance that a click has come, and how far the diagonal has moved from 1. A detection rate of
1e-9 of the fastest rate then keeps its digits, even in float32.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.linear.sparse import norm
from qhtjax.solvers.clicks.scaled import Scaled
from qhtjax.tracing import once

_STIFFEST = 60  # log₂ of the norm of the generator times the span
_MARGIN = 12  # halvings below rounding at which a first-order step is taken as exact
_PHASE_ERROR = 0.03  # radians that rounding may cost in one gap


class ClickFlow(NamedTuple):
    """A state x follows `dx/dt = silent·x`, and becomes `clicks[k]·x` when counter k clicks.

    `trace` is 1 for the coordinates that are probabilities, and 0 for coherences.
    """

    silent: Array
    clicks: Array
    trace: Array
    initial: Array

    @property
    def rates(self) -> Array:
        """`(counters, size)`: the functionals that give the click rates."""
        return (self.trace[None, :, None] * self.clicks).sum(1)

    def only(self, counter: int) -> "ClickFlow":
        """The process as seen by one counter."""
        others = sum(each for k, each in enumerate(self.clicks) if k != counter)
        return self._replace(silent=self.silent + others, clicks=self.clicks[counter][None])


class _Level(NamedTuple):
    matrix: Scaled
    clicked: Array  # trace·(1 - matrix)
    moved: Array  # the diagonal, less 1


def powers(flow: ClickFlow, dead: Array, span: Array, bits: int) -> tuple[Scaled, Array]:
    """The propagators over `span·2^(k - bits)` for each k below `bits`, along a first axis.

    Each lane is a row of `dead`, `(lanes, counters)`, which is 1 for the counters that are blind.
    Also returns the longest gap that rounding allows, as a share of `span`.
    """
    dtype, size = flow.silent.dtype, len(flow.silent)
    generator = (flow.silent[..., None] + jnp.einsum("kij,lk->ijl", flow.clicks, dead)) * span
    rates = flow.rates.T @ (1 - dead).T * span
    fastest, depth = norm(jnp.moveaxis(generator, -1, 0)).max(), jnp.finfo(dtype).nmant + _MARGIN

    def first_order(_: _Level | None, time: Array) -> _Level:
        change = generator * time
        matrix = Scaled.of(jnp.eye(size, dtype=dtype)[..., None] + change)
        return _Level(matrix, rates * time, jnp.diagonal(change).T)

    def double(level: _Level, time: Array) -> tuple[_Level, Scaled]:
        short = once(fastest * time < 2.0**-depth)
        level = jax.lax.cond(short, first_order, lambda x, _: _squared(x, flow.trace), level, time)
        return level, level.matrix

    times = jnp.asarray([2.0**k for k in range(-_STIFFEST - depth, 0)], dtype)
    matrices = jax.lax.scan(jax.checkpoint(double), first_order(None, times[0] / 2), times)[1]
    matrices = jax.tree.map(lambda leaf: leaf[-bits:], matrices)
    longest = _longest_gap(*jax.lax.stop_gradient((generator, matrices, fastest)), times[-bits:])
    return matrices, jnp.where(fastest <= 2.0**_STIFFEST, longest, -1)


def _squared(level: _Level, trace: Array) -> _Level:
    before, matrix = level.matrix.plain, level.matrix.composed(level.matrix)
    on_diagonal = jnp.eye(len(trace), dtype=bool)[..., None]
    clicked = level.clicked + (level.clicked[:, None] * before).sum(0)
    outside = jnp.where(on_diagonal, 0, before)
    moved = level.moved * (2 + level.moved) + (outside * outside.swapaxes(0, 1)).sum(1)

    # Both corrections are 1 but for rounding. They hold while little has happened.
    after, is_probability = matrix.plain, trace[:, None] > 0
    diagonal, kept = jnp.diagonal(after).T, (trace[:, None, None] * after).sum(0)
    near = once(jnp.abs(diagonal - 1) < 0.5) & ~is_probability
    conserved = once((kept > 0.5) & (jnp.abs(kept + clicked - 1) < 0.01)) & is_probability
    column = jnp.where(conserved, (1 - clicked) / jnp.where(conserved, kept, 1), 1)
    entry = jnp.where(near, (1 + moved) / jnp.where(near, diagonal, 1), 1)
    mantissa = matrix.mantissa * column[None] * jnp.where(on_diagonal, entry[None], 1)
    clicked = jnp.clip(clicked, -4, 4)  # which only a level past the longest gap could leave
    return _Level(matrix._replace(mantissa=mantissa), clicked, jnp.where(near, moved, diagonal - 1))


def _longest_gap(generator: Array, matrices: Scaled, fastest: Array, times: Array) -> Array:
    """The first of `times` at which an oscillation lives on whose phase rounding has spoilt."""
    eps = float(jnp.finfo(times.dtype).eps)
    shapes = jax.vmap(lambda x: x._replace(shift=0 * x.shift).plain)(matrices)
    change = jnp.einsum("ijl,tjkl->tikl", generator / jnp.where(fastest > 0, fastest, 1), shapes)
    weight = (shapes**2).sum((1, 2), keepdims=True)
    decay = (change * shapes).sum((1, 2), keepdims=True) / weight
    turning = jnp.sqrt(((change - decay * shapes) ** 2 / weight).sum((1, 2)).max(-1))
    spoilt = (turning > 1000 * eps) & (turning * fastest * times * eps > _PHASE_ERROR)
    return jnp.where(spoilt, times, jnp.inf).min()
