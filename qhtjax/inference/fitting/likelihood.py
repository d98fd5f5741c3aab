"""The log-likelihood of records as a function of a vector of parameters.

Use these with 64-bit floats enabled. ln L jumps a little where a solver changes its sub-steps, so
`size_solver` fixes them around a point, and a trial far from it may take only a few times more.
"""

import dataclasses
import gc
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.engine.loop import Steppers
from qhtjax.inference.filtering import filter, log_likelihood
from qhtjax.inference.fitting.cases import Case, pair_up
from qhtjax.inference.fitting.parameters import Layout
from qhtjax.inference.replay import plan_run
from qhtjax.models.quantum.zeros import with_known_zeros
from qhtjax.records.record import Record
from qhtjax.solvers.splitting import Splitting
from qhtjax.status import Status, worst
from qhtjax.tracing import full_precision

REFUSALS = ValueError, ArithmeticError  # what `build` or a solver raises where there is no model

_LEAP = 2  # the most times that a trial may double the solver's steps
_MOST_DOUBLINGS = 10
_SETTINGS = {Status.TOO_COARSE: "substeps", Status.TOO_STIFF: "taylor_steps"}


class Likelihood:
    """Builds a concrete model for each vector, so that the solver specialises and sizes itself.

    Attributes:
        refusal: Why the last vector that was refused has no likelihood.
    """

    def __init__(self, build: Callable, layout: Layout, records: list, solver: Any) -> None:
        self.build, self.layout, self.records, self.solver = build, layout, records, solver
        self.refusal = "The model forbids the record."
        self._anchor, self._substeps = layout.vector, 1

    def cases(self, vector: Any) -> list[Case]:
        with np.errstate(all="ignore"):  # a model that holds NaN is refused
            return pair_up(with_known_zeros(self.build, self.layout.tree(vector)), self.records)

    def steppers(self, vector: np.ndarray, solver: Any = None) -> Steppers:
        """For the records that have bins; by default, as the user's solver plans them."""
        solver = solver or self.solver
        return tuple(
            plan_run([model], record, solver=solver, throw=True, partial=True).steppers[0]
            for model, record, _ in self.cases(vector)
            if isinstance(record, Record)
        )

    def members(self, vector: np.ndarray) -> np.ndarray:
        """ln L of each member of each record. A refusal is raised."""
        far = (abs(vector - self._anchor) > abs(self._anchor) / 2).any()
        if far and self._substeps_at(vector) > 2**_LEAP * self._substeps:
            raise ValueError(Status.TOO_COARSE.message)  # a wild trial could run for hours
        cases = self.cases(vector)
        if self._substeps > 1:
            try:
                return _members(cases, _changed(self.solver, substeps=self._substeps))
            except ValueError:
                pass  # these values may need more
        return _members(cases, self.solver)

    def value(self, vector: np.ndarray) -> float:
        """ln L of all the records, or -inf where it is refused."""
        try:
            total = float(self.members(vector).sum())
        except REFUSALS as error:
            self.refusal = str(error)
            return -np.inf
        return total if np.isfinite(total) else -np.inf

    def gradient(self, vector: np.ndarray) -> np.ndarray | None:
        """`None` where differences must serve."""
        return None

    def size_solver(self, centre: np.ndarray, nearby: Sequence[np.ndarray]) -> None:
        self._anchor, least = centre, self._substeps_at(centre)
        self._substeps = least + any(self._substeps_at(each) > least for each in nearby)

    def refine(self, vector: np.ndarray, precision: float) -> bool:
        """Double the sub-steps if the solver's estimated relative error is over `precision`."""
        if not self._is_open("substeps") or precision >= (self.solver or Splitting()).tolerance:
            return False
        strict = _changed(self.solver, substeps=self._substeps, tolerance=precision)
        try:
            self.steppers(vector, strict)
        except ValueError as error:
            if str(error) == Status.TOO_COARSE.message:
                self._substeps *= 2
                return True
        return False

    def _substeps_at(self, vector: np.ndarray) -> int:
        """The sub-steps that the solver would choose; 1 if the choice is not its own."""
        try:
            steppers = self.steppers(vector) if self._is_open("substeps") else ()
        except REFUSALS:
            return 1
        return max((each.noise_shape.substeps for each in steppers), default=1)

    def _is_open(self, setting: str) -> bool:
        solver = self.solver or Splitting()
        return isinstance(solver, Splitting) and getattr(solver, setting) is None


class TracedLikelihood(Likelihood):
    """Compiles `build` and the filter together, with their gradient.

    A traced solver cannot size itself. It starts with the sub-steps of the concrete start, and is
    doubled, and compiled again, when it reports that they are too few. Counts need no such care,
    since the records stay concrete.
    """

    def __init__(self, build: Callable, layout: Layout, records: list, solver: Any) -> None:
        super().__init__(build, layout, records, solver)
        steps = self._substeps_at(layout.vector)
        self._sized = _changed(solver, substeps=steps) if steps > 1 else solver
        self._last: tuple[Any, Any] = None, None
        traced = jax.value_and_grad(full_precision(self._total), has_aux=True)
        self._compiled = jax.jit(traced, static_argnums=1)

    def close(self) -> None:
        """While its trace lives, JAX 0.10 fails on the user's NumPy arrays in float32."""
        del self._compiled
        gc.collect()

    def value(self, vector: np.ndarray) -> float:
        return self._run(vector, _LEAP)[0]

    def gradient(self, vector: np.ndarray) -> np.ndarray | None:
        value, gradient, _ = self._run(vector, _LEAP)
        return gradient if np.isfinite(value) else None

    def size_solver(self, centre: np.ndarray, nearby: Sequence[np.ndarray]) -> None:
        self._sized = self._run(centre, _MOST_DOUBLINGS)[2]
        solvers = (self._run(each, 1)[2] for each in nearby)
        self._sized = next((each for each in solvers if each != self._sized), self._sized)

    def refine(self, vector: np.ndarray, precision: float) -> bool:
        self._substeps = getattr(self._sized, "substeps", None) or 1
        if refined := super().refine(vector, precision):
            self._sized = _changed(self._sized, substeps=self._substeps)
        return refined

    def _run(self, vector: np.ndarray, doublings: int) -> tuple[float, np.ndarray, Any]:
        """The value, the gradient, and the solver that gave them."""
        solver = self._sized
        if self._last[0] == (key := (vector.tobytes(), solver)):
            return self._last[1]
        for _ in range(doublings + 1):
            (value, status), gradient = jax.device_get(self._compiled(vector, solver))
            if not status:
                self._last = key, (float(value), gradient, solver)
                return self._last[1]
            self.refusal = Status(int(status)).message
            if not (name := _SETTINGS.get(Status(int(status)))) or not self._is_open(name):
                break
            solver = _changed(solver, **{name: 2 * (getattr(solver, name, None) or 1)})
        return -np.inf, gradient, self._sized

    def _total(self, vector: Any, solver: Any) -> tuple[Any, Any]:
        total, statuses = jnp.zeros(()), []
        for model, record, baseline in self.cases(vector):
            options: Any = {"save_every": None, "save_states": False, "throw": False}
            result = filter(model, record, solver=solver, **options)
            total += (result.log_likelihood + baseline).sum()
            statuses.append(result.status.max())
        return total, worst(*statuses)


def _changed(solver: Splitting | None, **settings: Any) -> Splitting:
    return dataclasses.replace(solver or Splitting(), **settings)


def _members(cases: list[Case], solver: Any) -> np.ndarray:
    logs = [
        np.asarray(log_likelihood(model, record, solver=solver, progress=False)) + baseline
        for model, record, baseline in cases
    ]
    return np.concatenate(logs, axis=None)
