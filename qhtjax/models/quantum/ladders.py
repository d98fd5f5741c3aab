"""Levels in the middle of a decay ladder, which `hold_up` cannot keep apart from those above.

A level that is held up feeds the next one too much. That does no harm unless the next one has
sunk as deep and the record then revives it, which is refused.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse.csgraph
from jax import Array

from qhtjax.models.modulated import terms
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.solvers.coordinates import holding_floor
from qhtjax.tracing import is_concrete

_BURIED, LOST = 1, 2
_MARGIN = 10.0  # nats above the floor, within which a level may owe its weight to a held one


def find_rungs(equation: MasterEquation, state: Any, unfed: Any) -> tuple[Any, Any]:
    """`unfed` with the levels that only empty ones feed, and `[rung, level]`: what feeds the rest.

    A rung is a level that others feed, that feeds none of them, and that some level cannot reach.
    The matrix is `None` if there is no rung, or if the operators are traced.
    """
    operators = [[term.operator for term in terms(x)] for x in equation.operators]
    if unfed is None or not is_concrete(operators):
        return unfed, None
    links = np.zeros((equation.dimension,) * 2)
    for parts in operators:
        pattern = np.any([np.asarray(x) != 0 for x in parts], 0).astype(float)
        links += pattern + pattern.T @ pattern
    reaches = np.isfinite(scipy.sparse.csgraph.shortest_path(links))
    feeders = reaches & ~np.eye(len(links), dtype=bool)
    rungs = feeders.any(1) & ~reaches.all(1) & ~(feeders & feeders.T).any(1)
    if is_concrete(state):
        starved = rungs & ~(feeders & (np.diagonal(state) != 0)).any(1)
        unfed, rungs = unfed | starved, rungs & ~starved
    return unfed, feeders & rungs[:, None] if rungs.any() else None


def mark(marks: Array, masses: Array, feeders: Array) -> Array:
    """Update each level's mark: 0, buried together with all that feeds it, or `LOST` for good."""
    floor = holding_floor(masses.dtype)
    above = feeders.astype(masses.dtype) @ masses
    starved = feeders.any(1)[:, None] & (above < np.exp(floor + _MARGIN).item())
    buried = starved & (
        (marks == _BURIED) | (masses > 0) & (masses < np.exp(floor + _MARGIN).item())
    )
    lost = (marks == LOST) | buried & (masses > np.exp(-_MARGIN).item())
    return jnp.where(lost, LOST, jnp.where(buried, _BURIED, 0)).astype(marks.dtype)
