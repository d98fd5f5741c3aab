"""The exact errors and Chernoff bounds of Gaussian hypotheses against time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from qhtjax.decision.chernoff import chernoff
from qhtjax.decision.inversion import exact_error_probabilities
from qhtjax.inference.linear import count_bins, process_of
from qhtjax.models.gaussian.model import GaussianModel

_NAMES = {"false_alarm": "false alarm", "miss": "miss", "bayes_error": "Bayes"}


def bounds_over_time(
    h0: GaussianModel,
    h1: GaussianModel,
    times: Any,
    axes: Axes,
    *,
    log_threshold: float = 0.0,
    colors: Sequence[Any] | None = None,
) -> None:
    """Exact errors as circles and Chernoff bounds as thin lines, on records up to each of `times`.

    A time at which a value does not converge is left out. Models with arrays over bins get the
    last time only, since their bins span it.

    Args:
        colors: Those of the false alarm, the miss and the Bayes error, if the axes already have
            curves that name them.
    """
    times = np.sort(np.ravel(times)).astype(float)
    if not times.size or not (times > 0).all():
        raise ValueError("`times` must be a list of positive numbers.")
    if count_bins(*(process_of(model, "bounds_over_time") for model in (h0, h1))) > 1:
        times = times[-1:]
    exact, bounds = np.full((2, len(times), len(_NAMES)), np.nan)
    failure = None
    for index, time in enumerate(times):
        settings = {"duration": time, "log_threshold": log_threshold}
        try:
            bound = chernoff(h0, h1, **settings)
            bounds[index] = [getattr(bound, name) for name in _NAMES]
            errors = exact_error_probabilities(h0, h1, **settings)
            exact[index] = [getattr(errors, name).value for name in _NAMES]
        except ValueError as error:
            failure = error
    if failure is not None and colors is None and np.isnan(bounds).all():
        raise failure
    exact, bounds = (np.where(each > 0, each, np.nan) for each in (exact, bounds))
    circles: dict[str, Any] = {"marker": "o", "markersize": 4.5, "fillstyle": "none", "ls": ""}
    thin: dict[str, Any] = {"linewidth": 0.9, "marker": "_" if len(times) == 1 else ""}
    for column, label in enumerate(_NAMES.values()):
        color = f"C{column}" if colors is None else colors[column]
        axes.plot(times, exact[:, column], color=color, **circles, label=None if colors else label)
        # At a threshold of 0 the first two bounds are equal, so they take turns along the line.
        axes.plot(
            times,
            bounds[:, column],
            color=color,
            **thin,
            ls=(5 * column, (5, 5)) if column < 2 else "-",
        )
    axes.plot([], [], color="gray", **circles, label="exact")
    axes.plot([], [], color="gray", **thin, label="Chernoff bound")
    axes.set(yscale="log", xlabel="measuring time", ylabel="error probability")
    axes.grid(True, alpha=0.3)
    axes.legend()
