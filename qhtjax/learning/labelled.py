"""An endless supply of training data."""

import itertools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.decision.likelihood_ratio import check_priors, log_likelihood_ratio, posterior
from qhtjax.engine.noise import Count, check_key
from qhtjax.inference.simulation import simulate
from qhtjax.models.interface import AbstractModel, Clock, check_testable
from qhtjax.records.record import Record
from qhtjax.status import enforce, python_integer, python_number
from qhtjax.tracing import compiled, is_concrete


class LabelledBatch(eqx.Module):
    """Records, and what a classifier should say about them.

    Attributes:
        record: A batch of records.
        label: `(batch,)`, the index of the hypothesis that made each.
        log_likelihood_ratio: `(batch,)`, the exact ln Λ; `None` for more than two hypotheses.
        posterior: `(batch, hypotheses)`, which no classifier can improve on.
    """

    record: Record
    label: Array
    log_likelihood_ratio: Array | None
    posterior: Array


class LabelledRecords(eqx.Module):
    """Batches without end. See `labelled_records`."""

    hypotheses: tuple[AbstractModel, ...]
    key: Array
    solver: Any
    priors: tuple[float, ...] = eqx.field(static=True)
    dt: float = eqx.field(static=True)
    duration: float = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)

    def __getitem__(self, index: Any) -> LabelledBatch:
        """The batch with this number, which may be traced."""
        options: dict[str, Any] = {"solver": self.solver, "progress": False}
        shuffle, *keys = compiled(_keys)(self.key, _as_count(index), len(self.hypotheses) + 1)
        whole, fraction = _shares(self.priors, self.batch_size)
        most = np.maximum(np.diff(whole) + (np.diff(fraction) > 0), 1)
        pools = [
            simulate(
                model, key=key, dt=self.dt, duration=self.duration, trajectories=count, **options
            ).record
            for model, key, count in zip(self.hypotheses, keys, most.tolist(), strict=True)
        ]
        record, label = compiled(_mix)(shuffle, pools, whole, fraction, self.batch_size)
        if len(self.hypotheses) > 2:
            chances = posterior(self.hypotheses, record, priors=self.priors, **options)
            return LabelledBatch(record, label, None, chances)
        ratio = log_likelihood_ratio(self.hypotheses[0], self.hypotheses[1], record, **options)
        return LabelledBatch(record, label, ratio, compiled(_posterior)(ratio, self.priors))

    def starting_at(self, index: int) -> Iterator[LabelledBatch]:
        """The batches from this number on, as when training resumes."""
        return map(self.__getitem__, itertools.count(python_integer(index, "index", least=0)))

    def __iter__(self) -> Iterator[LabelledBatch]:
        return self.starting_at(0)


def labelled_records(
    *hypotheses: AbstractModel,
    key: Array,
    dt: float,
    duration: float,
    batch_size: int,
    priors: Any = None,
    solver: Any = None,
) -> LabelledRecords:
    """Shuffled batches of records from two or more hypotheses, with labels and exact answers.

    Batch n is `data[n]`, and depends only on `key` and n. Each hypothesis gets its share of every
    batch, by `priors` that are equal by default. A fraction of a record is rounded at random.

    >>> import jax, qhtjax as qht
    >>> h0, h1 = qht.scenarios.rabi_frequency()
    >>> data = labelled_records(h0, h1, key=jax.random.key(0), dt=0.1, duration=2, batch_size=6)
    >>> batch = next(iter(data))
    >>> batch.record.increments.shape, batch.log_likelihood_ratio.shape, sum(batch.label.tolist())
    ((6, 20, 1), (6,), 3)
    """
    if len(hypotheses) < 2:
        raise ValueError("Give two or more hypotheses, each as an argument of its own.")
    check_testable(*hypotheses)
    check_key(key)
    Clock.covering(duration, dt)
    if not is_concrete(priors):
        raise ValueError("`priors` set the shares of a batch, so they cannot be traced.")
    priors = np.asarray(enforce(*check_priors(priors, len(hypotheses))), float)
    return LabelledRecords(
        hypotheses,
        key,
        solver,
        tuple((priors / priors.sum()).tolist()),
        python_number(dt, "dt"),
        python_number(duration, "duration"),
        python_integer(batch_size, "batch_size"),
    )


def _as_count(index: Any) -> Count:
    if not is_concrete(index) and not index.shape and jnp.issubdtype(index.dtype, jnp.integer):
        return Count((index >> 31 >> 1).astype(np.uint32), index.astype(np.uint32))
    if (number := python_integer(index, "index", least=0)) >= 2**64:
        raise ValueError("Batches are numbered below 2⁶⁴.")
    return Count.of(number)


def _keys(key: Array, index: Count, count: int) -> list[Array]:
    key = jax.random.fold_in(jax.random.fold_in(key, index.high), index.low)
    return list(jax.random.split(key, count))


def _shares(priors: tuple[float, ...], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each hypothesis's part of a batch starts or ends, as whole numbers and fractions."""
    edges = np.cumsum([0, *priors])
    fraction, whole = np.modf((edges / edges[-1] * size).round(8))
    return whole.astype(np.int32), fraction.astype(np.float32)


def _mix(key: Array, pools: list[Any], whole: Array, fraction: Array, size: int) -> Any:
    """A shuffled batch from the first records of each pool, and its labels."""
    rounding, order = jax.random.split(key)
    edges = whole + (jax.random.uniform(rounding, dtype=np.float32) < fraction).astype(np.int32)
    places = jax.random.permutation(order, jnp.arange(size, dtype=np.int32))
    label = (places[:, None] >= edges[None, 1:-1]).sum(1, dtype=np.int32)
    starts = jnp.asarray(np.cumsum([0, *(pool.batch_shape[0] for pool in pools)]), np.int32)
    rows = starts[label] + places - edges[label]
    with jax.numpy_dtype_promotion("standard"):  # hypotheses may differ in precision
        return jax.tree.map(lambda *parts: jnp.concatenate(parts)[rows], *pools), label


def _posterior(ratio: Array, priors: tuple[float, ...]) -> Array:
    odds = ratio + jnp.diff(jnp.log(jnp.asarray(priors, ratio.dtype)))[0]
    return jax.nn.sigmoid(jnp.stack([-odds, odds], -1))
