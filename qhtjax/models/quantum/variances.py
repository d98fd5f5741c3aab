"""From the (c, Q, R) of Tsang's "Continuous Quantum Hypothesis Testing" to unit-noise currents."""

from typing import Any

import numpy as np

from qhtjax.models.modulated import as_operator
from qhtjax.models.quantum.equation import INPUT_TOLERANCE
from qhtjax.records.noise import whitening
from qhtjax.tracing import array_module, full_precision


@full_precision
def convert_variances(c: Any, Q: Any, R: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """The homodyne operators, their efficiencies, and any further dissipators."""
    several = isinstance(c, list | tuple) and not np.isscalar(_first_entry(c))
    operators = [as_operator(each, "`c`") for each in (c if several or np.ndim(c) == 3 else [c])]
    quantum, total = whitening(Q, len(operators), "`Q`"), whitening(R, len(operators), "`R`")
    xp = array_module(quantum, total)
    # The excess noise is back-action that the record does not reveal.
    excess, modes = xp.linalg.eigh(quantum.T @ quantum - total.T @ total)
    if xp is np and excess[0] < -INPUT_TOLERANCE * abs(total).max() ** 2:
        raise ValueError("`R` is the total noise, so it must be at least the quantum part `Q`.")

    def combine(weights: Any) -> Any:
        parts = [x * (weight / 2) for weight, x in zip(weights, operators, strict=True)]
        return sum(parts[1:], parts[0])

    if np.ndim(Q) < 2 and np.ndim(R) < 2:
        measured = [
            x * (weight / 2) for weight, x in zip(quantum.diagonal(), operators, strict=True)
        ]
        ratios = (total.diagonal() / quantum.diagonal()) ** 2
        return (
            measured,
            list(xp.where((ratios > 1) & (ratios < 1 + INPUT_TOLERANCE), 1, ratios)),
            [],
        )
    valid = excess >= -INPUT_TOLERANCE * abs(total).max() ** 2
    if xp is np:
        lost = modes * np.sqrt(np.maximum(excess, 0))[None]
    else:  # eigenvectors have no derivative where eigenvalues coincide
        full = quantum.T @ quantum
        lost = xp.linalg.cholesky(
            full - total.T @ total + 8 * float(xp.finfo(full.dtype).eps) * full
        )
    efficiency = xp.where(valid.all(), 1.0, 2.0)  # a traced R below Q fails as an efficiency
    return list(map(combine, total)), [efficiency] * len(operators), list(map(combine, lost.T))


def _first_entry(nested: Any) -> Any:
    """`nested[0][0]` for lists, which is a number if `nested` is one matrix."""
    return nested[0][0] if nested and isinstance(nested[0], list | tuple) else None
