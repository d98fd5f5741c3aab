"""The arrays in a MATLAB file, with the shapes that MATLAB shows. A vector has one axis."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from qhtjax.records.files.arrays import Variable
from qhtjax.records.files.hdf5 import open_hdf5
from qhtjax.records.files.table import check_size, damage_in

_FILE = "MATLAB file"


@contextlib.contextmanager
def open_matlab(path: Path) -> Iterator[dict[str, Variable]]:
    from scipy.io import matlab

    with damage_in(_FILE), path.open("rb") as file:
        is_hdf5 = matlab.matfile_version(file)[0] == 2
    if is_hdf5:
        with open_hdf5(path, _holds_numbers) as variables:
            yield {name: _flattened(_transposed(x)) for name, x in variables.items()}
        return
    with damage_in(_FILE):
        size = sum(int(np.prod(shape, dtype=float)) for _, shape, _ in matlab.whosmat(path))
    check_size(max(size, path.stat().st_size // 16), "Save it with -v7.3, which is read in parts.")
    with damage_in(_FILE), warnings.catch_warnings(action="ignore"):  # about objects, not arrays
        contents = matlab.loadmat(path, appendmat=False)
    yield {
        name: _flattened(Variable.of(array))
        for key, value in contents.items()
        if not key.startswith("__")
        for name, array in _arrays(key, value)
    }


def _arrays(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """The field `b` of the struct `a` is named "a/b", as in version 7.3."""
    if not isinstance(value, np.ndarray):
        return
    if not value.dtype.names:
        yield name, value
    elif value.size == 1:
        for field in value.dtype.names:
            yield from _arrays(f"{name}/{field}", value[field].item())


def _holds_numbers(dataset: Any) -> bool:
    is_text = dataset.attrs.get("MATLAB_class") in (b"char", "char")
    marks = {"MATLAB_empty", "MATLAB_object_decode", "MATLAB_sparse"}
    is_special = marks & {*dataset.attrs, *dataset.parent.attrs}
    return not (is_text or is_special or dataset.name.startswith("/#"))


def _transposed(variable: Variable) -> Variable:
    return Variable(variable.shape[::-1], variable.dtype, lambda at: variable.read(at[::-1]).T)


def _flattened(variable: Variable) -> Variable:
    if len(variable.shape) != 2 or 1 not in variable.shape:
        return variable
    rows, columns = variable.shape

    def read(index: tuple[slice, ...]) -> np.ndarray:
        return variable.read((slice(None), *index) if rows == 1 else (*index, slice(None))).ravel()

    return Variable((rows * columns,), variable.dtype, read)
