"""What the concrete sparse operators of an equation reveal, whatever their coefficients."""

import itertools
from typing import Any

import jax
import numpy as np

from qhtjax.models.modulated import map_matrices, terms
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.models.quantum.large.timeline import is_known
from qhtjax.models.quantum.structure import eigenbasis, rotate
from qhtjax.solvers.classes import MOST_LINKED, Classes, find_classes, find_sparse_classes
from qhtjax.solvers.formats import structured
from qhtjax.solvers.large.step import is_shift
from qhtjax.solvers.sparse import AbstractOperator, probes, shift, total
from qhtjax.tracing import array_module, is_concrete

_DIAGONALISED = 512  # levels up to which a normal operator is measured in its eigenbasis


def matrices(operator: Any) -> list[AbstractOperator]:
    """The matrix of each term. Concrete ones hold NumPy arrays."""
    found = [term.operator for term in terms(map_matrices(structured, operator))]
    return jax.tree.map(np.asarray, found) if is_concrete(found) else found


def commute(first: Any, second: Any, *, adjoint: bool = False) -> bool:
    """Whether `first` is known to commute with `second` and, if asked, with its adjoint."""
    lefts, rights = matrices(first), matrices(second)
    if not is_concrete(lefts, rights):
        return False
    rights += [right.dagger for right in rights] if adjoint else []
    probe = probes(lefts[0].dimension, 1, complex)
    for left, right in itertools.product(lefts, rights):
        eps = max(np.finfo(left.dtype).eps, np.finfo(right.dtype).eps)
        difference = left.apply(right.apply(probe)) - right.apply(left.apply(probe))
        if abs(difference).max() > 16 * eps * left.norm * right.norm:
            return False
    return True


def clashes(equation: MasterEquation) -> tuple[tuple[int, ...], ...]:
    """`Recipe.clashes`."""
    watched = [each.operator for each in (*equation.current_detectors, *equation.counters)]
    jumps = list(enumerate([*watched, *equation.dissipators]))
    return tuple(
        tuple(k for k, jump in jumps if not commute(operator, jump, adjoint=True))
        for operator in watched
    )


def measurement_basis(operator: Any) -> np.ndarray | None:
    """The eigenvectors of a normal operator of one term, if they are needed and affordable."""
    first, *others = matrices(operator)
    if others or is_shift(first) or first.dimension > _DIAGONALISED:
        return None
    return eigenbasis(first.toarray()) if commute(operator, operator, adjoint=True) else None


def stored(operator: Any) -> AbstractOperator:
    """An operator of the format that `operator` has in a step, which is positive where stored."""
    return total([part.map(lambda values: np.ones(values.shape)) for part in matrices(operator)])


def is_understood(operator: Any) -> bool:
    """Whether it is known if `operator` is normal: it has one band, or one concrete term."""
    parts = matrices(operator)
    return is_shift(stored(operator)) or (len(parts) == 1 and is_concrete(parts))


def may_be_normal(operator: Any) -> bool:
    if is_shift(pattern := stored(operator)):
        return pattern.offsets == (0,)  # type: ignore[attr-defined]
    return not is_understood(operator) or commute(operator, operator, adjoint=True)


def highest_power(operator: Any, most: int) -> int:
    """The highest power of `operator` that its pattern leaves non-zero, or `most + 1` if higher."""
    parts = matrices(operator)
    pattern: Any = total([x.map(abs) for x in parts]) if is_concrete(parts) else stored(operator)
    if not is_shift(pattern):
        return most + 1
    reached = np.ones(pattern.dimension, bool)
    for power in range(most + 1):
        reached = (pattern.bands[0] != 0) & (shift(reached, pattern.offsets[0]) != 0)
        if not reached.any():
            return power
    return most + 1


def classes(
    equation: MasterEquation, lapsing: MasterEquation | None = None, most: int = MOST_LINKED
) -> Classes | None:
    """Of the levels of an equation whose coefficients are constant. See `find_sparse_classes`."""

    def pattern(operator: Any) -> tuple:
        found = [(*term.operator.entries, term.coefficient) for term in terms(operator)]
        parts = [(i, j, (values != 0) & (factor != 0)) for i, j, values, factor in found]
        return tuple(array_module(x).concatenate(x) for x in zip(*parts, strict=True))

    patterns = list(map(pattern, equation.operators))
    driven = equation.hamiltonian is not None
    others = list(map(pattern, lapsing.operators)) if lapsing else []
    return find_sparse_classes(
        equation.dimension, patterns[:driven], patterns[driven:], others, most
    )


def is_reducible(equation: MasterEquation, basis: np.ndarray) -> bool:
    """Whether the vectors of `basis` form several classes, as far as is known."""
    each = (x for operator in equation.operators for x in terms(operator))
    parts = [matrices(x.operator)[0] for x in each if not is_known(x.coefficient, 0)]
    rotated = [rotate(part.toarray(), basis) for part in parts if is_concrete(part)]
    links = total([part != 0 for part in rotated] or [np.eye(len(basis), dtype=bool)])
    return find_classes(links) is not None
