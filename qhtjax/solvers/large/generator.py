"""The operators of a monitored master equation during one step, kept sparse."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers.generator import amplitude_of
from qhtjax.solvers.sparse import AbstractOperator, Banded, total
from qhtjax.tracing import array_module


def multiple_of_identity(value: Any, like: AbstractOperator) -> Banded:
    return Banded.from_diagonal(array_module(value).full(like.dimension, value, like.dtype))


def times(operator: AbstractOperator, factor: Any) -> AbstractOperator:
    """`operator` times a real or complex number, in its own dtype."""
    return operator * array_module(factor).asarray(factor).astype(operator.dtype)


class Flow(eqx.Module):
    """The map `ρ ↦ Gρ + ρG† + Σ weight·JρJ†`. Without jumps, it also acts on kets as `ψ ↦ Gψ`."""

    drift: AbstractOperator
    jumps: tuple[AbstractOperator, ...] = ()
    weights: tuple[Array, ...] = ()

    def __call__(self, states: Array) -> Array:
        if states.ndim == 2:
            return self.drift.apply(states)
        changes = [self.drift.apply(states), self.drift.conj().apply(states, 1)]
        for jump, weight in zip(self.jumps, self.weights, strict=True):
            changes.append(times(jump, weight).apply(jump.conj().apply(states, 1)))
        return total(changes)

    def times(self, factor: float) -> "Flow":
        return Flow(self.drift * factor, self.jumps, tuple(x * factor for x in self.weights))

    @property
    def damping(self) -> Array:
        """The fastest decay of an amplitude on the diagonal. It has no derivative."""
        return jnp.maximum(jax.lax.stop_gradient(-self.drift.diagonal.real).max(), 0)

    def plus(self, rate: Array) -> "Flow":
        """The flow under which amplitudes also grow at `rate`."""
        return Flow(self.drift + multiple_of_identity(rate, self.drift), self.jumps, self.weights)

    @property
    def norm(self) -> Array:
        """A bound on its norm for a ket, which is half that for a density matrix."""
        pairs = zip(self.jumps, jax.lax.stop_gradient(self.weights), strict=True)
        jumps = (weight * jump.column_sums**2 / 2 for jump, weight in pairs)
        return sum(jumps, self.drift.column_sums).max()


class Currents(eqx.Module):
    """A detector whose current k measures `amplitudes[k]·operator`.

    `lossy` is false only if the efficiency is known to be 1.
    """

    operator: AbstractOperator
    efficiency: Array
    amplitudes: Array
    lossy: bool = eqx.field(static=True)

    @property
    def measured(self) -> AbstractOperator:
        return times(self.operator, amplitude_of(self.efficiency))


class Clicks(eqx.Module):
    """A counter. `displaced` is L + α, and `local_oscillator` is `None` if α is known to be 0."""

    operator: AbstractOperator
    efficiency: Array
    dark_rate: Array
    local_oscillator: Array | None
    displaced: AbstractOperator
    lossy: bool = eqx.field(static=True)

    @property
    def measured(self) -> AbstractOperator:
        return times(self.displaced, array_module(self).sqrt(self.efficiency))

    @property
    def rate(self) -> AbstractOperator:
        """The observable whose mean is the click rate."""
        bright = times(self.displaced.dagger @ self.displaced, self.efficiency)
        return bright + multiple_of_identity(self.dark_rate, bright)

    def click(self, kets: bool) -> Flow:
        if kets:
            return Flow(self.displaced)
        dark = multiple_of_identity(self.dark_rate / 2, self.operator)
        return Flow(dark, (self.displaced,), (self.efficiency,))

    @property
    def silence(self) -> AbstractOperator:
        """What a stretch without its clicks adds to the drift."""
        parts, steady = [self.operator.dagger @ self.operator * -0.5], self.dark_rate
        if (amplitude := self.local_oscillator) is not None:
            parts.append(times(times(self.operator, -self.efficiency), amplitude.conj()))
            steady += self.efficiency * (amplitude.real**2 + amplitude.imag**2)
        return total([*parts, multiple_of_identity(-steady / 2, self.operator)])


class SparseGenerator(eqx.Module):
    hamiltonian: AbstractOperator
    dissipators: tuple[AbstractOperator, ...]
    currents: tuple[Currents, ...]
    counters: tuple[Clicks, ...]

    @property
    def detectors(self) -> tuple[Currents | Clicks, ...]:
        return self.currents + self.counters

    @property
    def jumps(self) -> tuple[AbstractOperator, ...]:
        """The operators of the detectors, and then of the dissipators."""
        return tuple(detector.operator for detector in self.detectors) + self.dissipators

    def unobserved(self, share: float = 1.0, counters: Sequence[int] = ()) -> Flow:
        """A `share` of what no detector sees, while the given `counters` do not click."""
        energies = jax.lax.stop_gradient(self.hamiltonian.diagonal.real)
        centre = multiple_of_identity((energies.max() + energies.min()) / 2, self.hamiltonian)
        lost = [(jump, jnp.ones((), energies.dtype)) for jump in self.dissipators]
        lost += [(each.operator, 1 - each.efficiency) for each in self.currents if each.lossy]
        decays = [times(jump.dagger @ jump, -weight / 2) for jump, weight in lost]
        drift = total([(self.hamiltonian - centre) * -1j, *decays]) * share
        lost = [(jump, weight * share) for jump, weight in lost]
        silent = [self.counters[k] for k in counters]
        lost += [(each.operator, 1 - each.efficiency) for each in silent if each.lossy]
        return Flow(total([drift, *(each.silence for each in silent)]), *zip(*lost, strict=True))
