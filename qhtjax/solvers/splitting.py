"""The default solver."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.linear import exponential
from qhtjax.solvers.bin_map import AbstractBinMap, Outcome, Structure
from qhtjax.solvers.chain import split
from qhtjax.solvers.near_identity import LARGEST_NORM
from qhtjax.solvers.ramps import slices_of
from qhtjax.solvers.solver import TOLERANCE, AbstractBinSolver, Bin
from qhtjax.solvers.substeps import Lattice, Substeps
from qhtjax.solvers.survey import ALL_LEVELS_MATTER, Survey, profile, survey
from qhtjax.solvers.terms import Drift
from qhtjax.status import Status, enforce, flag, python_integer, worst
from qhtjax.tracing import full_precision

_AUTOMATIC_COST = 250_000  # plain steps a bin, above which sub-steps must be asked for
_MOST_NUMBERS = 2**26  # in the plain steps that one trajectory takes side by side
_MOST_SUBSTEPS = 4096


class Splitting(AbstractBinSolver, diffrax.AbstractItoSolver):
    """Second-order splitting that keeps states positive and likelihoods normalised.

    It is exact for counters alone, with any number of counts in a bin, and for currents that
    commute with the dynamics. It also works inside `diffrax.diffeqsolve`, on `model.terms`.

    Args:
        substeps: Steps in a bin. By default, as many as `tolerance` needs; under tracing, 1.
            Too few raise an error.
        tolerance: The largest estimated relative error in a rate. It falls as `dt²`.
        max_counts: The most counts in one bin, over all counters. By default, what the record
            holds or the model can give.
        taylor_steps: For a classical process on a grid, the implicit steps in a bin. By default,
            as many as are needed; under tracing, 1.
    """

    substeps: int | None = eqx.field(static=True, default=None, kw_only=True)
    tolerance: float = eqx.field(static=True, default=TOLERANCE, kw_only=True)
    max_counts: int | None = eqx.field(static=True, default=None, kw_only=True)
    taylor_steps: int | None = eqx.field(static=True, default=None, kw_only=True)
    _taylor_order: int = eqx.field(static=True, default=0, kw_only=True, repr=False)  # saved
    _jump: int = eqx.field(static=True, default=2, kw_only=True, repr=False)

    term_structure: ClassVar = diffrax.MultiTerm[tuple[diffrax.ODETerm, diffrax.AbstractTerm]]
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def __check_init__(self) -> None:
        for name in ("substeps", "max_counts", "taylor_steps"):
            value = getattr(self, name)
            if value is not None and python_integer(value, name) is not value:
                raise ValueError(f"`{name}` must be a Python int, not {value!r}.")
        if not self.tolerance > 0:
            raise ValueError(f"`tolerance` must be positive, not {self.tolerance}.")

    @property
    def steps(self) -> int:
        return self.substeps or 1

    @property
    def allowed_error(self) -> float:
        return self.tolerance * self.steps**2

    @property
    def slices(self) -> bool:
        return True

    def resolve(self, survey: Survey | None, structure: Structure, dtype: Any) -> "Splitting":
        steps, jump = self.steps, self._jump
        if survey is not None:
            if not math.isfinite(error := survey.error + survey.variation):
                raise ValueError(Status.TOO_STIFF.message)
            needed = math.ceil(math.sqrt(error / self.tolerance))
            steps = self.substeps or max(1, needed)
            jump = min(2, round(float(survey.jump) / math.sqrt(steps))) if steps > 1 else 0
        if steps > 1:
            self._check_cost(_lattice(steps, jump, structure), structure.states.size)
        return dataclasses.replace(self, substeps=steps, _jump=jump)

    def _check_cost(self, lattice: Lattice, size: int) -> None:
        fits = (
            lattice.steps <= _MOST_SUBSTEPS
            and lattice.edges_a_step * max(size, 16) <= _MOST_NUMBERS
        )
        if fits and (self.substeps or lattice.cost <= _AUTOMATIC_COST):
            return
        insist = f" To pay for them, pass `solver=qht.Splitting(substeps={lattice.steps})`."
        raise ValueError(
            f"`dt` is too coarse: {lattice.steps:,} sub-steps would cost as much as "
            f"{lattice.cost:.2g} plain steps a bin. Use a `dt` {lattice.steps:,} times smaller, a "
            f"rotating frame, or, for a weak measurement, `solver=qht.ExactMap()`.{insist * fits}"
        )

    def status(self, survey: Survey, structure: Structure) -> Array:
        size = _exponent_norm(survey.norm, self.steps, structure)
        reach = LARGEST_NORM if structure.tabulate else exponential.LARGEST_NORM / 2
        coarse = survey.error + survey.variation > self.allowed_error
        return worst(flag(Status.TOO_COARSE, coarse), flag(Status.TOO_STIFF, ~(size <= reach)))

    def build(
        self, bin: Bin, structure: Structure, link: Callable[..., AbstractBinMap] = split
    ) -> AbstractBinMap:
        """The map of `bin`, each of whose steps `link` makes as `split` does."""

        def step(index: Any) -> AbstractBinMap:
            slices = slices_of(bin, index, self.steps) if bin.sliced else None
            return link(bin.step(index, self.steps), structure, slices=slices, bases=bin.bases)

        if self.steps == 1:
            return step(0)
        steps = jax.vmap(step)(jnp.arange(float(self.steps))) if bin.varies else step(0)
        return Substeps(steps, _lattice(self.steps, self._jump, structure), bin.varies)

    # What follows is diffrax's solver interface.

    def order(self, terms: Any) -> int:
        return 2

    def strong_order(self, terms: Any) -> float:
        return 0.5  # an increment alone says no more about a path, for a general equation

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> None:
        return None

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    @full_precision
    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> tuple[Array, None, dict, None, Any]:
        leaves = jax.tree.leaves(terms, is_leaf=lambda node: isinstance(node, Drift))
        drifts = [leaf for leaf in leaves if isinstance(leaf, Drift)]
        if not drifts:
            raise ValueError("`Splitting` needs the terms from `model.terms(control)`.")
        equation: Any = drifts[0].equation.tree
        dt, increments = terms.contr(t0, t1)

        def at(fraction: Any) -> Any:
            return equation.generator(t0 + fraction * dt, y0.dtype).per_step(dt)

        structure: Any = drifts[0].structure
        solver, middle = self.resolve(None, structure, y0.dtype), at(0.5)
        judge = profile(middle, structure)
        visited = structure.states.populations(y0[:, None])[:, 0]
        found = survey(middle).judged(
            judge, visited if structure.dimension > ALL_LEVELS_MATTER else None
        )
        y0 = enforce(y0, worst(solver.status(found, structure), judge.status(visited)))
        outcome = Outcome(tuple((increments / jnp.sqrt(dt)).astype(y0.dtype)[:, None]), ())
        state, log = solver.build(Bin(at, varies=True), structure).absorb(y0[:, None], outcome)
        y1 = state[:, 0] * jnp.exp(log[0])
        return y1, None, {"y0": y0, "y1": y1}, None, diffrax.RESULTS.successful


def _lattice(steps: int, jump: int, structure: Structure) -> Lattice:
    return Lattice(steps, structure.currents, structure.counters, structure.max_counts, jump)


def _exponent_norm(norm: Any, steps: int, structure: Structure) -> Any:
    """The norm in the largest exponential: currents alone sit between two half steps."""
    return norm / steps / (2 if structure.currents and not structure.counters else 1)
