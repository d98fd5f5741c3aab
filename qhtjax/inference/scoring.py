"""Planning the steppers through which a sampled result is differentiated."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
from jax import Array

from qhtjax.engine.histograms import DirectRecords
from qhtjax.engine.loop import Schedule, Steppers
from qhtjax.inference.preparation import plan_all
from qhtjax.models.edges import darkened, nudged
from qhtjax.models.interface import LIKELIHOODS, AbstractModel, Clock, Purpose
from qhtjax.tracing import deferred, held, is_concrete


def needs_drawers(models: Sequence[AbstractModel], steppers: Steppers) -> bool:
    """Whether a derivative may make clicks possible that the models' own `steppers` never draw."""
    return not is_concrete(steppers) and bool(models[0].channels[1])


def plan_drawers(
    models: Sequence[AbstractModel], clock: Clock, solver: Any, purpose: Purpose = LIKELIHOODS
) -> tuple[Steppers, Steppers]:
    """For each model, the filter to differentiate, and another that draws its records."""
    changed = [change(model, clock) for change in (nudged, darkened) for model in models]
    planned = plan_all(
        changed, clock, solver=solver, throw=False, draws=True, purpose=purpose._replace(alone=0)
    )[0]
    return planned[: len(models)], held(planned[len(models) :])


def direct_records(
    models: Sequence[AbstractModel],
    steppers: Steppers,
    key: Array,
    clock: Clock,
    solver: Any,
    schedule: Schedule,
    count: int,
) -> Callable[[], DirectRecords]:
    """What the derivative of an error probability samples, for its rule to call."""

    def plain(steppers: Steppers, key: Array) -> DirectRecords:
        return DirectRecords(steppers, (), (), key, schedule, count)

    def with_drawers(
        models: Sequence[AbstractModel], judges: Steppers, key: Array
    ) -> DirectRecords:
        filters, drawers = plan_drawers(models, clock, solver)
        # Only the models' own steppers know that a forbidden click makes ln Λ infinite.
        if (most := drawers[0].max_counts) > judges[0].max_counts:
            options: dict[str, Any] = {"solver": solver, "throw": False, "max_counts": most}
            judges = held(plan_all(models, clock, draws=True, purpose=LIKELIHOODS, **options)[0])
        return DirectRecords(filters, judges, drawers, key, schedule, count)

    if needs_drawers(models, steppers):
        return deferred(with_drawers, models, held(steppers), key)
    return eqx.Partial(plain, steppers, key)
