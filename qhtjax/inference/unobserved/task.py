"""What every method of smoothing starts from."""

from typing import Any, NamedTuple

from jax import Array

from qhtjax.engine.loop import Schedule
from qhtjax.inference.filtering import filter
from qhtjax.inference.replay import Run
from qhtjax.linear.sparse import dagger
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.records.record import Record
from qhtjax.solvers.bin_map import Outcome


class Task(NamedTuple):
    """A model, its unobserved detectors, and a record.

    Attributes:
        run: The model as planned for `record`.
        effects: `(records, bins + 1, d, d)`, of trace 1. Observed finite-state controllers add an
            axis over their states before the last two.
        entropy: Whether the true states' entropy is wanted.
    """

    model: QuantumModel
    unobserved: tuple[Any, ...]
    record: Record
    run: Run
    effects: Array
    schedule: Schedule
    entropy: bool
    solver: Any
    progress: bool


def observed_outcomes(run: Run) -> Outcome:
    """For each channel, a `(records, bins)` array."""
    currents, counts = run.source.increments / run.source.root_dt, run.source.counts
    return Outcome(*(tuple(part.transpose(2, 0, 1)) for part in (currents, counts)))


def filtered_states(task: Task, model: QuantumModel) -> tuple[Array, Array]:
    """The states of `model` at the saved edges and their `Status`, for a flat batch."""
    options: Any = {"solver": task.solver, "throw": False, "progress": task.progress}
    result: Any = filter(model, task.record, save_every=task.schedule.save_every, **options)
    states = result.states.reshape(task.run.count, len(result.times), model.dimension, -1)
    return states * dagger(states) if model.gives_kets else states, result.status.reshape(-1)
