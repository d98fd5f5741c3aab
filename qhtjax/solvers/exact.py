"""The exact map of a bin, as a series of Hermite polynomials in its currents."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array
from jax.scipy.stats import norm as normal

from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome, Structure
from qhtjax.solvers.chain import split
from qhtjax.solvers.coordinates import populations, trace
from qhtjax.solvers.counts import draw_counts
from qhtjax.solvers.generator import back_action
from qhtjax.solvers.near_identity import LARGEST_NORM
from qhtjax.solvers.ramps import sliced_counts, slices_of
from qhtjax.solvers.reductions import tail_sums
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.series import Powers, expand, rank
from qhtjax.solvers.solver import TOLERANCE, AbstractBinSolver, Bin
from qhtjax.solvers.survey import Survey
from qhtjax.status import Status, flag, python_integer, worst

_TRACED_ORDER = 16
_HIGHEST_ORDER = 80
_LARGEST_ERROR = 1e-3  # relative, in one bin's likelihood, beyond which the series has failed


class ExactMap(AbstractBinSolver):
    """The exact likelihood of a binned record, however fast the dynamics are within a bin.

    With `u = dY/√dt` and `𝒞ρ = √η(Lρ + ρL†)`, a bin's map is `Σ Heₙ(u) Tₙ`, where `Tₙ` is the
    coefficient of `bⁿ` in `exp(dt 𝓛 + b √dt 𝒞)`. The series suits small systems and measurements
    of which one bin does not nearly tell the state. Where it fails, the run raises an error.

    Args:
        order: The highest total degree. By default, enough for rounding; under tracing, 16.
        max_counts: As in `Splitting`.
    """

    order: int | None = eqx.field(static=True, default=None, kw_only=True)
    max_counts: int | None = eqx.field(static=True, default=None, kw_only=True)

    def __check_init__(self) -> None:
        for name, least in (("order", 3), ("max_counts", 1)):
            if (value := getattr(self, name)) is not None:
                python_integer(value, name, least=least)

    @property
    def slices(self) -> bool:
        return True

    def resolve(self, survey: Survey | None, structure: Structure, dtype: Any) -> "ExactMap":
        if not structure.tabulate:
            raise ValueError(
                f"`ExactMap` is for small systems, and this one has {structure.dimension} levels. "
                "Use the default solver."
            )
        order = self.order or _TRACED_ORDER
        if self.order is None and survey is not None:
            # Term n is about signalⁿ/√n!, and 1e3 times as much for an outcome of 5σ.
            signal = max(float(survey.signal) * math.sqrt(structure.currents), 1e-3)
            limit, order = math.log(1e-2 * float(jnp.finfo(dtype).eps) ** 0.75), 4
            while (
                order < _HIGHEST_ORDER
                and order * math.log(signal) - math.lgamma(order + 1) / 2 > limit
            ):
                order += 4
        return dataclasses.replace(self, order=int(order))

    def status(self, survey: Survey, structure: Structure) -> Array:
        return worst(
            flag(Status.TOO_COARSE, survey.variation > TOLERANCE),
            flag(Status.TOO_STIFF, ~(survey.norm <= LARGEST_NORM)),
        )

    def build(self, bin: Bin, structure: Structure) -> AbstractBinMap:
        generator, order = bin.step(), self.order or _TRACED_ORDER
        if not structure.currents:
            counts = sliced_counts(slices_of(bin), structure) if bin.sliced else None
            return split(generator, structure, counts=counts)
        hermite = Powers(((structure.currents, order),))
        counted = ((structure.counters, structure.max_counts),) if structure.counters else ()
        powers, size = Powers(counted + hermite.groups), structure.dimension**2
        powers.check_size(size**2, "Lower the `order` of `ExactMap`, or use the default solver.")
        linear = [*generator.clicks, *map(back_action, generator.measured)]
        series = expand(generator.flow(clicks=False).matrix, [x.matrix for x in linear], powers)

        exponents = series.exponents.reshape(-1, hermite.size)
        log_scales = rows.log_of_power(exponents[:, 0], generator.dtype)
        log_roots = scipy.special.gammaln(hermite.exponents + 1).sum(1).astype(generator.dtype) / 2
        logs = rows.log_of_power(exponents - exponents[:, :1], generator.dtype) + log_roots[None]
        tables = series.entries.reshape(*exponents.shape, size, size)
        tables *= jnp.exp(jnp.minimum(logs, 60))[..., None, None]
        return HermiteMap(tables, series.keep, log_scales, hermite, structure)


class HermiteMap(AbstractBinMap):
    """`tables[counts, degrees]` multiplies a product of orthonormal Hermite polynomials."""

    tables: Array
    keep: Array
    log_scales: Array
    powers: Powers = eqx.field(static=True)
    structure: Structure = eqx.field(static=True)

    @property
    def _order(self) -> int:
        return self.powers.groups[0][1]

    def _index(self, counts: Rows, lanes: int) -> Array:
        return rank(counts, self.structure.max_counts) if counts else jnp.zeros(lanes, jnp.int32)

    def _products(self, currents: Rows, like: Array) -> Array:
        """Each term's polynomial in the first few currents, as `(terms, lanes)`."""
        product = jnp.ones((self.powers.size, len(like)), like.dtype)
        for current, degrees in zip(currents, self.powers.exponents.T, strict=False):
            product *= _hermite(current, self._order)[degrees]
        return product

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        vectors = rows.stack(state)
        index = self._index(outcome.counts, vectors.shape[1])
        terms = jnp.take_along_axis(self.tables @ vectors, index[None, None, None], 0)[0]
        terms *= self._products(outcome.currents, vectors[0])[:, None]
        result = terms.sum(0) + jnp.where(index[None] == 0, self.keep[:, None] * vectors, 0)
        last = self.powers.exponents.sum(1) >= self._order - 1
        sizes = jnp.abs(terms).sum(1)
        error = sizes[last].sum(0) + jnp.finfo(sizes.dtype).eps * sizes.sum(0)
        failed = error > _LARGEST_ERROR * trace(result)
        return rows.unstack(result, state), jnp.where(failed, jnp.nan, self.log_scales[index])

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        """Draw the counts, then each current in turn from its exact distribution function."""
        vectors, structure = rows.stack(state), self.structure
        traces = populations(jnp.moveaxis(self.tables, 2, 0)).sum(0)
        weights = (
            traces.at[0, 0].add(self.keep * np.eye(structure.dimension, dtype=traces.dtype).ravel())
            @ vectors
        )
        counts: Rows = ()
        if structure.counters:
            tails = tail_sums(weights[:, 0] * jnp.exp(self.log_scales)[:, None])
            counts = draw_counts(tails, noise.uniforms[0], structure.counters, structure.max_counts)
        index = self._index(counts, vectors.shape[1])
        weights = jnp.take_along_axis(weights, index[None, None], 0)[0]
        exponents = self.powers.exponents
        currents: list[Array] = []
        for channel, draw in enumerate(noise.normals):
            marginal = exponents[:, channel + 1 :].sum(1) == 0
            degree = exponents[:, channel] == np.arange(self._order + 1)[:, None]
            terms = weights * self._products(currents, draw)
            coefficients = (marginal & degree).astype(terms.dtype) @ terms
            currents.append(_quantile(coefficients / coefficients[:1], draw))
        return Outcome(tuple(currents), counts)

    @property
    def footprint(self) -> int:
        return math.prod(self.tables.shape[-4:-2])


def _hermite(value: Array, order: int) -> Array:
    """`Heₙ(value)/√n!` for n from 0 to `order`, along a new first axis."""

    def step(pair: tuple[Array, Array], n: Array) -> tuple[tuple[Array, Array], Array]:
        before, now = pair
        return (now, (value * now - jnp.sqrt(n) * before) / jnp.sqrt(n + 1)), now

    start = jnp.zeros_like(value), jnp.ones_like(value)
    return jax.lax.scan(step, start, jnp.arange(order + 1, dtype=value.dtype))[1]


def _quantile(coefficients: Array, draw: Array) -> Array:
    """Map a standard normal `draw` to the density `φ(u) Σ coefficients[n] Heₙ(u)/√n!`."""
    order, dtype = len(coefficients) - 1, draw.dtype
    side = jnp.where(draw > 0, -1, 1).astype(dtype)  # work in the lower tail, where floats are fine
    coefficients *= jnp.where((np.arange(order + 1) % 2 == 1)[:, None], side[None], 1)
    roots = np.sqrt(np.arange(1, order + 1, dtype=dtype))[:, None]

    def excess(value: Array) -> Array:
        series = (coefficients[1:] * _hermite(value, order - 1) / roots).sum(0)
        return normal.cdf(value) - normal.pdf(value) * series - normal.cdf(side * draw)

    def bisect(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        low = excess(middle) < 0
        return jnp.where(low, middle, bracket[0]), jnp.where(low, bracket[1], middle)

    bracket = jnp.full_like(draw, -12), jnp.full_like(draw, 12)
    value = jax.lax.fori_loop(0, jnp.finfo(dtype).nmant + 4, bisect, bracket)[0]
    for _ in range(2):  # Newton steps of zero length, which carry the implicit derivatives
        residual, density = (
            excess(value),
            normal.pdf(value) * (coefficients * _hermite(value, order)).sum(0),
        )
        value -= (residual - jax.lax.stop_gradient(residual)) / jnp.where(density > 0, density, 1)
    return side * value
