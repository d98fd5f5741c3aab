"""Noise as a pure function of (key, hypothesis, trajectory, bin, draw).

The generator is Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as
1, 2, 3"), written out so that XLA and the GPU kernel fuse the same code into their loops.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.interface import NoiseShape
from qhtjax.solvers.bin_map import Noise
from qhtjax.solvers.rows import Rows
from qhtjax.status import python_integer
from qhtjax.tracing import once, side_by_side, sqrt, tuned_for_cpu

Words = tuple[Array, Array]

MOST_TRAJECTORIES = 2**40

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_MANY = 6  # normals, from which one stack of them compiles much faster than an array each
_UNIFORMS, _SUBSTEP_SHIFT = 1 << 15, 16  # where the kind of draw and the sub-step sit in a counter
_COIN = 1 << 14


class Count(NamedTuple):
    """A 64-bit count in two uint32 words, which needs no 64-bit mode."""

    high: Any
    low: Any

    @classmethod
    def of(cls, value: int) -> "Count":
        return cls(*(np.array(word, np.uint32) for word in divmod(value, 2**32)))

    def plus(self, amount: Any, high: Any = 0) -> "Count":
        """This count plus `high·2³² + amount`."""
        low = self.low + amount.astype(np.uint32)
        return Count(self.high + high + (low < self.low).astype(np.uint32), low)

    def below(self, other: "Count") -> Array:
        return (self.high < other.high) | ((self.high == other.high) & (self.low < other.low))

    def as_float(self, dtype: Any) -> Array:
        return self.high.astype(dtype) * 2.0**32 + self.low.astype(dtype)


def threefry(key: Words, counter: tuple[Any, Any]) -> Words:
    keys = *key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    left, right = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            left = left + right
            right = ((right << np.uint32(bits)) | (right >> np.uint32(32 - bits))) ^ left
        left = left + keys[(group + 1) % 3]
        right = right + keys[(group + 2) % 3] + np.uint32(group + 1)
    return left, right


def check_key(key: Any) -> None:
    dtype, shape = getattr(key, "dtype", None), np.shape(key)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (typed and shape == () or dtype == np.uint32 and shape == (2,)):
        raise ValueError("`key` must be one JAX key, such as `jax.random.key(0)`.")


def check_trajectories(trajectories: Any, least: int = 1, most: int = MOST_TRAJECTORIES) -> int:
    count = python_integer(trajectories, "trajectories", least=least)
    if count > most:
        raise ValueError(f"`trajectories` is {count:.3g}, and the limit is {most:.3g}.")
    return count


def trajectory_keys(key: Array, hypothesis: Any, trajectories: Count) -> Words:
    """A key for each trajectory. Threefry is a bijection, so no two are equal."""
    words = jax.random.bits(jax.random.fold_in(key, hypothesis), (2,), np.uint32)
    return threefry((words[0], words[1]), trajectories)


def uniform(word: Array, dtype: Any) -> Array:
    """A value in (0, 1] that keeps its 31 bits near 0, where rare events are decided."""
    return ((word >> np.uint32(1)).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-31


def coin(keys: Words, bin: Array, chances: Array) -> Array:
    """`True` with these `chances`, independently of the noise that steppers get."""
    word = threefry(keys, (bin.astype(np.uint32), np.uint32(_COIN)))[0]
    return once(uniform(word, chances.dtype) <= chances)


def normal_pair(words: Words, dtype: Any) -> tuple[Array, Array]:
    """Box and Muller's transform. It is finite for every input, and reaches 6.66σ."""
    radius = sqrt(jnp.abs(2 * jnp.log(uniform(words[0], dtype))))
    # Half the angle, by Taylor series: on a CPU these vectorise, and `sin` and `cos` do not.
    angle = (uniform(words[1], dtype) - 0.5) * math.pi
    cos: Any = 0.0
    sin: Any = 0.0
    for power in reversed(range(7 if jnp.finfo(dtype).bits == 32 else 11)):
        cos = cos * (angle * angle) + (-1) ** power / math.factorial(2 * power)
        sin = sin * (angle * angle) + (-1) ** power / math.factorial(2 * power + 1)
    sin = sin * angle
    return radius * (cos * cos - sin * sin), radius * (2 * sin * cos)


def block_noise(
    keys: Words, first: Array, length: int, even: bool, shape: NoiseShape, dtype: Any
) -> Noise:
    """The noise of `length` bins from the bin `first`, along a first axis.

    The bins `2k` and `2k + 1` share their calls to Threefry. `even` promises that `first` and
    `length` are even.
    """
    pairs = (first // 2).astype(np.uint32) + jnp.arange(length // 2 + (not even), dtype=np.uint32)
    substeps = jnp.arange(shape.substeps, dtype=np.uint32) << np.uint32(_SUBSTEP_SHIFT)
    stacked = shape.normals >= _MANY and shape.substeps == 1 and tuned_for_cpu()

    def draw(law: Callable, numbers: Any) -> Array:
        counters = pairs[:, None, None], numbers[None, :, None]
        both = law(threefry((keys[0][None, None], keys[1][None, None]), counters), dtype)
        single = shape.substeps == 1 and not stacked
        bins = side_by_side(*both).reshape(-1, *both[0].shape[1 + single :])
        return bins if even else jax.lax.dynamic_slice_in_dim(bins, first % 2, length)

    def draws(law: Callable, start: int, count: int) -> Rows:
        numbers = np.arange(start, start + count, dtype=np.uint32)
        return draw(law, numbers) if stacked else tuple(draw(law, k + substeps) for k in numbers)

    return Noise(
        draws(normal_pair, 0, shape.normals), draws(_uniform_pair, _UNIFORMS, shape.uniforms)
    )


def _uniform_pair(words: Words, dtype: Any) -> tuple[Array, Array]:
    return uniform(words[0], dtype), uniform(words[1], dtype)
