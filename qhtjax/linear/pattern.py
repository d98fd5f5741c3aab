"""Which products a sparse operation sums. Patterns are static: only they make a call compile."""

import functools
import hashlib
from typing import Any

import numpy as np

CACHED = 256  # results of an analysis that are kept, for each function
analysis = functools.lru_cache(maxsize=CACHED)


class Static:
    """NumPy arrays and numbers that are compared by content, so that they can be static fields."""

    def _identify(self, *parts: Any) -> None:
        digest = hashlib.blake2b(type(self).__name__.encode(), digest_size=16)
        for part in map(np.ascontiguousarray, parts):
            digest.update(repr(part.shape).encode())
            digest.update(part.data)
        self._digest = digest.digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._digest == other._digest

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._digest.hex()})"


class Pattern(Static):
    """The sum `result[rows[j]] += table[slots[j]] · vector[columns[j]]` over all entries j.

    Read as a matrix, entry j is the element `[rows[j], columns[j]]`, and its value is in the slot
    `slots[j]` of a table. Entries with the same value can share a slot.

    Attributes:
        sizes: Of the result, the table and the vector.
    """

    def __init__(self, rows: Any, slots: Any, columns: Any, sizes: tuple[int, int, int]) -> None:
        indices = np.stack(np.broadcast_arrays(rows, slots, columns)).reshape(3, -1)
        indices = indices.astype(np.int32)
        self.rows, self.slots, self.columns = indices[:, np.argsort(indices[0], kind="stable")]
        self.sizes = tuple(map(int, sizes))
        self._identify(self.rows, self.slots, self.columns, self.sizes)

    def __len__(self) -> int:
        return len(self.rows)

    def _permuted(self, *order: int) -> "Pattern":
        indices = self.rows, self.slots, self.columns
        return Pattern(*(indices[k] for k in order), tuple(self.sizes[k] for k in order))  # type: ignore[arg-type, call-arg]

    @functools.cached_property
    def transposed(self) -> "Pattern":
        """From a table and a result's cotangent to that of the vector."""
        return self._permuted(2, 1, 0)

    @functools.cached_property
    def by_slot(self) -> "Pattern":
        """From a result's cotangent and a vector to the cotangent of the table."""
        return self._permuted(1, 0, 2)

    @functools.cached_property
    def swapped(self) -> "Pattern":
        """The same sum, with the table and the vector in each other's place."""
        return self._permuted(0, 2, 1)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The first entry of each row, and the end of the last."""
        return np.searchsorted(self.rows, np.arange(self.sizes[0] + 1)).astype(np.int32)

    @functools.cached_property
    def compressed(self) -> tuple[np.ndarray, np.ndarray]:
        """`starts`, and the slot and the column of each entry."""
        return self.starts, np.stack([self.slots, self.columns], 1)


def matches(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of all pairs of equal numbers, one from each array."""
    order = np.argsort(right, kind="stable")
    first, stop = (np.searchsorted(right[order], left, side) for side in ("left", "right"))
    own = np.repeat(np.arange(len(left)), stop - first)
    return own, order[np.arange(len(own)) + (stop - np.cumsum(stop - first))[own]]
