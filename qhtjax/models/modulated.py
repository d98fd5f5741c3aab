"""Operators as users give them, and coefficients that depend on time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from qhtjax.linear.sparse import Operator, Sparse, dense, times
from qhtjax.models.lifted import Lifted
from qhtjax.models.matrices import AbstractMatrix, from_column_bands, from_scipy
from qhtjax.tracing import array_module, as_inexact, complex_dtype, is_concrete

_ONE = np.ones(())
_ALWAYS_DENSE = 16  # levels


def as_array(value: Any, name: str) -> Any:
    """A NumPy, JAX, SciPy sparse, QuTiP or dynamiqs object as a dense array."""
    for method in ("full", "to_jax", "toarray"):
        if hasattr(value, method):
            value = getattr(value, method)()
            break
    return as_inexact(value, name)


def stored_sparsely(value: Any) -> AbstractMatrix | None:
    """A large square matrix that SciPy, QuTiP or dynamiqs keeps sparse; else `None`."""
    if isinstance(value, AbstractMatrix):
        return value
    shape: Any = getattr(value, "shape", ())
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] <= _ALWAYS_DENSE:
        return None
    for holder in (value, getattr(value, "data", value)):
        if hasattr(holder, "diags") and hasattr(holder, "offsets"):  # dynamiqs
            return from_column_bands(holder.offsets, holder.diags)
        if hasattr(holder, "as_scipy"):  # QuTiP
            value = holder.as_scipy()
    return from_scipy(value) if scipy.sparse.issparse(value) else None


def as_matrix(value: Any, name: str) -> Any:
    """A square array or, for large sparse input, an `AbstractMatrix`."""
    if (sparse := stored_sparsely(value)) is not None:
        return sparse
    nested = isinstance(value, list) and any(hasattr(part, "full") for part in value)
    if nested or (callable(value) and not hasattr(value, "full")):
        raise ValueError(
            f"{name} cannot be a function or a list of terms. Write it as a sum of "
            "`qht.Modulated(coefficient, operator)` terms."
        )
    matrix = as_array(value, name)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"{name} must be a square matrix, but has the shape {matrix.shape}. For a batch of "
            "models, use `jax.vmap`."
        )
    return matrix


def as_coefficient(value: Any, name: str, *, real: bool = False) -> Any:
    """A number, an array with one value for each bin, or a function of time."""
    if callable(value):
        try:
            example = jax.eval_shape(lambda time: jnp.asarray(value(time)), 0.0)
        except TypeError as error:
            raise ValueError(
                f"{name} must be a function of time that JAX can trace: use `jax.numpy` for "
                "`numpy` and `math`, and `jnp.where` for `if`."
            ) from error
        if example.shape:
            raise ValueError(f"{name} must return a scalar, not the shape {example.shape}.")
    else:
        example = value = as_inexact(value, name)
        if value.ndim > 1:
            raise ValueError(
                f"{name} must be a number, an array over bins or a function of time, but has the "
                f"shape {value.shape}."
            )
    if real and jnp.issubdtype(example.dtype, jnp.complexfloating):
        raise ValueError(f"{name} must be real.")
    return value


def sample(coefficient: Any, time: Any, bin: Any, dtype: Any) -> Array:
    """The value of a coefficient at `time`, which lies in `bin`."""
    return _value(coefficient, time, bin).astype(dtype)


def _value(coefficient: Any, time: Any, bin: Any) -> Any:
    if callable(coefficient):
        return jnp.asarray(coefficient(time))
    if not coefficient.ndim:
        return array_module(coefficient).asarray(coefficient)
    if bin is None:
        raise ValueError("diffrax has no bins: give coefficients as functions of time.")
    return jnp.asarray(coefficient)[jnp.minimum(bin, len(coefficient) - 1)]


def lift_functions(tree: Any) -> Any:
    """`tree` with each function of time `Lifted`, with the values that it reads now."""

    def lift(node: Any) -> Any:
        if not callable(node) or isinstance(node, Lifted):
            return node
        return Lifted.of(lambda time: jnp.asarray(node(time)), 0.0)

    return jax.tree.map(lift, tree, is_leaf=callable)


class AbstractOperatorSum(eqx.Module):
    """Terms with coefficients. They add to each other and to plain operators."""

    __array_ufunc__ = None  # NumPy arrays leave `array + self` to us
    __array_priority__ = 1000.0

    def __add__(self, other: Any) -> "OperatorSum":
        if isinstance(other, int) and other == 0:  # as `sum` starts
            return OperatorSum(terms(self))
        return OperatorSum(terms(self) + terms(as_operator(other, "A term")))

    __radd__ = __add__

    def __mul__(self, factor: Any) -> "OperatorSum":
        if np.ndim(factor):
            raise ValueError("A `Modulated` operator can be multiplied only by a number.")
        return map_matrices(lambda matrix: factor * matrix, OperatorSum(terms(self)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "OperatorSum":
        return self * (1 / divisor)

    def __neg__(self) -> "OperatorSum":
        return self * -1

    def __sub__(self, other: Any) -> "OperatorSum":
        return self + -as_operator(other, "A term")

    def __rsub__(self, other: Any) -> "OperatorSum":
        return -self + other


class Modulated(AbstractOperatorSum):
    """An operator times a coefficient.

    The coefficient is a number, an array with one value for each bin, or a function of time that
    JAX can trace. Terms add to each other and to plain operators:

    >>> from qhtjax.operators import sigma_x, sigma_z
    >>> hamiltonian = sigma_z / 2 + Modulated(lambda t: jnp.cos(3 * t), sigma_x)
    >>> len(hamiltonian.terms)
    2
    """

    coefficient: Any
    operator: Any

    def __init__(self, coefficient: Any, operator: Any) -> None:
        self.coefficient = as_coefficient(coefficient, "A `Modulated` coefficient")
        self.operator = as_matrix(operator, "A `Modulated` operator")


class OperatorSum(AbstractOperatorSum):
    terms: tuple["Modulated | Term", ...]

    def __check_init__(self) -> None:
        shapes = {term.operator.shape[-2:] for term in self.terms}
        if len(shapes) > 1:
            raise ValueError(f"Operators of different shapes cannot be added: {sorted(shapes)}.")


class Term(NamedTuple):
    """A term that needs no checking."""

    coefficient: Any
    operator: Any


def as_operator(value: Any, name: str) -> Any:
    return value if isinstance(value, AbstractOperatorSum) else as_matrix(value, name)


def terms(operator: Any) -> tuple[Modulated | Term, ...]:
    if isinstance(operator, OperatorSum):
        return operator.terms
    return (operator if isinstance(operator, Modulated) else Term(_ONE, operator),)


def map_matrices(function: Callable[[Any], Any], operator: Any) -> Any:
    """`operator` with `function` applied to the matrix of each term."""
    if not isinstance(operator, AbstractOperatorSum):
        return function(operator)
    return OperatorSum(tuple(Term(t.coefficient, function(t.operator)) for t in terms(operator)))


def evaluate(operator: Any, time: Any, bin: Any, dtype: Any) -> Operator:
    """The complex matrix of `operator` at `time`, which lies in `bin`. `Sparse` ones stay so."""

    def cast(matrix: Any) -> Operator:
        if not isinstance(matrix, Sparse):
            matrix = array_module(matrix).asarray(dense(matrix))
        return matrix.astype(complex_dtype(dtype))

    if not isinstance(operator, AbstractOperatorSum):
        return cast(operator)
    parts = [times(_value(x.coefficient, time, bin), cast(x.operator)) for x in terms(operator)]
    return sum(parts[1:], parts[0])


def is_known(value: Any, expected: float) -> bool:
    """Whether a coefficient is concretely `expected` at all times."""
    return (
        not callable(value) and is_concrete(value) and bool((np.asarray(value) == expected).all())
    )
