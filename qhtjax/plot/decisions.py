"""Stopping times of a sequential test, and confusion matrices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qhtjax.decision.confusion import Confusion
from qhtjax.decision.sequential.errors import SequentialErrors

_MOST_WRITTEN = 10  # hypotheses up to which each entry is written out


def picture(draw: Callable[..., None], result: Any, **options: Any) -> Figure:
    """`draw(result, axes)` as a figure of its own."""
    figure = Figure(figsize=(6.5, 4.8), dpi=130, layout="constrained")
    draw(result, figure.subplots(), **options)
    return figure


def stopping_times(result: SequentialErrors, axes: Axes) -> None:
    """The chance that the test is still running, with its band, and the mean stopping times."""
    times, running = np.asarray(result.times), result.running
    value, low, high = (np.asarray(x) for x in (running.value, running.low, running.high))
    for truth, mean in enumerate(np.asarray(result.stopping_time.value)):
        seen = value[truth] > 0
        label = f"h{truth} true (mean {mean:.3g})"
        (line,) = axes.plot(times[seen], value[truth, seen], label=label)
        band = low[truth, seen], high[truth, seen]
        axes.fill_between(times[seen], *band, color=line.get_color(), alpha=0.25, linewidth=0)
        axes.axvline(mean, color=line.get_color(), linestyle=":")
    axes.set(yscale="log", xlabel="measuring time", ylabel="chance of no decision yet")
    axes.set(xlim=(0, None), title="Stopping times")
    axes.ticklabel_format(axis="x", scilimits=(-2, 4))
    axes.grid(alpha=0.3)
    axes.legend()


def confusion(result: Confusion, axes: Axes, labels: Sequence[str] | None = None) -> None:
    """The matrix, with each entry's standard error. One that was never seen shows its bound."""
    matrix = result.matrix
    value, error, high = (np.asarray(x) for x in (matrix.value, matrix.standard_error, matrix.high))
    axes.imshow(value, cmap="Blues", vmin=0, vmax=1)
    if len(value) <= _MOST_WRITTEN:
        for (i, j), x in np.ndenumerate(value):
            text = f"{x:.3g}\n± {error[i, j]:.1g}" if x else f"< {high[i, j]:.1g}"
            style = {"color": "white" if x > 0.6 else "black", "size": min(10, 56 / len(value))}
            axes.text(j, i, text, style, ha="center", va="center")
    names = labels or [f"h{k}" for k in range(len(value))]
    axes.set_xticks(range(len(value)), names, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(value)), names)
    axes.set(xlabel="decided", ylabel="true", title="Confusion matrix")
