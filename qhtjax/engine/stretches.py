"""Filtering a long record in stretches side by side, where the filter forgets how it started.

A first pass starts every stretch from the initial state, and each later pass starts it where the
one before it last ended. Once a pass moves no end, the stretches are one continuous run.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.engine.batch import Recorded, Results, Wanted, run_batch
from qhtjax.engine.loop import LogSum, Schedule, Steppers, Track
from qhtjax.engine.tuning import on_host
from qhtjax.models.interface import AbstractStepper
from qhtjax.tracing import compiled, on_cpu

_SHORTEST = 2048  # bins in a stretch
_FEWEST = 32  # stretches
_MOST_PASSES = 4
_QUICK_BINS = 2**22  # up to which a CPU runs a `shallow` stepper in about the time of a call
_ROUNDING = 200  # ε, by which all the ends together may move
_JITTER = 8  # ε, by which rounding alone moves each end
_SMALL_WEIGHTS = 1e-3  # as `_ROUNDING` for each weight, relative to itself


def run_in_stretches(
    steppers: Steppers, schedule: Schedule, source: Recorded, wanted: Wanted
) -> Results | None:
    """What `run_batch` gives, or `None` if the records must be run from end to end."""
    if not (all(each.forgets for each in steppers) and on_host(steppers, source, wanted)):
        return None
    if on_cpu() and schedule.bins < _QUICK_BINS and all(each.shallow for each in steppers):
        return None
    if not (length := _length(schedule, len(source.counts))):
        return None
    runs = []
    for stepper in steppers:
        if (run := _run(stepper, schedule, source, wanted, length)) is None:
            return None
        runs.append(run)
        wanted = Wanted(log_likelihoods=wanted.log_likelihoods)
    saved = sum((run.saved.log_likelihoods or () for run in runs), ()) or None
    return runs[0]._replace(
        saved=runs[0].saved._replace(log_likelihoods=saved),
        log_likelihoods=sum((run.log_likelihoods for run in runs), ()),
    )


def _length(schedule: Schedule, members: int) -> int:
    """Of a stretch: whole segments, with as little left over as can be. It is 0 if none serves."""
    most = min((512 if on_cpu() else 2**15) // members, schedule.bins // _SHORTEST)
    unit = schedule.save_every if schedule.segments > 1 else 1
    if (most := min(most, schedule.bins // unit)) < _FEWEST:
        return 0
    lengths = [-(-schedule.bins // unit // count) * unit for count in range(most, most // 2, -1)]
    return min(lengths, key=lambda length: schedule.bins % length)


def _run(
    stepper: AbstractStepper, schedule: Schedule, source: Recorded, wanted: Wanted, length: int
) -> Results | None:
    members, (count, left) = len(source.counts), divmod(schedule.bins, length)

    def runner(first: int, length: int, count: int) -> Any:
        cut = dataclasses.replace(
            schedule, bins=length, save_every=min(schedule.save_every, length)
        )
        part = _cut(source, np.array(first), length, count)
        zero: Any = np.zeros(members * count, stepper.dtype)

        def run(starts: Any) -> Results:
            resume = Track(
                jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), starts), LogSum(zero, zero)
            )
            flat = run_batch(
                (stepper,), cut, part, wanted, len(zero), resume=resume, progress=False
            )
            return jax.tree.map(
                lambda x: np.reshape(np.asarray(x), (members, count, *x.shape[1:])), flat
            )

        return run

    run, starts, before = runner(0, length, count), _initial(stepper, members, count), None
    for _ in range(_MOST_PASSES):
        results = run(starts)
        if before is not None and all(map(_agree, *map(jax.tree.leaves, (before, results.memory)))):
            break
        before = results.memory
        starts = jax.tree.map(lambda x, y: np.concatenate([x[:, :1], y[:, :-1]], 1), starts, before)
    else:
        return None
    parts = [results]
    if left:
        ends = jax.tree.map(lambda leaf: leaf[:, -1:], results.memory)
        parts.append(runner(count * length, left, 1)(ends))
    if any(x.status.any() or not np.isfinite(x.log_likelihoods[0].rounded).all() for x in parts):
        return None
    return jax.tree.map(jnp.asarray, _stitch(parts, every_edge=schedule.segments > 1))


@compiled
def _cut(source: Recorded, first: Any, length: int, count: int) -> Recorded:
    def cut(bins: Any) -> Any:
        part = jax.lax.dynamic_slice_in_dim(bins, first, length * count, 1)
        return part.reshape(len(bins) * count, length, bins.shape[2])

    return Recorded(cut(source.increments), cut(source.counts), source.root_dt)


@compiled
def _initial(stepper: AbstractStepper, members: int, count: int) -> Any:
    memory = stepper.suspend(stepper.start(1), jnp.int32(0))
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (members, count, *x.shape[1:])), memory)


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two `(members, stretches, ...)` parts of a memory are the same.

    Their gaps are summed over the stretches, since a filter that only drifts would lose each one.
    The weights of a matrix are its diagonal.
    """
    dtype = np.result_type(first, np.float32)
    with np.errstate(all="ignore"):
        gaps = np.where(first == second, 0, second.astype(dtype) - first)
        shares = np.where(gaps == 0, 0, gaps / second)
    shares = np.diagonal(shares, 0, -2, -1) if np.iscomplexobj(shares) else shares
    gaps /= np.finfo(dtype).eps
    moved = np.maximum(abs(gaps.sum(1)), np.maximum(abs(gaps) - _JITTER, 0).sum(1))
    changed = np.maximum(abs(shares.sum(1)), abs(shares).max(1))
    return bool((moved <= _ROUNDING).all() and (changed <= _SMALL_WEIGHTS).all())


def _stitch(parts: list[Results], every_edge: bool) -> Results:
    """One result from those of `(members, stretches)`, with the logs summed in float64."""

    def join(*leaves: np.ndarray) -> np.ndarray:
        later = [x[:, :, 1:].reshape(len(x), -1, *x.shape[3:]) for x in leaves]
        return np.concatenate(
            [leaves[0][:, 0, :1], *(later if every_edge else [later[-1][:, -1:]])], 1
        )

    def wide(total: Any) -> np.ndarray:
        return total.rounded.astype(np.float64) + total.error

    def narrow(total: Any) -> LogSum:
        rounded = total.astype(parts[0].log_likelihoods[0].rounded.dtype)
        return LogSum(rounded, (total - rounded).astype(rounded.dtype))

    totals = np.concatenate([wide(part.log_likelihoods[0]) for part in parts], 1)
    saved = jax.tree.map(join, *(part.saved._replace(log_likelihoods=None) for part in parts))
    if parts[0].saved.log_likelihoods:
        earlier = np.split((totals.cumsum(1) - totals)[..., None], [parts[0].status.shape[1]], 1)
        logs = [wide(x.saved.log_likelihoods[0]) + y for x, y in zip(parts, earlier, strict=False)]  # type: ignore[index]
        saved = saved._replace(log_likelihoods=(narrow(join(*logs)),))
    end = jax.tree.map(lambda leaf: leaf[:, -1], parts[-1]._replace(saved=None, memory=None))  # type: ignore[arg-type]
    return end._replace(saved=saved, log_likelihoods=(narrow(totals.sum(1)),))
