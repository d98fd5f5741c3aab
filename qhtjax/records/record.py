"""A binned measurement record."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.records.missing import gap_mask, member_lengths, padded, stacked_masks, unmasked
from qhtjax.status import Status, enforce, flag, python_integer, python_number, worst
from qhtjax.tracing import (
    array_module,
    as_inexact,
    as_numbers,
    compiled,
    is_concrete,
    now,
)

LARGEST_OUTLIER = 1e6  # in standard deviations of one bin's noise

# JAX arrays cannot change, so each is read for faults only once.
_SOUND: weakref.WeakValueDictionary = weakref.WeakValueDictionary()


class Record(eqx.Module):
    """What the detectors saw, in bins of width `dt` from the time `start`.

    Args:
        increments: Each current integrated over each bin, `dY = signal·dt + dW`, with shape
            `(..., bins, currents)`. Leading axes are a batch; `(bins,)` is one channel.
        counts: The clicks of each counter in each bin, with shape `(..., bins, counters)`.
        outcomes: For a `DiscreteModel`, the outcome of each step, counted from 0, with shape
            `(..., bins, 1)`. They come alone, and `dt` is then 1 by default.
        gaps: `(..., bins)`, true where nothing was recorded; or "nan" for the bins in which any
            channel holds NaN. The system evolves unobserved there. Their values are stored as 0.
        lengths: `(...)`, the bins after which each member of the batch ends. See `stack`.

    >>> record = Record(dt=0.5, counts=[0, 2, 1, 0])
    >>> record.bins, record.duration, record.rebin(2).counts.ravel().tolist()
    (4, 2.0, [2, 1])
    """

    increments: Array | None
    counts: Array | None
    outcomes: Array | None
    gaps: Array | None
    lengths: Array | None
    dt: float = eqx.field(static=True)
    start: float = eqx.field(static=True)

    def __init__(
        self,
        *,
        dt: float | None = None,
        increments: Any = None,
        counts: Any = None,
        outcomes: Any = None,
        start: float = 0.0,
        gaps: Any = None,
        lengths: Any = None,
    ) -> None:
        self.dt = bin_width(dt, stepwise=outcomes is not None)
        self.start = python_number(start, "start", positive=False)
        self.increments = _channels_last(increments, "`increments`")
        self.counts = _channels_last(counts, "`counts`", whole=True)
        self.outcomes = _channels_last(outcomes, "`outcomes`", whole=True)
        self.gaps = self.lengths = None
        self._check_shapes()
        self.gaps = gap_mask(gaps, jax.tree.leaves(self._parts))
        self.lengths = member_lengths(lengths, self.batch_shape, self.bins)
        if (observed := self.observed) is not None:
            for name, part in self._parts.items():
                if part is not None:
                    zeroed = array_module(part, observed).where(observed[..., None], part, 0)
                    setattr(self, name, zeroed)

    def __check_init__(self) -> None:
        if is_concrete(self):
            enforce(None, self.status())

    def _check_shapes(self) -> None:
        shapes = {part.shape[:-1] for part in jax.tree.leaves(self)}
        if not shapes:
            raise ValueError("A record needs `increments`, `counts` or both, or else `outcomes`.")
        if self.outcomes is not None and (any(self.channels) or self.outcomes.shape[-1] != 1):
            raise ValueError(
                "`outcomes` come without `increments` or `counts`, in the shape (bins,) or "
                "(..., bins, 1). For a batch, pass `outcomes[..., None]`."
            )
        if len(shapes) > 1:
            raise ValueError(
                "`increments` and `counts` must agree in all but their last axis, but have the "
                f"shapes {[part.shape for part in jax.tree.leaves(self)]}."
            )
        if 0 in shapes.pop():
            raise ValueError("The record is empty: it needs at least one bin.")

    @classmethod
    def unchecked(
        cls, *, dt: float, increments: Any, counts: Any, start: float, outcomes: Any = None
    ) -> "Record":
        """A record of arrays that qhtjax made itself, which are not read back to be checked."""
        parts = {"increments": increments, "counts": counts, "outcomes": outcomes}
        record = cls(dt=dt, start=start, **jax.tree.map(lambda _: np.zeros(1), parts))
        return jax.tree.unflatten(jax.tree.structure(record), jax.tree.leaves([*parts.values()]))

    @classmethod
    def stack(cls, records: Sequence["Record"]) -> "Record":
        """One batch of `records` of any lengths, which share `dt`, `start` and their channels.

        >>> batch = Record.stack([Record(dt=1, counts=[1, 0, 2]), Record(dt=1, counts=[3])])
        >>> batch.bins, batch.lengths.tolist(), batch[1].counts.tolist()
        (3, [3, 1], [[3]])
        """
        records = [] if isinstance(records, Record) else list(records)
        if not records or not all(isinstance(each, Record) for each in records):
            raise ValueError("`stack` needs a list of one or more records.")
        first, bins = records[0], max(each.bins for each in records)
        for each in records:
            alike = (each.channels, each.batch_shape) == (first.channels, first.batch_shape)
            times = (each.dt - first.dt) * bins, each.start - first.start
            if not alike or max(map(abs, times)) > 1e-6 * first.dt:
                raise ValueError(
                    "Records in a batch must have the same `dt`, `start`, channels and batch "
                    "shape. To take any records as independent trials, use `combine=True`."
                )
        parts = jax.tree.map(lambda *some: padded(some, bins), *(each._parts for each in records))
        return cls(dt=first.dt, start=first.start, **parts, **stacked_masks(records, bins))

    @property
    def _parts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("increments", "counts", "outcomes")}

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return jax.tree.leaves(self)[0].shape[:-2]

    @property
    def bins(self) -> int:
        return jax.tree.leaves(self)[0].shape[-2]

    @property
    def duration(self) -> float:
        return self.bins * self.dt

    @property
    def channels(self) -> tuple[int, int]:
        """The number of currents and of counters."""
        return (
            0 if self.increments is None else self.increments.shape[-1],
            0 if self.counts is None else self.counts.shape[-1],
        )

    @property
    def integers(self) -> Array | None:
        """The `counts` or the `outcomes`, whichever it has."""
        return self.counts if self.outcomes is None else self.outcomes

    @property
    def is_whole(self) -> bool:
        """Whether it has neither `gaps` nor `lengths`."""
        return self.gaps is None and self.lengths is None

    @property
    def ended(self) -> Array | None:
        """`(..., bins)`, true after the end of a member; `None` without `lengths`."""
        if self.lengths is None:
            return None
        bins = np.arange(self.bins, dtype=np.int32)[(None,) * self.lengths.ndim]
        return array_module(self.lengths).asarray(self.lengths)[..., None] <= bins

    @property
    def observed(self) -> Array | None:
        """`(..., bins)`, false in gaps and after the end of a member; `None` if it `is_whole`."""
        masks = [mask for mask in (self.gaps, self.ended) if mask is not None]
        return ~(masks[0] | masks[-1]) if masks else None

    def status(self) -> Any:
        """`BAD_RECORD` for each member of the batch that holds a value no detector gives."""
        parts = self.increments, self.integers, np.array(LARGEST_OUTLIER * math.sqrt(self.dt))
        if not is_concrete(self) or not isinstance(jax.tree.leaves(self)[0], Array):
            return _status(array_module(self), *parts)
        arrays = {(id(x), role, self.dt): x for role, x in enumerate(parts[:2]) if x is not None}
        if all(key in _SOUND for key in arrays):
            return np.zeros(self.batch_shape, np.int32)
        with now(True):  # where the arrays are, and with no copy of a large record
            status = np.asarray(compiled(_status)(jnp, *parts))
        if not status.any() and all(isinstance(part, Array) for part in arrays.values()):
            _SOUND.update(arrays)
        return status

    def __getitem__(self, index: Any) -> "Record":
        """Select from the batch. One member comes with its own length."""
        if not self.batch_shape:
            raise IndexError("This is one record, not a batch. Use `window` to select bins.")
        index = (*(index if isinstance(index, tuple) else (index,)), slice(None), slice(None))
        chosen = self._with(lambda part: part[index])
        trim = chosen.lengths is not None and not chosen.batch_shape and is_concrete(chosen.lengths)
        return chosen.window(0, int(chosen.lengths)) if trim and chosen.lengths else chosen

    def window(self, first: int, stop: int | None = None) -> "Record":
        """The bins `first:stop`, with their start time."""
        first, stop, _ = slice(first, stop).indices(self.bins)
        return self._with(lambda part: part[..., first:stop, :], shift=first * self.dt)

    def rebin(self, factor: int, *, drop_remainder: bool = False) -> "Record":
        """Merge every `factor` neighbouring bins into one, which is a gap if any of them is."""
        if self.outcomes is not None:
            raise ValueError("The `outcomes` of different steps cannot be merged.")
        factor, lengths = python_integer(factor, "factor"), self.lengths
        if (
            lengths is not None
            and not drop_remainder
            and (not is_concrete(lengths) or (lengths % factor).any())
        ):
            raise ValueError(f"{factor} does not divide all `lengths`. Pass `drop_remainder=True`.")
        return self._with(lambda part: grouped(part, factor, drop_remainder).sum(-2), factor)

    def _with(self, change: Callable, factor: int = 1, shift: float = 0.0) -> "Record":
        parts = jax.tree.map(change, self._parts)
        gaps, ended = (
            None if mask is None else change(mask[..., None])[..., 0].astype(bool)
            for mask in (self.gaps, self.ended)
        )
        parts |= {"gaps": gaps, "lengths": None if ended is None else (~ended).sum(-1)}
        return Record(dt=self.dt * factor, start=self.start + shift, **parts)


def bin_width(dt: Any, *, stepwise: bool) -> float:
    """A user's `dt`, which only a record of outcomes may leave out."""
    if dt is None and not stepwise:
        raise ValueError("Give `dt`, the width of a bin.")
    return 1.0 if dt is None else python_number(dt, "dt")


def grouped(values: Any, factor: int, drop_remainder: bool) -> Any:
    """`(..., bins, channels)` as `(..., groups, factor, channels)`."""
    factor, (*batch, bins, channels) = python_integer(factor, "factor"), values.shape
    if factor > bins:
        raise ValueError(f"There are only {bins} bins, so {factor} cannot be merged.")
    if bins % factor and not drop_remainder:
        raise ValueError(f"{factor} does not divide the {bins} bins. Pass `drop_remainder=True`.")
    return values[..., : bins - bins % factor, :].reshape(*batch, bins // factor, factor, channels)


def _status(xp: Any, increments: Any, counts: Any, limit: Any) -> Any:
    valid = []
    if increments is not None:
        increments = xp.asarray(increments)
        valid.append(abs(increments) <= xp.asarray(limit).astype(increments.dtype))
    if counts is not None:
        counts = xp.asarray(counts)
        valid.append((counts >= 0) & (counts == xp.round(counts)) & xp.isfinite(counts))
    return worst(*(flag(Status.BAD_RECORD, ~part.all((-2, -1))) for part in valid))


def _channels_last(values: Any, name: str, *, whole: bool = False) -> Any:
    if values is None:
        return None
    values = unmasked(values)
    values = as_numbers(values, name) if whole else as_inexact(values, name)
    if np.iscomplexobj(values):
        raise ValueError(f"{name} must be real. Give I and Q as two channels.")
    if values.ndim == 0:
        raise ValueError(f"{name} must have the shape (..., bins, channels), not ().")
    return values[:, None] if values.ndim == 1 else values
