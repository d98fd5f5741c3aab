"""What a test looks like on single records."""

from collections.abc import Sequence

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qhtjax.inference.filtering import filter
from qhtjax.inference.simulation import simulate
from qhtjax.models.interface import AbstractModel, check_testable
from qhtjax.records.record import Record

_POINTS, _AVERAGES = 1000, 50  # of each curve, and of the record


def trials(
    h0: AbstractModel, h1: AbstractModel, *, key: jax.Array, dt: float, duration: float
) -> Figure:
    """`evidence` on a record drawn from h0, beside that on one drawn from h1."""
    check_testable(h0, h1)
    figure = Figure(figsize=(10, 5.5), dpi=130, layout="constrained")
    columns = figure.subplots(2, 2, sharex=True, sharey="row").T
    for truth, (model, axes) in enumerate(zip((h0, h1), columns, strict=True)):
        drawn = simulate(model, key=jax.random.fold_in(key, truth), dt=dt, duration=duration)
        assert drawn.record is not None
        evidence(h0, h1, drawn.record, axes)
        axes[0].set_title(f"A record from h{truth}")
    return figure


def evidence(
    h0: AbstractModel, h1: AbstractModel, record: Record, axes: Sequence[Axes], channel: int = 0
) -> None:
    """On two axes: a record's `channel` with each filter's prediction, and the running ln Λ."""
    if record.batch_shape:
        raise ValueError("Give one record, such as `record[0]`, not a batch.")
    every = -(-record.bins // _POINTS)
    runs = [filter(model, record, save_every=every, save_states=False) for model in (h0, h1)]
    kind = h0.channel_kinds[channel]
    if kind != "outcomes":
        values = record.increments if kind == "current" else record.counts
        sums = np.cumsum(np.asarray(values)[:, h0.channel_kinds[:channel].count(kind)])
        edges = np.unique(np.linspace(0, record.bins, _AVERAGES + 1).round().astype(int))
        means = np.diff(np.append(0, sums)[edges]) / np.diff(edges) / record.dt
        times = record.start + edges * record.dt
        axes[0].stairs(means, times, baseline=None, color="0.7", label="record, averaged")
    for number, (model, run) in enumerate(zip((h0, h1), runs, strict=True)):
        # Hypotheses may list their currents and counters in different orders.
        places = [k for k, each in enumerate(model.channel_kinds) if each == kind]
        predicted = run.signals[:, places[h0.channel_kinds[:channel].count(kind)]]
        axes[0].plot(run.times, predicted, "-" if number else "--", label=f"h{number} predicts")
    names = {"current": "current", "counts": "click rate", "outcomes": "chance of an outcome"}
    axes[0].set(ylabel=names[kind])
    axes[0].legend()
    ratio = runs[1].running_log_likelihood - runs[0].running_log_likelihood
    axes[1].plot(runs[0].times, ratio, color="black")
    axes[1].axhline(0, color="0.5", linewidth=0.8)
    axes[1].set(xlabel="time", ylabel="ln Λ", xlim=(runs[0].times[0], runs[0].times[-1]))
    axes[1].ticklabel_format(axis="x", scilimits=(-2, 4))
    for each in axes:
        each.grid(alpha=0.3)
