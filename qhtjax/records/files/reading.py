"""Reading a record from a file, whole or in pieces."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qhtjax.records.calibration import Calibration
from qhtjax.records.files.channels import Channels
from qhtjax.records.files.formats import Contents, is_tagged, opened
from qhtjax.records.files.native import native_binned, native_tags
from qhtjax.records.files.options import Options
from qhtjax.records.files.table import Binned, Table, check_size
from qhtjax.records.files.tagged import ptu_tags, table_tags
from qhtjax.records.record import Record
from qhtjax.records.tags import TimeTags
from qhtjax.status import python_integer

_PIECE = 2**22  # values


def read_record(
    path: str | os.PathLike,
    *,
    dt: float | None = None,
    kinds: str | Sequence[str] | None = None,
    values: str | None = None,
    calibration: Calibration | None = None,
    columns: int | str | Sequence[int | str] | None = None,
    time_column: int | str | None = None,
    time_unit: float | None = None,
    start: float | None = None,
    duration: float | None = None,
    variable: str | Sequence[str] | None = None,
    axes: Sequence[str] | None = None,
    gaps: bool = False,
    rebin: int | None = None,
    skip_rows: int | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Any:
    """A `Record` or `TimeTags` from a .npy, .npz, .h5, .mat or .ptu file, or from delimited text.

    PTU files and those of `write_record` need no options. Nothing is guessed, or unpickled.

    Args:
        dt: The bin width. With it, time tags are binned.
        kinds: "current" or "counts", for all channels or for each, as in `model.channel_kinds`.
            Or "outcomes" for the one column of a `DiscreteModel`, which needs no `dt`.
        values: Whether currents are "samples" (dY/dt, as volts are) or "increments" (dY). Or
            "tags", for a table with the time and the channel of a click in each row.
        calibration: Takes raw currents to unit noise.
        columns: The channels in order, by name or counted from 0. By default, all but the time.
            A complex column is two currents, I and Q. For time tags, the detectors to keep.
        time_column: The column or variable of times, which must be even and may replace `dt`.
            One that is headed "time" or "t" is checked unasked, unless this is `False`.
        time_unit: The file's unit of time, in that of the model.
        start: The time at which the record begins: 0 by default, whatever the time column says.
        duration: Of time tags. By default, that in a PTU header, or else until the last click.
        variable: The array to read, or several to set side by side, if the file has a choice.
        axes: What each axis is: "trials", "bins" or "channels". By default, in this order.
        gaps: Take a bin with NaN or an empty cell as unobserved, and not as a fault.
        rebin: Merge this many bins into one, and drop what is left at the end.
        skip_rows: Lines of text to ignore, for a heading that looks like numbers.
        decimal: "." or ",", for text that does not show which.
        encoding: Of text. By default UTF-8.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "scope.csv")
    ...     _ = path.write_text("Run 7\\ntime;signal\\n0;1,5\\n0,5;-3\\n")
    ...     record = read_record(path, time_column="time", values="samples")
    >>> record.dt, record.increments.ravel().tolist()
    (0.5, [0.75, -1.5])
    """
    options = Options(**{name: x for name, x in locals().items() if name != "path"})
    with opened(path, options) as contents:
        if is_tagged(contents, options):
            tags = _tags(contents, options)
            return tags if dt is None else tags.bin(dt)
        binned = _binned(contents, options, whole=True)
        (record,) = binned.records(binned.dt(), None)
        return record.rebin(rebin, drop_remainder=True) if rebin else record


def read_array(path: str | os.PathLike, **options: Any) -> np.ndarray:
    """The raw values of a table, as `(..., bins, channels)`: a reference, or labelled shots.

    It takes the options of `read_record` that say where the values are. Complex ones stay so.
    A time column is checked, against `dt` if that is given.
    """
    chosen = Options(**options)
    chosen.refuse("raw values", "values", "calibration", "start", "duration", "rebin")
    with opened(path, chosen) as contents:
        if not isinstance(contents, Table):
            raise ValueError("It holds a record and no raw values: use `read_record`.")
        channels = Channels(contents, chosen, whole=True)
        if chosen.dt is None:
            channels.time_step()
        else:
            channels.dt()
        return next(channels.values())


class Pieces:
    """The consecutive pieces of a record in a file, which each iteration reads anew.

    Attributes:
        size: The number of values in the file, which for text is an estimate.
        bins: Those of all pieces together, or `None` for text, whose length is not known.
    """

    def __init__(self, path: str | os.PathLike, bins: int | None, options: Options) -> None:
        self.path, self._options = Path(path).absolute(), options
        with opened(path, options) as contents:
            if is_tagged(contents, options):
                raise ValueError("Time tags are read whole: use `read_record`, and then `window`.")
            binned = _binned(contents, options, whole=False)
        factor, self.size = options.rebin or 1, binned.bins * binned.width
        self.bins = None if binned.estimated else binned.bins // factor
        self._piece = factor * (bins or max(_PIECE // (binned.width * factor), 1))
        check_size(min(self._piece, binned.bins) * binned.width, "Ask for fewer `bins`.")

    @property
    def dt(self) -> float:
        return self._file_dt * (self._options.rebin or 1)

    @functools.cached_property
    def _file_dt(self) -> float:
        with opened(self.path, self._options) as contents:
            return _binned(contents, self._options, whole=False).dt()

    def __iter__(self) -> Iterator[Record]:
        dt, factor = self._file_dt, self._options.rebin
        with opened(self.path, self._options) as contents:
            records = _binned(contents, self._options, whole=False).records(dt, self._piece)
            for k, record in enumerate(records):
                if not factor:
                    yield record
                elif record.bins >= factor or not k:
                    yield record.rebin(factor, drop_remainder=True)


def read_pieces(path: str | os.PathLike, *, bins: int | None = None, **options: Any) -> Pieces:
    """A record that need not fit in memory, as consecutive `Record`s of `bins` bins each.

    It takes the options of `read_record`. By default, a piece holds about four million values.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.save(f"{folder}/counts.npy", [0, 1, 0, 0, 2])
    ...     pieces = read_pieces(f"{folder}/counts.npy", bins=2, dt=0.5, kinds="counts")
    ...     [(piece.start, piece.bins) for piece in pieces]
    [(0.0, 2), (1.0, 2), (2.0, 1)]
    """
    return Pieces(path, None if bins is None else python_integer(bins, "bins"), Options(**options))


def _binned(contents: Any, options: Options, *, whole: bool) -> Binned:
    if isinstance(contents, Table):
        return Channels(contents, options, whole=whole).binned()
    return native_binned(contents, options)


def _tags(contents: Contents, options: Options) -> TimeTags:
    options.refuse("time tags", "calibration", "gaps", "rebin")
    if options.values != "tags":
        options.refuse("time tags", "values")
    if options.kinds not in (None, "counts") and set(options.kinds) != {"counts"}:
        raise ValueError("It holds time tags, but currents or outcomes are wanted.")
    if isinstance(contents, Table):
        return table_tags(contents, options)
    return (
        ptu_tags(contents, options)
        if isinstance(contents, Path)
        else native_tags(contents, options)
    )
