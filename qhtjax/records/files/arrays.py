"""From the named arrays of a binary file to a table."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from qhtjax.records.files.options import Options
from qhtjax.records.files.table import Block, Table, check_size, listing

_FEW_COLUMNS = 16
_MOST_COLUMNS = 2**16


class Variable(NamedTuple):
    """An array in a file. `read` takes a slice for each axis."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[tuple[slice, ...]], np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> "Variable":
        return cls(array.shape, array.dtype, array.__getitem__)

    def size(self, index: tuple[slice, ...]) -> int:
        return math.prod(len(range(n)[part]) for n, part in zip(self.shape, index, strict=True))

    def whole(self) -> np.ndarray:
        check_size(math.prod(self.shape))
        return self.read((slice(None),) * len(self.shape))


def table_of(variables: Mapping[str, Variable], options: Options) -> Table:
    """The columns of the chosen variables, side by side."""
    options.refuse("a binary file", "skip_rows", "decimal", "encoding")
    tables = [
        array_table(variables[name], options, name) for name in _chosen_names(variables, options)
    ]
    if len(shapes := {(*table.batch_shape, table.bins) for table in tables}) > 1:
        raise ValueError(f"The variables differ in their trials or bins: {sorted(shapes)}.")
    places = [(k, column) for k, x in enumerate(tables) for column in range(len(x.labels))]

    def blocks(columns: list[int], bins: int) -> Iterator[Block]:
        wanted: dict[int, list[int]] = {}
        for k, column in (places[each] for each in columns):
            wanted.setdefault(k, []).append(column)
        for parts in zip(*(tables[k].blocks(x, bins) for k, x in wanted.items()), strict=True):
            found = dict(zip(wanted, map(iter, parts), strict=True))
            yield [next(found[places[each][0]]) for each in columns]

    labels = [label for table in tables for label in table.labels]
    return Table(labels, blocks, tables[0].bins, tables[0].batch_shape)


def _chosen_names(variables: Mapping[str, Variable], options: Options) -> list[str]:
    numeric = {name: x for name, x in variables.items() if x.dtype.kind in "biufc" or x.dtype.names}
    numeric = {name: x for name, x in numeric.items() if x.shape and 0 not in x.shape}
    if not numeric:
        raise ValueError("It holds no array of numbers.")
    known = listing(f"{name or 'one without a name'} {x.shape}" for name, x in numeric.items())
    asked = [options.time_column, *(options.columns or ())]
    time, *named = ([x] if isinstance(x, str) and x in numeric else [] for x in asked)
    names = [str(name).strip("/") for name in options.variable or sum(named, [])]
    if not names:
        others = [name for name in numeric if name not in time]
        names = [name for name in others if math.prod(numeric[name].shape) > 1] or others
        if len(names) != 1:
            raise ValueError(f"Choose the `variable` to read, or several: {known}.")
    for name in names:
        if name not in numeric:
            raise ValueError(f"It has no array of numbers named {name!r}, but has {known}.")
    return list(dict.fromkeys(names + time))


def array_table(variable: Variable, options: Options, name: str = "") -> Table:
    """One array as columns: along its axis of channels, or the fields of its records."""
    fields = variable.dtype.names
    axes = _axes(variable, options, timing=name == options.time_column)
    shape = dict(zip(axes, variable.shape, strict=True))
    trials = [k for k, axis in enumerate(axes) if axis == "trials"]
    order = [axes.index("channels")] if "channels" in axes else []
    order += [*trials, axes.index("bins")]

    def blocks(columns: list[int], bins: int) -> Iterator[Block]:
        low = min(columns)
        for first in range(0, shape["bins"], bins):
            parts = {"bins": slice(first, first + bins), "channels": slice(low, max(columns) + 1)}
            index = tuple(parts.get(axis, slice(None)) for axis in axes)
            check_size(variable.size(index))
            array = variable.read(index).transpose(order)
            if fields:
                yield [_field(array, fields[column]) for column in columns]
            else:
                yield [array[column - low] if "channels" in axes else array for column in columns]

    width = shape.get("channels", 1)
    if width > _MOST_COLUMNS:
        raise ValueError(
            f"{width:,} channels are over the limit of {_MOST_COLUMNS:,}. Check `axes`."
        )
    labels: Any = [(x,) for x in fields] if fields else [(name,) if name else ()] * width
    return Table(labels, blocks, shape["bins"], tuple(variable.shape[k] for k in trials))


def _field(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype[name].kind not in "biufc":
        raise ValueError(f"The field {name!r} is not one number a bin. Choose the `columns`.")
    return array[name]


def is_wide(rows: int, columns: int, options: Options) -> bool:
    """Whether a table is unlikely to have a row for each bin."""
    return columns > max(rows, _FEW_COLUMNS) and columns != options.channels


def _axes(variable: Variable, options: Options, *, timing: bool) -> list[str]:
    shape, rank = variable.shape, len(variable.shape)
    if rank == 1 and (timing or not options.axes):
        return ["bins"]
    if options.axes:
        if len(options.axes) != rank or (variable.dtype.names and "channels" in options.axes):
            raise ValueError(f"The `axes` {options.axes} do not fit an array of shape {shape}.")
        return options.axes
    if variable.dtype.names:
        return ["trials"] * (rank - 1) + ["bins"]
    if not is_wide(shape[-2], shape[-1], options):
        return ["trials"] * (rank - 2) + ["bins", "channels"]
    channels = shape[0] * (2 if variable.dtype.kind == "c" else 1)
    if rank == 2 and (shape[0] == 1 or (channels == options.channels and not options.columns)):
        return ["channels", "bins"]
    raise ValueError(
        f"With the shape {shape}, it is unclear which axis is time. Name the `axes`, such as "
        '("channels", "bins") for a channel in each row or ("trials", "bins") for a trial.'
    )
