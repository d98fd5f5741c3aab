"""Checks on the options that the Monte Carlo of sequential and many-way tests share."""

from typing import Any

from qhtjax.decision.weighted import check_confidence
from qhtjax.engine.noise import check_key
from qhtjax.status import python_integer

MOST_TRAJECTORIES = 2**30


def check_sampling(key: Any, trajectories: Any, confidence: Any) -> int:
    """The number of trajectories."""
    check_key(key)
    check_confidence(confidence)
    count = python_integer(trajectories, "trajectories")
    if count > MOST_TRAJECTORIES:
        raise ValueError(
            f"`trajectories` is {count:.3g}, and the limit is {MOST_TRAJECTORIES:.3g}."
        )
    return count
