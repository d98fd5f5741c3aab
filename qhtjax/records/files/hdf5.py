"""The datasets in an HDF5 file."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from qhtjax.records.files.arrays import Variable
from qhtjax.records.files.table import damage_in, optional

_FILE = "HDF5 file"


@contextlib.contextmanager
def open_hdf5(
    path: Path, keep: Callable[[Any], bool] = lambda _: True
) -> Iterator[dict[str, Variable]]:
    """Every dataset that `keep` accepts, by its path."""
    h5py, variables = optional("h5py", "hdf5"), {}

    def visit(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.shape is not None and keep(node):
            variables[name] = _variable(node)

    with contextlib.ExitStack() as stack:
        with damage_in(_FILE):
            stack.enter_context(h5py.File(path, "r")).visititems(visit)
        yield variables


def _variable(dataset: Any) -> Variable:
    is_complex = dataset.dtype.names == ("real", "imag")  # h5py itself joins "r" and "i"

    def read(index: tuple[slice, ...]) -> np.ndarray:
        with damage_in(_FILE):
            array = dataset[index]
        return array["real"] + 1j * array["imag"] if is_complex else array

    return Variable(dataset.shape, np.dtype(complex) if is_complex else dataset.dtype, read)
