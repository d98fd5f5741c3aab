"""Whole numbers of clock ticks, held exactly whether or not JAX has 64-bit types."""

import math
from typing import Any, NamedTuple

import numpy as np

WORD = 30  # bits, which leaves an int32 room for a carry
MOST_TICKS = 2 ** (2 * WORD) - 1


class Ticks(NamedTuple):
    """`high·2³⁰ + low` in two int32 arrays, with `0 ≤ low < 2³⁰`."""

    high: Any
    low: Any

    @classmethod
    def of(cls, whole: Any) -> "Ticks":
        whole = np.asarray(whole, np.int64)
        return cls(*(np.asarray(x, np.int32) for x in (whole >> WORD, whole & (2**WORD - 1))))

    @property
    def whole(self) -> np.ndarray:
        """As NumPy's int64, which traced ticks cannot be."""
        return (np.asarray(self.high, np.int64) << WORD) + np.asarray(self.low)

    def as_float(self, dtype: Any) -> Any:
        return self.high.astype(dtype) * 2.0**WORD + self.low.astype(dtype)

    def plus(self, other: "Ticks") -> "Ticks":
        return _carried(self.high + other.high, self.low + other.low)

    def minus(self, other: "Ticks") -> "Ticks":
        return _carried(self.high - other.high, self.low - other.low)

    def below(self, other: "Ticks") -> Any:
        return (self.high < other.high) | ((self.high == other.high) & (self.low < other.low))


def _carried(high: Any, low: Any) -> Ticks:
    return Ticks(high + (low >> WORD), low & (2**WORD - 1))


def finest_resolution(duration: float) -> float:
    """The smallest power of two that counts `duration` in ticks, finer than a float64 can."""
    return math.ldexp(1.0, math.frexp(duration)[1] - 2 * WORD)


def to_ticks(times: Any, resolution: float) -> np.ndarray:
    """The nearest whole ticks. A time too far away to count is held just out of range."""
    ticks = np.rint(np.asarray(times, np.float64) / resolution)
    return np.clip(ticks, -MOST_TICKS - 1, MOST_TICKS + 1).astype(np.int64)
