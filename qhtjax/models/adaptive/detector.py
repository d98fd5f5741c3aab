"""A group of detectors with the controller that sets them."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.models.adaptive.controllers import Controller, FiniteStateController
from qhtjax.models.detectors import AbstractDetector, Counter, Homodyne
from qhtjax.tracing import is_concrete


class Adaptive(eqx.Module):
    """Detectors that one controller sets from the record so far.

    The controller gives one number for each detector. It is added to a `Counter`'s local
    oscillator, or to a `Homodyne`'s phase.

    Args:
        controller: A `FiniteStateController`, which switches at the click itself, or any Equinox
            module with the methods of `Controller`, which switches at bin edges.

    >>> from qhtjax.operators import sigma_minus
    >>> flip = FiniteStateController(settings=[[0.5], [-0.5]], transitions=[[1], [0]])
    >>> float(Adaptive([Counter(sigma_minus)], flip).in_state(1)[0].local_oscillator)
    -0.5
    """

    detectors: tuple[Counter | Homodyne, ...]
    controller: Any

    def __init__(self, detectors: Sequence[Counter | Homodyne], controller: Any) -> None:
        several = isinstance(detectors, Sequence)
        self.detectors = tuple(detectors) if several else (detectors,)  # type: ignore[assignment]
        self.controller = controller

    def __check_init__(self) -> None:
        if not self.detectors or not all(isinstance(x, Counter | Homodyne) for x in self.detectors):
            raise ValueError(
                "`Adaptive` takes a list of `qht.Counter` and `qht.Homodyne` detectors. Any other "
                "has nothing to set: put it beside the `Adaptive` in `detectors`."
            )
        if self.finite:
            self._check_table()
        elif isinstance(self.controller, eqx.Module) and isinstance(self.controller, Controller):
            jax.eval_shape(lambda time: self._first_settings(time), 0.0)
        else:
            raise ValueError(
                "`controller` must be a `qht.FiniteStateController`, or an Equinox module with "
                "the methods `init()`, `settings(state, time)` and `update(state, seen)`."
            )

    def _first_settings(self, time: Any) -> list[Any]:
        state = jax.tree.map(jnp.asarray, self.controller.init())
        return checked_settings(self.controller.settings(state, time), self.counted)

    def _check_table(self) -> None:
        table, counted = self.controller.table_type, self.counted
        if (table.shape[1], self.controller.counters) != (len(counted), counted.sum()):
            raise ValueError(
                f"The controller has `settings` for {table.shape[1]} detector(s) and `transitions` "
                f"for {self.controller.counters} counter(s), but was given {len(counted)} "
                f"detector(s) with {counted.sum()} counter(s)."
            )
        given = self.controller.settings
        if not callable(given) and is_concrete(given):
            if np.asarray(given)[..., ~counted].imag.any():
                raise ValueError(_COMPLEX_PHASE)
        elif not counted.any() and jnp.issubdtype(table.dtype, jnp.complexfloating):
            raise ValueError(_COMPLEX_PHASE)

    @property
    def finite(self) -> bool:
        """Whether the controller is a `FiniteStateController`."""
        return isinstance(self.controller, FiniteStateController)

    @property
    def counted(self) -> np.ndarray:
        """For each detector, whether it is a counter."""
        return np.array([isinstance(detector, Counter) for detector in self.detectors])

    def in_state(self, state: int) -> tuple[Counter | Homodyne, ...]:
        """The plain detectors that these are while a finite-state controller is in `state`."""
        if not self.finite:
            raise ValueError("Only a `qht.FiniteStateController` has numbered states.")
        table, mixing = self.controller.settings, self.controller.mixing
        operators = [x.operator for x in self.detectors if isinstance(x, Counter)]
        if mixing is not None:
            operators = [_mixed(weights, operators) for weights in mixing[state]]
        mixed = iter(operators)

        def setting(k: int) -> Any:
            if callable(table):
                return lambda time: jnp.asarray(table(time))[state, k]
            return table[..., state, k]

        return tuple(
            Counter(
                next(mixed),
                efficiency=x.efficiency,
                dark_rate=x.dark_rate,
                local_oscillator=_plus(x.local_oscillator, setting(k)),
            )
            if isinstance(x, Counter)
            else Homodyne(
                x.operator, efficiency=x.efficiency, phase=_plus(x.phase, setting(k), True)
            )
            for k, x in enumerate(self.detectors)
        )


_COMPLEX_PHASE = "A controller's setting for a `qht.Homodyne` is a phase, so it must be real."


def checked_settings(given: Any, counted: Any) -> list[Any]:
    """What a general controller gave, as one scalar for each detector."""
    values = list(given if isinstance(given, Sequence) else jnp.atleast_1d(given))
    if len(values) != len(counted) or any(map(jnp.ndim, values)):
        raise ValueError(
            f"The controller's `settings` must give one number for each of its {len(counted)} "
            "detector(s)."
        )
    if any(jnp.iscomplexobj(x) and not counts for x, counts in zip(values, counted, strict=True)):
        raise ValueError(f"{_COMPLEX_PHASE} Return a tuple to mix real and complex settings.")
    return [jnp.asarray(value) for value in values]


def plain_detectors(detectors: Sequence[Any]) -> tuple[AbstractDetector, ...]:
    """`detectors` in the order of their channels, without their controllers."""
    groups = (x.detectors if isinstance(x, Adaptive) else (x,) for x in detectors)
    return tuple(detector for group in groups for detector in group)


def _mixed(weights: Any, operators: list[Any]) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        parts = [operator * weight for operator, weight in zip(operators, weights, strict=True)]
        return sum(parts[1:], parts[0])


def _plus(first: Any, second: Any, real: bool = False) -> Any:
    """The sum of two coefficients."""

    def total(time: Any = None) -> Any:
        with jax.numpy_dtype_promotion("standard"):
            value = sum(x(time) if callable(x) else x for x in (first, second))
        return value.real if real else value

    if not (callable(first) or callable(second)):
        return total()
    if any(not callable(x) and x.ndim for x in (first, second)):
        raise ValueError("Give a detector and its controller both arrays over bins, or functions.")
    return total
