"""How often each of several hypotheses is taken for each other one."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.decision.estimates import proportion, weighted_sum
from qhtjax.decision.likelihood_ratio import check_priors
from qhtjax.decision.sampling_options import check_sampling
from qhtjax.engine.batch import Simulated, Wanted, run_batch
from qhtjax.engine.chunks import progress_bar
from qhtjax.engine.estimates import Estimate
from qhtjax.engine.loop import LogSum, Schedule, Steppers
from qhtjax.engine.noise import Count
from qhtjax.engine.resampling import without_derivative
from qhtjax.engine.tuning import on_host
from qhtjax.inference.preparation import plan_all
from qhtjax.models.interface import LIKELIHOODS, AbstractModel, Clock, check_testable
from qhtjax.status import Status, conclude, enforce, flag, worst
from qhtjax.tracing import compiled, is_concrete, run_once

MOST_HYPOTHESES = 64

_MOST_NUMBERS = 2**22  # in the results of one batch
_NO_DERIVATIVE = (
    "A derivative through the choice of a hypothesis would be a wrong zero. Use finite differences "
    "with one key, or differentiate `posterior` on simulated records."
)


class Confusion(eqx.Module):
    """The result of `confusion_matrix`.

    Attributes:
        matrix: Entry `[i, j]` is the chance of deciding for hypothesis j when i is true.
        errors: For each hypothesis, the chance of deciding for another when it is true.
        bayes_error: Their mean, weighted by the `priors`.
    """

    matrix: Estimate
    errors: Estimate
    bayes_error: Estimate
    priors: Array
    status: Array


def confusion_matrix(
    hypotheses: Sequence[AbstractModel],
    *,
    key: Array,
    dt: float,
    duration: float,
    trajectories: int,
    priors: Any = None,
    confidence: float = 0.95,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> Confusion:
    """Estimate the errors of choosing the hypothesis with the highest `posterior`.

    Each is simulated `trajectories` times while all the filters run. A tie goes to the later one.

    >>> import jax, qhtjax as qht
    >>> levels = [qht.MarkovModel(rates=[[0]], initial=[1], signals=[x]) for x in (-2, 0, 2)]
    >>> result = confusion_matrix(
    ...     levels, key=jax.random.key(0), dt=1, duration=1, trajectories=4000
    ... )
    >>> [round(x, 1) for x in result.matrix.value[1].tolist()]
    [0.2, 0.7, 0.2]
    """
    if not isinstance(hypotheses, Sequence) or not 2 <= len(hypotheses) <= MOST_HYPOTHESES:
        raise ValueError(f"`hypotheses` must be a list of 2 to {MOST_HYPOTHESES} models.")
    check_testable(*hypotheses)
    count = check_sampling(key, trajectories, confidence)
    priors, valid = check_priors(priors, len(hypotheses))
    if throw and is_concrete(valid):
        enforce(None, valid)
    clock = Clock.covering(duration, dt)
    steppers, planned = plan_all(
        hypotheses, clock, solver=solver, throw=throw, draws=True, purpose=LIKELIHOODS
    )
    dtype = steppers[0].dtype
    steppers, priors = without_derivative((steppers, priors.astype(dtype)), _NO_DERIVATIVE)

    with progress_bar(len(steppers) * count, progress and on_host(steppers, key, priors)) as bar:
        run = clock, key, priors, count, bar, throw
        rows, statuses = zip(*(_row(steppers, k, *run) for k in range(len(steppers))), strict=True)
    status = worst(planned, valid, *statuses)
    estimates = run_once(_estimate, rows, priors, float(confidence))
    fields: Any = *conclude(estimates, status, throw), priors, status
    return Confusion(*fields)


def _row(
    steppers: Steppers,
    truth: int,
    clock: Clock,
    key: Array,
    priors: Array,
    count: int,
    bar: Any,
    throw: bool,
) -> tuple[Array, Array]:
    """How many trajectories of `steppers[truth]` end in each decision, and their `Status`."""
    ordered, bins = steppers[truth:] + steppers[:truth], int(clock.bins)
    kept = ordered[0].state_size + 2 * len(ordered)
    # Equal batches of a second or so, which share one compilation.
    work = bins * sum(stepper.footprint for stepper in steppers)
    batches = -(-count // max(min(_MOST_NUMBERS // kept, max(2**31 // work, 1024)), 1))
    size, root_dt = -(-count // batches), np.array(math.sqrt(clock.dt), priors.dtype)
    own = jax.random.fold_in(key, truth)

    def run(first: Any) -> tuple[Array, Array]:
        source = Simulated(own, Count(np.zeros((), np.uint32), first.astype(np.uint32)), root_dt)
        results = run_batch(ordered, Schedule(bins, bins), source, Wanted(), size, progress=False)
        inputs = results.log_likelihoods, results.status, np.array(truth, np.int32), priors
        return compiled(_tally)(*inputs, jnp.int32(count - first))

    firsts = np.arange(0, count, size, dtype=np.int32)
    if not on_host(steppers, key, priors):
        tallies, statuses = jax.lax.map(run, firsts)
        return tallies.sum(0, dtype=jnp.int32), statuses.max()
    total, status = np.zeros(len(steppers), np.int32), np.int32(Status.OK)
    for first in firsts:
        tally, found = jax.device_get(run(np.array(first)))
        total, status = total + tally, worst(status, found)
        if throw:
            enforce(None, status)
        bar.update(min(size, count - int(first)))
    return total, status  # type: ignore[return-value]


def _tally(
    totals: tuple[LogSum, ...], status: Array, truth: Array, priors: Array, left: Array
) -> tuple[Array, Array]:
    evidence = jnp.roll(jnp.stack([total.minus(totals[0]) for total in totals]), truth, 0)
    status = worst(status, flag(Status.BREAKDOWN, jnp.isnan(evidence).any(0)))
    scores = jnp.where(priors[:, None] > 0, evidence + jnp.log(priors)[:, None], -jnp.inf)
    chosen, counted = (
        len(totals) - 1 - scores[::-1].argmax(0),
        jnp.arange(len(status), dtype=jnp.int32) < left,
    )
    tally = jnp.zeros(len(totals), jnp.int32).at[chosen].add(counted.astype(jnp.int32))
    return tally, jnp.where(counted, status, 0).max()


def _estimate(rows: Sequence[Array], priors: Array, confidence: float) -> tuple[Estimate, ...]:
    counts = jnp.stack(rows)
    trials = counts[0].sum(dtype=jnp.int32)
    events = counts, trials - jnp.diagonal(counts)
    matrix, errors = (
        proportion(x.astype(priors.dtype), trials.astype(priors.dtype), confidence) for x in events
    )
    parts = [jax.tree.map(lambda x, k=k: x[k] * priors[k], errors) for k in range(len(rows))]
    ones = jnp.ones_like(priors[0]), jnp.ones_like(priors[0])
    return matrix, errors, functools.reduce(functools.partial(weighted_sum, weights=ones), parts)
