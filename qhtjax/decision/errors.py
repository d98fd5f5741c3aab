"""How often the likelihood-ratio test is wrong."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.decision.estimates import proportion, weighted_sum
from qhtjax.decision.rare import rare_errors, threshold_for
from qhtjax.decision.slopes import with_slopes
from qhtjax.decision.weighted import default_spacing, sampler_of
from qhtjax.engine.chunks import progress_bar
from qhtjax.engine.estimates import Estimate, check_confidence, guard_error_bars
from qhtjax.engine.histograms import TiltedRecords
from qhtjax.engine.kernel import choose_backend
from qhtjax.engine.monte_carlo import Tally, Test, count_errors
from qhtjax.engine.noise import check_key, check_trajectories
from qhtjax.engine.resampling import without_derivative
from qhtjax.engine.tuning import on_host
from qhtjax.inference.preparation import edge_times, plan_all, schedule_for
from qhtjax.inference.scoring import direct_records
from qhtjax.models.edges import edge_status
from qhtjax.models.interface import LIKELIHOODS, AbstractModel, Clock, check_testable
from qhtjax.status import Status, conclude, enforce, flag, python_integer, python_number, worst
from qhtjax.tracing import array_module, as_inexact, held, is_concrete, run_once

# Steps of 1.4% in |ln Λ| from 1e-2 to 1e4, so that one grid suits any strength of evidence.
_ROC_THRESHOLDS = 1e-2 * np.sinh(np.linspace(-1, 1, 2047) * np.arcsinh(1e6))
_FIXED_FALSE_ALARM = (
    "The threshold that `false_alarm` finds has no derivative. Pass it as `log_threshold`, and "
    "differentiate `miss + exp(log_threshold)·false_alarm`, whose derivative is that of the miss "
    "at a fixed rate of false alarms."
)


class RocCurve(eqx.Module):
    """Both errors at the end of the record, for each of the ascending `log_thresholds`."""

    log_thresholds: Array
    false_alarm: Estimate
    miss: Estimate


class ErrorsOverTime(eqx.Module):
    """The errors of deciding at each of `times`."""

    times: Array
    false_alarm: Estimate
    miss: Estimate
    bayes_error: Estimate


class ErrorProbabilities(eqx.Module):
    """The result of `error_probabilities`.

    Attributes:
        false_alarm: The chance of deciding for h1 when h0 is true.
        miss: The chance of deciding for h0 when h1 is true.
        bayes_error: Their mean, weighted by the priors for which `log_threshold` is optimal.
    """

    false_alarm: Estimate
    miss: Estimate
    bayes_error: Estimate
    roc: RocCurve
    over_time: ErrorsOverTime
    log_threshold: Array
    status: Array


def error_probabilities(
    h0: AbstractModel,
    h1: AbstractModel,
    *,
    key: Array,
    dt: float,
    duration: float,
    trajectories: int,
    log_threshold: Any = 0.0,
    sampler: str = "direct",
    false_alarm: float | None = None,
    confidence: float = 0.95,
    save_every: int | None = None,
    roc_thresholds: Any = None,
    solver: Any = None,
    backend: str = "auto",
    chunk_size: int | None = None,
    throw: bool = True,
    progress: bool = True,
) -> ErrorProbabilities:
    """Estimate the errors of the test that decides for h1 when `ln Λ ≥ log_threshold`.

    Each hypothesis is simulated while both filters run. No record is stored, so memory does not
    grow with the bins or the trajectories, and the chunks change results only by rounding. Every
    `.value` has a derivative, by the models and by the thresholds. For a run that can be
    interrupted, see `resumable_errors`.

    Args:
        trajectories: How many to simulate for each hypothesis.
        sampler: "direct" counts errors. "tilted" weights and resamples records near the threshold,
            which reaches errors of 1e-12 and below, and keeps a few numbers for each trajectory.
        false_alarm: For the tilted sampler, in place of `log_threshold`: a first run finds the
            Neyman-Pearson threshold for this rate, and a second one its errors.
        confidence: The level of the intervals from `.low` to `.high`.
        save_every: The bins between the times in `.over_time`. By default it has 20 to 40 times.
        roc_thresholds: The thresholds on ln Λ for `.roc`. By default, 2047 from -1e4 to 1e4.
        backend: "auto", "xla", or "kernel" for the fused GPU kernel.
        chunk_size: The most trajectories in one call to the device.
        throw: If `False`, a bad model gives NaN and a `.status` instead of raising.

    >>> import jax, qhtjax as qht
    >>> h0, h1 = qht.scenarios.rabi_frequency()
    >>> errors = qht.error_probabilities(
    ...     h0, h1, key=jax.random.key(0), dt=0.1, duration=10, trajectories=4000
    ... )
    >>> bool(errors.bayes_error.low < errors.bayes_error.value < errors.bayes_error.high < 0.5)
    True
    """
    check_testable(h0, h1)
    check_key(key)
    _check_sampler(sampler, chunk_size, false_alarm, log_threshold)
    rate = None if false_alarm is None else check_false_alarm(false_alarm)
    confidence = check_confidence(confidence)
    count = check_trajectories(trajectories)
    chunk = None if chunk_size is None else python_integer(chunk_size, "chunk_size")
    clock = Clock.covering(duration, dt)
    schedule = schedule_for(
        clock, default_spacing(int(clock.bins)) if save_every is None else save_every
    )
    steppers, planned = plan_all(
        [h0, h1], clock, solver=solver, throw=throw, draws=True, purpose=LIKELIHOODS
    )
    block = min(stepper.longest_block for stepper in steppers)
    schedule = dataclasses.replace(schedule, longest_block=block)
    backend = choose_backend(backend)
    test, valid = _test(log_threshold, roc_thresholds, steppers[0].dtype)
    if throw and is_concrete(valid):
        enforce(None, valid)

    fixed, limits = held((steppers, test))
    if sampler == "direct":
        options: dict[str, Any] = {"chunk": chunk, "backend": backend, "throw": throw}
        with progress_bar(2 * count, progress and on_host(fixed, key, limits)) as bar:
            tallies = [
                count_errors(fixed, truth, schedule, key, limits, count, progress=bar, **options)
                for truth in (0, 1)
            ]
        status = worst(planned, valid, *(tally.status for tally in tallies))
        trials = np.array(count, steppers[0].dtype)
        estimates = run_once(_estimate, tallies, limits, trials, confidence)
        sampling: Any = direct_records([h0, h1], steppers, key, clock, solver, schedule, count)
    else:
        tilted = sampler_of(h0, fixed, schedule, count, progress)
        tilted = dataclasses.replace(tilted, backend=backend)
        if rate is not None:
            steppers = without_derivative(steppers, _FIXED_FALSE_ALARM)
            search, key = jax.random.split(key)
            threshold, found = threshold_for(tilted, search, rate, confidence)
            test, limits = (each._replace(log_threshold=threshold) for each in (test, limits))
            valid = worst(valid, found)
        estimates, tilt, found = rare_errors(tilted, key, limits, confidence)
        status = worst(planned, valid, found, edge_status((h0, h1), clock))
        sampling = eqx.Partial(lambda same: same, TiltedRecords(steppers, key, tilt, tilted))
    estimates = with_slopes(estimates, sampling, test, throw)
    final, by_time, by_threshold = guard_error_bars(conclude(estimates, status, throw))
    return ErrorProbabilities(
        *final,
        roc=RocCurve(test.others, *by_threshold),
        over_time=ErrorsOverTime(edge_times(clock, schedule), *by_time),
        log_threshold=test.log_threshold,
        status=status,
    )  # type: ignore[misc]


def _check_sampler(sampler: str, chunk_size: Any, false_alarm: Any, log_threshold: Any) -> None:
    if sampler not in ("direct", "tilted"):
        raise ValueError(f'`sampler` must be "direct" or "tilted", not {sampler!r}.')
    if sampler == "tilted" and chunk_size is not None:
        raise ValueError(
            "The tilted `sampler` resamples whole populations, so it takes no `chunk_size`. "
            "Leave that out."
        )
    if false_alarm is not None and sampler == "direct":
        raise ValueError(
            '`false_alarm` needs `sampler="tilted"`. For the direct sampler, pass the result to '
            "`qht.neyman_pearson_threshold`."
        )
    if false_alarm is not None and not is_zero(log_threshold):
        raise ValueError("`false_alarm` sets the threshold, so give either it or `log_threshold`.")


def is_zero(threshold: Any) -> bool:
    """Whether `threshold` is known now to be the default."""
    return is_concrete(threshold) and np.array_equal(threshold, 0)


def check_false_alarm(false_alarm: Any) -> float:
    if python_number(false_alarm, "false_alarm") >= 1:
        raise ValueError(f"`false_alarm` must lie between 0 and 1, not {false_alarm}.")
    return float(false_alarm)


def check_threshold(log_threshold: Any) -> tuple[Any, Any]:
    """`log_threshold` as an array, and its `Status`."""
    threshold = as_inexact(log_threshold, "`log_threshold`")
    if threshold.shape:
        raise ValueError("`log_threshold` must be one number.")
    return threshold, flag(Status.BAD_PROBABILITY, array_module(threshold).isnan(threshold))


def _test(log_threshold: Any, roc_thresholds: Any, dtype: Any) -> tuple[Test, Any]:
    threshold, valid = check_threshold(log_threshold)
    others = as_inexact(
        _ROC_THRESHOLDS if roc_thresholds is None else roc_thresholds, "`roc_thresholds`"
    )
    if others.ndim != 1 or not others.size:
        raise ValueError("`roc_thresholds` must be a list of numbers.")
    xp = array_module(others)
    valid = worst(valid, flag(Status.BAD_PROBABILITY, xp.isnan(others).any()))
    return Test(threshold.astype(dtype), xp.sort(others).astype(dtype)), valid


def _estimate(tallies: list[Tally], test: Test, trials: Array, confidence: float) -> Any:
    def estimate(counts: Any) -> list[Estimate]:
        return [proportion(count.as_float(trials.dtype), trials, confidence) for count in counts]

    by_time = estimate(tally.by_time for tally in tallies)
    priors = jax.nn.sigmoid(test.log_threshold), jax.nn.sigmoid(-test.log_threshold)
    by_time.append(weighted_sum(by_time[0], by_time[1], priors))
    final = jax.tree.map(lambda leaf: jnp.asarray(leaf[-1]), by_time)
    return final, by_time, estimate(tally.by_threshold for tally in tallies)
