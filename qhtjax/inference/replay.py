"""Running filters over a given record."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.engine.batch import Recorded, Results, Wanted, run_batch
from qhtjax.engine.loop import Schedule, Steppers, Track
from qhtjax.engine.stretches import run_in_stretches
from qhtjax.inference.preparation import edge_times, plan_all, schedule_for
from qhtjax.models.gaps.model import Interrupted
from qhtjax.models.gaps.stepper import ENDED, GAP, SEEN
from qhtjax.models.interface import (
    AbstractModel,
    AbstractStepper,
    Clock,
    Purpose,
    check_models,
    describe,
)
from qhtjax.records.record import Record
from qhtjax.records.tags import TimeTags
from qhtjax.status import Status, enforce, flag, worst
from qhtjax.tracing import array_module, is_concrete, real_dtype


class Run(NamedTuple):
    """Models planned for a record, and that record with its batch flattened."""

    steppers: Steppers
    source: Recorded
    clock: Clock
    batch_shape: tuple[int, ...]
    status: Any

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.batch_shape)

    def unflatten(self, tree: Any) -> Any:
        """Give the first axis of each leaf the record's batch shape."""
        return jax.tree.map(lambda leaf: leaf.reshape(self.batch_shape + leaf.shape[1:]), tree)

    def forward(self, schedule: Schedule, wanted: Wanted, **options: Any) -> Results:
        """The results of `run_batch`, with a flat batch."""
        block = min(stepper.longest_block for stepper in self.steppers)
        schedule = dataclasses.replace(schedule, longest_block=block)
        if options.get("resume") is None:
            stitched = run_in_stretches(self.steppers, schedule, self.source, wanted)
            if stitched is not None:
                return stitched
        return run_batch(self.steppers, schedule, self.source, wanted, self.count, **options)


def plan_run(
    models: Sequence[AbstractModel],
    record: Record,
    *,
    solver: Any,
    throw: bool,
    clock: Clock | None = None,
    draws: bool = False,
    partial: bool = False,
    after_gaps: bool = False,
    purpose: Purpose | None = None,
) -> Run:
    """Plan `models` for `record`.

    Args:
        partial: Whether the caller takes records with `gaps` or `lengths`. Their source has one
            more count in each bin, which the steppers read; see `InterruptedStepper`.
        after_gaps: Plan for both, because an earlier piece of a stream had either.
    """
    check_record(models, record)
    if not (partial or record.is_whole):
        raise ValueError(
            "This function needs a record with no `gaps` or `lengths`. Take a member with "
            "`record[i]`, and a stretch between gaps with `record.window`."
        )
    gaps, ragged = (after_gaps or part is not None for part in (record.gaps, record.lengths))
    if gaps or ragged:
        models = [Interrupted(model, gaps, ragged) for model in models]
    clock = clock or Clock(record.dt, record.bins, record.start)
    status, totals = record.status(), _total_counts(record)
    if throw and is_concrete(status):
        enforce(None, status)
    steppers, planned = plan_all(
        models,
        clock,
        solver=solver,
        throw=throw,
        dtype=np.float32 if record.increments is None else real_dtype(record.increments),
        max_counts=_table_size(totals, record.channels[1]),
        draws=draws,
        purpose=purpose,
    )
    excess = Status.TOO_MANY_COUNTS if record.outcomes is None else Status.BAD_OUTCOME
    status = worst(status, planned, flag(excess, totals > steppers[0].max_counts))

    count, dtype = math.prod(record.batch_shape), steppers[0].dtype

    def members(part: Any, dtype: Any) -> Any:
        part = np.zeros((count, record.bins, 0)) if part is None else part
        return jnp.asarray(part.reshape(count, *part.shape[-2:]), dtype)

    counts = members(record.integers, np.int32)
    if gaps or ragged:
        counts = jnp.concatenate([counts, members(_kinds(record)[..., None], np.int32)], -1)
    root_dt = np.array(math.sqrt(record.dt), dtype)
    source = Recorded(members(record.increments, dtype), counts, root_dt)
    return Run(steppers, source, clock, record.batch_shape, status)


def replay(
    models: Sequence[AbstractModel],
    record: Record,
    *,
    solver: Any,
    throw: bool,
    want: Callable[[AbstractStepper], Wanted] = lambda stepper: Wanted(),
    save_every: int | None = None,
    clock: Clock | None = None,
    resume: Track | None = None,
    after_gaps: bool = False,
    progress: bool = True,
    purpose: Purpose | None = None,
) -> tuple[Results, Any]:
    """Results with the record's batch shape, whose status is not yet enforced, and their times."""
    run = plan_run(
        models,
        record,
        solver=solver,
        throw=throw,
        clock=clock,
        partial=True,
        after_gaps=after_gaps,
        purpose=purpose or Purpose(),
    )
    schedule, wanted = schedule_for(run.clock, save_every), want(run.steppers[0])
    results = run.unflatten(run.forward(schedule, wanted, resume=resume, progress=progress))
    status = worst(results.status, run.status)
    return results._replace(status=status), edge_times(run.clock, schedule)


def check_record(models: Sequence[AbstractModel], record: Any) -> None:
    channels = check_models(*models)
    if isinstance(record, TimeTags):
        raise ValueError("This takes bins, and not time tags: pass `tags.bin(dt)`.")
    if not isinstance(record, Record):
        raise ValueError(
            f"Expected a `qht.Record`, not {type(record).__name__}. Wrap an array as "
            "`qht.Record(dt=..., increments=...)` or `qht.Record(dt=..., counts=...)`."
        )
    alternatives = models[0].alternatives
    if record.channels != channels or (record.outcomes is None) == bool(alternatives):
        found = describe(record.channels) if record.outcomes is None else "`outcomes`"
        raise ValueError(
            f"The model has {describe(channels, alternatives)}, but the record has {found}. "
            "A record's arrays have the shape (..., bins, channels)."
        )


def _kinds(record: Record) -> Any:
    """For each bin: `SEEN`, `GAP` or `ENDED`."""
    xp, kinds = array_module(record), np.full((*record.batch_shape, record.bins), SEEN, np.int8)
    for mask, kind in (record.gaps, GAP), (record.ended, ENDED):
        kinds = kinds if mask is None else xp.where(mask, np.int8(kind), kinds)
    return kinds


def _total_counts(record: Record) -> Any:
    """The most counts in one bin, or the highest outcome, for each member."""
    if record.integers is None:
        return np.zeros((), np.int32)
    return array_module(record.integers).asarray(record.integers).sum(-1).max(-1)


def _table_size(totals: Any, counters: int) -> int | None:
    if not is_concrete(totals):
        return None
    most = int(np.nan_to_num(totals, posinf=0).max())
    # Rounded up, so that similar records share a compilation.
    return max(-(-most // 4) * 4, 4) if counters == 1 else most
