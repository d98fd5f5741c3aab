"""What runs hand back in the same way: the expectations that were asked for, and drawn records."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from qhtjax.models.interface import AbstractModel, AbstractStepper
from qhtjax.records.record import Record

Observables = Sequence[Any] | None


def if_any(observables: Observables) -> Observables:
    """`None` in place of an empty list or array."""
    return observables if observables is not None and len(observables) else None


def readout_of(stepper: AbstractStepper, observables: Observables) -> Callable[..., Array] | None:
    wanted = if_any(observables)
    return None if wanted is None else stepper.readout(wanted)


def drawn_record(
    model: AbstractModel, dt: float, start: float, increments: Any, counts: Any
) -> Record | None:
    """What the detectors of `model` saw, if it has any. Its alternatives are drawn as `counts`."""
    if not model.channel_kinds:
        return None
    counts, outcomes = (None, counts) if model.alternatives else (counts, None)
    return Record.unchecked(
        dt=dt, start=start, increments=increments, counts=counts, outcomes=outcomes
    )
