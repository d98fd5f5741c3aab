"""Reading a record from a CSV or NumPy file."""

import csv
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qhtjax.records.record import LARGEST_OUTLIER, Record
from qhtjax.status import python_number

LARGEST_FILE = 2**32  # bytes


def read_record(
    path: str | os.PathLike,
    *,
    dt: float,
    currents: int = 0,
    counters: int = 0,
    values: str | None = None,
    columns: Sequence[int] | None = None,
) -> Record:
    """Read a table with one row for each bin: first the currents, then the counts.

    A `.npy` file holds an array of shape `(bins,)` or `(..., bins, channels)`. Any other file is
    UTF-8 text, separated by commas, semicolons, tabs or spaces, and may start with text rows.

    Args:
        currents: How many channels are currents.
        counters: How many channels are counts.
        values: For currents, "increments" if they are `dY` or "samples" if they are `dY/dt`.
        columns: The columns to use, in order and counted from 0. By default, all.
    """
    path, dt = Path(path), python_number(dt, "dt")
    if currents + counters < 1:
        raise ValueError("Say what the file holds, with `currents`, `counters` or both.")
    if currents and values not in ("increments", "samples"):
        raise ValueError(
            "Say whether the currents' `values` are increments (dY, integrated over each bin) or "
            "samples (dY/dt, averaged over each bin)."
        )
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(
            f"{path} is larger than the limit of 4 GiB. Split it and use `qht.stream`."
        )
    table = _read_npy(path) if path.suffix.lower() == ".npy" else _read_text(path, columns)
    width = table.shape[-1]
    if columns is not None and path.suffix.lower() == ".npy":
        table = table[..., _checked(columns, width, path)]
    if table.shape[-1] != currents + counters:
        raise ValueError(
            f"{path} gives {table.shape[-1]} column(s), but there are {currents} current(s) and "
            f"{counters} counter(s). Put one bin in each row, and choose among the `columns`."
        )
    increments = table[..., :currents] * (dt if values == "samples" else 1.0)
    counts = table[..., currents:]
    _require(
        abs(increments) <= LARGEST_OUTLIER * dt**0.5, increments, path, "a current in unit noise"
    )
    _require(
        (counts >= 0) & (counts < 2**31) & (counts == np.round(counts)), counts, path, "a count"
    )
    return Record(
        dt=dt,
        increments=increments if currents else None,
        counts=counts.astype(np.int32) if counters else None,
    )


def _require(valid: np.ndarray, values: np.ndarray, path: Path, expected: str) -> None:
    if not valid.all():
        position = np.unravel_index(valid.argmin(), valid.shape)
        raise ValueError(
            f"{path}: bin {position[-2] + 1} holds {values[position]:g}, which is not {expected}."
        )


def _checked(columns: Sequence[int], width: int, path: Path) -> list[int]:
    if not all(0 <= column < width for column in columns):
        raise ValueError(f"{path} has the columns 0 to {width - 1}, so {list(columns)} do not fit.")
    return list(columns)


def _read_npy(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # never unpickles; checks the length
    except (ValueError, EOFError, SyntaxError) as error:
        raise ValueError(f"{path} is not a whole NumPy array of numbers: {error}") from error
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise ValueError(
            f"{path} must hold real numbers with the shape (..., bins, channels), not "
            f"{array.dtype} with the shape {array.shape}."
        )
    return np.array(array[:, None] if array.ndim == 1 else array, float)


def _read_text(path: Path, columns: Sequence[int] | None) -> np.ndarray:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8 CSV or as .npy.") from error
    numbered = [(n, line) for n, line in enumerate(lines, 1) if line.strip(' \t,;"\xa0')]
    body = list(itertools.dropwhile(lambda item: not _starts_with_number(item[1]), numbered))
    if not body:
        raise ValueError(f"{path} holds no row that starts with a number.")
    delimiter = next((mark for mark in ";\t," if mark in body[0][1]), " ")
    rows = csv.reader(
        (line.strip(" ") for _, line in body), delimiter=delimiter, skipinitialspace=True
    )
    table: list[float] = []
    width = None
    for (number, line), cells in zip(body, rows, strict=False):
        while not cells[-1].strip():
            cells.pop()
        if width is None:
            width = len(cells)
            chosen = range(width) if columns is None else _checked(columns, width, path)
        try:
            if len(cells) != width:
                raise ValueError
            table += [float(cells[column]) for column in chosen]
        except ValueError:
            raise ValueError(
                f"{path}, line {number}: expected {width} number(s) with decimal points, but found "
                f"{line[:60]!r}."
            ) from None
    return np.array(table).reshape(len(body), -1)


def _starts_with_number(line: str) -> bool:
    """Whether a row is data and not a title or a header. NaN and a missing first cell count."""
    return bool(
        re.match(r'[\s",;]*[-+−]?(\.?\d[\d.,]*(e[-+]?\d+)?|nan|inf)"?([\s,;]|$)', line, re.I)
    )
