"""Delimited text, a block of lines at a time."""

import cmath
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qhtjax.records.files.arrays import Variable, array_table, is_wide
from qhtjax.records.files.cells import COMMENT, EMPTY, MISSING, SKIPPED, number, split
from qhtjax.records.files.dialect import Dialect, survey
from qhtjax.records.files.options import Options
from qhtjax.records.files.suspects import check_ending
from qhtjax.records.files.table import Block, Table, check_size
from qhtjax.records.files.timing import time_column

LONGEST_LINE = 2**27  # characters
_BLOCK = 2**20  # characters
_SURVEYED = 2000  # lines
_EXACT = 2**53  # whole numbers from here on lose digits as floats


def text_table(path: Path, options: Options) -> Table:
    options.refuse("a text file", "variable")
    blocked = _lines(path, options.encoding, options.skip_rows or 0)
    numbered = (x for first, lines in blocked for x in enumerate(lines, first))
    head, size = [], 0
    for line in itertools.islice((x for x in numbered if x[1].strip()), _SURVEYED):
        head.append(line)
        if (size := size + len(line[1]) + 1) > _BLOCK:
            break
    dialect = survey(head, options)
    bins = math.ceil(dialect.rows * max(1, path.stat().st_size / size))

    def blocks(columns: list[int], _: int) -> Iterator[Block]:
        for array in _arrays(path, options, dialect, columns, empty_gaps):
            pairs = zip(columns, array.T, strict=True)
            yield [x.astype(complex) if k in dialect.paired else x.real for k, x in pairs]

    table = Table(dialect.labels, blocks, bins, (), dialect.notes, dialect.doubt, estimated=True)
    plain = not options.axes and not is_wide(dialect.rows, dialect.width, options)
    if plain or options.axes == ["bins", "channels"]:
        empty_gaps = options.gaps and not dialect.spaced and time_column(table, options) is None
        return table
    check_size(bins * dialect.width, "Text streams only with a bin in each row.")
    return _turned_table(path, options, dialect)


def _turned_table(path: Path, options: Options, dialect: Dialect) -> Table:
    """A table whose rows need not be bins, and may start with their names."""
    first = next(k for k in itertools.count() if k not in dialect.notes)
    array = np.concatenate([*_arrays(path, options, dialect, list(range(first, dialect.width)))])
    table = array_table(Variable.of(array), options)
    if not first or table.batch_shape or len(table.labels) != len(array):
        return table
    lines = (x for _, lines in _body(path, options, dialect) for x in lines if not SKIPPED.match(x))
    return table._replace(labels=[(split(x[:1000], dialect.delimiter)[0],) for x in lines])


def _arrays(
    path: Path, options: Options, dialect: Dialect, columns: list[int], empty_gaps: bool = False
) -> Iterator[np.ndarray]:
    """With `empty_gaps`, a row of empty cells between bins is one too."""
    for first, lines in _body(path, options, dialect):
        array = _quickly(lines, columns, dialect, options)
        if array is None or (empty_gaps and len(array) < len(lines)):
            array = _carefully(first, lines, columns, dialect, options, empty_gaps)
        if len(array):
            yield array


def _body(path: Path, options: Options, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Blocks of lines, from the first bin to the last."""
    first = dialect.first_line
    held: list[str] = []
    for _, lines in _lines(path, options.encoding, first - 1):
        stop = len(lines)
        while stop and SKIPPED.match(lines[stop - 1]):
            stop -= 1
        if stop:
            yield first, held + lines[:stop]
            first, held = first + len(held) + stop, []
        held += lines[stop:]


def _lines(path: Path, encoding: str | None, skip: int) -> Iterator[tuple[int, list[str]]]:
    """Blocks of whole lines, each with the number of its first."""
    first = 1
    try:
        with path.open(encoding=encoding or "utf-8-sig") as file:
            while text := file.read(_BLOCK):
                if "\0" in text:
                    raise UnicodeError
                text += file.readline(LONGEST_LINE)
                if len(text) >= _BLOCK + LONGEST_LINE:
                    raise ValueError(f"A line is over the limit of {LONGEST_LINE:,} characters.")
                lines = text.replace("−", "-").removesuffix("\n").split("\n")
                skipped = max(skip + 1 - first, 0)
                if not text.endswith("\n"):
                    check_ending(lines[skipped:][-30:], first + len(lines) - 1)
                yield first + skipped, lines[skipped:]
                first += len(lines)
    except LookupError:
        raise ValueError(f"`encoding` {encoding!r} is not a known encoding of text.") from None
    except UnicodeError:
        raise ValueError(
            f"This is not {encoding or 'UTF-8'} text. Give its `encoding`, such as cp1252 "
            "or utf-16, or save it as UTF-8 CSV. Binary files must be named .npy, .npz, .h5, .mat "
            "or .ptu."
        ) from None


def _quickly(
    lines: list[str], columns: list[int], dialect: Dialect, options: Options
) -> np.ndarray | None:
    """NumPy's parser, for a block that holds nothing but a rectangle of real numbers."""
    if dialect.decimal == ",":
        text = "\n".join(lines)
        if dialect.delimiter == "," or "." in text:
            return None
        lines = text.replace(",", ".").split("\n")
    if dialect.paired or not any(map(str.strip, lines)):
        return None
    delimiter = None if dialect.delimiter == " " else dialect.delimiter
    load = functools.partial(np.loadtxt, delimiter=delimiter, comments=None, quotechar='"', ndmin=2)
    with contextlib.suppress(ValueError):
        if (array := load(lines)).shape[1] != dialect.width:
            return None
        array = array[:, columns]
        if options.values == "tags" and (array == array.round()).all():
            if abs(array).max() < _EXACT:
                return array.astype(np.int64)
            return load(lines, usecols=columns, converters=int, dtype=np.int64)
        if options.gaps or np.isfinite(array).all():
            return array
    return None


def _carefully(
    first: int,
    lines: list[str],
    columns: list[int],
    dialect: Dialect,
    options: Options,
    empty_gaps: bool,
) -> np.ndarray:
    """Cell by cell, so that a fault is named with its line."""
    rows, width = [], dialect.width
    for line, text in enumerate(lines, first):
        cells = split(text, dialect.delimiter)
        if empty := EMPTY.match(text):
            cells = cells or [""]
        if COMMENT.match(text) or (empty and not (empty_gaps and len(cells) >= width)):
            continue
        if len(cells) < width or any(cells[width:]):
            raise ValueError(
                f"Line {line}, {text[:60]!r}, has {len(cells)} cell(s), but line "
                f"{dialect.first_line} has {width}. Repair it, or check `decimal` and `skip_rows`."
            )
        rows.append([_value(cells[k], k, line, dialect, options) for k in columns])
    return np.array(rows)


def _value(
    cell: str, column: int, line: int, dialect: Dialect, options: Options
) -> float | complex:
    if options.values == "tags" and cell.isdecimal() and len(cell) < 20 and int(cell) < 2**63:
        return int(cell)
    value = number(cell, dialect.decimal)
    if isinstance(value, complex) and column not in dialect.paired:
        value = None
    if value is not None and cmath.isfinite(value):
        return value
    missing = MISSING.fullmatch(cell) or (value is not None and cmath.isnan(value))
    if missing and options.gaps:
        return math.nan
    fix = "read it as a gap with `gaps`" if missing else "check `columns` and `skip_rows`"
    raise ValueError(
        f"Line {line}, column {column}: {cell[:40]!r} is not a plain finite number with the "
        f'`decimal` mark "{dialect.decimal}". Repair it, or {fix}.'
    )
