"""Planning the steppers through which a sampled result is differentiated."""

from collections.abc import Sequence
from typing import Any

from qhtjax.engine.loop import Steppers
from qhtjax.inference.preparation import plan_all
from qhtjax.models.edges import darkened, edge_status, nudged
from qhtjax.models.interface import AbstractModel, Clock
from qhtjax.tracing import held, is_concrete


def plan_scoring(
    models: Sequence[AbstractModel], steppers: Steppers, clock: Clock, solver: Any
) -> tuple[Steppers, Steppers, Any]:
    """For each model, the filter to differentiate and perhaps another that draws; and a `Status`.

    Without counters, the models' own `steppers` do both, and there are no others.
    """
    status = edge_status(models, clock, counters=False)
    if not needs_drawers(models, steppers):
        return steppers, (), status
    return *plan_drawers(models, clock, solver), status


def needs_drawers(models: Sequence[AbstractModel], steppers: Steppers) -> bool:
    """Whether a derivative may make clicks possible that the models' own `steppers` never draw."""
    return not is_concrete(steppers) and bool(models[0].channels[1])


def plan_drawers(
    models: Sequence[AbstractModel], clock: Clock, solver: Any
) -> tuple[Steppers, Steppers]:
    """For each model, the filter to differentiate, and another that draws its records."""
    changed = [change(model, clock) for change in (nudged, darkened) for model in models]
    planned = plan_all(changed, clock, solver=solver, throw=False, draws=True)[0]
    return planned[: len(models)], held(planned[len(models) :])


def plan_judges(
    models: Sequence[AbstractModel],
    steppers: Steppers,
    drawers: Steppers,
    clock: Clock,
    solver: Any,
) -> Steppers:
    """The models' own `steppers` for the records of `drawers`, if there are any of those.

    Only they know that a forbidden click makes ln Λ infinite, and not merely large.
    """
    if not drawers:
        return ()
    if (most := drawers[0].max_counts) > steppers[0].max_counts:
        options: dict[str, Any] = {"solver": solver, "throw": False, "max_counts": most}
        steppers = plan_all(models, clock, draws=True, **options)[0]
    return held(steppers)
