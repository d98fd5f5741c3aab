"""The Kraus operator of `currents.py` as a series in the outcome, `M(u) = Σ hₙ(u) Mₙ`.

`Mₙ = A Lⁿ A S^(-1/2) / √n!` leaves n quanta in the light that is detected, and the hₙ are its
wavefunctions: orthonormal Hermite polynomials of a homodyne current, or `zⁿ/√n!` of the complex
heterodyne one. S is summed over the same terms, so any number of them is exactly normalised.
"""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from qhtjax.linear.exponential import Size, evolve
from qhtjax.linear.pattern import Pattern, analysis
from qhtjax.linear.product import SparseMap
from qhtjax.linear.sparse import (
    Entries,
    Layout,
    Operator,
    Sparse,
    concatenate,
    dagger,
    dense,
    norm,
    signed,
    signed_pattern,
)
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.drawing import LEAST_VARIANCE, is_strong, matched_normal, with_currents
from qhtjax.solvers.near_identity import NearIdentity, exponential, inverse_root
from qhtjax.solvers.rows import Rows, binary_exponent, log_of_power, power_of_two
from qhtjax.solvers.stages import AbstractStage
from qhtjax.solvers.states import AbstractStates, Kets, LaneLayout
from qhtjax.tracing import held, once

HIGHEST_DEGREE = 32
_DENSE_TERMS = 64  # levels up to which the Mₙ of any operator are multiplied out for kets
_WIDEST_GAUSSIAN = 1.25  # the variance up to which a normal operator's outcome is drawn as one


def needed_degree(quanta: float, dtype: Any) -> int:
    """That beyond which a Poisson distribution of mean `quanta` holds only rounding.

    There are few to choose from, so that similar models share a compilation.
    """
    degrees = np.array([4, 6, 8, 12, 16, 24, HIGHEST_DEGREE])
    short = scipy.special.gammainc(degrees[:-1] + 1, quanta) > np.finfo(dtype).eps
    return int(degrees[short.sum()])


@functools.cache
def _hermite_roots(degree: int) -> np.ndarray:
    """`[k, n]` is root k of the polynomial of degree n."""
    roots = np.zeros((degree, degree + 1))
    for n in range(1, degree + 1):
        roots[:n, n] = scipy.special.roots_hermitenorm(n)[0]
    return roots


class AbstractSeriesStage(AbstractStage):
    """One detector's currents, of which a heterodyne one has two `channels`."""

    reach: ClassVar[int] = 0
    channels: eqx.AbstractVar[range]
    degree: eqx.AbstractVar[int]

    @abc.abstractmethod
    def light(self, state: Array) -> tuple[Array, Array, Any]:
        """The weights that the Mₙ leave, the moments of the light, and what `combine` takes.

        The moments are the real parts of ⟨b⟩ and ⟨b²⟩ and, for two channels, the imaginary ones.
        """

    @abc.abstractmethod
    def combine(self, coefficients: Array, prepared: Any) -> Array:
        """Conjugate by each trajectory's sum of the Mₙ. Imaginary parts lie below real ones."""

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        """Powers of two are taken out of u and of the result, to keep outliers in range."""
        chances, _, prepared = self.light(state)
        currents, info = [outcome.currents[k] for k in self.channels], jnp.finfo(chances.dtype)
        excess = once(
            jnp.maximum(binary_exponent(held(rows.total(tuple(map(jnp.abs, currents))))) - 1, 0)
        )
        sizes = [
            jnp.where(x > 0, n * excess + (binary_exponent(x) >> 1), info.minexp)
            for n, x in enumerate(held(chances))
        ]
        largest = functools.reduce(jnp.maximum, sizes)
        shift = once(jnp.where(largest > info.minexp, largest, 0))
        orders = np.arange(len(chances), dtype=np.int32)[:, None]
        exponents = jnp.minimum(orders * excess[None] - shift[None], -info.minexp // 2 - 5)
        planes = self._polynomials(currents, power_of_two(-excess, chances.dtype))
        scales = power_of_two(exponents, chances.dtype)
        after = self.combine(jnp.concatenate([plane * scales for plane in planes]), prepared)
        return after, log_of_power(2 * shift, chances.dtype)

    def _polynomials(self, currents: list[Array], shrink: Array) -> list[Array]:
        """`hₙ(u)·shrinkⁿ` for each n: the real parts and, for two channels, the imaginary ones.

        Each is a product over its roots, so all are computed side by side.
        """
        x, *y = (each[None] * shrink[None] / len(currents) ** 0.5 for each in currents)
        real, imaginary = jnp.ones_like(x), jnp.zeros_like(x)
        for k, roots in enumerate(_hermite_roots(self.degree).astype(x.dtype)):
            present, size = np.arange(self.degree + 1)[:, None] > k, (k + 1) ** -0.5
            a = jnp.where(present, size * (x if y else x - roots[:, None] * shrink[None]), 1)
            if y:
                b = jnp.where(present, -size * y[0], 0)
                real, imaginary = real * a - imaginary * b, real * b + imaginary * a
            else:
                real *= a
        return [real, imaginary][: len(currents)]

    def _gaussian(self, state: Rows, noise: Noise) -> tuple[list[Array], Array]:
        """Outcomes with the moments of the light's quadratures, and their largest variance."""
        chances, moments, _ = self.light(state)
        weight, quanta = sum(chances), sum(n * each for n, each in enumerate(chances))
        normals = [noise.normals[k] for k in self.channels]
        if len(normals) == 1:
            first, second = 2 * moments[0], 2 * (moments[1] + quanta)
            value = matched_normal((weight, first, second), normals[0])
            return [value], 1 + second / weight - (first / weight) ** 2
        x, square, y, skew, quanta = (each / weight for each in (*moments, quanta))
        x, y = math.sqrt(2) * x, math.sqrt(2) * y
        variances = 1 + quanta + square - x * x, 1 + quanta - square - y * y
        spread = jnp.sqrt(jnp.maximum(variances[0], LEAST_VARIANCE))
        shared = (skew - x * y) / spread
        own = jnp.sqrt(jnp.maximum(variances[1] - shared**2, LEAST_VARIANCE))
        values = [x + spread * normals[0], y + shared * normals[0] + own * normals[1]]
        return values, jnp.maximum(*variances)

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        return with_currents(outcome, self.channels.start, *self._gaussian(state, noise)[0])


class LoweringStage(AbstractSeriesStage):
    """For an operator that takes each level to at most one other, so that A and S are diagonal.

    Attributes:
        table: From the coefficients to the `signed` values of M, with the identity held apart.
    """

    channels: range = eqx.field(static=True)
    degree: int = eqx.field(static=True)
    means: Callable[[Array], Array]
    table: SparseMap
    layout: LaneLayout = eqx.field(static=True)
    states: AbstractStates = eqx.field(static=True)

    @classmethod
    def of(
        cls, operator: Sparse, channels: range, degree: int, states: AbstractStates
    ) -> "LoweringStage":
        changes = _terms(operator, degree)
        one = Sparse.identity(len(operator), operator.dtype)
        terms = changes + concatenate([one[None], (one * 0)[None][[0] * degree]])
        moments = []
        for quanta in (1, 2):
            roots = np.sqrt([math.perm(n, quanta) for n in range(quanta, degree + 1)])
            moments.append((dagger(terms[:-quanta]) @ (terms[quanta:] * roots)).sum(0)[None])
        moments += [each * -1j for each in moments] * (len(channels) - 1)
        means = states.means(concatenate([dagger(terms) @ terms, *moments]))
        layout, pattern = _sum_of_terms(changes.layout, len(channels))
        values = jnp.append(changes.values, np.ones(1, changes.values.dtype))
        return cls(channels, degree, means, SparseMap(signed(values), pattern), layout, states)

    def light(self, state: Array) -> tuple[Array, Array, Any]:
        means = self.means(state)
        return means[: self.degree + 1], means[self.degree + 1 :], state

    def combine(self, coefficients: Array, prepared: Any) -> Array:
        return self.states.conjugated_by_sum(prepared, self.layout, self.table, coefficients)

    @property
    def footprint(self) -> int:
        return 3 + self.table.pattern.sizes[0] // self.states.size


def _terms(operator: Sparse, degree: int) -> Sparse:
    """The Mₙ, less the identity in M₀."""
    (rows, columns, values), size = operator.elements, len(operator)
    targets, sources = np.full((2, size + 1), -1)
    targets[columns], sources[columns] = rows, np.arange(len(rows))
    paths = [np.arange(size)]
    for _ in range(degree):
        paths.append(targets[paths[-1]])
    values = values if operator.layout.entries.parts.any() else values.real
    met = jnp.append(values, np.zeros(1, values.dtype))[sources[np.stack(paths)]]
    rates = met.real**2 + met.imag**2
    # A level that gives more quanta than there are terms must stay empty, but also finite.
    limits = HIGHEST_DEGREE / jnp.maximum(held(rates), HIGHEST_DEGREE)
    met, rates = met * jnp.sqrt(limits).astype(met.dtype), rates * limits
    ratios = [met[0]]
    for n in range(1, degree):
        ratios.append(ratios[-1] * met[n] * (n + 1) ** -0.5)
    relative = jnp.stack(ratios) * jnp.exp((rates[:1] - rates[1:]) / 4).astype(met.dtype)
    log_first = -jnp.log1p((relative.real**2 + relative.imag**2).sum(0, keepdims=True)) / 2
    members, levels = np.nonzero(np.stack(paths[1:]) >= 0)
    later = (relative * jnp.exp(log_first).astype(met.dtype))[members, levels]
    first = Sparse.of(paths[0], paths[0], jnp.expm1(log_first[0]), size)
    rest = Sparse.of(np.stack(paths[1:])[members, levels], levels, later, size, members)
    empty = (first * 0)[None][[0] * (degree - len(rest))]
    return concatenate([first[None], rest, empty])


@analysis
def _sum_of_terms(terms: Layout, planes: int) -> tuple[LaneLayout, Pattern]:
    """For coefficients with so many `planes`. The last slot holds that of the identity."""
    turns, each = np.divmod(np.arange(planes * len(terms)), len(terms))
    kept = (turns == 0) | (terms.entries.members[each] > 0)  # h₀ is real
    turns, each = turns[kept], each[kept]
    entries, levels = terms.entries.take(each), np.arange(terms.dimension)
    whole, places = Layout.of(
        entries._replace(members=0, parts=entries.parts ^ turns), len(levels), None
    )
    size, one = len(whole) + 1, Entries(0 * levels, levels, levels, 0 * levels)
    slots = np.append(np.arange(len(whole)), len(whole) + 0 * levels)
    layout = LaneLayout(Entries(*map(np.append, whole.entries, one)), slots, size)
    parts = [
        np.tile(np.append(*pair), 2)
        for pair in [
            (places, size - 1),
            (each, len(terms)),
            (entries.parts & turns, 0),
            (turns * terms.count + entries.members, 0),
        ]
    ]
    negated = np.arange(len(parts[0])) >= len(parts[0]) // 2
    sizes = 2 * size, len(terms) + 1, planes * terms.count  # type: ignore[operator]
    return layout, signed_pattern(
        parts[0] + size * negated, parts[1], parts[2] ^ negated, parts[3], sizes=sizes
    )


class _AppliedTerms(eqx.Module):
    """The kets Mₙψ. S is 1 to third order, and only its mean in each ket is used."""

    operator: Callable[[Array], Array]
    decay: Callable[[Array], Array]
    size: Size
    degree: int = eqx.field(static=True)

    def __call__(self, state: Array) -> Array:
        def lower(term: Array, root: Any) -> tuple[Array, Array]:
            return self.operator(term) / root, term

        roots = np.sqrt(np.arange(1, self.degree + 2)).astype(state.dtype)
        powers = jax.lax.scan(lower, evolve(self.decay, state, self.size), roots)[1]
        terms = evolve(self.decay, powers.swapaxes(0, 1).reshape(len(state), -1), self.size)
        terms = terms.reshape(len(state), len(roots), -1)
        before, after = (state**2).sum(0), (terms**2).sum((0, 1))
        shares = jnp.where(after > 0, before, 1) / jnp.where(after > 0, after, 1)
        return (terms * jnp.sqrt(shares)[None, None]).swapaxes(0, 1)


def _dense_terms(operator: Array, degree: int, states: Kets) -> Callable[[Array], Array]:
    def lower(term: Array, root: Any) -> tuple[Array, Array]:
        return operator @ term / root, term

    decay = exponential(dagger(operator) @ operator / -4).whole
    roots = np.sqrt(np.arange(1, degree + 2)).astype(operator.dtype)
    terms = decay @ jax.lax.scan(lower, decay, roots)[1]
    whole = NearIdentity((dagger(terms) @ terms).sum(0), jnp.zeros(len(decay), decay.real.dtype))
    return jax.vmap(states.operator)(terms @ inverse_root(whole).whole)


class KetStage(AbstractSeriesStage):
    """For any operator, on kets.

    It cannot draw the mixture that a `strong` measurement may give, and then gives NaN.
    """

    channels: range = eqx.field(static=True)
    degree: int = eqx.field(static=True)
    terms: Callable[[Array], Array]
    strong: Array
    states: Kets = eqx.field(static=True)

    def light(self, state: Array) -> tuple[Array, Array, Any]:
        terms = self.terms(state)
        real, imaginary = jnp.split(terms, 2, 1)
        kets, moments = jax.lax.complex(real, imaginary), []
        for n in (1, 2):
            factors = np.sqrt([math.perm(k, n) for k in range(n, len(kets))]).astype(kets.dtype)
            moments.append(factors @ (kets[:-n].conj() * kets[n:]).sum(1))
        parts = [x.real for x in moments] + [x.imag for x in moments] * (len(self.channels) - 1)
        return (terms**2).sum(1), jnp.stack(parts), kets

    def combine(self, coefficients: Array, prepared: Any) -> Array:
        if len(self.channels) == 2:
            coefficients = jax.lax.complex(*jnp.split(coefficients, 2))
        return self.states.from_arrays(
            (coefficients.astype(prepared.dtype)[:, None] * prepared).sum(0).T
        )

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        values, variance = self._gaussian(state, noise)
        mixed = self.strong & (variance > _WIDEST_GAUSSIAN)
        return with_currents(
            outcome, self.channels.start, *(jnp.where(mixed, jnp.nan, x) for x in values)
        )

    @property
    def footprint(self) -> int:
        return 4 * self.degree


def series_stage(operators: Operator, channels: range, degree: int, states: Any) -> AbstractStage:
    """For the operators of one detector's currents: a lowering operator, or any on kets."""
    operator = operators[0] * math.sqrt(len(channels))
    if is_lowering(operator):
        return LoweringStage.of(operator, channels, degree, states)
    if len(operator) <= _DENSE_TERMS:
        terms = _dense_terms(jnp.asarray(dense(operator)), degree, states)
    else:
        decay = dagger(operator) @ operator * -0.25
        size = Size(norm(decay), norm(decay))
        terms = _AppliedTerms(states.operator(operator), states.operator(decay), size, degree)
    return KetStage(channels, degree, terms, is_strong(operators).any(), states)


def is_lowering(operator: Operator) -> bool:
    """Whether it takes each level to at most one other, and none back to itself."""
    return isinstance(operator, Sparse) and _is_lowering(operator.layout)


@analysis
def _is_lowering(layout: Layout) -> bool:
    targets = np.full(layout.dimension + 1, -1)
    targets[layout.entries.columns] = layout.entries.rows
    for _ in range(layout.dimension.bit_length()):
        targets = targets[targets]
    return bool(len(layout) and layout.has_single_entries and (targets < 0).all())
