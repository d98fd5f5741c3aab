"""Saving models, controllers and parameters, with no pickle."""

import json
import os
import zipfile
from typing import Any, BinaryIO

import numpy as np

from qhtjax.learning.outline import MismatchError, Node, build, fill, outline
from qhtjax.records.atomic import atomic_file

FORMAT, VERSION = "qhtjax-tree", 1
_HEADER = "tree.json"
# What reading a ZIP archive, JSON or an .npy array raises on bytes that are not what they claim.
_DAMAGE = (
    zipfile.BadZipFile,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


def save(path: str | os.PathLike, tree: Any, *, overwrite: bool = False) -> None:
    """Write any pytree of models, controllers, results and arrays, whole or not at all.

    Numbers keep every bit. Of a function, only its name and the numbers that it reads are noted,
    so that `load` can check the one that it is given.

    >>> import tempfile, qhtjax as qht
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/atoms.qht", qht.scenarios.rabi_frequency(efficiency=0.8))
    ...     h0, h1 = load(f"{folder}/atoms.qht")
    >>> float(h1.detectors[0].efficiency)
    0.8
    """
    arrays: list[Any] = []
    header = {"format": FORMAT, "version": VERSION, "tree": outline(tree, arrays)}
    with atomic_file(path, overwrite=overwrite) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
        for index, array in enumerate(arrays):
            if not hasattr(array, "__array__"):
                raise ValueError("The tree holds only the shape of an array, not its values.")
            with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                np.save(member, np.asarray(array), allow_pickle=False)


def load(path: str | os.PathLike, *, like: Any = None) -> Any:
    """Read what `save` wrote. No code from the file is run, and no module is imported.

    Args:
        like: A tree of the same structure, needed if the saved one holds functions or classes
            from outside qhtjax. It gives those, and the file gives every number. Types, shapes,
            static fields and functions must agree.
    """
    template = None if like is None else outline(like, [])
    with open(path, "rb") as file:
        try:
            node, arrays = _read(file)
            return build(node, arrays) if template is None else fill(node, arrays, like, template)
        except MismatchError as error:
            raise ValueError(f"Cannot load {path}. {error}") from None
        except _DAMAGE as error:
            raise ValueError(
                f"{path} is damaged, cut short, or was not written by `qht.save` ({error}). For "
                "records, use `qht.read_record`."
            ) from error


def _read(file: BinaryIO) -> tuple[Node, list[np.ndarray]]:
    with zipfile.ZipFile(file) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("its members are compressed")
        header = json.loads(archive.read(_HEADER))
        if header["format"] != FORMAT:
            raise ValueError(f"its format is {header['format']!r}")
        if header["version"] != VERSION:
            raise MismatchError(
                f"It has version {header['version']} of the format, and this release reads "
                f"version {VERSION}. Upgrade qhtjax."
            )
        count = len(archive.infolist()) - 1
        return header["tree"], [_read_array(archive, f"{index}.npy") for index in range(count)]


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        while member.read(2**24):  # to the checksum at its end, before any of it is believed
            pass
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)
