"""Which operators of an equation may hold a large multiple of the identity."""

import math
from typing import Any

import numpy as np

from qhtjax.linear.sparse import absolute_sums, diagonal
from qhtjax.models.interface import Clock
from qhtjax.models.matrices import as_sparse
from qhtjax.models.modulated import terms
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.models.quantum.timeline import envelope
from qhtjax.solvers.centring import LEAST_CENTRE, Centring
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, held, is_concrete

_MOST_UNCENTRED = 8.0  # in the units of one bin; it costs float32 about 2e-5 nats a bin


def needed_centring(equation: MasterEquation, dt: Any, dtype: Any) -> Centring:
    """A traced matrix with a diagonal is taken to need it only in float32."""

    def largest(factor: Any) -> float:
        known = not callable(factor) and is_concrete(factor)
        return float(abs(np.asarray(factor)).max()) if known else math.inf

    def may_need(operator: Any) -> bool:
        parts = terms(operator)
        matrices = [as_sparse(part.operator) for part in parts]
        if not is_concrete(matrices):
            return dtype == np.float32 and any(x.layout.has_diagonal for x in matrices)
        means = [float(abs(diagonal(x).mean())) for x in matrices]
        if len(parts) == 1 and 2 * means[0] <= abs(matrices[0]).values.max(initial=0):  # as wide
            return False
        sizes = (x * largest(part.coefficient) for x, part in zip(means, parts, strict=True) if x)
        return sum(sizes) > LEAST_CENTRE / math.sqrt(largest(dt))

    kinds = equation.dissipators, equation.current_operators
    return Centring(*(any(map(may_need, operators)) for operators in kinds))


def offset_status(equation: MasterEquation, clock: Clock, dtype: Any) -> Any:
    """The `Status` of a run that cannot take an offset out of the operators behind currents."""

    def excess(part: Any) -> Any:
        """By how much the mean of a term's matrix exceeds its spread."""
        matrix = as_sparse(held(part.operator))
        levels = diagonal(matrix)
        spreads = absolute_sums(matrix)[1] - abs(levels) + abs(levels - levels.mean())
        return (abs(levels.mean()) - spreads.max()).astype(dtype)

    if dtype != np.float32:
        return np.int32(Status.OK)
    excesses = [list(map(excess, terms(each))) for each in equation.current_operators]
    suspects = [k for k, each in enumerate(excesses) if not is_concrete(each) or max(each) > 0]
    peaks = envelope(equation, clock, dtype).current_operators if suspects else []

    def status(number: int) -> Any:
        factors = held([x.coefficient for x in terms(peaks[number])])
        xp = array_module(factors, excesses[number], clock.dt)
        sizes = xp.asarray([abs(xp.asarray(x)) for x in factors], dtype)
        size = (sizes * xp.asarray(excesses[number])).sum() * xp.sqrt(xp.asarray(clock.dt, dtype))
        return flag(Status.LARGE_OFFSET, size > _MOST_UNCENTRED)

    return worst(*map(status, suspects))
