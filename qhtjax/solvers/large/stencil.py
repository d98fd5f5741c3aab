"""Banded maps in the form that XLA runs fastest on a CPU.

XLA does not vectorise complex numbers, and it copies a state for each shift. So states are held
here as real and imaginary planes inside a margin of zeros, where a shift is only a slice.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers.large.generator import Flow, times
from qhtjax.solvers.sparse import Banded, total

_MOST_TAPS = 32

Planes = tuple[Array, Array]
Taps = dict[tuple[int, ...], Array]  # for each shift of all axes but the lanes, its coefficients


def taps_of(flow: Flow, sides: int) -> Taps | None:
    """The taps of a flow on kets (1 side) or on density matrices (2), if it has only a few."""
    operators: list[Any] = [flow.drift, *flow.jumps]
    if not all(isinstance(operator, Banded) for operator in operators):
        return None
    drift, *jumps = operators
    if sides * len(drift.offsets) + sum(len(jump.offsets) ** 2 for jump in jumps) > _MOST_TAPS:
        return None

    def bands(operator: Any) -> list[tuple[int, Array]]:
        return list(zip(operator.offsets, operator.bands, strict=True))

    if sides == 1:
        return {(k,): band[:, None] for k, band in bands(drift)}
    parts = [{(k, 0): band[:, None, None] for k, band in bands(drift)}]
    parts.append({(0, k): band.conj()[None, :, None] for k, band in bands(drift)})
    for jump, weight in zip(jumps, flow.weights, strict=True):
        pairs = [(left, right) for left in bands(times(jump, weight)) for right in bands(jump)]
        parts.append({(j, k): jnp.outer(x, y.conj())[..., None] for (j, x), (k, y) in pairs})
    return {key: total([x[key] for x in parts if key in x]) for part in parts for key in part}


def to_planes(values: Array) -> Planes:
    return values.real, values.imag


class Stencil(NamedTuple):
    """A sum of shifted copies of states of a given `shape`, each times its coefficients."""

    taps: dict[tuple[int, ...], Planes]
    shape: tuple[int, ...]

    @property
    def _margins(self) -> list[tuple[int, int]]:
        return [(max(0, -min(x)), max(0, *x)) for x in zip(*self.taps, strict=True)] + [(0, 0)]

    def surround(self, planes: Planes) -> Planes:
        """Add the margin."""
        return jnp.pad(planes[0], self._margins), jnp.pad(planes[1], self._margins)

    def inside(self, surrounded: Planes, shift: tuple[int, ...] | None = None) -> Planes:
        steps = (0,) * len(self.shape) if shift is None else (*shift, 0)
        starts = [before + step for (before, _), step in zip(self._margins, steps, strict=True)]
        window = tuple(slice(a, a + size) for a, size in zip(starts, self.shape, strict=True))
        return surrounded[0][window], surrounded[1][window]

    def overwrite(self, surrounded: Planes, planes: Planes) -> Planes:
        """Replace what is inside the margin, which XLA does in place."""
        corner = [before for before, _ in self._margins]
        real, imaginary = map(jax.lax.dynamic_update_slice, surrounded, planes, (corner, corner))
        return real, imaginary

    def __call__(self, surrounded: Planes) -> Planes:
        terms = [(*each, *self.inside(surrounded, shift)) for shift, each in self.taps.items()]
        real = total([a * x - b * y for a, b, x, y in terms])
        return real, total([a * y + b * x for a, b, x, y in terms])


def along_axis(shifts: list[int], coefficients: Planes, surrounded: Planes, axis: int) -> Planes:
    """A stencil on one axis, whose margin it uses up. `coefficients` has one row for each shift.

    It runs in a branch that is always taken, or XLA would compute its inputs afresh for each tap.
    """
    shape = list(surrounded[0].shape)
    shape[axis] -= max(shifts) - min(shifts)
    keys = [tuple(k * (each == axis) for each in range(len(shape) - 1)) for k in shifts]

    def apply() -> Planes:
        taps = dict(zip(keys, zip(*coefficients, strict=True), strict=True))
        return Stencil(taps, tuple(shape))(surrounded)

    never = surrounded[0].ravel()[0] > jnp.inf
    return jax.lax.cond(never, lambda: (jnp.zeros(shape, surrounded[0].dtype),) * 2, apply)
