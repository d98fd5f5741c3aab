"""Error probabilities from tilted records."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.decision.step_error import exponent_error
from qhtjax.decision.weighted import is_trusted, log_mean, with_interval
from qhtjax.engine.estimates import Estimate
from qhtjax.engine.monte_carlo import Test
from qhtjax.engine.resampling import log_histogram, log_sum
from qhtjax.engine.tilted.cloud import PLAIN_SHARE, Cloud
from qhtjax.engine.tilted.pilot import Aim
from qhtjax.engine.tilted.population import Population, Tilt
from qhtjax.engine.tilted.sampler import Sampler
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import compiled

_CANDIDATES = 1024  # thresholds for a false-alarm rate


class _Chance(NamedTuple):
    """One error at several thresholds or times.

    Attributes:
        logs: Each population's estimate, along a first axis.
        unseen: The log of what could have escaped them all, where they saw no error or only errors.
        bound: The log of a bound that needs no sampling.
    """

    logs: Array
    unseen: Array
    bound: Array


def rare_errors(
    sampler: Sampler, key: Array, test: Test, confidence: float
) -> tuple[Any, Tilt, Array]:
    """The errors at the end, over time and on the ROC curve; the tilt; and the `Status`."""
    found, tilt, status = sampler.run(key, Aim(test.log_threshold))
    estimates, trusted = compiled(_estimate)(
        found, test, exponent_error(sampler.steppers), confidence
    )
    return estimates, tilt, worst(status, flag(Status.DEGENERATE_WEIGHTS, ~trusted))


def threshold_for(
    sampler: Sampler, key: Array, false_alarm: float, confidence: float
) -> tuple[Array, Array]:
    """The lowest threshold whose upper confidence limit meets `false_alarm`, and its `Status`."""
    aim = Aim(0.0, log_false_alarm=math.log(false_alarm))
    found, tilt, status = sampler.run(key, aim)
    rate = np.array(false_alarm, tilt.s.dtype)
    step_error = exponent_error(sampler.steppers)
    threshold, trusted = compiled(_lowest_threshold)(found.final, rate, step_error, confidence)
    return threshold, worst(status, flag(Status.DEGENERATE_WEIGHTS, ~trusted))


def _estimate(
    found: Population, test: Test, step_error: Array, confidence: float
) -> tuple[Any, Array]:
    threshold = test.log_threshold
    alive = _alive_masses(found.final)
    # At earlier times more records were alive, but never more than all.
    masses = jnp.zeros_like(found.sides[0, :, :, 0]).at[-1].set(alive)
    thresholds = jnp.full(len(masses), threshold)
    by_time = _chances(found.sides, thresholds, masses, found.final, confidence)
    by_time.append(_bayes(by_time[0], by_time[1], threshold))
    over_time = [_interval(chance, step_error, confidence) for chance in by_time]
    final = jax.tree.map(lambda leaf: leaf[-1], over_time)
    curve = _roc(found.final, test.others, confidence)
    roc = [_interval(chance, step_error, confidence) for chance in curve]
    return (final, over_time, roc), ~jnp.isnan(final[0].value + final[1].value)


def _lowest_threshold(
    cloud: Cloud, rate: Array, step_error: Array, confidence: float
) -> tuple[Array, Array]:
    """Choose among values of ln Λ that were seen, each raised beyond its own rounding."""
    seen = cloud.finite_evidence[:, :-2].ravel()
    seen = jnp.append(seen[:: len(seen) // _CANDIDATES], seen.max())
    seen = jnp.append(seen, -jnp.log(rate))  # which is high enough for any models
    rounding = float(jnp.finfo(seen.dtype).eps) ** 0.5 * abs(seen).max()
    candidates = jnp.sort(seen) + jnp.maximum(rounding, jnp.finfo(seen.dtype).tiny)
    chance = _roc(cloud, candidates, confidence)[0]
    alarms = _interval(chance, step_error, confidence)
    allowed = alarms.high <= rate
    index = allowed.argmax()
    # Just below an untrusted candidate there may be a better threshold.
    trusted = allowed.any() & ~jnp.isnan(
        alarms.value[index] + alarms.value[jnp.maximum(index - 1, 0)]
    )
    return jnp.where(allowed.any(), candidates[index], 0), trusted


def _alive_masses(cloud: Cloud) -> Array:
    """The log of each hypothesis's chance of a record that both allow, or 0 if none was seen."""
    masses = log_mean(log_sum(cloud.logs, cloud.alive[:, None]))[0]
    return jnp.where(masses == -jnp.inf, 0, jnp.minimum(masses, 0))


def _roc(cloud: Cloud, thresholds: Array, confidence: float) -> list[_Chance]:
    def histograms(one: Cloud) -> Array:
        cells = jnp.searchsorted(thresholds, one.evidence, side="right")
        return jax.vmap(lambda logs: log_histogram(logs, cells, len(thresholds) + 1))(one.logs).T

    def running(cells: Array, reverse: bool) -> Array:
        def add(total: Array, cell: Array) -> tuple[Array, Array]:
            return (jnp.logaddexp(total, cell),) * 2

        return jax.lax.scan(add, jnp.full_like(cells[0], -jnp.inf), cells, reverse=reverse)[1]

    cells = jax.lax.map(histograms, cloud).swapaxes(0, 1)
    sides = jnp.stack([running(cells[:-1], False), running(cells[1:], True)], -1).swapaxes(0, 1)
    return _chances(sides, thresholds, _alive_masses(cloud)[None], cloud, confidence)


def _chances(
    sides: Array, thresholds: Array, alive: Array, cloud: Cloud, confidence: float
) -> list[_Chance]:
    """False alarms and misses, from `(populations, thresholds, hypotheses, sides)` logs."""
    # Some lanes follow each hypothesis plainly, and would have met an event more common than this.
    blind = math.log(-math.log((1 - confidence) / 2) / (PLAIN_SHARE * cloud.evidence.size))
    chances = []
    for truth, margin in enumerate((-thresholds, thresholds)):
        wrong, right = sides[:, :, truth, 1 - truth], sides[:, :, truth, truth]
        means = log_mean(wrong)[0], log_mean(right)[0]
        common = (means[0] > math.log(0.5)) & (means[1] < means[0])
        logs = jnp.where(common[None], jnp.log1p(-jnp.exp(jnp.minimum(right, 0))), wrong)
        unseen = blind + jnp.minimum(alive[:, truth], alive[:, 1 - truth] + margin)
        unseen = jnp.where(means[0] == -jnp.inf, unseen, -jnp.inf)
        unseen = jnp.where(common & (means[1] == -jnp.inf), blind, unseen)
        chances.append(_Chance(logs, unseen, jnp.minimum(margin, 0)))
    return chances


def _bayes(false_alarm: _Chance, miss: _Chance, threshold: Array) -> _Chance:
    """Both errors come from the same records, so they are added population by population."""
    priors = jax.nn.log_sigmoid(threshold), jax.nn.log_sigmoid(-threshold)
    return jax.tree.map(lambda a, b: jnp.logaddexp(priors[0] + a, priors[1] + b), false_alarm, miss)


def _interval(chance: _Chance, step_error: Array, confidence: float) -> Estimate:
    """Student's interval for the logarithm. An untrusted value is NaN, between 0 and its bound."""
    mean, deviations = log_mean(chance.logs)
    log = with_interval(mean, deviations, confidence, step_error)
    value, unseen, bound = (jnp.exp(x) for x in (mean, chance.unseen, chance.bound))
    trusted, tiny = is_trusted(deviations), jnp.finfo(value.dtype).tiny
    error = jnp.hypot(value * log.standard_error, unseen / -math.log((1 - confidence) / 2))
    low = jnp.exp(log.low) * (1 - jnp.minimum(unseen, 1))
    high = jnp.maximum(jnp.minimum(jnp.exp(log.high) + unseen, bound), jnp.maximum(value, tiny))
    return Estimate(
        jnp.where(trusted, value, jnp.nan),
        jnp.where(trusted, error, jnp.nan),
        jnp.where(trusted, low, 0),
        jnp.where(trusted, high, jnp.maximum(bound, tiny)),
    )
