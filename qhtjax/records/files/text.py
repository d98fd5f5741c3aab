"""Delimited text, a block of lines at a time."""

import cmath
import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qhtjax.records.files.arrays import Variable, array_table, is_wide
from qhtjax.records.files.dialect import MISSING, SKIPPED, Dialect, number, split, survey
from qhtjax.records.files.options import Options
from qhtjax.records.files.table import Block, Table, check_size

LONGEST_LINE = 2**27  # characters
_BLOCK = 2**20  # characters
_SURVEYED = 2000  # lines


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
        for array in _arrays(path, options, dialect, columns):
            pairs = zip(columns, array.T, strict=True)
            yield [x.astype(complex) if k in dialect.paired else x.real for k, x in pairs]

    plain = not options.axes and not is_wide(dialect.rows, dialect.width, options)
    if plain or options.axes == ["bins", "channels"]:
        return Table(dialect.labels, blocks, bins, (), dialect.notes, dialect.doubt, estimated=True)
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
    path: Path, options: Options, dialect: Dialect, columns: list[int]
) -> Iterator[np.ndarray]:
    for first, lines in _body(path, options, dialect):
        array = _quickly(lines, columns, dialect, options.gaps)
        if array is None:
            array = _carefully(first, lines, columns, dialect, options.gaps)
        if len(array):
            yield array


def _body(path: Path, options: Options, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    return _lines(path, options.encoding, dialect.first_line - 1)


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
    lines: list[str], columns: list[int], dialect: Dialect, gaps: bool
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
    with contextlib.suppress(ValueError):
        array = np.loadtxt(lines, delimiter=delimiter, comments=None, quotechar='"', ndmin=2)
        if array.shape[1] == dialect.width and (gaps or np.isfinite(array[:, columns]).all()):
            return array[:, columns]
    return None


def _carefully(
    first: int, lines: list[str], columns: list[int], dialect: Dialect, gaps: bool
) -> np.ndarray:
    """Cell by cell, so that a fault is named with its line."""
    rows, width = [], dialect.width
    for line, text in enumerate(lines, first):
        if SKIPPED.match(text):
            continue
        cells = split(text, dialect.delimiter)
        if len(cells) < width or any(cells[width:]):
            raise ValueError(
                f"Line {line}, {text[:60]!r}, has {len(cells)} cell(s), but line "
                f"{dialect.first_line} has {width}. Repair it, or check `decimal` and `skip_rows`."
            )
        rows.append([_value(cells[k], k, line, dialect, gaps) for k in columns])
    return np.array(rows)


def _value(cell: str, column: int, line: int, dialect: Dialect, gaps: bool) -> float | complex:
    value = number(cell, dialect.decimal)
    if isinstance(value, complex) and column not in dialect.paired:
        value = None
    if value is not None and cmath.isfinite(value):
        return value
    missing = MISSING.fullmatch(cell) or (value is not None and cmath.isnan(value))
    if missing and gaps:
        return math.nan
    fix = "read it as a gap with `gaps`" if missing else "check `columns` and `skip_rows`"
    raise ValueError(
        f"Line {line}, column {column}: {cell[:40]!r} is not a plain finite number with the "
        f'`decimal` mark "{dialect.decimal}". Repair it, or {fix}.'
    )
