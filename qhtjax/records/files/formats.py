"""Opening a file by its suffix."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from qhtjax.records.files import native
from qhtjax.records.files.arrays import Variable, table_of
from qhtjax.records.files.hdf5 import open_hdf5
from qhtjax.records.files.matlab import open_matlab
from qhtjax.records.files.numpy_files import open_npy, open_npz
from qhtjax.records.files.options import Options
from qhtjax.records.files.table import Table
from qhtjax.records.files.text import text_table

_BINARY = {".npy": open_npy, ".npz": open_npz, ".mat": open_matlab}
_BINARY |= dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5"), open_hdf5)

Contents = Table | dict[str, Variable] | Path


@contextlib.contextmanager
def opened(path: str | os.PathLike, options: Options) -> Iterator[Contents]:
    """A table, the arrays of our own format, or the path of a PTU file. Errors name the file."""
    path = Path(path)
    suffix = path.suffix.lower()
    try:
        if not path.is_file():
            raise ValueError(
                "This is no ordinary file." if path.exists() else "There is no such file."
            )
        if not path.stat().st_size:
            raise ValueError("The file is empty.")
        if suffix == ".ptu":
            yield path
        elif suffix not in _BINARY:
            yield text_table(path, options)
        else:
            with _BINARY[suffix](path) as variables:
                if native.MARK in variables:
                    native.check_native(variables, options)
                yield variables if native.MARK in variables else table_of(variables, options)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error.__cause__


def is_tagged(contents: Contents, options: Options) -> bool:
    if isinstance(contents, Table):
        return options.values == "tags"
    return isinstance(contents, Path) or "ticks" in contents


def holds_tags(path: str | os.PathLike, options: Options) -> bool:
    with opened(path, options) as contents:
        return is_tagged(contents, options)
