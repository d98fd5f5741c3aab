"""The measurement of one detector's currents during one step, with nothing else going on.

For the outcome `u` of an operator L, the state is conjugated by

    M(u) = A · exp(uL - L²/2) · A · S^(-1/2),      A = exp(-L†L/4),

where S is the mean of `M†M` without that last factor, over a standard normal `u`. One Kraus
operator keeps states positive, and S makes the likelihood integrate to exactly 1. M is exact for
a normal L, where S = 1, and of second order for any other. The two currents of a heterodyne
detector share one M, with sums over both in the exponents.

Only `exp(uL)` depends on the outcome. The three stages here compute it for a diagonal L, for a
nilpotent L, and for any L. They agree to rounding.
"""

import dataclasses
from operator import itemgetter
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers import coordinates, rows
from qhtjax.solvers.bin_map import Noise, Outcome, Structure
from qhtjax.solvers.coordinates import dagger, functional, populations, relative_weights
from qhtjax.solvers.generator import back_action
from qhtjax.solvers.near_identity import (
    NearIdentity,
    exponential,
    halvings,
    inverse_root,
    norm,
    repeat,
    taylor_change,
    taylor_order,
)
from qhtjax.solvers.rows import Matrix, Rows, across, down, each
from qhtjax.solvers.stages import FULL_REACH, TAYLOR_REACH, AbstractStage, ConjugationStage, Taylor
from qhtjax.tracing import apart, once, sqrt

_STRONG = 0.4  # the squared range of a normal operator's signal above which a bin is not Gaussian
_JUMP_TERMS = 40  # of exp(ρ ↦ LρL†), whose terms are all positive
_MOST_SQUARINGS = 40
_SMALL = 4  # levels
_MANY_LANES = 64


def is_strong(operator: Array) -> Array:
    """Whether `operator` is normal and its outcome is a visible mixture of Gaussians."""
    operator = jax.lax.stop_gradient(operator)
    commutator = operator @ dagger(operator) - dagger(operator) @ operator
    normal = norm(commutator) <= 32 * jnp.finfo(operator.dtype).eps * norm(operator) ** 2
    signal = operator + dagger(operator)
    centred = signal - jnp.diagonal(signal).mean() * jnp.eye(len(signal), dtype=signal.dtype)
    return once(normal & is_resolved(norm(centred), norm(operator)))


def is_resolved(spread: Array, size: Array) -> Array:
    """`is_strong` for a normal operator of norm `size`, whose centred signal has norm `spread`."""
    return ((2 * spread) ** 2 > _STRONG) | (size > 2)


def _moments(operator: Array, effect: Array) -> Matrix:
    """Functionals for the weight of `u`, and for the weighted means of `u` and `u² - 1`."""
    lift = back_action(operator).adjoint
    return Matrix(functional(jnp.stack([effect, lift(effect), lift(lift(effect))])))


def matched_normal(moments: Rows, normal: Array) -> Array:
    """A Gaussian outcome with the bin's own mean and variance: second order, and smooth."""
    inverse = 1 / moments[0]
    mean = rows.component(moments, 1) * inverse
    variance = 1 + rows.component(moments, 2) * inverse - mean * mean
    return mean + sqrt(jnp.maximum(variance, 1e-2)) * normal


class Mixture(eqx.Module):
    """The exact outcome of a normal operator: an eigenvalue of its signal, plus noise."""

    active: Array  # 1.0 where the measurement is strong, else 0.0
    signals: Array
    lower: Matrix  # sums the weights of the smaller signals

    @classmethod
    def of(cls, signals: Array, active: Array) -> "Mixture":
        lower = signals[None, :] < signals[:, None]
        return cls(active.astype(signals.dtype)[None], signals, Matrix(lower.astype(signals.dtype)))

    def draw(self, weights: Rows, noise: Noise, channel: int, otherwise: Array) -> Array:
        level = across(noise.uniforms[2 + channel] * rows.total(weights), weights)
        reached = each(
            lambda weight, below, level, signal: jnp.where(
                once((weight > 0) & (below < level)), signal, -jnp.inf
            ),
            weights,
            self.lower(weights),
            level,
            down(self.signals, weights),
        )
        exact = rows.largest(reached) + noise.normals[channel]
        return jnp.where(self.active[0] > 0, exact, otherwise)

    @property
    def needed(self) -> bool:
        return bool(np.asarray(self.active).any())


def _with_current(outcome: Outcome, channel: int, value: Array) -> Outcome:
    currents = outcome.currents
    return outcome._replace(currents=(*currents[:channel], value, *currents[channel + 1 :]))


class DiagonalStage(AbstractStage):
    """All of M(u), for an operator whose eigenvalues are `real + i·imaginary`."""

    real: Array
    imaginary: Array | None
    moments: Matrix
    mixture: Mixture | None
    channel: int = eqx.field(static=True)

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        masses = populations(state)
        real, current = down(self.real, masses), across(outcome.currents[self.channel], masses)
        exponents = each(lambda u, real: real * (u - real), current, real)
        sizes, shift = relative_weights(exponents, masses)
        phases = None
        if self.imaginary is not None:
            imaginary = down(self.imaginary, masses)
            phases = each(lambda u, re, im: im * (u - re), current, real, imaginary)
        return coordinates.conjugate_by_diagonal(state, sizes, phases), 2 * shift

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        value = matched_normal(self.moments(state), noise.normals[self.channel])
        if self.mixture is not None:
            value = self.mixture.draw(populations(state), noise, self.channel, value)
        return _with_current(outcome, self.channel, value)

    def pruned(self) -> "DiagonalStage":
        imaginary = self.imaginary if np.asarray(self.imaginary).any() else None
        mixture = self.mixture if self.mixture is not None and self.mixture.needed else None
        return DiagonalStage(self.real, imaginary, self.moments.pruned(), mixture, self.channel)

    @property
    def elementwise(self) -> bool:
        return True


class NilpotentStage(AbstractStage):
    """Conjugation by `exp(uL)` where its series ends, as it does for a lowering operator."""

    back_action: Matrix
    moments: Matrix
    degree: int = eqx.field(static=True)
    channel: int = eqx.field(static=True)

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, None]:
        if not isinstance(state, tuple) and self._is_sparse and state.shape[1] >= _MANY_LANES:
            return apart(jnp.stack, self.apply(tuple(state), outcome)[0]), None
        current, term, change = outcome.currents[self.channel], state, None
        for order in range(1, self.degree + 1):
            term = rows.scale(self.back_action(term), current * (1 / order))
            change = term if change is None else rows.add(change, term)
        return state if change is None else rows.add(change, state), None

    @property
    def _is_sparse(self) -> bool:
        """Whether sums of a few rows cost less than products with the whole matrix."""
        pattern = self.back_action.pattern
        return pattern is not None and len(pattern) <= _SMALL**2 and max(map(len, pattern)) <= 8

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        value = matched_normal(self.moments(state), noise.normals[self.channel])
        return _with_current(outcome, self.channel, value)

    def pruned(self) -> "NilpotentStage":
        pruned = self.back_action.pruned(), self.moments.pruned()
        return NilpotentStage(*pruned, self.degree, self.channel)

    @property
    def reach(self) -> int:
        return self.degree

    @property
    def elementwise(self) -> bool:
        return True


class Strong(eqx.Module):
    """What a strong measurement of a normal operator needs. Inert for any other."""

    damping: Array  # -(L² + L†L)/2, which must share an exponent with uL to stay in range
    eigenvectors: Array
    mixture: Mixture


class GeneralStage(AbstractStage):
    """Conjugation by `exp(uL)` for any operator, by scaling and squaring in each lane.

    Small systems also have the `series` of its superoperator in powers of u, which is much faster
    and serves whenever no lane has an outlier.
    """

    operator: Array
    series: Array | None
    moments: Matrix
    strong: Strong | None
    channel: int = eqx.field(static=True)

    @classmethod
    def of(
        cls, operator: Array, moments: Matrix, strong: Strong | None, channel: int
    ) -> "GeneralStage":
        series = _series(back_action(operator).matrix) if len(operator) <= _SMALL else None
        return cls(operator, series, moments, strong, channel)

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        current, vectors = outcome.currents[self.channel], rows.stack(state)
        if self.series is None:
            vectors, log = self._exponentiate(vectors, current)
        else:
            mild = 2 * norm(self.operator) * jnp.abs(current).max() <= TAYLOR_REACH
            if self.strong is not None:
                mild &= self.strong.mixture.active[0] == 0
            routes = GeneralStage._expand, GeneralStage._exponentiate
            vectors, log = jax.lax.cond(mild, *routes, self, vectors, current)
        return rows.unstack(vectors, state), log

    def _expand(self, vectors: Array, current: Array) -> tuple[Array, Array]:
        terms, change = jnp.asarray(self.series) @ vectors, 0.0
        for term in reversed(list(terms.reshape(-1, *vectors.shape))):
            change = (change + term) * current[None]
        return vectors + change, jnp.zeros_like(current)

    def _exponentiate(self, vectors: Array, current: Array) -> tuple[Array, Array]:
        size = jnp.abs(jax.lax.stop_gradient(current)) * norm(self.operator)
        if self.strong is not None:
            size += norm(self.strong.damping)
        squarings = halvings(size)
        fraction = rows.power_of_two(-squarings, current.dtype)
        kraus = _small_exponential(self.operator, current * fraction)
        if self.strong is not None:
            kraus = kraus @ _small_exponential(self.strong.damping, fraction)
        kraus, log_columns = _square(kraus, squarings)
        sizes, shift = relative_weights(log_columns.T, populations(vectors))
        matrices = coordinates.to_matrix(coordinates.conjugate_by_diagonal(vectors, sizes).T)
        result = coordinates.to_coordinates(kraus @ matrices @ dagger(kraus))
        return result.T, 2 * shift

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        value = matched_normal(self.moments(state), noise.normals[self.channel])
        if self.strong is not None:
            basis = self.strong.eigenvectors
            weights = populations(coordinates.act(lambda x: dagger(basis) @ x @ basis, state))
            value = self.strong.mixture.draw(weights, noise, self.channel, value)
        return _with_current(outcome, self.channel, value)

    def pruned(self) -> "GeneralStage":
        strong = self.strong if self.strong is not None and self.strong.mixture.needed else None
        return dataclasses.replace(self, moments=self.moments.pruned(), strong=strong)

    @property
    def footprint(self) -> int:
        return 4


def _small_exponential(operator: Array, factors: Array) -> Array:
    """`exp(factor·operator)` for each lane, where no exponent has a norm above 1."""
    size = jnp.where(norm(operator) > 0, norm(operator), 1)
    unit = operator / size.astype(operator.dtype)
    order = taylor_order(factors.dtype)
    terms = [unit]
    for power in range(2, order + 1):
        terms.append(terms[-1] @ unit / power)
    scaled = (factors * size).astype(operator.dtype)[:, None, None]
    change = jnp.zeros_like(scaled)
    for term in reversed(terms):
        change = (change + term[None]) * scaled
    return jnp.eye(len(unit), dtype=unit.dtype)[None] + change


@jax.checkpoint
def _square(matrices: Array, times: Array) -> tuple[Array, Array]:
    """Square each lane's matrix its number of `times`.

    Returns matrices and the logs of factors taken out of their columns. One factor for the whole
    matrix would let the columns that the state occupies underflow after an outlier.
    """

    def square(carry: Any) -> Any:
        matrices, logs, done = carry
        sizes = jnp.abs(jax.lax.stop_gradient(matrices))
        shift = (logs[:, :, None] + jnp.log(sizes)).max(1)
        factors = jnp.exp(jnp.minimum(logs[:, :, None] - shift[:, None, :], 80))
        squared = matrices @ (matrices * factors.astype(matrices.dtype))
        active = done < times
        return (
            jnp.where(active[:, None, None], squared, matrices),
            jnp.where(active[:, None], logs + shift, logs),
            done + 1,
        )

    start = matrices, jnp.zeros(matrices.shape[:2], matrices.real.dtype), jnp.int32(0)
    rounds = times.max()
    return jax.lax.cond(
        rounds > 0, lambda: repeat(square, start, rounds, _MOST_SQUARINGS), lambda: start
    )[:2]


def fixed_factors(operators: Array) -> tuple[NearIdentity, NearIdentity, list[Array]]:
    """The factors of M before and after the `exp(uL)`, and the mean effect of what follows each."""
    damping = -(dagger(operators) @ operators).sum(0, keepdims=True) / 4
    together = jax.lax.map(exponential, jnp.concatenate([damping, -operators @ operators / 2]))
    decay, *centrings = (jax.tree.map(itemgetter(i), together) for i in range(len(operators) + 1))

    def add_jumps(effect: NearIdentity, jump: Array) -> tuple[NearIdentity, NearIdentity]:
        change = taylor_change(lambda x: dagger(jump) @ x @ jump, effect.whole, _JUMP_TERMS)
        return (NearIdentity(effect.entries + change, effect.keep),) * 2

    total, later = jax.lax.scan(add_jumps, decay @ decay, operators, reverse=True)
    effects, centring = [total.whole], centrings[0]
    for index, next_centring in enumerate(centrings[1:], 1):
        effect = jax.tree.map(itemgetter(index), later)
        effects.append((centring.dagger @ effect @ centring).whole)
        centring = next_centring @ centring
    return decay @ inverse_root(decay @ total @ decay), decay @ centring, effects


def measure(measured: Array, channels: range, structure: Structure) -> list[AbstractStage]:
    """The stages of one detector, in the order in which they act.

    Its `channels` select operators from `measured` that are multiples of each other.
    """
    operators = measured[channels.start : channels.stop]
    if structure.diagonal[channels.start]:
        return [_diagonal(jnp.diagonal(x), k) for x, k in zip(operators, channels, strict=True)]

    nilpotency = structure.nilpotency[channels.start]
    strong = jnp.array(False) if nilpotency else jax.vmap(is_strong)(operators).any()
    weak = jnp.where(strong, 0, operators)
    before, after, effects = fixed_factors(weak)
    stages: list[AbstractStage] = [ConjugationStage(before)]
    for index, channel in enumerate(channels):
        matrix, moments = operators[index], _moments(weak[index], effects[index])
        degree = 2 * (nilpotency - 1)
        if structure.tabulate and 0 <= degree <= FULL_REACH:
            kick = Matrix(back_action(matrix).matrix)
            stages.append(NilpotentStage(kick, moments, degree, channel))
        else:
            extra = None if nilpotency else _strong(matrix, strong)
            stages.append(GeneralStage.of(matrix, moments, extra, channel))
    return [*stages, ConjugationStage(after)]


def _series(matrix: Array) -> Array:
    """The terms `matrixⁿ/n!` from the first on, one below the other."""

    def times(term: Array, power: Array) -> tuple[Array, Array]:
        return (matrix @ term / power,) * 2

    powers = 1 + np.arange(Taylor.covering(TAYLOR_REACH, matrix.dtype).order, dtype=matrix.dtype)
    terms = jax.lax.scan(times, jnp.eye(len(matrix), dtype=matrix.dtype), powers)[1]
    return terms.reshape(-1, len(matrix))


def _diagonal(values: Array, channel: int) -> DiagonalStage:
    moments = _moments(jnp.diag(values), jnp.eye(len(values), dtype=values.dtype))
    mixture = Mixture.of(2 * values.real, is_strong(jnp.diag(values)))
    return DiagonalStage(values.real, values.imag, moments, mixture, channel)


def _strong(matrix: Array, active: Array) -> Strong:
    signal = matrix + dagger(matrix)
    signals, basis = jnp.linalg.eigh(jax.lax.stop_gradient(signal))
    return Strong(jnp.where(active, -signal @ matrix / 2, 0), basis, Mixture.of(signals, active))
