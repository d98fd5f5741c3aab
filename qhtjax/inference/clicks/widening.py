"""Working in float64 inside a computation that JAX traces in float32.

`jax.enable_x64` lasts only while a function is traced, and JAX differentiates, batches and compiles
it later. So the function becomes one operation, each of whose rules enables float64 again.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from qhtjax.tracing import is_concrete

T = TypeVar("T")


def in_float64(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, which may use 64-bit types but must return none. It may be transformed."""
    traced, known = eqx.partition(args, lambda leaf: not is_concrete(leaf))
    inputs, structure = jax.tree.flatten(traced)
    rest = []

    def flat(*leaves: Any) -> list:
        result = function(*eqx.combine(jax.tree.unflatten(structure, leaves), known))
        traced, concrete = eqx.partition(result, lambda leaf: not is_concrete(leaf))
        outputs, shape = jax.tree.flatten(traced)
        rest.extend([shape, concrete])
        return outputs

    outputs = _bind(flat, inputs)
    return eqx.combine(jax.tree.unflatten(rest[0], outputs), rest[1])


@contextlib.contextmanager
def _widened() -> Iterator[None]:
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


def _bind(function: Callable[..., Sequence], inputs: Sequence) -> list:
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, inputs)]
    with _widened():
        program = jax.make_jaxpr(function)(*types)
    return _wide.bind(*inputs, program=program)


def _run(*inputs: Any, program: ClosedJaxpr) -> list:
    with _widened():
        return jaxpr_as_fun(program)(*inputs)


def _lower(*args: Any, program: ClosedJaxpr) -> Any:
    with _widened():
        return mlir.lower_fun(jaxpr_as_fun(program))(*args)


def _batch(inputs: Sequence, axes: Sequence, *, program: ClosedJaxpr) -> tuple[list, list]:
    outputs = _bind(jax.vmap(jaxpr_as_fun(program), tuple(axes)), inputs)
    return outputs, [0] * len(outputs)


def _of_some(program: ClosedJaxpr, inputs: Sequence, some: Sequence[int]) -> Callable[..., list]:
    """`program` as a function of `some` of its `inputs`."""

    def function(*chosen: Any) -> list:
        given = dict(enumerate(inputs)) | dict(zip(some, chosen, strict=True))
        return jaxpr_as_fun(program)(*given.values())

    return function


def _jvp(inputs: Sequence, tangents: Sequence, *, program: ClosedJaxpr) -> tuple[list, list]:
    moving = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def push(*given: Any) -> list:
        inputs, tangents = given[: -len(moving)], given[-len(moving) :]
        primals = tuple(inputs[k] for k in moving)
        changes = jax.jvp(_of_some(program, inputs, moving), primals, tangents)[1]
        return [change for change in changes if change.dtype != jax.dtypes.float0]

    outputs = _wide.bind(*inputs, program=program)
    changes = iter(_bind(push, [*inputs, *(tangents[k] for k in moving)]))
    types = [each.to_tangent_aval() for each in program.out_avals]
    return outputs, [ad.Zero(x) if x.dtype == jax.dtypes.float0 else next(changes) for x in types]


def _transpose(cotangents: Sequence, *inputs: Any, program: ClosedJaxpr) -> list:
    linear = [k for k, each in enumerate(inputs) if ad.is_undefined_primal(each)]
    used = [k for k, each in enumerate(cotangents) if not isinstance(each, ad.Zero)]
    if not used:
        return [None] * len(inputs)

    def pull(*given: Any) -> tuple:
        rest = iter(given[len(used) :])
        point = [
            jax.numpy.zeros(x.shape, x.dtype) if k in linear else next(rest)
            for k, x in enumerate(program.in_avals)
        ]
        function = _of_some(program, point, linear)
        back = jax.vjp(lambda *x: _take(function(*x), used), *_take(point, linear))[1]
        return back(list(given[: len(used)]))

    fixed = [each for each in inputs if not ad.is_undefined_primal(each)]
    found = dict(zip(linear, _bind(pull, [*_take(cotangents, used), *fixed]), strict=True))
    return [found.get(k) for k in range(len(inputs))]


def _take(values: Sequence, places: Sequence[int]) -> list:
    return [values[k] for k in places]


_wide = Primitive("in_float64")
_wide.multiple_results = True
_wide.def_impl(_run)
_wide.def_abstract_eval(lambda *_, program: program.out_avals)
mlir.register_lowering(_wide, _lower)
batching.primitive_batchers[_wide] = _batch
ad.primitive_jvps[_wide] = _jvp
ad.primitive_transposes[_wide] = _transpose
