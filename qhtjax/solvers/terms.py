"""The linear filtering equation in real coordinates, as pure functions for diffrax.

An `equation` is anything whose `generator(time, dtype)` gives a `Generator`.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers.bin_map import Structure
from qhtjax.solvers.generator import Generator, back_action
from qhtjax.solvers.states import DensityMatrices
from qhtjax.tracing import RealLeaves, full_precision


def refuse_counters(counters: int) -> None:
    if counters:
        raise ValueError(
            "diffrax's terms and stock solvers cannot handle the clicks of a `Counter`. Use "
            "`qht.filter` or `qht.simulate` with the default solver or `qht.ExactMap()`."
        )


class Drift(eqx.Module):
    """The coefficient of dt: `𝓛ρ` in the Itô equation, `(𝓛 - ½Σ𝒞²)ρ` in the Stratonovich one.

    Attributes:
        structure: What `Splitting` needs to know of the equation.
    """

    equation: Any = eqx.field(converter=RealLeaves)
    stratonovich: bool = eqx.field(static=True, default=False)
    structure: Structure | None = eqx.field(static=True, default=None)

    @full_precision
    def __call__(self, time: Any, state: Array, args: Any = None) -> Array:
        generator, column = _generator(self.equation, time, state), state[:, None]
        states = DensityMatrices(generator.dimension)
        change = states.generator(generator.flow())(column)
        if self.stratonovich:
            for kick in (states.generator(back_action(each)) for each in generator.measured):
                change -= kick(kick(column)) / 2
        return change[:, 0]


class Diffusion(eqx.Module):
    """The coefficient of each current's dY, `𝒞ρ = √η(Lρ + ρL†)`, as a `(d², currents)` matrix."""

    equation: Any = eqx.field(converter=RealLeaves)

    @full_precision
    def __call__(self, time: Any, state: Array, args: Any = None) -> Array:
        generator = _generator(self.equation, time, state)
        states = DensityMatrices(generator.dimension)
        kicks = [states.generator(back_action(x))(state[:, None]) for x in generator.measured]
        return jnp.concatenate([state[:, None][:, :0], *kicks], 1)


def _generator(equation: RealLeaves, time: Any, state: Array) -> Generator:
    generator = equation.tree.generator(time, state.dtype)
    refuse_counters(len(generator.counters))
    return generator
