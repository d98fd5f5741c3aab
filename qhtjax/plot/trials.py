"""What a test looks like on single records."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qhtjax.decision import likelihood_ratio
from qhtjax.inference.diagnostics.result import Diagnosis
from qhtjax.inference.filtering import filter
from qhtjax.inference.simulation import simulate
from qhtjax.models.interface import AbstractModel, check_testable
from qhtjax.plot import records
from qhtjax.plot.columns import curve, time_axis
from qhtjax.plot.diagnosis import panels
from qhtjax.records.record import Record
from qhtjax.records.tags import TimeTags

_AVERAGES = 50  # of the record, beside the predictions
_MOST_POINTS, _MOST_NUMBERS = 2**17, 2**23  # of a curve, and in the states saved for it
_MOST_CHANNELS = 4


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
        axes[0].set_title(f"A record from h{truth}", pad=18)
    return figure


def evidence(
    h0: AbstractModel,
    h1: AbstractModel,
    record: Record | TimeTags,
    axes: Sequence[Axes],
    channel: int = 0,
) -> None:
    """On two axes: a record's `channel` with each filter's prediction, and the running ln Λ."""
    kinds, channel = records.kinds_of(record), records.check_channel(channel, h0.channel_kinds)
    runs = [filter(model, record, save_states=False, **_saves(record)) for model in (h0, h1)]
    kind = h0.channel_kinds[channel]
    number = h0.channel_kinds[:channel].count(kind)
    if kind != "outcomes":
        values, edges = records.averaged(record, kinds.index(kind) + number, _AVERAGES)
        axes[0].stairs(values, edges, baseline=None, color="0.5", label="record, averaged")
    for truth, (model, run) in enumerate(zip((h0, h1), runs, strict=True)):
        # Hypotheses may list their currents and counters in different orders.
        place = [k for k, each in enumerate(model.channel_kinds) if each == kind][number]
        style = {"linestyle": "-" if truth else "--", "label": f"h{truth} predicts"}
        if run.signals is not None:
            curve(axes[0], run.times, np.asarray(run.signals)[:, place], color=f"C{truth}", **style)
    times = runs[0].times
    quantity = "chance of outcome 0" if kind == "outcomes" else records.QUANTITIES[kind]
    time_axis(axes[0], times[0], times[-1], quantity)
    axes[0].set_xlabel("")
    records.legend_above(axes[0])
    null, rival = (np.asarray(run.running_log_likelihood) for run in runs)
    with np.errstate(invalid="ignore"):
        _ratio(times, rival - null, axes[1])


def log_likelihood_ratio(
    h0: AbstractModel, h1: AbstractModel, record: Record | TimeTags, axes: Axes
) -> None:
    """The running ln Λ. A red line marks where a hypothesis is ruled out."""
    records.kinds_of(record)
    saves = _saves(record)
    ratio = likelihood_ratio.log_likelihood_ratio(h0, h1, record, running=True, **saves)
    if isinstance(record, Record):
        edges = np.minimum(np.arange(len(ratio)) * saves["save_every"], record.bins)
        saves = {"times": record.start + edges * record.dt}
    _ratio(saves["times"], np.asarray(ratio), axes)


def overview(
    h0: AbstractModel,
    h1: AbstractModel,
    record: Record | TimeTags,
    *,
    chosen: int = 1,
    diagnosis: Diagnosis | None = None,
    names: Sequence[str] = ("h0", "h1"),
) -> Figure:
    """A record, its running ln Λ, and the `chosen` hypothesis's states and `diagnosis`."""
    if chosen not in (0, 1):
        raise ValueError(f"`chosen` must be 0 or 1, not {chosen}.")
    model, name = (h0, h1)[chosen], names[chosen]
    channels = min(len(records.kinds_of(record)), _MOST_CHANNELS)
    checked = list(diagnosis.residuals)[:_MOST_CHANNELS] if diagnosis else []
    heights = [1.9 * (channels + 2), 2.7 * len(checked) + 0.01]
    figure = Figure(figsize=(11, sum(heights)), dpi=130, layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=heights)  # type: ignore[misc]
    axes = top.subplots(channels + 2, sharex=True)
    for channel in range(channels):
        records.record(record, axes[channel], channel)
    log_likelihood_ratio(h0, h1, record, axes[-2])
    axes[-2].set_title(f"{names[1]} against {names[0]}", loc="left", size="medium")
    size = sum(np.size(leaf) for leaf in jax.tree.leaves(model.initial_state()))
    points = model.hidden_points if np.ndim(model.hidden_points) == 1 else None
    records.states(filter(model, record, **_saves(record, size)), axes[-1], points=points)
    axes[-1].set_title(f"the state under {name}", loc="left", size="medium")
    for each in axes[:-1]:
        each.set_xlabel("")
    if diagnosis:
        for shown, row in zip(
            checked, bottom.subplots(len(checked), 3, squeeze=False), strict=True
        ):
            panels(diagnosis, shown, row)
        bottom.suptitle(diagnosis.verdict.replace("The model", name))
    return figure


def _saves(record: Record | TimeTags, size: int = 1) -> dict[str, Any]:
    """Far more points than columns, so that fast motion shows as a band and not as a false wave."""
    points = max(min(_MOST_POINTS, _MOST_NUMBERS // size), 2)
    if isinstance(record, Record):
        return {"save_every": -(-record.bins // points)}
    points = min(points, 1000 + 20 * int(record.clicks))
    return {"times": record.start + np.linspace(0, record.duration, points)}


def _ratio(times: Any, ratio: np.ndarray, axes: Axes) -> None:
    curve(axes, times, ratio, color="black")
    axes.axhline(0, color="0.5", linewidth=0.8)
    if np.isinf(ratio).any():
        first = np.isinf(ratio).argmax()
        axes.axvline(times[first], color="C3", label=f"ln Λ = {'−' if ratio[first] < 0 else '+'}∞")
        records.legend_above(axes)
    time_axis(axes, times[0], times[-1], "ln Λ")
