"""The Monte Carlo loop as one GPU kernel, with every state held in registers.

It steps with the same functions as the XLA loop, and draws the same noise.
"""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.batch import review, start_tracks
from qhtjax.engine.fused.launch import LANES as LANES
from qhtjax.engine.fused.launch import scan_lanes
from qhtjax.engine.fused.numbers import refuse
from qhtjax.engine.loop import Draw, Schedule, Steppers, Tracks, advance, close_block, open_block
from qhtjax.engine.memory import most_bytes
from qhtjax.engine.noise import Words, block_noise
from qhtjax.models.interface import AbstractStepper

_FIRST_CAPABILITY = 9.0  # Hopper
_PREPARED_TOGETHER = 256  # bins


def choose_backend(backend: str) -> str:
    """Check a user's choice, and turn "auto" into "xla" or "kernel"."""
    if backend not in ("auto", "xla", "kernel"):
        raise ValueError(f'`backend` must be "auto", "xla" or "kernel", not {backend!r}.')
    if backend != "kernel":
        return "xla"  # the kernel becomes the default once it has been checked on a GPU
    if not supported():
        raise ValueError(
            'The GPU kernel needs an NVIDIA Hopper card or later. Use `backend="xla"`.'
        )
    return "kernel"


def supported() -> bool:
    device = jax.local_devices()[0]
    nvidia = device.platform == "gpu" and "NVIDIA" in device.device_kind
    return nvidia and float(device.compute_capability) >= _FIRST_CAPABILITY


class _Prepared(eqx.Module):
    """A `stepper` whose `prepare` looks bins up in a `table`, which starts at the bin `first`."""

    stepper: AbstractStepper
    table: Any
    first: Any

    def prepare(self, bins: Array) -> Any:
        return jax.tree.map(lambda leaf: leaf[bins - self.first], self.table)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stepper, name)


def prepared(stepper: AbstractStepper, first: Any, stop: Any, most: int) -> Any:
    """`stepper` for at `most` so many bins before `stop`, with their maps built by XLA."""
    if not stepper.varies:
        return stepper
    size = min(most, _PREPARED_TOGETHER)
    offsets = jnp.arange(math.ceil(most / size) * size, dtype=jnp.int32)
    bins = jnp.minimum(first + offsets, stop - 1)
    sizes = [
        x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(stepper.prepare, bins))
    ]
    if sum(sizes) > min(most_bytes(), 2**33):
        refuse(f"changes with time, and the maps of all bins would take {sum(sizes) / 1e9:.3g} GB")
    groups = jax.lax.map(stepper.prepare, bins.reshape(-1, size))
    table = jax.tree.map(lambda leaf: leaf.reshape(len(bins), *leaf.shape[2:]), groups)
    return _Prepared(stepper, table, first)


def log_ratios(steppers: Steppers, schedule: Schedule, keys: Words) -> tuple[Array, Array]:
    """The `(edges, lanes)` evidence for the first stepper, which draws, and each lane's status."""
    stepping = tuple(prepared(each, 0, schedule.bins, schedule.bins) for each in steppers)

    def run_segment(segment: Array, carry: tuple[Words, Tracks]) -> tuple[Any, Array]:
        keys, tracks = carry

        def run_block(index: Array, tracks: Tracks) -> Tracks:
            return _run_block(
                stepping, schedule, Draw(keys), schedule.bounds(segment, index), tracks
            )

        tracks = _count(schedule.blocks, run_block, tracks)
        return (keys, tracks), tracks[0].log_likelihood.minus(tracks[1].log_likelihood)

    start = keys, start_tracks(steppers, len(keys[0]))
    (_, tracks), ratios = scan_lanes(run_segment, start, schedule.segments)
    return jnp.pad(ratios, ((1, 0), (0, 0))), review(steppers, tracks, drawn=False)


def _run_block(
    steppers: Steppers, schedule: Schedule, draw: Draw, bounds: tuple[Array, Array], tracks: Tracks
) -> Tracks:
    """Noise comes two bins at a time, since that of a whole block would not fit in registers."""
    first, stop = bounds[0], jnp.minimum(bounds[1], bounds[0] + schedule.block)
    masked = schedule.padded or not schedule.even
    shape, dtype = steppers[0].noise_shape, steppers[0].dtype

    def run_pair(offset: Array, block: tuple) -> tuple:
        even = 2 * ((first >> 1) + offset)
        noises = block_noise(draw.keys, even, 2, True, shape, dtype)

        def run_bin(block: tuple, inputs: Any) -> tuple[tuple, None]:
            bin, noise = inputs
            rows = [each.prepare(jnp.minimum(bin, stop - 1)[None]) for each in steppers]
            shared = jax.tree.map(lambda leaf: leaf[0], rows)
            valid = (first <= bin) & (bin < stop) if masked else None
            return advance(steppers, draw, block, shared, noise, valid)[0], None

        return jax.lax.scan(run_bin, block, (even + jnp.arange(2, dtype=jnp.int32), noises))[0]

    pairs = schedule.block // 2 + (not schedule.even)
    return close_block(steppers, tracks, _count(pairs, run_pair, open_block(tracks)))


def _count(times: int, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    return jax.lax.fori_loop(0, times, lambda index, x: body(index.astype(np.int32), x), carry)
