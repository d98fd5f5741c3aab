"""One axis of a diffusion model's grid."""

from typing import Any

import equinox as eqx
import numpy as np

from qhtjax.status import python_integer, python_number

_EDGES = "truncated", "reflecting", "periodic"
_FEWEST_POINTS = 5
_RIM = 32  # the outer one in so many cells is watched


class Axis(eqx.Module):
    """The range from `low` to `high`, cut into `points` cells.

    Args:
        edges: What lies at both ends, or a pair for the low and the high one. "truncated" means
            that the process goes on beyond it, so weight there is an error. "reflecting" is a real
            wall. "periodic" joins the ends.
        stretch: How many times wider the cells are at `high` than at `low`.

    >>> Axis(0, 1, 5, edges="periodic").centres
    array([0.1, 0.3, 0.5, 0.7, 0.9])
    """

    low: float = eqx.field(static=True)
    high: float = eqx.field(static=True)
    points: int = eqx.field(static=True)
    edges: tuple[str, str] = eqx.field(static=True)
    stretch: float = eqx.field(static=True)

    def __init__(
        self, low: float, high: float, points: int, *, edges: Any = "truncated", stretch: float = 1
    ) -> None:
        self.low = python_number(low, "low", positive=False)
        self.high = python_number(high, "high", positive=False)
        self.points = python_integer(points, "points", least=_FEWEST_POINTS)
        self.edges = tuple(edges) if isinstance(edges, tuple | list) else (edges, edges)
        self.stretch = python_number(stretch, "stretch")

    def __check_init__(self) -> None:
        if not self.low < self.high:
            raise ValueError(f"`low` must be below `high`, but they are {self.low}, {self.high}.")
        if len(self.edges) != 2 or not all(edge in _EDGES for edge in self.edges):
            raise ValueError(f"`edges` must be one of {', '.join(_EDGES)}, or a pair of them.")
        if "periodic" in self.edges and (self.edges[0] != self.edges[1] or self.stretch != 1):
            raise ValueError("A periodic axis is so at both ends, and has no `stretch`.")

    @property
    def periodic(self) -> bool:
        return self.edges[0] == "periodic"

    @property
    def widths(self) -> np.ndarray:
        first = 2 * (self.high - self.low) / (self.points * (1 + self.stretch))
        return first + self.widening * (np.arange(self.points) + 0.5)

    @property
    def widening(self) -> float:
        """From one cell to the next."""
        return 2 * (self.high - self.low) * (self.stretch - 1) / (self.stretch + 1) / self.points**2

    @property
    def centres(self) -> np.ndarray:
        return self.low + np.cumsum(self.widths) - self.widths / 2 - self.widening / 8

    @property
    def rim(self) -> np.ndarray:
        """Which cells lie at a truncated edge."""
        low = np.arange(self.points) < max(1, self.points // _RIM)
        return low & (self.edges[0] == "truncated") | low[::-1] & (self.edges[1] == "truncated")
