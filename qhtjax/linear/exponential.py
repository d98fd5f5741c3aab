"""The action of an exponential, `exp(A)·x`, by Taylor polynomials of a length found at run time.

A is any pytree of floats that maps arrays linearly. A traced length needs a `while` loop, which JAX
cannot reverse, so both derivatives are written out here. They cost a fixed multiple of the value.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array
from jax.interpreters import ad

from qhtjax.linear import native
from qhtjax.linear.pattern import Pattern
from qhtjax.linear.product import SparseMap, as_columns, as_trajectories, define, jvp_of
from qhtjax.tracing import array_module, full_precision, largest_member

_REACH = 3.0  # the largest norm in one step, beyond which the terms would cancel
LARGEST_NORM = 2e4 * _REACH
_LEAST_DEGREE = 3  # a second derivative needs terms even where A is zero

Generator = Callable[[Array], Array]


class Size(NamedTuple):
    """Bounds on the `norm` of a generator, and on the `frequency` at which states turn."""

    norm: Any
    frequency: Any


@functools.cache
def _largest_norms(tolerance: float) -> np.ndarray:
    """For each degree, the norm up to which the next term is within `tolerance` of the first."""
    degrees = np.arange(_LEAST_DEGREE, 64)
    norms = np.exp((math.log(tolerance) + scipy.special.gammaln(degrees + 2)) / degrees)
    return norms[norms < _REACH]


def _tolerances(dtype: Any) -> tuple[float, float]:
    """For the norm and the frequency. An error in a phase adds up, but one in a decay dies out."""
    eps = float(jnp.finfo(dtype).eps)
    return eps ** (0.5 if eps > 1e-10 else 0.7), eps**0.75


def polynomial(size: Size, dtype: Any) -> tuple[Array, Array]:
    """The steps and the degree for `size`. Callers refuse a norm above `LARGEST_NORM`."""
    xp = array_module(size)
    size = Size(*(xp.asarray(each, dtype) for each in size))
    steps = xp.where(size.norm <= LARGEST_NORM, xp.maximum(xp.ceil(size.norm / _REACH), 1), 1)
    norm, frequency = (
        (each / steps > _largest_norms(tolerance).astype(dtype)).sum(dtype=np.int32)
        for each, tolerance in zip(size, _tolerances(dtype), strict=True)
    )
    return steps.astype(np.int32), _LEAST_DEGREE + xp.maximum(norm, frequency)


def polynomial_passes(size: Size, dtype: Any) -> float:
    """How often `evolve` applies a generator of a concrete `size`."""
    return (
        math.prod(map(float, polynomial(size, dtype)))
        if size.norm <= LARGEST_NORM / 2
        else math.inf
    )


def evolve(
    generator: Generator, vectors: Array, size: Size, time: Any = 1.0, more: int = 0
) -> Array:
    """`exp(time·generator)` applied to `vectors`, with so many `more` terms than `size` needs.

    Neither `size` nor `time` has a derivative.
    """
    dtype = vectors.dtype
    size, time = jax.lax.stop_gradient((size, jnp.asarray(time, dtype)))
    steps, degree = map(largest_member, polynomial(Size(*(time * x for x in size)), dtype))
    highest = _LEAST_DEGREE + len(_largest_norms(_tolerances(dtype)[1])) + more
    counts = jnp.stack([steps, degree + more])
    return _evolve(generator, vectors, counts, time / steps.astype(dtype), highest=highest)


@eqx.filter_custom_jvp
def _evolve(
    generator: Generator, vectors: Array, counts: Array, time: Array, highest: int
) -> Array:
    """`counts` are the steps, each of which takes `time`, and their degree up to `highest`."""
    if isinstance(generator, SparseMap):
        operands = *_aligned(generator.table, vectors), counts, time
        return _series.bind(*operands, pattern=generator.pattern)
    return _with_loops(generator, vectors, counts, time)


@_evolve.def_jvp
def _evolve_jvp(primals: tuple, tangents: tuple, highest: int) -> tuple[Array, Array]:
    run = functools.partial(_evolve, highest=highest)
    result, changes = run(*primals), _with_zeros(tangents[:2], primals[:2])
    if not jax.tree.leaves(tangents[0]):
        return result, _linear(
            lambda given, change: run(given[0], change, *given[2:]),
            lambda given, cotangent: run(transposed(given[0]), cotangent, *given[2:]),
            *(primals, changes[1], result),
        )
    return result, _linear(
        functools.partial(_tangent, run),
        lambda given, cotangent: _gradient(given, cotangent, highest=highest),
        *(primals, changes, result),
    )


def _with_zeros(tangents: tuple, primals: tuple) -> tuple:
    return eqx.combine(tangents, jax.tree.map(jnp.zeros_like, primals))


def _tangent(run: Callable, primals: tuple, changes: tuple) -> Array:
    generator, vectors, *rest = primals
    return run(_WithTangent(generator, changes[0]), jnp.stack([vectors, changes[1]]), *rest)[1]


def _apply(generator: Generator, vectors: Array) -> Array:
    return generator(vectors)


class _WithTangent(eqx.Module):
    """The generator of a vector and its tangent together."""

    generator: Generator
    change: Any

    def __call__(self, both: Array) -> Array:
        primals, tangents = (self.generator, both[0]), (self.change, both[1])
        return jnp.stack(jax.jvp(_apply, primals, tangents))


class _Transposed(eqx.Module):
    generator: Generator

    def __call__(self, vectors: Array) -> Array:
        return jax.vjp(self.generator, vectors)[1](vectors)[0]


def transposed(generator: Generator) -> Generator:
    return generator.transposed if isinstance(generator, SparseMap) else _Transposed(generator)


@eqx.filter_custom_jvp
def _gradient(given: tuple, cotangent: Array, highest: int) -> tuple:
    """That of `cotangent·_evolve(*given)`, by the generator and by the vectors."""
    return _pull_back(given, cotangent, highest, fused=isinstance(given[0], SparseMap))


@_gradient.def_jvp
def _gradient_jvp(primals: tuple, tangents: tuple, highest: int) -> tuple[tuple, tuple]:
    """The Jacobian of a gradient is a Hessian, and so its own transpose."""
    pull_back = functools.partial(_pull_back, highest=highest, fused=False)

    def curvature(primals: tuple, changes: tuple) -> tuple:
        given, cotangent = primals
        return jax.jvp(lambda *x: pull_back(x + given[2:], cotangent), given[:2], changes)[1]

    result = _gradient(*primals, highest=highest)
    by_point, by_cotangent = _with_zeros((tangents[0][:2], tangents[1]), (result, primals[1]))
    first = _linear(curvature, curvature, primals, by_point, result)
    push = functools.partial(_tangent, _with_loops)
    return result, jax.tree.map(
        jnp.add, first, _linear(pull_back, push, primals[0], by_cotangent, result)
    )


def _pull_back(given: tuple, cotangent: Array, highest: int, fused: bool) -> tuple:
    """Steps are reversed in groups of about the root of their number, which stores no state."""
    generator, start, (steps, degree), time = given

    def advance(vectors: Array, steps: Array) -> Array:
        run = functools.partial(_evolve, highest=highest) if fused else _with_loops
        counts = jnp.stack([steps, degree])
        return jax.lax.cond(
            steps > 0, lambda: run(generator, vectors, counts, time), lambda: vectors
        )

    def reverse(vectors: Array, cotangent: Array) -> tuple:
        if not fused:
            return _reverse_step(generator, vectors, cotangent, degree, time, highest)
        operands = *_aligned(generator.table, vectors), cotangent, degree, time
        table, vectors = _reverse_series.bind(*operands, pattern=generator.pattern, highest=highest)
        return SparseMap(table.reshape(generator.table.shape), generator.pattern), vectors

    def in_groups() -> tuple:
        size = jnp.ceil(jnp.sqrt(steps.astype(jnp.float32))).astype(jnp.int32)

        def group(done: Array, found: tuple) -> tuple:
            stop = steps - done * size
            first = jnp.maximum(stop - size, 0)
            vectors = advance(start, first)

            def step(done: Array, found: tuple) -> tuple:
                part, cotangent = reverse(advance(vectors, stop - first - done - 1), found[1])
                return jax.tree.map(jnp.add, found[0], part), cotangent

            return jax.lax.fori_loop(np.int32(0), stop - first, step, found)

        nothing = jax.tree.map(jnp.zeros_like, generator), cotangent
        return jax.lax.fori_loop(np.int32(0), -(-steps // size), group, nothing)

    return jax.lax.cond(steps == 1, lambda: reverse(start, cotangent), in_groups)


@full_precision
def _with_loops(generator: Generator, vectors: Array, counts: Array, time: Array) -> Array:
    def step(_: Array, start: Array) -> Array:
        def horner(done: Array, rest: Array) -> Array:
            return start + generator(rest) * (time / (counts[1] - done).astype(time.dtype))

        return jax.lax.fori_loop(np.int32(0), counts[1], horner, start)

    return jax.lax.fori_loop(np.int32(0), counts[0], step, vectors)


@full_precision
def _reverse_step(
    generator: Generator, start: Array, cotangent: Array, degree: Any, time: Any, highest: int
) -> tuple:
    def change(generator: Generator, rest: Array, power: Array) -> Array:
        return generator(rest) * (time / power.astype(time.dtype))

    def forwards(done: Array, rests: Array) -> Array:
        return rests.at[done + 1].set(start + change(generator, rests[done], degree - done))

    rests = jnp.broadcast_to(start, (highest, *start.shape))
    rests = jax.lax.fori_loop(np.int32(0), degree - 1, forwards, rests)

    def backwards(power: Array, carry: tuple) -> tuple:
        parts = jax.vjp(functools.partial(change, power=power), generator, rests[degree - power])[
            1
        ](carry[1])
        return jax.tree.map(jnp.add, carry[0], parts), parts[1]

    found = jax.tree.map(jnp.zeros_like, generator), cotangent
    return jax.lax.fori_loop(np.int32(1), degree + 1, backwards, (found, cotangent))[0]


# A sparse map has its loops as primitives, which a CPU runs natively.


def _aligned(table: Array, vectors: Array) -> tuple[Array, Array]:
    table = jnp.asarray(table, vectors.dtype)
    return table.reshape(table.shape + (1,) * (vectors.ndim - table.ndim)), jnp.asarray(vectors)


def _series_on_cpu(table: Array, vectors: Array, *rest: Array, pattern: Pattern) -> Array:
    operands = (as_columns(x, vectors.shape[1:]) for x in (table, vectors))
    return native.series(pattern, *operands, *rest).reshape(vectors.shape)  # type: ignore[call-arg]


def _reverse_on_cpu(
    table: Array, vectors: Array, *rest: Array, pattern: Pattern, highest: int
) -> Any:
    batch, (cotangent, degree, time) = vectors.shape[1:], rest
    operands = (as_columns(x, batch) for x in (table, vectors, cotangent))
    by_table, by_vectors = native.series_pullback(pattern, *operands, degree, highest, time)  # type: ignore[call-arg]
    if by_table.size > table.size:
        shared = [axis for axis, length in enumerate(table.shape) if axis and length == 1]
        by_table = by_table.reshape(-1, *batch).sum(shared)
    return by_table.reshape(table.shape), by_vectors.reshape(vectors.shape)


def _reverse_anywhere(table: Array, *rest: Any, pattern: Pattern, **highest: Any) -> Any:
    return jax.tree.leaves(_reverse_step(SparseMap(table, pattern), *rest, **highest))


def _members(operands: Any, axes: Any, shared: bool) -> list[Array]:
    """Every member gets its own vectors, and its own table unless that may be `shared`."""
    *arrays, counts, time = operands
    arrays = as_trajectories(arrays, axes[:-2])
    size = max(x.shape[1] for x in arrays)
    spread = [jnp.broadcast_to(x, (len(x), size, *x.shape[2:])) for x in arrays]
    return [arrays[0] if shared else spread[0], *spread[1:], counts, time]


_series: Any = define(
    "sparse_series",
    {
        None: lambda table, *rest, pattern: _with_loops(SparseMap(table, pattern), *rest),
        "cpu": _series_on_cpu,
    },
    lambda table, vectors, *_, **__: vectors,
    lambda operands, axes, **rest: (_series.bind(*_members(operands, axes, True), **rest), 1),
    several=False,
)
_reverse_series: Any = define(
    "sparse_series_pullback",
    {None: _reverse_anywhere, "cpu": _reverse_on_cpu},
    lambda table, vectors, *_, **__: [table, vectors],
    lambda operands, axes, **rest: (
        _reverse_series.bind(*_members(operands, axes, False), **rest),
        [1, 1],
    ),
    several=True,
)


# A linear function with a transpose of its own. JAX's `custom_vjp` would rule out forward mode.


class _Pair(NamedTuple):
    """A linear function and its transpose, on lists: first the arrays that are fixed."""

    forwards: Callable[[list, list], list]
    backwards: Callable[[list, list], list]
    fixed: int
    results: tuple


def _linear(forwards: Callable, backwards: Callable, fixed: Any, changes: Any, like: Any) -> Any:
    """`forwards(fixed, changes)`, which has the shape of `like`."""
    (known, tree), (given, inputs), (shapes, outputs) = map(
        jax.tree.flatten, (fixed, changes, like)
    )

    def on_lists(function: Callable, structure: Any) -> Callable[[list, list], list]:
        return lambda known, given: jax.tree.leaves(
            function(jax.tree.unflatten(tree, known), structure.unflatten(given))
        )

    results = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in shapes)
    pair = _Pair(on_lists(forwards, inputs), on_lists(backwards, outputs), len(known), results)
    return jax.tree.unflatten(
        outputs, _linear_call.bind(*map(jnp.asarray, known + given), pair=pair)
    )


def _call(*operands: Any, pair: _Pair) -> list:
    return pair.forwards([*operands[: pair.fixed]], [*operands[pair.fixed :]])


def _call_transposed(cotangents: list, *operands: Any, pair: _Pair) -> list:
    found = pair.backwards([*operands[: pair.fixed]], [*map(ad.instantiate_zeros, cotangents)])
    pairs = zip(found, operands[pair.fixed :], strict=True)
    return [None] * pair.fixed + [x if ad.is_undefined_primal(y) else None for x, y in pairs]


def _call_batched(operands: Any, axes: Any, pair: _Pair) -> tuple[list, list]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    known = [*axes[: pair.fixed]]
    given = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[pair.fixed :], axes[pair.fixed :], strict=True)
    ]
    results = tuple(x.update(shape=(size, *x.shape)) for x in pair.results)
    pair = _Pair(*(jax.vmap(x, (known, 0)) for x in pair[:2]), pair.fixed, results)  # type: ignore[call-arg, arg-type]
    return _linear_call.bind(*operands[: pair.fixed], *given, pair=pair), [0] * len(results)


_linear_call = define(
    "linear_with_transpose",
    {None: _call},
    lambda *_, pair: pair.results,
    _call_batched,
    several=True,
)
ad.primitive_jvps[_linear_call] = jvp_of(_call)
ad.primitive_transposes[_linear_call] = _call_transposed
