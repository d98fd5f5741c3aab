"""Operators as users give them, and coefficients that depend on time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from qhtjax.models.lifted import Lifted, fingerprint
from qhtjax.solvers.formats import dense, from_column_bands, from_scipy
from qhtjax.solvers.sparse import AbstractOperator
from qhtjax.tracing import as_inexact, complex_dtype, is_concrete

_ONE = np.ones(())
_ALWAYS_DENSE = 16  # levels


def as_array(value: Any, name: str) -> Any:
    """A NumPy, JAX, SciPy sparse, QuTiP or dynamiqs object as a dense array."""
    for method in ("full", "to_jax", "toarray"):
        if hasattr(value, method):
            value = getattr(value, method)()
            break
    return as_inexact(value, name)


def as_sparse(value: Any) -> AbstractOperator | None:
    """A large square matrix that SciPy, QuTiP or dynamiqs keeps sparse; else `None`."""
    if isinstance(value, AbstractOperator):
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
    """A square array or, for large sparse input, an `AbstractOperator`."""
    if (sparse := as_sparse(value)) is not None:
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
    if callable(coefficient):
        coefficient = coefficient(time)
    elif coefficient.ndim:
        if bin is None:
            raise ValueError("diffrax has no bins: give coefficients as functions of time.")
        coefficient = jnp.asarray(coefficient)[jnp.minimum(bin, len(coefficient) - 1)]
    return jnp.asarray(coefficient).astype(dtype)


class Pinned(eqx.Module):
    """A Python function of time, with the present values of what it closes over.

    Compiled code is cached by the function's identity. Without the `fingerprint`, a function that
    reads a global variable would keep its first value.
    """

    function: Callable
    fingerprint: Any = eqx.field(static=True)

    def __call__(self, time: Any) -> Any:
        return self.function(time)


class AbstractComposite(eqx.Module):
    """A function of time that is made of `values`, some of which are functions of time."""


def pin_functions(tree: Any) -> Any:
    """`tree` with each plain function of time `Pinned` as it is now, or `Lifted` if traced."""

    def pin(node: Any) -> Any:
        if isinstance(node, AbstractComposite):
            return eqx.tree_at(lambda each: each.values, node, replace_fn=pin_functions)
        if not callable(node) or not jax.tree_util.all_leaves([node]):
            return node
        lifted = Lifted.of(lambda time: jnp.asarray(node(time)), 0.0)
        if not is_concrete(lifted):
            return lifted
        return Pinned(node, fingerprint(lifted.jaxpr, lifted.values))

    return jax.tree.map(pin, tree, is_leaf=callable)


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


def evaluate(operator: Any, time: Any, bin: Any, dtype: Any) -> Array:
    """The complex matrix of `operator` at `time`, which lies in `bin`."""
    dtype = complex_dtype(dtype)
    return sum(
        sample(term.coefficient, time, bin, dtype) * jnp.asarray(dense(term.operator)).astype(dtype)
        for term in terms(operator)
    )  # type: ignore[return-value]
