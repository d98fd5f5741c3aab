"""Monte Carlo runs that survive an interruption."""

import functools
import hashlib
import inspect
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from qhtjax.decision.errors import ErrorProbabilities, error_probabilities
from qhtjax.engine.journal import BEGIN_STAGE, Stage
from qhtjax.engine.tuning import on_host
from qhtjax.learning.saving import load, save
from qhtjax.models.interface import AbstractModel
from qhtjax.records.atomic import check_target
from qhtjax.status import python_number
from qhtjax.tracing import is_key

_FORMAT = "qhtjax-checkpoint-1"
_WITHOUT_EFFECT = "progress", "throw"
_WORK_PER_WRITE = 20  # so that a large checkpoint is written less often


def resumable_errors(
    h0: AbstractModel,
    h1: AbstractModel,
    *,
    checkpoint: str | os.PathLike,
    save_seconds: float = 30.0,
    **options: Any,
) -> ErrorProbabilities:
    """`error_probabilities` with these `options`, which saves its progress as it goes.

    The same call continues from the file `checkpoint`, and gives the result of an unbroken run.
    The file is written every `save_seconds`, on an interrupt and at the end. One that is damaged,
    or belongs to other models or options, is refused and left as it is.
    """
    call = inspect.signature(error_probabilities).bind(h0, h1, **options)
    call.apply_defaults()
    if not on_host(call.arguments):
        raise ValueError("A checkpoint cannot be used under `jit`, `vmap` or `grad`.")
    settings = {name: x for name, x in call.arguments.items() if name not in _WITHOUT_EFFECT}
    digests = {name: _digest(x) for name, x in settings.items()}
    digests["precision"] = _digest(jax.enable_x64.value)
    journal = _Journal(Path(checkpoint), digests, python_number(save_seconds, "save_seconds"))
    token = BEGIN_STAGE.set(journal.begin)
    try:
        return error_probabilities(h0, h1, **options)
    finally:
        BEGIN_STAGE.reset(token)
        journal.write()


class _Journal:
    """The stages of a run, in order. Each keeps a digest of its first chunk, to be run again."""

    def __init__(self, path: Path, settings: dict[str, str], seconds: float) -> None:
        check_target(path, overwrite=True)
        self.path, self.settings, self.seconds = path, settings, seconds
        self.stored = self._read() if path.exists() else []
        self.stages: list[Stage] = []
        self.probes = [stage["probe"] for stage in self.stored]
        self.due, self.changed = time.monotonic() + seconds, False

    def _read(self) -> list[dict[str, Any]]:
        try:
            saved = load(self.path)
        except ValueError as error:
            raise self._refusal("is damaged, or is no checkpoint") from error
        if not isinstance(saved, dict) or str(saved.get("format")) != _FORMAT:
            raise self._refusal("is no checkpoint of this release")
        if other := [
            x for x, digest in self.settings.items() if saved["settings"].get(x) != digest
        ]:
            raise self._refusal(f"belongs to a run with another `{'`, `'.join(other)}`")
        return saved["stages"]

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self.path} {reason}. To start afresh, delete it or name another file.")

    def begin(self, run: Callable[[int, int], Any], chunk: int) -> Stage:
        index, stage = len(self.stages), Stage(chunk)
        if index < len(self.stored):
            stored = self.stored[index]
            # Only a rerun shows a change inside a function, or in the library.
            first = jax.device_get(run(0, stored["chunk"]))
            if _digest(first) != stored["probe"]:
                raise self._refusal(
                    "holds results that this run does not reproduce: a function in the models, the "
                    "software or the kind of processor has changed"
                )
            rows = zip(*map(np.asarray, stored["leaves"]), strict=True)
            results = [jax.tree.unflatten(jax.tree.structure(first), row) for row in rows]
            stage = Stage(stored["chunk"], (stored["done"], results))
        stage.on_chunk = functools.partial(self._note, index)
        self.stages.append(stage)
        return stage

    def _note(self, index: int, result: Any) -> None:
        if index == len(self.probes):
            self.probes.append(_digest(result))
        self.changed = True
        if time.monotonic() >= self.due:
            self.write()

    def write(self) -> None:
        if not self.changed:
            return
        started, stages = time.monotonic(), []
        for stage, probe in zip(self.stages, self.probes, strict=False):
            done, results = stage.found
            leaves = [np.stack(x) for x in zip(*map(jax.tree.leaves, results), strict=True)]
            stages.append({"chunk": stage.chunk, "probe": probe, "done": done, "leaves": leaves})
        content = {"format": _FORMAT, "settings": self.settings, "stages": stages}
        save(self.path, content, overwrite=True)
        now = time.monotonic()
        self.due, self.changed = now + max(self.seconds, _WORK_PER_WRITE * (now - started)), False


def _digest(tree: Any) -> str:
    """Of the numbers and words in a pytree, and their places. 1000 and 1e3 are the same."""
    outline = eqx.tree_pformat(tree) if isinstance(tree, eqx.Module) else ""  # with static fields
    digest = hashlib.sha256(re.sub("0x[0-9a-f]+", "", outline).encode())
    for path, leaf in jax.tree.leaves_with_path(tree):
        digest.update(jax.tree_util.keystr(path).encode())
        if eqx.is_array_like(leaf):
            array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
            digest.update(array.astype(np.result_type(array, float)).tobytes())
        elif isinstance(leaf, str):
            digest.update(leaf.encode())
    return digest.hexdigest()
