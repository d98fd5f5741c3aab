"""How often Wald's test is wrong, and how long it takes."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.decision.estimates import proportion
from qhtjax.decision.sampling_options import check_sampling
from qhtjax.decision.sequential.rule import NO_DERIVATIVE, check_thresholds
from qhtjax.engine.chunks import progress_bar
from qhtjax.engine.estimates import Estimate, normal_reach
from qhtjax.engine.resampling import without_derivative
from qhtjax.engine.stopping import Rule, Stops, run_until_stopped
from qhtjax.engine.tuning import on_host
from qhtjax.inference.preparation import plan_all
from qhtjax.models.interface import LIKELIHOODS, AbstractModel, Clock, check_testable
from qhtjax.status import conclude, python_integer, worst
from qhtjax.tracing import array_module, run_once

_TIMES = 257


class SequentialErrors(eqx.Module):
    """The result of `sequential_errors`. A first axis of length 2 is the true hypothesis.

    Attributes:
        false_alarm: The chance of deciding for h1 within `duration` when h0 is true.
        miss: The chance of deciding for h0 within `duration` when h1 is true.
        undecided: `(2,)`, the chance that neither threshold is reached within `duration`.
        stopping_time: `(2,)`, its mean, in which an undecided test counts as `duration`.
        running: `(2, times)`, the chance that the test has not stopped by each of `times`.
    """

    false_alarm: Estimate
    miss: Estimate
    undecided: Estimate
    stopping_time: Estimate
    running: Estimate
    times: Array
    log_thresholds: Array
    status: Array


def sequential_errors(
    h0: AbstractModel,
    h1: AbstractModel,
    *,
    key: Array,
    dt: float,
    duration: float,
    trajectories: int,
    false_alarm: Any = None,
    miss: Any = None,
    log_thresholds: Any = None,
    sampler: str = "direct",
    confidence: float = 0.95,
    solver: Any = None,
    chunk_size: int | None = None,
    throw: bool = True,
    progress: bool = True,
) -> SequentialErrors:
    """Simulate `sequential_test`, whose thresholds these are, for at most `duration`.

    A trajectory that has stopped costs nothing more, so a generous `duration` is cheap.

    Args:
        trajectories: How many to simulate for each hypothesis.
        sampler: "direct" counts the errors. "tilted" finds them, however rare, from the right
            decisions under the other hypothesis: `P(decide h1 | h0) = E[1/Λ; decide h1 | h1]`.
        chunk_size: The most trajectories in one call to the device.

    >>> import jax, qhtjax as qht
    >>> h0, h1 = (qht.MarkovModel(rates=[[0]], initial=[1], signals=[x]) for x in (-1, 1))
    >>> result = sequential_errors(
    ...     h0, h1, key=jax.random.key(0), dt=0.01, duration=50, trajectories=8000, false_alarm=0.02
    ... )
    >>> round(result.stopping_time.value[0].item()), result.undecided.value.tolist()
    (2, [0.0, 0.0])
    """
    check_testable(h0, h1)
    count = check_sampling(key, trajectories, confidence)
    if sampler not in ("direct", "tilted"):
        raise ValueError(f'`sampler` must be "direct" or "tilted", not {sampler!r}.')
    chunk = None if chunk_size is None else python_integer(chunk_size, "chunk_size")
    thresholds, valid = check_thresholds(false_alarm, miss, log_thresholds, throw)
    clock = Clock.covering(duration, dt)
    steppers, planned = plan_all(
        [h0, h1], clock, solver=solver, throw=throw, draws=True, purpose=LIKELIHOODS
    )
    steppers, thresholds = without_derivative((steppers, thresholds), NO_DERIVATIVE)
    bins, dtype = int(clock.bins), steppers[0].dtype
    thresholds = array_module(thresholds).asarray(thresholds, dtype)
    # Spaced as squares, which resolves early stops under a generous duration.
    edges = np.ceil(np.linspace(0, 1, _TIMES) ** 2 * bins).astype(np.int32)
    rules = Rule(-thresholds, edges), Rule(thresholds[::-1], edges)

    with progress_bar(2 * count, progress and on_host(steppers, key, thresholds)) as bar:
        options: dict[str, Any] = {"chunk": chunk, "progress": bar, "throw": throw}
        stops = [
            run_until_stopped(steppers, truth, key, rule, bins, count, **options)
            for truth, rule in enumerate(rules)
        ]
    status = worst(planned, valid, *(each.status.max() for each in stops))
    settings = thresholds, np.array(dt, dtype), float(confidence), sampler == "tilted"
    *estimates, running = conclude(run_once(_estimate, stops, *settings), status, throw)
    edges, distinct = np.unique(edges, return_index=True)
    running = jax.tree.map(lambda leaf: leaf[:, distinct], running)
    fields: Any = *estimates, running, edges * clock.dt, thresholds, status
    return SequentialErrors(*fields)


def _estimate(
    stops: list[Stops], thresholds: Array, dt: Array, confidence: float, tilted: bool
) -> tuple[Estimate, ...]:
    both = jax.tree.map(lambda *parts: jnp.stack(parts).astype(dt.dtype), *stops)
    trials = both.size[0].sum()
    errors = proportion(both.wrong.sum(1), trials, confidence)
    if tilted:
        # The weights lie in [0, 1], so they vary no more than events with the same mean do.
        reached = proportion(both.weight.sum(1)[::-1], trials, confidence)
        factors = jnp.exp(-abs(thresholds[::-1]))
        errors = jax.tree.map(lambda leaf: leaf * factors, reached)
    running = proportion(both.running.sum(1), trials, confidence)

    mean = (both.mean * both.size).sum(1) / trials
    squares = (both.squares + both.size * (both.mean - mean[:, None]) ** 2).sum(1)
    error = jnp.where(trials > 1, jnp.sqrt(squares / trials / (trials - 1)), jnp.inf)
    reach = normal_reach(confidence) * error
    time = Estimate(mean * dt, error * dt, jnp.maximum(mean - reach, 0) * dt, (mean + reach) * dt)

    def pick(estimate: Estimate, index: Any) -> Estimate:
        return jax.tree.map(lambda leaf: leaf[..., index], estimate)

    return pick(errors, 0), pick(errors, 1), pick(running, -1), time, running
