"""Recognising truncated oscillators, also as factors of a tensor product, from the operators.

Every way to factor the space is tried. The tests ignore scale, and also run on traced matrices.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from qhtjax.linear.sparse import diagonal
from qhtjax.models.matrices import as_sparse
from qhtjax.tracing import array_module, held

FEWEST_LEVELS = 4  # of a harmonic oscillator; fewer make a qutrit
_FEWEST_ANHARMONIC = 6  # fewer make a transmon
_MISFIT = 1e-3


class Elements(NamedTuple):
    """Of one matrix: the positions and absolute values of its elements, and its real diagonal."""

    rows: Any
    columns: Any
    sizes: Any
    diagonal: Any

    @classmethod
    def of(cls, matrix: Any) -> "Elements":
        operator = held(as_sparse(matrix))
        rows, columns, values = operator.elements
        kept = np.flatnonzero(rows != columns)
        places = (x[kept].astype(np.int32) for x in (rows, columns))
        return cls(*places, abs(values[kept]), diagonal(operator).real)  # type: ignore[call-arg]

    def astype(self, dtype: Any) -> "Elements":
        return self._replace(sizes=self.sizes.astype(dtype), diagonal=self.diagonal.astype(dtype))


def tally(values: Any, places: Any, size: int) -> Any:
    """For each of `size` places, the sum of the `values` that belong there."""
    if array_module(values, places) is np:
        return np.bincount(places, values, size).astype(values.dtype)
    return jax.ops.segment_sum(values, places, size)


def oscillator_exits(terms: list[Elements], energies: int, dimension: int) -> Any:
    """For each term and level, the size of the elements that would lead above an oscillator's top.

    The first `energies` terms are the Hamiltonian's.
    """
    xp = array_module(terms)

    def include(exits: Any, pair: Any) -> Any:
        factor = _Factor(pair[0], pair[1], dimension)
        found = xp.stack([factor.exits(term) for term in terms])
        return xp.maximum(exits, xp.where(factor.is_oscillator(terms, energies), found, 0))

    # The links of an oscillator nearly all differ, which rules out most factors of many qubits.
    most = dimension if xp is not np else 2 + max(len(np.unique(term.sizes)) for term in terms)
    divisors = [n for n in range(1, dimension + 1) if dimension % n == 0]
    sizes = [n for n in divisors if FEWEST_LEVELS <= n <= most]
    pairs = [(stride, n) for n in sizes for stride in divisors if dimension % (stride * n) == 0]
    none = xp.zeros((len(terms), dimension), terms[0].sizes.dtype)
    if xp is np or not pairs:
        return functools.reduce(include, pairs, none)
    return jax.lax.scan(lambda *both: (include(*both), None), none, np.array(pairs, np.int32))[0]


class _Factor(NamedTuple):
    """A factor of a tensor product, if it is one: `size` levels that lie `stride` apart."""

    stride: Any
    size: Any
    dimension: int

    def level(self, index: Any) -> Any:
        return index // self.stride % self.size

    @property
    def _indices(self) -> Any:
        return array_module(self).arange(self.dimension, dtype=np.int32)

    def exits(self, term: Elements) -> Any:
        """An element that climbs m levels to the top would lead out from the m levels above."""
        xp, indices = array_module(self, term), self._indices
        climbs = (self.level(term.rows) == self.size - 1) & (
            self.level(term.columns) < self.size - 1
        )
        arriving = tally(xp.where(climbs, term.sizes, 0), term.columns, self.dimension)
        return sum(
            xp.where(
                self.level(indices) >= m, arriving[xp.maximum(indices - m * self.stride, 0)], 0
            )
            for m in range(1, 5)
        )

    def _rungs(self, term: Elements, step: int) -> Any:
        """For each level, the sum of the squared elements that link it to `step` levels above."""
        xp = array_module(self, term)
        rows, columns = self.level(term.rows), self.level(term.columns)
        sizes = xp.where(abs(rows - columns) == step, term.sizes, 0)
        largest = sizes.max(initial=0)
        squares = (sizes / xp.where(largest > 0, largest, 1)) ** 2
        return tally(squares, xp.minimum(rows, columns), self.dimension)

    def _is_ladder(self, term: Elements, step: int) -> Any:
        """Whether it links the levels as a power `step` of a lowering operator does."""
        rungs, levels = self._rungs(term, step), self._indices
        count = levels.astype(rungs.dtype) + 1
        expected = rungs[0] * (count if step == 1 else count * (count + 1) / 2)
        fits = (abs(rungs - expected) <= _MISFIT * expected) | (levels >= self.size - step)
        return fits.all() & (rungs[0] > 0) & (self.size - step >= 3)

    def _gaps(self, term: Elements) -> tuple[Any, Any]:
        """The diagonal's rise to the next level of the factor, and where there is such a level."""
        xp, indices = array_module(self, term), self._indices
        diagonal, above = (
            xp.asarray(term.diagonal),
            xp.minimum(indices + self.stride, self.dimension - 1),
        )
        return diagonal[above] - diagonal, self.level(indices) < self.size - 1

    def _is_number(self, term: Elements) -> Any:
        gaps, inside = self._gaps(term)
        return ((abs(gaps - gaps[0]) <= _MISFIT * abs(gaps[0])) | ~inside).all() & (gaps[0] != 0)

    def _is_harmonic(self, term: Elements) -> Any:
        gaps, level = self._gaps(term)[0], self.level(self._indices)
        lowest = gaps[self._indices - level * self.stride]
        rounding = 8 * np.finfo(gaps.dtype).eps * abs(term.diagonal).max()
        return ((abs(gaps - lowest) <= rounding) | (level == self.size - 1)).all()

    def _grows(self, term: Elements) -> Any:
        """Whether its links between neighbours get ever stronger, which a spin's do not."""
        rungs = self._rungs(term, 1)
        rising = rungs[1:] > (1 + _MISFIT) * rungs[:-1]
        return (rising | (self._indices[1:] >= self.size - 1)).all()

    def _wraps(self, term: Elements) -> Any:
        """Whether it links the top to the bottom of the next block, so that this is no factor."""
        far = abs(self.level(term.rows) - self.level(term.columns)) == self.size - 1
        return (far & (abs(term.rows - term.columns) == self.stride) & (term.sizes > 0)).any()

    def is_oscillator(self, terms: list[Elements], energies: int) -> Any:
        xp = array_module(self, terms)

        def some(values: Iterable[Any]) -> Any:
            return xp.asarray(list(values), bool).any()

        ladder = some(self._is_ladder(term, step) for term in terms for step in (1, 2))
        counted = some(map(self._is_number, terms)) & some(map(self._grows, terms))
        counted &= ~some(map(self._wraps, terms))
        harmonic = ~some(~self._is_harmonic(term) for term in terms[:energies])
        return xp.where(self.size >= _FEWEST_ANHARMONIC, ladder | counted, ladder & harmonic)
