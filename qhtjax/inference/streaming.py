"""Filtering a record that arrives in pieces."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.batch import Results
from qhtjax.engine.loop import LogSum, Track
from qhtjax.inference.filtering import Filtered, as_filtered, wanted_by_filter
from qhtjax.inference.replay import check_record, replay
from qhtjax.models.interface import MOST_BINS, AbstractModel, Clock, check_models
from qhtjax.records.record import Record
from qhtjax.status import Status, conclude, enforce, flag, python_number, worst
from qhtjax.tracing import is_concrete


class StreamState(eqx.Module):
    """All that a filter remembers: its `state` after `bins` bins, and their likelihood."""

    state: Any
    memory: Any
    total: LogSum
    bins: Array
    status: Array

    @property
    def log_likelihood(self) -> Array:
        return self.total.value

    def log_likelihood_ratio(self, null: "StreamState") -> Array:
        """ln Λ of this stream's model against that of `null`, which has seen the same record.

        It keeps the digits that subtracting two large log-likelihoods would lose.
        """
        ratio = self.total.minus(null.total)
        failed = worst(self.status, null.status) > 0
        return enforce(ratio, flag(Status.IMPOSSIBLE_RECORD, jnp.isnan(ratio) & ~failed))


class Stream(eqx.Module):
    """A filter as an `init` and `update` pair of pure functions. See `stream`."""

    model: AbstractModel
    solver: Any
    dt: float = eqx.field(static=True)
    start: float = eqx.field(static=True)
    throw: bool = eqx.field(static=True)

    def init(self, batch_shape: tuple[int, ...] = ()) -> StreamState:
        """The state before any bin. Give `batch_shape` only if a `scan` needs it up front."""
        zero = jnp.zeros((), self.model.dtype)
        model, none = self.model, jnp.zeros((), jnp.int32)
        members = model.initial_state(), model.initial_memory(), LogSum(zero, zero), none
        state, memory, total, status = _broadcast(members, (), batch_shape)
        return StreamState(state, memory, total, none, status)

    def update(self, state: StreamState, record: Record) -> StreamState:
        """The state after `record`, which holds the next bins."""
        return self._advance(state, record)[0]

    def filter(
        self,
        state: StreamState,
        record: Record,
        *,
        observables: Sequence[Any] | None = None,
        save_every: int | None = 1,
        save_states: bool = True,
    ) -> tuple[StreamState, Filtered]:
        """`update`, and what `qht.filter` would have saved during these bins."""
        want = wanted_by_filter(observables, save_states)
        state, results, times = self._advance(state, record, want=want, save_every=save_every)
        return state, as_filtered(results, times, self.throw)

    def _advance(
        self, state: StreamState, record: Record, **options: Any
    ) -> tuple[StreamState, Results, Any]:
        self._check(state, record)
        shape = record.batch_shape
        before = _broadcast((state.memory, state.total), state.status.shape, shape)
        memory, total = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(shape) :]), before)
        clock = Clock(self.dt, record.bins, self.start, state.bins, piece=True)
        results, times = replay(
            [self.model.resumed(state.memory)],
            record,
            solver=self.solver,
            throw=self.throw,
            clock=clock,
            resume=Track(memory, total),
            **options,
        )
        status = jnp.asarray(worst(results.status, state.status))
        after = conclude(
            (results.final_state, results.memory, results.log_likelihoods[0]), status, self.throw
        )
        return (
            StreamState(*after, state.bins + record.bins, status),
            results._replace(status=status),
            times,
        )

    def _check(self, state: StreamState, record: Record) -> None:
        check_record([self.model], record)
        if not math.isclose(record.dt, self.dt, rel_tol=1e-9):
            raise ValueError(f"The stream has dt={self.dt:g}, but the record has dt={record.dt:g}.")
        if state.status.shape not in ((), record.batch_shape):
            raise ValueError(
                f"The stream holds a batch of shape {state.status.shape}, but the record's is "
                f"{record.batch_shape}."
            )
        if not is_concrete(state.bins):
            return
        bins = int(np.asarray(state.bins))
        if bins + record.bins > MOST_BINS:
            raise ValueError(f"A stream holds at most {MOST_BINS:,} bins. Start another one.")
        time = self.start + bins * self.dt
        if record.start and abs(record.start - time) > self.dt / 2:
            raise ValueError(
                f"The stream is at time {time:g}, but the record starts at {record.start:g}. Pass "
                "the pieces in order, and give `stream` the `start` of the first."
            )


def _broadcast(tree: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, new + leaf.shape[len(old) :]), tree)


def stream(
    model: AbstractModel, *, dt: float, start: float = 0.0, solver: Any = None, throw: bool = True
) -> Stream:
    """A filter for a record that arrives in pieces, with the same results as for the whole.

    >>> import qhtjax as qht
    >>> steady, _ = qht.scenarios.blinking_emitter()
    >>> pieces = qht.stream(steady, dt=1e-6)
    >>> state = pieces.init()
    >>> for counts in ([0, 0, 1], [0, 0]):
    ...     state = pieces.update(state, qht.Record(dt=1e-6, counts=counts))
    >>> print(f"{state.log_likelihood:.4f}")  # ln 0.38 - 5·0.38
    -2.8676
    """
    check_models(model)
    start = python_number(start, "start", positive=False)
    return Stream(model, solver, python_number(dt, "dt"), start, throw)
