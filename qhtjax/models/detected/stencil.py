"""Points whose signed weights reproduce any given moments, up to some degree."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import hermite_e

_COVER = 0.7  # of the points' range, which moments may fill before it is stretched


class Stencil(NamedTuple):
    """Its arrays are NumPy constants.

    Attributes:
        powers: `(moments, variables)`, by rising degree.
        points: `(variables, moments)`.
        weights: The matrix from the moments to the weights of the points.
        tail: `1/√(powers!)` for the moments of the highest degree, else 0. It turns them into the
            last terms of a Hermite series, whose size tells the error.
    """

    powers: Any
    points: Any
    weights: Any
    tail: Any

    def monomials(self, values: Array) -> Array:
        """`(variables, ...)` values to `(moments, ...)`."""
        rising = [jnp.ones_like(values)]
        for _ in range(self.powers.max()):
            rising.append(rising[-1] * values)
        table, result = jnp.stack(rising, 1), jnp.ones((1, *values.shape[1:]), values.dtype)
        for row, powers in zip(table, self.powers.T, strict=True):
            result = result * row[powers]
        return result

    def stretches(self, moments: Array) -> Array:
        """For each variable and lane, a factor from 1 up on the points, to cover these `moments`.

        Points that fall short have huge weights of both signs, whose rounding spoils their sum.
        """
        even = int(self.powers.max()) // 2 * 2
        alone = (self.powers == even) & (self.powers.sum(1, keepdims=True) == even)
        reach = _COVER * abs(self.points).max().item()
        return (1 + abs(moments[alone.argmax(0).astype(np.int32)]) / reach**even) ** (1 / even)


def stencil(variables: int, degree: int, dtype: Any) -> Stencil:
    """It suits moments of a spread up to 1 or so, and errs little on smaller ones."""
    found = _stencil(variables, degree)
    return Stencil(found.powers, *(array.astype(dtype) for array in found[1:]))


@functools.cache
def _stencil(variables: int, degree: int) -> Stencil:
    choices = itertools.combinations_with_replacement(range(variables + 1), degree)
    powers = np.array([np.bincount(x, minlength=variables + 1)[1:] for x in choices], np.int32)
    nodes = hermite_e.hermegauss(degree + 1)[0] * 0.1 * math.sqrt(degree + 1)
    points = nodes[np.argsort(abs(nodes), kind="stable")][powers].T
    vandermonde = (points[None] ** powers[:, :, None]).prod(1)
    sizes = abs(vandermonde).max(1, keepdims=True)
    factorials = np.array([math.prod(map(math.factorial, row)) for row in powers], float)
    tail = (powers.sum(1) == degree) / np.sqrt(factorials)
    return Stencil(powers, points, np.linalg.inv(vandermonde / sizes) / sizes.T, tail)


def deconvolution(powers: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Points u, and the matrix from a likelihood's values there to the moments of its signal.

    If the density of u is that of a signal s blurred by unit noise, `E[sⁿ] = E[Heₙ(u)]`.
    """
    line, weights = hermite_e.hermegauss(nodes)
    table = hermite_e.hermevander(line, powers.max()) * (weights / weights.sum())[:, None]
    grid = np.array(list(itertools.product(range(nodes), repeat=powers.shape[1])))
    return line[grid], table[grid[None], powers[:, None]].prod(2)
