"""The stages that measure one detector's currents. `currents.py` gives their Kraus operator."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.choice import choose
from qhtjax.solvers.coordinates import relative_weights
from qhtjax.solvers.currents import is_resolved
from qhtjax.solvers.large import forms
from qhtjax.solvers.large.flows import AbstractLink
from qhtjax.solvers.large.generator import Currents, multiple_of_identity
from qhtjax.solvers.large.kraus import AbstractKraus
from qhtjax.solvers.large.planes import Planes
from qhtjax.solvers.reductions import sum_over
from qhtjax.solvers.rows import binary_exponent, log_of_power, power_of_two
from qhtjax.solvers.sparse import total
from qhtjax.tracing import apart, once

_SAFE_TERMS = 9  # up to which no outcome that is drawn can leave the range of a float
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


def _gaussian(amplitudes: list[Planes], light: Any, normals: Any) -> tuple[list[Array], Array]:
    """Outcomes with the means and covariances that ⟨b⟩, ⟨b²⟩ and ⟨b†b⟩ of the `light` imply.

    Also returns their largest variance.
    """
    mean, square, quanta = light
    means = [2 * (amplitude * mean).full.real for amplitude in amplitudes]

    def excess(j: int, k: int) -> Array:
        left, right = amplitudes[j], amplitudes[k]
        raw = 2 * (left * right * square + left * right.conj() * quanta).full.real
        return raw - means[j] * means[k]

    spread = jnp.sqrt(jnp.maximum(1 + excess(0, 0), 1e-2))
    noises, widest = [spread * normals[0]], 1 + excess(0, 0)
    if len(amplitudes) == 2:
        shared = excess(0, 1) / spread
        own = jnp.sqrt(jnp.maximum(1 + excess(1, 1) - shared**2, 1e-2))
        noises.append(shared * normals[0] + own * normals[1])
        widest = jnp.maximum(widest, 1 + excess(1, 1))
    return [x + noise for x, noise in zip(means, noises, strict=True)], widest


def _with_currents(outcome: Outcome, channels: range, values: list[Array]) -> Outcome:
    before, after = outcome.currents[: channels.start], outcome.currents[channels.stop :]
    return outcome._replace(currents=(*before, *values, *after))


def _stack(*rows: Array) -> Array:
    """`jnp.stack` as a choice, which XLA vectorises."""
    numbers, stacked = np.arange(len(rows))[:, None], rows[0][None]
    for number, row in enumerate(rows[1:], 1):
        stacked = jnp.where(numbers == number, row[None], stacked)
    return stacked


class DiagonalMeasurement(AbstractLink):
    """Of a diagonal operator, which is exact at any strength."""

    eigenvalues: Planes
    amplitudes: list[Planes]
    strong: Array
    channels: range = eqx.field(static=True)

    def run(
        self, state: Planes, outcome: Outcome, noise: Noise | None
    ) -> tuple[Planes, Any, Outcome]:
        outcome = outcome if noise is None else self._draw(state, noise, outcome)
        values = [self.eigenvalues[:, None] * amplitude for amplitude in self.amplitudes]
        pairs = zip(values, self.channels, strict=True)
        exponents = total([x * (outcome.currents[k][None] - x.full.real) for x, k in pairs])
        sizes, shift = relative_weights(exponents.full.real, forms.masses(state))
        factors = Planes(sizes)
        if (phases := exponents.imag) is not None:
            factors = Planes(jnp.cos(phases), jnp.sin(phases)) * sizes
        after, log = forms.normalise(apart(forms.conjugate_by_diagonal, factors, state))
        return after, log + 2 * shift - forms.log_weight(state), outcome

    def _draw(self, state: Planes, noise: Noise, outcome: Outcome) -> Outcome:
        masses, values = forms.masses(state), self.eigenvalues
        normals = [noise.normals[k] for k in self.channels]
        mean, square = (x.map(lambda part: part @ masses) for x in (values, values * values))
        light = mean, square, values.squared_size @ masses
        smooth = _gaussian(self.amplitudes, light, normals)[0]

        def mixture() -> list[Array]:
            value = values[choose(masses, noise.uniforms[2 + self.channels.start])]
            pairs = zip(self.amplitudes, normals, strict=True)
            return [2 * (x * value).full.real + y for x, y in pairs]

        return _with_currents(
            outcome, self.channels, jax.lax.cond(self.strong, mixture, lambda: smooth)
        )


class SeriesMeasurement(AbstractLink):
    """Of any operator, through its `kraus` series.

    The outcome of a `normal` one may be a mixture, which this stage cannot draw: it gives NaN.
    """

    kraus: AbstractKraus
    amplitudes: list[Planes]
    channels: range = eqx.field(static=True)
    normal: bool = eqx.field(static=True)

    def _polynomials(self, value: Planes, shrink: Any, terms: int) -> Planes:
        """Each lane's hₙ(u) times `shrinkⁿ`."""
        value, variance = value * shrink, total([x * x for x in self.amplitudes]) * shrink**2
        units = [Planes(jnp.ones_like(value.part)), value]
        for n in range(2, terms):
            units.append((value * units[-1] - variance * units[-2] * (n - 1) ** 0.5) * n**-0.5)
        stacked = jax.tree.map(_stack, *(unit.full for unit in units))
        return Planes(stacked.real) if value.imag is None and variance.imag is None else stacked

    def _coefficients(self, outcome: Outcome, chances: Array, drawn: bool) -> tuple[Planes, Any]:
        """Each lane's hₙ(u) and the log of a factor left out of them, to keep outliers in range."""
        dtype, pairs = chances.dtype, zip(self.amplitudes, self.channels, strict=True)
        value = total([x * outcome.currents[k] for x, k in pairs])
        if drawn and len(chances) <= _SAFE_TERMS:
            return self._polynomials(value, 1.0, len(chances)), 0.0
        size = jax.lax.stop_gradient(total(list(map(jnp.abs, jax.tree.leaves(value)))))
        excess = once(jnp.maximum(binary_exponent(size) - 1, 0))
        stacked = self._polynomials(value, power_of_two(-excess, dtype), len(chances))

        exponents = np.arange(len(chances), dtype=np.int32)[:, None] * excess[None]
        chances, info = jax.lax.stop_gradient(chances), jnp.finfo(dtype)
        reached = jnp.where(chances > 0, exponents + (binary_exponent(chances) >> 1), info.minexp)
        shift = once(jnp.where(reached.max(0) > info.minexp, reached.max(0), 0))
        factors = power_of_two(jnp.minimum(exponents - shift[None], -info.minexp // 2 - 5), dtype)
        return stacked * factors, log_of_power(shift, dtype)

    def run(
        self, state: Planes, outcome: Outcome, noise: Noise | None
    ) -> tuple[Planes, Any, Outcome]:
        prepared = self.kraus.prepare(state)
        chances = self.kraus.chances(prepared)
        outcome = outcome if noise is None else self._draw(prepared, chances, noise, outcome)
        coefficients, shift = self._coefficients(outcome, chances, noise is not None)
        after, log = forms.normalise(self.kraus.combine(coefficients, prepared))
        before = sum_over(chances, 0)
        return after, log + 2 * shift - jnp.log(jnp.where(before > 0, before, 1)), outcome

    def _draw(self, prepared: Planes, chances: Array, noise: Noise, outcome: Outcome) -> Outcome:
        quanta = np.arange(len(chances), dtype=chances.dtype) @ chances
        light = self.kraus.moment(prepared, 1), self.kraus.moment(prepared, 2), quanta
        values, widest = _gaussian(
            self.amplitudes, light, [noise.normals[k] for k in self.channels]
        )
        if self.normal:
            values = [jnp.where(widest > _WIDEST_GAUSSIAN, jnp.nan, value) for value in values]
        return _with_currents(outcome, self.channels, values)
