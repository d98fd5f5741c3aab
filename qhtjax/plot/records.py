"""A record, and the states that go with it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from qhtjax.models.gaussian.kalman_bucy import GaussianState
from qhtjax.plot.columns import COLUMNS, band, curve, means, starts, time_axis
from qhtjax.records.record import Record
from qhtjax.records.tags import TimeTags
from qhtjax.status import python_integer

QUANTITIES = {"current": "current", "counts": "click rate", "outcomes": "outcome"}

_MOST_LINES, _MOST_TICKS = 6, 300  # of states, and of clicks drawn one by one


def kinds_of(record: Record | TimeTags) -> list[str]:
    """The kind of each channel of one record: its currents, and then its counters."""
    if not isinstance(record, Record | TimeTags):
        raise ValueError(f"Expected a `qht.Record` or `qht.TimeTags`, not {type(record).__name__}.")
    if record.batch_shape:
        raise ValueError("Give one record, such as `record[0]`, not a batch.")
    if isinstance(record, TimeTags):
        return ["counts"] * record.counters
    return ["current"] * record.channels[0] + ["counts"] * record.channels[1] or ["outcomes"]


def check_channel(channel: Any, kinds: Sequence[str]) -> int:
    if (channel := python_integer(channel, "channel", least=0)) >= len(kinds):
        raise ValueError(f"`channel` must be from 0 to {len(kinds) - 1}, not {channel}.")
    return channel


def by_bin(record: Record, channel: int) -> np.ndarray:
    """A channel's current, click rate or outcome in each bin; NaN where there is none."""
    currents = record.channels[0]
    part: Any = record.increments if channel < currents else record.integers
    values = np.asarray(part)[:, channel - currents * (channel >= currents)]
    values = values / (record.dt if record.outcomes is None else 1.0)
    return values if record.observed is None else np.where(record.observed, values, np.nan)


def averaged(
    record: Record | TimeTags, channel: int, columns: int
) -> tuple[np.ndarray, np.ndarray]:
    """A channel's mean in each of at most so many columns, and their edges in time."""
    if isinstance(record, TimeTags):
        span = record.start, record.start + record.duration
        counts, edges = np.histogram(record.times[record.channels == channel], columns, span)
        return counts * columns / record.duration, edges
    firsts = starts(record.bins, columns)
    edges = record.start + np.append(firsts, record.bins) * record.dt
    return means(by_bin(record, channel), firsts), edges


def record(record: Record | TimeTags, axes: Axes, channel: int = 0, columns: int = COLUMNS) -> None:
    """A channel against time. Channels count the currents first, and then the counters.

    More bins than `columns` are averaged. A band then spans the single bins, unless most hold no
    click. Gaps are left blank.
    """
    kinds, columns = kinds_of(record), python_integer(columns, "columns")
    kind, label = kinds[check_channel(channel, kinds)], None
    if isinstance(record, TimeTags):
        clicks = record.times[record.channels == channel]
        columns = min(columns, max(len(clicks) // 10, 1))
        if len(clicks) <= _MOST_TICKS:
            place: Any = {"transform": axes.get_xaxis_transform(), "linewidth": 0.7}
            axes.vlines(clicks, 0, 0.08, color="black", label="clicks", **place)
    values, edges = averaged(record, channel, columns)
    if isinstance(record, TimeTags) or record.bins > columns:
        label = f"mean over {edges[1] - edges[0]:.3g}"
    if isinstance(record, Record) and record.bins > columns:
        single = by_bin(record, channel)
        if kind != "counts" or np.count_nonzero(single > 0) > record.bins / 20:
            firsts = starts(record.bins, columns)
            band(axes, edges, single, firsts, color="0.75", label="range of single bins")
    axes.stairs(values, edges, baseline=None, linewidth=0.9, label=label)
    number = f" {kinds[:channel].count(kind)}" if kinds.count(kind) > 1 else ""
    time_axis(axes, edges[0], edges[-1], QUANTITIES[kind] + number)
    if kind == "counts":
        axes.set_ylim(bottom=0)
    if label:
        legend_above(axes)


def states(
    result: Any, axes: Axes, labels: Sequence[str] | None = None, points: Any = None
) -> None:
    """What `filter`, `smooth` or `simulate` saved for one record.

    That is the `expectations` if there are any. Else it is a qubit's Bloch vector, Gaussian means
    with one standard deviation, or the populations. Many populations are shaded, at `points` if
    given. A grid shows its first axis, and a hybrid model its hidden process.
    """
    times = np.asarray(result.times, float)
    if np.ndim(result.status):
        raise ValueError("Give the result for one record, such as `record[0]`, not for a batch.")
    values, spreads, names, quantity = _shown(result)
    if labels is not None and len(labels) != values.shape[1]:
        raise ValueError(f"`labels` must hold {values.shape[1]} names, one for each curve.")
    if quantity == "probability" and len(names) > _MOST_LINES:
        firsts, height = starts(len(times)), np.arange(len(names)) if points is None else points
        shades, middles = means(values, firsts).T, means(times, firsts)
        top = np.quantile(shades.max(0), 0.95)  # a sharp start must not fade all the rest
        style = {"cmap": "Blues", "vmin": 0, "vmax": top, "rasterized": True}
        mesh = axes.pcolormesh(middles, np.ravel(height), shades, shading="nearest", **style)
        bar = axes.inset_axes((1.01, 0, 0.015, 1))
        axes.figure.colorbar(mesh, bar, label=quantity, extend="max")
        time_axis(axes, times[0], times[-1], "state" if points is None else "hidden value")
        return
    for k, name in enumerate(names if labels is None else labels):
        line = curve(axes, times, values[:, k], label=name)
        if spreads is not None:
            firsts = starts(len(times))
            low = np.minimum.reduceat(values[:, k] - spreads[:, k], firsts)
            high = np.maximum.reduceat(values[:, k] + spreads[:, k], firsts)
            style = {"color": line.get_color(), "alpha": 0.15, "linewidth": 0}
            axes.fill_between(means(times, firsts), low, high, **style)
    time_axis(axes, times[0], times[-1], quantity)
    legend_above(axes)


def _shown(result: Any) -> tuple[np.ndarray, np.ndarray | None, list[str], str]:
    """`(times, curves)` values, any standard deviations, the curves' names, and what they are."""
    if result.expectations is not None:
        values = np.asarray(result.expectations)
        names = [f"observable {k}" for k in range(values.shape[1])]
        if np.iscomplexobj(values):
            values = np.concatenate([values.real, values.imag], 1)
            names = [f"{part} {name}" for part in ("Re", "Im") for name in names]
        return values, None, names, "expectation"
    if result.states is None:
        raise ValueError("The result holds no states. Pass `save_states=True` or `observables`.")
    if isinstance(result.states, GaussianState):
        mean, covariance = map(np.asarray, result.states)
        spreads = np.sqrt(np.maximum(np.einsum("tii->ti", covariance), 0))
        return mean, spreads, [f"x[{k}]" for k in range(mean.shape[1])], "mean ± σ"
    values = np.asarray(result.states)
    if np.iscomplexobj(values) and values.shape[1:] == (2, 2):
        lower, inversion = 2 * values[:, 1, 0], values[:, 0, 0] - values[:, 1, 1]
        bloch = np.stack([lower.real, lower.imag, inversion.real], 1)
        return bloch, None, ["x", "y", "z"], "Bloch vector"
    if np.iscomplexobj(values):  # kets, or density matrices
        values = abs(values) ** 2 if values.ndim == 2 else np.einsum("...ii->...i", values).real
    values = values.reshape(*values.shape[:2], -1).sum(2)
    return values, None, [f"state {k}" for k in range(values.shape[1])], "probability"


def legend_above(axes: Axes) -> None:
    """Where it hides nothing; and the search for the best place inside is slow."""
    style = {"frameon": False, "fontsize": "small", "borderaxespad": 0, "borderpad": 0.2}
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=_MOST_LINES, **style)
