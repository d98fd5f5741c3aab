"""A result with its uncertainty."""

import equinox as eqx
from jax import Array


class Estimate(eqx.Module):
    """A `value`, its `standard_error`, and the confidence interval from `low` to `high`."""

    value: Array
    standard_error: Array
    low: Array
    high: Array
