"""The linear filtering equation of a hybrid model, as pure functions for diffrax."""

from typing import Any

import diffrax
import equinox as eqx
from jax import Array

from qhtjax.models.hybrid.nodes import Nodes
from qhtjax.solvers.classical.transport import AbstractMotion
from qhtjax.solvers.terms import Diffusion, Drift
from qhtjax.tracing import full_precision


class HybridEquation(eqx.Module):
    """`equations` holds the master equation at each node."""

    motion: AbstractMotion
    equations: Nodes
    stratonovich: bool = eqx.field(static=True, default=False)

    @full_precision
    def drift(self, time: Any, coordinates: Array, args: Any = None) -> Array:
        by_node = coordinates.reshape(self.equations.count, -1)
        own = self.equations.map(lambda each, x: Drift(each, self.stratonovich)(time, x), by_node)
        return (own + self.motion(by_node)).ravel()

    def diffusion(self, time: Any, coordinates: Array, args: Any = None) -> Array:
        by_node = coordinates.reshape(self.equations.count, -1)
        kicks = self.equations.map(lambda each, x: Diffusion(each)(time, x), by_node)
        return kicks.reshape(len(coordinates), -1)

    def terms(self, control: Any) -> diffrax.MultiTerm:
        return diffrax.MultiTerm(
            diffrax.ODETerm(self.drift), diffrax.ControlTerm(self.diffusion, control)
        )
