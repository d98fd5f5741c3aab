"""The moment function of ln Λ, and the bounds that it sets on the errors."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.decision.errors import check_threshold, is_zero
from qhtjax.decision.minimum import minimise, parabola, stencil
from qhtjax.decision.moments import Moment, Pair, gaussian_pair
from qhtjax.decision.tilted_moments import Least, late_span, sample_least, sample_moments
from qhtjax.decision.weighted import is_exact, plan_sampler
from qhtjax.engine.estimates import Estimate, check_confidence, guard_error_bars
from qhtjax.engine.scores import score
from qhtjax.engine.undefined import with_undefined_derivative
from qhtjax.inference.linear import Precision
from qhtjax.models.interface import AbstractModel
from qhtjax.status import Status, conclude, flag, worst
from qhtjax.tracing import array_module, as_inexact, compiled, is_concrete

LARGEST_THRESHOLD = 1e15  # stands in for infinity


class Chernoff(eqx.Module):
    """The result of `chernoff`.

    Attributes:
        s: Where μ(s) is least.
        exponent: `-min μ(s)`.
        rate: The limit of `exponent/duration` on long records, or `None` if a model depends on
            time. It is infinite if the exponent outgrows the duration, and NaN if rounding hides
            the limit. A sampled rate is measured over the second half of the record.
        false_alarm: The best bound `exp[μ(s) - sγ]` at the log threshold γ, for s in [0, 1].
        miss: The best bound `exp[μ(s) + (1 - s)γ]`.
        bayes_error: The bound on their mean, for the priors that the threshold implies.
        exponent_error, rate_error: Standard errors, which are 0 for an exact result.
        bound_error: The relative standard error of the three bounds.
    """

    s: Array
    exponent: Array
    rate: Array | None
    false_alarm: Array
    miss: Array
    bayes_error: Array
    exponent_error: Array
    rate_error: Array
    bound_error: Array


def certain(value: Array) -> Estimate:
    """An estimate that involved no sampling."""
    return Estimate(value, jnp.zeros_like(value), value, value)


def finish(precision: Precision, value: Any, status: Any, throw: bool) -> Any:
    """An exact result in the user's precision."""
    return precision.finish(conclude(value, status, throw), np.int32(Status.OK))


def log_moment(
    h0: AbstractModel,
    h1: AbstractModel,
    s: Any,
    *,
    duration: float,
    key: Any = None,
    dt: Any = None,
    trajectories: int | None = None,
    confidence: float = 0.95,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> Estimate:
    """`μ(s) = ln E[Λ^s | h0]` (Eq. 69), for a real s or an array of them.

    With `key`, `dt` and `trajectories` it is sampled on binned records of any two models, in one
    tilted run for each s. The other options are those of `error_probabilities`.

    Without them it is exact, for two Gaussian models and a continuous record. Outside [0, 1] the
    moment may diverge, and μ is then infinite. Arrays over bins are equal bins over `duration`.

    >>> import qhtjax as qht
    >>> round(log_moment(*qht.scenarios.force_detection(), 0.5, duration=10).value.item(), 6)
    -0.20268
    """
    s = as_inexact(s, "`s`")
    if jnp.iscomplexobj(s) or (is_concrete(s) and not array_module(s).isfinite(s).all()):
        raise ValueError("`s` must be real and finite.")
    confidence = check_confidence(confidence)
    if not is_exact(h0, h1, "log_moment", key, dt, trajectories):
        options: dict[str, Any] = {"solver": solver, "throw": throw, "progress": progress}
        sampler, status = plan_sampler(
            h0, h1, key=key, dt=dt, duration=duration, trajectories=trajectories, **options
        )
        estimate, found = sample_moments(sampler, key, s, confidence)
        return guard_error_bars(conclude(estimate, worst(status, found), throw))
    with gaussian_pair(h0, h1, duration, "log_moment", s) as (pair, status, precision):
        value, found = compiled(_log_moment)(pair, array_module(s).asarray(s, precision.working))
        value = finish(precision, value, worst(status, found), throw)
    return certain(value)


def _log_moment(pair: Pair, s: Array) -> tuple[Array, Array]:
    points = jnp.append(s.ravel(), jnp.full(1, 0.5, s.dtype))  # where a failure is no divergence
    value, error = pair.moment(points)
    diverges = jnp.isnan(value) & (abs(points - 0.5) > 0.5)
    status = pair.status(Moment(jnp.where(diverges, 0, value), jnp.where(diverges, 0, error)))
    return jnp.where(diverges, jnp.inf, value)[:-1].reshape(s.shape), status


def chernoff(
    h0: AbstractModel,
    h1: AbstractModel,
    *,
    duration: float,
    log_threshold: Any = 0.0,
    key: Any = None,
    dt: Any = None,
    trajectories: int | None = None,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> Chernoff:
    """The Chernoff bounds (Eqs. 67-68) on deciding for h1 when `ln Λ ≥ log_threshold`.

    They are sampled or exact, as `log_moment` is. For constant Gaussian models the cost of the
    exact ones grows as the logarithm of `duration`.

    >>> import qhtjax as qht
    >>> bounds = chernoff(*qht.scenarios.force_detection(), duration=1000)
    >>> round(bounds.exponent.item(), 4), round(bounds.rate.item(), 6)
    (23.9573, 0.023989)
    """
    threshold, valid = check_threshold(log_threshold)
    if not is_exact(h0, h1, "chernoff", key, dt, trajectories):
        options: dict[str, Any] = {"solver": solver, "throw": throw, "progress": progress}
        sampler, status = plan_sampler(
            h0, h1, key=key, dt=dt, duration=duration, trajectories=trajectories, **options
        )
        least, growth, found = sample_least(sampler, key, 0.0)
        bound, other = least, found
        if not is_zero(threshold):
            bound, _, other = sample_least(sampler, key, threshold)
        threshold = array_module(threshold).asarray(threshold, least.s.dtype)
        span = late_span(sampler, dt)
        bounds, trusted = compiled(_sampled)(least, growth, bound, threshold, span)
        bounds = conclude(bounds, worst(status, valid, found, other, trusted), throw)
        bars = {
            name: getattr(bounds, name) for name in ("exponent_error", "rate_error", "bound_error")
        }
        return dataclasses.replace(
            bounds,
            **{name: with_undefined_derivative(x, bounds.exponent) for name, x in bars.items()},
        )
    with gaussian_pair(h0, h1, duration, "chernoff", threshold) as (pair, status, precision):
        threshold = array_module(threshold).asarray(threshold, precision.working)
        bounds, found = compiled(_chernoff)(pair, threshold)
        return finish(precision, bounds, worst(status, valid, found), throw)


def _sampled(
    least: Least, growth: Least, bound: Least, threshold: Array, span: Array
) -> tuple[Chernoff, Array]:
    exponent = jnp.where(least.value < 0, -least.value, score(-least.value))
    rate = -growth.value / span
    errors = least.error, growth.error / span, bound.error
    bounds = Chernoff(least.s, exponent, rate, *_bounds(bound.value, threshold), *errors)
    return bounds, flag(
        Status.DEGENERATE_WEIGHTS, ~(least.trusted & growth.trusted & bound.trusted)
    )


def _bounds(least: Array, threshold: Array) -> tuple[Array, Array, Array]:
    """On false alarms, misses and the Bayes error, given the least `μ(s) - s·threshold`."""
    threshold = jnp.clip(threshold, -LARGEST_THRESHOLD, LARGEST_THRESHOLD)
    log_false_alarm = jnp.minimum(least, jnp.minimum(0, -threshold))  # at s = 0 and 1, μ ≤ 0
    # The Bayes error is E₀[min(π₀, π₁Λ)], which is at most π₀ times the bound on false alarms.
    bayes_error = jnp.exp(log_false_alarm + jax.nn.log_sigmoid(threshold))
    return jnp.exp(log_false_alarm), jnp.exp(log_false_alarm + threshold), bayes_error


def _chernoff(pair: Pair, threshold: Array) -> tuple[Chernoff, Array]:
    threshold = jnp.clip(threshold, -LARGEST_THRESHOLD, LARGEST_THRESHOLD)
    # One loop finds the exponent, the bounds and the rate, so that μ is compiled for it once.
    problems = [(0 * threshold, pair.duration, False), (threshold, pair.duration, False)]
    if not pair.varies:
        horizon, settled, otherwise = _horizon(jax.lax.stop_gradient(pair))
        problems.append((0 * threshold, horizon, True))
    columns = [jnp.array(column) for column in zip(*problems, strict=True)]
    s, depths, moments = jax.lax.map(lambda problem: _least(pair, *problem), columns)
    rate = None
    if not pair.varies:
        rate = jnp.where(settled, depths[2] / horizon, otherwise)
    errors = [jnp.zeros_like(threshold)] * 3
    bounds = Chernoff(s[0], depths[0], rate, *_bounds(-depths[1], threshold), *errors)
    return bounds, pair.status(jax.tree.map(lambda x: x[:2], moments))


def _least(
    pair: Pair, threshold: Array, duration: Array, late: Array
) -> tuple[Array, Array, Moment]:
    """The s in (0, 1) with the least `μ(s) - s·threshold`, minus that value, and μ near it.

    If `late`, μ is replaced by its rate over the second half of `duration`, times `duration`.
    """

    def moment(logits: Array) -> Moment:
        s = jax.nn.sigmoid(logits)
        if pair.varies:
            return pair.moment(s)
        times, (values, errors) = pair.history(s, duration)
        gained = (values[-1] - values[-2]) * (duration / (times[-1] - times[-2]))
        return Moment(jnp.where(late, gained, values[-1]), errors[-1])

    def objective(logits: Array) -> Array:
        value, error = moment(logits)
        flat = (abs(value) <= error).all() & (logits[2] == 0)  # which leaves s at 1/2
        return jnp.where(flat, 0, value) - jax.nn.sigmoid(logits) * threshold

    x = minimise(objective, -math.log(pair.eps) / 2, threshold.dtype).x
    values, errors = moment(stencil(x))
    _, least, slope, curvature = parabola(x, values - jax.nn.sigmoid(stencil(x)) * threshold)
    # A last Newton step carries the implicit derivative of s.
    flat = (abs(values[2]) <= errors[2]) & (threshold == 0)
    inside = (abs(slope) < 0.1 * curvature) & ~flat
    step = jnp.where(inside, -slope / jnp.where(inside, curvature, 1), 0)
    depth = jnp.where(flat, jax.lax.stop_gradient(least) - least, -least - slope * step / 2)
    return jax.nn.sigmoid(x + step), depth, Moment(values[2], errors[2])


def _horizon(pair: Pair) -> tuple[Array, Array, Array]:
    """A time by which μ grows steadily, but no later, since undamped modes magnify rounding.

    Also returns whether there is such a time, and the rate to report if not.
    """
    fastest, half = pair.fastest_rate(), jnp.full(1, 0.5, pair.duration.dtype)
    times, (values, errors) = pair.history(half, 1 / (pair.eps * fastest))
    spans = jnp.diff(times)
    taken = spans > 0
    rates, errors = -jnp.diff(values[:, 0]) / spans, errors[1:, 0] / spans
    allowed = pair.accuracy / 10 * abs(rates) + 100 * pair.eps * fastest
    index = jnp.arange(len(rates))
    # The first spans may be too short to show a rate above their own rounding.
    spoilt = ~(errors <= allowed) & (times[1:] * fastest > 4)
    last = jnp.where(taken & spoilt, index - 1, index[-1]).min()

    def first_agreeing(last: Array) -> Array:
        apart = ~(abs(rates - rates[last]) <= 4 * allowed[last]) & (index <= last)
        return jnp.where(apart, index + 1, 0).max()

    # The spans just before rounding wins may be off by more than their errors say, so a long
    # agreement that ends before them overrules them.
    last = jnp.where((first_agreeing(last - 2) < last - 10) & (last < index[-1]), last - 2, last)
    first = first_agreeing(last)
    settled, grows = first < last, rates[last] > 1.5 * abs(rates[last - 1])
    horizon = jnp.where(settled, times[1 + jnp.minimum(first + 3, last)], pair.duration)
    fades = abs(rates[last]) < 0.6 * rates[last - 1]  # as when μ grows as the logarithm of time
    otherwise = jnp.where(grows, jnp.inf, jnp.where(fades, 0, jnp.nan))
    return horizon, settled, otherwise.astype(times.dtype)
