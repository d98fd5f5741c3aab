"""Propagators for each digit of a gap, so that any gap is a short product of looked-up matrices."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.records.ticks import WORD, Ticks
from qhtjax.solvers.clicks.flow import ClickFlow, powers
from qhtjax.solvers.clicks.scaled import Scaled

MOST_PRODUCTS = 2**26  # multiplications that are held at once
_WIDTHS = 1, 2, 5, 10  # of a digit, in bits. Each divides a word and the widest.


class Digits(NamedTuple):
    """A gap of up to `2^bits` ticks, cut into digits of `width` bits."""

    bits: int
    width: int

    @classmethod
    def cheapest(cls, length: int, size: int, patterns: int, uses: int) -> "Digits":
        """For gaps of up to `length` ticks, where a digit costs `uses` times a matrix's entries."""
        bits = -(-length.bit_length() // _WIDTHS[-1]) * _WIDTHS[-1]

        def cost(digits: "Digits") -> float:
            products = patterns * digits.rows * size**3 * (digits.width > 1)
            fits = products <= MOST_PRODUCTS
            return products * digits.width + uses * digits.count * size**2 if fits else np.inf

        return min((cls(bits, width) for width in _WIDTHS), key=cost)

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.bits // self.width

    @property
    def rows(self) -> int:
        return self.count << self.width

    def places(self) -> np.ndarray:
        """The lowest bit of each digit, from the highest digit down."""
        return np.arange(self.count, dtype=np.int32)[::-1] * np.int32(self.width)

    def rows_of(self, gap: Ticks) -> Array:
        """`(count, lanes)` rows of the table."""
        places = self.places()[:, None]
        words = jnp.where(places < WORD, gap.low[None], gap.high[None])
        return (places // self.width << self.width) + (words >> places % WORD & 2**self.width - 1)


def tabulate(flow: ClickFlow, dead: Array, span: Any, digits: Digits) -> tuple[Scaled, Array]:
    """The table, with its rows on the first axis, and the longest gap as `powers` gives it.

    It has `digits.rows` rows for each pattern in `dead`, a row for each click from the last counter
    to the first, and a last row that does nothing.
    """
    size, dtype = len(flow.silent), flow.silent.dtype
    matrices, longest = powers(flow, dead, span, digits.bits)
    shape = len(dead), digits.count, 2**digits.width

    def by_bit(leaf: Array) -> Array:
        """`(bits, ..., patterns)` to `(width, ..., patterns, count)`."""
        return jnp.moveaxis(leaf.reshape(digits.count, digits.width, *leaf.shape[1:]), 0, -1)

    def factor(power: Scaled, is_set: Array) -> Scaled:
        def choose(leaf: Array, one: Array) -> Array:
            chosen = is_set.reshape((1,) * leaf.ndim + (-1,))
            return jnp.where(chosen, leaf[..., None], one[..., None, None]).reshape(
                *one.shape[:-1], -1
            )

        return jax.tree.map(choose, power, Scaled.identity(size, 1, dtype))

    def include(table: Scaled, inputs: tuple[Scaled, Array]) -> tuple[Scaled, None]:
        return factor(*inputs).composed(table), None

    values = np.arange(shape[-1], dtype=np.int32) >> np.arange(digits.width)[:, None]
    bits = jax.tree.map(by_bit, matrices), values % 2 == 1
    if digits.width == 1:
        gaps = factor(*jax.tree.map(lambda leaf: leaf[0], bits))
    else:
        start = Scaled.identity(size, int(np.prod(shape)), dtype)
        gaps = jax.lax.scan(jax.checkpoint(include), start, bits)[0]
    parts = gaps, Scaled.of(jnp.moveaxis(flow.clicks[::-1], 0, -1)), Scaled.identity(size, 1, dtype)
    return jax.tree.map(lambda *x: jnp.moveaxis(jnp.concatenate(x, -1), -1, 0), *parts), longest


def look_up(table: Scaled, rows: Array) -> Scaled:
    """One row of `table` for each lane."""
    return jax.tree.map(
        lambda leaf: jnp.moveaxis(jnp.take(leaf, rows, 0, mode="clip"), 0, -1), table
    )
