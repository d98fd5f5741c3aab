"""Carrying a filter from one piece of a record to the next."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.batch import Results
from qhtjax.engine.chunks import progress_bar
from qhtjax.engine.loop import LogSum, Track
from qhtjax.inference.replay import check_record, replay
from qhtjax.models.interface import LIKELIHOODS, MOST_BINS, AbstractModel, Clock, controllers_status
from qhtjax.records.record import Record
from qhtjax.status import Status, conclude, enforce, flag, worst
from qhtjax.tracing import is_concrete


class StreamState(eqx.Module):
    """All that a filter remembers: its `state` after `bins` bins, and their likelihood.

    Attributes:
        lengths: The bins of each member, once a piece has had `gaps` or `lengths`; else `None`.
    """

    state: Any
    memory: Any
    total: LogSum
    bins: Array
    status: Array
    lengths: Array | None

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


class Carrier(eqx.Module):
    """A model, and the bins on which the pieces of its record lie. `Stream` adds to it."""

    model: AbstractModel
    solver: Any
    dt: float = eqx.field(static=True)
    start: float = eqx.field(static=True)
    throw: bool = eqx.field(static=True)

    def init(self, batch_shape: tuple[int, ...] = (), *, gaps: bool = False) -> StreamState:
        """The state before any bin.

        Only a `scan`, whose carry cannot change, needs to know up front the `batch_shape`, and
        whether pieces will have `gaps` or `lengths`.
        """
        zero = jnp.zeros((), self.model.dtype)
        model, none = self.model, jnp.zeros((), jnp.int32)
        members = model.initial_state(), model.initial_memory(), LogSum(zero, zero), none
        state, memory, total, status = _broadcast(members, (), batch_shape)
        return StreamState(state, memory, total, none, status, status if gaps else None)

    def advance(
        self, state: StreamState, record: Record, **options: Any
    ) -> tuple[StreamState, Results, Any]:
        """The state after `record`, and what `replay` gives for its bins with these `options`."""
        self._check(state, record)
        shape = record.batch_shape
        before = _broadcast((state.memory, state.total), state.status.shape, shape)
        memory, total = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(shape) :]), before)
        lengths, late = _lengths(state, record)
        results, times = replay(
            [self.model.resumed(state.memory)],
            record,
            solver=self.solver,
            throw=self.throw,
            clock=Clock(self.dt, record.bins, self.start, state.bins, piece=True),
            resume=Track(memory, total),
            after_gaps=lengths is not None,
            **options,
        )
        status = jnp.asarray(worst(results.status, state.status, late))
        after = conclude(
            (results.final_state, results.memory, results.log_likelihoods[0]), status, self.throw
        )
        return (
            StreamState(*after, state.bins + record.bins, status, lengths),
            results._replace(status=status),
            times,
        )

    def follows(self, bins: int, record: Record) -> bool:
        """Whether `record` starts after `bins` bins."""
        time = self.start + bins * self.dt
        return math.isclose(record.start, time, rel_tol=1e-15, abs_tol=self.dt / 2)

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
        if record.start and not self.follows(bins, record):
            raise ValueError(
                f"The stream is at time {self.start + bins * self.dt:g}, but the record starts at "
                f"{record.start:g}. Pass the pieces in order, and give `stream` the `start` of the "
                "first. Bins that were lost in between go in as `gaps`."
            )


def _broadcast(tree: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, new + leaf.shape[len(old) :]), tree)


def _lengths(state: StreamState, record: Record) -> tuple[Array | None, Any]:
    """`StreamState.lengths` after `record`, and the `Status` of members that had ended."""
    if state.lengths is None and record.is_whole:
        return None, np.int32(Status.OK)
    before = state.bins if state.lengths is None else state.lengths
    more = record.bins if record.lengths is None else record.lengths
    before, more = (jnp.broadcast_to(x, record.batch_shape).astype("int32") for x in (before, more))
    return before + more, flag(Status.AFTER_END, (before < state.bins) & (more > 0))


def replay_pieces(
    models: Sequence[AbstractModel],
    record: Record | Iterable[Record],
    *,
    solver: Any,
    throw: bool,
    progress: bool,
    **saving: Any,
) -> tuple[Results, Any]:
    """`replay`, which for likelihoods alone also takes consecutive pieces, one at a time."""
    if isinstance(record, Record | str) or hasattr(record, "shape") or not np.iterable(record):
        return replay(
            models,
            record,  # type: ignore[arg-type]
            solver=solver,
            throw=throw,
            progress=progress,
            purpose=LIKELIHOODS,
            **saving,
        )  # type: ignore[arg-type]
    if saving:
        raise ValueError("Pieces give only the final ln Λ. To follow it, use `qht.stream`.")
    bins = 0
    with progress_bar(getattr(record, "bins", 0), progress) as bar:
        bar.unit = " bins"
        for piece in record:
            check_record(models, piece)
            if not bins:
                carriers = [Carrier(x, solver, piece.dt, piece.start, throw) for x in models]
                states = [carrier.init() for carrier in carriers]
            if not carriers[0].follows(bins, piece):
                raise ValueError(
                    f"A piece starts at {piece.start:g}, which is not where the one before ended. "
                    "Give each piece its `start`, as `record.window` does. For independent "
                    "trials, use `qht.Record.stack` or `combine=True`."
                )
            for k, carrier in enumerate(carriers):
                states[k], results, _ = carrier.advance(states[k], piece, progress=False)
            jax.block_until_ready(states)  # so that unread pieces cannot queue up
            bins += piece.bins
            bar.update(piece.bins)
    if not bins:
        raise ValueError("There are no pieces. An iterator gives its pieces only once.")
    dtype = np.result_type(*(state.total.rounded.dtype for state in states))
    totals = tuple(LogSum(*(part.astype(dtype) for part in state.total)) for state in states)
    status = worst(controllers_status(*models), *(state.status for state in states))
    return results._replace(log_likelihoods=totals, status=status), None
