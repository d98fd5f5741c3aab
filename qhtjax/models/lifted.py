"""Users' Python functions as pytrees, so that JAX sees what they close over."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np

from qhtjax.tracing import is_concrete


@dataclasses.dataclass(frozen=True)
class _Program:
    """A traced function, compared by its content so that equal ones share a compilation."""

    fingerprint: bytes
    outputs: Any
    jaxpr: Any = dataclasses.field(compare=False)


class Lifted(eqx.Module):
    """A function of arrays like those it was traced on. Its leaves are what it closes over."""

    values: list
    program: _Program = eqx.field(static=True)

    @classmethod
    def of(cls, function: Callable, *examples: Any) -> "Lifted":
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
        program = _Program(fingerprint(traced.jaxpr), jax.tree.structure(shapes), traced.jaxpr)
        return cls(list(traced.consts), program)

    @property
    def jaxpr(self) -> core.Jaxpr:
        return self.program.jaxpr

    def __call__(self, *arguments: Any) -> Any:
        pairs: Any = zip(jax.tree.leaves(arguments), self.jaxpr.invars, strict=True)
        arrays = [jnp.asarray(leaf).astype(variable.aval.dtype) for leaf, variable in pairs]
        results = jax.core.eval_jaxpr(self.jaxpr, self.values, *arrays)
        return jax.tree.unflatten(self.program.outputs, results)


def fingerprint(jaxpr: core.Jaxpr, constants: Any = ()) -> bytes:
    """A digest of a traced function, with these `constants` and those of the functions it calls."""
    digest = hashlib.sha256(str(jaxpr).encode())
    for value in (*constants, *_inner_constants(jaxpr)):
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(value) if is_key else value).tobytes())
    return digest.digest()


def _inner_constants(jaxpr: core.Jaxpr) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        for parameter in jax.tree.leaves(equation.params):
            yield from filter(is_concrete, getattr(parameter, "consts", ()))
        for body in core.jaxprs_in_params(equation.params):
            yield from _inner_constants(body)
