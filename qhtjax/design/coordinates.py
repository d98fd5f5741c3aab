"""A user's parameters as the arrays that an optimiser moves: near 1 in size, and within bounds."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.inference.fitting.parameters import Layout
from qhtjax.tensors import from_torch

# Sizes between these keep the unit 1, so that learning rates mean what they say.
_SMALL, _LARGE = 1e-5, 10.0
_NARROW = 0.5  # in place of `_SMALL` for a width: a small start may grow, but not a narrow range


class Coordinates(eqx.Module):
    """Points have the structure of the parameters, with `None` for all that does not move.

    Attributes:
        units: Powers of two, so that a point on a bound gives exactly that bound.
        low, high: The bounds as points. Complex ones hold for each part.
    """

    start: Any
    units: Any
    low: Any
    high: Any
    fixed: Any

    def __init__(self, start: Any, bounds: Any) -> None:
        start = from_torch(start)
        layout = Layout(start, bounds)
        values, self.fixed = eqx.partition(layout.tree(layout.vector), eqx.is_inexact_array)
        low, high = (
            eqx.filter(layout.tree(x), eqx.is_inexact_array) for x in (layout.low, layout.high)
        )
        self.units = jax.tree.map(_unit, values, low, high)

        def scaled(given: Any, value: Any, unit: float) -> Array | None:
            if value is None:
                return None
            dtype = given.dtype if eqx.is_inexact_array(given) else value.dtype
            parts = np.array(value, np.result_type(value.dtype, float), ndmin=1)
            parts = (parts.view(float) / unit).view(parts.dtype)  # complex infinities do not divide
            return jnp.asarray(parts.reshape(value.shape), jax.dtypes.canonicalize_dtype(dtype))

        self.start, self.low, self.high = (
            jax.tree.map(scaled, start, each, self.units) for each in (values, low, high)
        )

    def parameters(self, point: Any) -> Any:
        values = jax.tree.map(lambda x, unit: x * unit, self.clip(point), self.units)
        return eqx.combine(values, self.fixed)

    def clip(self, point: Any) -> Any:
        """The nearest point within the bounds. On a bound its derivative is 1, not a half."""
        return _by_parts(
            lambda x, low, high: jnp.where(x < low, low, jnp.where(x > high, high, x)),
            point,
            self.low,
            self.high,
        )

    def unblocked(self, gradient: Any, point: Any) -> Any:
        """`gradient` without the parts whose descent would cross a bound."""

        def part(slope: Array, x: Array, low: Array, high: Array) -> Array:
            return jnp.where((x <= low) & (slope > 0) | (x >= high) & (slope < 0), 0, slope)

        return _by_parts(part, gradient, point, self.low, self.high)


def _unit(value: Any, low: Any, high: Any) -> float:
    """From the width of a leaf's bounds or, if it has none, from its size."""
    width = np.max(np.real(high) - np.real(low), initial=0)
    size, least = (width, _NARROW) if np.isfinite(width) else (np.max(abs(value)), _SMALL)
    return 1.0 if not size or least <= size <= _LARGE else 2.0 ** round(np.log2(size))


def _by_parts(function: Any, *trees: Any) -> Any:
    def apply(*leaves: Array) -> Array:
        if not jnp.iscomplexobj(leaves[0]):
            return function(*leaves)
        return jax.lax.complex(*(function(*map(part, leaves)) for part in (jnp.real, jnp.imag)))

    return jax.tree.map(apply, *trees)
