"""Detectors. Each one's operator brings its own dissipator, observed or not.

Every setting may be a number, an array with one value for each bin, or a function of time.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.modulated import as_coefficient, as_operator
from qhtjax.status import Status, enforce, flag
from qhtjax.tracing import is_concrete


def efficiency_status(efficiency: Any) -> Any:
    return flag(Status.BAD_EFFICIENCY, ~((efficiency >= 0) & (efficiency <= 1)).all())


def dark_rate_status(dark_rate: Any) -> Any:
    return flag(Status.BAD_DARK_RATE, ~(dark_rate >= 0).all())


def _setting(value: Any, name: str, status: Callable[[Any], Any]) -> Any:
    value = as_coefficient(value, f"`{name}`", real=True)
    if not callable(value) and is_concrete(value):
        enforce(None, status(np.asarray(value)))
    return value


class AbstractDetector(eqx.Module):
    operator: eqx.AbstractVar[Any]
    efficiency: eqx.AbstractVar[Any]
    kinds: ClassVar[tuple[str, ...]]  # of its channels

    @property
    def settings(self) -> tuple[Any, ...]:
        return (self.efficiency,)


class AbstractCurrentDetector(AbstractDetector):
    @abc.abstractmethod
    def amplitudes(self, sample: Callable[[Any], Array]) -> list[Any]:
        """For each current, the factor on the operator. `sample` evaluates a setting."""


class Homodyne(AbstractCurrentDetector):
    """One current, `dY = √η ⟨L e^{iφ} + L† e^{-iφ}⟩ dt + dW`."""

    operator: Any
    efficiency: Any
    phase: Any
    kinds = ("current",)

    def __init__(self, operator: Any, *, efficiency: Any = 1.0, phase: Any = 0.0) -> None:
        self.operator = as_operator(operator, "A detector's operator")
        self.efficiency = _setting(efficiency, "efficiency", efficiency_status)
        self.phase = as_coefficient(phase, "`phase`", real=True)

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.efficiency, self.phase

    def amplitudes(self, sample: Callable[[Any], Array]) -> list[Any]:
        return [jnp.exp(1j * sample(self.phase))]


class Heterodyne(AbstractCurrentDetector):
    """Two currents: homodyne detection of `L/√2`, then of `-iL/√2`."""

    operator: Any
    efficiency: Any
    kinds = ("current", "current")

    def __init__(self, operator: Any, *, efficiency: Any = 1.0) -> None:
        self.operator = as_operator(operator, "A detector's operator")
        self.efficiency = _setting(efficiency, "efficiency", efficiency_status)

    def amplitudes(self, sample: Callable[[Any], Array]) -> list[Any]:
        return [math.sqrt(0.5), -1j * math.sqrt(0.5)]


class Counter(AbstractDetector):
    """Clicks at the rate `η ⟨(L + α)†(L + α)⟩ + dark_rate`.

    The local oscillator α changes what is seen, never the master equation.
    """

    operator: Any
    efficiency: Any
    dark_rate: Any
    local_oscillator: Any
    kinds = ("counts",)

    def __init__(
        self,
        operator: Any,
        *,
        efficiency: Any = 1.0,
        dark_rate: Any = 0.0,
        local_oscillator: Any = 0.0,
    ) -> None:
        self.operator = as_operator(operator, "A detector's operator")
        self.efficiency = _setting(efficiency, "efficiency", efficiency_status)
        self.dark_rate = _setting(dark_rate, "dark_rate", dark_rate_status)
        self.local_oscillator = as_coefficient(local_oscillator, "`local_oscillator`")

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.efficiency, self.dark_rate, self.local_oscillator
