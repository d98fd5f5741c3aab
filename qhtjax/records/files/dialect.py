"""How a text file is laid out, judged from its first lines."""

import collections
import csv
import re
from typing import NamedTuple

from qhtjax.records.files.options import Options

Line = tuple[int, str]  # with its number

SKIPPED = re.compile(
    r"""(""[,;\t])*[\s,;]*$  # an empty row
    | [-=_*`]{3}[-=_*`\s,;]*$  # a rule
    | \s*\#(?![A-Z/0]+[!?]|N/A)  # a comment, which a spreadsheet's error is not
    """,
    re.VERBOSE,
)
MISSING = re.compile(r"|n/?a|null|none|[-?]+|#[A-Z/0]+[!?]?", re.IGNORECASE)

_COMMA_NUMBER = re.compile(r"[-+]?(\d+(,\d+)?|,\d+)(e[-+]?\d+)?", re.IGNORECASE)


class Dialect(NamedTuple):
    delimiter: str
    decimal: str
    first_line: int
    width: int
    rows: int  # among the lines that were surveyed
    labels: list[tuple[str, ...]]
    notes: frozenset[int]
    paired: frozenset[int]  # the complex columns
    doubt: str


def split(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split() if delimiter == " " else [x.strip() for x in line.split(delimiter)]
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a quote that never ends
        cells = [line]
    return [cell.strip() for cell in cells]


def number(cell: str, decimal: str = ".") -> float | complex | None:
    """The value of a cell. Complex numbers are as NumPy and MATLAB write them."""
    if decimal == ",":
        cell = "" if "." in cell else cell.replace(",", ".")
    try:
        if cell.endswith(("i", "j", "j)")) and any(map(str.isdigit, cell)):
            return complex(cell.replace("i", "j"))
        return None if "_" in cell else float(cell)
    except ValueError:
        return None


def survey(lines: list[Line], options: Options) -> Dialect:
    """The usual form of the last lines is that of the bins, and what precedes it is a heading."""
    filled = [(n, line) for n, line in lines if not SKIPPED.match(line)]
    delimiter, words = _usual_form([line for _, line in filled[-30:]], options.decimal)
    rows = [(n, split(line, delimiter)) for n, line in filled]
    start = next(k for k, (_, cells) in enumerate(rows) if _has_form(cells, words, options.gaps))
    # An empty column at the end counts if a header names it.
    above, width = rows[start - 1][1] if start else [], len(words)
    if len(above) == len(rows[start][1]) and _is_header(above, len(above)):
        width = max(width, len(_trimmed(above)))
    rows = [(n, _trimmed(cells, width)) for n, cells in rows]
    heading, body = rows[:start], rows[start:]
    first_line = body[0][0]
    _check_heading(heading, first_line, width)
    if options.skip_rows is None:
        _check_not_numbered(body)
    comments = [(n, split(x.lstrip("# \t"), delimiter)) for n, x in lines if n == first_line - 1]
    headers = [cells for _, cells in heading[-3:] or comments if _is_header(cells, width)]
    headers = [[" ".join(cells)] for cells in headers] if width == 1 else headers
    labels = [tuple(cells[k] for cells in headers if cells[k]) for k in range(width)]
    columns = list(zip(*(cells for _, cells in body if len(cells) == width), strict=True))
    notes = frozenset(k for k, cells in enumerate(columns) if _is_note(cells, bool(labels[k])))
    decimal = options.decimal or _decimal_mark(body, delimiter)
    paired = frozenset(
        k for k, x in enumerate(columns) if any(isinstance(number(y, decimal), complex) for y in x)
    )
    doubt = ""
    pairs = delimiter == "," and width == 2 and not headers and not options.decimal
    if pairs and all(_COMMA_NUMBER.fullmatch(x.strip()) for _, x in filled[start:]):
        doubt = (
            f"Line {first_line}, {filled[start][1]!r}, may be one number with a decimal comma, or "
            'two whole numbers. Set `decimal` to "," or ".".'
        )
    return Dialect(delimiter, decimal, first_line, width, len(body), labels, notes, paired, doubt)


def _usual_form(lines: list[str], decimal: str | None) -> tuple[str, tuple[bool, ...]]:
    """The delimiter, and which cells are words."""
    votes: dict[tuple[str, tuple[bool, ...]], float] = collections.defaultdict(float)
    for line in lines:
        delimiter = _delimiter(line, decimal)
        cells = _trimmed(split(line, delimiter))
        if any(map(_is_figure, cells)):
            words = tuple(map(_is_word, cells))
            # Lines of metadata are half words, and a line that was cut off is short.
            votes[delimiter, words] += (1 - sum(words) / len(words)) ** 2 + len(words) * 1e-9
    if not votes:
        raise ValueError("It holds no row of numbers.")
    return max(votes, key=votes.__getitem__)


def _delimiter(line: str, decimal: str | None) -> str:
    bare = re.sub(r'"[^"]*"', "x", line).strip()
    delimiter = next((mark for mark in ";\t," if mark in bare), " ")
    if delimiter == "," and '"' not in line and decimal != ".":
        cells = bare.split()
        if decimal == "," or (len(cells) > 1 and all(map(_COMMA_NUMBER.fullmatch, cells))):
            return " "
    return delimiter


def _trimmed(cells: list[str], least: int = 0) -> list[str]:
    """Without the empty cells that spreadsheets add at the end."""
    stop = len(cells)
    while stop > least and not cells[stop - 1]:
        stop -= 1
    return cells[:stop]


def _is_word(cell: str) -> bool:
    if number(cell.replace(",", ".")) is not None or MISSING.fullmatch(cell):
        return False
    return any(map(str.isalpha, cell))


def _is_figure(cell: str) -> bool:
    """A number, however it is spelled, or a date."""
    return not _is_word(cell) and not MISSING.fullmatch(cell) and any(map(str.isalnum, cell))


def _has_form(cells: list[str], words: tuple[bool, ...], gaps: bool) -> bool:
    cells = _trimmed(cells, len(words))
    if set(cells) == {"-"} and not gaps:  # a row of units
        return False
    return len(cells) == len(words) and not any(
        _is_word(cell) for cell, word in zip(cells, words, strict=True) if not word
    )


def _is_header(cells: list[str], width: int) -> bool:
    return width in (1, len(cells)) and not any(map(_is_figure, cells))


def _is_note(cells: tuple[str, ...], named: bool) -> bool:
    filled = [cell for cell in cells if cell]
    return all(x[0].isalpha() and _is_word(x) for x in filled) if filled else not named


def _check_heading(heading: list[tuple[int, list[str]]], first_line: int, width: int) -> None:
    """Only what cannot be a damaged bin is skipped: those after the last header are suspects."""
    for k, (line, cells) in reversed(list(enumerate(heading))):
        if _is_header(cells, width):
            return
        adjoins, fits = line == first_line - 1, len(cells) == width
        headed = k > 0 and _is_header(heading[k - 1][1], width)
        numeric = any(map(_is_figure, cells))
        if not any(map(_is_word, cells)) or (numeric and adjoins + fits + headed > 1):
            raise ValueError(
                f"Line {line}, {' '.join(cells)[:60]!r}, could be a heading or a damaged bin. "
                f"Repair it, or set `skip_rows` to {first_line - 1}."
            )


def _check_not_numbered(body: list[tuple[int, list[str]]]) -> None:
    """Data frames name their columns 0, 1, ..., which looks like a bin."""
    (line, first), rest = body[0], [cells for _, cells in body[1:30]]
    indexed = not first[0]
    names = first[indexed:]
    if not names or names != list(map(str, range(len(names)))):
        return
    if indexed or (rest and not any(x.lstrip("-").isdigit() for cells in rest for x in cells)):
        raise ValueError(
            f"Line {line} could number the columns, or be a bin. Set `skip_rows` to {line} to skip "
            f"it, or to {line - 1} to keep it."
        )


def _decimal_mark(body: list[tuple[int, list[str]]], delimiter: str) -> str:
    """A comma if the numbers have commas, unless every one of them may mark thousands."""
    for mark in ",." if delimiter == ";" else ",":
        marked = [
            (line, cell)
            for line, cells in body
            for cell in cells
            if mark in cell and number(cell, mark) is not None
        ]
        if marked and all(re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", x) for _, x in marked):
            raise ValueError(
                f"Line {marked[0][0]}: in {marked[0][1]!r}, {mark!r} may mark decimals or "
                f'thousands. Set `decimal` to "{mark}", or save the file without thousands marks.'
            )
        if marked:
            return mark
    return "."
