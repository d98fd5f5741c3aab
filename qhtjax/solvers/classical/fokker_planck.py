"""The Fokker-Planck operator on a grid, as fluxes through the faces of its cells.

It conserves probability exactly. It is of fourth order, but of second order next to a wall, and of
third where the drift outweighs the diffusion across a cell. No linear scheme above first order
keeps every density positive there, so `Midpoint` removes the slight negative values.
"""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers.classical.transport import AbstractMotion

# Weights at a face on the two cells before it and the two after it: inside, and next to a wall.
_MEAN = np.array([-1, 7, 7, -1]) / 12, np.array([0, 1, 1, 0]) / 2
_FALL = np.array([-1, 15, -15, 1]) / 12, np.array([0, 1, -1, 0])
_DAMPING = np.array([-1, 3, -3, 1]) / 48, np.zeros(4)  # a quarter of that of upwind differences
_SHIFTS = -1, 0, 1, 2


class FokkerPlanck(AbstractMotion):
    """Lengths are in cells.

    Attributes:
        drift: `(axes, *grid)`.
        variance: `(axes, *grid)`, the diagonal of the diffusion matrix.
        covariance: `(axes, axes, *grid)`, the rest of that matrix, or `None` if it is zero.
    """

    drift: Array
    variance: Array
    covariance: Array | None
    periodic: tuple[bool, ...] = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.drift.shape[1:]

    @property
    def matrix(self) -> Array:
        return self(jnp.eye(math.prod(self.shape), dtype=self.drift.dtype))

    @property
    def norm(self) -> Array:
        return (1.4 * jnp.abs(self.drift) + 2.7 * self.variance).sum(0).max()

    @property
    def courant(self) -> Array:
        """How far the drift carries in unit time, in cells or in lengths of diffusion."""
        return (jnp.abs(self.drift) / jnp.sqrt(jnp.maximum(self.variance, 1))).max()

    def __call__(self, state: Array) -> Array:
        on_grid, axes = state.reshape(*self.shape, -1), range(len(self.shape))
        return self.change(on_grid, {a: self.faces(a) for a in axes}).reshape(state.shape)

    def faces(self, axis: int) -> Array:
        """`(4, *grid)` weights on the `_SHIFTS` of a cell, for the flux through its far face."""
        drift, variance = self.drift[axis], self.variance[axis]
        steep = jnp.maximum(jnp.abs(drift) - variance, 0)
        steep = (steep + jnp.roll(steep, -1, axis)) / 2
        mean, fall, damping = (self._by_face(x, axis) for x in (_MEAN, _FALL, _DAMPING))
        return jnp.stack(
            [
                mean[k] * jnp.roll(drift, -shift, axis)
                + fall[k] * jnp.roll(variance, -shift, axis) / 2
                + damping[k] * steep
                for k, shift in enumerate(_SHIFTS)
            ]
        )

    def change(self, state: Array, faces: dict[int, Array]) -> Array:
        """The rate of change of `(*grid, lanes)` probabilities, along the axes that `faces` has."""
        total = jnp.zeros_like(state)
        for axis, weights in faces.items():
            flux = _combine(weights, state, axis)
            if self.covariance is not None:
                sideways = sum(
                    self._slope(self.covariance[axis, other][..., None] * state, other)
                    for other in faces
                    if other != axis
                )
                flux -= _combine(self._by_face(_MEAN, axis), sideways, axis) / 2
            total += jnp.roll(flux, 1, axis) - flux
        return total

    def _by_face(self, stencils: tuple[np.ndarray, np.ndarray], axis: int) -> np.ndarray:
        """`(4, *grid)` weights. Nothing passes the last face, unless the axis is periodic."""
        weights = np.repeat(stencils[0][:, None], self.shape[axis], 1).astype(self.drift.dtype)
        if not self.periodic[axis]:
            weights[:, [0, -2]], weights[:, -1] = stencils[1][:, None], 0
        return weights.reshape(4, *(-1 if a == axis else 1 for a in range(len(self.shape))))

    def _slope(self, values: Array, axis: int) -> Array:
        widths = [(2, 2) if a == axis else (0, 0) for a in range(values.ndim)]
        how: Any = {"mode": "reflect", "reflect_type": "odd"}
        padded = jnp.pad(values, widths, **({"mode": "wrap"} if self.periodic[axis] else how))
        a, b, _, c, d = _windows(padded, self.shape[axis], axis)
        return (8 * (c - b) - (d - a)) / 12


def _windows(padded: Array, size: int, axis: int) -> list[Array]:
    starts = range(padded.shape[axis] - size + 1)
    return [padded[(slice(None),) * axis + (slice(k, k + size),)] for k in starts]


def _combine(weights: Any, values: Any, axis: int) -> Array:
    widths = [(1, 2) if a == axis else (0, 0) for a in range(values.ndim)]
    windows = _windows(jnp.pad(values, widths, "wrap"), values.shape[axis], axis)
    terms = [weights[k][..., None] * window for k, window in enumerate(windows)]
    return sum(terms[1:], terms[0])
