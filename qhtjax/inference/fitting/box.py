"""Coordinates without limits, for values with limits."""

import numpy as np


class Box:
    """A bounded value is `bound + u²`, or `bound + width·sin²u` between two bounds.

    Coordinates fold at each bound. A maximum on a bound is then an ordinary one, at which the slope
    vanishes, and a search can start on a bound and leave it. Each is u less the u of the allowed
    value nearest 0, so that a distant bound costs no precision. An entry whose limits are equal has
    no coordinate.

    Attributes:
        free: For each value, whether it has a coordinate.
        closed: For each coordinate, whether it is an angle.
    """

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.low, self.high, self.free = low, high, low < high
        low, high = low[self.free], high[self.free]
        near, self._far = np.where(abs(low) <= abs(high), [low, high], [high, low])
        self._bounded, self.closed = np.isfinite(near), np.isfinite(self._far)
        self._near, self._anchor = np.where(self._bounded, near, 0), np.clip(0, low, high)
        self._factor = np.where(self.closed, self._far - self._near, np.sign(self._far))
        self._shift = self._unfolded(self._anchor)

    def values(self, point: np.ndarray) -> np.ndarray:
        change = self._factor * self._sine(point) * self._sine(point + 2 * self._shift)
        folded = self._anchor + change
        bound = np.where(self._folds(point) % 2, self._far, self._near)
        values = self.low.copy()
        values[self.free] = np.select(
            [point == self.nearest_bound(point), self._bounded], [bound, folded], point
        )
        return values.clip(self.low, self.high)

    def point(self, values: np.ndarray) -> np.ndarray:
        values = values[self.free]
        u = self._unfolded(values)
        both = self._factor * self._sine(u + self._shift)
        sine = (values - self._anchor) / np.where(both == 0, 1, both)
        on_bound = (values == self._near) | (values == self._far)
        return np.select([~self._bounded, on_bound], [values, u - self._shift], self._arcsine(sine))

    def slopes(self, point: np.ndarray) -> np.ndarray:
        """The derivative of each value by its coordinate."""
        return np.where(self._bounded, self._factor * self._sine(2 * (point + self._shift)), 1)

    def nearest_bound(self, point: np.ndarray) -> np.ndarray:
        """For each coordinate, where it folds; NaN if it never does."""
        return np.where(self._bounded, self._folds(point) * (np.pi / 2) - self._shift, np.nan)

    def _folds(self, point: np.ndarray) -> np.ndarray:
        return np.where(self.closed, np.round((point + self._shift) / (np.pi / 2)), 0)

    def _unfolded(self, values: np.ndarray) -> np.ndarray:
        return self._arcsine(np.sqrt(abs((values - self._near) / self._factor)))

    def _sine(self, u: np.ndarray) -> np.ndarray:
        return np.where(self.closed, np.sin(u), u)

    def _arcsine(self, sine: np.ndarray) -> np.ndarray:
        return np.where(self.closed, np.arcsin(sine.clip(-1, 1)), sine)
