"""The levels and coordinates that a run must step: those that it reaches, and that it needs."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
import scipy.sparse

from qhtjax.linear.pattern import analysis
from qhtjax.linear.sparse import Operator, Sparse, concatenate, norm
from qhtjax.models.interface import Clock, Purpose
from qhtjax.models.matrices import as_sparse
from qhtjax.models.modulated import evaluate, terms
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.models.quantum.structure import commute, links_of
from qhtjax.solvers.coordinates import to_coordinates
from qhtjax.solvers.drawing import is_resolved
from qhtjax.solvers.generator import Flow, Generator
from qhtjax.solvers.states import MOST_ENTRIES, DensityMatrices, reached, superoperator
from qhtjax.tracing import is_concrete

_FEWEST = 16  # levels that a search for empty ones begins with
_TERMS, _REACH = 8, 2.0  # of the Taylor steps of the master equation, and their largest norm
_SEARCH_SHARE = 0.25  # of the time that stepping all levels would take
_SETUP, _PRODUCT = 4_000_000, 10_000  # what SciPy's calls cost, in steps of one element


def levels(
    equation: MasterEquation,
    initial: Any,
    clock: Clock,
    dtype: Any,
    purpose: Purpose | None,
    kets: bool,
) -> tuple[int, ...] | None:
    """Those that the operators lead to from the initial state; `None` for all."""
    size, driven = equation.dimension, equation.hamiltonian is not None
    if purpose is None or clock.piece or size <= 3 or not is_concrete(initial):
        return None
    links: list[Any] = list(map(links_of, equation.operators))
    if any(each is None for each in links):
        return None
    # L†L links the columns that share a row. A further node for that row joins them.
    shared = [(rows + k * size, columns) for k, (rows, columns) in enumerate(links[driven:], 1)]
    targets, sources = np.hstack(
        [np.zeros((2, 0), int), *links, *shared, *(x[::-1] for x in shared)]
    )
    initial = np.asarray(initial)
    found = reached(size * (1 + len(shared)), targets, sources, np.unique(np.nonzero(initial)))
    found = found[found < size]
    if purpose.alone and is_concrete(equation, clock) and not equation.varies:
        work = purpose.alone * int(clock.bins) * len(found) ** (2 - kets)
        found = _filled(equation, initial, found, clock, dtype, kets, _SEARCH_SHARE * work)
    return None if len(found) == size else tuple(sorted(found.tolist()))


def restricted(equation: MasterEquation, initial: Any, leaks: Any, levels: Any) -> tuple:
    """An equation, its initial state and its `truncation.leak_rates` on those `levels`."""
    if levels is None:
        return equation, initial, leaks
    kept = np.array(levels)
    cut = equation.map_matrices(lambda matrix: as_sparse(matrix).restricted(kept))
    leaks = None if leaks is None else leaks[kept]
    leaks = None if is_concrete(leaks) and not np.any(leaks) else leaks
    initial = np.asarray(initial)[np.ix_(*[kept] * initial.ndim)]
    return dataclasses.replace(cut, dimension=len(kept)), initial, leaks


def _filled(
    equation: MasterEquation,
    initial: Any,
    order: np.ndarray,
    clock: Clock,
    dtype: Any,
    kets: bool,
    budget: float,
) -> np.ndarray:
    """The first levels of `order`, beyond which the mean state leaves a weight below ε².

    The others change no simulated trajectory beyond rounding. A given record could still lead
    there, so filters keep them. No trial may cost more than `budget`, in steps of one element.
    """
    negligible, duration = float(np.finfo(dtype).eps) ** 2, float(clock.dt * clock.bins)
    masses = abs(initial) ** 2 if initial.ndim == 1 else abs(initial.diagonal())
    masses, operators = masses / masses.sum(), list[Any]()
    order = order[np.argsort(-masses[order], kind="stable")]
    doubled = (_FEWEST << k for k in range(int(math.log2(len(order)))))
    for size in (x for each in doubled for x in (each, each * 3 // 2) if x <= len(order) * 3 // 4):
        inside, outside = order[:size], order[size:]
        if not masses[outside].sum() < negligible:
            continue
        if _SETUP + 40 * size**2 > budget:
            break
        if not operators:
            sparse = equation.map_matrices(as_sparse).operators
            operators = [evaluate(each, 0.0, None, float).to_scipy() for each in sparse]
        driven = equation.hamiltonian is not None
        decays = [x.conj().T @ x for x in operators[driven:]]
        exits = sum((abs(x[outside][:, inside]).sum(0) for x in operators + decays), np.zeros(size))
        generator = _lindbladian([x[inside][:, inside] for x in operators], driven)
        steps = duration * abs(generator).sum(0).max() / _REACH + 1
        if not steps * _TERMS * (_PRODUCT + 2 * generator.nnz) < budget:
            break
        head = initial[np.ix_(*[inside] * initial.ndim)]
        state = (np.outer(head, head.conj()) if head.ndim == 1 else head).ravel()
        edge = np.flatnonzero(exits) * (size + 1)
        if _stays_below(generator * (duration / int(steps)), int(steps), state, edge, negligible):
            cut = restricted(equation, initial, None, np.sort(inside))[0]
            return inside if _draws_alike(equation, cut, float(clock.dt), kets) else order
    return order


def _draws_alike(whole: MasterEquation, cut: MasterEquation, dt: float, kets: bool) -> bool:
    """Whether both turn the same noise into the same outcomes.

    The number of levels can decide whether counters take turns, or a current is a mixture.
    """

    def may_be_strong(operator: Any) -> bool:
        size = dt**0.5 * sum(
            abs(x.coefficient) * norm(as_sparse(x.operator)) for x in terms(operator)
        )
        return bool(is_resolved(4 * size, size)) and commute(operator, operator, adjoint=True)

    measured = [each.operator for each in (*whole.current_detectors, *cut.current_detectors)]
    return not (kets and len(whole.counters) > 1) and not any(map(may_be_strong, measured))


def _lindbladian(operators: list, driven: bool) -> scipy.sparse.csr_array:
    """On density matrices flattened by rows."""
    jumps, one = operators[driven:], scipy.sparse.eye_array(operators[0].shape[0])
    drift: Any = sum([-1j * x for x in operators[:driven]] + [x.conj().T @ x / -2 for x in jumps])
    pairs = [(drift, one), (one, drift), *zip(jumps, jumps, strict=True)]
    return sum(scipy.sparse.kron(left, right.conj(), "csr") for left, right in pairs)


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


def coordinates(
    generator: Generator, initial: Any, observables: Operator | None
) -> DensityMatrices:
    """Those that a sparse `generator` reaches from `initial`, and that `observables` depend on.

    The likelihood is always needed. `None` stands for any state, or for every observable.
    """
    start = None
    if initial is not None and is_concrete(initial):
        start = np.flatnonzero(to_coordinates(initial)).tobytes()
    wanted: Any = None
    if observables is not None and (isinstance(observables, Sparse) or not len(observables)):
        wanted = observables.layout if len(observables) else ()
    leaves, structure = jax.tree.flatten(generator)
    return _coordinates(structure, tuple((x.shape, x.dtype) for x in leaves), start, wanted)


@analysis
def _coordinates(
    structure: Any, leaves: tuple, start: bytes | None, wanted: Any
) -> DensityMatrices:
    generator = structure.unflatten([np.ones(*each) for each in leaves])
    flows = [generator.flow(clicks=False), *generator.clicks]
    drift = sum((flow.drift for flow in flows), generator.currents.sum(0))
    jumps = concatenate([flow.jumps for flow in flows])
    whole, size = DensityMatrices(generator.dimension), generator.dimension
    if whole.count_entries(Flow(drift, jumps, np.ones(len(jumps)))) > MOST_ENTRIES:
        return whole
    pattern, kept = superoperator(whole, drift.layout, jumps.layout)[0], np.arange(whole.size)
    if start is not None:
        kept = reached(whole.size, pattern.rows, pattern.columns, np.frombuffer(start, int))
    if wanted is not None:
        read = whole.locate(*wanted.entries[1:])[0] if wanted else kept[:0]
        read = np.append(read[read >= 0], np.arange(size) * (size + 1))
        kept = np.intersect1d(kept, reached(whole.size, pattern.columns, pattern.rows, read))
    if len(kept) == whole.size and size <= _FEWEST:
        return whole
    entries = whole.entries.take(
        kept
    )  # in the order of rows, which keeps neighbours near in memory
    return DensityMatrices(size, kept[np.lexsort((entries.parts, entries.columns, entries.rows))])
