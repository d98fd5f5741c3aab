"""Users' Python functions as pytrees, so that JAX sees what they close over."""

import dataclasses
import functools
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
    """A function of arrays like those it was traced on.

    Its leaves are the arrays and the floats that it reads, so new values share a compilation.
    """

    values: list
    program: _Program = eqx.field(static=True)

    @classmethod
    def of(cls, function: Callable, *examples: Any) -> "Lifted":
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
        if numbers := _numbers(traced.jaxpr):
            traced = jax.make_jaxpr(functools.partial(_with_numbers_as_arrays, traced, numbers))(
                *examples
            )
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


def _is_number(atom: Any) -> bool:
    return isinstance(atom, core.Literal) and jnp.issubdtype(atom.aval.dtype, jnp.inexact)  # type: ignore[attr-defined]


def _numbers(jaxpr: core.Jaxpr) -> list[Any]:
    """The floats that tracing has written into `jaxpr` itself."""
    atoms = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
    return list(filter(_is_number, atoms))


def _with_numbers_as_arrays(traced: Any, numbers: list[Any], *arguments: Any) -> Any:
    """Evaluate `traced` on `numbers` that have an axis, which tracing does not write in."""
    jaxpr, variables = traced.jaxpr, [core.Var(each.aval) for each in numbers]
    unused = iter(variables)

    def replaced(atoms: Any) -> list:
        return [next(unused) if _is_number(atom) else atom for atom in atoms]

    equations = [each.replace(invars=replaced(each.invars)) for each in jaxpr.eqns]
    changes = {"eqns": equations, "outvars": replaced(jaxpr.outvars)}
    jaxpr = jaxpr.replace(invars=[*variables, *jaxpr.invars], **changes)
    arrays = [jax.lax.squeeze(np.array([x.val], x.aval.dtype), (0,)) for x in numbers]
    return jax.core.eval_jaxpr(jaxpr, traced.consts, *arrays, *jax.tree.leaves(arguments))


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
