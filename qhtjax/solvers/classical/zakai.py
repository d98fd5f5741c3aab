"""The Duncan-Mortensen-Zakai equation `dg = 𝓛g dt + Σ hg dY`, for diffrax and its solvers."""

from typing import Any

import diffrax
import equinox as eqx
from jax import Array

from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.classical.emission import AbstractClassicalMap, Emission
from qhtjax.solvers.classical.transport import AbstractMotion
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.stock import absorb_linear
from qhtjax.tracing import full_precision


class Zakai(eqx.Module):
    """`signals` is h, as `(states, currents)`."""

    motion: AbstractMotion
    signals: Array
    stratonovich: bool = eqx.field(static=True, default=False)

    @full_precision
    def drift(self, time: Any, weights: Array, args: Any = None) -> Array:
        change = self.motion(weights.astype(self.signals.dtype)[:, None])[:, 0].astype(
            weights.dtype
        )
        if self.stratonovich:
            return change - weights * (self.signals**2).sum(1).astype(weights.dtype) / 2
        return change

    def diffusion(self, time: Any, weights: Array, args: Any = None) -> Array:
        return weights[:, None] * self.signals.astype(weights.dtype)

    def terms(self, control: Any) -> diffrax.MultiTerm:
        return diffrax.MultiTerm(
            diffrax.ODETerm(self.drift), diffrax.ControlTerm(self.diffusion, control)
        )


class StockStep(AbstractClassicalMap):
    """One step a bin of a diffrax solver. Both `motion` and `emission` are per bin."""

    motion: AbstractMotion
    emission: Emission
    solver: diffrax.AbstractSolver = eqx.field(static=True)

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        stratonovich = isinstance(self.solver, diffrax.AbstractStratonovichSolver)
        equation = Zakai(self.motion, self.emission.signals, stratonovich)
        return absorb_linear(self.solver, equation.terms, lambda x: x.sum(0), state, outcome)

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        return self.emission.draw(state, noise)

    @property
    def footprint(self) -> int:
        return 8
