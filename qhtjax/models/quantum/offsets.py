"""Which operators of an equation may hold a large multiple of the identity."""

import math
from typing import Any

import numpy as np

from qhtjax.models.modulated import terms
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.solvers.centring import LEAST_CENTRE, Centring
from qhtjax.tracing import is_concrete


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
