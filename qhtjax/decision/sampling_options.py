"""Checks on the options that the Monte Carlo of sequential and many-way tests share."""

from typing import Any

import equinox as eqx

from qhtjax.engine.loop import Steppers
from qhtjax.engine.noise import check_key
from qhtjax.status import python_integer, python_number
from qhtjax.tracing import forbid_derivative, is_concrete

MOST_TRAJECTORIES = 2**30


def check_sampling(key: Any, trajectories: Any, confidence: Any) -> int:
    """The number of trajectories."""
    check_key(key)
    if python_number(confidence, "confidence") >= 1:
        raise ValueError(f"`confidence` must lie between 0 and 1, not {confidence}.")
    count = python_integer(trajectories, "trajectories")
    if count > MOST_TRAJECTORIES:
        raise ValueError(
            f"`trajectories` is {count:.3g}, and the limit is {MOST_TRAJECTORIES:.3g}."
        )
    return count


def without_derivative(inputs: tuple[Steppers, Any], message: str) -> tuple[Steppers, Any]:
    """`inputs`, but raise `message` if a derivative flows through any of them."""
    traced, rest = eqx.partition(inputs, lambda x: eqx.is_inexact_array(x) and not is_concrete(x))
    return inputs if is_concrete(traced) else eqx.combine(forbid_derivative(traced, message), rest)
