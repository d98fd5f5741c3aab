"""Jump operators from rates."""

from typing import Any

from qhtjax.tracing import is_concrete


def jump(rate: Any, operator: Any, name: str) -> Any:
    """`√rate · operator`, for the parameter called `name`."""
    if is_concrete(rate) and not rate >= 0:
        raise ValueError(f"`{name}` is a rate and must be at least 0, not {rate}.")
    return rate**0.5 * operator.copy()  # JAX ties an array to the precision of its first trace
