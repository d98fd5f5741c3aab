"""Raw shots, which are read a block at a time and may so be larger than memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

MOST_VALUES = 4096  # real numbers in a shot, after averaging
MOST_CHANNELS = 16

_BLOCK = 2**21  # numbers read at once


class Format(NamedTuple):
    """How raw shots of `shape` become rows of `samples·channels` real numbers of size near 1."""

    shape: tuple[int, ...]
    complex: bool
    average: int
    centre: Any = 0.0  # (samples, channels)
    scale: Any = 1.0  # (channels,)

    @classmethod
    def of(cls, shots: Any, average: int) -> "Format":
        found = cls(tuple(shots.shape[1:]), shots.dtype.kind == "c", average)
        if len(shots.shape) > 3 or not 0 < found.channels <= MOST_CHANNELS:
            raise ValueError(
                "`shots` must have the shape (shots, samples) or (shots, samples, channels), with "
                f"at most {MOST_CHANNELS} real channels, not {shots.shape}. Put time second."
            )
        if not found.samples:
            raise ValueError(f"Shots of the shape {shots.shape} have fewer samples than `average`.")
        if (values := found.samples * found.channels) > MOST_VALUES:
            raise ValueError(
                f"A shot has {values:,} numbers, and the limit is {MOST_VALUES:,}. Demodulate "
                f"any carrier, and pass `average={-(-values // MOST_VALUES) * average}`."
            )
        return found

    @property
    def samples(self) -> int:
        return (self.shape[0] if self.shape else 1) // self.average

    @property
    def channels(self) -> int:
        return (self.shape[1] if len(self.shape) > 1 else 1) * (1 + self.complex)

    def check(self, shots: Any) -> None:
        if tuple(shots.shape[1:]) != self.shape or (shots.dtype.kind == "c") != self.complex:
            wanted = ", ".join(["shots", *map(str, self.shape)])
            raise ValueError(
                f"`shots` must be {'complex' if self.complex else 'real'} with the shape "
                f"({wanted}), as those learnt from, not {shots.dtype} with the shape {shots.shape}."
            )

    def blocks(self, shots: Any, chosen: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """The rows of the `chosen` shots, whose numbers ascend, and their place among those."""
        step = max(1, _BLOCK // (self.samples * self.average * self.channels))
        for first in range(0, len(chosen), step):
            place = slice(first, first + step)
            yield place, self._rows(shots, chosen[place])

    def _rows(self, shots: Any, numbers: np.ndarray) -> np.ndarray:
        unbroken = numbers[-1] - numbers[0] < len(numbers)
        raw = shots[slice(numbers[0], numbers[-1] + 1) if unbroken else numbers]
        values = np.array(raw, complex if self.complex else float, order="C").view(float)
        values = values.reshape(len(numbers), -1, self.channels)
        if not (finite := np.isfinite(values).all((1, 2))).all():
            raise ValueError(
                f"Shot {numbers[finite.argmin()]} holds NaN or infinity. Leave it out."
            )
        if self.average > 1:
            groups = values[:, : self.samples * self.average]
            values = groups.reshape(len(numbers), self.samples, self.average, -1).mean(2)
        values = values.reshape(len(numbers), -1)
        whole = self.samples, self.channels
        values -= np.broadcast_to(self.centre, whole).ravel()
        values /= np.broadcast_to(self.scale, whole).ravel()
        return values

    def standardised(self, shots: Any, chosen: np.ndarray) -> "Format":
        """The format that centres and scales these shots."""
        first = next(self.blocks(shots, chosen))[1].reshape(-1, self.samples, self.channels)
        centre = first.mean(0)
        scale = np.abs(first - centre).mean((0, 1))
        constant = np.ptp(first, axis=0).max(0) == 0
        if constant.all():
            raise ValueError("The shots are all equal, so there is nothing to learn.")
        return self._replace(centre=centre, scale=np.where(constant, scale.max(), scale))

    def restore(self, rows: np.ndarray) -> np.ndarray:
        """Rows in the units and the layout of raw shots."""
        values = rows.reshape(len(rows), self.samples, -1) * self.scale + self.centre
        values = values.view(complex) if self.complex else values
        return values.reshape(len(rows), *(self.samples, *self.shape[1:])[: len(self.shape)])


def as_shots(shots: Any) -> Any:
    """An array, or whatever is sliced like one, such as a memory map or an HDF5 dataset."""
    if isinstance(shots, jax.core.Tracer):
        raise ValueError("A readout runs on the host. Call it outside `jit`, `vmap` and `grad`.")
    if not (hasattr(shots, "shape") and isinstance(getattr(shots, "dtype", None), np.dtype)):
        try:
            shots = np.asarray(shots)
        except ValueError as error:
            raise ValueError("All `shots` must have the same number of samples.") from error
    if shots.dtype.kind not in "iufc" or not shots.shape or not shots.shape[0]:
        raise ValueError("`shots` must be an array of numbers, with one or more shots on axis 0.")
    return np.asarray(shots) if hasattr(shots, "__array_namespace__") else shots
