"""The evidence that a record gives for one hypothesis over another."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.batch import Wanted
from qhtjax.engine.loop import LogSum
from qhtjax.inference.clicks.filtering import replay_tags
from qhtjax.inference.filtering import check_no_times
from qhtjax.inference.pieces import replay_pieces
from qhtjax.models.interface import AbstractModel
from qhtjax.records.record import Record
from qhtjax.records.tags import TimeTags
from qhtjax.status import Status, conclude, flag, worst
from qhtjax.tracing import array_module, as_inexact

Trials = Record | TimeTags | Iterable[Record | TimeTags]


def log_likelihood_ratio(
    h0: AbstractModel,
    h1: AbstractModel,
    record: Trials,
    *,
    running: bool = False,
    save_every: int | None = 1,
    times: Any = None,
    combine: bool = False,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> Array:
    """`ln Λ = ln P(record | h1) - ln P(record | h0)`, for each member of the record's batch.

    It is infinite if one hypothesis forbids the record. If both do, that is an error. `record` may
    be an iterable of consecutive pieces, as from `read_pieces`, which are taken one at a time.

    Args:
        running: Give ln Λ at every `save_every` bin edges and the last, along a last axis. For
            time tags, give it at the clicks or the `times` at which `filter` would save.
        combine: Take the members as independent trials, and sum their ln Λ. `record` may then
            also be a list of records of any lengths.
        throw: If `False`, a bad member gets NaN instead of raising.

    >>> import qhtjax as qht
    >>> steady, blinking = qht.scenarios.blinking_emitter()
    >>> burst = qht.Record(dt=1e-6, counts=[0] * 20 + [2, 1, 3, 1])
    >>> bool(qht.log_likelihood_ratio(steady, blinking, burst) > 0)
    True
    """
    if running and combine:
        raise ValueError("Combined trials have no common time: choose `running` or `combine`.")
    if times is not None and not running:
        raise ValueError("`times` say when to give the running ln Λ: also pass `running=True`.")
    options: dict[str, Any] = {"solver": solver, "throw": throw, "progress": progress}
    if running:
        options |= {"save_every": save_every, "times": times}
    (null, rival), status = _log_likelihoods([h0, h1], record, combine, options)
    return conclude(rival.minus(null), status, throw)


def posterior(
    hypotheses: Sequence[AbstractModel],
    record: Trials,
    *,
    priors: Any = None,
    combine: bool = False,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> Array:
    """The probability of each of two or more `hypotheses` given `record`, along a last axis.

    `priors` are equal by default. The other options are those of `log_likelihood_ratio`.
    """
    if not isinstance(hypotheses, Sequence) or len(hypotheses) < 2:
        raise ValueError("`hypotheses` must be a list of two or more models.")
    priors, valid = check_priors(priors, len(hypotheses))
    options = {"solver": solver, "throw": throw, "progress": progress}
    totals, status = _log_likelihoods(hypotheses, record, combine, options)
    rounded, error = (jnp.stack(part, -1) for part in zip(*totals, strict=True))
    best = jax.lax.stop_gradient(rounded.max(-1, keepdims=True))
    probabilities = weigh(rounded - best + error, priors)
    impossible = flag(Status.IMPOSSIBLE_RECORD, jnp.isnan(probabilities).any(-1))
    return conclude(probabilities, worst(status, valid, impossible), throw)


def weigh(log_likelihoods: Array, priors: Any) -> Array:
    """Bayes's rule along the last axis."""
    priors = jnp.broadcast_to(jnp.asarray(priors, log_likelihoods.dtype), log_likelihoods.shape)
    return jax.nn.softmax(log_likelihoods + jnp.log(priors))


def check_priors(priors: Any, count: int) -> tuple[Any, Any]:
    """`priors` as an array, equal by default, and their `Status`."""
    priors = np.full(count, 1 / count) if priors is None else as_inexact(priors, "`priors`")
    if priors.shape != (count,):
        raise ValueError(f"`priors` must hold {count} numbers, one for each hypothesis.")
    values = array_module(priors).asarray(priors)
    return priors, flag(
        Status.BAD_PROBABILITY, ~((values >= 0).all() & (abs(values.sum() - 1) < 1e-5))
    )


def _log_likelihoods(
    models: Sequence[AbstractModel], record: Any, combine: bool, options: dict[str, Any]
) -> tuple[Sequence[LogSum], Any]:
    """Each model's log-likelihood, at the saved edges if they are wanted, and the `Status`."""
    records = record if combine and isinstance(record, Sequence) and record else [record]
    runs = [_replay(models, each, **options) for each in records]
    totals, status = runs[0].log_likelihoods, runs[0].status
    if combine:
        totals = tuple(
            _combine(parts) for parts in zip(*(run.log_likelihoods for run in runs), strict=True)
        )
        status = worst(*(run.status.max() for run in runs))
    forbidden = jnp.stack([total.rounded for total in totals]).max(0) == -jnp.inf
    status = worst(status, flag(Status.IMPOSSIBLE_RECORD, forbidden))
    return runs[0].saved.log_likelihoods if "save_every" in options else totals, status


def _replay(
    models: Sequence[AbstractModel], record: Any, *, throw: bool, times: Any = None, **options: Any
) -> Any:
    if isinstance(record, TimeTags):
        return replay_tags(models, record, times=times, **options)[0]
    check_no_times(times)
    if "save_every" in options:
        options["want"] = lambda _: Wanted(log_likelihoods=True)
    return replay_pieces(models, record, throw=throw, **options)[0]


def _combine(parts: Sequence[LogSum]) -> LogSum:
    trials = jax.tree.map(
        lambda *leaves: jnp.concatenate([leaf.ravel() for leaf in leaves]), *parts
    )
    start = LogSum(jnp.zeros((), trials.error.dtype), trials.error.sum())
    return jax.lax.scan(_add_trial, start, trials.rounded)[0]


def _add_trial(total: LogSum, term: Array) -> tuple[LogSum, None]:
    return total.plus(term), None
