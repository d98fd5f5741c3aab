"""Choosing the tilt from trial populations, whose records count for nothing else."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.engine.resampling import log_sum, normalise
from qhtjax.engine.tilted.cloud import Cloud
from qhtjax.engine.tilted.population import Population, Tilt

_STRAIN = 2.0  # of one stride, to aim for
_TRUSTED = 3.0  # how far a population can see, in standard deviations of ln Λ
_HOPELESS = 40.0  # a threshold further than this is beyond any float


class Aim(NamedTuple):
    """What a run is for.

    Attributes:
        threshold: The value of ln Λ that the tilted records should end at.
        lowest, highest: The limits of the tilt.
        log_false_alarm: If below 0, the threshold moves until it has this chance under h0.
    """

    threshold: Any
    lowest: Any = -float("inf")
    highest: Any = float("inf")
    log_false_alarm: Any = 0.0


def bisect(is_below: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Where `is_below` stops holding, or the nearer limit."""

    def halve(_: Any, limits: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (limits[0] + limits[1]) / 2
        below = is_below(middle)
        return jnp.where(below, middle, limits[0]), jnp.where(below, limits[1], middle)

    return jax.lax.fori_loop(0, 20, halve, (low, high))[1]


def saddle(cloud: Cloud, threshold: Array, low: Array, high: Array) -> Array:
    """The s at which `μ(s) - s·threshold` is least."""
    return bisect(
        lambda s: cloud.mean_evidence(normalise(cloud.tilted(s))[0]) < threshold, low, high
    )


def improve(trial: Population, tilt: Tilt, aim: Aim, longest: int) -> tuple[Tilt, Array]:
    """A better tilt than the one that `trial` had, and whether that one was close."""
    cloud = trial.final
    weights = normalise(cloud.tilted(tilt.s))[0]
    mean = cloud.mean_evidence(weights)
    spread = jnp.sqrt((weights * (cloud.finite_evidence - mean) ** 2).sum())

    def too_many_alarms(threshold: Array) -> Array:
        return log_sum(cloud.logs[0], cloud.evidence >= threshold) > aim.log_false_alarm

    found = bisect(too_many_alarms, cloud.finite_evidence.min(), cloud.finite_evidence.max())
    threshold = jnp.where(aim.log_false_alarm < 0, found, tilt.threshold)

    reachable = abs(threshold - mean) < _HOPELESS * spread
    reach = jnp.where(reachable, _TRUSTED / spread, 0)
    limits = jnp.array([jnp.minimum(tilt.s - reach, 0), jnp.maximum(tilt.s + reach, 1)])
    s = saddle(cloud, threshold, *jnp.clip(limits, aim.lowest, aim.highest))
    s = jnp.where(spread > 0, s, jnp.clip(jnp.where(mean < threshold, 1, 0), *aim[1:3]))

    former = tilt.stride.astype(s.dtype)
    stride = jnp.clip(jnp.round(former * _STRAIN / trial.strain), 1, longest)
    close = (abs(s - tilt.s) * spread < 1.5) & (abs(jnp.log(stride / former)) < 0.75)
    return Tilt(s, threshold, stride.astype(jnp.int32)), close
