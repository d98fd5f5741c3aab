"""Many small Gaussians at once. Variables are on the first axes, and the lanes on the last.

They are held as square roots, since a record from a slow detector predicts its next bin many orders
of magnitude better than nothing does, and subtracting covariances would leave no digits of that.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array


class Normal(NamedTuple):
    """Its covariance is `root·rootᵀ`, and `root` is lower triangular."""

    mean: Array
    root: Array

    def through(self, matrix: Array, noise: "Normal") -> "Normal":
        """The law of `matrix·z + noise`."""
        parts = apply(matrix, self.root), noise.root
        mean = apply(matrix, self.mean) + noise.mean
        columns = [jnp.broadcast_to(x, x.shape[:2] + mean.shape[1:]) for x in parts]
        return Normal(mean, triangular(jnp.concatenate(columns, 1)))

    def given(self, values: Array) -> tuple["Normal", Array, Array]:
        """The other variables given the first ones, their whitened surprise, and its ln density.

        The density leaves out its powers of 2π.
        """
        k = len(values)
        white = solve(self.root, values - self.mean[:k])
        log = -(white**2).sum(0) / 2 - sum(jnp.log(self.root[i, i]) for i in range(k))
        mean = self.mean[k:] + (self.root[k:, :k] * white[None]).sum(1)
        return Normal(mean, self.root[k:, k:]), white, log

    def without(self, count: int) -> "Normal":
        """The law of all but the first `count` variables."""
        return Normal(self.mean[count:], triangular(self.root[count:]))

    def draw(self, white: Array) -> Array:
        """The first variables, for as many standard normal numbers."""
        k = len(white)
        return self.mean[:k] + (self.root[:k, :k] * white[None]).sum(1)

    def merged(self, shares: Array) -> "Normal":
        """The Gaussian with the moments of a mixture, whose parts lie along the next axis."""
        mean = (shares[None] * self.mean).sum(1)
        apart = (self.mean - mean[:, None])[:, None]
        roots = jnp.broadcast_to(self.root, self.root.shape[:2] + shares.shape)
        columns = jnp.concatenate([roots, apart], 1)
        return Normal(mean, triangular(columns, shares[None], axes=(0, 1)))


def apply(matrix: Array, values: Array) -> Array:
    """`matrix` on the first axis of `values`."""
    flat = values.reshape(1, len(values), math.prod(values.shape[1:]))
    return (matrix[:, :, None] * flat).sum(1).reshape(len(matrix), *values.shape[1:])


def triangular(rows: Array, weights: Any = 1.0, axes: tuple[int, ...] = (0,)) -> Array:
    """The lower root of the products of `rows`, summed over their `axes`, by Gram and Schmidt."""
    size, columns, later = len(rows), [], tuple(axis + 1 for axis in axes)
    for done in range(size):
        products = (rows * (weights * rows[0])[None]).sum(later, keepdims=True)
        rows = rows[1:] - products[1:] / products[:1] * rows[:1]
        column = (products / jnp.sqrt(products[:1])).squeeze(later)
        columns.append(jnp.pad(column, [(done, 0)] + [(0, 0)] * (column.ndim - 1)))
    return jnp.stack(columns, 1)


def solve(root: Array, values: Array) -> Array:
    """The first rows of `root⁻¹·values`, as many as `values` has."""
    found: list[Array] = []
    for i, value in enumerate(values):
        known = sum(root[i, j] * earlier for j, earlier in enumerate(found))
        found.append((value - known) / root[i, i])
    return jnp.stack(found) if found else values
