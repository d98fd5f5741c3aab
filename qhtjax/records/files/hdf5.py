"""The datasets in an HDF5 file."""

import contextlib
import functools
import math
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

    @functools.cache
    def check_written() -> None:
        with damage_in(_FILE):
            share = _written_share(dataset)
        if share < 1:
            raise ValueError(
                f"Only {share:.1%} of {dataset.name} was written, as after an interrupted run. "
                "The rest would pass for measurements: copy the written part to a new file."
            )

    def read(index: tuple[slice, ...]) -> np.ndarray:
        check_written()
        with damage_in(_FILE):
            array = dataset[index]
        return array["real"] + 1j * array["imag"] if is_complex else array

    return Variable(dataset.shape, np.dtype(complex) if is_complex else dataset.dtype, read)


def _written_share(dataset: Any) -> float:
    """HDF5 fills what was never written. If it does so with NaN, those bins show as gaps."""
    if dataset.is_virtual or (dataset.dtype.kind == "f" and np.isnan(dataset.fillvalue)):
        return 1.0
    if dataset.chunks is None:
        return float(dataset.id.get_storage_size() > 0)
    counts = (-(-n // size) for n, size in zip(dataset.shape, dataset.chunks, strict=True))
    return dataset.id.get_num_chunks() / max(math.prod(counts), 1)
