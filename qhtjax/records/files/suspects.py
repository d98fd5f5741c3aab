"""Text that could be read in two ways is refused, with the option that settles it."""

import re

import numpy as np

from qhtjax.records.files.cells import Row, is_figure, is_header, is_word, number

COMMA_NUMBER = re.compile(r"[-+]?(\d+(,\d+)?|,\d+)(e[-+]?\d+)?", re.IGNORECASE)

_ENOUGH = 16  # rows, to show what the bins look like
_FAR = 10  # times the range of all other bins
_TITLE = re.compile(  # whose number is no measurement
    r"(ch|chan|channel|kanal|input|detector|run|trace|scan|shot|trial)\W*\d+$|.*[:=]", re.IGNORECASE
)


def check_heading(heading: list[Row], first_line: int, width: int) -> None:
    """Only what cannot be a damaged bin is skipped: those after the last header are suspects."""
    for k, (line, cells) in reversed(list(enumerate(heading))):
        text, adjoins = " ".join(cells), line == first_line - 1
        numeric = any(map(is_figure, cells))
        if is_header(cells, width):
            repeated = k > 1 and heading[k - 1][1] == cells  # as an instrument's OVLD is
            suspect = adjoins and (repeated or bool(re.match(r"[-+]?\d*[.,]\d|-\d", text)))
            if not suspect:
                return
        else:
            fits = len(cells) == width or (width == 1 and not _TITLE.match(text))
            headed = k > 0 and is_header(heading[k - 1][1], width)
            suspect = not any(map(is_word, cells)) or (numeric and adjoins + fits + headed > 1)
        if suspect:
            raise ValueError(
                f"Line {line}, {text[:60]!r}, could be a heading or a damaged bin. "
                f"Repair it, or set `skip_rows` to {first_line - 1}."
            )


def check_first_row(body: list[Row], decimal: str) -> None:
    """A header may be numbers: those of the columns, their wavelengths, or the count of rows."""
    (line, first), rest = body[0], [x for _, x in body[1:] if len(x) == len(body[0][1])]
    indexed = not first[0]
    names = first[indexed:]
    counted = names and names == list(map(str, range(len(names))))
    usual = len(rest) >= _ENOUGH
    whole = all(map(_is_whole, names)) and (counted or (usual and set(names) - {"0"}))
    if (
        (counted and indexed)
        or (whole and rest and not any(_is_whole(x) for row in rest[:30] for x in row[indexed:]))
        or (usual and all(_stands_apart(x, decimal) for x in zip(first, *rest, strict=True)))
    ):
        raise ValueError(
            f"Line {line} could name or number the columns, or be a bin. Set `skip_rows` to {line} "
            f"to skip it, or to {line - 1} to keep it."
        )


def _is_whole(cell: str) -> bool:
    return cell.lstrip("-").isdigit()


def _stands_apart(column: tuple[str, ...], decimal: str) -> bool:
    first, *others = (number(cell, decimal) for cell in column)
    values = np.array([x for x in others if x is not None and np.isfinite(x)])
    if first is None or len(values) < _ENOUGH:
        return False
    return bool(abs(first - values[0]) > _FAR * abs(values - values[0]).max() > 0)


def check_not_split(body: list[Row]) -> None:
    """Between commas, `0063` and `-0` are the halves of numbers, and no whole ones."""
    for _, cells in body:
        pairs = map(",".join, zip(cells[::2], cells[1::2], strict=False))
        if len(cells) % 2 or not all(map(COMMA_NUMBER.fullmatch, pairs)):
            return
    for line, cells in body:
        if "-0" in cells[::2] or any(re.match(r"0\d", x) for x in cells[1::2]):
            raise ValueError(
                f"Line {line}, {','.join(cells)[:60]!r}, seems to have decimal commas. Set "
                '`decimal` to "," if it is one number, or to "." if commas only part the columns. '
                "If they do both, save the file with semicolons."
            )


def check_ending(lines: list[str], line: int) -> None:
    """The last `lines` of a file with no final line end. A fixed format shows a cut number."""
    if len(lines) <= _ENOUGH:
        return
    *usual, last = (re.sub(r"\d", "0", re.split(r"[\s,;]", x)[-1]) for x in lines)
    *usual, last = (re.sub(r"^[-+]?0*(?=\.)|[-+]", "", x) for x in (*usual, last))
    if len(set(usual)) == 1 and len(last) < len(usual[0]) > 2:
        raise ValueError(
            f"Line {line}, {lines[-1][-60:]!r}, breaks off inside its last number, so the file is "
            "cut short. Copy it again or, if the number is whole, end the line."
        )
