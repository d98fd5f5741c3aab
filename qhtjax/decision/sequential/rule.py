"""Wald's thresholds, and the first time that ln Λ reaches one."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.status import Status, enforce, flag, worst
from qhtjax.tracing import array_module, as_inexact, forbid_derivative, is_concrete

UNDECIDED = -1

NO_DERIVATIVE = (
    "A derivative through the thresholds of a sequential test would be a wrong zero. Use finite "
    "differences with one key, or differentiate `log_likelihood_ratio`."
)


class SequentialDecision(eqx.Module):
    """Where a sequential test stands, for each member of a batch.

    Attributes:
        hypothesis: 0 or 1, or -1 if ln Λ has reached neither threshold.
        bins: How many bins the test has used: up to its decision, or all of them.
        time: The time of that bin edge.
        log_likelihood_ratio: At that edge.
        log_thresholds: The lower and the upper one.
    """

    hypothesis: Array
    bins: Array
    time: Array
    log_likelihood_ratio: Array
    log_thresholds: Array
    status: Array

    @property
    def decided(self) -> Array:
        return self.hypothesis != UNDECIDED


def check_thresholds(
    false_alarm: Any, miss: Any, log_thresholds: Any, throw: bool
) -> tuple[Any, Any]:
    """The lower and the upper threshold on ln Λ, and their `Status`."""
    if (false_alarm is None) == (log_thresholds is None) or (
        false_alarm is None and miss is not None
    ):
        raise ValueError(
            "Give either `false_alarm` (and `miss`, if it differs) or `log_thresholds`."
        )
    if log_thresholds is None:
        given = [false_alarm, false_alarm if miss is None else miss]
        rates = as_inexact(given, "`false_alarm` and `miss`")
        if rates.shape != (2,):
            raise ValueError("`false_alarm` and `miss` must each be one number.")
        xp = array_module(rates)
        rates = xp.where((rates > 0) & (rates < 1), rates, xp.nan)
        log_thresholds = xp.stack(
            [xp.log(rates[1]) - xp.log1p(-rates[0]), xp.log1p(-rates[1]) - xp.log(rates[0])]
        )
    thresholds = as_inexact(log_thresholds, "`log_thresholds`")
    if thresholds.shape != (2,):
        raise ValueError("`log_thresholds` must hold two numbers: the lower and the upper.")
    lower, upper = array_module(thresholds).asarray(thresholds)
    valid = flag(Status.BAD_THRESHOLDS, ~((lower < 0) & (upper > 0)))
    if throw and is_concrete(valid):
        enforce(None, valid)
    return thresholds, valid


def first_crossing(
    ratios: Array, thresholds: Array, status: Array, clock: tuple[Array, Any, Array, Array]
) -> SequentialDecision:
    """The decision on ln Λ at consecutive bin edges, along a last axis.

    `clock` holds the bins before the first edge, those after which each member ends (or `None`),
    the time of bin 0, and the bin width.
    """
    ratios, thresholds = forbid_derivative((ratios, thresholds.astype(ratios.dtype)), NO_DERIVATIVE)
    ends = ~((thresholds[0] < ratios) & (ratios < thresholds[1]))
    edge = ends.at[..., -1].set(True).argmax(-1).astype(jnp.int32)
    ratio = jnp.take_along_axis(ratios, edge[..., None], -1)[..., 0]
    status = worst(status, flag(Status.IMPOSSIBLE_RECORD, jnp.isnan(ratio)))
    side = jnp.where(ratio >= thresholds[1], 1, jnp.where(ratio <= thresholds[0], 0, UNDECIDED))
    hypothesis = jnp.where(status > 0, UNDECIDED, side).astype(jnp.int32)
    bins, (start, dt) = clock[0] + edge, jax.tree.map(lambda x: x.astype(ratio.dtype), clock[2:])
    if clock[1] is not None:
        bins = jnp.minimum(bins, clock[1])
    time = start + bins.astype(ratio.dtype) * dt
    return SequentialDecision(hypothesis, bins, time, ratio, thresholds, status)
