"""A homodyne measurement whose phase differs from lane to lane.

Of the Kraus operator in `solvers/currents.py`, only `exp(u e^{iφ}L - e^{2iφ}L²/2)` depends on the
phase. It is a product of four commuting exponentials, each a real number times a fixed operator.
For a sparse lowering operator, the state is turned by the phase instead.
"""

import dataclasses
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.sparse import Operator, Sparse, dagger, dense
from qhtjax.models.adaptive.steered import AbstractSteered, Settings, lane_by_lane
from qhtjax.solvers import coordinates, rows
from qhtjax.solvers.bin_map import Noise, Outcome, Structure
from qhtjax.solvers.choice import choose
from qhtjax.solvers.coordinates import functional, populations
from qhtjax.solvers.currents import (
    DiagonalStage,
    GeneralStage,
    NilpotentStage,
    fixed_factors,
    measure,
)
from qhtjax.solvers.drawing import is_strong, matched_normal
from qhtjax.solvers.generator import back_action
from qhtjax.solvers.repeated import RepeatedStage
from qhtjax.solvers.rows import Matrix, Rows
from qhtjax.solvers.stages import FULL_REACH, AbstractStage, ConjugationStage, Stages, run_stages
from qhtjax.solvers.states import DensityMatrices


def _whole(state: Rows) -> DensityMatrices:
    return DensityMatrices(math.isqrt(len(state)))


class Spectrum(eqx.Module):
    """A normal operator's eigenvalues, each drawn by its population times its weight."""

    strong: Array
    values: Array
    weights: Array
    basis: Array | None


class PhasedStage(AbstractStage, AbstractSteered):
    """`kicks` take the four real numbers as their currents. A diagonal operator needs none."""

    kicks: Stages
    moments: Matrix
    spectrum: Spectrum | None
    diagonal: Array | None
    channel: int = eqx.field(static=True)
    settings: Any = None

    def _turns(self, state: Rows) -> tuple[Array, Array]:
        phases = self.settings.covering(state).phases[self.channel]
        return jnp.cos(phases), jnp.sin(phases)

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        current = outcome.currents[self.channel]
        if self.diagonal is not None:
            after, log = lane_by_lane(self._apply_diagonal, self.settings, state, current)
            return rows.unstack(after, state), log
        cos, sin = self._turns(state)
        numbers = current * cos, current * sin, cos * cos - sin * sin, 2 * cos * sin
        return run_stages(self.kicks, _whole(state), state, Outcome(numbers, ()))[:2]

    def _apply_diagonal(self, own: Settings, state: Array, current: Array) -> tuple[Rows, Array]:
        values = own.turns[self.channel] * jnp.asarray(self.diagonal)
        stage = DiagonalStage(values.real, values.imag, self.moments, None, 0, _whole(state))
        return stage.apply(state, Outcome((current,), ()))

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        (cos, sin), normal, parts = (
            self._turns(state),
            noise.normals[self.channel],
            self.moments(state),
        )
        weight, x, y, xx, xy, yy = (rows.component(parts, k) for k in range(6))
        moments = weight, cos * x + sin * y, cos * cos * xx + cos * sin * xy + sin * sin * yy
        value = matched_normal(moments, normal)
        if (spectrum := self.spectrum) is not None:
            if (basis := spectrum.basis) is not None:
                state = coordinates.act(lambda matrix: dagger(basis) @ matrix @ basis, state)
            weights = rows.stack(populations(state)) * spectrum.weights[:, None]
            chosen = spectrum.values[choose(weights, noise.uniforms[2 + self.channel])]
            exact = 2 * (cos * chosen.real - sin * chosen.imag) + normal
            value = jnp.where(spectrum.strong, exact, value)
        currents = list(outcome.currents)
        currents[self.channel] = value
        return outcome._replace(currents=tuple(currents))

    def pruned(self) -> "PhasedStage":
        needed = self.spectrum is not None and jax.device_get(self.spectrum.strong)
        kicks, moments = tuple(kick.pruned() for kick in self.kicks), self.moments.pruned()
        spectrum = self.spectrum if needed else None
        return dataclasses.replace(self, kicks=kicks, moments=moments, spectrum=spectrum)

    @property
    def footprint(self) -> int:
        return 4


class TurnedStage(AbstractStage, AbstractSteered):
    """`e^{iφ}L = e^{-iφN} L e^{iφN}`, where N counts the `quanta` that L can take from a level.

    `stage` measures L itself.
    """

    reach: ClassVar[int] = 0
    stage: AbstractStage
    quanta: tuple[int, ...] = eqx.field(static=True)
    channel: int = eqx.field(static=True)
    settings: Any = None

    def _turned(self, state: Rows, sign: int) -> Rows:
        phases = self.settings.covering(state).phases[self.channel]
        phases = sign * np.arange(max(self.quanta) + 1, dtype=phases.dtype)[:, None] * phases[None]
        return _whole(state).by_diagonal(state, self.quanta, jnp.ones_like(phases), phases)

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        after, log = self.stage.apply(self._turned(state, 1), outcome)
        return self._turned(after, -1), log

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        return self.stage.draw(self._turned(state, 1), noise, outcome)

    @property
    def footprint(self) -> int:
        return self.stage.footprint + 2


def _quanta(lowering: Sparse) -> tuple[int, ...]:
    entries, quanta = lowering.layout.entries, np.zeros(len(lowering), int)
    while (quanta[entries.columns] != quanta[entries.rows] + 1).any():
        quanta[entries.columns] = quanta[entries.rows] + 1
    return tuple(quanta.tolist())


def measure_at_any_phase(
    measured: Operator, channel: int, structure: Structure
) -> list[AbstractStage]:
    """The stages of the homodyne detector of one `channel`, in the order in which they act."""
    if structure.degrees and structure.degrees[channel]:
        (stage,) = measure(measured, range(channel, channel + 1), structure)
        return [TurnedStage(stage, _quanta(measured[channel]), channel)]
    operator = jnp.asarray(dense(measured[channel]))
    pair, nilpotency = jnp.stack([operator, 1j * operator]), structure.nilpotency[channel]
    strong, effect = jax.vmap(is_strong)(pair).any(), jnp.eye(len(operator), dtype=operator.dtype)
    if structure.diagonal[channel]:
        values = jnp.diagonal(operator)
        spectrum = Spectrum(strong, values, jnp.ones_like(values.real), None)
        return [PhasedStage((), _moments(pair, effect), spectrum, values, channel)]

    # The factors of a heterodyne measurement are those of a homodyne one, without exp(-L²/2).
    before, after, (effect, _) = fixed_factors(pair * 0.5**0.5)
    moments, degree = _moments(pair, effect), 2 * (nilpotency - 1)

    def general(matrix: Array) -> AbstractStage:
        return GeneralStage.of(matrix, moments, None, 0)

    exponents = pair if nilpotency == 2 else jnp.concatenate([pair, -(pair @ operator) / 2])
    kicks: Stages
    if structure.tabulate and 0 <= degree <= FULL_REACH:
        tables = (Matrix(back_action(matrix).matrix) for matrix in exponents)
        kicks = tuple(NilpotentStage(x, moments, degree, k) for k, x in enumerate(tables))
    else:
        numbers = tuple(range(k, k + 1) for k in range(len(exponents)))
        kicks = (RepeatedStage.of((jax.vmap(general)(exponents),), numbers),)
    spectrum = None if nilpotency else _spectrum(operator, effect, strong)  # type: ignore[assignment]
    stage = PhasedStage(kicks, moments, spectrum, None, channel)
    return [ConjugationStage(before), stage, ConjugationStage(after)]


def _moments(pair: Array, effect: Array) -> Matrix:
    """Functionals for the weight of `u`, and for the terms in its means of `u` and `u² - 1`."""
    x, y = (back_action(operator).adjoint for operator in pair)
    along, across = x(effect), y(effect)
    effects = [effect, along, across, x(along), x(across) + y(along), y(across)]
    return Matrix(functional(jnp.stack(effects)))


def _spectrum(operator: Array, effect: Array, strong: Array) -> Spectrum:
    operator, effect = jax.lax.stop_gradient((operator, effect))
    generic = operator * (1 + 0.618j)  # separates eigenvalues that differ only in one part
    basis = jnp.linalg.eigh(generic + dagger(generic))[1]
    values, weights = (jnp.diagonal(dagger(basis) @ x @ basis) for x in (operator, effect))
    return Spectrum(strong, values, weights.real, basis)
