"""Matrices in which each entry has a power of two of its own, so that none underflows.

A long gap can push a bright state down by e⁻¹⁰⁰⁰⁰, and the next click can then prove it right.
Powers of two add no rounding error, and derivatives flow through the mantissas alone.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers.rows import binary_exponent, power_of_two
from qhtjax.tracing import once

_LARGE = 20  # rows, from which an ordinary product is worth trying first


class Scaled(NamedTuple):
    """`mantissa·2^(exponent + shift)`, as `(rows, columns, lanes)` with a `shift` for each lane.

    The powers are whole numbers held as floats, which cannot overflow.
    """

    mantissa: Array
    exponent: Array
    shift: Array

    @classmethod
    def of(cls, values: Array) -> "Scaled":
        largest = jnp.abs(jax.lax.stop_gradient(values)).max((0, 1))
        shift = once(binary_exponent(largest))
        mantissa = values * power_of_two(-shift, values.dtype)[None, None]
        return cls(mantissa, jnp.zeros_like(values), shift.astype(values.dtype))

    @classmethod
    def identity(cls, size: int, lanes: int, dtype: Any) -> "Scaled":
        ones = jnp.broadcast_to(jnp.eye(size, dtype=dtype)[..., None], (size, size, lanes))
        return cls(ones, jnp.zeros_like(ones), jnp.zeros(lanes, dtype))

    @property
    def plain(self) -> Array:
        return self.mantissa * _power(self.exponent + self.shift[None, None])

    def times(self, other: "Scaled") -> "Scaled":
        """The matrix product in each lane."""
        return self._product(other)._normalised()

    def composed(self, other: "Scaled") -> "Scaled":
        """`times` for propagators, whose largest power goes into the `shift`.

        An entry that is small only because little time has passed keeps the power of the
        diagonal. Its derivative need not be as small as it is, and would overflow.
        """
        if len(self.mantissa) < _LARGE:
            product = self._product(other)
        else:
            in_range = self._depth() + other._depth() < -jnp.finfo(self.shift.dtype).minexp - 16
            product = jax.lax.cond(in_range, Scaled._plain_product, Scaled._product, self, other)
        diagonal = product.exponent + _exponents(product.mantissa).astype(self.shift.dtype)
        diagonal = jnp.diagonal(diagonal).T
        floor = jnp.minimum(diagonal[None], diagonal[:, None])
        mantissa, exponent, shift = product._normalised(floor)
        top = _top(mantissa, exponent, (0, 1))
        return Scaled(mantissa, exponent - top, shift + top[0, 0])

    def divided_by_sum(self, weights: Array) -> tuple["Scaled", Array, Array]:
        """This over the sum `size·2^power` of its entries times `weights`; `size`; and `power`."""
        size, top = _sum(self.mantissa * weights[..., None], self.exponent, (0, 1))
        mantissa = self.mantissa / jnp.where(size == 0, jnp.inf, size)[None, None]
        divided = Scaled(mantissa, self.exponent - top[None, None], jnp.zeros_like(self.shift))
        return divided, size, top + self.shift

    def _product(self, other: "Scaled") -> "Scaled":
        terms = self.mantissa[:, :, None] * other.mantissa[None]
        exponents = self.exponent[:, :, None] + other.exponent[None]
        return Scaled(*_sum(terms, exponents, (1,)), self.shift + other.shift)

    def _plain_product(self, other: "Scaled") -> "Scaled":
        factors = (x.mantissa * _power(x.exponent) for x in (self, other))
        product = jnp.einsum("ijl,jkl->ikl", *factors)
        return Scaled(product, jnp.zeros_like(product), self.shift + other.shift)

    def _depth(self) -> Array:
        return -jnp.where(self.mantissa != 0, self.exponent, 0).min()

    def _normalised(self, floor: Array | None = None) -> "Scaled":
        change = _exponents(self.mantissa).astype(self.shift.dtype)
        if floor is not None:
            change = jnp.maximum(change, floor - self.exponent)
        factor = power_of_two(_as_integer(-change), change.dtype)
        return Scaled(self.mantissa * factor, self.exponent + change, self.shift)


def _exponents(mantissa: Array) -> Array:
    return once(binary_exponent(jax.lax.stop_gradient(mantissa)))


def _top(mantissa: Array, exponent: Array, axes: tuple[int, ...]) -> Array:
    """The largest exponent of the entries that are not zero; if all are, of any."""
    top = jnp.where(mantissa != 0, exponent, -jnp.inf).max(axes, keepdims=True)
    return jnp.where(top > -jnp.inf, top, exponent.max(axes, keepdims=True))


def _sum(mantissa: Array, exponent: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    top = _top(mantissa, exponent, axes)
    return (mantissa * _power(exponent - top)).sum(axes), top.squeeze(axes)


def _power(exponent: Array) -> Array:
    """`2^exponent`, capped. Only a zero gets a large factor, which serves its derivative."""
    cap = jnp.finfo(exponent.dtype).maxexp // 4
    return power_of_two(_as_integer(jnp.minimum(exponent, cap)), exponent.dtype)


def _as_integer(exponent: Array) -> Array:
    return jnp.clip(exponent, -2048, 2048).astype(jnp.int32)
