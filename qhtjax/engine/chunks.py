"""Cutting many trajectories into tiles that fit the cache, and chunks that the host hands out."""

import collections
import concurrent.futures
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import tqdm

from qhtjax.engine.loop import Steppers
from qhtjax.tracing import compiled, full_precision, is_concrete, is_staging

T = TypeVar("T")

_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}


class Layout(NamedTuple):
    """`tile` trajectories step together, and one call from the host runs `tiles` such tiles."""

    tile: int
    tiles: int

    @property
    def chunk(self) -> int:
        return self.tile * self.tiles


def _on_cpu() -> bool:
    device = jax.config.jax_default_device or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def _workers() -> int:
    if not _on_cpu():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def lay_out(
    steppers: Steppers, count: int, bins: int, kept: int = 0, chunk: int | None = None
) -> Layout:
    """Plan for `count` trajectories, each of which keeps `kept` numbers until its tile ends."""
    footprint = sum(stepper.footprint for stepper in steppers)
    if _on_cpu():
        widest = 4096 if any(stepper.varies for stepper in steppers) else 256
        tile, work = min(widest, 2**17 // footprint, 2**24 // max(kept, 1)), 2**29
    else:
        tile, work = 2**27 // (8 * footprint + kept), 2**37
    tile = min(tile, chunk or tile)
    tile = min(1 << max(tile, 1).bit_length() - 1, 1 << (count - 1).bit_length())
    needed, tile_work = -(-count // tile), tile * bins * footprint
    if chunk:
        return Layout(tile, min(needed, max(1, chunk // tile)))
    # Chunks of a fraction of a second, and enough of them to occupy every core.
    chunks = -(-needed * tile_work // work)
    if needed * tile_work > work >> 6:
        chunks = -(-chunks // _workers()) * _workers()
    return Layout(tile, -(-needed // chunks))


def on_host(*inputs: Any) -> bool:
    """Whether a call can be driven from Python, chunk by chunk, instead of being traced whole."""
    return is_concrete(inputs) and not is_staging()


@functools.cache
def _compile(function: Callable, wide: bool) -> Callable:
    if not wide:
        return compiled(function)
    return eqx.filter_jit(full_precision(function), compiler_options=_WIDE_VECTORS)


@functools.cache
def _has_wide_vectors() -> bool:
    """Whether this XLA knows the option, which is not part of JAX's stable interface."""
    try:
        jax.jit(lambda: 0, compiler_options=_WIDE_VECTORS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def call(function: Callable[..., T], *args: Any) -> T:
    """Run `function` compiled: with tuned options if it is the outermost call, else nested."""
    return _compile(function, on_host(args) and _on_cpu() and _has_wide_vectors())(*args)


def each_chunk(run: Callable[[int], T], count: int, chunk: int, progress: tqdm.tqdm) -> Iterator[T]:
    """Yield `run(first)` for the first trajectory of each chunk, in order.

    XLA keeps a loop over small tiles on one core, so on a CPU the chunks run in threads.
    """
    if count <= chunk:
        yield run(0)
        progress.update(count)
        return
    settings = jax.config.jax_enable_x64, jax.config.jax_default_device  # these are per thread

    def work(first: int) -> T:
        with jax.enable_x64(settings[0]), jax.default_device(settings[1]):
            return jax.block_until_ready(run(first))

    workers = _workers()
    pending: collections.deque = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        for first in range(0, count, chunk):
            pending.append((pool.submit(work, first), min(chunk, count - first)))
            while pending and (len(pending) > workers or first + chunk >= count):
                future, size = pending.popleft()
                yield future.result()
                progress.update(size)


def progress_bar(total: int, show: bool) -> tqdm.tqdm:
    """A bar on standard error that appears only if the work takes more than a second."""
    return tqdm.tqdm(
        total=total, unit=" trajectories", unit_scale=True, delay=1, leave=False, disable=not show
    )
