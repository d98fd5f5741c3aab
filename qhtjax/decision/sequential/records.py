"""Wald's test on a whole record, and on one that arrives in pieces."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.decision.sequential.rule import (
    UNDECIDED,
    SequentialDecision,
    check_thresholds,
    first_crossing,
)
from qhtjax.engine.batch import Wanted
from qhtjax.engine.loop import LogSum
from qhtjax.inference.pieces import StreamState
from qhtjax.inference.replay import replay
from qhtjax.inference.streaming import Stream, stream
from qhtjax.models.interface import AbstractModel, check_testable, controllers_status
from qhtjax.records.record import Record
from qhtjax.status import conclude, worst
from qhtjax.tracing import compiled

_EVERY_EDGE: dict[str, Any] = {"want": lambda _: Wanted(log_likelihoods=True), "save_every": 1}


def sequential_test(
    h0: AbstractModel,
    h1: AbstractModel,
    record: Record,
    *,
    false_alarm: Any = None,
    miss: Any = None,
    log_thresholds: Any = None,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> SequentialDecision:
    """Decide at the first bin edge where ln Λ reaches a threshold, for each member of the batch.

    For a stream, see `sequential_stream`. For its errors and duration, see `sequential_errors`.

    Args:
        false_alarm: The error α to aim for. The upper threshold is `ln[(1 - β)/α]`.
        miss: The error β, by default equal to α. The lower threshold is `ln[β/(1 - α)]`.
        log_thresholds: The lower and the upper threshold, in place of α and β.

    >>> import qhtjax as qht
    >>> steady, blinking = qht.scenarios.blinking_emitter()
    >>> dark = qht.Record(dt=1e-6, counts=[0] * 40)
    >>> result = sequential_test(steady, blinking, dark, false_alarm=0.01)
    >>> int(result.hypothesis), int(result.bins)
    (1, 16)
    """
    check_testable(h0, h1)
    thresholds, valid = check_thresholds(false_alarm, miss, log_thresholds, throw)
    results, _ = replay(
        [h0, h1], record, solver=solver, throw=throw, progress=progress, **_EVERY_EDGE
    )
    clock = np.zeros((), np.int32), record.lengths, np.array(record.start), np.array(record.dt)
    totals, status = results.saved.log_likelihoods, worst(results.status, valid)
    return _concluded(compiled(_decide)(totals, thresholds, status, clock, None), throw)


def _decide(
    totals: tuple[LogSum, LogSum],
    thresholds: Array,
    status: Array,
    clock: Any,
    earlier: SequentialDecision | None,
) -> SequentialDecision:
    """The first crossing, unless an `earlier` decision stands."""
    found = first_crossing(totals[1].minus(totals[0]), thresholds, status, clock)
    if earlier is None:
        return found
    stands = earlier.decided | (earlier.status > 0)
    kept = jax.tree.map(
        lambda old, new: jnp.where(stands, old.astype(new.dtype), new),
        *(dataclasses.replace(x, log_thresholds=None) for x in (earlier, found)),  # type: ignore[arg-type]
    )
    return dataclasses.replace(kept, log_thresholds=found.log_thresholds)


def _concluded(decision: SequentialDecision, throw: bool) -> SequentialDecision:
    members = dataclasses.replace(decision, log_thresholds=None)  # type: ignore[arg-type]
    members = conclude(members, decision.status, throw)
    return dataclasses.replace(members, log_thresholds=decision.log_thresholds)


class SequentialState(eqx.Module):
    """The `decision` so far, which stands once it is made, and the `filters` of h0 and h1."""

    decision: SequentialDecision
    filters: tuple[StreamState, ...]


class SequentialStream(eqx.Module):
    """Wald's test as an `init` and `update` pair of pure functions. See `sequential_stream`."""

    streams: tuple[Stream, Stream]
    log_thresholds: Array
    status: Any

    def init(self, batch_shape: tuple[int, ...] = (), *, gaps: bool = False) -> SequentialState:
        """The state before any bin. See `Stream.init`."""
        filters = tuple(each.init(batch_shape, gaps=gaps) for each in self.streams)
        zero, none = filters[0].total.rounded, filters[0].status
        thresholds, start = jnp.asarray(self.log_thresholds, zero.dtype), self.streams[0].start
        decision = SequentialDecision(none + UNDECIDED, none, zero + start, zero, thresholds, none)
        return SequentialState(decision, filters)

    def update(self, state: SequentialState, record: Record) -> SequentialState:
        """The state after `record`, which holds the next bins."""
        pairs, first = zip(self.streams, state.filters, strict=True), self.streams[0]
        filters, results, _ = zip(
            *(each.advance(own, record, **_EVERY_EDGE) for each, own in pairs), strict=True
        )
        totals = tuple(each.saved.log_likelihoods[0] for each in results)
        status = worst(self.status, *(each.status for each in results))
        clock = state.filters[0].bins, filters[0].lengths, np.array(first.start), np.array(first.dt)
        decision = compiled(_decide)(totals, self.log_thresholds, status, clock, state.decision)
        return SequentialState(_concluded(decision, first.throw), filters)


def sequential_stream(
    h0: AbstractModel,
    h1: AbstractModel,
    *,
    dt: float,
    false_alarm: Any = None,
    miss: Any = None,
    log_thresholds: Any = None,
    start: float = 0.0,
    solver: Any = None,
    throw: bool = True,
) -> SequentialStream:
    """`sequential_test` for a record that arrives in pieces, with the same result as for the whole.

    >>> import qhtjax as qht
    >>> test = sequential_stream(*qht.scenarios.blinking_emitter(), dt=1e-6, false_alarm=0.01)
    >>> state = test.init()
    >>> for counts in ([0] * 10, [0] * 7 + [1] * 3, [0, 1] * 5):
    ...     state = test.update(state, qht.Record(dt=1e-6, counts=counts))
    ...     print(state.decision.hypothesis, state.decision.bins)
    -1 10
    1 16
    1 16
    """
    check_testable(h0, h1)
    thresholds, valid = check_thresholds(false_alarm, miss, log_thresholds, throw)
    first, second = (stream(x, dt=dt, start=start, solver=solver, throw=throw) for x in (h0, h1))
    return SequentialStream((first, second), thresholds, worst(valid, controllers_status(h0, h1)))
