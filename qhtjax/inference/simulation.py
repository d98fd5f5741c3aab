"""Drawing records, and the states that go with them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array

from qhtjax.engine.batch import Recorded, Simulated, Wanted, run_batch
from qhtjax.engine.noise import Count, check_key
from qhtjax.inference.clicks.drawing import draw_tags
from qhtjax.inference.clicks.filtering import replay_tags
from qhtjax.inference.hidden_path import check_hidden, draw_hidden
from qhtjax.inference.preparation import edge_times, plan_all, schedule_for
from qhtjax.inference.replay import Run
from qhtjax.inference.reports import drawn_record, readout_of
from qhtjax.models.counting import check_counting
from qhtjax.models.interface import AbstractModel, Clock, Purpose, check_models
from qhtjax.records.record import Record
from qhtjax.records.tags import TimeTags
from qhtjax.status import conclude, enforce, python_integer, worst
from qhtjax.tracing import is_concrete


class Simulation(eqx.Module):
    """The result of `simulate`. The leading axis `...` is the trajectories, if they were given.

    Attributes:
        record: What the detectors saw, or `None` if there are none or it was not saved.
        times: `(edges,)`, the saved bin edges. At the clicks of time tags, `(..., edges)`.
        states: `(..., edges, *state)`, each given its record so far.
        expectations: `(..., edges, observables)`, real for concrete Hermitian observables.
        hidden: `(..., edges, ...)`, the path of the classical process behind the record: a chain's
            state, the centre of a grid's cell, or the classical variables of a Gaussian model.
    """

    record: Record | TimeTags | None
    times: Array
    states: Array | None
    expectations: Array | None
    final_state: Array
    status: Array
    hidden: Array | None = None


def simulate(
    model: AbstractModel,
    *,
    key: Array,
    dt: float | None = None,
    duration: float,
    trajectories: int | None = None,
    first_trajectory: int = 0,
    start: float = 0.0,
    observables: Sequence[Any] | None = None,
    save_every: int | None = 1,
    save_states: bool = False,
    save_record: bool = True,
    save_hidden: bool = False,
    kets: bool = False,
    times: Any = None,
    dead_time: Any = None,
    max_clicks: int | None = None,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> Simulation:
    """Draw records from `model`, in bins of width `dt` or, with no `dt`, as exact time tags.

    Trajectory n depends only on `key` and n, so `first_trajectory` continues an earlier batch.
    The states are those that `filter` finds on the record, whose options these share.
    `save_hidden` also draws the hidden path at the saved edges, and leaves the record as it is.

    Args:
        kets: Give states as kets `(..., d)` at any size, for a model that loses nothing.
        dead_time: For time tags, how long a counter is blind after a tag: one time, or one each.
        max_clicks: For time tags, the room for each trajectory's clicks, those lost in dead time
            included. It is needed only under `jit` or `vmap`.

    >>> import jax, qhtjax as qht
    >>> atom, _ = qht.scenarios.rabi_frequency()
    >>> result = qht.simulate(atom, key=jax.random.key(0), dt=0.1, duration=2, trajectories=3)
    >>> result.record.increments.shape, result.final_state.shape
    ((3, 20, 1), (3, 2, 2))
    """
    check_models(model)
    check_key(key)
    count = 1 if trajectories is None else python_integer(trajectories, "trajectories")
    first = python_integer(first_trajectory, "first_trajectory", least=0)
    if first + count > 2**64:
        raise ValueError("Trajectories are numbered below 2⁶⁴.")
    if dt is None:
        check_counting(model, "Give `dt`, the width of a bin.")
        if save_hidden or kets or solver is not None:
            raise ValueError("`save_hidden`, `kets` and `solver` are for bins: give `dt`.")
        span: dict[str, Any] = {"duration": duration, "start": start, "dead_time": dead_time}
        tags, status = draw_tags(model, key, first, trajectories, max_clicks, progress, **span)
        saving: dict[str, Any] = {"save_every": save_every, "times": times}
        result = _with_states(
            model, tags, status, observables, save_states, saving, progress, throw
        )
        return result if save_record else dataclasses.replace(result, record=None)
    if any(option is not None for option in (times, dead_time, max_clicks)):
        raise ValueError(
            "`times`, `dead_time` and `max_clicks` are for time tags. Leave out `dt`, and bin the "
            "result with `.record.bin(dt)`."
        )
    if save_hidden:
        check_hidden(model)
    clock = Clock.covering(duration, dt, start)
    (stepper,), planned = plan_all(
        [model], clock, solver=solver, throw=throw, draws=True, purpose=Purpose(None, count, kets)
    )

    readout = readout_of(stepper, observables)
    wanted = Wanted(
        readout,
        states=save_states,
        record=(save_record or save_hidden) and bool(model.channel_kinds),
    )
    saves = schedule_for(clock, save_every)
    schedule = saves if save_states or readout else schedule_for(clock, None)
    source = Simulated(key, Count.of(first), np.array(math.sqrt(clock.dt), stepper.dtype))
    results = run_batch((stepper,), schedule, source, wanted, count, progress=progress)
    hidden = None
    if save_hidden:
        empty = np.zeros((count, schedule.bins, 0), np.int32)
        parts: Any = [empty if x is None else x for x in (results.increments, results.counts)]
        drawn = Recorded(parts[0].astype(stepper.dtype), parts[1], source.root_dt)
        run = Run((stepper,), drawn, clock, (count,), planned)
        hidden = draw_hidden(model, run, saves, source, progress)
    if trajectories is None:
        results, hidden = jax.tree.map(lambda leaf: leaf[0], (results, hidden))

    status, saved = worst(results.status, planned), results.saved
    values = (
        results.increments,
        results.counts,
        saved.states,
        saved.expectations,
        results.final_state,
        hidden,
    )
    increments, counts, states, expectations, final_state, hidden = conclude(values, status, throw)
    record = drawn_record(model, dt, start, increments, counts) if save_record else None
    times = edge_times(clock, saves)
    return Simulation(record, times, states, expectations, final_state, status, hidden)


def _with_states(
    model: AbstractModel,
    tags: TimeTags,
    status: Any,
    observables: Sequence[Any] | None,
    save_states: bool,
    saving: dict[str, Any],
    progress: bool,
    throw: bool,
) -> Simulation:
    """Drawn time tags, with what the filter finds on them."""
    if throw and is_concrete(status):
        enforce(None, status)
    if not save_states and observables is None:
        saving = {}
    results, times = replay_tags(
        [model], tags, states=True, observables=observables, progress=progress, **saving
    )
    saved, status = results.saved, worst(status, results.status)
    values = saved.states if save_states else None, saved.expectations, results.final_state
    tags, values = conclude((tags, values), status, throw)
    return Simulation(tags, times, *values, status)
