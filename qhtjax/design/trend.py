"""Whether a search ended on a slope."""

from typing import Any

import jax
import numpy as np

_SURE = 4.0  # standard errors of a mean slope


class Trend:
    """Each leaf's mean slope in the last quarter of a search, against its size in the first."""

    def __init__(self, steps: int) -> None:
        self._span, self._steps = max(steps // 4, 1), steps
        self._early: Any = 0.0
        self._forget_late()

    def add(self, index: int, slope: Any) -> None:
        if index < self._span:
            self._early += _sizes(_leaves(slope)) / self._span
        if index >= self._steps - self._span:
            self._add_late(slope)

    def end_at(self, slope: Any) -> None:
        """Judge by this exact slope alone."""
        self._forget_late()
        self._add_late(slope)

    @property
    def persists(self) -> bool:
        """Half of the first slope is left, or a tenth that is surely no noise."""
        if not self._count:
            return False
        late = _sizes(self._sums) / self._count
        sure = self._count * late**2 > _SURE**2 * (self._squares / self._count - late**2)
        return bool((late > self._early / np.where(sure, 10, 2)).any())

    def _forget_late(self) -> None:
        self._count = 0
        self._sums: list[np.ndarray] = []
        self._squares: Any = 0.0

    def _add_late(self, slope: Any) -> None:
        leaves = _leaves(slope)
        self._sums = list(map(np.add, self._sums, leaves)) if self._count else leaves
        self._count, self._squares = self._count + 1, self._squares + _sizes(leaves) ** 2


def _leaves(slope: Any) -> list[np.ndarray]:
    return [np.asarray(leaf).astype(complex) for leaf in jax.tree.leaves(slope)]


def _sizes(leaves: list[np.ndarray]) -> np.ndarray:
    return np.array([np.linalg.norm(leaf) for leaf in leaves])
