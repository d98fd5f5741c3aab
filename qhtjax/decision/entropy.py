"""The evidence that a record gives on average: relative entropies and their rates."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.decision.chernoff import certain, finish
from qhtjax.decision.moments import Pair, gaussian_pair
from qhtjax.decision.tilted_moments import late_span
from qhtjax.decision.weighted import (
    is_exact,
    is_trusted,
    log_mean,
    plan_sampler,
    with_interval,
)
from qhtjax.engine.estimates import Estimate, check_confidence, guard_error_bars
from qhtjax.engine.resampling import log_sum, normalise
from qhtjax.engine.tilted.cloud import Cloud
from qhtjax.engine.tilted.pilot import Aim
from qhtjax.engine.tilted.population import Population
from qhtjax.models.interface import AbstractModel
from qhtjax.status import Status, conclude, flag, worst
from qhtjax.tracing import compiled


class RelativeEntropy(eqx.Module):
    """The result of `relative_entropy`.

    Attributes:
        under_h0: `-E[ln Λ | h0]`. It is infinite if h0 can give a record that h1 forbids.
        under_h1: `E[ln Λ | h1]`, likewise.
        rate_under_h0: The growth of `under_h0` in unit time, over the second half of the record.
            On long records it is the rate at which misses fall, at a fixed chance of false alarm.
            It is `None` for an exact result of time-dependent models.
        rate_under_h1: The same for `under_h1`, and for false alarms at a fixed chance of a miss.
    """

    under_h0: Estimate
    under_h1: Estimate
    rate_under_h0: Estimate | None
    rate_under_h1: Estimate | None


def relative_entropy(
    h0: AbstractModel,
    h1: AbstractModel,
    *,
    duration: float,
    key: Any = None,
    dt: Any = None,
    trajectories: int | None = None,
    confidence: float = 0.95,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> RelativeEntropy:
    """The relative entropies between the records of two hypotheses, in nats.

    The options are those of `log_moment`, whose slopes at 0 and 1 these are.

    >>> import qhtjax as qht
    >>> hidden = dict(dynamics=-1.0, process_noise=1.0, initial_mean=[0.0], initial_covariance=0.5)
    >>> h0, h1 = (qht.GaussianModel(observation=gain, **hidden) for gain in (0.0, 3**0.5))
    >>> found = relative_entropy(h0, h1, duration=40)  # the spectra's integrals give 1/8 and 1/4
    >>> print(f"{found.rate_under_h0.value:.6f} {found.rate_under_h1.value:.6f}")
    0.125000 0.250000
    """
    confidence = check_confidence(confidence)
    if is_exact(h0, h1, "relative_entropy", key, dt, trajectories):
        with gaussian_pair(h0, h1, duration, "relative_entropy") as (pair, status, precision):
            values, found = compiled(_exact)(pair)
            values = finish(precision, values, worst(status, found), throw)
        return RelativeEntropy(*jax.tree.map(certain, values))
    options: dict[str, Any] = {"solver": solver, "throw": throw, "progress": progress}
    sampler, status = plan_sampler(
        h0, h1, key=key, dt=dt, duration=duration, trajectories=trajectories, **options
    )
    sides = []
    for truth in (0, 1):
        populations, tilt, found = sampler.run(key, Aim(0.0, float(truth), float(truth)))
        *side, trusted = compiled(_sampled)(populations, tilt.s, late_span(sampler, dt), confidence)
        status = worst(status, found, flag(Status.DEGENERATE_WEIGHTS, ~trusted))
        sides.append(side)
    totals, rates = zip(*sides, strict=True)
    return guard_error_bars(conclude(RelativeEntropy(*totals, *rates), status, throw))


def _exact(pair: Pair) -> tuple[tuple, Array]:
    ends = jnp.arange(2, dtype=pair.duration.dtype)

    def slopes(duration: Array) -> tuple[Array, Array]:
        def moment(s: Array) -> tuple[Array, Array]:
            found = pair.moment(s, duration)
            return found.value, pair.status(found)

        _, slope, status = jax.jvp(moment, (ends,), (jnp.ones_like(ends),), has_aux=True)
        return slope * (2 * ends - 1), status

    if pair.varies:
        totals, status = slopes(pair.duration)
        return (*totals, None, None), status
    (totals, halves), status = jax.lax.map(slopes, jnp.stack([pair.duration, pair.duration / 2]))
    return (*totals, *((totals - halves) * 2 / pair.duration)), status.max()


def _sampled(
    found: Population, truth: Array, span: Array, confidence: float
) -> tuple[Estimate, Estimate, Array]:
    def mean(cloud: Cloud) -> tuple[Array, Array, Array]:
        """A ratio of sums over populations, each one's part in its error, and their masses."""
        weights, logs = normalise(cloud.tilted(truth))
        means, masses = (2 * truth - 1) * cloud.mean_evidence(weights), log_mean(logs)[1]
        value = ((1 + masses) * means).mean()
        return value, (1 + masses) * (means - value), masses

    (total, errors, masses), (before, shared, _) = mean(found.final), mean(found.middle)
    forbidden = log_sum(found.final.logs[:, truth.astype(jnp.int32)], ~found.final.alive)
    infinite = forbidden.max() > -jnp.inf

    def estimate(value: Array, deviations: Array) -> Estimate:
        value, deviations = jnp.where(infinite, jnp.inf, value), jnp.where(infinite, 0, deviations)
        return with_interval(value, deviations, confidence)

    rate = estimate((total - before) / span, (errors - shared) / span)
    return estimate(total, errors), rate, infinite | is_trusted(masses)
