"""How many of the lowest levels a simulation can reach, so that it need not step the others.

The mean of the trajectories follows the master equation. A level on which that leaves a weight
below ε² changes no trajectory beyond rounding. A given record could still lead there, so filters
keep every level.
"""

import dataclasses
import math
from typing import Any

import numpy as np
import scipy.sparse

from qhtjax.models.modulated import terms
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.models.quantum.large.structure import may_be_normal
from qhtjax.models.quantum.planning import Request
from qhtjax.solvers.currents import is_resolved
from qhtjax.solvers.sparse import Banded
from qhtjax.tracing import is_concrete

_FEWEST = 16
_TERMS, _REACH = 8, 2.0  # of the Taylor steps of the master equation, and their largest norm
_SEARCH_SHARE = 0.25  # of the time that stepping all levels would take
_SETUP, _PRODUCT = 2_000_000, 5000  # what SciPy's calls cost, in steps of one element


def reached_part(request: Request, kets: bool) -> MasterEquation:
    """The equation on the levels that a simulation must step."""
    whole, clock = request.equation, request.clock
    if not (request.alone and is_concrete(clock)):
        return whole
    work = request.alone * int(clock.bins) * whole.dimension ** (2 - kets)
    duration = float(clock.dt * clock.bins)
    levels = levels_reached(whole, request.initial, duration, request.dtype, work)
    if levels == whole.dimension:
        return whole
    cut = dataclasses.replace(whole.map_matrices(lambda x: x.head(levels)), dimension=levels)
    return cut if _draws_alike(whole, cut, float(clock.dt), kets) else whole


def levels_reached(
    equation: MasterEquation, initial: Any, duration: float, dtype: Any, work: float
) -> int:
    """`work` counts the elements of states that the run would step, over all bins and lanes."""
    dimension, parts = equation.dimension, [terms(each) for each in equation.operators]
    banded = all(isinstance(term.operator, Banded) for each in parts for term in each)
    if equation.varies or not (banded and is_concrete(equation, initial)):
        return dimension
    budget, negligible = _SEARCH_SHARE * work, float(np.finfo(dtype).eps) ** 2
    initial = np.asarray(initial, complex)
    masses = abs(initial) ** 2 if initial.ndim == 1 else abs(initial.diagonal())
    operators: list = []
    for levels in _sizes(dimension):
        if not masses[levels:].sum() < negligible * masses.sum():
            continue
        if (budget := budget - _SETUP - 20 * levels**2) < 0:
            break
        operators = operators or [sum(map(_matrix, each)) for each in parts]
        decays = [x.conj().T @ x for x in operators[equation.hamiltonian is not None :]]
        leaving = (abs(x[levels:, :levels]).sum(0) for x in operators + decays)
        exits = sum(leaving, np.zeros(levels))
        if not exits.any():
            return levels
        generator = _generator([x[:levels, :levels] for x in operators], equation)
        steps = duration * abs(generator).sum(0).max() / _REACH + 1
        if not (budget := budget - steps * _TERMS * (_PRODUCT + generator.nnz)) > 0:
            break
        head = initial[(slice(levels),) * initial.ndim]
        state = (np.outer(head, head.conj()) if head.ndim == 1 else head).ravel() / masses.sum()
        edge = np.flatnonzero(exits) * (levels + 1)
        if _stays_below(generator * (duration / int(steps)), int(steps), state, edge, negligible):
            return levels
    return dimension


def _draws_alike(whole: MasterEquation, cut: MasterEquation, dt: float, kets: bool) -> bool:
    """Whether both turn the same noise into the same outcomes.

    The number of levels can decide whether counters take turns, or a current is a mixture.
    """

    def may_be_strong(operator: Any) -> bool:
        norm: Any = dt**0.5 * sum(abs(x.coefficient) * x.operator.norm for x in terms(operator))
        return bool(is_resolved(4 * norm, norm)) and may_be_normal(operator)

    measured = [each.operator for each in (*whole.current_detectors, *cut.current_detectors)]
    return not (kets and len(whole.counters) > 1) and not any(map(may_be_strong, measured))


def _sizes(dimension: int) -> list[int]:
    """16, 24, 32, 48 and so on: few, so that similar models share a compilation."""
    doubled = (_FEWEST << k for k in range(int(math.log2(dimension))))
    return [
        size for each in doubled for size in (each, each * 3 // 2) if size <= dimension * 3 // 4
    ]


def _matrix(term: Any) -> scipy.sparse.csr_array:
    rows, columns, values = map(np.asarray, term.operator.entries)
    values = values.astype(complex) * complex(term.coefficient)
    matrix = scipy.sparse.csr_array((values, (rows, columns)), term.operator.shape)
    matrix.eliminate_zeros()
    return matrix


def _generator(operators: list, equation: MasterEquation) -> scipy.sparse.csr_array:
    """Of the master equation, on density matrices flattened by rows."""
    driven, kron = equation.hamiltonian is not None, scipy.sparse.kron
    jumps, one = operators[driven:], scipy.sparse.eye_array(operators[0].shape[0])
    drift: Any = sum([-1j * x for x in operators[:driven]] + [x.conj().T @ x / -2 for x in jumps])
    pairs = [(drift, one), (one, drift), *zip(jumps, jumps, strict=True)]
    return sum(kron(left, right.conj(), "csr") for left, right in pairs)


def _stays_below(step: Any, steps: int, state: np.ndarray, edge: np.ndarray, limit: float) -> bool:
    """Fixed steps keep the relative precision of tiny elements, which adaptive ones would not."""
    for _ in range(steps):
        rest = state
        for power in range(_TERMS, 0, -1):
            rest = state + step @ rest / power
        state = rest
        if not abs(state[edge]).sum() < limit:
            return False
    return True
