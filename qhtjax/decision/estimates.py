"""Monte Carlo estimates with their uncertainty."""

import jax.numpy as jnp
from jax import Array

from qhtjax.engine.estimates import Estimate, normal_reach


def proportion(events: Array, trials: Array, confidence: float) -> Estimate:
    """The chance of an event, with Wilson's score interval.

    With no events the interval runs from 0 to about `3.8/trials` at 95%, and the standard error
    is that of one event, so neither claims certainty.
    """
    z = normal_reach(confidence)
    value, half = events / trials, z**2 / (2 * trials)
    reach = value + half + jnp.sqrt(half * (half + 2 * value * (1 - value)))
    high = jnp.where(value < 1, jnp.minimum(reach / (1 + 2 * half), 1), 1)
    variance = jnp.maximum(value * (1 - value), 1 / (trials + 1))
    return Estimate(value, jnp.sqrt(variance) / jnp.sqrt(trials), value**2 / reach, high)


def weighted_sum(first: Estimate, second: Estimate, weights: tuple[Array, Array]) -> Estimate:
    """Combine independent estimates. The intervals' arms add in quadrature (Newcombe's method)."""

    def quadrature(a: Array, b: Array) -> Array:
        return jnp.hypot(weights[0] * a, weights[1] * b)

    value = weights[0] * first.value + weights[1] * second.value
    return Estimate(
        value,
        quadrature(first.standard_error, second.standard_error),
        value - quadrature(first.value - first.low, second.value - second.low),
        value + quadrature(first.high - first.value, second.high - second.value),
    )
