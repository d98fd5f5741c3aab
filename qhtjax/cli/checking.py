"""Whether the hypothesis that a command has chosen fits the record."""

import math
from typing import Any, NamedTuple

import numpy as np

from qhtjax.cli.output import attempt
from qhtjax.inference.diagnostics.diagnose import diagnose
from qhtjax.inference.diagnostics.ranks import series_of
from qhtjax.inference.diagnostics.result import Diagnosis, show_p
from qhtjax.models.interface import AbstractModel
from qhtjax.records.record import Record
from qhtjax.records.tags import TimeTags

MOST_CHECKED = 2**21  # values or clicks
_MOST_FAILURES = 4  # that the text lists


class Fit(NamedTuple):
    """`diagnosis` is `None` if it was refused. `part` names what it saw, unless it saw all."""

    diagnosis: Diagnosis | None
    part: str | None

    @property
    def fits(self) -> bool | None:
        return None if self.diagnosis is None else self.diagnosis.fits

    def fields(self) -> dict[str, Any]:
        found = {"fits": self.fits, "part": self.part}
        if self.diagnosis is None:
            return found
        found |= {x: getattr(self.diagnosis, x) for x in ("p_value", "level", "size", "unit")}
        return found | {"checks": [check._asdict() for check in self.diagnosis.checks]}

    def lines(self, name: str) -> list[str]:
        if self.diagnosis is None:
            return [f"{name} could not be checked, so it may be only the least wrong"]
        verb = "fits" if self.fits else "DOES NOT FIT"
        lines = [f"{name} {verb} {self.part or 'the record'} ({show_p(self.diagnosis.p_value)})"]
        failures = self.diagnosis.failures[:_MOST_FAILURES]
        lines += [f"  {x.channel}, {x.name}: {x.finding}" for x in failures]
        if failures:
            lines.append("A ratio between wrong models can be huge. It ranks them, but it does not")
            lines.append("say how sure to be. Check the model and the calibration.")
        if any(x.name == "whiteness" and x.channel.startswith("current") for x in failures):
            lines.append("For a slow detector or coloured noise, see `qht.DetectedModel`.")
        return lines


def check_fit(model: AbstractModel, record: Record | TimeTags, whole: bool, level: float) -> Fit:
    """Diagnose `record`, or its start if it is large. Unless `whole`, it is a first piece."""
    tagged, trials = isinstance(record, TimeTags), math.prod(record.batch_shape)
    most = MOST_CHECKED if tagged else MOST_CHECKED // len(series_of(model))
    part: Any = record
    if record.batch_shape and _size(record) > most:
        count = max(int(most / _size(record) * trials), 1)
        part = record[np.unravel_index(np.arange(count) if count > 1 else 0, record.batch_shape)]
    shorter = not part.batch_shape and _size(part) > most
    if shorter:
        part = part.window(part.start, part.times[most]) if tagged else part.window(0, most)
    names = []
    if shorter or not whole:
        names.append(
            f"the first {_size(part):,} clicks" if tagged else f"the first {part.bins:,} bins"
        )
    if (kept := math.prod(part.batch_shape)) < trials:
        names.append(f"the first {kept:,} trials" if kept > 1 else "the first trial")
    diagnosis = attempt("check of the fit", diagnose, model, part, level=level)
    return Fit(diagnosis, " of ".join(names) or None)


def _size(record: Record | TimeTags) -> int:
    if isinstance(record, TimeTags):
        return int(np.sum(record.clicks))
    return math.prod(record.batch_shape) * record.bins
