"""What every smoother returns."""

from typing import Any

import equinox as eqx
from jax import Array


class Smoothed(eqx.Module):
    """The result of `smooth`. Leading axes `...` are the record's batch.

    Attributes:
        times: `(edges,)`, the saved bin edges.
        states: `(..., edges, ...)`, as `filter` gives them. For a hybrid model, the distribution
            of its hidden process.
        expectations: `(..., edges, observables)`.
        means: `(..., edges, variables)`, the mean of a classical or hidden process that has
            coordinates.
        state_errors: The standard errors of `states`, or `None` if nothing was sampled.
        expectation_errors: The same for `expectations`.
        log_likelihood: Of the record, and of the `final_effect` if there is one.
    """

    times: Array
    states: Any
    log_likelihood: Array
    status: Array
    expectations: Array | None = None
    means: Array | None = None
    state_errors: Any = None
    expectation_errors: Array | None = None
