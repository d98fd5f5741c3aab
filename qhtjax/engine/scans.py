"""Loops whose reverse mode keeps a number of states that grows as the root of their length."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.tracing import bounded_loop

T = TypeVar("T")

KEPT = "kept"  # names values that cost more to repeat than to keep
MOST_KEPT = 256  # states that reverse mode may keep, before it recomputes them group by group


def recomputed(function: Callable[..., T], keep: bool = False) -> Callable[..., T]:
    """`function` as a loop's body, of which reverse mode keeps the inputs.

    With `keep`, it also keeps the values named `KEPT`.
    """
    policy = jax.checkpoint_policies.save_only_these_names(KEPT) if keep else None
    return jax.checkpoint(function, prevent_cse=False, policy=policy)


def scan(function: Callable, carry: Any, inputs: Any, length: int) -> tuple[Any, Any]:
    return jax.lax.scan(function, carry, inputs, length, unroll=length == 1)


def counted_scan(function: Callable, carry: Any, inputs: Any, length: int) -> tuple[Any, Any]:
    """A scan of `function(index, carry, input)` that stores no array of indices."""
    size = _group_size(length)
    groups = -(-length // size)
    spare = groups * size - length

    def step(counted: tuple[Array, Any], given: Any) -> tuple[tuple[Array, Any], Any]:
        index, before = counted
        after, output = function(jnp.minimum(index, length - 1) if spare else index, before, given)
        if spare:
            after = jax.tree.map(lambda a, b: jnp.where(index < length, a, b), after, before)
        return (index + 1, after), output

    def split(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, spare)] + [(0, 0)] * (leaf.ndim - 1))
        return padded.reshape(groups, size, *leaf.shape[1:])

    def join(leaf: Array) -> Array:
        return leaf.reshape(groups * size, *leaf.shape[2:])[:length]

    start = jnp.zeros((), jnp.int32), carry
    if groups == 1:
        (_, carry), outputs = scan(step, start, inputs, length)
        return carry, outputs
    group = recomputed(lambda counted, given: scan(step, counted, given, size))
    (_, carry), outputs = scan(group, start, jax.tree.map(split, inputs), groups)
    return carry, jax.tree.map(join, outputs)


def _group_size(length: int) -> int:
    """Near the root of a long `length`, and with as little padding as can be."""
    if length <= MOST_KEPT:
        return length
    root = math.isqrt(length)
    return min(range(root // 2, 2 * root), key=lambda size: (-length % size, abs(size - root)))


def while_loop(unfinished: Callable[[T], Any], step: Callable[[T], T], carry: T, most: Any) -> T:
    """`jax.lax.while_loop`, which reverse mode can follow if it is told the `most` steps."""
    if most is None:
        return jax.lax.while_loop(unfinished, step, carry)

    size = most if most <= MOST_KEPT // 4 else math.isqrt(most)

    def group(carry: T) -> T:
        return _repeat(size, recomputed(_if(unfinished, step)), carry)

    if size == most:
        return group(carry)
    return _repeat(-(-most // size), recomputed(_if(unfinished, group)), carry)


def for_loop(times: Array, step: Callable[[Array, T], T], carry: T, most: int | None) -> T:
    """A short `while_loop` for a traced number of `times`, of which reverse mode keeps all."""
    if most is None:
        return jax.lax.fori_loop(np.int32(0), times, step, carry)
    return bounded_loop(times, step, carry, most)


def _if(condition: Callable[[T], Any], step: Callable[[T], T]) -> Callable[[T], T]:
    return lambda carry: jax.lax.cond(condition(carry), step, lambda same: same, carry)


def _repeat(times: int, step: Callable[[T], T], carry: T) -> T:
    return scan(lambda carry, _: (step(carry), None), carry, None, times)[0]
