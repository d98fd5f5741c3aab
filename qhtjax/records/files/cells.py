"""The cells of a line of text, and what each holds."""

import csv
import re

Line = tuple[int, str]  # with its number
Row = tuple[int, list[str]]  # the number of a line, and its cells

EMPTY = re.compile(r'(""[,;\t])*[\s,;]*$')
SKIPPED = re.compile(  # above and below the bins
    rf"""{EMPTY.pattern}
    | [-=_*`]{{3}}[-=_*`\s,;]*$  # a rule
    | \s*\#(?![¡¿]?[A-Z/0]+[!?]|N/?[A-Z]\b)  # a comment, which a spreadsheet's error is not
    """,
    re.VERBOSE,
)
# Between bins, `####` and errors in any language are cells, so a comment must show words.
COMMENT = re.compile(r"\s*#+( |[^,;\t ]*[a-z])")
MISSING = re.compile(r"|(?i:n/?a|null|none)|[-?]+|#[^\sa-z]*")


def split(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split() if delimiter == " " else [x.strip() for x in line.split(delimiter)]
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a quote that never ends
        cells = [line]
    return [cell.strip() for cell in cells]


def trimmed(cells: list[str], least: int = 0) -> list[str]:
    """Without the empty cells that spreadsheets add at the end."""
    stop = len(cells)
    while stop > least and not cells[stop - 1]:
        stop -= 1
    return cells[:stop]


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


def is_word(cell: str) -> bool:
    if number(cell.replace(",", ".")) is not None or MISSING.fullmatch(cell):
        return False
    return any(map(str.isalpha, cell))


def is_figure(cell: str) -> bool:
    """A number, however it is spelled, or a date."""
    return not is_word(cell) and not MISSING.fullmatch(cell) and any(map(str.isalnum, cell))


def is_header(cells: list[str], width: int) -> bool:
    return width in (1, len(cells)) and not any(map(is_figure, cells))
