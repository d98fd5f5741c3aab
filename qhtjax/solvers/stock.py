"""diffrax's own SDE solvers, taking one step a bin."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome, Structure
from qhtjax.solvers.coordinates import trace
from qhtjax.solvers.generator import Generator
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.solver import TOLERANCE, AbstractBinSolver, Bin
from qhtjax.solvers.splitting import Splitting
from qhtjax.solvers.states import DensityMatrices
from qhtjax.solvers.survey import Survey
from qhtjax.solvers.terms import Diffusion, Drift, refuse_counters
from qhtjax.status import Status, flag

LARGEST_STEP = 0.5  # the norm of one step's generator


class Stock(AbstractBinSolver):
    """A diffrax solver, given the Itô or the Stratonovich equation as it requires."""

    solver: diffrax.AbstractSolver = eqx.field(static=True, kw_only=True)
    max_counts: None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        solver = self.solver
        calculus = diffrax.AbstractItoSolver | diffrax.AbstractStratonovichSolver
        additive = isinstance(solver, diffrax.AbstractSRK) and solver.tableau.is_additive_noise()
        if additive or not isinstance(solver, calculus):
            raise ValueError(
                "`solver` must be `qht.Splitting()`, `qht.ExactMap()` or a diffrax SDE solver for "
                f"multiplicative noise, such as `diffrax.Heun()`, not {solver!r}."
            )

    @property
    def positive(self) -> bool:
        return False

    def resolve(self, survey: Survey | None, structure: Structure, dtype: Any) -> "Stock":
        refuse_counters(structure.counters)
        return self

    def status(self, survey: Survey, structure: Structure) -> Array:
        coarse = (survey.norm > LARGEST_STEP) | (survey.variation > TOLERANCE)
        return flag(Status.TOO_COARSE, coarse)

    def build(self, bin: Bin, structure: Structure) -> "StockMap":
        return StockMap(_Frozen(bin.at(0.5)), self.solver)


class _Frozen(eqx.Module):
    """An equation that keeps its mid-bin value."""

    value: Generator

    def generator(self, time: Any, dtype: Any) -> Generator:
        return self.value


class StraightPath(diffrax.AbstractPath):
    """The record within a bin. Its Lévy area is unknown, so it takes its mean value, zero."""

    slope: Array
    t0: ClassVar[float] = 0.0
    t1: ClassVar[float] = math.inf

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True, use_levy: bool = False) -> Any:
        increments = self.slope * (t0 if t1 is None else t1 - t0)
        if use_levy:
            return diffrax.SpaceTimeLevyArea(t1 - t0, increments, jnp.zeros_like(increments))
        return increments


Terms = Callable[[StraightPath], Any]  # an equation's terms for diffrax, given its record


def step_lanes(
    solver: diffrax.AbstractSolver, terms: Terms, vectors: Array, slopes: Array, width: Array
) -> Array:
    """One step of `solver` for each column of `vectors`, on a record with those `slopes`."""
    start = jnp.zeros_like(width)

    def step(vector: Array, slope: Array) -> Array:
        equation = terms(StraightPath(slope))
        memory = solver.init(equation, start, width, vector, None)
        return solver.step(equation, start, width, vector, None, memory, False)[0]

    return jax.vmap(step, 1, 1)(vectors, slopes)


def absorb_linear(
    solver: diffrax.AbstractSolver, terms: Terms, total: Callable, state: Rows, outcome: Outcome
) -> tuple[Rows, Array]:
    """`absorb` for a linear equation per bin. It gives NaN unless the `total` stays positive."""
    vectors = rows.stack(state)
    currents = jnp.asarray(outcome.currents, vectors.dtype).reshape(-1, vectors.shape[1])
    vectors = step_lanes(solver, terms, vectors, currents, jnp.ones((), vectors.dtype))
    broken = jnp.where(total(vectors) > 0, 0, jnp.nan).astype(vectors.dtype)
    return rows.unstack(vectors, state), broken


class StockMap(AbstractBinMap):
    equation: _Frozen
    solver: diffrax.AbstractSolver = eqx.field(static=True)

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        drift = Drift(self.equation, isinstance(self.solver, diffrax.AbstractStratonovichSolver))

        def terms(record: StraightPath) -> diffrax.MultiTerm:
            noise = diffrax.ControlTerm(Diffusion(self.equation), record)
            return diffrax.MultiTerm(diffrax.ODETerm(drift), noise)

        return absorb_linear(self.solver, terms, trace, state, outcome)

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        vectors = rows.stack(state)
        means = (
            DensityMatrices(self.equation.value.dimension).means(self.equation.value.signals)(
                vectors
            )
            / trace(vectors)[None]
        )
        return Outcome(tuple(mean + x for mean, x in zip(means, noise.normals, strict=True)), ())

    @property
    def footprint(self) -> int:
        return 8


def bin_solver(solver: Any) -> AbstractBinSolver:
    """The solver for a user's `solver=`."""
    solver = Splitting() if solver is None else solver
    return solver if isinstance(solver, AbstractBinSolver) else Stock(solver=solver)
