"""The Kraus operator of `currents.py` as a series in the outcome, `M(u) = Σ hₙ(u) Mₙ`.

The hₙ are orthonormal polynomials, and `Mₙ = A Lⁿ A S^(-1/2) / √n!` leaves n quanta in the light
that is detected. S is summed over the same terms, so any number of them is exactly normalised.
"""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from qhtjax.solvers.coordinates import NO_WEIGHT, dagger
from qhtjax.solvers.large import forms
from qhtjax.solvers.large.exponential import Exponential, Polynomial
from qhtjax.solvers.large.generator import Flow
from qhtjax.solvers.large.planes import Planes
from qhtjax.solvers.large.stencil import Stencil, Taps
from qhtjax.solvers.near_identity import NearIdentity, exponential, inverse_root
from qhtjax.solvers.sparse import AbstractOperator, Banded, Dense, along, shift
from qhtjax.tracing import apart


class AbstractKraus(eqx.Module):
    def prepare(self, states: Planes) -> Planes:
        """What the other methods take as `states`."""
        return states

    @abc.abstractmethod
    def chances(self, states: Planes) -> Array:
        """The `(terms, lanes)` weights that the Mₙ leave."""

    @abc.abstractmethod
    def moment(self, states: Planes, quanta: int) -> Planes:
        """⟨b⟩ or ⟨b²⟩, for the annihilation operator b of the light."""

    @abc.abstractmethod
    def combine(self, coefficients: Planes, states: Planes) -> Planes:
        """Conjugate each lane by its own sum of the Mₙ."""


def _lowered(stack: Array, quanta: int) -> Array:
    """`b**quanta` on a stack whose first axis counts quanta, less the last rows, which are zero."""
    factors = [math.perm(n, quanta) ** 0.5 for n in range(quanta, len(stack))]
    return along(np.array(factors, stack.dtype), stack) * stack[quanta:]


class ShiftKraus(AbstractKraus):
    """For an operator of one band, as a lowering operator is. Each Mₙ then has one band too.

    Attributes:
        bands: Of each Mₙ, at n times the `offset`.
        effects: The diagonal of each Mₙ†Mₙ.
    """

    bands: Planes
    effects: Array
    lowerings: tuple[forms.Bands, forms.Bands]
    offset: int = eqx.field(static=True)

    @classmethod
    def of(cls, operator: Banded, degree: int) -> "ShiftKraus":
        (offset,), dtype = operator.offsets, operator.dtype
        leaving = shift(operator.bands[0], -offset)
        met = jnp.stack([shift(leaving, -n * offset) for n in range(degree + 1)])
        rates = met.real**2 + met.imag**2
        # Large amplitudes are multiplied as logs, which carry no derivative.
        sizes = jnp.sqrt(jnp.maximum(jax.lax.stop_gradient(rates[:-1]), 1))
        units = jnp.stack(
            [*_products(jnp.ones_like(leaving), met[:-1] * (1 / sizes).astype(dtype))]
        )
        logs = jnp.pad(jnp.log(sizes).cumsum(0), ((1, 0), (0, 0))) - rates / 4
        logs -= scipy.special.gammaln(np.arange(degree + 1) + 1).astype(logs.dtype)[:, None] / 2
        highest = jax.lax.stop_gradient(
            jnp.where(units != 0, logs, NO_WEIGHT).max(0, keepdims=True)
        )
        factors = units * jnp.exp(jnp.minimum(logs - highest, 20)).astype(dtype)
        moves = forms.normalise(Planes.of(factors))[0]  # with which each Mₙ moves each level
        factors = moves.as_complex()
        bands = jnp.stack([shift(each, n * offset) for n, each in enumerate(factors)])

        def lowering(quanta: int) -> forms.Bands:
            later = shift(_lowered(factors, quanta), quanta * offset, 1)
            band = (factors[:-quanta].conj() * later).sum(0)
            return forms.bands_of(Banded.merging([quanta * offset], band[None]))

        return cls(Planes.of(bands), moves.squared_size, (lowering(1), lowering(2)), offset)

    def chances(self, states: Planes) -> Array:
        return self.effects @ forms.masses(states)

    def moment(self, states: Planes, quanta: int) -> Planes:
        return forms.mean(self.lowerings[quanta - 1], states)

    def combine(self, coefficients: Planes, states: Planes) -> Planes:
        shape, given = states.real.shape, (coefficients, self.bands)

        def stencil(axis: int, coefficients: Planes, bands: Planes) -> Stencil:
            """Each lane's operator along the first axis, or its conjugate along the second."""
            taps: Taps = {}
            for n in range(len(self.effects)):
                own, k = bands[n, :, None] * coefficients[n, None], n * self.offset
                if forms.are_kets(states):
                    taps[k,] = own
                else:
                    taps[(0, k) if axis else (k, 0)] = own[None].conj() if axis else own[:, None]
            return Stencil(taps, shape)

        def on_rows(given: Any, surrounded: Planes) -> Planes:
            half = stencil(0, *given)(surrounded)
            return half if forms.are_kets(states) else stencil(1, *given).surround(half)

        def on_columns(given: Any, half: Planes) -> Planes:
            return forms.in_form_of(states, stencil(1, *given)(half))

        half = apart(on_rows, given, stencil(0, *given).surround(states))
        return half if forms.are_kets(states) else apart(on_columns, given, half)


def _products(first: Array, factors: Array) -> list[Array]:
    """Running products. Unlike `cumprod`, a plain chain compiles and differentiates cheaply."""
    products = [first]
    for factor in factors:
        products.append(products[-1] * factor)
    return products


def _powers(operator: AbstractOperator, start: Array, degree: int) -> Array:
    """`Lⁿ·start/√n!` for n from 0 to `degree`."""

    def step(term: Array, root: Any) -> tuple[Array, Array]:
        return operator.apply(term) / root, term

    return jax.lax.scan(step, start, np.sqrt(np.arange(1, degree + 2)).astype(start.dtype))[1]


class DenseKraus(AbstractKraus):
    """For any operator, where d×d arrays are affordable."""

    matrices: Array
    effects: Array
    lowerings: tuple[Dense, Dense]

    @classmethod
    def of(cls, operator: AbstractOperator, degree: int) -> "DenseKraus":
        decay = exponential((operator.dagger @ operator * -0.25).toarray()).whole
        matrices = decay @ _powers(operator, decay, degree)
        whole = (dagger(matrices) @ matrices).sum(0)
        matrices @= inverse_root(NearIdentity(whole, jnp.zeros(len(whole), whole.real.dtype))).whole
        first, second = (
            Dense((dagger(matrices[:-n]) @ _lowered(matrices, n)).sum(0)) for n in (1, 2)
        )
        return cls(matrices, dagger(matrices) @ matrices, (first, second))

    def chances(self, states: Planes) -> Array:
        array = forms.to_array(states)
        if forms.are_kets(states):
            return Planes.of(self.matrices @ array).squared_size.sum(1)
        return jnp.einsum("nij,jil->nl", self.effects, array).real

    def moment(self, states: Planes, quanta: int) -> Planes:
        return forms.mean(self.lowerings[quanta - 1], states)

    def combine(self, coefficients: Planes, states: Planes) -> Planes:
        if forms.are_kets(states):
            return _summed(coefficients, Planes.of(self.matrices @ states.as_complex()))
        own = jnp.einsum("nl,nij->lij", coefficients.as_complex(), self.matrices)
        return forms.through_array(
            lambda array: jnp.einsum("lij,jkl,lmk->iml", own, array, own.conj()), states
        )


def _summed(coefficients: Planes, kets: Planes) -> Planes:
    return (coefficients[:, None] * kets).map(lambda plane: plane.sum(0))


def half_decay(operator: AbstractOperator) -> Flow:
    """The flow whose exponential is A."""
    return Flow(operator.dagger @ operator * -0.25)


class AppliedKraus(AbstractKraus):
    """For any operator, on kets. S is 1 to third order, and only its mean in each ket is used."""

    operator: AbstractOperator
    decay: Exponential
    degree: int = eqx.field(static=True)

    @classmethod
    def of(cls, operator: AbstractOperator, degree: int, polynomial: Polynomial) -> "AppliedKraus":
        return cls(operator, Exponential.of(half_decay(operator), polynomial, 1), degree)

    def prepare(self, states: Planes) -> Planes:
        """The `(terms, d, lanes)` kets Mₙψ."""
        powers = _powers(self.operator, self.decay.multiply(states).as_complex(), self.degree)
        outputs = self.decay.multiply(Planes.of(powers.swapaxes(0, 1)))
        together = outputs.map(lambda plane: plane.reshape(-1, plane.shape[-1]))
        excess = forms.log_weight(together) - forms.log_weight(states)
        return forms.scale(outputs.map(lambda plane: plane.swapaxes(0, 1)), jnp.exp(-excess / 2))

    def chances(self, states: Planes) -> Array:
        return states.squared_size.sum(1)

    def moment(self, states: Planes, quanta: int) -> Planes:
        products = states[:-quanta].conj() * states.map(lambda plane: _lowered(plane, quanta))
        return products.map(lambda plane: plane.sum((0, 1)))

    def combine(self, coefficients: Planes, states: Planes) -> Planes:
        return _summed(coefficients, states)
