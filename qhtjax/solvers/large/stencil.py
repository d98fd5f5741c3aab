"""Banded maps in the form that XLA runs fastest on a CPU.

XLA copies a state for each shift. Inside a margin of zeros, a shift is only a slice.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qhtjax.solvers.large.forms import bands_of
from qhtjax.solvers.large.generator import Flow, times
from qhtjax.solvers.large.planes import Planes
from qhtjax.solvers.sparse import Banded, total
from qhtjax.tracing import apart

_MOST_TAPS = 32
_WORTH_STORING = 512  # elements

Taps = dict[tuple[int, ...], Planes]  # for each shift of all axes but the lanes, its coefficients


def has_taps(flow: Flow, sides: int) -> bool:
    """Whether a flow on kets (1 side) or on density matrices (2) is a sum of a few shifts."""
    operators: list[Any] = [flow.drift, *flow.jumps]
    if not all(isinstance(operator, Banded) for operator in operators):
        return False
    drift, *jumps = (len(operator.offsets) for operator in operators)
    return sides * drift + sum(bands**2 for bands in jumps) <= _MOST_TAPS


def taps_of(flow: Any, sides: int) -> Taps | None:
    if not has_taps(flow, sides):
        return None
    drift = bands_of(flow.drift).items()
    if sides == 1:
        return {(k,): band[:, None] for k, band in drift}
    parts = [{(k, 0): band[:, None, None] for k, band in drift}]
    parts.append({(0, k): band.conj()[None, :, None] for k, band in drift})
    for jump, weight in zip(flow.jumps, flow.weights, strict=True):
        lefts, rights = bands_of(times(jump, weight)).items(), bands_of(jump).items()  # type: ignore[arg-type]
        parts.append(
            {
                (j, k): x[:, None, None] * y.conj()[None, :, None]
                for j, x in lefts
                for k, y in rights
            }
        )
    return {key: total([x[key] for x in parts if key in x]) for part in parts for key in part}


class Stencil(NamedTuple):
    """A sum of shifted copies of states of a given `shape`, each times its coefficients."""

    taps: Taps
    shape: tuple[int, ...]

    @property
    def margins(self) -> list[tuple[int, int]]:
        return [(max(0, -min(x)), max(0, *x)) for x in zip(*self.taps, strict=True)] + [(0, 0)]

    def surround(self, states: Planes) -> Planes:
        """Add the margin, which XLA must not then simplify away."""

        def padded(states: Planes) -> Planes:
            return jax.lax.optimization_barrier(states.map(lambda x: jnp.pad(x, self.margins)))

        # XLA vectorises along the last axis that is longer than 1, and not if that has a margin.
        alone = self.shape[-1] == 1 and math.prod(self.shape) >= _WORTH_STORING
        return apart(padded, states) if alone else padded(states)

    def inside(self, surrounded: Planes, shift: tuple[int, ...] | None = None) -> Planes:
        steps = (0,) * len(self.shape) if shift is None else (*shift, 0)
        starts = [before + step for (before, _), step in zip(self.margins, steps, strict=True)]
        return surrounded[tuple(slice(a, a + n) for a, n in zip(starts, self.shape, strict=True))]

    def __call__(self, surrounded: Planes) -> Planes:
        return total([each * self.inside(surrounded, shift) for shift, each in self.taps.items()])
