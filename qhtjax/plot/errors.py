"""Error probabilities against time, and against each other."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qhtjax.decision.errors import ErrorProbabilities
from qhtjax.plot.bounds import bounds_over_time

_EXACT_TIMES = 12


def error_probabilities(errors: ErrorProbabilities, hypotheses: Any = None) -> Figure:
    """`errors_over_time` beside `roc_curve`. Save it with `.savefig(path)`."""
    figure = Figure(figsize=(10, 4.2), dpi=130, layout="constrained")
    left, right = figure.subplots(1, 2)
    errors_over_time(errors, left, hypotheses)
    roc_curve(errors, right)
    return figure


def errors_over_time(errors: ErrorProbabilities, axes: Axes, hypotheses: Any = None) -> None:
    """Each error with its confidence band. Where none was seen, only the band shows the bound.

    Given the Gaussian `hypotheses` `(h0, h1)`, it adds their exact errors and Chernoff bounds.
    """
    history = errors.over_time
    curves = {
        "false alarm": history.false_alarm,
        "miss": history.miss,
        "Bayes": history.bayes_error,
    }
    colors = []
    for (label, estimate), style in zip(curves.items(), ("--", ":", "-"), strict=True):
        times, value, low, high = (
            np.asarray(x)[1:] for x in (history.times, estimate.value, estimate.low, estimate.high)
        )
        (line,) = axes.plot(times, np.where(value > 0, value, np.nan), style, label=label)
        axes.fill_between(times, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
        colors.append(line.get_color())
    if hypotheses is not None:
        chosen = times[:: -max(1, len(times) // _EXACT_TIMES)][::-1]
        threshold = float(errors.log_threshold)
        bounds_over_time(
            hypotheses[0], hypotheses[1], chosen, axes, log_threshold=threshold, colors=colors
        )
    axes.set(yscale="log", xlabel="measuring time", ylabel="error probability", xlim=(0, times[-1]))
    axes.set_title("Errors against time")
    axes.ticklabel_format(axis="x", scilimits=(-2, 4))
    axes.grid(alpha=0.3)
    axes.legend()


def roc_curve(errors: ErrorProbabilities, axes: Axes) -> None:
    """The miss against the false-alarm probability, as the threshold varies."""
    false_alarm, miss = errors.roc.false_alarm, errors.roc.miss
    seen = np.asarray((false_alarm.value > 0) & (miss.value > 0))
    axes.plot(
        np.asarray(false_alarm.value)[seen],
        np.asarray(miss.value)[seen],
        label="any threshold" if seen.any() else None,
    )
    point = [errors.false_alarm, errors.miss]
    bounded = any(each.value == 0 for each in point)
    x, y = (each.value if each.value > 0 else each.high for each in point)
    label = f"threshold {float(errors.log_threshold):g}" + " (upper bound)" * bounded
    axes.plot(x, y, "v" if bounded else "o", color="black", label=label)
    axes.set(
        xscale="log", yscale="log", xlabel="false-alarm probability", ylabel="miss probability"
    )
    axes.set(xlim=(None, 1.2), ylim=(None, 1.2), title="ROC curve at the end")
    axes.grid(alpha=0.3)
    axes.legend()
