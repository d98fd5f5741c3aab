"""Watching a run for weight where the discretisation of a hidden process cannot be trusted."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.classical.process import Process
from qhtjax.solvers import rows
from qhtjax.solvers.rows import Rows
from qhtjax.status import Status, flag, worst

CUTOFF_WEIGHT = 1e-4  # moves ln Λ by about 1e-3
_PEAK = 10  # how far above the tolerance an error may be for a moment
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

    def measure(self, masses: Rows, peaks: dict | None = None) -> dict[Status, Array]:
        """The larger of each measure of `masses` and of its `peaks` so far."""
        if self.idle:
            return {}
        masses = jax.lax.stop_gradient(rows.stack(masses))
        ones = np.ones(len(masses), masses.dtype)
        total, *sums = jnp.stack([ones, *self.means.values()]) @ masses
        found = dict(zip(self.means, sums, strict=True))
        if self.grid is not None:
            found[Status.COARSE_GRID] = _roughness(masses.reshape(*self.grid, -1)) / _ROUGHEST
        found = {status: value / jnp.where(total == 0, 1, total) for status, value in found.items()}
        return found if peaks is None else jax.tree.map(jnp.maximum, found, peaks)


def verdict(peaks: dict[Status, Array]) -> Array:
    return jnp.asarray(worst(*(flag(status, peak > 1) for status, peak in peaks.items())))


def _roughness(masses: Array) -> Array:
    axes = range(masses.ndim - 1)
    sums = [jnp.abs(jnp.diff(masses, 2, axis)).sum(tuple(axes)) for axis in axes]
    return rows.largest(tuple(sums))
