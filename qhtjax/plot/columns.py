"""Drawing more values than a picture has columns, without dropping any."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

COLUMNS = 800


def starts(count: int, columns: int = COLUMNS) -> np.ndarray:
    """The first of the values in each column. All but the last have equally many."""
    return np.arange(0, count, -(-count // columns))


def means(values: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """Of each column along the first axis, without the NaNs; NaN if it has nothing else."""
    seen = ~np.isnan(values)
    counts = np.add.reduceat(seen, firsts, dtype=np.int64)
    sums = np.add.reduceat(np.where(seen, values, 0), firsts, dtype=float)
    return sums / np.where(counts, counts, np.nan)


def band(
    axes: Axes, edges: np.ndarray, values: np.ndarray, firsts: np.ndarray, **style: Any
) -> Any:
    """The range of each column, from its least value to its greatest."""
    low, high = (np.repeat(extreme.reduceat(values, firsts), 2) for extreme in (np.fmin, np.fmax))
    return axes.fill_between(np.repeat(edges, 2)[1:-1], low, high, linewidth=0.3, **style)


def curve(axes: Axes, times: Any, values: Any, **style: Any) -> Any:
    """A line; or, for too many points, each column's mean within a band for its range."""
    times, values = np.asarray(times, float), np.asarray(values)
    values = np.where(np.isfinite(values), values, np.nan)
    if len(values) <= 2 * COLUMNS:
        return axes.plot(times, values, **style)[0]
    firsts = starts(len(values))
    (line,) = axes.plot(means(times, firsts), means(values, firsts), linewidth=0.8, **style)
    band(
        axes, np.append(times[firsts], times[-1]), values, firsts, color=line.get_color(), alpha=0.2
    )
    return line


def time_axis(axes: Axes, first: Any, last: Any, ylabel: str) -> None:
    axes.set(xlabel="time", ylabel=ylabel, xlim=(first, last) if last > first else None)
    axes.ticklabel_format(axis="x", scilimits=(-2, 4))
    axes.grid(alpha=0.3)
