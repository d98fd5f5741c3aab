"""How density matrices and kets are held as real coordinates, and how operators act on them.

The scheme is written once against `AbstractStates`. Sparse operators become patterns of the one
sparse operation, and dense ones take products of matrices.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from scipy.sparse.csgraph import breadth_first_order

from qhtjax.linear.pattern import Pattern, Static, analysis, matches
from qhtjax.linear.product import SparseMap, multiply, multiply_by_sum
from qhtjax.linear.sparse import (
    Entries,
    Layout,
    Operator,
    Sparse,
    dagger,
    on_planes,
    signed,
    signed_pattern,
    weighted_sums,
)
from qhtjax.solvers import coordinates, rows
from qhtjax.solvers.generator import Flow
from qhtjax.solvers.rows import Matrix, Rows
from qhtjax.tracing import array_module, with_tangent

MOST_ENTRIES = 2**22  # of a superoperator; beyond it, operators multiply the matrices


class LaneLayout(Static):
    """An operator of which each trajectory has its own values, in `slots` of a table of `size`.

    `entries` may repeat, and are then added in their order.
    """

    def __init__(self, entries: Entries, slots: np.ndarray, size: int) -> None:
        self.entries = Entries(*np.broadcast_arrays(*entries, slots)[:4])
        self.slots, self.size = slots, size
        self._identify(*self.entries, slots, size)


class _KetMeans(eqx.Module):
    """`elements` are the products that give those parts of ρ which `linear` takes."""

    linear: SparseMap
    elements: Pattern = eqx.field(static=True)

    def __call__(self, state: Array) -> Array:
        table = signed(state) if self.elements.sizes[1] > len(state) else state
        return self.linear(multiply(self.elements, table, state))


class AbstractStates(Static, abc.ABC):
    """The states of a system of `dimension` levels, as `(size, trajectories)` real numbers."""

    kets: ClassVar[bool]
    dimension: int
    size: int

    @abc.abstractmethod
    def from_arrays(self, states: Any) -> Any:
        """Complex states, with the trajectories first, as coordinates."""

    @abc.abstractmethod
    def to_arrays(self, state: Rows) -> Array: ...

    @abc.abstractmethod
    def populations(self, state: Rows, labels: tuple[int, ...] | None = None) -> Rows:
        """Those of each level, or their sums over the levels of each of the `labels`."""

    def weight(self, state: Rows) -> Array:
        """The trace of the density matrix."""
        return self.populations(state, (0,) * self.dimension)[0]

    def scaled(self, state: Rows, factors: Array) -> Rows:
        """`state` with its weight multiplied by `factors`."""
        return rows.scale(state, jnp.sqrt(factors) if self.kets else factors)

    def normalised(self, state: Rows, weight: Array | None = None) -> tuple[Rows, Array]:
        """`state` divided by its `weight`, and the log of that. A forbidden state stays zero."""
        weight = self.weight(state) if weight is None else weight
        safe = jnp.where(weight == 0, 1.0, weight)
        factor = jax.lax.rsqrt(safe) if self.kets else 1 / safe
        return rows.scale(state, factor), -(1 + self.kets) * jnp.log(jnp.abs(factor))  # as rounded

    def in_range(self, state: Rows) -> tuple[Rows, Array]:
        """`normalised` by a weight that is held constant, which keeps a map linear."""
        return self.normalised(state, with_tangent(jnp.asarray, jnp.zeros_like, self.weight(state)))

    def repaired(self, state: Rows, pure: Array | None) -> Rows:
        """See `coordinates.repair`."""
        return state

    @abc.abstractmethod
    def generator(self, flow: Flow) -> Callable[[Array], Array]:
        """The rate of change of the coordinates, as a pytree. Kets follow the drift alone."""

    @abc.abstractmethod
    def count_entries(self, flow: Flow) -> float:
        """About how many the `generator` has; infinitely many for dense operators."""

    def matrix(self, flow: Flow) -> Array:
        return self.generator(flow)(jnp.eye(self.size, dtype=flow.weights.dtype))

    @abc.abstractmethod
    def conjugated(self, state: Array, layout: LaneLayout, table: Array) -> Array:
        """`MρM†` or `Mψ`, where `table` is `signed` and has a column for each trajectory or all."""

    def conjugated_by_sum(
        self, state: Array, layout: LaneLayout, terms: SparseMap, weights: Array
    ) -> Array:
        """`conjugated`, by the table that `terms` makes of each trajectory's `weights`."""
        return self.conjugated(state, layout, terms(weights))

    @abc.abstractmethod
    def transformed(self, state: Array, matrix: Array) -> Array:
        """`conjugated` by a dense matrix that all trajectories share."""

    def by_diagonal(
        self, state: Rows, labels: Any, sizes: Rows, phases: Rows | None = None
    ) -> Rows:
        """`conjugated` by a diagonal operator, with an element for each of the `labels`."""
        parts = rows.stack(sizes)
        if phases is not None:
            phases = rows.stack(phases)
            parts = signed(jnp.concatenate([parts * jnp.cos(phases), parts * jnp.sin(phases)]))
        labels = labels or tuple(range(self.dimension))
        return self.conjugated(state, _diagonal_layout(labels, phases is not None), parts)

    @abc.abstractmethod
    def means(self, operators: Operator) -> Callable[[Rows], Rows]:
        """A pytree that gives `Re tr(Oρ)` for each of a stack of `operators`."""


class Kets(AbstractStates):
    """Real parts above imaginary ones."""

    kets = True

    def __init__(self, dimension: int) -> None:
        self.dimension, self.size = dimension, 2 * dimension
        self._identify(dimension)

    def from_arrays(self, states: Any) -> Any:
        return array_module(states).concatenate([states.real, states.imag], 1).T

    def to_arrays(self, state: Rows) -> Array:
        return jax.lax.complex(*jnp.split(state, 2)).T

    def populations(self, state: Rows, labels: tuple[int, ...] | None = None) -> Rows:
        return multiply(_squared_sizes(labels or tuple(range(self.dimension))), state, state)

    def generator(self, flow: Flow) -> Callable[[Array], Array]:
        return self.operator(flow.drift)

    def count_entries(self, flow: Flow) -> float:
        return 2 * len(flow.drift.layout) if isinstance(flow.drift, Sparse) else np.inf

    def operator(self, matrix: Operator) -> Callable[[Array], Array]:
        if isinstance(matrix, Sparse):
            return SparseMap(signed(matrix.values), on_planes(matrix.layout))
        return Matrix(jnp.block([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]]))

    def conjugated(self, state: Array, layout: LaneLayout, table: Array) -> Array:
        return multiply(_on_kets(layout, self.dimension, len(table)), table, state)

    def conjugated_by_sum(
        self, state: Array, layout: LaneLayout, terms: SparseMap, weights: Array
    ) -> Array:
        pattern = _on_kets(layout, self.dimension, terms.pattern.sizes[0])
        return multiply_by_sum(pattern, terms, weights, state)

    def transformed(self, state: Array, matrix: Array) -> Array:
        if jnp.iscomplexobj(matrix):
            return self.operator(matrix)(state)
        return jnp.concatenate([matrix @ plane for plane in jnp.split(state, 2)])

    def means(self, operators: Operator) -> Callable[[Rows], Rows]:
        if not isinstance(operators, Sparse):
            return _DenseMeans(operators, self)
        linear, elements = _ket_means(operators.layout)
        return _KetMeans(SparseMap(signed(operators.values), linear), elements)


class _DenseMeans(eqx.Module):
    operators: Array
    states: Kets = eqx.field(static=True)

    def __call__(self, state: Array) -> Array:
        kets = self.states.to_arrays(state).T
        return (kets.conj()[None] * (self.operators @ kets)).sum(1).real


class DensityMatrices(AbstractStates):
    """The `coordinates` of density matrices: all in their own order, or those that are `kept`."""

    kets = False

    def __init__(self, dimension: int, kept: np.ndarray | None = None) -> None:
        self.dimension, self.kept = dimension, kept
        self.size = dimension**2 if kept is None else len(kept)
        self._identify(dimension, -1 if kept is None else kept)

    @functools.cached_property
    def entries(self) -> Entries:
        """For each coordinate, its element on or above the diagonal."""
        kept = np.arange(self.size) if self.kept is None else self.kept
        row, column = np.divmod(kept, self.dimension)
        parts = (row > column).astype(int)
        return Entries(0 * row, np.minimum(row, column), np.maximum(row, column), parts)

    @functools.cached_property
    def _places(self) -> np.ndarray:
        places = np.full(self.dimension**2, -1, np.int32)
        places[slice(None) if self.kept is None else self.kept] = np.arange(self.size)
        return places

    def locate(self, row: Any, column: Any, part: Any) -> tuple[np.ndarray, np.ndarray]:
        """The coordinate of parts of elements, or -1 for zeros; and whether its sign differs."""
        low, high = np.minimum(row, column), np.maximum(row, column)
        index = np.where(part, high * self.dimension + low, low * self.dimension + high)
        return np.where(part & (row == column), -1, self._places[index]), part & (row > column)

    def whole(self, state: Rows) -> Rows:
        """All d² coordinates."""
        return state if self.kept is None else _picked(state, self._places)

    def part_of(self, whole: Any) -> Any:
        return whole if self.kept is None else whole[self.kept]

    def from_arrays(self, states: Any) -> Any:
        return self.part_of(coordinates.to_coordinates(states).T)

    def to_arrays(self, state: Rows) -> Array:
        return coordinates.to_matrix(rows.stack(self.whole(state)).T)

    def populations(self, state: Rows, labels: tuple[int, ...] | None = None) -> Rows:
        if labels is None and self.kept is None:
            return coordinates.populations(state)
        return _diagonal_sums(self, labels or tuple(range(self.dimension)))(state)

    def weight(self, state: Rows) -> Array:
        return coordinates.trace(state) if self.kept is None else super().weight(state)

    def repaired(self, state: Rows, pure: Array | None) -> Rows:
        if self.kept is None:
            return coordinates.repair(state, pure)
        _, row, column, part = self.entries

        def bounded(state: Array) -> Array:
            roots = jnp.sqrt(jnp.abs(self.populations(state)))
            partners = _picked(state, self.locate(row, column, 1 - part)[0])
            limits = _picked(roots, row), _picked(roots, column), (row == column)[:, None]
            return coordinates.bounded_entry(state, partners, *limits)

        return with_tangent(bounded, lambda tangent: tangent, state)

    def count_entries(self, flow: Flow) -> float:
        if not isinstance(flow.drift, Sparse) or not isinstance(flow.jumps, Sparse):
            return np.inf
        jumps = (np.bincount(flow.jumps.layout.entries.members).astype(float) ** 2).sum()
        return self.size * (2 * len(flow.drift.layout) / self.dimension + jumps / self.dimension**2)

    def generator(self, flow: Flow) -> Callable[[Array], Array]:
        if self.count_entries(flow) > MOST_ENTRIES:
            return _OnMatrices(flow, self)
        pattern, assembly = superoperator(self, flow.drift.layout, flow.jumps.layout)
        xp, (drift, jumps) = array_module(flow), (flow.drift.values, flow.jumps.values)
        left = xp.concatenate([drift, (flow.jumps * flow.weights).values])
        right = xp.concatenate([jumps, xp.ones(1, jumps.dtype)])
        return SparseMap(multiply(assembly, signed(left), right), pattern)

    def conjugated(self, state: Array, layout: LaneLayout, table: Array) -> Array:
        if 3 * self.size * len(layout.slots) <= 2 * MOST_ENTRIES * self.dimension:
            left, right = _one_side_at_a_time(self, layout, len(table))
            return multiply(right, table, multiply(left, table, state))
        merged, places = Layout.of(layout.entries, self.dimension, None)
        values = weighted_sums(places, 1, layout.slots, (len(merged), len(table)))(table)

        def one(values: Array, matrix: Array) -> Array:
            return Sparse(values, merged) @ dagger(Sparse(values, merged) @ matrix)

        values = jnp.broadcast_to(values, (len(values), state.shape[1]))
        return self.from_arrays(jax.vmap(one)(values.T, self.to_arrays(state)))

    def transformed(self, state: Array, matrix: Array) -> Array:
        if jnp.iscomplexobj(matrix):
            return self.from_arrays(matrix @ self.to_arrays(state) @ dagger(matrix))
        # A real matrix acts alike on both parts, so their sum takes the place of two products.
        pack, unpack = _packing(self)
        packed = (matrix @ pack(state).reshape(self.dimension, -1)).reshape(-1, state.shape[1])
        turned = packed.reshape(self.dimension, self.dimension, -1).swapaxes(0, 1)
        return unpack((matrix @ turned.reshape(self.dimension, -1)).reshape(packed.shape))

    def by_diagonal(
        self, state: Rows, labels: Any, sizes: Rows, phases: Rows | None = None
    ) -> Rows:
        if labels is None and self.kept is None:
            return coordinates.conjugate_by_diagonal(state, sizes, phases)
        return super().by_diagonal(state, labels, sizes, phases)

    def means(self, operators: Operator) -> Callable[[Rows], Rows]:
        if isinstance(operators, Sparse):
            return SparseMap(signed(operators.values), _means(self, operators.layout))
        return Matrix(self.part_of(coordinates.functional((operators + dagger(operators)) / 2).T).T)


class _OnMatrices(eqx.Module):
    flow: Flow
    states: DensityMatrices = eqx.field(static=True)

    def __call__(self, state: Array) -> Array:
        return self.states.from_arrays(jax.vmap(self.flow)(self.states.to_arrays(state)))


def _picked(state: Array, places: np.ndarray) -> Array:
    """These rows, with zeros for -1."""
    found = np.flatnonzero(places >= 0)
    return weighted_sums(found, 1, places[found], (len(places), len(state)))(state)


@analysis
def _diagonal_layout(labels: tuple[int, ...], complex: bool) -> LaneLayout:
    parts, levels = np.divmod(np.arange((1 + complex) * len(labels)), len(labels))
    count = max(labels) + 1
    slots = parts * count + np.array(labels)[levels]
    return LaneLayout(Entries(0, levels, levels, parts), slots, (1 + complex) * count)


@analysis
def _squared_sizes(labels: tuple[int, ...]) -> Pattern:
    each = np.arange(2 * len(labels))
    return Pattern(labels * 2, each, each, (max(labels) + 1, len(each), len(each)))


@analysis
def _diagonal_sums(states: DensityMatrices, labels: tuple[int, ...]) -> SparseMap:
    entries = states.entries
    found = np.flatnonzero(entries.rows == entries.columns)
    shape = max(labels) + 1, states.size
    return weighted_sums(np.array(labels)[entries.rows[found]], 1, found, shape)


@analysis
def _packing(states: DensityMatrices) -> tuple[SparseMap, SparseMap]:
    """To `Re ρ + Im ρ`, and from its transpose."""
    (_, row, column, part), size = states.entries, states.dimension
    places = np.concatenate([row * size + column, column * size + row])
    signs, own = np.concatenate([1 + 0 * part, 1 - 2 * part]), np.tile(np.arange(states.size), 2)
    shares = np.tile(np.where(row == column, 0.5, 1), 2)
    pack = weighted_sums(places, signs * shares, own, (size**2, states.size))
    return pack, weighted_sums(own, np.roll(signs, states.size) / 2, places, (states.size, size**2))


@analysis
def _on_kets(layout: LaneLayout, dimension: int, slots: int) -> Pattern:
    turns, each = np.divmod(np.arange(2 * len(layout.slots)), len(layout.slots))
    _, row, column, part = layout.entries.take(each)
    places = layout.slots[each] + layout.size * (part & turns)
    sizes = 2 * dimension, slots, 2 * dimension
    return Pattern((part ^ turns) * dimension + row, places, turns * dimension + column, sizes)


@analysis
def _one_side_at_a_time(
    states: DensityMatrices, layout: LaneLayout, slots: int
) -> tuple[Pattern, Pattern]:
    """From ρ to those elements of Mρ that matter, and from them to MρM†."""
    own, operator, size = states.entries, layout.entries, states.dimension
    out, right = matches(own.columns, operator.rows)
    parts = own.parts[out] ^ operator.parts[right]
    keys = (own.rows[out] * size + operator.columns[right]) * 2 + parts
    keys, halfway = np.unique(keys, return_inverse=True)
    row, column, part = np.unravel_index(keys, (size, size, 2))
    each, left = matches(row, operator.rows)
    turned = part[each] ^ operator.parts[left]
    places, negative = states.locate(operator.columns[left], column[each], turned)
    negative, found = negative ^ (operator.parts[left] & turned), places >= 0
    used, each = np.unique(each[found], return_inverse=True)
    table = (layout.slots[left] + layout.size * negative)[found]
    first = Pattern(each, table, places[found], (len(used), slots, states.size))
    found = np.isin(halfway, used)
    table = (layout.slots[right] + layout.size * (operator.parts[right] & (1 - parts)))[found]
    columns = np.searchsorted(used, halfway[found])
    return first, Pattern(out[found], table, columns, (states.size, slots, len(used)))


@analysis
def _means(states: DensityMatrices, layout: Layout) -> Pattern:
    out, row, column, part = layout.entries
    places, flipped = states.locate(column, row, part)
    terms = (x[places >= 0] for x in (out, np.arange(len(layout)), part ^ flipped, places))
    return signed_pattern(*terms, sizes=(layout.count, len(layout), states.size))


@analysis
def _ket_means(layout: Layout) -> tuple[Pattern, Pattern]:
    out, column, row, part = layout.entries
    size, found = layout.dimension, (row != column) | (part == 0)
    keys = (np.minimum(row, column) * size + np.maximum(row, column)) * 2 + part
    keys, places = np.unique(keys[found], return_inverse=True)
    terms = (x[found] for x in (out, np.arange(len(layout)), part & (row < column)))
    sizes = layout.count, len(layout), len(keys)
    linear = signed_pattern(*terms, places, sizes=sizes)
    # ρ[i, j] = (a + ib)(c - id) has the parts ac + bd and bc - ad.
    turns, each = np.divmod(np.arange(2 * len(keys)), max(len(keys), 1))
    row, column, part = np.unravel_index(keys[each], (size, size, 2))
    left = (part ^ turns) * size + row + 2 * size * (part & turns)
    sizes = len(keys), 2 * size * (1 + int(part.any())), 2 * size
    return linear, Pattern(each, left, turns * size + column, sizes)


@analysis
def superoperator(states: DensityMatrices, drift: Layout, jumps: Layout) -> tuple[Pattern, Pattern]:
    """The pattern of a `Flow`, and that which gives its table.

    The latter multiplies the `signed` values of the drift and the weighted jumps, by those of the
    jumps and a last 1. Elements that are the same sum of such products share a slot.
    """
    own, g, j = states.entries, drift.entries, jumps.entries
    terms = []  # each: the coordinate, both factors, ρ's row and column, and the power of i
    out, e = matches(own.rows, g.rows)
    terms.append((out, e, len(jumps), g.columns[e], own.columns[out], g.parts[e]))
    out, e = matches(own.columns, g.rows)
    terms.append((out, e, len(jumps), own.rows[out], g.columns[e], -g.parts[e]))
    out, e = matches(own.rows, j.rows)
    size = states.dimension
    again, f = matches(j.members[e] * size + own.columns[out], j.members * size + j.rows)
    out, e = out[again], e[again]
    factors = len(drift) + np.minimum(e, f), np.maximum(e, f)
    terms.append((out, *factors, j.columns[e], j.columns[f], j.parts[e] - j.parts[f]))
    out, left, right, row, column, power = (
        np.concatenate(each) for each in zip(*(np.broadcast_arrays(*x) for x in terms), strict=True)
    )
    part = (own.parts[out] - power) % 2
    places, flipped = states.locate(row, column, part)
    negative = ((power + part) % 4 >= 2) ^ flipped
    out, left, right, negative, places = (
        x[places >= 0] for x in (out, left, right, negative, places)
    )

    # Random whole numbers for the factors tell which sums are equal, and which cancel.
    count = len(drift) + len(jumps)
    numbers = np.random.default_rng(0).integers(1, 2**63, (2, count + 1)) | 1
    elements, element = np.unique(out * states.size + places, return_inverse=True)
    sums = np.zeros(len(elements), np.int64)
    np.add.at(sums, element, (1 - 2 * negative) * numbers[0, left] * numbers[1, right])
    present = np.flatnonzero(sums)
    _, firsts, slots = np.unique(sums[present], return_index=True, return_inverse=True)
    slots = np.argsort(np.argsort(firsts))[slots]  # in the order of their use
    slot_of = np.full(len(elements), -1)
    slot_of[present[firsts]] = slots[firsts]
    chosen = slot_of[element] >= 0
    parts = (x[chosen] for x in (slot_of[element], left, negative, right))
    assembly = signed_pattern(*parts, sizes=(len(firsts), count, len(jumps) + 1))
    row, column = np.divmod(elements[present], states.size)
    return Pattern(row, slots, column, (states.size, len(firsts), states.size)), assembly


def reached(size: int, targets: np.ndarray, sources: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The nodes that links lead to from those of `start`, with the nearest first."""
    places = np.append(sources, np.full(len(start), size)), np.append(targets, start)
    graph = scipy.sparse.csr_array((np.ones(len(places[0]), bool), places), (size + 1,) * 2)
    return breadth_first_order(graph, size, return_predecessors=False)[1:]
