"""Cutting many trajectories into tiles that fit the cache, and chunks that the host hands out."""

import collections
import concurrent.futures
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import tqdm

from qhtjax.engine.loop import Steppers
from qhtjax.engine.tuning import WORKER
from qhtjax.linear.native import cores_occupied, count_cores
from qhtjax.tracing import on_cpu

T = TypeVar("T")

# The workers of all processes, while those share their chunks.
ALL_WORKERS = contextvars.ContextVar("all_workers", default=0)


class Layout(NamedTuple):
    """`tile` trajectories step together, and one call from the host runs `tiles` such tiles."""

    tile: int
    tiles: int

    @property
    def chunk(self) -> int:
        return self.tile * self.tiles


def _devices() -> list[Any]:
    """Those that chunks go round. Threads use the cores, so more CPU devices only compile more."""
    chosen = jax.default_device.value
    if on_cpu() or isinstance(chosen, jax.Device):
        return [chosen]
    return jax.local_devices(backend=chosen)


def local_workers() -> int:
    """How many chunks this process runs at once."""
    return count_cores() if on_cpu() else len(_devices())


def lay_out(
    steppers: Steppers, count: int, bins: int, kept: int = 0, chunk: int | None = None
) -> Layout:
    """Plan for `count` trajectories, each of which keeps `kept` numbers until its tile ends."""
    footprint = sum(stepper.footprint for stepper in steppers)
    if on_cpu():
        widest = 4096 if any(stepper.varies for stepper in steppers) else 512
        fitting, most = min(widest, 2**17 // footprint), min(2**24 // max(kept, 1), chunk or 2**24)
        tile = min(most, *(stepper.tile(fitting, min(most, count)) for stepper in steppers))
        work = 2**29
    else:
        tile, work = 2**27 // (8 * footprint + kept), 2**37
    tile = min(tile, chunk or tile)
    tile = min(1 << max(tile, 1).bit_length() - 1, 1 << (count - 1).bit_length())
    needed, tile_work = -(-count // tile), tile * bins * footprint
    if chunk:
        return Layout(tile, min(needed, max(1, chunk // tile)))
    # Chunks of a fraction of a second, and enough of them to occupy every worker.
    workers = (ALL_WORKERS.get() or local_workers()) if needed * tile_work > work >> 6 else 1
    each, rounds = -(-needed // workers), -(-needed * tile_work // work // workers)
    rounds = min(
        range(rounds, 2 * rounds + 1)[:64], key=lambda n: -(-each // n) * n
    )  # least padding
    return Layout(tile, -(-each // rounds))


def each_chunk(run: Callable[[int], T], count: int, chunk: int, progress: tqdm.tqdm) -> Iterator[T]:
    """Yield `run(first)` for the first trajectory of each chunk, in order.

    XLA keeps a loop over small tiles on one core, so on a CPU the chunks run in threads.
    Accelerators take them in turn.
    """
    if count <= chunk:
        yield run(0)
        progress.update(count)
        return
    double, devices = jax.enable_x64.value, _devices()  # these settings are per thread

    def work(first: int) -> T:
        device = devices[first // chunk % len(devices)]
        with jax.enable_x64(double), jax.default_device(device), cores_occupied(True):
            return jax.block_until_ready(run(first))

    workers = local_workers()
    pending: collections.deque = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(workers, WORKER) as pool:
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
