"""The log-likelihood of records as a function of a vector of parameters."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.inference.filtering import filter, log_likelihood
from qhtjax.inference.fitting.parameters import Layout
from qhtjax.inference.preparation import plan_all
from qhtjax.models.interface import Clock, check_testable
from qhtjax.records.record import Record
from qhtjax.solvers.splitting import Splitting
from qhtjax.status import Status, worst
from qhtjax.tracing import full_precision

# What `build` or a solver raises at values that make no model.
REFUSALS = ValueError, ArithmeticError

_GROWS = {
    Status.TOO_COARSE: ("substeps", 1),
    Status.TOO_STIFF: ("taylor_steps", 1),
    Status.TOO_MANY_COUNTS: ("max_counts", 32),
}
_MOST_GROWTHS = 8
_LEAP = 4  # the most by which one trial may multiply the sub-steps


class Likelihood:
    """Evaluate it with 64-bit floats enabled.

    Attributes:
        refusal: Why the last vector that had no likelihood had none.
    """

    def __init__(self, build: Callable, layout: Layout, records: Sequence, solver: Any) -> None:
        self.build, self.layout, self.records, self.solver = build, layout, records, solver
        self.refusal: str | None = None
        self._anchor, self._substeps = layout.vector, 1
        self._traced_solver: Any = None
        self._differentiate = jax.jit(
            jax.value_and_grad(full_precision(self._traced), has_aux=True), static_argnums=1
        )

    def cases(self, vector: Any) -> list[tuple[Any, Any, Any]]:
        """For each record: its model, the record in unit noise, and a term to add to ln L."""
        with np.errstate(all="ignore"):  # a model that holds NaN is refused
            built = self.build(self.layout.tree(vector))
        each = built if isinstance(built, list) else [built] * len(self.records)
        if len(each) != len(self.records):
            raise ValueError(
                f"`build` gave a list of {len(each)} models for {len(self.records)} record(s). "
                "Give one model, or one for each record of a list."
            )
        return [_case(*pair) for pair in zip(each, self.records, strict=True)]

    def members(self, vector: np.ndarray) -> np.ndarray:
        """ln L of each member of each record. A refusal is raised."""
        cases = self.cases(vector)
        if self._substeps > 1:
            try:
                return _members(cases, self._with(substeps=self._substeps))
            except ValueError:
                pass  # the solver may need to size itself for these values
        return _members(cases, self.solver)

    def value(self, vector: np.ndarray) -> float:
        """ln L of all the records, or -inf where it is refused."""
        far = (abs(vector - self._anchor) > abs(self._anchor) / 2).any()
        if far and self._substeps_at(vector) > _LEAP * self._substeps:
            self.refusal = Status.TOO_COARSE.message  # a wild trial could take hours to run
            return -np.inf
        try:
            total = float(self.members(vector).sum())
        except REFUSALS as error:
            self.refusal = str(error)
            return -np.inf
        return total if np.isfinite(total) else -np.inf

    def size_solver(self, vectors: Sequence[np.ndarray]) -> None:
        """Keep to sub-steps that suit all of `vectors`, since ln L jumps where they change."""
        self._anchor, least = vectors[0], self._substeps_at(vectors[0])
        self._substeps = min(max([least, *map(self._substeps_at, vectors[1:])]), least + 1)
        self._traced_solver = None

    def gradient(self, vector: np.ndarray) -> np.ndarray | None:
        """By reverse mode, with a solver that grows as needed. `None` if `build` is not JAX."""
        if self._traced_solver is None:
            several = self._substeps > 1
            self._traced_solver = self._with(substeps=self._substeps) if several else self.solver
        solver = self._traced_solver
        for _ in range(_MOST_GROWTHS):
            try:
                (_, status), gradient = self._differentiate(vector, solver)
            except (*REFUSALS, TypeError):  # which JAX's errors about tracers are
                return None
            if not status:
                self._traced_solver = solver
                return np.asarray(gradient)
            name, default = _GROWS.get(Status(int(status)), (None, 0))
            if name is None or not self._is_open(name):
                return None
            solver = solver or Splitting()
            grown: Any = {name: 2 * (getattr(solver, name) or default)}
            solver = dataclasses.replace(solver, **grown)
        return None

    def _traced(self, vector: Any, solver: Any) -> tuple[Any, Any]:
        total, statuses = jnp.zeros(()), []
        for model, record, term in self.cases(vector):
            options: Any = {"save_every": None, "save_states": False, "throw": False}
            result = filter(model, record, solver=solver, **options)
            total += (result.log_likelihood + term).sum()
            statuses.append(result.status.max())
        return total, worst(*statuses)

    def _is_open(self, setting: str) -> bool:
        """Whether the user left this setting of the solver to be found."""
        solver = self.solver or Splitting()
        return isinstance(solver, Splitting) and getattr(solver, setting) is None

    def _with(self, **settings: Any) -> Splitting:
        return dataclasses.replace(self.solver or Splitting(), **settings)

    def _substeps_at(self, vector: np.ndarray) -> int:
        """The sub-steps that the solver would choose; 1 if the user has chosen."""
        most = 1
        if not self._is_open("substeps"):
            return most
        try:
            for model, record, _ in self.cases(vector):
                if isinstance(record, Record) and record.increments is not None:
                    clock = Clock(record.dt, record.bins, record.start)
                    options: Any = {"solver": self.solver, "throw": True, "dtype": np.float64}
                    (stepper,), _ = plan_all([model], clock, **options)
                    most = max(most, stepper.noise_shape.substeps)
        except REFUSALS:
            pass
        return most


def _members(cases: list, solver: Any) -> np.ndarray:
    return np.concatenate(
        [
            np.ravel(
                np.asarray(log_likelihood(model, record, solver=solver, progress=False)) + term
            )
            for model, record, term in cases
        ]
    )


def _case(built: Any, record: Any) -> tuple[Any, Any, Any]:
    check_testable(built)
    return built, record, 0.0


def in_double_precision(record: Any) -> Any:
    """A record whose currents are float64, which makes the filter work in float64."""
    if not isinstance(record, Record) or record.increments is None:
        return record
    return jax.tree.map(lambda x: np.asarray(x, float) if x is record.increments else x, record)
