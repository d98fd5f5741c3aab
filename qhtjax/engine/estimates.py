"""A result with its uncertainty."""

import statistics
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax import Array

from qhtjax.engine.undefined import with_undefined_derivative
from qhtjax.status import python_number

T = TypeVar("T")


class Estimate(eqx.Module):
    """A `value`, its `standard_error`, and the confidence interval from `low` to `high`."""

    value: Array
    standard_error: Array
    low: Array
    high: Array


def check_confidence(confidence: Any) -> float:
    if python_number(confidence, "confidence") >= 1:
        raise ValueError(f"`confidence` must lie between 0 and 1, not {confidence}.")
    return float(confidence)


def normal_reach(confidence: float) -> float:
    """The standard errors on each side of a normal interval."""
    return statistics.NormalDist().inv_cdf((1 + confidence) / 2)


def normal_estimate(value: Any, error: Any, confidence: float) -> Estimate:
    reach = normal_reach(confidence) * error
    return Estimate(value, error, value - reach, value + reach)


def guard_error_bars(tree: T) -> T:
    """`tree`, whose estimates keep the derivative of their value alone. Apply this last."""

    def guard(node: object) -> object:
        if not isinstance(node, Estimate):
            return node
        bars = node.standard_error, node.low, node.high
        return Estimate(
            node.value, *(jax.tree.map(with_undefined_derivative, x, node.value) for x in bars)
        )

    return jax.tree.map(guard, tree, is_leaf=lambda node: isinstance(node, Estimate))
