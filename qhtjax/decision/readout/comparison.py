"""The errors of the three tests on shots that none of them has seen."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.decision.confusion import Confusion
from qhtjax.decision.estimates import proportion, weighted_sum
from qhtjax.engine.estimates import Estimate, normal_estimate
from qhtjax.status import Status
from qhtjax.tracing import run_once

METHODS = "likelihood_ratio", "matched_filter", "boxcar"


class ReadoutErrors(eqx.Module):
    """A `Confusion` for each test, of the labels against its decisions. Print it for a table.

    Attributes:
        gains: For each other test by name, its mean error less that of the likelihood ratio. All
            see the same shots, so this is more precise than their own error bars suggest.
        shots: How many of each class were tested.
    """

    likelihood_ratio: Confusion
    matched_filter: Confusion
    boxcar: Confusion
    gains: dict[str, Estimate]
    classes: np.ndarray
    shots: np.ndarray

    def __str__(self) -> str:
        lines = [f"{self.shots.sum():,} shots. Rows are labels, and columns are decisions."]
        names = list(map(str, self.classes))
        for method in METHODS:
            result = getattr(self, method)
            gain = f", worse by {_shown(self.gains[method])}" if method in self.gains else ""
            lines.append(f"{method.replace('_', ' ')}: error {_shown(result.bayes_error)}{gain}")
            rows = [["", *names]] + [
                [name, *(_shown(result.matrix, (i, j)) for j in range(len(names)))]
                for i, name in enumerate(names)
            ]
            widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
            lines += ["  " + "".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines)

    __repr__ = __str__


def _shown(estimate: Estimate, index: Any = ()) -> str:
    value, error = (np.asarray(x)[index] for x in (estimate.value, estimate.standard_error))
    digits = 1 - math.floor(math.log10(error))
    return f"{value:.{digits}f} ± {error:.{digits}f}"


def compare(
    decisions: dict[str, np.ndarray], labels: np.ndarray, classes: np.ndarray, confidence: float
) -> ReadoutErrors:
    count = len(classes)
    shots, found = np.bincount(labels, minlength=count), {}
    if not shots.all():
        raise ValueError(f"No shot has the label {classes[shots.argmin()]}. Test every class.")
    for method, decided in decisions.items():
        counts = np.bincount(labels * count + decided, minlength=count**2).reshape(count, count)
        estimates = jax.device_get(run_once(_estimates, counts.astype(float), confidence))
        fields: Any = *estimates, np.full(count, 1 / count), np.int32(Status.OK)
        found[method] = Confusion(*fields)
    wrong = {method: (decided != labels).astype(float) for method, decided in decisions.items()}
    gains = {x: _paired(wrong[x] - wrong[METHODS[0]], labels, confidence) for x in METHODS[1:]}
    return ReadoutErrors(**found, gains=gains, classes=classes, shots=shots)


def _estimates(counts: Array, confidence: float) -> tuple[Estimate, ...]:
    shots = counts.sum(1)
    errors = proportion(shots - jnp.diagonal(counts), shots, confidence)
    parts = [jax.tree.map(lambda x, k=k: x[k] / len(x), errors) for k in range(len(shots))]
    ones = jnp.ones_like(shots[0]), jnp.ones_like(shots[0])
    mean = functools.reduce(functools.partial(weighted_sum, weights=ones), parts)
    return proportion(counts, shots[:, None], confidence), errors, mean


def _paired(differences: np.ndarray, labels: np.ndarray, confidence: float) -> Estimate:
    """Where two tests never disagree, the error is that of one disagreement."""
    shots = np.bincount(labels)
    means, squares = (np.bincount(labels, differences**power) / shots for power in (1, 2))
    error = np.sqrt(np.sum(np.maximum(squares - means**2, 1 / shots) / shots)) / len(shots)
    return normal_estimate(means.mean(), error, confidence)
