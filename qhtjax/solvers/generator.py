"""The operators of a monitored master equation at one instant."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers.coordinates import dagger, superoperator
from qhtjax.solvers.near_identity import norm
from qhtjax.tracing import array_module, is_concrete

_NO_DERIVATIVE = (
    "A current's amplitude is √η, so its derivative at an `efficiency` of 0 is infinite. Keep that "
    "efficiency above 0, or out of what is differentiated."
)


def above_zero(value: Any, message: str = _NO_DERIVATIVE) -> Any:
    """`value`, through which a derivative raises `message` if it is 0."""
    if is_concrete(value):
        return value
    same = jax.custom_jvp(lambda value: value)
    same.defjvps(lambda tangent, _, x: tangent * eqx.error_if(jnp.ones_like(x), x == 0, message))
    return same(value)


def amplitude_of(efficiency: Any) -> Any:
    """`√η`. At 0 it has no derivative, which `above_zero` then refuses."""
    xp = array_module(efficiency)
    return xp.where(efficiency == 0, 0, xp.sqrt(xp.where(efficiency == 0, 1, efficiency)))


def weighted(weights: Array, operators: Array) -> Array:
    """Each of a stack of operators times its weight."""
    return weights.astype(operators.dtype)[:, None, None] * operators


class Flow(eqx.Module):
    """The map `ρ ↦ Gρ + ρG† + Σ weight·JρJ†`, whose exponential is completely positive."""

    drift: Array
    jumps: Array
    weights: Array

    def __call__(self, state: Array) -> Array:
        """The rate of change of one Hermitian matrix."""
        half = self.drift @ state
        jumped = weighted(self.weights, self.jumps) @ state @ dagger(self.jumps)
        return half + dagger(half) + jumped.sum(0)

    def adjoint(self, operator: Array) -> Array:
        """The rate of change of any operator in the Heisenberg picture."""
        jumped = dagger(self.jumps) @ operator @ weighted(self.weights, self.jumps)
        return dagger(self.drift) @ operator + operator @ self.drift + jumped.sum(0)

    def times(self, factor: float) -> "Flow":
        return Flow(self.drift * factor, self.jumps, self.weights * factor)

    @property
    def norm(self) -> Array:
        return 2 * norm(self.drift) + (self.weights * norm(self.jumps) ** 2).sum()

    @property
    def matrix(self) -> Array:
        return superoperator(self, len(self.drift), self.weights.dtype)


class Generator(eqx.Module):
    """A Hamiltonian, unobserved dissipators, and the operators behind currents and counters.

    Operators are stacked along a first axis, and each setting has one entry for each operator.
    """

    hamiltonian: Array
    dissipators: Array
    currents: Array
    current_efficiencies: Array
    counters: Array
    counter_efficiencies: Array
    dark_rates: Array
    local_oscillators: Array
    displaced: Array  # L + α, summed before any scaling so that a nulled signal is exactly zero

    @property
    def dimension(self) -> int:
        return len(self.hamiltonian)

    @property
    def dtype(self) -> np.dtype:
        """The real working type."""
        return self.dark_rates.dtype

    @property
    def identity(self) -> Array:
        return jnp.eye(self.dimension, dtype=self.hamiltonian.dtype)

    def per_step(self, step: Any) -> "Generator":
        """The same equation with `step` as its unit of time."""
        step = jnp.asarray(step, self.dtype)
        time, root = (x.astype(self.hamiltonian.dtype) for x in (step, jnp.sqrt(step)))
        return Generator(
            self.hamiltonian * time,
            self.dissipators * root,
            self.currents * root,
            self.current_efficiencies,
            self.counters * root,
            self.counter_efficiencies,
            self.dark_rates * step,
            self.local_oscillators * root,
            self.displaced * root,
        )

    @property
    def measured(self) -> Array:
        """`√η L` for each current."""
        return weighted(amplitude_of(self.current_efficiencies), self.currents)

    def flow(self, *, currents: bool = True, clicks: bool = True) -> Flow:
        """The Lindbladian, less the observed share of the currents or less the clicks."""
        jumps = jnp.concatenate([self.dissipators, self.currents, self.counters])
        whole = [
            jnp.ones(len(x), self.dtype) for x in (self.dissipators, self.currents, self.counters)
        ]
        if not currents:
            whole[1] = 1 - self.current_efficiencies
        weights = jnp.concatenate(whole)
        centred = self.hamiltonian - self.identity * jnp.diagonal(self.hamiltonian).mean()
        drift = -1j * centred - (dagger(jumps) @ weighted(weights, jumps)).sum(0) / 2
        if not clicks:
            # What is left of D[L] without η(L + α)ρ(L + α)†, with nothing to cancel at η = 1.
            efficiency, amplitude = self.counter_efficiencies, self.local_oscillators
            steady = efficiency * (amplitude.real**2 + amplitude.imag**2) + self.dark_rates
            drift -= weighted(efficiency, weighted(amplitude.conj(), self.counters)).sum(0)
            drift -= self.identity * steady.sum().astype(drift.dtype) / 2
            weights = jnp.concatenate([*whole[:2], 1 - efficiency])
        return Flow(drift, jumps, weights)

    @property
    def clicks(self) -> list[Flow]:
        """`ρ ↦ η(L + α)ρ(L + α)† + dark_rate·ρ` for each counter."""
        return [
            Flow(
                self.identity * self.dark_rates[k].astype(self.identity.dtype) / 2,
                self.displaced[k : k + 1],
                self.counter_efficiencies[k : k + 1],
            )
            for k in range(len(self.counters))
        ]

    @property
    def signals(self) -> Array:
        """The observables whose means are the currents and then the click rates."""
        rates = [click.adjoint(self.identity)[None] for click in self.clicks]
        return jnp.concatenate([self.measured + dagger(self.measured), *rates])


def back_action(operator: Array) -> Flow:
    """`ρ ↦ Lρ + ρL†`, which a current's outcome multiplies."""
    return Flow(
        operator, jnp.zeros((0, *operator.shape), operator.dtype), jnp.zeros(0, operator.real.dtype)
    )
