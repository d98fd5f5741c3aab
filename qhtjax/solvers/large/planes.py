"""Complex arrays as real planes, since XLA does not vectorise complex numbers on a CPU."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

T = TypeVar("T")


def _plus(first: Any, second: Any) -> Any:
    return second if first is None else first if second is None else first + second


class Planes(eqx.Module):
    """The array `real + i·imag`. A part that is `None` is zero, and costs nothing."""

    __array_ufunc__ = None

    real: Any
    imag: Any = None

    @classmethod
    def of(cls, values: Any) -> "Planes":
        return cls(values.real, values.imag)

    def map(self, function: Callable[[Any], Any]) -> "Planes":
        """Apply a real, linear `function`."""
        return jax.tree.map(function, self)

    def __getitem__(self, index: Any) -> "Planes":
        return self.map(lambda part: part[index])

    def __add__(self, other: "Planes") -> "Planes":
        return Planes(_plus(self.real, other.real), _plus(self.imag, other.imag))

    def __sub__(self, other: "Planes") -> "Planes":
        return self + other.map(jnp.negative)

    def __mul__(self, other: Any) -> "Planes":
        """The product with other planes, or with something real."""
        if not isinstance(other, Planes):
            return self.map(lambda part: part * other)
        return self.product(operator.mul, other)

    def product(self, multiply: Callable[[Any, Any], Any], other: "Planes") -> "Planes":
        """The complex form of a real, bilinear product."""

        def by(part: Any) -> Planes:
            return Planes(None) if part is None else other.map(lambda x: multiply(part, x))

        crossed = by(self.imag)
        return by(self.real) - Planes(crossed.imag, crossed.real).conj()

    def conj(self) -> "Planes":
        return Planes(self.real, None if self.imag is None else -self.imag)

    @property
    def part(self) -> Array:
        """Either one, for its shape and type."""
        return self.imag if self.real is None else self.real

    @property
    def full(self) -> "Planes":
        """With zeros written out."""
        return Planes(
            *(jnp.zeros_like(self.part) if x is None else x for x in (self.real, self.imag))
        )

    @property
    def squared_size(self) -> Array:
        return functools.reduce(operator.add, (part * part for part in jax.tree.leaves(self)))

    def as_complex(self) -> Array:
        return jax.lax.complex(*jax.tree.leaves(self.full))


def without_zeros(tree: T) -> T:
    """A concrete `tree` whose planes have lost the parts that are zero."""

    def prune(node: Any) -> Any:
        if not isinstance(node, Planes):
            return node
        real, imag = (
            x if x is not None and np.asarray(x).any() else None for x in (node.real, node.imag)
        )
        return Planes(node.part if real is None and imag is None else real, imag)

    return jax.tree.map(prune, tree, is_leaf=lambda node: isinstance(node, Planes))
