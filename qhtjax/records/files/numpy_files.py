"""The arrays in .npy and .npz files. Nothing is unpickled."""

import contextlib
import functools
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from qhtjax.records.files.arrays import Variable
from qhtjax.records.files.table import check_size, damage_in

_ARCHIVE = "NumPy archive"


@contextlib.contextmanager
def open_npy(path: Path) -> Iterator[dict[str, Variable]]:
    with damage_in("NumPy array of numbers"):
        array = npy.open_memmap(path, mode="r")  # refuses objects, and checks the length
    yield {"": Variable.of(np.asarray(array))}


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[dict[str, Variable]]:
    with contextlib.ExitStack() as stack:
        with damage_in(_ARCHIVE):
            archive = stack.enter_context(zipfile.ZipFile(path))
            variables = {
                name.removesuffix(".npy"): _member(stack.enter_context(archive.open(name)))
                for name in archive.namelist()
                if name.endswith(".npy")
            }
        yield variables


def _member(file: IO[bytes]) -> Variable:
    """`np.load` takes a member only whole. This also reads on along its first axis."""
    first_version = npy.read_magic(file) == (1, 0)
    header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, by_columns, dtype = header(file)
    offset = file.tell()

    def values(first: int, count: int) -> np.ndarray:
        check_size(count, "An archive streams only if time is its first axis: save it as .npy.")
        with damage_in(_ARCHIVE):
            file.seek(offset + first * dtype.itemsize)
            return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)

    @functools.cache
    def whole() -> np.ndarray:
        return values(0, math.prod(shape)).reshape(shape, order="F" if by_columns else "C")

    def read(index: tuple[slice, ...]) -> np.ndarray:
        row = math.prod(shape[1:])
        if by_columns or not shape or row > shape[0] or index[0] == slice(None):
            return whole()[index]
        rows = range(shape[0])[index[0]]
        return values(rows[0] * row, len(rows) * row).reshape(-1, *shape[1:])[:, *index[1:]]

    return Variable(shape, dtype, read)
