"""The Monte Carlo loop as one Pallas Mosaic GPU kernel, with every state held in registers.

It steps with the same functions as the XLA loop, and draws the same noise.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.loop import (
    Draw,
    LogSum,
    Schedule,
    Steppers,
    Track,
    Tracks,
    advance,
    close_block,
    open_block,
)
from qhtjax.engine.noise import Words, pair_noise
from qhtjax.status import Status
from qhtjax.tracing import inside_kernel

LANES = 128  # the threads of one warpgroup

_FIRST_CAPABILITY = 9.0  # Hopper


def choose_backend(backend: str, steppers: Steppers) -> str:
    """Check a user's choice, and turn "auto" into "xla" or "kernel"."""
    if backend not in ("auto", "xla", "kernel"):
        raise ValueError(f'`backend` must be "auto", "xla" or "kernel", not {backend!r}.')
    if backend != "kernel":
        return "xla"  # the kernel becomes the default once it has been checked on a GPU
    if any(stepper.elementwise() is None for stepper in steppers):
        raise ValueError(
            "The GPU kernel takes Gaussian models of up to 8 variables, and "
            "time-independent quantum models of up to 3 levels, with "
            "lowering or diagonal operators behind the currents, at most one counter with few "
            'counts a bin, and no sub-steps. Use `backend="xla"`.'
        )
    if not supported():
        raise ValueError(
            'The GPU kernel needs an NVIDIA Hopper card or later. Use `backend="xla"`.'
        )
    return "kernel"


def supported() -> bool:
    device = jax.local_devices()[0]
    nvidia = device.platform == "gpu" and "NVIDIA" in device.device_kind
    return nvidia and float(device.compute_capability) >= _FIRST_CAPABILITY


def log_ratios(steppers: Steppers, schedule: Schedule, keys: Words) -> tuple[Array, Array]:
    """The `(edges, lanes)` evidence for the first stepper, which draws, and a status."""
    from jax.experimental import pallas as pl  # slow to import
    from jax.experimental.pallas import mosaic_gpu as plgpu

    lanes, dtype = len(keys[0]), steppers[0].dtype
    constants, unpack = pack(tuple(stepper.elementwise() for stepper in steppers))

    tables = [stepper.rows_by_bin for stepper in steppers]
    shapes = [None if table is None else table.shape for table in tables]
    flat = [constants[:1] if table is None else table.ravel() for table in tables]

    def body(constants: Any, first: Any, second: Any, high: Any, low: Any, ratios: Any) -> None:
        start = jax.lax.axis_index("lanes") * LANES
        here = pl.ds(start, LANES)

        def save(segment: Array, values: Array) -> None:
            ratios[pl.ds(segment * lanes + start, LANES)] = values

        words = high[here].astype(np.uint32), low[here].astype(np.uint32)
        with inside_kernel():
            shared = functools.partial(look_up, (first, second), shapes)
            run_lanes(unpack(constants), shared, schedule, words, dtype, save)

    launch = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((schedule.segments * lanes,), dtype),
        grid=(lanes // LANES,),
        grid_names=("lanes",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    ratios = launch(constants, *flat, *(word.astype(np.int32) for word in keys)).reshape(-1, lanes)
    return jnp.pad(ratios, ((1, 0), (0, 0))), jnp.int32(Status.OK)


def pack(tree: Any) -> tuple[Array, Callable[[Any], Any]]:
    """All leaves as one vector, and a function that rebuilds each as a NumPy array of scalars."""
    leaves, structure = jax.tree.flatten(tree)

    def unpack(vector: Any) -> Any:
        starts = np.cumsum([0] + [leaf.size for leaf in leaves]).tolist()
        rebuilt = [_load(vector, start, x.shape) for start, x in zip(starts, leaves, strict=False)]
        return jax.tree.unflatten(structure, rebuilt)

    return jnp.concatenate([leaf.ravel() for leaf in leaves]), unpack


def look_up(tables: Sequence[Any], shapes: Sequence[Any], bin: Array) -> list[Any]:
    """What each stepper's `prepare` gives for `bin`, from its flattened table of that shape."""
    return [
        shape and _load(table, jnp.minimum(bin, shape[0] - 1) * shape[1], shape[1:])
        for table, shape in zip(tables, shapes, strict=True)
    ]


def _load(vector: Any, start: Any, shape: tuple[int, ...]) -> np.ndarray:
    scalars = np.empty(math.prod(shape), object)
    for index in range(scalars.size):
        scalars[index] = vector[start + index]
    return scalars.reshape(shape)


def run_lanes(
    steppers: Steppers,
    shared: Callable[[Array], list[Any]],
    schedule: Schedule,
    keys: Words,
    dtype: Any,
    save: Callable[[Array, Array], None],
) -> None:
    """Run all bins, and `save` the evidence at the end of each segment."""
    proposal = Draw(keys)
    masked = schedule.padded or not schedule.even
    # Loop carries must be spread over the threads from the start, as the keys are.
    zero = keys[0].astype(jnp.int32).astype(dtype) * 0

    def run_block(segment: Array, index: Array, tracks: Tracks) -> Tracks:
        first, stop = schedule.bounds(segment, index)
        stop = jnp.minimum(stop, first + schedule.block)

        def run_pair(offset: Array, block: tuple) -> tuple:
            pair = (first >> 1) + offset
            noises = pair_noise(keys, pair.astype(np.uint32), steppers[0].noise_shape, dtype)
            for parity, noise in enumerate(noises):
                bin = 2 * pair + parity
                valid = (first <= bin) & (bin < stop) if masked else None
                block = advance(steppers, proposal, block, shared(bin), noise, valid)[0]
            return block

        pairs = schedule.block // 2 + (not schedule.even)
        block = jax.tree.map(lambda leaf: leaf + zero, open_block(tracks))
        return close_block(steppers, tracks, _count(pairs, run_pair, block))

    def run_segment(segment: Array, tracks: Tracks) -> Tracks:
        tracks = _count(schedule.blocks, lambda *args: run_block(segment, *args), tracks)
        save(segment, tracks[0].log_likelihood.minus(tracks[1].log_likelihood))
        return tracks

    states = [jax.tree.map(lambda leaf: leaf + zero, each.start(len(zero))) for each in steppers]
    _count(schedule.segments, run_segment, tuple(Track(x, LogSum(zero, zero)) for x in states))


def _count(times: int, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    return jax.lax.fori_loop(np.int32(0), np.int32(times), body, carry)
