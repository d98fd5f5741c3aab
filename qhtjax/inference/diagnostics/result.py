"""The verdict on a model, and the checks behind it."""

from typing import NamedTuple

import equinox as eqx
import numpy as np


class Check(NamedTuple):
    """One test of one `channel`. Its effect size is `value`, which `finding` puts in words."""

    channel: str
    name: str
    value: float
    p_value: float
    finding: str


class Diagnosis(eqx.Module):
    """The result of `diagnose`. Print it for a summary.

    Attributes:
        p_value: Of all the `checks` together. A true model falls below any level that often.
        size: How many bins or clicks were checked, as `unit` says.
        residuals: For each channel by name, a normal score for each bin or click: independent
            and standard normal if the model is true. Bins have the shape `(..., bins)`, with NaN
            where nothing was checked.
        innovations: Likewise each bin less its prediction, over the r.m.s. predicted spread.
        intervals: For each counter by name, the times between clicks, rescaled to be Exp(1).
        times: Of the last axis of `residuals`: the middle of each bin, or each click.
    """

    p_value: float
    level: float
    checks: tuple[Check, ...]
    size: int
    unit: str
    residuals: dict[str, np.ndarray]
    innovations: dict[str, np.ndarray]
    intervals: dict[str, np.ndarray]
    times: np.ndarray

    @property
    def fits(self) -> bool:
        """Whether the record gives no reason to reject the model at `level`."""
        return self.p_value >= self.level

    @property
    def failures(self) -> tuple[Check, ...]:
        """The checks that would each reject the model, the worst first."""
        ordered = sorted(self.checks, key=lambda check: check.p_value)
        clear = tuple(x for x in ordered if x.p_value < self.level / len(ordered))
        return () if self.fits else clear or tuple(ordered[:1])

    @property
    def verdict(self) -> str:
        fits, p_value = "fits" if self.fits else "does not fit", show_p(self.p_value)
        return f"The model {fits} these {self.size:,} {self.unit} ({p_value})."

    def check(self, name: str, channel: str | None = None) -> Check:
        """The check called `name`, on `channel` or else on the first that has it."""
        for check in self.checks:
            if check.name == name and channel in (None, check.channel):
                return check
        known = ", ".join(f"({x.name!r}, {x.channel!r})" for x in self.checks)
        raise ValueError(f"There is no such check. Choose from {known}.")

    def __str__(self) -> str:
        lines = [self.verdict]
        cells = [(x.channel, x.name, show_p(x.p_value), x.finding) for x in self.checks]
        widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
        failures = self.failures
        for check, row in zip(self.checks, cells, strict=True):
            mark = "! " if check in failures else "  "
            lines.append(mark + "".join(map(str.ljust, row, widths)).rstrip())
        return "\n".join(lines)

    __repr__ = __str__


def show_p(p_value: float) -> str:
    """The checks' tails are not trusted further than this shows."""
    return "p < 1e-12" if p_value < 1e-12 else f"p = {p_value:.2g}"
