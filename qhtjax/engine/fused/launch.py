"""A loop over many lanes as one Pallas Mosaic GPU kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from qhtjax.engine.fused.arrays import known, single
from qhtjax.engine.fused.indexing import Stored, loaded
from qhtjax.engine.fused.numbers import Complex, Number, check_size, check_type
from qhtjax.engine.fused.program import Program, Values
from qhtjax.tracing import inside_kernel, is_concrete

T = TypeVar("T")

LANES = 128  # the threads of one warpgroup

_PRELOADED = 256  # entries of a shared array, up to which it is read before the loop


def scan_lanes(
    step: Callable[[Array, T], tuple[T, Array]], carry: T, times: int
) -> tuple[T, Array]:
    """Apply `step(index, carry)` so many `times`: the last carry, and its `(times, lanes)` outputs.

    The leaves of `carry` have the lanes on their last axis, and `step` is traced for one lane.
    What it closes over is shared by all lanes.
    """
    leaves, structure = jax.tree.flatten(carry)
    lanes = leaves[0].shape[-1]
    padded = -(-lanes // LANES) * LANES
    one = [jax.ShapeDtypeStruct((*x.shape[:-1], 1), x.dtype) for x in leaves]
    check_size(sum(x.size for x in one))
    jaxpr, shared = _trace(step, jax.tree.unflatten(structure, one))
    output = jax.ShapeDtypeStruct((times, 1), jaxpr.outvars[-1].aval.dtype)
    if padded * max(2 * x.size for x in (*one, output)) >= 2**31:
        raise ValueError("The GPU kernel would hold too many numbers. Lower `chunk_size`.")
    stored = [x for x in shared if _is_stored(x)]

    def body(start: Array, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        def here(row: Any) -> Any:
            return jax.ds(row * padded + start, LANES)

        program = Program(inputs[0][here(0)] > 0)
        memory = iter(inputs[1:])
        fixed = [
            _shared(program, next(memory), x) if _is_stored(x) else known(np.asarray(x))
            for x in shared
        ]

        def read(ref: Any, like: Any) -> np.ndarray:
            return loaded(_stored(program, lambda row: ref[here(row)], like))

        def write(ref: Any, first: Any, array: Any) -> None:
            parts = zip(*(jax.tree.leaves(x) for x in loaded(array).flat), strict=True)
            for row, number in enumerate(x for part in parts for x in part):
                number = program.do.convert(number, ref.dtype)
                ref[here(first + row)] = program.spread(number)

        def advance(values: Values, index: Number) -> Values:
            *values, result = program.run(jaxpr, [*fixed, single(index), *values])
            write(outputs[-1], index, result)
            return values

        values = [read(next(memory), like) for like in one]
        values = program.count(times, advance, values, [True] * len(values))
        for ref, array in zip(outputs, values, strict=False):
            write(ref, 0, array)

    def widened(leaf: Array) -> Array:
        return jnp.pad(leaf, [(0, 0)] * (leaf.ndim - 1) + [(0, padded - lanes)], mode="edge")

    def narrowed(flat: Array, like: Any) -> Array:
        return _from_memory(flat, (*like.shape[:-1], padded), like.dtype)[..., :lanes]

    inputs = [jnp.ones(padded, np.int32), *stored, *map(widened, leaves)]
    wide = [jax.ShapeDtypeStruct((*x.shape[:-1], padded), x.dtype) for x in (*one, output)]
    types = [jax.eval_shape(_to_memory, x) for x in wide]
    results = launch(body, [*map(_to_memory, inputs)], types, padded // LANES)
    *leaves, outputs = map(narrowed, results, (*one, output))
    return jax.tree.unflatten(structure, leaves), outputs


def launch(body: Callable, inputs: list[Array], types: list, groups: int) -> Sequence[Array]:
    """Run `body(first lane, inputs, outputs)` on references, for each group of `LANES` lanes."""
    from jax.experimental.pallas import mosaic_gpu as plgpu  # slow to import

    def kernel(*refs: Any) -> None:
        body(jax.lax.axis_index("lanes") * LANES, refs[: len(inputs)], refs[len(inputs) :])

    return plgpu.kernel(
        kernel,
        out_type=tuple(types),
        grid=(groups,),
        grid_names=("lanes",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*inputs)


def _trace(step: Callable, carry: Any) -> tuple[Any, list]:
    """The jaxpr of `step` without its dead code, and the shared arrays that it takes first."""
    with inside_kernel():
        closed = jax.make_jaxpr(step)(np.int32(0), carry)
    count = len(closed.consts)
    opened = jax.make_jaxpr(lambda consts, *args: jax.core.eval_jaxpr(closed.jaxpr, consts, *args))(
        closed.consts, np.int32(0), *jax.tree.leaves(carry)
    ).jaxpr
    kept = [False] * count + [True] * (len(opened.invars) - count)
    jaxpr, used = dce_jaxpr(opened, [True] * len(opened.outvars), instantiate=kept)
    return jaxpr, [x for x, needed in zip(closed.consts, used, strict=False) if needed]


def _is_stored(array: Any) -> bool:
    """Whether a shared `array` is read from memory, instead of being written into the code."""
    return array.size > _PRELOADED or not is_concrete(array)


def _shared(program: Program, ref: Any, like: Any) -> Stored:
    array = _stored(program, functools.partial(program.do.trace, ref.__getitem__), like)
    if like.size <= _PRELOADED:
        loaded(array)
    return array


def _stored(program: Program, load: Callable[[Number], Array], like: Any) -> Stored:
    """The array that `_to_memory` laid out."""

    def entry(index: Number) -> Number:
        if like.dtype.kind != "c":
            return program.do.convert(load(index), like.dtype)
        return Complex(load(index), load(program.do("add", index, np.int32(like.size))))

    return Stored(like.shape, entry)


def _to_memory(array: Array) -> Array:
    """A vector of floats or signed integers, with all real parts before the imaginary ones."""
    check_type(array.dtype)
    array, kind = jnp.ravel(array), array.dtype.kind
    if not array.size:  # Mosaic GPU takes no empty reference
        return jnp.zeros(1, np.int32)
    if kind == "c":
        return jnp.concatenate([array.real, array.imag])
    return array.astype(f"int{max(8 * array.dtype.itemsize, 32)}") if kind in "bu" else array


def _from_memory(flat: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    if 0 in shape:
        return jnp.zeros(shape, dtype)
    if dtype.kind == "c":
        return jax.lax.complex(*flat.reshape(2, *shape))
    return flat.reshape(shape).astype(dtype)
