"""Detectors. Each one's operator brings its own dissipator, observed or not.

Every setting may be a number, an array with one value for each bin, or a function of time.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import numpy as np

from qhtjax.models.modulated import (
    AbstractOperatorSum,
    as_array,
    as_coefficient,
    as_operator,
    stored_sparsely,
)
from qhtjax.status import Status, enforce, flag
from qhtjax.tracing import array_module, is_concrete


def efficiency_status(efficiency: Any) -> Any:
    return flag(Status.BAD_EFFICIENCY, ~((efficiency >= 0) & (efficiency <= 1)).all())


def dark_rate_status(dark_rate: Any) -> Any:
    return flag(Status.BAD_DARK_RATE, ~(dark_rate >= 0).all())


def _setting(value: Any, name: str, status: Callable[[Any], Any]) -> Any:
    value = as_coefficient(value, f"`{name}`", real=True)
    if not callable(value) and is_concrete(value):
        enforce(None, status(np.asarray(value)))
    return value


def _jump(operator: Any) -> Any:
    """An operator or, for a Gaussian model, the vector l of `L = l·x`."""
    name = "A detector's operator"
    if (sparse := stored_sparsely(operator)) is not None:
        return sparse
    if not isinstance(operator, AbstractOperatorSum) and not callable(operator):
        operator = as_array(operator, name)
        if operator.ndim == 1:
            return operator
    return as_operator(operator, name)


class AbstractDetector(eqx.Module):
    operator: eqx.AbstractVar[Any]
    efficiency: eqx.AbstractVar[Any]
    kinds: ClassVar[tuple[str, ...]]  # of its channels
    setting_names: ClassVar[tuple[str, ...]]  # the efficiency comes first

    @property
    def settings(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.setting_names)


class AbstractCurrentDetector(AbstractDetector):
    @staticmethod
    @abc.abstractmethod
    def amplitudes(*settings: Any) -> list[Any]:
        """For each current, the factor on the operator, given the settings after the efficiency."""


class Homodyne(AbstractCurrentDetector):
    """One current, `dY = √η ⟨L e^{iφ} + L† e^{-iφ}⟩ dt + dW`."""

    operator: Any
    efficiency: Any
    phase: Any
    kinds = ("current",)
    setting_names = ("efficiency", "phase")

    def __init__(self, operator: Any, *, efficiency: Any = 1.0, phase: Any = 0.0) -> None:
        self.operator = _jump(operator)
        self.efficiency = _setting(efficiency, "efficiency", efficiency_status)
        self.phase = as_coefficient(phase, "`phase`", real=True)

    @staticmethod
    def amplitudes(*settings: Any) -> list[Any]:
        return [array_module(settings).exp(1j * settings[0])]


class Heterodyne(AbstractCurrentDetector):
    """Two currents: homodyne detection of `L/√2`, then of `-iL/√2`."""

    operator: Any
    efficiency: Any
    kinds = ("current", "current")
    setting_names = ("efficiency",)

    def __init__(self, operator: Any, *, efficiency: Any = 1.0) -> None:
        self.operator = _jump(operator)
        self.efficiency = _setting(efficiency, "efficiency", efficiency_status)

    @staticmethod
    def amplitudes(*settings: Any) -> list[Any]:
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
    setting_names = ("efficiency", "dark_rate", "local_oscillator")

    def __init__(
        self,
        operator: Any,
        *,
        efficiency: Any = 1.0,
        dark_rate: Any = 0.0,
        local_oscillator: Any = 0.0,
    ) -> None:
        self.operator = _jump(operator)
        self.efficiency = _setting(efficiency, "efficiency", efficiency_status)
        self.dark_rate = _setting(dark_rate, "dark_rate", dark_rate_status)
        self.local_oscillator = as_coefficient(local_oscillator, "`local_oscillator`")
