"""Monte Carlo runs that survive an interruption.

A checkpoint holds the results so far, and the numbers that the user gave, with each function as a
table of its values. No number that qhtjax computes identifies a run, so any release can go on.
"""

import dataclasses
import hashlib
import inspect
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from qhtjax.decision.errors import ErrorProbabilities, error_probabilities
from qhtjax.engine.journal import BEGIN_STAGE, Stage
from qhtjax.engine.tuning import on_host
from qhtjax.learning.saving import load, save
from qhtjax.linear.sparse import dense
from qhtjax.models.adaptive.controllers import Seen
from qhtjax.models.adaptive.detector import Adaptive
from qhtjax.models.classical.diffusion import DiffusionModel
from qhtjax.models.hybrid.model import HybridModel
from qhtjax.models.interface import AbstractModel, Clock, check_testable
from qhtjax.models.matrices import AbstractMatrix
from qhtjax.models.modulated import AbstractOperatorSum, terms
from qhtjax.records.atomic import check_target
from qhtjax.status import python_number
from qhtjax.tracing import is_key

_FORMAT, _VERSION_1 = "qhtjax-checkpoint-2", "qhtjax-checkpoint-1"
_WITHOUT_EFFECT = "progress", "throw", "chunk_size", "backend"
_WORK_PER_WRITE = 20  # so that a large checkpoint is written less often
_MOST_TIMES = 2**16  # at which a function of time is tabulated
_CONTROLLED_BINS = 16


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
    check_testable(h0, h1)
    settings = {name: x for name, x in call.arguments.items() if name not in _WITHOUT_EFFECT}
    settings["precision"] = jax.enable_x64.value
    journal = _Journal(Path(checkpoint), settings, python_number(save_seconds, "save_seconds"))
    token = BEGIN_STAGE.set(journal.begin)
    try:
        return error_probabilities(h0, h1, **options)
    finally:
        BEGIN_STAGE.reset(token)
        journal.write()


class _Journal:
    """The stages of a run, in order, and the file that keeps them."""

    def __init__(self, path: Path, settings: dict[str, Any], seconds: float) -> None:
        check_target(path, overwrite=True)
        self.path, self.seconds, self.numbers = path, seconds, _describe(settings)
        self.stored, self.certain = self._read(settings) if path.exists() else ([], True)
        self.stages: list[Stage] = []
        self.due, self.changed = time.monotonic() + seconds, False

    def _read(self, settings: dict[str, Any]) -> tuple[list[dict[str, Any]], bool]:
        """The stored stages, and whether the file itself shows that they are of this run."""
        try:
            saved = load(self.path)
        except ValueError as error:
            raise self._refusal("is damaged, or is no checkpoint") from error
        if not isinstance(saved, dict) or str(saved.get("format")) not in (_FORMAT, _VERSION_1):
            raise self._refusal("is no checkpoint of this release or an earlier one")
        if saved["format"] == _VERSION_1:
            other, certain = _compare_digests(saved["settings"], settings)
        else:
            stored, certain = saved["settings"], True
            other = [x for x, now in self.numbers.items() if not _same(stored.get(x, {}), now)]
        if other:
            raise self._refusal(f"belongs to a run with another `{'`, `'.join(other)}`")
        return saved["stages"], certain

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self.path} {reason}. To start afresh, delete it or name another file.")

    def begin(self, run: Callable[[int, int], Any], chunk: int) -> Stage:
        stage = Stage(chunk, on_chunk=self._note)
        if len(self.stages) < len(self.stored):
            stage.found = self._restore(self.stored[len(self.stages)], run, chunk)
        self.stages.append(stage)
        return stage

    def _restore(self, stored: dict[str, Any], run: Callable, chunk: int) -> tuple[int, list]:
        """Tallies go on in chunks of any size. Populations must have the size of the new ones."""
        leaves = [np.asarray(x) for x in stored["leaves"]]
        shapes, structure = jax.tree.flatten(jax.eval_shape(lambda: run(0, chunk)))
        if [x.shape[1:] for x in leaves] != [x.shape for x in shapes]:
            self._warn("holds results of another shape than this run's, so they are drawn again")
            return 0, []
        results = [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]
        if not self.certain:
            agree = _populations_agree if hasattr(results[0], "final") else _tallies_agree
            if not agree(results, stored["done"], run, chunk):
                raise self._refusal("holds results that these models do not reproduce")
            if not self.stages:
                self._warn("is of version 1, so its models were checked only within sampling error")
        return stored["done"], results

    def _warn(self, reason: str) -> None:
        warnings.warn(f"The checkpoint {self.path} {reason}.", stacklevel=2)

    def _note(self, result: Any) -> None:
        self.changed = True
        if time.monotonic() >= self.due:
            self.write()

    def write(self) -> None:
        if not self.changed:
            return
        started, stages = time.monotonic(), []
        for done, results in (stage.found for stage in self.stages if stage.found[0]):
            leaves = [np.stack(x) for x in zip(*map(jax.tree.leaves, results), strict=True)]
            stages.append({"done": done, "leaves": leaves})
        content = {"format": _FORMAT, "settings": self.numbers, "stages": stages}
        save(self.path, content, overwrite=True)
        now = time.monotonic()
        self.due, self.changed = now + max(self.seconds, _WORK_PER_WRITE * (now - started)), False


def _describe(settings: dict[str, Any]) -> dict[str, dict[str, list[np.ndarray]]]:
    """For each setting and each array in it, the flat indices and values of its nonzeros."""
    clock = Clock.covering(settings["duration"], settings["dt"])
    bins = np.linspace(0, clock.bins - 1, min(int(clock.bins), _MOST_TIMES)).round()
    walk = _Walk(float(clock.dt), settings["h0"].channels)
    return {
        name: {f"{at} {np.shape(x)}": _nonzeros(x) for at, x in walk(value, "", bins + 0.5)}
        for name, value in settings.items()
    }


@dataclasses.dataclass
class _Walk:
    """The arrays in a setting, named by the public arguments that lead to them."""

    dt: float
    channels: tuple[int, ...]

    def __call__(self, node: Any, place: str, bins: Any) -> Iterator[tuple[str, Any]]:
        """A function is one of time, and is taken at `bins`. With `None`, it is left out."""
        if isinstance(node, str):
            yield f"{place}={node}", 1
        elif eqx.is_array_like(node) or isinstance(node, AbstractMatrix):
            yield place, jax.random.key_data(node) if is_key(node) else node
        elif isinstance(node, AbstractOperatorSum):
            yield from self([(x.coefficient, x.operator) for x in terms(node)], place, bins)
        elif callable(node) and bins is not None:
            yield f"{place}(t)", _tabulate(node, bins * self.dt)
        elif isinstance(node, list | tuple | dict):
            for name, part in node.items() if isinstance(node, dict) else enumerate(node):
                yield from self(part, f"{place}/{name}", bins)
        elif dataclasses.is_dataclass(node):
            ours = type(node).__module__.startswith("qhtjax.")
            yield from self(type(node).__name__, place, None)
            yield from self(self._arguments(node, ours, bins), place, bins if ours else None)
        elif hasattr(node, "__array__") or isinstance(node, range):
            yield place, np.asarray(node)

    def _arguments(self, node: Any, ours: bool, bins: Any) -> dict[str, Any]:
        names = [x.name for x in dataclasses.fields(node)]
        if ours:
            names = [x for x in inspect.signature(type(node)).parameters if x in names]
        found = {x: getattr(node, x) for x in names if not (ours and x.startswith("_"))}
        if isinstance(node, DiffusionModel):
            found |= {"drift": node.velocity, "diffusion": node.noise}
            found |= {x: _tabulate(f, _points(node)) for x, f in found.items() if callable(f)}
        elif isinstance(node, HybridModel) and callable(node.system):
            points = _points(node.hidden)
            few = bins[:: 1 + len(bins) * len(points) // _MOST_TIMES]

            def system(x: Any) -> dict[str, Any]:
                arrays = self(node.system(x), "", few)
                return {at: dense(y) for at, y in arrays}

            found["system"] = jax.vmap(system)(points)
        elif isinstance(node, Adaptive) and not node.finite:
            found["controller"] = dict(self(node.controller, "", None))
            found["settings"] = np.array(list(self._steer(node, bins)))
        return found

    def _steer(self, adaptive: Adaptive, bins: Any) -> Iterator[np.ndarray]:
        """A controller's settings on a short, fixed record that spans the run."""
        controller, counters = adaptive.controller, int(adaptive.counted.sum())
        currents, state = len(adaptive.detectors) - counters, controller.init()
        for k, bin in enumerate(np.linspace(0, bins[-1] - 0.5, _CONTROLLED_BINS).round()):
            state, now = jax.tree.map(jnp.asarray, state), jnp.asarray(bin * self.dt)
            yield np.hstack(jax.tree.leaves(controller.settings(state, now)))
            phases = [(k + 3 * np.arange(size)) ** 2 % 7 for size in self.channels[:2]]
            increments = jnp.asarray((phases[0] - 1.5) * self.dt**0.5)
            counts = jnp.asarray(phases[1] // 2, jnp.int32)
            own = increments[:currents], counts[:counters]
            seen = Seen(now, jnp.asarray(self.dt), *own, increments, counts)
            state = controller.update(state, seen)


def _points(model: Any) -> np.ndarray:
    return model.points.reshape(-1, *model.points.shape[len(model.shape) :])


def _tabulate(function: Callable, points: np.ndarray) -> Any:
    """Not compiled as a whole, since fused multiply-adds would round differently elsewhere."""
    return jax.vmap(lambda x: jnp.asarray(function(x)))(jnp.asarray(points))


def _nonzeros(array: Any) -> list[np.ndarray]:
    if isinstance(array, AbstractMatrix):
        rows, columns, parts = map(np.asarray, array.elements)
        places = rows.astype(np.int64) * array.shape[1] + columns
        indices, inverse = np.unique(places, return_inverse=True)
        values = np.zeros(len(indices), parts.dtype)
        np.add.at(values, inverse, parts)
    else:
        values = np.ravel(np.asarray(array))
        indices = np.arange(len(values), dtype=np.int64)
    values = values if values.dtype.kind in "fc" else values.astype(float)
    return [indices[values != 0], values[values != 0]]


def _same(stored: dict[str, Any], given: dict[str, Any]) -> bool:
    """To rounding, since users compute their numbers too. An array that is absent is zero."""
    for place in stored | given:
        pair = [each.get(place, _nonzeros(0)) for each in (stored, given)]
        union = np.union1d(pair[0][0], pair[1][0])
        both = np.zeros((2, len(union)), complex)
        for row, (indices, values) in zip(both, pair, strict=True):
            row[np.searchsorted(union, indices)] = values
        eps = max(float(np.finfo(values.dtype).eps) for _, values in pair)
        largest = abs(both[np.isfinite(both)]).max(initial=0)
        if not np.allclose(both[0], both[1], 256 * eps, 16 * eps * largest, equal_nan=True):
            return False
    return True


# Version 1 knows a model only by a digest, which holds its printed form but not its functions.


def _compare_digests(stored: dict[str, str], settings: dict[str, Any]) -> tuple[list[str], bool]:
    """The settings that differ for certain, and whether all are the same for certain."""
    equal = {x: _digest(settings[x]) == stored[x] for x in settings if x in stored}
    # If an object that prints alike has its digest, then printing has not changed.
    forms = {"", *(_printed(settings[x]) for x in equal if equal[x])}
    other = [x for x in equal if not equal[x] and _printed(settings[x]) in forms]
    nodes = jax.tree.leaves(settings, is_leaf=lambda x: callable(x) or isinstance(x, Adaptive))
    code = any(callable(x) or isinstance(x, Adaptive) for x in nodes)
    return other, all(equal.values()) and not code


def _printed(tree: Any) -> str:
    return re.sub("0x[0-9a-f]+", "", eqx.tree_pformat(tree)) if isinstance(tree, eqx.Module) else ""


def _digest(tree: Any) -> str:
    digest = hashlib.sha256(_printed(tree).encode())
    for path, leaf in jax.tree.leaves_with_path(tree):
        digest.update(jax.tree_util.keystr(path).encode())
        if eqx.is_array_like(leaf):
            array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
            digest.update(array.astype(np.result_type(array, float)).tobytes())
        elif isinstance(leaf, str):
            digest.update(leaf.encode())
    return digest.hexdigest()


def _tallies_agree(stored: list, done: int, run: Callable, chunk: int) -> bool:
    """Whether a rerun has the stored ROC curve within 6σ, but for ties at a few thresholds."""
    size = min(done, max(chunk, 2**10), 2**16)
    tallies = stored[0], jax.device_get(run(0, size))
    old, new = (x.by_threshold.as_float(np.float64) for x in tallies)
    pooled = (old + new) / (done + size)
    error = np.sqrt(pooled * (1 - pooled) * (1 / done + 1 / size)) + 1 / size
    return (abs(old / done - new / size) > 6 * error).sum() <= len(old) // 100


def _populations_agree(stored: list, done: int, run: Callable, chunk: int) -> bool:
    """Student's test of four new populations on ln E₀√Λ, with 2% for the solver."""
    fresh = [jax.device_get(run(k * chunk, chunk)) for k in range(4)]
    old, new = (
        np.array([scipy.special.logsumexp(x.final.logs.sum(0) / 2) for x in group]).clip(-1e4)
        for group in (stored, fresh)
    )
    freedom = len(old) + len(new) - 2
    variance = (len(old) * old.var() + len(new) * new.var()) / freedom
    error = np.sqrt(variance * (1 / len(old) + 1 / len(new)))
    allowed = -scipy.special.stdtrit(freedom, 1e-6) * error + 0.02 * abs(old.mean()) + 1e-4
    return abs(old.mean() - new.mean()) <= allowed
