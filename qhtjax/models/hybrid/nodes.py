"""A pytree for each node of a hidden process, which stores what the nodes share only once."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from qhtjax.tracing import is_concrete


class Nodes(eqx.Module):
    """`varying` has a first axis over the nodes. `common` holds the other leaves."""

    varying: Any
    common: Any
    count: int = eqx.field(static=True)

    @classmethod
    def of(cls, function: Callable[[Any], Any], values: Any, count: int) -> "Nodes":
        """`function` along the first axis of `values`. What it leaves concrete stays so."""
        common = []

        def one(value: Any) -> Any:
            varying, rest = eqx.partition(function(value), lambda leaf: not is_concrete(leaf))
            common.append(rest)
            return varying

        return cls(jax.vmap(one, axis_size=count)(values), common[0], count)

    @property
    def example(self) -> Any:
        """The pytree for its static fields. The leaves that vary keep their first axis."""
        return eqx.combine(self.varying, self.common)

    def transform(self, function: Callable[[Any], Any]) -> "Nodes":
        return Nodes.of(lambda x: function(eqx.combine(x, self.common)), self.varying, self.count)

    def map(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(node, *arguments[node])`, stacked along a first axis."""

        def one(varying: Any, *each: Any) -> Any:
            return function(eqx.combine(varying, self.common), *each)

        return jax.vmap(one, axis_size=self.count)(self.varying, *arguments)


@dataclasses.dataclass(frozen=True)
class _Program:
    """A traced function, compared by its text so that equal ones share a compilation."""

    text: str
    jaxpr: Any = dataclasses.field(compare=False)


class _Lifted(eqx.Module):
    values: list
    program: _Program = eqx.field(static=True)

    def __call__(self, time: Any) -> Any:
        time = jnp.asarray(time).astype(self.program.jaxpr.invars[0].aval.dtype)
        return jax.core.eval_jaxpr(self.program.jaxpr, self.values, time)[0]


def lift_functions(tree: Any) -> Any:
    """`tree` with the traced values that its functions of time close over, such as x, as leaves."""

    def lift(leaf: Any) -> Any:
        if not callable(leaf):
            return leaf
        traced = jax.make_jaxpr(lambda time: jnp.asarray(leaf(time)))(0.0)
        if is_concrete(traced.consts):
            return leaf
        return _Lifted(list(traced.consts), _Program(str(traced.jaxpr), traced.jaxpr))

    return jax.tree.map(lift, tree)
