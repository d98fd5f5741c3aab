"""What the concrete operators of an equation reveal, whatever their coefficients."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from qhtjax.models.modulated import terms
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.solvers.coordinates import dagger
from qhtjax.tracing import complex_dtype, full_precision, is_concrete, real_dtype


def _pattern(operator: Any) -> np.ndarray | None:
    """Where `operator` can be non-zero, or `None` if it is traced."""
    matrices = [term.operator for term in terms(operator)]
    return np.any([np.asarray(x) != 0 for x in matrices], 0) if is_concrete(matrices) else None


def is_diagonal(operator: Any) -> bool:
    pattern = _pattern(operator)
    return pattern is not None and pattern.sum() == pattern.diagonal().sum()


def nilpotency(operator: Any) -> int:
    """The first power of `operator` that its pattern makes zero, or 0 if there is none."""
    pattern = _pattern(operator)
    if pattern is None:
        return 0
    reached: Any = np.ones(len(pattern), bool)
    for power in range(1, len(pattern) + 1):
        reached = pattern[:, reached].any(1)
        if not reached.any():
            return power
    return 0


def measurement_basis(equation: MasterEquation, may_be_traced: bool = True) -> Any:
    """The eigenvectors of the first normal operator behind a current, unless it is diagonal.

    In that basis its measurement is elementwise, and small populations keep their precision.
    """
    operators = equation.current_operators
    if any(map(is_diagonal, operators)):
        return None
    single = [parts[0].operator for parts in map(terms, operators) if len(parts) == 1]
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
