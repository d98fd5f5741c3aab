"""Transport on a large grid, at a cost in proportion to its size however stiff it is.

A step is the second-order scheme of Hundsdorfer and Verwer, which solves banded systems along one
axis at a time. Unless the noise couples them, the axes also take their steps in turn.
"""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers.classical.fokker_planck import FokkerPlanck
from qhtjax.solvers.classical.transport import AbstractTransport

_DAMPING = 1 - math.sqrt(0.5)  # θ at which a step along one axis wipes out the stiffest modes
_COUPLED = 0.41  # the least θ that is stable with three coupled axes


class Banded(eqx.Module):
    """The LU factors of `1 - θ·motion` along one axis, for all its lines at once.

    A periodic axis is folded (first, last, second, ...), which makes its corners part of the band.

    Attributes:
        lower: `(cells, band, *others)`, the multiples of the rows before, nearest first.
        upper: `(cells, band + 1, *others)`, the inverse pivot and then the rest of the row over it.
    """

    lower: Array
    upper: Array
    axis: int = eqx.field(static=True)
    folded: bool = eqx.field(static=True)

    @classmethod
    def of(cls, faces: Array, axis: int, periodic: bool, theta: float) -> "Banded":
        faces = jnp.moveaxis(faces, axis + 1, 0)
        none = jnp.zeros_like(faces[:, :1])
        inflow = jnp.concatenate([jnp.roll(faces, 1, 0), none], 1)
        rows = (-theta * (inflow - jnp.concatenate([none, faces], 1))).at[:, 2].add(1)
        rows = _fold(rows) if periodic else rows
        band = rows.shape[1] // 2

        def eliminate(earlier: list[Array], row: Array) -> tuple[list[Array], tuple[Array, Array]]:
            entries, factors = list(row), []
            for column, above in enumerate(reversed(earlier)):
                factors.append(entries[column] * above[0])
                for k in range(1, band + 1):
                    entries[column + k] -= entries[column] * above[k]
            upper = jnp.stack([jnp.ones_like(row[0]), *entries[band + 1 :]]) / entries[band][None]
            return [upper, *earlier[:-1]], (jnp.stack(factors[::-1]), upper)

        start = [jnp.zeros_like(rows[0, : band + 1])] * band
        return cls(*jax.lax.scan(eliminate, start, rows)[1], axis, periodic)

    def solve(self, values: Array) -> Array:
        """The inverse on `(*grid, lanes)` values."""
        values = jnp.moveaxis(values, self.axis, 0)
        if self.folded:
            values = values[_folding(len(values))]
        values = _substitute(self.lower, values, reverse=False) * self.upper[:, 0, ..., None]
        values = _substitute(self.upper[:, 1:], values, reverse=True)
        if self.folded:
            values = values[np.argsort(_folding(len(values))).astype(np.int32)]
        return jnp.moveaxis(values, 0, self.axis)


def _substitute(factors: Array, values: Array, reverse: bool) -> Array:
    def step(known: list[Array], row: tuple[Array, Array]) -> tuple[list[Array], Array]:
        value = row[1] - sum(row[0][k, ..., None] * x for k, x in enumerate(known))
        return [value, *known[:-1]], value

    start = [jnp.zeros_like(values[0])] * factors.shape[1]
    return jax.lax.scan(step, start, (factors, values), reverse=reverse)[1]


def _folding(size: int) -> np.ndarray:
    places = np.arange(size, dtype=np.int32)
    return np.where(places % 2, size - 1 - places // 2, places // 2)


def _fold(rows: Array) -> Array:
    """The five cyclic diagonals of each row as nine plain ones, in the folded order."""
    order = _folding(len(rows))
    place, here = np.argsort(order).astype(np.int32), np.arange(len(rows), dtype=np.int32)[:, None]
    columns = place[(order[:, None] + np.arange(-2, 3)) % len(rows)] - here + 4
    return jnp.zeros((len(rows), 9, *rows.shape[2:]), rows.dtype).at[here, columns].add(rows[order])


class Implicit(AbstractTransport):
    """`motion` is that of one of the `steps` that make half a bin."""

    motion: FokkerPlanck
    faces: tuple[Array, ...]
    inverses: tuple[Banded, ...]
    steps: int = eqx.field(static=True)

    @classmethod
    def of(cls, motion: FokkerPlanck, steps: int) -> "Implicit":
        motion = motion.per_step(0.5 / steps)
        theta = _DAMPING if motion.covariance is None else _COUPLED
        faces = tuple(map(motion.faces, range(len(motion.shape))))
        inverses = [Banded.of(x, a, motion.periodic[a], theta) for a, x in enumerate(faces)]
        return cls(motion, faces, tuple(inverses), steps)

    def enter(self, state: Array) -> Array:
        return self._advance(state, range(len(self.faces)))

    def leave(self, state: Array) -> Array:
        return self._advance(state, range(len(self.faces))[::-1])  # so that a bin is symmetric

    def _advance(self, state: Array, axes: range) -> Array:
        groups = [list(axes)] if self.motion.covariance is not None else [[a] for a in axes]

        def step(values: Array, _: None) -> tuple[Array, None]:
            return functools.reduce(self._step, groups, values), None

        on_grid = state.reshape(*self.motion.shape, -1)
        return jax.lax.scan(step, on_grid, length=self.steps)[0].reshape(state.shape)

    def _step(self, state: Array, axes: list[int]) -> Array:
        """Only changes pass through the inverses, whose rounding therefore loses no probability."""
        faces = {axis: self.faces[axis] for axis in axes}

        def solve(values: Array) -> Array:
            return functools.reduce(lambda x, axis: self.inverses[axis].solve(x), axes, values)

        first = solve(self.motion.change(state, faces))
        return state + first + solve(self.motion.change(state + first / 2, faces) - first)
