"""Indexing by computed numbers. Registers have no addresses, so it is a chain of selections."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from qhtjax.engine.fused.arrays import filled
from qhtjax.engine.fused.numbers import Arithmetic, Number, check_size, differs_by_lane, is_known

_ZERO = np.int32(0)


@dataclasses.dataclass(frozen=True)
class Stored:
    """An array in memory, whose entries `load` gives by their flat index."""

    shape: tuple[int, ...]
    load: Callable[[Number], Number]

    def __getitem__(self, at: tuple[int, ...]) -> Number:
        return self.load(np.int32(np.ravel_multi_index(at, self.shape) if at else 0))


def loaded(array: np.ndarray | Stored) -> np.ndarray:
    check_size(math.prod(array.shape))
    return filled(array.shape, array.__getitem__) if isinstance(array, Stored) else array


def _candidates(do: Arithmetic, shape: Sequence[int], position: Sequence) -> Iterator[tuple]:
    """Each index that `position` may be, and whether it is."""
    choices = [
        range(max(int(x), 0), min(int(x) + 1, size)) if is_known(x) else range(size)
        for x, size in zip(position, shape, strict=True)
    ]
    for at in itertools.product(*choices):
        matches = (do("eq", x, np.int32(i)) for x, i in zip(position, at, strict=True))
        yield at, functools.reduce(functools.partial(do, "and"), matches, np.True_)


def pick(do: Arithmetic, array: np.ndarray | Stored, position: Sequence[Number]) -> Number:
    """The entry at a `position` inside `array`."""
    if isinstance(array, Stored) and not differs_by_lane(position):
        flat = _ZERO
        for x, size in zip(position, array.shape, strict=True):
            flat = do("add", do("mul", flat, np.int32(size)), x)
        return array.load(flat)
    entry = None
    for at, here in _candidates(do, array.shape, position):
        entry = array[at] if entry is None else do.select(here, array[at], entry)
    return entry


@dataclasses.dataclass(frozen=True)
class Windows:
    """Windows of `sizes` in an array of `shape`, as `lax.gather` and `lax.scatter` describe them.

    Attributes:
        starts: Where each window starts, along the last axis.
        within: The axes of the gathered array that run within a window.
        dropped: The array's axes for which it has none.
        started: The array's axes that `starts` gives.
        batched: For the array's batch axes, those of `starts`.
    """

    shape: Sequence[int]
    sizes: Sequence[int]
    starts: np.ndarray
    within: Sequence[int]
    dropped: Sequence[int]
    started: Sequence[int]
    batched: dict[int, int]

    @classmethod
    def one(cls, shape: Sequence[int], sizes: Sequence[int], starts: Sequence) -> "Windows":
        axes = range(len(shape))
        return cls(
            shape, sizes, filled([len(axes)], lambda i: starts[i[0]][()]), axes, (), axes, {}
        )

    def locate(self, do: Arithmetic, at: tuple[int, ...], clip: bool) -> tuple[list, Number]:
        """Where the gathered entry `at` lies, and whether it counts: windows that stick out are
        moved inside, and count only if they are to `clip`."""
        window = tuple(i for axis, i in enumerate(at) if axis not in self.within)
        position, counts = [_ZERO] * len(self.shape), np.True_
        for axis, given in zip(self.started, self.starts[window], strict=True):
            start, last = do.convert(given, np.int32), np.int32(self.shape[axis] - self.sizes[axis])
            position[axis] = do("min", do("max", start, _ZERO), last) if last else _ZERO
            counts = counts if clip else do("and", counts, do("eq", start, position[axis]))
        for axis, source in self.batched.items():
            position[axis] = np.int32(window[source])
        kept = (x for x in range(len(self.shape)) if x not in (*self.dropped, *self.batched))
        for axis, source in zip(kept, self.within, strict=True):
            position[axis] = do("add", position[axis], np.int32(at[source]))
        return position, counts

    def read(self, do: Arithmetic, array: Any, shape: Any, outside: Number = None) -> np.ndarray:
        """The gathered array of `shape`. With no value for `outside`, windows are clipped."""

        def entry(at: tuple[int, ...]) -> Number:
            position, counts = self.locate(do, at, outside is None)
            return do.select(counts, pick(do, array, position), outside)

        return filled(shape, entry)

    def write(
        self, do: Arithmetic, array: np.ndarray, updates: np.ndarray, merge: str, clip: bool
    ) -> np.ndarray:
        """`array` with `updates` set, or merged in by the operation `merge`."""
        array = array.copy()
        for at in np.ndindex(*updates.shape):
            position, counts = self.locate(do, at, clip)
            for target, here in _candidates(do, array.shape, position):
                new = do(merge, array[target], updates[at]) if merge else updates[at]
                array[target] = do.select(do("and", counts, here), new, array[target])
        return array


def gather_windows(shape: Sequence[int], starts: np.ndarray, axes: Any, sizes: Any) -> Windows:
    batched = dict(zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True))
    layout = axes.offset_dims, axes.collapsed_slice_dims, axes.start_index_map
    return Windows(shape, sizes, starts, *layout, batched)


def scatter_windows(shape: Sequence[int], starts: np.ndarray, axes: Any, updates: Any) -> Windows:
    batched = dict(zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True))
    layout = axes.update_window_dims, axes.inserted_window_dims, axes.scatter_dims_to_operand_dims
    lengths = (updates.shape[axis] for axis in layout[0])
    sizes = [1 if x in (*layout[1], *batched) else next(lengths) for x in range(len(shape))]
    return Windows(shape, sizes, starts, *layout, batched)
