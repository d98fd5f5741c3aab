"""A pytree for each node of a hidden process, which stores what the nodes share only once."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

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
