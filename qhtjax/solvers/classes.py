"""Sorting levels into classes that reach each other, and finding which classes feed which."""

import graphlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from qhtjax.linear.sparse import Sparse
from qhtjax.tracing import array_module, full_precision, is_concrete

MOST_LINKED = 64  # classes that feed or are fed; more are merged with their neighbours
MOST_KNOWN = 256  # the same, where they are concrete and a step costs as much as all their pairs
_FEW = 4  # levels, which may be unrolled and so are never grouped
_NO_EDGES = np.zeros((2, 0), int)


class Classes(eqx.Module):
    """Groups of levels, each of which lies within one class.

    Attributes:
        reaches: `[to, from]` for the first groups, with a true diagonal. The rest have no links.
        labels: The group of each level, or `None` if each is its own.
        rungs: For each group, 1 plus the number of those that it feeds and that can sink; or 0
            if there are none and nothing feeds it.
        feed: False only if it is known that no class feeds another.
    """

    reaches: Any
    labels: Any
    rungs: Any
    feed: bool = eqx.field(static=True)

    def __init__(self, reaches: Any, labels: Any, count: int) -> None:
        xp, feeds = array_module(reaches), reaches & ~reaches.T
        sinks = ~reaches.all(1) | (count > len(reaches))  # what all others feed never does
        below = (feeds & sinks[:, None]).sum(0, dtype=np.int32)
        rungs = xp.where((below > 0) | feeds.any(1), below + 1, below)
        self.reaches, self.labels = reaches, labels
        self.rungs = xp.pad(rungs, (0, count - len(reaches)))
        self.feed = xp is not np or bool(feeds.any())

    @property
    def count(self) -> int:
        return len(self.rungs)

    def reversed(self, end: Any) -> "Classes":
        """Those of the transposed map, whichever edge it runs back from."""
        return Classes(self.reaches.T, self.labels, self.count)

    def shared_out(self, owners: np.ndarray) -> "Classes":
        """Those of new levels, each of which is in the class of one of the old, its owner."""
        labels = owners.astype(np.int32) if self.labels is None else self.labels[owners]
        return Classes(self.reaches, labels, self.count)

    @property
    def links(self) -> Any:
        """`[to, from]` for every two levels: whether weight can get from one to the other."""
        if self.labels is None:
            return self.reaches
        xp = array_module(self)
        padded = xp.pad(self.reaches, (0, self.count - len(self.reaches)))
        return xp.asarray(padded | np.eye(self.count, dtype=bool))[self.labels][:, self.labels]


def edges(links: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """The rows, columns and values of an array, or of a `Sparse` with only real parts."""
    if isinstance(links, Sparse):
        return links.layout.entries.rows, links.layout.entries.columns, links.values
    return *np.indices(links.shape).reshape(2, -1), links.ravel()  # type: ignore[return-value]


def as_matrix(links: Any) -> Any:
    if not isinstance(links, Sparse):
        return links
    return Sparse(links.values.astype(np.float32), links.layout).toarray().real != 0


def find_classes(links: Any, lapsing: Any = None, most: int = MOST_KNOWN) -> Classes | None:
    """The communicating classes of the booleans `links[to, from]`; `None` for a single one.

    Links that are only `lapsing` link nothing, but the classes that they could link come first.
    """
    size, concrete = len(links), is_concrete(links)
    if size <= (_FEW if concrete else MOST_LINKED):
        links = as_matrix(links)
        return _classes(closure(np.asarray(links) if concrete else links), None, size)

    def graph(*both: Any) -> list[np.ndarray]:
        found = (None if each is None else edges(each) for each in both)
        return [_NO_EDGES if x is None else np.stack(x[:2])[:, x[2]] for x in found]

    return _on_host(graph, size, most, links, lapsing)


def _classes(reaches: Any, labels: Any, count: int) -> Classes | None:
    one = count == 1 or (is_concrete(reaches) and len(reaches) == count and reaches.all())
    return None if one else Classes(reaches, labels, count)


def _on_host(graph: Callable, size: int, most: int, *given: Any) -> Classes | None:
    """`_condense` the edges of `graph(*given)` now or, on traced values, when they are known."""
    if is_concrete(given):
        return _classes(*_condense(size, most, *graph(*jax.device_get(given))))
    most = min(size, MOST_LINKED)

    def padded(*given: Any) -> tuple[np.ndarray, np.ndarray]:
        reaches, labels, _ = _condense(size, most, *graph(*jax.tree.map(np.asarray, given)))
        return np.pad(reaches, (0, most - len(reaches))) | np.eye(most, dtype=bool), labels

    shapes = jax.ShapeDtypeStruct((most, most), bool), jax.ShapeDtypeStruct((size,), np.int32)
    reaches, labels = jax.pure_callback(padded, shapes, *given, vmap_method="sequential")
    return _classes(reaches, labels, size)


@full_precision
def closure(links: Any) -> Any:
    """`[..., to, from]`: whether some path of `links` leads from one level to the other."""
    size = links.shape[-1]
    reaches = links | np.eye(size, dtype=bool)[(None,) * (links.ndim - 2)]
    for _ in range(max(size - 2, 0).bit_length()):
        reaches = reaches.astype(np.float32) @ reaches.astype(np.float32) > 0
    return reaches


def _condense(
    size: int, most: int, lasting: Any, lapsing: Any
) -> tuple[np.ndarray, np.ndarray, int]:
    """`Classes` for the first `size` nodes of a graph. At `most` so many are linked."""
    targets, sources = lasting
    nodes = max(size, targets.max(initial=0) + 1)
    graph = scipy.sparse.coo_array((np.ones(len(targets), bool), (targets, sources)), (nodes,) * 2)
    found, islands = (connected_components(graph, connection=x)[1] for x in ("strong", "weak"))
    edges = np.stack([found[targets], found[sources]])
    edges = np.unique(edges[:, edges[0] != edges[1]], axis=1)

    sorter: graphlib.TopologicalSorter = graphlib.TopologicalSorter()
    for target, source in edges.T.tolist():
        sorter.add(target, source)
    ends = found[lapsing]
    for group in np.unique(ends[:, ends[0] != ends[1]]).tolist():
        sorter.add(group)
    island = np.zeros(found.max() + 1, int)
    island[found] = islands
    bridges = scipy.sparse.coo_array(
        (np.ones(ends.shape[1], bool), tuple(island[ends])), graph.shape
    )
    region = connected_components(bridges, directed=False)[1][island]
    linked = np.array(sorted(sorter.static_order(), key=lambda x: (region[x], island[x])), int)
    alone, kept = np.setdiff1d(found[:size], linked), min(len(linked), most)

    groups = np.zeros(len(island), np.int32)
    groups[linked] = _merged([region[linked], island[linked], linked], kept)
    groups[alone] = kept + np.arange(len(alone))
    links = np.zeros((max(kept, 1),) * 2, bool)
    links[tuple(groups[edges])] = True
    return closure(links), groups[found[:size]], kept + len(alone)


def _merged(keys: list[np.ndarray], count: int) -> np.ndarray:
    """Numbers for `count` runs of neighbours, which part first where an earlier key changes."""
    starts = np.zeros(len(keys[0]), bool)
    for key in keys:
        free = np.flatnonzero((key != np.roll(key, 1))[1:] & ~starts[1:]) + 1
        room = min(len(free), count - 1 - starts.sum())
        starts[free[np.arange(1, room + 1) * (len(free) + 1) // (room + 1) - 1]] = True
    return starts.cumsum()
