"""A derivative that may be asked for along with others, but must not be used."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from qhtjax.tracing import is_concrete, with_tangent


def with_undefined_derivative(value: Any, source: Array) -> Any:
    """`value`, which moves with `source` in an unknown way.

    Reverse mode raises if the result is used. Forward mode cannot know that, and gives NaN.
    """
    if is_concrete(source):
        return value
    return jax.lax.stop_gradient(value) + with_tangent(jnp.zeros_like, _undefined.bind, source)


def _spoil(tangent: Array) -> Array:
    return tangent * jnp.nan


def _refuse(*_: Any) -> NoReturn:
    raise ValueError(
        "The error bars of a sampled result have no derivative. Differentiate its `.value`, or "
        "wrap them in `jax.lax.stop_gradient`."
    )


_undefined = Primitive("undefined_derivative")
_undefined.def_impl(_spoil)
_undefined.def_abstract_eval(lambda tangent: tangent)
mlir.register_lowering(_undefined, mlir.lower_fun(_spoil, multiple_results=False))
batching.defvectorized(_undefined)
ad.deflinear2(_undefined, _refuse)
