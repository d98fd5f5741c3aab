"""Drawing a current: from a Gaussian with the bin's own moments, unless it is strong."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.sparse import Operator, dagger, diagonal, identity_like, norm, times
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Outcome
from qhtjax.solvers.rows import Rows
from qhtjax.tracing import held, is_concrete, once, sqrt

_STRONG = 0.4  # the squared range of a normal operator's signal above which a bin is not Gaussian
LEAST_VARIANCE = 1e-2


def is_resolved(spread: Any, size: Any) -> Any:
    """`is_strong` for a normal operator of norm `size`, whose centred signal has norm `spread`."""
    resolved = ((2 * spread) ** 2 > _STRONG) | (size > 2)
    return resolved if is_concrete(resolved) else once(resolved)


def is_strong(operators: Operator) -> Any:
    """Whether each is normal, and its outcome a visible mixture of Gaussians."""
    operators = held(operators)
    adjoints, sizes = dagger(operators), norm(operators)
    rounding = 32 * np.finfo(sizes.dtype).eps * sizes**2
    normal = norm(operators @ adjoints - adjoints @ operators) <= rounding
    signals = operators + adjoints
    centred = signals - times(diagonal(signals).real.mean(-1), identity_like(signals))
    return is_resolved(
        norm(centred) * normal.astype(sizes.dtype), sizes * normal.astype(sizes.dtype)
    )


def has_strong_spectrum(values: Array) -> Any:
    """`is_strong` for the operator with these eigenvalues."""
    values = held(values)
    return is_resolved(2 * abs(values.real - values.real.mean()).max(), abs(values).max())


def matched_normal(moments: Rows, normal: Array) -> Array:
    """A Gaussian outcome with the bin's own mean and variance: second order, and smooth.

    `moments` are the weight of u, and the weighted means of u and `u² - 1`.
    """
    inverse = 1 / moments[0]
    mean = rows.component(moments, 1) * inverse
    variance = 1 + rows.component(moments, 2) * inverse - mean * mean
    return mean + sqrt(jnp.maximum(variance, LEAST_VARIANCE)) * normal


def with_currents(outcome: Outcome, first: int, *values: Array) -> Outcome:
    currents = outcome.currents
    return outcome._replace(currents=(*currents[:first], *values, *currents[first + len(values) :]))
