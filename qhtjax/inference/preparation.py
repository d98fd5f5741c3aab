"""The steps that every run starts with: planning its models, and choosing what to save."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qhtjax.engine.loop import Schedule, Steppers
from qhtjax.engine.memory import check_bytes
from qhtjax.models.interface import AbstractModel, Clock, Purpose, controllers_status
from qhtjax.status import enforce, python_integer, worst
from qhtjax.tracing import is_concrete


def plan_all(
    models: Sequence[AbstractModel],
    clock: Clock,
    *,
    solver: Any,
    throw: bool,
    dtype: Any = np.float32,
    max_counts: int | None = None,
    draws: bool = False,
    purpose: Purpose | None = None,
) -> tuple[Steppers, Any]:
    """Steppers that share a precision and a limit on counts, and their worst `Status`."""
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(dtype, *(m.dtype for m in models)))

    def plan(model: AbstractModel, max_counts: int | None) -> Any:
        options = {"solver": solver, "dtype": dtype, "max_counts": max_counts, "draws": draws}
        return (
            model.plan_for(purpose, clock, **options) if purpose else model.plan(clock, **options)
        )

    steppers = [plan(model, max_counts) for model in models]
    most = max(stepper.max_counts for stepper in steppers)
    steppers = [
        stepper if stepper.max_counts == most else plan(model, most)
        for model, stepper in zip(models, steppers, strict=True)
    ]
    status = worst(controllers_status(*models), *(stepper.status for stepper in steppers))
    if throw and is_concrete(status):
        enforce(None, status)
    return tuple(steppers), status


def schedule_for(clock: Clock, save_every: Any) -> Schedule:
    """`save_every=None` saves only the first and the last edge."""
    bins = int(clock.bins)
    spacing = bins if save_every is None else min(python_integer(save_every, "save_every"), bins)
    check_bytes(8 * bins // spacing)  # the times alone
    return Schedule(bins, spacing)


def edge_times(clock: Clock, schedule: Schedule) -> Any:
    """The times of the saved edges: in float64 whatever JAX's precision, unless traced."""
    if is_concrete(clock):
        return clock.start + (np.asarray(clock.first) + schedule.edges) * clock.dt
    return float(clock.start) + (clock.first + schedule.edges.astype(np.int32)).astype(
        float
    ) * float(clock.dt)
