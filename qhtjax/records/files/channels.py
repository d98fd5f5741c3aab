"""From the columns of a table to the channels of a record."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from qhtjax.records.calibration import Calibration
from qhtjax.records.files import timing
from qhtjax.records.files.options import Options
from qhtjax.records.files.table import Binned, Block, Table, check_size, joined, listing, regrouped
from qhtjax.records.record import LARGEST_OUTLIER, Record, bin_width

_PASS = 2**20  # values that are worked on at once


class Channels:
    """The columns of a table that the options choose, and its times."""

    def __init__(self, table: Table, options: Options, *, whole: bool) -> None:
        self.table, self.options = table, options
        self.time = timing.time_column(table, options)
        others = (k for k in range(len(table.labels)) if k != self.time and k not in table.notes)
        self.columns = list(map(table.find, options.columns) if options.columns else others)
        if not self.columns or self.time in self.columns:
            raise ValueError("The channels need `columns` of their own, beside that of the time.")
        if table.doubt and not options.columns and options.kinds in (None, "current"):
            raise ValueError(table.doubt)
        self.width = math.prod(table.batch_shape) * len(self.columns)
        self._loaded: dict[int, np.ndarray] = {}
        if whole:
            check_size(self.width * table.bins)
            wanted = self.columns + ([] if self.time is None else [self.time])
            found = joined(list(table.blocks(wanted, table.bins)))
            self._loaded = dict(zip(wanted, found, strict=True))

    def dt(self) -> float:
        options = self.options
        if self.time is None:
            options.refuse("a table with no `time_column`", "time_unit")
            return bin_width(options.dt, stepwise=options.kinds == ["outcomes"])
        return timing.bin_width(*self.time_step(), self.table, self.time, options)

    def time_step(self) -> tuple[float, int]:
        """The step of the times, which must be even, and the number of steps."""
        bins = max(_PASS // self.width, 16)
        blocks = () if self.time is None else self._blocks([self.time], bins)
        return timing.even_step(x for (x,) in blocks)

    def values(self, bins: int | None = None) -> Iterator[np.ndarray]:
        """`(..., bins, channels)`. Complex columns among real ones are split into I and Q."""
        for k, block in enumerate(self._blocks(self.columns, bins)):
            if not k and not self.options.columns:
                self._check_not_times(block)
            if not all(map(np.iscomplexobj, block)):
                block = [y for x in block for y in ((x.real, x.imag) if _is_iq(x) else (x,))]
            yield np.stack(block, -1)

    def binned(self) -> Binned:
        self.options.refuse("binned values", "duration")
        if self.options.kinds is None and self.options.values is None:
            raise ValueError(
                'Say what the columns hold: `kinds="counts"`, `kinds=model.channel_kinds`, or for '
                'currents `values="samples"` or `values="increments"`.'
            )
        return Binned(self.dt, self._records, self.table.bins, self.width, self.table.estimated)

    def _blocks(self, columns: list[int], bins: int | None) -> Iterator[Block]:
        if not self._loaded:
            assert bins is not None
            return regrouped(self.table.blocks(columns, bins), bins)
        whole = [self._loaded[k] for k in columns]
        return regrouped([whole], bins or whole[0].shape[-1])

    def _check_not_times(self, block: Block) -> None:
        for column, values in zip(self.columns[:64], block, strict=False):
            if timing.rises_evenly(values):
                raise ValueError(
                    f"Column {self.table.describe(column)} rises evenly, as times or row numbers "
                    "do. Name it as the `time_column`, or choose the `columns`."
                )

    def _records(self, dt: float, bins: int | None) -> Iterator[Record]:
        """A whole record is converted in parts too, which keeps the temporary arrays small."""
        size, start = bins or max(_PASS // self.width, 16), self.options.start or 0.0
        parts: Iterable[dict[str, Any]] = (
            _fields(values, self._kinds(values), dt, k * size, self.options)
            for k, values in enumerate(self.values(size))
        )
        if bins is None:
            axis = len(self.table.batch_shape)
            parts = [jax.tree.map(lambda *each: np.concatenate(each, axis), *parts)]
        for k, fields in enumerate(parts):
            yield Record(dt=dt, start=start + k * size * dt, **fields)

    def _kinds(self, values: np.ndarray) -> list[str]:
        count, kinds = values.shape[-1] * (1 + _is_iq(values)), self.options.kinds or "current"
        if not isinstance(kinds, str) and len(kinds) != count:
            fix = self.table.doubt or (
                f"Its columns are {listing(map(self.table.describe, self.columns))}. Choose the "
                "`columns`, name the `time_column` or, unless each row is a bin, the `axes`."
            )
            raise ValueError(f"It gives {count} channel(s), and {len(kinds)} are wanted. {fix}")
        return [kinds] * count if isinstance(kinds, str) else kinds


def _is_iq(values: np.ndarray) -> bool:
    return values.dtype.kind == "c"


def _fields(
    values: np.ndarray, kinds: list[str], dt: float, first: int, options: Options
) -> dict[str, Any]:
    """The arrays of a `Record`, from the values of the bins from `first` on."""

    def require(valid: np.ndarray, part: np.ndarray, expected: str) -> None:
        if not valid.all():
            *trial, row, _ = at = np.unravel_index(valid.argmin(), valid.shape)
            of = f" of trial {', '.join(map(str, trial))}" if trial else ""
            raise ValueError(
                f"Bin {first + row + 1:,}{of} holds {part[at]:g}, which is {expected}."
            )

    fields: dict[str, Any] = {}
    if values.dtype.kind == "b":
        values = values.astype(np.int32)
    if options.gaps:
        fields["gaps"] = np.isnan(values).any(-1)
        values = np.where(fields["gaps"][..., None], 0, values)
    require(np.isfinite(values), values, "no measurement. To skip bins of NaN, set `gaps`")
    is_current = np.array(kinds) == "current"
    if not is_current.all():
        if _is_iq(values):
            raise ValueError('Complex values are currents: set `kinds` to "current".')
        counts, values = values[..., ~is_current], values[..., is_current]
        name = "outcomes" if kinds == ["outcomes"] else "counts"
        counts = counts.astype(float)
        whole = (counts >= 0) & (counts < 2**31) & (counts == np.round(counts))
        require(whole, counts, f"not a whole number from 0 up, as {name} are")
        fields[name] = counts.astype(np.int32)
    if not is_current.any():
        options.refuse("a record with no currents", "calibration")
        return fields
    if options.values is None:
        raise ValueError(
            'Say what the currents are: set `values` to "increments" if each is dY over its bin, '
            'or to "samples" if it is dY/dt, as a voltage is.'
        )
    if options.calibration is None:
        limit = LARGEST_OUTLIER * dt ** (0.5 if options.values == "increments" else -0.5)
        fix = "far beyond unit noise. Check `values` and `dt`, or give a `calibration`"
        require(abs(values) <= np.float64(limit), values, fix)
    raw: dict[str, Any] = {options.values: values, "gaps": fields.get("gaps")}
    calibration = options.calibration or Calibration()
    return fields | {"increments": calibration.record(dt=dt, **raw).increments}
