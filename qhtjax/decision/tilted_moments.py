"""μ(s) and its least value, from tilted records."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.decision.step_error import exponent_error
from qhtjax.decision.weighted import is_trusted, log_mean, share_of, standard_error, with_interval
from qhtjax.engine.estimates import Estimate
from qhtjax.engine.resampling import log_sum, normalise
from qhtjax.engine.scores import score
from qhtjax.engine.tilted.cloud import Cloud
from qhtjax.engine.tilted.pilot import Aim, bisect
from qhtjax.engine.tilted.population import Population, halfway
from qhtjax.engine.tilted.sampler import Sampler
from qhtjax.engine.tuning import on_host
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import compiled, held

_STEEPER = 1.5  # over the standard deviation of ln Λ


class Least(NamedTuple):
    """The least `value` of a function of s in [0, 1], and its standard error."""

    s: Array
    value: Array
    error: Array
    trusted: Array


def late_span(sampler: Sampler, dt: float) -> Any:
    """The time from a population's `middle` cloud to its `final` one."""
    edges = sampler.edges
    return np.array((edges[-1] - edges[halfway(edges)]) * float(dt), sampler.steppers[0].dtype)


def sample_moments(
    sampler: Sampler, key: Array, s: Any, confidence: float
) -> tuple[Estimate, Array]:
    """μ at each of `s`, by a run of its own, and the `Status` of each."""
    step_error = exponent_error(sampler.steppers)

    def one(s: Any) -> tuple[Estimate, Array]:
        found, tilt, status = sampler.run(key, Aim(0.0, s, s))
        s = s.astype(tilt.s.dtype)
        estimate, trusted = compiled(_moment)(found.final, s, step_error, confidence)
        return estimate, worst(status, flag(Status.DEGENERATE_WEIGHTS, ~trusted))

    if on_host(sampler.steppers, key, s) and s.size:
        results = jax.tree.map(lambda *leaves: np.stack(leaves), *map(one, np.ravel(s)))
    else:
        results = jax.lax.map(one, s.ravel())
    return jax.tree.map(lambda leaf: jnp.asarray(leaf.reshape(s.shape)), results)


def _moment(cloud: Cloud, s: Array, step_error: Array, confidence: float) -> tuple[Estimate, Array]:
    forbidden = log_sum(cloud.logs[:, 0], ~cloud.alive).max() > -jnp.inf
    # μ(0) is 0 for any models, although forbidden records make its limit depend on them.
    cloud = jax.tree.map(lambda x: jnp.where(forbidden & (s == 0), held(x), x), cloud)
    value, deviations = _log_moment(cloud, s)
    known = (s == 0) | ((s < 0) & forbidden)
    value = jnp.where(known, jnp.where(s == 0, score(value), jnp.inf), value)
    deviations = jnp.where(known, 0, deviations)
    trusted = is_trusted(deviations) & (value > -jnp.inf) & _has_light_tail(*held((cloud, s)))
    return with_interval(value, deviations, confidence, step_error), known | trusted


def _log_moment(cloud: Cloud, s: Array) -> tuple[Array, Array]:
    """μ(s), and each population's relative deviation from its exponential."""
    value, deviations = log_mean(log_sum(cloud.tilted(s)))
    # Each hypothesis has the total weight 1, whose sampled derivative is therefore noise. The more
    # the hypotheses overlap, the more of that noise is also in the derivative of μ.
    noise = score(log_mean(log_sum(cloud.logs))[0])
    overlap, s = held((jnp.exp(-abs(value)), s))
    return value - overlap * ((1 - s) * noise[0] + s * noise[1]), deviations


def _has_light_tail(cloud: Cloud, s: Array) -> Array:
    """Outside [0, 1] weights are unbounded, and all populations can miss the same heavy tail.

    Such a tail shows as scatter at a steeper tilt, which a normal ln Λ would still bear.
    """
    weights, evidence = normalise(cloud.tilted(s).ravel())[0], cloud.finite_evidence.ravel()
    reach = _STEEPER / jnp.sqrt(weights @ (evidence - weights @ evidence) ** 2)
    steeper = s + jnp.clip(s - jnp.clip(s, 0, 1), -reach, reach)
    return is_trusted(log_mean(log_sum(cloud.tilted(steeper)))[1])


def sample_least(sampler: Sampler, key: Array, threshold: Any) -> tuple[Least, Least, Array]:
    """The least `μ(s) - s·threshold`, the least late growth of μ, and the sampler's `Status`."""
    found, tilt, status = sampler.run(key, Aim(threshold, 0.0, 1.0))
    limited = tilt.threshold + score(jnp.asarray(threshold, tilt.threshold.dtype))
    least, growth = compiled(_both_least)(found, limited, exponent_error(sampler.steppers))
    return least, growth, status


def _both_least(found: Population, threshold: Array, step_error: Array) -> tuple[Least, Least]:
    both = _least(found.final, None, threshold), _least(found.final, found.middle, 0 * threshold)
    least, growth = (
        each._replace(error=jnp.hypot(each.error, share_of(each.value, step_error)))
        for each in both
    )
    return least, growth


def _least(cloud: Cloud, earlier: Cloud | None, threshold: Array) -> Least:
    def slope(cloud: Cloud, s: Array) -> Array:
        return normalise(cloud.tilted(s).ravel())[0] @ cloud.finite_evidence.ravel()

    def rise(s: Array) -> Array:
        return slope(cloud, s) - (0 if earlier is None else slope(earlier, s)) - threshold

    s = bisect(lambda s: held(rise(s)) < 0, jnp.zeros_like(threshold), jnp.ones_like(threshold))
    s = jnp.where((cloud.finite_evidence == 0).all() & (threshold == 0), 0.5, s)
    # A Newton step of length zero carries the implicit derivative of s.
    residue, curvature = jax.jvp(rise, (s,), (jnp.ones_like(s),))
    inside = (abs(residue) < 1e-3 * curvature) & (s > 1e-5) & (s < 1)
    s -= jnp.where(inside, score(residue) / held(jnp.where(inside, curvature, 1)), 0)
    value, deviations = _log_moment(cloud, s)
    trusted = is_trusted(deviations) & (value > -jnp.inf)
    if earlier is not None:
        before, shared = _log_moment(earlier, s)
        value, deviations = value - before, deviations - shared
    return Least(s, value - s * threshold, standard_error(deviations), trusted)
