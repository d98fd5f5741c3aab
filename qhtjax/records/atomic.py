"""Writing a file whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def check_target(path: str | os.PathLike, *, overwrite: bool) -> None:
    """Refuse a place that cannot be written, or must not be. Call it before long work."""
    path = Path(path)
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise ValueError(f"{path} must name a file in a folder that exists.")
    if path.exists() and not overwrite:
        raise ValueError(
            f"{path} exists already. Choose another name, or ask to replace it with "
            "`overwrite=True` (in the command, --overwrite)."
        )
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"{path} is write-protected.")


@contextlib.contextmanager
def atomic_file(path: str | os.PathLike, *, overwrite: bool = False) -> Iterator[BinaryIO]:
    """A binary file that takes the name `path` only if the block ends without an error."""
    check_target(path, overwrite=overwrite)
    target = Path(path).resolve()  # through a link, not over it
    with tempfile.TemporaryDirectory(prefix=".qhtjax-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        check_target(path, overwrite=overwrite)  # it may have appeared meanwhile
        draft.replace(target)
