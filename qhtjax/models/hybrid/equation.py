"""The linear filtering equation of a hybrid model, as pure functions for diffrax."""

from typing import Any

import diffrax
import equinox as eqx
from jax import Array

from qhtjax.solvers.classical.transport import AbstractMotion
from qhtjax.solvers.terms import Diffusion, Drift
from qhtjax.tracing import RealLeaves, full_precision


class HybridEquation(eqx.Module):
    """`equations` holds the `Nodes` of master equations."""

    motion: AbstractMotion
    equations: RealLeaves
    stratonovich: bool = eqx.field(static=True, default=False)

    @full_precision
    def drift(self, time: Any, coordinates: Array, args: Any = None) -> Array:
        nodes = self.equations.tree
        by_node = coordinates.reshape(nodes.count, -1)
        own = nodes.map(lambda each, x: Drift(each, self.stratonovich)(time, x), by_node)
        return (own + self.motion(by_node)).ravel()

    def diffusion(self, time: Any, coordinates: Array, args: Any = None) -> Array:
        nodes = self.equations.tree
        by_node = coordinates.reshape(nodes.count, -1)
        kicks = nodes.map(lambda each, x: Diffusion(each)(time, x), by_node)
        return kicks.reshape(len(coordinates), -1)

    def terms(self, control: Any) -> diffrax.MultiTerm:
        return diffrax.MultiTerm(
            diffrax.ODETerm(self.drift), diffrax.ControlTerm(self.diffusion, control)
        )
