"""The smoothed state from weighted true-state trajectories."""

from typing import Any

import numpy as np
from jax import Array

from qhtjax.inference.preparation import plan_all
from qhtjax.inference.unobserved.completion import completed
from qhtjax.inference.unobserved.guides import Evidence, Setting, guide_for
from qhtjax.inference.unobserved.kets import OnKets
from qhtjax.inference.unobserved.particles import History
from qhtjax.inference.unobserved.populations import Census, run_populations
from qhtjax.inference.unobserved.result import Report
from qhtjax.inference.unobserved.task import Task, observed_outcomes
from qhtjax.models.adaptive.detector import plain_detectors
from qhtjax.models.modulated import is_known
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.models.quantum.planning import TABULATED
from qhtjax.status import Status, worst

_FEWEST_PARTICLES = 512
_SPARE_COUNTS = 2  # unobserved ones, in the bin with the most observed ones


def sample_true_states(
    task: Task, report: Report, clicks: Array, key: Array, particles: Any, throw: bool
) -> tuple[dict[str, Any], Array]:
    """Fields of `SmoothedQuantum` and a `Status`, for a flat batch."""
    model, observer, levels = task.model, task.run.steppers[0], task.model.dimension
    particles = max(2**18 // levels**2, 4096) if particles is None else particles
    census = Census.of(particles, _FEWEST_PARTICLES)
    whole = completed(model, task.unobserved)
    hidden = whole.channels[0] - model.channels[0], whole.channels[1] - model.channels[1]
    (stepper,), planned = plan_all(
        [OnKets(whole, whole) if _suits_kets(whole, task.solver) else whole.as_linear()],
        task.run.clock,
        solver=task.solver,
        throw=throw,
        dtype=observer.dtype,
        max_counts=observer.max_counts + _SPARE_COUNTS * bool(hidden[1]),
        draws=bool(hidden[1]),
    )
    effects = task.effects.reshape(*task.effects.shape[:2], -1, levels, levels)
    fields, status = run_populations(
        guide_for,
        _summarise,
        Setting(stepper, clicks, report, hidden, task.entropy),
        Evidence(observed_outcomes(task.run), effects),
        schedule=task.schedule,
        census=census,
        key=key,
        kept=2 * levels**2 + 5,
        progress=task.progress,
    )
    return fields, worst(status, planned)


def _suits_kets(whole: QuantumModel, solver: Any) -> bool:
    """Whether the true state is pure, and too large for its maps to be tabulated."""
    if whole.dimension <= TABULATED or whole.initial.ndim > 1 or whole.controllers or solver:
        return False
    return all(
        is_known(each.efficiency, 1) and is_known(getattr(each, "dark_rate", 0), 0)
        for each in plain_detectors(whole.detectors)
    )


def _summarise(setting: Setting, history: History, census: Census) -> tuple[Any, Any]:
    return setting.report.sampled(history.tallies, census.particles), np.int32(Status.OK)
