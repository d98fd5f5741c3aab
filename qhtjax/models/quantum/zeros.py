"""The zeros of operators that a user's function computes from traced parameters.

A traced `rate * operator` shows no zeros, but the program that computes it does. That is run again
on arrays with a 1 for each element that may be non-zero, in which nothing can cancel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np

from qhtjax.linear.sparse import Sparse
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.tracing import is_concrete, now

# Primitives that only move, add and multiply their floats, and those that are zero wherever their
# first operand is.
_POLYNOMIAL = {"add", "mul", "dot_general", "reduce_sum", "select_n", "gather", "scatter-add"}
_POLYNOMIAL |= {"broadcast_in_dim", "reshape", "transpose", "squeeze", "slice", "concatenate"}
_POLYNOMIAL |= {"stack", "pad", "rev"}
_LIKE_FIRST_OPERAND = {"neg", "conj", "real", "imag", "div", "convert_element_type", "copy"}


class _Value(NamedTuple):
    """An array that is `known`, or else one that is non-zero wherever it may be."""

    array: Any
    known: bool


def with_known_zeros(build: Callable[[Any], Any], parameters: Any) -> Any:
    """`build(parameters)`, whose quantum models hold their traced operators as sparse ones."""
    built, (fixed, moving) = build(parameters), eqx.partition(parameters, is_concrete)
    traced = [k for k, x in enumerate(_operators(built)) if isinstance(x, jax.core.Tracer)]
    if not traced:
        return built

    def traced_operators(tree: Any) -> list:
        operators = _operators(tree)
        return [operators[k] for k in traced]

    def sparse(matrix: Any, pattern: Any) -> Any:
        rows, columns = np.nonzero(pattern.array)
        full = len(rows) in (0, matrix.size)
        return matrix if full else Sparse.of(rows, columns, matrix[rows, columns], len(matrix))

    program = jax.make_jaxpr(lambda x: traced_operators(build(eqx.combine(fixed, x))))(moving)
    with now(True):
        patterns = eqx.filter_jit(lambda: _run(program, [*map(_unknown, program.in_avals)]))()
    pairs = zip(traced_operators(built), patterns, strict=True)
    changed = {id(matrix): sparse(matrix, pattern) for matrix, pattern in pairs}
    return _map_models(lambda x: jax.tree.map(lambda leaf: changed.get(id(leaf), leaf), x), built)


def _map_models(function: Callable[[QuantumModel], Any], tree: Any) -> Any:
    def is_model(node: Any) -> bool:
        return isinstance(node, QuantumModel)

    return jax.tree.map(lambda x: function(x) if is_model(x) else x, tree, is_leaf=is_model)


def _operators(tree: Any) -> list:
    found: list = []
    _map_models(lambda model: found.extend(model._matrices), tree)
    return found


def _unknown(aval: Any) -> _Value:
    return _Value(jnp.ones(aval.shape, aval.dtype if _is_float(aval) else bool), False)


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _run(program: Any, arguments: list[_Value]) -> list[_Value]:
    jaxpr, constants = program.jaxpr, [_Value(x, True) for x in program.consts]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], constants + arguments, strict=True))

    def read(atom: Any) -> _Value:
        if isinstance(atom, core.Literal):
            return _Value(jnp.asarray(atom.val, atom.aval.dtype), True)  # type: ignore[attr-defined]
        return values[atom]

    for equation in jaxpr.eqns:
        results = _apply(equation, [*map(read, equation.invars)])
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _apply(equation: Any, operands: list[_Value]) -> list[_Value]:
    primitive, results = equation.primitive, [each.aval for each in equation.outvars]
    if primitive.name == "jit":
        return _run(equation.params["jaxpr"], operands)
    simple = not (primitive.multiple_results or equation.effects)
    if simple and all(each.known for each in operands):
        return [_Value(primitive.bind(*(x.array for x in operands), **equation.params), True)]
    if simple and all(each.known or _is_float(each.array) for each in operands):
        ones = [(x != 0).astype(x.dtype) if _is_float(x) else x for x, _ in operands]
        found = None
        if primitive.name in _POLYNOMIAL:
            found = primitive.bind(*ones, **equation.params)
        elif primitive.name in _LIKE_FIRST_OPERAND:
            found = ones[0]
        elif primitive.name in ("sub", "complex"):
            found = ones[0] + ones[1]
        if found is not None and _is_float(results[0]):
            found = jnp.broadcast_to(found != 0, results[0].shape).astype(results[0].dtype)
            return [_Value(found, False)]
    return [*map(_unknown, results)]
