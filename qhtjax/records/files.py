"""Reading a record from a CSV or NumPy file."""

import csv
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qhtjax.records.record import LARGEST_OUTLIER, Record, bin_width

LARGEST_FILE = 2**30  # bytes
_LONGEST_LINE = 100_000  # characters; the csv module takes no longer cell

_BLANK_OR_COMMENT = re.compile(r"[\s,;]*$|\s*#(?![A-Z/0]+[!?]|N/A)")  # #DIV/0! is no comment
_DATA = re.compile(r'[\s",;]*[-+]?(\.?\d[\d.,]*(e[-+]?\d+)?|nan|inf)"?([\s,;]|$)', re.IGNORECASE)
_MISSING = re.compile(r"|n/?a|null|none|[-?]+|#.*", re.IGNORECASE)


def read_record(
    path: str | os.PathLike,
    *,
    dt: float | None = None,
    kinds: str | Sequence[str],
    values: str | None = None,
    columns: Sequence[int] | None = None,
) -> Record:
    """Read a table with one row for each bin and one column for each channel.

    A `.npy` file holds an array of shape `(bins,)` or `(..., bins, channels)`. Any other file is
    UTF-8 text, separated by commas, semicolons, tabs or spaces, and may start with rows of text.

    Args:
        kinds: "current" or "counts", for all columns or for each, as in `model.channel_kinds`.
            Or "outcomes" for the one column of a `DiscreteModel`, which needs no `dt`.
        values: "increments" if the currents are `dY`, or "samples" if they are `dY/dt`. It may be
            left out for increments whose noise shows that they are.
        columns: The columns to use, in order and counted from 0. By default, all.
    """
    listed = [kinds] if isinstance(kinds, str) else list(kinds or ())
    stepwise = listed == ["outcomes"]
    if not stepwise and (not listed or not set(listed) <= {"current", "counts"}):
        raise ValueError(
            f'`kinds` must be "current", "counts", a list of them or "outcomes", not {kinds!r}.'
        )
    path, dt = Path(path), bin_width(dt, stepwise=stepwise)
    if values not in (None, "increments", "samples"):
        raise ValueError(f'`values` must be "increments" or "samples", not {values!r}.')
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(
            f"{path} is larger than the limit of 1 GiB. Split it and use `qht.stream`."
        )
    table = (_read_npy if path.suffix.lower() == ".npy" else _read_text)(path, columns)
    kinds = [kinds] * table.shape[-1] if isinstance(kinds, str) and not stepwise else listed
    if table.shape[-1] != len(kinds):
        raise ValueError(
            f"{path} gives {table.shape[-1]} column(s) for {len(kinds)} channel(s). It needs one "
            "bin in each row, and decimal points, not commas. If it has more, choose `columns`."
        )
    is_current = np.array(kinds) == "current"
    currents, counts = table[..., is_current], table[..., ~is_current]
    increments = currents * dt if values == "samples" else currents
    _require(
        abs(increments) <= LARGEST_OUTLIER * dt**0.5, currents, path, "a current in unit noise"
    )
    whole = (counts >= 0) & (counts < 2**31) & (counts == np.round(counts))
    _require(whole, counts, path, "an outcome, counted from 0" if stepwise else "a count")
    if stepwise:
        return Record(dt=dt, outcomes=counts.astype(np.int32))
    if values is None and currents.size:
        _check_increments(currents, dt, path)
    return Record(
        dt=dt,
        increments=increments if increments.size else None,
        counts=counts.astype(np.int32) if counts.size else None,
    )


def _check_increments(currents: np.ndarray, dt: float, path: Path) -> None:
    """Unit noise gives increments the variance dt, and samples 1/dt."""
    steps = np.diff(currents, axis=-2).reshape(-1, currents.shape[-1])
    variances = (steps**2).sum(0) / (2 * max(len(steps), 1))

    def near(expected: float) -> np.ndarray:
        return (expected / 3 < variances) & (variances < 3 * expected)

    if not near(dt).all() or (near(1 / dt).any() and dt != 1):
        raise ValueError(
            f"{path}: set `values` to increments (dY over each bin) or samples (dY/dt). The noise "
            f"variance is about {variances.mean():.2g}; in unit noise, increments would have "
            f"{dt:.2g} and samples {1 / dt:.2g}. If neither fits, check `dt` and the gain."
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


def _read_npy(path: Path, columns: Sequence[int] | None) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # never unpickles; checks the length
    except (ValueError, EOFError, SyntaxError) as error:
        raise ValueError(f"{path} is not a whole NumPy array of numbers: {error}") from error
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise ValueError(
            f"{path} must hold real numbers with the shape (..., bins, channels), not "
            f"{array.dtype} with the shape {array.shape}."
        )
    table = array[:, None] if array.ndim == 1 else array
    if columns is not None:
        table = table[..., _checked(columns, table.shape[-1], path)]
    return np.array(table, float)


def _read_text(path: Path, columns: Sequence[int] | None) -> np.ndarray:
    try:
        lines = path.read_text(encoding="utf-8-sig").replace("−", "-").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8 CSV or as .npy.") from error
    filled = [(n, line) for n, line in enumerate(lines, 1) if not _BLANK_OR_COMMENT.match(line)]
    start = next((i for i, (_, line) in enumerate(filled) if _DATA.match(line)), None)
    if start is None:
        raise ValueError(f"{path} holds no row that starts with a number.")
    delimiter = next((mark for mark in ";\t," if mark in filled[start][1]), " ")

    def split(line: str) -> list[str]:
        plain = line.rstrip(f" {delimiter}").lstrip(" ")
        if '"' in plain or delimiter == " ":
            return next(
                csv.reader([plain[:_LONGEST_LINE]], delimiter=delimiter, skipinitialspace=True)
            )
        return plain.split(delimiter)

    if start and _is_damaged_data([split(line) for _, line in filled[:start]], columns):
        number, line = filled[start - 1]
        raise ValueError(
            f"{path}, line {number}: {line[:60]!r} could be a header or a damaged first bin. "
            'Repair it, or start it with "# " to skip it.'
        )
    width = len(split(filled[start][1]))
    chosen = range(width) if columns is None else _checked(columns, width, path)
    table = np.empty((len(filled) - start, len(chosen)))
    for row, (number, line) in enumerate(filled[start:]):
        cells = split(line)
        if len(cells) != width:
            raise ValueError(
                f"{path}, line {number}: {line[:60]!r} has {len(cells)} cell(s), but the first row "
                f"of numbers has {width}."
            )
        try:
            table[row] = [float(cells[column]) for column in chosen]
        except ValueError:
            raise ValueError(
                f"{path}, line {number}: {line[:60]!r} holds something other than plain numbers "
                "with decimal points. Repair it, or leave the rest out with `columns`."
            ) from None
    return table


def _is_damaged_data(preamble: list[list[str]], columns: Sequence[int] | None) -> bool:
    """Whether the last row before the numbers is a bin with a bad cell rather than a header."""
    last = [cell.strip() for cell in preamble[-1]]
    used = [cell for column, cell in enumerate(last) if columns is None or column in columns]
    if any(map(_DATA.fullmatch, last)) or (used and all(map(_MISSING.fullmatch, used))):
        return True
    after_header = len(preamble) > 1 and len(preamble[-2]) == len(last)
    return after_header and any(_DATA.fullmatch(word) for cell in last for word in cell.split())
