"""What every format is read as: columns of numbers, in blocks of bins."""

import contextlib
import importlib
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from qhtjax.records.record import Record

MOST_VALUES = 2**28  # that are held in memory at once

Block = list[np.ndarray]  # one array of shape (..., bins) for each column


class Table(NamedTuple):
    """An open file.

    Attributes:
        labels: For each column, what its header rows say.
        blocks: Given columns and a number of bins to aim for, their consecutive blocks.
        bins: Their number, which for text is only `estimated`.
        notes: The columns that hold only words, or nothing.
        doubt: Another way to read the file, which only the user can rule out.
    """

    labels: list[tuple[str, ...]]
    blocks: Callable[[list[int], int], Iterator[Block]]
    bins: int
    batch_shape: tuple[int, ...] = ()
    notes: frozenset[int] = frozenset()
    doubt: str = ""
    estimated: bool = False

    def find(self, column: Any) -> int:
        """The position of a column, given its position or its name."""
        if isinstance(column, numbers.Integral) and 0 <= int(column) < len(self.labels):
            return int(column)
        for spell in (str, str.casefold) if isinstance(column, str) else ():
            found = [k for k, x in enumerate(self.labels) if spell(column) in map(spell, x)]
            if len(found) == 1:
                return found[0]
        known = listing(map(self.describe, range(len(self.labels))))
        raise ValueError(f"{column!r} does not name one column. They are {known}.")

    def describe(self, column: int) -> str:
        return f"{column} ({' '.join(self.labels[column])})".removesuffix(" ()")


class Binned(NamedTuple):
    """A binned record in an open file.

    Attributes:
        dt: Finds the bin width, which may take a pass over the file.
        records: Given `dt` and a number of bins, or `None` for all, the consecutive pieces.
        width: The values in a bin, over all trials.
    """

    dt: Callable[[], float]
    records: Callable[[float, int | None], Iterator[Record]]
    bins: int
    width: int
    estimated: bool = False


def listing(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:12]) + (f" and {len(names) - 12:,} more" if names[12:] else "")


def joined(blocks: list[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    return [np.concatenate(parts, -1) for parts in zip(*blocks, strict=True)]


def regrouped(blocks: Iterable[Block], bins: int) -> Iterator[Block]:
    """The same columns in blocks of exactly `bins`, but for the last."""
    waiting: list[Block] = []
    count = 0
    for block in blocks:
        waiting.append(block)
        count += block[0].shape[-1]
        if count >= bins:
            whole, used = joined(waiting), count - count % bins
            for first in range(0, used, bins):
                yield [column[..., first : first + bins] for column in whole]
            count -= used
            waiting = [[column[..., used:] for column in whole]] if count else []
    if waiting:
        yield joined(waiting)


def check_size(values: int, fix: str = "Read it in pieces, with `qht.read_pieces`.") -> None:
    if values > MOST_VALUES:
        raise ValueError(
            f"About {values:,} values would be in memory at once, and the limit is "
            f"{MOST_VALUES:,}. {fix}"
        )


@contextlib.contextmanager
def damage_in(what: str) -> Iterator[None]:
    """Around a call to a format's library, whose parser may raise anything on a bad file."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise ValueError(f"This is not a whole {what} ({reason}).") from error


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ValueError(f"This format needs {module}: `pip install 'qhtjax[{extra}]'`.") from error
