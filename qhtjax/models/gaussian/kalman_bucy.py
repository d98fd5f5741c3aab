"""The Kalman-Bucy filter in continuous time, as pure functions for diffrax."""

import math
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax.numpy as jnp
from jax import Array

from qhtjax.models.gaussian.system import LinearSystem
from qhtjax.tracing import full_precision


class GaussianState(NamedTuple):
    """A `(..., n)` mean and its `(..., n, n)` covariance."""

    mean: Array
    covariance: Array


def gain(system: LinearSystem, covariance: Array) -> Array:
    """Eq. 63, with correlated noise."""
    return covariance @ system.observation.T + system.noise_correlation.T


def covariance_change(system: LinearSystem, covariance: Array) -> Array:
    """The Riccati equation (Eq. 64), for the matrices at one instant."""
    half, kick = system.dynamics @ covariance, gain(system, covariance)
    return half + half.T + system.process_noise - kick @ kick.T


def pack(mean: Any, covariance: Any, log_likelihood: Any) -> Array:
    mean = jnp.asarray(mean)
    parts = mean, jnp.ravel(covariance), jnp.reshape(log_likelihood, 1)
    return jnp.concatenate([part.astype(mean.dtype) for part in parts])


def unpack(coordinates: Array) -> tuple[GaussianState, Array]:
    n = math.isqrt(coordinates.shape[-1] - 1)
    covariance = coordinates[..., n:-1].reshape(*coordinates.shape[:-1], n, n)
    return GaussianState(coordinates[..., :n], covariance), coordinates[..., -1]


class Drift(eqx.Module):
    system: LinearSystem
    stratonovich: bool = eqx.field(static=True, default=False)

    @full_precision
    def __call__(self, time: Any, coordinates: Array, args: Any = None) -> Array:
        system, (mean, covariance) = self.system.at(time, coordinates.dtype), unpack(coordinates)[0]
        signal, kick = system.observation @ mean + system.offset, gain(system, covariance)
        squared = signal @ signal + (
            jnp.trace(system.observation @ kick) if self.stratonovich else 0
        )
        change = system.dynamics @ mean + system.drive - kick @ signal
        return pack(change, covariance_change(system, covariance), -squared / 2)


class Diffusion(eqx.Module):
    system: LinearSystem

    @full_precision
    def __call__(self, time: Any, coordinates: Array, args: Any = None) -> Array:
        system, (mean, covariance) = self.system.at(time, coordinates.dtype), unpack(coordinates)[0]
        signal = system.observation @ mean + system.offset
        steady = jnp.zeros((covariance.size, len(signal)), mean.dtype)
        return jnp.concatenate([gain(system, covariance), steady, signal[None]])


def terms(system: LinearSystem, control: Any, stratonovich: bool) -> diffrax.MultiTerm:
    return diffrax.MultiTerm(
        diffrax.ODETerm(Drift(system, stratonovich)),
        diffrax.ControlTerm(Diffusion(system), control),
    )
