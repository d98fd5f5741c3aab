"""Results as JSON and as tables."""

import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from qhtjax.engine.estimates import Estimate


def to_json(fields: dict[str, Any]) -> str:
    """JSON has no infinity, so it is written as 1e999, which parsers read as one. NaN is null."""
    return json.dumps(fields, default=_plain).replace("Infinity", "1e999").replace("NaN", "null")


def _plain(value: Any) -> Any:
    return fields_of(value) if dataclasses.is_dataclass(value) else np.asarray(value).tolist()


def fields_of(result: Any) -> dict[str, Any]:
    """All but the `status`, since a command stops at a bad one."""
    names = (field.name for field in dataclasses.fields(result))
    return {name: getattr(result, name) for name in names if name != "status"}


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return ["".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def columns(name: str, confidence: float) -> list[str]:
    """The heads of the columns that `cells` fills."""
    return [name, f"{confidence * 100:g}% interval"]


def cells(estimate: Estimate, index: Any = (), digits: int = 4) -> list[str]:
    """A value and its interval. An event that was never seen gets its upper bound."""
    value, low, high = (np.asarray(x)[index] for x in (estimate.value, estimate.low, estimate.high))
    shown = f"< {high:.2g}" if value == low == 0 < high else f"{value:.{digits}g}"
    return [shown, f"{low:.{digits}g} to {high:.{digits}g}"]


def attempt(name: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A result that the others can do without: if it is refused, say why and give `None`."""
    try:
        return jax.device_get(function(*args, **options))
    except ValueError as error:
        print(f"qhtjax: no {name}: {error}", file=sys.stderr)
        return None
