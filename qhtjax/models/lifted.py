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

from qhtjax.tracing import is_concrete, is_key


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


def fingerprint(jaxpr: Any, constants: Any = (), text: str | None = None) -> bytes:
    """A digest of a traced function: its `text`, these `constants`, and those that it holds."""
    digest = hashlib.sha256((text or str(jaxpr)).encode())
    for value in filter(is_concrete, (*constants, *_constants(jaxpr))):
        digest.update(np.asarray(jax.random.key_data(value) if is_key(value) else value).tobytes())
    return digest.digest()


def _constants(jaxpr: Any) -> Iterator[Any]:
    """Its text leaves out the larger ones."""
    yield from getattr(jaxpr, "consts", ())
    for atoms in *(equation.invars for equation in jaxpr.eqns), jaxpr.outvars:
        yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))
    for inner in jax.tree.leaves([equation.params for equation in jaxpr.eqns]):
        if hasattr(inner, "eqns"):
            yield from _constants(inner)
