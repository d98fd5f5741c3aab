"""The stages that measure one detector's currents. `currents.py` gives their Kraus operator."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.choice import choose
from qhtjax.solvers.coordinates import NO_WEIGHT, relative_weights
from qhtjax.solvers.currents import is_resolved
from qhtjax.solvers.large import forms
from qhtjax.solvers.large.flows import AbstractLink
from qhtjax.solvers.large.generator import Currents, multiple_of_identity
from qhtjax.solvers.large.kraus import AbstractKraus
from qhtjax.solvers.sparse import total

_WIDEST_GAUSSIAN = 1.25  # the variance up to which a normal operator's outcome is drawn as one


def is_strong(detector: Currents) -> Array:
    """Whether the outcome of a detector of a normal operator is a visible mixture of Gaussians."""
    strengths = []
    for amplitude in detector.amplitudes:
        operator = detector.measured * amplitude
        signal = operator + operator.dagger
        centred = signal - multiple_of_identity(signal.diagonal.mean(), signal)
        strengths.append(is_resolved(centred.norm, operator.norm))
    return jnp.stack(strengths).any()


def _gaussian(amplitudes: Array, light: Any, normals: Any) -> tuple[list[Array], Array]:
    """Outcomes with the means and covariances that ⟨b⟩, ⟨b²⟩ and ⟨b†b⟩ of the `light` imply.

    Also returns their largest variance.
    """
    mean, square, quanta = light
    square, quanta = square - mean * mean, quanta - mean.real**2 - mean.imag**2

    def excess(j: int, k: int) -> Array:
        left, right = amplitudes[j], amplitudes[k]
        return 2 * ((left * right * square).real + (left * right.conj()).real * quanta)

    spread = jnp.sqrt(jnp.maximum(1 + excess(0, 0), 1e-2))
    noises, widest = [spread * normals[0]], 1 + excess(0, 0)
    if len(amplitudes) == 2:
        shared = excess(0, 1) / spread
        own = jnp.sqrt(jnp.maximum(1 + excess(1, 1) - shared**2, 1e-2))
        noises.append(shared * normals[0] + own * normals[1])
        widest = jnp.maximum(widest, 1 + excess(1, 1))
    return [
        2 * (x * mean).real + noise for x, noise in zip(amplitudes, noises, strict=True)
    ], widest


def _with_currents(outcome: Outcome, channels: range, values: list[Array]) -> Outcome:
    before, after = outcome.currents[: channels.start], outcome.currents[channels.stop :]
    return outcome._replace(currents=(*before, *values, *after))


class DiagonalMeasurement(AbstractLink):
    """Of a diagonal operator, which is exact at any strength."""

    eigenvalues: Array
    amplitudes: Array
    strong: Array
    channels: range = eqx.field(static=True)

    def run(
        self, state: Array, outcome: Outcome, noise: Noise | None
    ) -> tuple[Array, Any, Outcome]:
        outcome = outcome if noise is None else self._draw(state, noise, outcome)
        values = (self.amplitudes[:, None] * self.eigenvalues[None])[..., None]
        excess = jnp.stack([outcome.currents[k] for k in self.channels])[:, None] - values.real
        sizes, shift = relative_weights((values.real * excess).sum(0), forms.masses(state))
        phases = (values.imag * excess).sum(0)
        factors = jax.lax.complex(sizes * jnp.cos(phases), sizes * jnp.sin(phases))
        after, log = forms.normalise(forms.conjugate_by_diagonal(factors, state))
        return after, log + 2 * shift - forms.log_weight(state), outcome

    def _draw(self, state: Array, noise: Noise, outcome: Outcome) -> Outcome:
        masses, values = forms.masses(state), self.eigenvalues
        normals = [noise.normals[k] for k in self.channels]
        moments = jnp.stack([values, values * values, values * values.conj()])
        mean, square, quanta = moments @ masses.astype(values.dtype)
        smooth = _gaussian(self.amplitudes, (mean, square, quanta.real), normals)[0]

        def mixture() -> list[Array]:
            value = values[choose(masses, noise.uniforms[2 + self.channels.start])]
            return [2 * (x * value).real + y for x, y in zip(self.amplitudes, normals, strict=True)]

        return _with_currents(
            outcome, self.channels, jax.lax.cond(self.strong, mixture, lambda: smooth)
        )


class SeriesMeasurement(AbstractLink):
    """Of any operator, through its `kraus` series.

    The outcome of a `normal` one may be a mixture, which this stage cannot draw: it gives NaN.
    """

    kraus: AbstractKraus
    amplitudes: Array
    channels: range = eqx.field(static=True)
    normal: bool = eqx.field(static=True)

    def _coefficients(self, outcome: Outcome, chances: Array) -> tuple[Array, Array]:
        """Each lane's hₙ(u) and the log of a factor left out of them, to keep outliers in range."""
        dtype = self.amplitudes.dtype
        pairs = zip(self.amplitudes, self.channels, strict=True)
        value = total([x * outcome.currents[k].astype(dtype) for x, k in pairs])
        size = jnp.maximum(jnp.abs(jax.lax.stop_gradient(value)) / 2, 1)
        value = value * (1 / size).astype(dtype)
        variance = (self.amplitudes * self.amplitudes).sum() * (1 / size**2).astype(dtype)

        def step(pair: tuple[Array, Array], roots: Any) -> tuple[tuple[Array, Array], Array]:
            before, now = pair
            return (now, (value * now - roots[0] * variance * before) * roots[1]), now

        degrees = np.arange(len(chances), dtype=size.dtype)
        roots = np.stack([degrees**0.5, (degrees + 1) ** -0.5], 1).astype(dtype)
        units = jax.lax.scan(step, (jnp.zeros_like(value), jnp.ones_like(value)), roots)[1]
        logs, chances = degrees[:, None] * jnp.log(size)[None], jax.lax.stop_gradient(chances)
        shift = jnp.where(chances > 0, logs + jnp.log(chances) / 2, NO_WEIGHT).max(0)
        shift = jnp.where(shift > NO_WEIGHT, shift, 0)
        cap = -math.log(jnp.finfo(size.dtype).tiny) / 2 - 3
        return units * jnp.exp(jnp.minimum(logs - shift[None], cap)).astype(dtype), shift

    def run(
        self, state: Array, outcome: Outcome, noise: Noise | None
    ) -> tuple[Array, Any, Outcome]:
        prepared = self.kraus.prepare(state)
        chances = self.kraus.chances(prepared)
        outcome = outcome if noise is None else self._draw(prepared, chances, noise, outcome)
        coefficients, shift = self._coefficients(outcome, chances)
        after, log = forms.normalise(self.kraus.combine(coefficients, prepared))
        return after, log + 2 * shift - forms.log_weight(state), outcome

    def _draw(self, prepared: Array, chances: Array, noise: Noise, outcome: Outcome) -> Outcome:
        quanta = np.arange(len(chances), dtype=chances.dtype) @ chances
        light = self.kraus.moment(prepared, 1), self.kraus.moment(prepared, 2), quanta
        values, widest = _gaussian(
            self.amplitudes, light, [noise.normals[k] for k in self.channels]
        )
        if self.normal:
            values = [jnp.where(widest > _WIDEST_GAUSSIAN, jnp.nan, value) for value in values]
        return _with_currents(outcome, self.channels, values)
