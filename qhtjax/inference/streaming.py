"""Filtering a record that arrives in pieces."""

from collections.abc import Sequence
from typing import Any

from qhtjax.inference.filtering import Filtered, as_filtered, wanted_by_filter
from qhtjax.inference.pieces import Carrier, StreamState
from qhtjax.models.interface import AbstractModel, check_models
from qhtjax.records.record import Record
from qhtjax.status import python_number


class Stream(Carrier):
    """A filter as an `init` and `update` pair of pure functions. See `stream`."""

    def update(self, state: StreamState, record: Record) -> StreamState:
        """The state after `record`, which holds the next bins."""
        return self.advance(state, record)[0]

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
        state, results, times = self.advance(state, record, want=want, save_every=save_every)
        return state, as_filtered(results, times, self.throw)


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
