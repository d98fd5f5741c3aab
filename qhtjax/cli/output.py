"""Results as JSON."""

import dataclasses
import json
from typing import Any

import numpy as np


def to_json(fields: dict[str, Any]) -> str:
    """JSON has no infinity, so it is written as 1e999, which parsers read back as one."""
    return json.dumps(fields, default=_plain).replace("Infinity", "1e999")


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return np.asarray(value).tolist()
