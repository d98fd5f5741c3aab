"""How a text file is laid out, judged from its first lines."""

import collections
import itertools
import re
from typing import NamedTuple

from qhtjax.records.files import suspects
from qhtjax.records.files.cells import (
    SKIPPED,
    Line,
    Row,
    is_figure,
    is_header,
    is_word,
    number,
    split,
    trimmed,
)
from qhtjax.records.files.options import Options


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
    spaced: bool  # whether an empty line follows every row


def survey(lines: list[Line], options: Options) -> Dialect:
    """The usual form of the last lines is that of the bins, and what precedes it is a heading."""
    filled = [(n, line) for n, line in lines if not SKIPPED.match(line)]
    delimiter, words = _usual_form([line for _, line in filled[-30:]], options.decimal)
    rows = [(n, split(line, delimiter)) for n, line in filled]
    start = next(k for k, (_, cells) in enumerate(rows) if _has_form(cells, words, options.gaps))
    # An empty column at the end counts if a header names it.
    above, width = rows[start - 1][1] if start else [], len(words)
    if len(above) == len(rows[start][1]) and is_header(above, len(above)):
        width = max(width, len(trimmed(above)))
    rows = [(n, trimmed(cells, width)) for n, cells in rows]
    heading, body = rows[:start], rows[start:]
    first_line = body[0][0]
    suspects.check_heading(heading, first_line, width)
    decimal = options.decimal or _decimal_mark(body, delimiter)
    if options.skip_rows is None and options.values != "tags":
        suspects.check_first_row(body, decimal)
    comments = [(n, split(x.lstrip("# \t"), delimiter)) for n, x in lines if n == first_line - 1]
    headers = [cells for _, cells in heading[-3:] or comments if is_header(cells, width)]
    headers = [[" ".join(cells)] for cells in headers] if width == 1 else headers
    labels = [tuple(cells[k] for cells in headers if cells[k]) for k in range(width)]
    columns = list(zip(*(cells for _, cells in body if len(cells) == width), strict=True))
    notes = frozenset(k for k, cells in enumerate(columns) if _is_note(cells, bool(labels[k])))
    paired = frozenset(
        k for k, x in enumerate(columns) if any(isinstance(number(y, decimal), complex) for y in x)
    )
    if delimiter == "," and not options.decimal and options.values != "tags":
        suspects.check_not_split(body)
    doubt = ""
    pairs = delimiter == "," and width == 2 and not headers and not options.decimal
    if pairs and all(suspects.COMMA_NUMBER.fullmatch(x.strip()) for _, x in filled[start:]):
        doubt = (
            f"Line {first_line}, {filled[start][1]!r}, may be one number with a decimal comma, or "
            'two whole numbers. Set `decimal` to "," or ".".'
        )
    spaced = len(body) > 2 and all(a[0] + 1 < b[0] for a, b in itertools.pairwise(body))
    return Dialect(
        delimiter, decimal, first_line, width, len(body), labels, notes, paired, doubt, spaced
    )


def _usual_form(lines: list[str], decimal: str | None) -> tuple[str, tuple[bool, ...]]:
    """The delimiter, and which cells are words."""
    votes: dict[tuple[str, tuple[bool, ...]], float] = collections.defaultdict(float)
    for line in lines:
        delimiter = _delimiter(line, decimal)
        cells = trimmed(split(line, delimiter))
        if any(map(is_figure, cells)):
            words = tuple(map(is_word, cells))
            # Lines of metadata are half words, and a line that was cut off is short.
            votes[delimiter, words] += (1 - sum(words) / len(words)) ** 2 + len(words) * 1e-9
    if not votes:
        raise ValueError("It holds no row of numbers.")
    delimiter, words = max(votes, key=votes.__getitem__)
    # Some scopes put names and values beside the first bins, in columns that are empty below.
    columns = zip(*(split(line, delimiter) for line in lines), strict=False)
    empty = len(list(itertools.takewhile(lambda cells: not any(cells), columns)))
    if min(empty, len(words) - empty) >= 2:
        words = (True,) * empty + words[empty:]
    return delimiter, words


def _delimiter(line: str, decimal: str | None) -> str:
    bare = re.sub(r'"[^"]*"', "x", line).strip()
    delimiter = next((mark for mark in ";\t," if mark in bare), " ")
    if delimiter == "," and '"' not in line and decimal != ".":
        cells = bare.split()
        if decimal == "," or (len(cells) > 1 and all(map(suspects.COMMA_NUMBER.fullmatch, cells))):
            return " "
    return delimiter


def _has_form(cells: list[str], words: tuple[bool, ...], gaps: bool) -> bool:
    cells = trimmed(cells, len(words))
    if set(cells) == {"-"} and not gaps:  # a row of units
        return False
    return len(cells) == len(words) and not any(
        is_word(cell) for cell, word in zip(cells, words, strict=True) if not word
    )


def _is_note(cells: tuple[str, ...], named: bool) -> bool:
    filled = [cell for cell in cells if cell]
    return all(x[0].isalpha() and is_word(x) for x in filled) if filled else not named


def _decimal_mark(body: list[Row], delimiter: str) -> str:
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
