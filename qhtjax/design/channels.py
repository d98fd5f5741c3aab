"""The channels of a model that an adaptive scheme may monitor, and the detectors for them."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from qhtjax.linear.sparse import dagger, dense
from qhtjax.models.adaptive.controllers import FiniteStateController
from qhtjax.models.adaptive.detector import Adaptive, plain_detectors
from qhtjax.models.detectors import Counter
from qhtjax.models.modulated import terms
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.tracing import array_module, full_precision, is_concrete


class Channels(eqx.Module):
    """The equation `dρ/dt = Gρ + ρG† + Σ LρL†`, with G as `drift` and each L in `jumps`.

    It loses trace at the rate at which any counters that were kept click.
    """

    drift: Any
    jumps: Any

    @classmethod
    @full_precision
    def of(cls, model: QuantumModel, keep_detectors: bool | None) -> "Channels":
        """See `find_ensembles` for `keep_detectors`. Concrete models give complex128."""
        if not isinstance(model, QuantumModel):
            raise ValueError(f"Expected a `qht.QuantumModel`, not {type(model).__name__}.")
        xp, detectors = array_module(model), plain_detectors(model.detectors)

        def matrix(operator: Any) -> Any:
            parts = terms(operator)
            return sum(
                _constant(x.coefficient, xp) * xp.asarray(dense(x.operator), complex) for x in parts
            )

        lost, seen = list(map(matrix, model.dissipators)), [matrix(x.operator) for x in detectors]
        drift = -sum((dagger(x) @ x for x in lost + seen), np.zeros((), complex)) / 2
        if not _keeps_detectors(model, keep_detectors):
            lost += seen
        else:
            for counter, operator in zip(model.detectors, seen, strict=True):
                efficiency = _known_efficiency(counter)
                amplitude = _constant(counter.local_oscillator, xp)  # type: ignore[union-attr]
                drift = drift - efficiency * amplitude.conj() * operator
                lost += [(1 - efficiency) ** 0.5 * operator] * (efficiency < 1)
        if not lost:
            raise ValueError("The model has no channel to monitor. Give it `dissipators`.")
        if model.hamiltonian is not None:
            hamiltonian = matrix(model.hamiltonian)
            drift = drift - 0.5j * (hamiltonian + dagger(hamiltonian))
        offset = 1j * xp.diagonal(drift).imag.mean().astype(drift.dtype)
        return cls(drift - offset * xp.eye(len(drift), dtype=drift.dtype), xp.stack(lost))

    @property
    def rate(self) -> Any:
        """`Σ tr L†L`, the unit in which equations are made dimensionless."""
        total = (self.jumps.real**2 + self.jumps.imag**2).sum()
        return array_module(total).where(total > 0, total, 1)

    def dimensionless(self) -> "Channels":
        rate = self.rate.astype(self.drift.dtype)
        return Channels(self.drift / rate, self.jumps / rate**0.5)

    def padded(self, counters: int) -> Any:
        """The jump operators, and then zero for each empty port of an interferometer."""
        empty = (0, counters - len(self.jumps)), (0, 0), (0, 0)
        return array_module(self.jumps).pad(self.jumps, empty)

    def detectors(self, oscillators: Any, transitions: Any, mixing: Any) -> list[Adaptive]:
        """The scheme with these settings, which starts in its state 0."""
        controller = FiniteStateController(
            settings=oscillators, transitions=transitions, mixing=mixing
        )
        return [Adaptive([Counter(x) for x in self.padded(controller.counters)], controller)]


def cycle(size: int, counters: int) -> np.ndarray:
    """The transitions with which any click leads to the next state."""
    return np.tile((np.arange(size)[:, None] + 1) % size, (1, counters))


def input_precision(model: QuantumModel) -> float:
    """The rounding of the least precise array in the model's equation."""
    leaves = jax.tree.leaves((model.hamiltonian, model.dissipators, model.detectors))
    return max(float(jax.numpy.finfo(x.dtype).eps) for x in leaves if eqx.is_inexact_array(x))


def _keeps_detectors(model: QuantumModel, asked: bool | None) -> bool:
    counters = all(isinstance(detector, Counter) for detector in model.detectors)
    if asked and not counters:
        raise ValueError(
            "Only plain counters can be kept: any other detector moves the state off a finite "
            "ensemble at once. Pass `keep_detectors=False`, or leave them out of the model."
        )
    if asked is not None or not counters:
        return bool(asked)
    return bool(model.dissipators) or any(_known_efficiency(x) < 1 for x in model.detectors)


def _known_efficiency(counter: Any) -> float:
    if not is_concrete(counter.efficiency):
        raise ValueError(
            "An ensemble's channels depend on whether each `efficiency` is 1, so it cannot be "
            "traced. Build the model inside the function, or pass `keep_detectors=False`."
        )
    return float(_constant(counter.efficiency, np).real)


def _constant(coefficient: Any, xp: Any) -> Any:
    if callable(coefficient) or coefficient.ndim:
        raise ValueError("An ensemble needs a model that does not depend on time.")
    return xp.asarray(coefficient, complex)
