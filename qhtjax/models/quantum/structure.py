"""What the concrete operators of an equation reveal, whatever their coefficients."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from qhtjax.linear.sparse import Sparse, dagger, dense, diagonal, probes
from qhtjax.models.matrices import as_sparse, shows_zeros
from qhtjax.models.modulated import is_known, map_matrices, terms
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.solvers.classes import find_classes
from qhtjax.solvers.kraus import HIGHEST_DEGREE
from qhtjax.solvers.states import MOST_ENTRIES
from qhtjax.tracing import complex_dtype, full_precision, is_concrete, real_dtype

_DIAGONALISED = 512  # levels up to which a normal operator is measured in its eigenbasis


def with_sparse_operators(equation: MasterEquation, kets: bool) -> MasterEquation:
    """`equation` with `Sparse` matrices where their patterns cost less than products of arrays."""
    size, driven = equation.dimension, equation.hamiltonian is not None
    operators = [map_matrices(_cheaper_form, each) for each in equation.operators]
    jumps = [term.operator for each in operators[driven:] for term in terms(each)]
    if not all(isinstance(each, Sparse) for each in jumps):
        return equation.map_matrices(dense)
    if driven:
        fits = 8 * size ** (3 - kets) <= MOST_ENTRIES
        sparse = fits or all(isinstance(term.operator, Sparse) for term in terms(operators[0]))
        operators[0] = map_matrices(as_sparse if sparse else dense, operators[0])
    plain = tuple(is_known(x.settings[-1], 0) or len(x.settings) == 1 for x in equation.detectors)
    return dataclasses.replace(equation.with_operators(operators), plain=plain)


def _cheaper_form(matrix: Any) -> Any:
    """As a jump, a matrix with n elements has n² in its superoperator."""
    if not shows_zeros(matrix):
        return dense(matrix)
    sparse = as_sparse(matrix)
    return sparse if len(sparse.layout.elements[0]) <= 2 * len(sparse) ** 1.5 else dense(matrix)


def links_of(operator: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The rows and columns where `operator` can be non-zero, or `None` if they are not known."""
    matrices = [term.operator for term in terms(operator)]
    if not all(isinstance(each, Sparse) or shows_zeros(each) for each in matrices):
        return None
    entries = [as_sparse(each).layout.entries for each in matrices]
    return np.hstack([x.rows for x in entries]), np.hstack([x.columns for x in entries])


def is_diagonal(operator: Any) -> bool:
    links = links_of(operator)
    return links is not None and bool((links[0] == links[1]).all())


def nilpotency(operator: Any) -> int:
    """A power of `operator` that its pattern makes zero, or 0 if there is none.

    It is the first such power, if that could shorten a series.
    """
    if (links := links_of(operator)) is None:
        return 0
    size = terms(operator)[0].operator.shape[-1]
    graph = scipy.sparse.csr_array((np.ones(len(links[0]), bool), links), (size, size))
    if graph.diagonal().any() or connected_components(graph, connection="strong")[0] < size:
        return 0
    reached = np.ones(size, bool)
    for power in range(1, HIGHEST_DEGREE + 2):
        if not (reached := graph @ reached).any():
            return power
    return size


def eigenvalue_labels(operator: Any) -> tuple[int, ...]:
    """For a diagonal operator, a number for each level, which those with one eigenvalue share."""
    matrices = [term.operator for term in terms(operator)]
    if not is_concrete(matrices):
        return tuple(range(matrices[0].shape[-1]))
    values = np.stack([np.asarray(diagonal(each), complex) for each in matrices], 1)
    _, firsts, labels = np.unique(values, return_index=True, return_inverse=True, axis=0)
    return tuple(np.argsort(np.argsort(firsts))[labels.ravel()].tolist())


def commute(first: Any, second: Any, *, adjoint: bool = False) -> bool:
    """Whether `first` is known to commute with `second` and, if asked, with its adjoint."""
    if is_diagonal(first) and is_diagonal(second):
        return True
    lefts, rights = ([term.operator for term in terms(each)] for each in (first, second))
    if not is_concrete(lefts, rights):
        return False
    eps = max(np.finfo(each.dtype).eps for each in lefts + rights)
    lefts, rights = ([as_sparse(x).to_scipy() for x in each] for each in (lefts, rights))
    rights += [right.conj().T for right in rights] if adjoint else []
    probe = probes(lefts[0].shape[0], 1, complex)
    for left, right in itertools.product(lefts, rights):
        difference = left @ (right @ probe) - right @ (left @ probe)
        if abs(difference).max() > 16 * eps * abs(left).sum(1).max() * abs(right).sum(1).max():
            return False
    return True


def clashes(equation: MasterEquation) -> tuple[tuple[int, ...], ...]:
    """`Structure.clashes`."""
    watched = [*equation.current_operators, *(each.operator for each in equation.counters)]
    jumps = list(enumerate([*equation.dissipators, *watched]))
    return tuple(
        tuple(k for k, jump in jumps if not commute(operator, jump, adjoint=True))
        for operator in watched
    )


def currents_commute(equation: MasterEquation) -> bool:
    pairs = itertools.combinations([each.operator for each in equation.current_detectors], 2)
    return all(commute(*pair, adjoint=True) for pair in pairs)


def own_basis(operator: Any) -> np.ndarray | None:
    """The eigenvectors of a normal operator of one term, if they are needed and affordable."""
    first, *others = terms(operator)
    if others or is_diagonal(operator) or first.operator.shape[-1] > _DIAGONALISED:
        return None
    if not commute(operator, operator, adjoint=True):
        return None
    matrix = np.asarray(dense(first.operator))
    return eigenbasis(matrix if matrix.imag.any() else matrix.real)


def is_irreducible(equation: MasterEquation, basis: np.ndarray) -> bool:
    """Whether its constant, concrete terms link all the vectors of `basis` with each other."""
    links = np.eye(len(basis), dtype=bool)
    for factor, matrix in (
        (x.coefficient, x.operator) for y in equation.operators for x in terms(y)
    ):
        if not callable(factor) and is_concrete(factor, matrix) and np.all(factor):
            links |= rotate(np.asarray(dense(matrix)), basis) != 0
    return find_classes(links) is None


def measurement_basis(equation: MasterEquation, may_be_traced: bool = True) -> Any:
    """The eigenvectors of the first normal operator behind a current, unless it is diagonal.

    In that basis its measurement is elementwise, and small populations keep their precision.
    """
    operators = equation.current_operators
    if any(map(is_diagonal, operators)):
        return None
    single = [dense(parts[0].operator) for parts in map(terms, operators) if len(parts) == 1]
    for operator in single:
        if is_concrete(operator) and (basis := eigenbasis(np.asarray(operator))) is not None:
            return basis
    traced = [x.astype(complex_dtype(real_dtype(*single))) for x in single if not is_concrete(x)]
    if not traced or not may_be_traced:
        return None
    bases, helps = jax.vmap(_traced_basis)(jax.lax.stop_gradient(jnp.stack(traced)))
    return jnp.where(
        helps.any(), bases[helps.argmax()], jnp.eye(equation.dimension, dtype=bases.dtype)
    )


def eigenbasis(given: np.ndarray) -> np.ndarray | None:
    """The eigenvectors of a concrete matrix, if it is normal."""
    matrix = given.astype(np.promote_types(given.dtype, float))
    if np.array_equal(matrix, dagger(matrix)):
        return np.linalg.eigh(matrix)[1]
    triangle, basis = scipy.linalg.schur(matrix, output="complex")
    return basis if is_diagonal(_without_rounding(triangle, given.dtype)) else None


@full_precision
def _traced_basis(matrix: Any) -> tuple[Any, Any]:
    """A basis, and whether it makes `matrix` diagonal. Any fixed one leaves derivatives right."""
    generic = matrix * (1 + 0.618j)  # separates eigenvalues that differ only in one part
    basis = jnp.linalg.eigh(generic + dagger(generic))[1]
    outside = ~np.eye(len(matrix), dtype=bool)
    helps = (outside & (matrix != 0)).any() & ~(outside & (rotate(matrix, basis) != 0)).any()
    return basis, helps


@full_precision
def rotate(matrix: Any, basis: Any) -> Any:
    """`matrix` in the given basis."""
    if is_concrete(matrix, basis):
        basis = np.asarray(basis)
        return _without_rounding(dagger(basis) @ np.asarray(matrix) @ basis, matrix.dtype)
    wide = complex_dtype(real_dtype(matrix, *([] if is_concrete(basis) else [basis])))
    basis = jnp.asarray(basis).astype(wide)
    turned = dagger(basis) @ jnp.asarray(matrix).astype(wide) @ basis
    rounding = abs(turned) <= 4 * len(basis) * float(jnp.finfo(wide).eps) * abs(turned).max()
    rounding &= (basis != jnp.eye(len(basis), dtype=wide)).any()
    return jnp.where(rounding, turned - jax.lax.stop_gradient(turned), turned)


def _without_rounding(matrix: np.ndarray, given: Any) -> np.ndarray:
    """Zero what is only rounding, so that operators that commute still do so exactly."""
    noise = max(2 * jnp.finfo(given).eps, 8 * len(matrix) * np.finfo(float).eps)
    return np.where(abs(matrix) > float(noise) * abs(matrix).max(), matrix, 0)
