"""Where a space is cut off, and how fast weight would leave it there."""

from typing import Any

import numpy as np

from qhtjax.tracing import is_concrete

Truncated = bool | tuple[int, ...] | None


def as_truncated(value: Any, dimension: int) -> Truncated:
    """The `truncated` argument of a model, with named levels as a sorted tuple."""
    if value is None or isinstance(value, bool | np.bool_):
        return None if value is None else bool(value)
    levels = np.atleast_1d(value if is_concrete(value) else None)
    if levels.dtype == bool and levels.shape == (dimension,):
        levels = np.flatnonzero(levels)
    whole = levels.ndim == 1 and (levels.dtype.kind in "iu" or not levels.size)
    if not whole or ((levels < -dimension) | (levels >= dimension)).any():
        raise ValueError(
            f"`truncated` must be `None`, `True`, `False`, a list of levels below {dimension} or a "
            "boolean mask over the levels, and cannot be traced."
        )
    return tuple(sorted({int(level) % dimension for level in levels})) or False
