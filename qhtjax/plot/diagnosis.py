"""What a `Diagnosis` has seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from qhtjax.inference.diagnostics.result import Diagnosis
from qhtjax.inference.diagnostics.statistics import periodogram
from qhtjax.plot.columns import band, means, starts, time_axis
from qhtjax.plot.records import legend_above

_AVERAGES, _BANDS, _QUANTILES = 200, 250, 400
_ALLOWED: dict[str, Any] = {"color": "C2", "alpha": 0.25, "linewidth": 0}
_TAIL = 0.005  # of each side of the pointwise bands


def residuals(diagnosis: Diagnosis) -> Figure:
    """For each channel: its residuals in time, their spectrum, and their distribution.

    A true model leaves 99% of the points within the green bands.
    """
    count = len(diagnosis.residuals)
    figure = Figure(figsize=(11, 0.5 + 2.7 * count), dpi=130, layout="constrained")
    grid = figure.subplots(count, 3, squeeze=False)
    for channel, axes in zip(diagnosis.residuals, grid, strict=True):
        panels(diagnosis, channel, axes)
    figure.suptitle(diagnosis.verdict)
    return figure


def panels(diagnosis: Diagnosis, channel: str, axes: Sequence[Axes]) -> None:
    scores = diagnosis.residuals[channel]
    if not scores.size:
        for each in axes:
            each.set_axis_off()
        axes[1].text(0.5, 0.5, "no clicks", ha="center")
        return
    _in_time(diagnosis, channel, axes[0])
    scores, times = scores[~np.isnan(scores)], diagnosis.times
    clicks = diagnosis.unit == "clicks"
    _spectrum(scores, 1.0 if clicks or len(times) < 2 else times[1] - times[0], axes[1])
    axes[1].set_xlabel("cycles a click" if clicks else "frequency")
    if len(waits := diagnosis.intervals.get(channel, np.zeros(0))):
        _distribution(-np.expm1(-waits), axes[2], "rescaled waits")
    else:
        _distribution(special.ndtr(scores), axes[2], "residuals")


def _in_time(diagnosis: Diagnosis, channel: str, axes: Axes) -> None:
    """Sums over columns, and over the trials of a batch, scaled to unit variance."""
    times = diagnosis.times
    order = np.argsort(times, kind="stable")
    scores = diagnosis.residuals[channel].reshape(-1, len(times))[:, order]
    times, firsts = times[order], starts(len(times), _AVERAGES)
    counts = np.add.reduceat(np.sum(~np.isnan(scores), 0), firsts)
    sums = np.add.reduceat(np.nansum(scores, 0, dtype=float), firsts)
    reach = -special.ndtri(_TAIL)
    axes.axhspan(-reach, reach, label="99% if it fits", **_ALLOWED)
    if channel.startswith("current"):  # ranks hide how far out a glitch lies
        single = diagnosis.innovations[channel].reshape(-1, len(times))
        extremes = np.stack([np.fmin.reduce(single), np.fmax.reduce(single)], 1).ravel()
        edges = np.append(times[firsts], times[-1])
        band(axes, edges, extremes, 2 * firsts, color="0.8", zorder=0, label="single bins")
    pooled = sums / np.sqrt(np.where(counts, counts, np.nan))
    axes.plot(means(times, firsts), pooled, ".", markersize=3, color="black")
    time_axis(axes, times[0], times[-1], f"{channel}: residual / σ")
    legend_above(axes)


def _spectrum(scores: np.ndarray, step: float, axes: Axes) -> None:
    power = periodogram(scores.astype(float))
    if not len(power):
        return
    # Bands of equal width, but for the lowest, which the log axis stretches.
    wide, narrow = np.linspace(1, len(power) + 1, _BANDS), np.geomspace(1, len(power) + 1, 40)
    edges = np.unique(np.r_[wide, narrow[narrow < wide[1]]].round().astype(int))
    edges = edges[np.r_[True, np.diff(edges) >= np.diff(edges)[-1] / 2] | (edges < wide[1])]
    widths, frequencies = np.diff(edges), (edges - 0.5) / len(scores) / step
    low, high = (special.gammaincinv(widths, q) / widths for q in (_TAIL, 1 - _TAIL))
    axes.stairs(high, frequencies, baseline=low, fill=True, **_ALLOWED)
    found = np.add.reduceat(power[: edges[-1] - 1], edges[:-1] - 1) / widths
    axes.stairs(found, frequencies, baseline=None, color="black", linewidth=0.8)
    axes.set(xscale="log", yscale="log", ylabel="power / white noise", xlim=frequencies[[0, -1]])
    axes.set_ylim(min(0.1, np.median(found) / 3, found[-1] / 2), max(10, 2 * found.max()))
    axes.grid(alpha=0.3)


def _distribution(uniforms: np.ndarray, axes: Axes, what: str) -> None:
    levels, count = np.linspace(0, 1, _QUANTILES + 1), len(uniforms)
    reach = -special.ndtri(_TAIL) * np.sqrt(levels * (1 - levels) / count)
    axes.fill_between(levels, -reach, reach, **_ALLOWED)
    below = np.searchsorted(np.sort(uniforms), levels, "right") / count
    axes.plot(levels, below - levels, color="black", linewidth=0.9)
    axes.set(xlim=(0, 1), xlabel=f"predicted quantile of the {what}", ylabel="excess share below")
    axes.grid(alpha=0.3)
