"""The state of a system given its record so far, and the likelihood of that record."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import equinox as eqx
from jax import Array

from qhtjax.engine.batch import Results, Wanted
from qhtjax.inference.clicks.filtering import replay_tags
from qhtjax.inference.pieces import replay_pieces
from qhtjax.inference.replay import replay
from qhtjax.inference.reports import readout_of
from qhtjax.models.interface import AbstractModel, AbstractStepper
from qhtjax.records.record import Record
from qhtjax.records.tags import TimeTags
from qhtjax.status import conclude


class Filtered(eqx.Module):
    """The result of `filter`. Leading axes `...` are the record's batch.

    Attributes:
        times: `(edges,)`, the saved bin edges. At the clicks of time tags, `(..., edges)`.
        states: `(..., edges, *state)`, as the model gives them. Zero from a forbidden bin on.
        expectations: `(..., edges, observables)`, real for concrete Hermitian observables.
        signals: `(..., edges, channels)`, the predicted currents and click rates, in the order
            of the detectors.
        running_log_likelihood: `(..., edges)`.
    """

    times: Array
    states: Array | None
    expectations: Array | None
    signals: Array
    running_log_likelihood: Array
    final_state: Array
    log_likelihood: Array
    status: Array


def filter(
    model: AbstractModel,
    record: Record | TimeTags,
    *,
    observables: Sequence[Any] | None = None,
    save_every: int | None = 1,
    save_states: bool = True,
    times: Any = None,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> Filtered:
    """The state at each time, given the record up to that time.

    Args:
        observables: Operators whose expectations to save.
        save_every: Save at every so many bin edges, and at the last. `None` saves only the ends.
            For time tags, save at the start, just after every so many clicks, and at the end.
        times: For time tags, save at these times instead.
        solver: `Splitting()` by default, `ExactMap()`, or a diffrax SDE solver.
        throw: If `False`, a bad member gets NaN and a `.status` instead of raising.

    >>> import qhtjax as qht
    >>> from qhtjax.operators import sigma_z
    >>> spin = qht.QuantumModel(initial=[0.5**0.5] * 2, detectors=[qht.Homodyne(sigma_z)])
    >>> result = qht.filter(spin, qht.Record(dt=0.5, increments=[0.3, 0.4]), observables=[sigma_z])
    >>> print(f"{result.expectations[-1, 0]:.4f} {result.log_likelihood:.4f}")  # tanh 1.4
    0.8854 -1.2341
    """
    if isinstance(record, TimeTags):
        saving = {"save_every": save_every, "times": times, "observables": observables}
        results, times = replay_tags(
            [model], record, solver=solver, progress=progress, states=True, **saving
        )
        saved = results.saved if save_states else results.saved._replace(states=None)
        return as_filtered(results._replace(saved=saved), times, throw)
    check_no_times(times)
    want = wanted_by_filter(observables, save_states)
    results, times = replay(
        [model],
        record,
        solver=solver,
        throw=throw,
        want=want,
        save_every=save_every,
        progress=progress,
    )
    return as_filtered(results, times, throw)


def check_no_times(times: Any) -> None:
    if times is not None:
        raise ValueError("`times` are for time tags. With bins, choose edges by `save_every`.")


def wanted_by_filter(
    observables: Sequence[Any] | None, save_states: bool
) -> Callable[[AbstractStepper], Wanted]:
    def want(stepper: AbstractStepper) -> Wanted:
        readout = readout_of(stepper, observables)
        return Wanted(readout, states=save_states, signals=True, log_likelihoods=True)

    return want


def as_filtered(results: Results, times: Any, throw: bool) -> Filtered:
    saved = results.saved
    assert saved.log_likelihoods is not None
    values: Any = (
        saved.states,
        saved.expectations,
        saved.signals,
        saved.log_likelihoods[0].value,
        results.final_state,
        results.log_likelihoods[0].value,
    )
    fields: Any = times, *conclude(values, results.status, throw), results.status
    return Filtered(*fields)


def log_likelihood(
    model: AbstractModel,
    record: Record | TimeTags | Iterable[Record],
    *,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> Array:
    """ln P(record | model) for each member of the batch; -inf if the model forbids the record.

    For counts it is the plain log-probability. For currents it is relative to white noise.
    For time tags it is the log of the density of the click times, in the model's unit of time.
    `record` may be an iterable of consecutive pieces, as from `read_pieces`, which are taken one at
    a time. With `throw=False`, a bad member gets NaN instead of raising.
    """
    if isinstance(record, TimeTags):
        results, _ = replay_tags([model], record, solver=solver, progress=progress)
    else:
        results, _ = replay_pieces([model], record, solver=solver, throw=throw, progress=progress)
    return conclude(results.log_likelihoods[0].value, results.status, throw)
