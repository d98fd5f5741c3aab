"""What a fit found, and what a user must know before trusting it."""

from typing import Any

import equinox as eqx
import numpy as np
import scipy.linalg

from qhtjax.inference.fitting.box import Box
from qhtjax.inference.fitting.search import Summit

_INVOLVED = 0.02  # the least share that a parameter has in a flat direction


class Fit(eqx.Module):
    """The result of `fit`. Print it for a table and its `notes`.

    Attributes:
        parameters: The best values, as a pytree like `start`.
        standard_errors: The same pytree, from the curvature of ln L. A complex one holds those of
            the real and imaginary parts. On a bound, it is the distance inwards over which ln L
            falls by ½. It is infinite for a parameter that the record does not fix, and NaN if
            the search did not converge.
        model: What `build` gives for `parameters`.
        log_likelihood: Of all the records together.
        names, values, covariance: Of each real number in the parameters.
        on_bound: The names of those that lie on a bound.
        undetermined: The names in each combination that the record does not fix.
        notes: A sentence for each of these cases.
    """

    parameters: Any
    standard_errors: Any
    model: Any
    log_likelihood: float
    values: np.ndarray
    covariance: np.ndarray
    names: tuple[str, ...] = eqx.field(static=True)
    converged: bool = eqx.field(static=True)
    iterations: int = eqx.field(static=True)
    on_bound: tuple[str, ...] = eqx.field(static=True)
    undetermined: tuple[tuple[str, ...], ...] = eqx.field(static=True)
    notes: tuple[str, ...] = eqx.field(static=True)

    def __str__(self) -> str:
        width, errors = max(map(len, self.names)), np.sqrt(self.covariance.diagonal())
        rows = zip(self.names, self.values, errors, strict=True)
        lines = [f"{name:{width}}  {with_error(value, error)}" for name, value, error in rows]
        return "\n".join([*lines, f"ln L = {self.log_likelihood:.3f}", *self.notes])


def with_error(value: float, error: float) -> str:
    """Both, as far as the second digit of the error."""
    if not 0 < error < np.inf:
        return f"{value:.6g}" + (" (held)" if error == 0 else f" ± {error}")
    last = int(np.floor(np.log10(error))) - 1
    power = int(np.floor(np.log10(max(abs(value), error))))
    if -4 < power < 7:
        return " ± ".join(f"{round(x, -last):.{max(-last, 0)}f}" for x in (value, error))
    both = " ± ".join(f"{x / 10.0**power:.{power - last}f}" for x in (value, error))
    return f"({both})e{power}"


def flat_directions(summit: Summit) -> np.ndarray:
    """Rows that span the flat directions in scaled coordinates, each with few parameters."""
    flat = summit.shape.axes[:, summit.shape.curvatures == 0].T
    if not len(flat):
        return flat
    pivots = np.sort(scipy.linalg.qr(flat, mode="r", pivoting=True)[1][: len(flat)])
    rows = np.linalg.solve(flat[:, pivots], flat)
    return np.where(abs(rows) > _INVOLVED * abs(rows).max(1, keepdims=True), rows, 0)


def covariance(summit: Summit, box: Box) -> np.ndarray:
    """Of the values. It is right for what the record fixes, even if it does not fix all."""
    slopes = np.where(summit.on_bound, 0, box.slopes(summit.point))
    root = slopes[:, None] * summit.shape.whitening
    inner = root @ root.T + np.diag(summit.on_bound * summit.inwards**2)
    loose = np.flatnonzero(flat_directions(summit).any(0))
    inner[loose], inner[:, loose] = np.nan, np.nan
    inner[loose, loose] = np.inf
    result = np.zeros((len(box.free),) * 2)
    result[np.ix_(box.free, box.free)] = inner
    return result


def flat_note(names: list[str], changes: np.ndarray, values: np.ndarray) -> str:
    """A sentence about parameters that can move by `changes` together, with no effect."""
    if len(names) == 1:
        return f"The likelihood does not depend on `{names[0]}` here. Hold it, or start elsewhere."
    changes = changes / changes[0] * (abs(values[0]) / 100 or 1) if changes[0] else changes
    moves = [
        f"`{name}` by {change:+.3g}" + (f" ({100 * change / abs(value):+.2g}%)" if value else "")
        for name, change, value in zip(names, changes, values, strict=True)
    ]
    return (
        f"These cannot be told apart: moving {', '.join(moves[:-1])} and {moves[-1]} leaves the "
        "likelihood as it is. Hold one of them."
    )
