"""Checks on the options that the Monte Carlo of sequential and many-way tests share."""

from typing import Any

from qhtjax.engine.estimates import check_confidence
from qhtjax.engine.noise import check_key, check_trajectories

MOST_TRAJECTORIES = 2**30


def check_sampling(key: Any, trajectories: Any, confidence: Any) -> int:
    """The number of trajectories."""
    check_key(key)
    check_confidence(confidence)
    return check_trajectories(trajectories, most=MOST_TRAJECTORIES)
