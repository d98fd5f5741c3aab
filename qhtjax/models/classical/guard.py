"""Watching a run for weight where the discretisation of a hidden process cannot be trusted."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.classical.process import Process
from qhtjax.solvers import rows
from qhtjax.solvers.classical.transport import AbstractTransport
from qhtjax.solvers.rows import Rows
from qhtjax.status import Status, flag, worst

CUTOFF_WEIGHT = 1e-4  # moves ln Λ by about 1e-3
_PEAK = 10  # how far above the tolerance an error may be for a moment
_ERROR_CONSTANT = 1 / 60  # of the stencils: 1/90 for diffusion and 1/30 for drift
_LARGEST_ERROR, _MEMORY = 0.25, 256  # nats that the grid may cost within about so many bins
_WILDEST = 1e3  # relative error, beyond which a weight is only what a stencil left of zero
_ROUGHEST = 1.0  # Σ|second differences| of a Gaussian whose deviation is 0.98 cells


class Guard(eqx.Module):
    """Measures of a state, each of which must stay below 1 all through a run.

    Attributes:
        means: For each `Status`, the `(nodes,)` values whose mean is its measure.
        grid: The shape on which densities must be smooth, if any.
    """

    means: dict[Status, Any]
    grid: tuple[int, ...] | None = eqx.field(static=True)

    @classmethod
    def of(cls, process: Process, coarseness: Array | None = None) -> "Guard":
        """`coarseness` is each node's error over the tolerance, if that was not judged before."""
        means = {} if coarseness is None else {Status.TOO_COARSE: coarseness / _PEAK}
        if process.cutoff is not None:
            status = Status.TRUNCATED_GRID if process.on_grid else Status.TRUNCATED_CHAIN
            means[status] = (process.cutoff / CUTOFF_WEIGHT).astype(process.initial.dtype)
        return cls(means, process.shape if process.on_grid else None)

    @property
    def idle(self) -> bool:
        return not self.means and self.grid is None

    def measure(self, masses: Rows, vector: Rows, peaks: dict | None = None) -> dict[Status, Array]:
        """The larger of each measure and of its `peaks` so far. `masses` are those of the nodes."""
        if self.idle:
            return {}
        masses = jax.lax.stop_gradient(rows.stack(masses))
        ones = np.ones(len(masses), masses.dtype)
        total, *sums = jnp.stack([ones, *self.means.values()]) @ masses
        found = dict(zip(self.means, sums, strict=True))
        if self.grid is not None:
            # A hybrid's coherences can outrun the grid while its masses stay smooth.
            parts = jax.lax.stop_gradient(vector).reshape(*self.grid, -1)
            roughness = _roughness(parts).reshape(-1, len(total)).max(0)
            found[Status.COARSE_GRID] = roughness / _ROUGHEST
        found = {status: value / jnp.where(total == 0, 1, total) for status, value in found.items()}
        return found if peaks is None else jax.tree.map(jnp.maximum, found, peaks)


def verdict(peaks: dict[Status, Array]) -> Array:
    return jnp.asarray(worst(*(flag(status, peak > 1) for status, peak in peaks.items())))


class Shadow(NamedTuple):
    """The grid's own error, carried along with the weights of its cells.

    A surprising record lifts the far tails of a density, which a grid resolves worst.

    Attributes:
        errors: About the relative error of each weight.
        peak: The largest error in the likelihood so far.
    """

    errors: Array
    peak: Array

    @property
    def status(self) -> Array:
        return flag(Status.COARSE_GRID, self.peak > _LARGEST_ERROR)

    def moved(
        self, transport: AbstractTransport, grid: tuple[int, ...], *stages: Array
    ) -> "Shadow":
        """After a bin, given the weights after its measurement and then after its motion."""
        transport, (before, after) = jax.lax.stop_gradient((transport, stages))
        errors = transport.cross(self.errors * before) + _stencil_error(after - before, grid)
        return self._judged(errors, after, after)

    def across(
        self, transport: AbstractTransport, grid: tuple[int, ...], steps: int, *stages: Array
    ) -> "Shadow":
        """After a bin of several `steps`, given the weights at its two edges."""
        transport, (before, after) = jax.lax.stop_gradient((transport, stages))
        both = jnp.concatenate([before, self.errors * before], 1)
        both = jax.lax.fori_loop(0, steps, lambda _, x: transport.cross(x), both)
        predicted, errors = jnp.split(both, 2, 1)
        return self._judged(errors + _stencil_error(predicted - before, grid), predicted, after)

    def _judged(self, errors: Array, carriers: Array, weights: Array) -> "Shadow":
        """`errors` are those of the `carriers`, which a measurement has turned into `weights`."""
        errors = jnp.where(carriers > 0, jnp.clip(errors / carriers, -_WILDEST, _WILDEST), 0)
        total = weights.sum(0)
        error = (errors * weights).sum(0) / jnp.where(total > 0, total, 1)
        return Shadow(errors - (error / _MEMORY)[None], jnp.maximum(self.peak, jnp.abs(error)))


def _stencil_error(change: Array, grid: tuple[int, ...]) -> Array:
    """About the error in the `change` that the motion makes in the weights."""
    on_grid, error = change.reshape(*grid, -1), jnp.zeros_like(change)
    for axis in range(len(grid)):
        widths = [(2, 2) if a == axis else (0, 0) for a in range(on_grid.ndim)]
        fourth = jnp.diff(jnp.pad(jnp.diff(on_grid, 2, axis), widths), 2, axis)
        error += fourth.reshape(change.shape) * _ERROR_CONSTANT
    return error


def _roughness(masses: Array) -> Array:
    axes = range(masses.ndim - 1)
    sums = [jnp.abs(jnp.diff(masses, 2, axis)).sum(tuple(axes)) for axis in axes]
    return rows.largest(tuple(sums))
