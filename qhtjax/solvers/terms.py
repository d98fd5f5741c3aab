"""The linear filtering equation in real coordinates, as pure functions for diffrax.

An `equation` is anything whose `generator(time, dtype)` gives a `Generator`.
"""

from typing import Any

import equinox as eqx
import jax
from jax import Array

from qhtjax.solvers.coordinates import to_coordinates, to_matrix
from qhtjax.solvers.generator import back_action
from qhtjax.tracing import RealLeaves, full_precision


def refuse_counters(counters: int) -> None:
    if counters:
        raise ValueError(
            "diffrax's terms and stock solvers cannot handle the clicks of a `Counter`. Use "
            "`qht.filter` or `qht.simulate` with the default solver or `qht.ExactMap()`."
        )


class Drift(eqx.Module):
    """The coefficient of dt: `𝓛ρ` in the Itô equation, `(𝓛 - ½Σ𝒞²)ρ` in the Stratonovich one."""

    equation: Any = eqx.field(converter=RealLeaves)
    stratonovich: bool = eqx.field(static=True, default=False)

    @full_precision
    def __call__(self, time: Any, state: Array, args: Any = None) -> Array:
        generator, matrix = self.equation.tree.generator(time, state.dtype), to_matrix(state)
        refuse_counters(len(generator.counters))
        change = generator.flow()(matrix)
        if self.stratonovich:
            for kick in map(back_action, generator.measured):
                change -= kick(kick(matrix)) / 2
        return to_coordinates(change)


class Diffusion(eqx.Module):
    """The coefficient of each current's dY, `𝒞ρ = √η(Lρ + ρL†)`, as a `(d², currents)` matrix."""

    equation: Any = eqx.field(converter=RealLeaves)

    @full_precision
    def __call__(self, time: Any, state: Array, args: Any = None) -> Array:
        generator, matrix = self.equation.tree.generator(time, state.dtype), to_matrix(state)
        refuse_counters(len(generator.counters))
        return to_coordinates(jax.vmap(lambda x: back_action(x)(matrix))(generator.measured)).T
