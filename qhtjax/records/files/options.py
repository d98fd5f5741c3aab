"""What a user says about a file."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from qhtjax.records.calibration import Calibration
from qhtjax.status import python_integer, python_number

LAYOUT = "time_column", "variable", "axes", "skip_rows", "decimal", "encoding"


@dataclasses.dataclass(kw_only=True)
class Options:
    """The options of `read_record`, checked before the file is opened."""

    dt: float | None = None
    kinds: Any = None
    values: str | None = None
    calibration: Calibration | None = None
    columns: Any = None
    time_column: Any = None
    time_unit: float | None = None
    start: float | None = None
    duration: float | None = None
    variable: Any = None
    axes: Any = None
    gaps: bool = False
    rebin: int | None = None
    skip_rows: int | None = None
    decimal: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        for name in ("dt", "time_unit", "start", "duration"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, python_number(value, name, positive=name != "start"))
        if self.skip_rows is not None:
            self.skip_rows = python_integer(self.skip_rows, "skip_rows", least=0)
        if self.rebin is not None:
            self.rebin = python_integer(self.rebin, "rebin")
        if not isinstance(self.calibration, Calibration | None):
            raise ValueError("`calibration` must be a `qht.Calibration`.")
        self.columns, self.variable, self.axes = map(
            _listed, (self.columns, self.variable, self.axes), ("columns", "variable", "axes")
        )
        if isinstance(self.kinds, str) and self.kinds == "outcomes":
            self.kinds = ["outcomes"]
        kinds = _listed(self.kinds, "kinds")
        if kinds not in (None, ["outcomes"]) and not set(kinds) <= {"current", "counts"}:
            raise ValueError(
                '`kinds` must be "current", "counts", a list of them or "outcomes", not '
                f"{self.kinds!r}."
            )
        self.kinds = self.kinds if isinstance(self.kinds, str) else kinds
        if self.values not in (None, "increments", "samples", "tags"):
            raise ValueError(
                f'`values` must be "increments", "samples" or "tags", not {self.values!r}.'
            )
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'`decimal` must be "." or ",", not {self.decimal!r}.')
        others = sorted(axis for axis in self.axes or ["bins"] if axis != "trials")
        if others not in (["bins"], ["bins", "channels"]):
            raise ValueError(
                '`axes` must name each axis "trials", "bins" or "channels", with one of bins and '
                f"at most one of channels, not {self.axes}."
            )

    @property
    def channels(self) -> int | None:
        """The number of channels, if `kinds` lists them."""
        return len(self.kinds) if isinstance(self.kinds, list) else None

    def refuse(self, subject: str, *names: str) -> None:
        """An option that would have no effect is a mistake."""
        for name in names:
            if getattr(self, name) is not None and getattr(self, name) is not False:
                raise ValueError(f"`{name}` does not apply to {subject}. Leave it out.")


def _listed(value: Any, name: str) -> Any:
    if value is None:
        return None
    several = isinstance(value, Sequence | np.ndarray) and not isinstance(value, str)
    if several and not len(value):
        raise ValueError(f"`{name}` must not be empty.")
    return list(value) if several else [value]
