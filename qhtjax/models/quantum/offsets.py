"""Which operators of an equation may hold a large multiple of the identity."""

import math
from typing import Any

import jax
import numpy as np

from qhtjax.models.interface import Clock
from qhtjax.models.modulated import terms
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.models.quantum.timeline import envelope
from qhtjax.solvers.centring import LEAST_CENTRE, Centring
from qhtjax.solvers.formats import structured
from qhtjax.tracing import is_concrete

_MOST_UNCENTRED = 8.0  # in the units of one bin; it costs float32 about 2e-5 nats a bin


def needed_centring(equation: MasterEquation, dt: Any, dtype: Any) -> Centring:
    """For dense operators. A traced matrix is taken to need it only in float32."""

    def largest(factor: Any) -> float:
        known = not callable(factor) and is_concrete(factor)
        return float(abs(np.asarray(factor)).max()) if known else math.inf

    def may_need(operator: Any) -> bool:
        parts = terms(operator)
        if not is_concrete([part.operator for part in parts]):
            return dtype == np.float32
        matrices = [np.asarray(part.operator) for part in parts]
        means = [float(abs(x.diagonal().mean())) for x in matrices]
        if len(parts) == 1 and 2 * means[0] <= abs(matrices[0]).max():  # as wide as its mean
            return False
        sizes = (x * largest(part.coefficient) for x, part in zip(means, parts, strict=True) if x)
        return sum(sizes) > LEAST_CENTRE / math.sqrt(largest(dt))

    kinds = equation.dissipators, equation.current_operators
    return Centring(*(any(map(may_need, operators)) for operators in kinds))


def loses_digits(equation: MasterEquation, clock: Clock, dtype: Any) -> bool:
    """Whether a sparse operator behind a current is known to be too far off centre for `dtype`."""

    def excess(part: Any) -> float:
        """By how much the mean of a term's matrix exceeds its spread."""
        matrix = jax.device_get(part.operator)
        diagonal = np.asarray(matrix.diagonal)
        spreads = np.asarray(matrix.column_sums) - abs(diagonal) + abs(diagonal - diagonal.mean())
        return float(abs(diagonal.mean()) - spreads.max())

    parts = [x for each in equation.current_operators for x in terms(each)]
    if dtype != np.float32 or not any(is_concrete(x.operator) and excess(x) > 0 for x in parts):
        return False
    sums = map(terms, envelope(equation, clock, dtype).current_operators)
    sizes = (
        sum(excess(x) * abs(np.asarray(x.coefficient)) for x in each)
        * np.sqrt(np.asarray(clock.dt))
        for each in sums
        if is_concrete(each, clock.dt)
    )
    return any(size > _MOST_UNCENTRED for size in sizes)


def refuse_offsets(equation: MasterEquation, clock: Clock, dtype: Any, run: str) -> None:
    """For a `run` that cannot take the offset out."""
    if loses_digits(equation.map_matrices(structured), clock, dtype):
        raise ValueError(
            f"A measured operator holds a large multiple of the identity, which costs {run} its "
            "digits in float32. Subtract that from the operator and the record, or enable float64."
        )
