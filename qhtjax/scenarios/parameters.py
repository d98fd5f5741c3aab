"""Checking a scenario's parameters under their own names."""

from typing import Any

from qhtjax.tracing import is_concrete


def check_rates(**rates: Any) -> None:
    for name, rate in rates.items():
        if is_concrete(rate) and not rate >= 0:
            raise ValueError(f"`{name}` is a rate and must be at least 0, not {rate}.")


def check_positive(**values: Any) -> None:
    for name, value in values.items():
        if is_concrete(value) and not value > 0:
            raise ValueError(f"`{name}` must be positive, not {value}.")


def jump(rate: Any, operator: Any, name: str) -> Any:
    """`√rate · operator`, for the parameter called `name`."""
    check_rates(**{name: rate})
    return rate**0.5 * operator.copy()  # JAX ties an array to the precision of its first trace
