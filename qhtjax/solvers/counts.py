"""The exact map for the counts in a bin: the coefficient of zⁿ in `exp(𝓛 - 𝒥 + z𝒥)`."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Noise, Outcome, Structure
from qhtjax.solvers.coordinates import populations
from qhtjax.solvers.generator import Generator
from qhtjax.solvers.reductions import tail_sums
from qhtjax.solvers.rows import Matrix, Rows
from qhtjax.solvers.series import Powers, Series, expand, rank
from qhtjax.solvers.stages import AbstractStage
from qhtjax.tracing import forbid_derivative, once, tuned_for_cpu

NEGLIGIBLE = 1e-10  # a chance of more counts in one bin that is below the noise's resolution
MOST_DIRECT_COUNTS = 32  # in a bin, for a system too large for a table
_FEW = 8  # with no more maps than this, applying all of them beats looking one up
_FIRST, _MANY_LANES = 4, 16

_NO_DERIVATIVE = (
    "A derivative through sampled clicks would be wrong: it misses how the parameters change "
    "which clicks occur. For a mean over trajectories, use `qht.expectation`."
)


def likely_counts(mean: float) -> int:
    """The most counts worth preparing for, in a bin whose click rate is at most `mean`."""
    counts = max(1, int(mean))
    while scipy.special.gammainc(counts + 1, mean) > NEGLIGIBLE:
        counts += 1 + counts // 16
    return counts


def count_limit(
    asked: int | None,
    given: int | None,
    draws: bool,
    clicks: float | None,
    counters: int,
    tabulate: bool,
) -> int:
    """The most counts in a bin to prepare for. `clicks` bounds their mean, if that is known."""
    if not counters:
        return 0
    limit = max(asked or 1, given or 1)
    if not asked and draws and clicks is not None:
        limit = max(limit, likely_counts(clicks))
    elif not asked and (draws or given is None):
        budget = 256 if tabulate else MOST_DIRECT_COUNTS + 1
        fitting = (n for n in range(2, 33) if math.comb(n + counters, n) <= budget)
        limit = max(limit, 2, *fitting)
    if not tabulate and limit > MOST_DIRECT_COUNTS:
        raise ValueError(
            f"A bin may hold {limit} counts, and the limit for a system this large is "
            f"{MOST_DIRECT_COUNTS}. Use a smaller `dt`."
        )
    return limit


def largest_mean(max_counts: int) -> float:
    """The mean number of clicks in a bin up to which more than `max_counts` are negligible."""
    return scipy.special.gammaincinv(max_counts + 1, 2 * NEGLIGIBLE).item()


def may_overflow(mean: Array, max_counts: int) -> Array:
    """Whether more than `max_counts` clicks in a bin are too likely to leave out."""
    return mean > largest_mean(max_counts)


def count_powers(counters: int, max_counts: int) -> Powers:
    return Powers(((counters, max_counts),))


def draw_counts(tails: Rows, uniform: Array, counters: int, max_counts: int) -> Rows:
    """Draw counts, given each lane's `tail_sums` of the weights of all possible counts."""
    tails = forbid_derivative(tails, _NO_DERIVATIVE)
    level = rows.across(uniform * tails[0], tails)
    reached = rows.each(lambda tail, level: jnp.where(level <= tail, 1, 0), tails, level)
    index = once(rows.total(reached).astype(jnp.int32) - 1)
    if counters == 1:
        return (index,)
    exponents = count_powers(counters, max_counts).exponents.astype(np.int32)
    return tuple(jnp.asarray(column)[index] for column in exponents.T)


def count_weights(series: Series, masses: Callable[[Rows], Rows] = populations) -> Array:
    """For each coefficient, the functional that gives the total of the `masses` of its output."""
    traces = jax.vmap(lambda matrix: masses(matrix).sum(0))(series.whole)
    return traces * rows.power_of_two(series.exponents, traces.dtype)[:, None]


class FewCountsStage(AbstractStage):
    """A short table of maps, all applied, of which each lane keeps one."""

    maps: tuple[Matrix, ...]
    log_scales: Array
    tails: Matrix
    max_counts: int = eqx.field(static=True)

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        index = rank(outcome.counts, self.max_counts)
        result, log_scale = self.maps[0](state), self.log_scales[0]
        for position, matrix in enumerate(self.maps[1:], 1):
            result = rows.select(index == position, matrix(state), result)
            log_scale = jnp.where(index == position, self.log_scales[position], log_scale)
        return result, log_scale

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        counts = draw_counts(
            self.tails(state), noise.uniforms[0], len(outcome.counts), self.max_counts
        )
        return outcome._replace(counts=counts)

    def pruned(self) -> "FewCountsStage":
        maps = tuple(matrix.pruned() for matrix in self.maps)
        return FewCountsStage(maps, self.log_scales, self.tails.pruned(), self.max_counts)

    @property
    def elementwise(self) -> bool:
        return len(self.maps) == self.max_counts + 1  # one counter, whose count is its index


class ManyCountsStage(AbstractStage):
    """A long table of maps, in which each lane looks up its own."""

    series: Series
    tails: Array
    max_counts: int = eqx.field(static=True)

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        index = rank(outcome.counts, self.max_counts)
        given = self.series, index, rows.stack(state)
        if len(index) < _MANY_LANES or not tuned_for_cpu():
            vectors = _looked_up(*given)
        else:  # a table that is long only for safety's sake is hardly used beyond its start
            routes = map(jax.checkpoint, (_among_the_first, _looked_up))
            vectors = jax.lax.cond(index.max() < _FIRST, *routes, *given)
        log_scale = rows.log_of_power(self.series.exponents[index], vectors.dtype)
        return rows.unstack(vectors, state), log_scale

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        tails = self.tails @ rows.stack(state)
        counts = draw_counts(tails, noise.uniforms[0], len(outcome.counts), self.max_counts)
        return outcome._replace(counts=counts)

    @property
    def footprint(self) -> int:
        size, coordinates = self.tails.shape[-2:]
        return max(coordinates, size // coordinates)


def _looked_up(series: Series, index: Array, vectors: Array) -> Array:
    change = (series.entries[index] * vectors.T[:, None, :]).sum(-1).T
    return change + jnp.where(index[None] == 0, series.keep[:, None] * vectors, 0)


def _among_the_first(series: Series, index: Array, vectors: Array) -> Array:
    products = series.entries[:_FIRST] @ vectors
    chosen = products[0] + series.keep[:, None] * vectors
    for position in range(1, _FIRST):
        chosen = jnp.where(index[None] == position, products[position], chosen)
    return chosen


def count_series(generator: Generator, structure: Structure) -> Series:
    """The maps for each pattern of counts in a step."""
    powers, states = count_powers(structure.counters, structure.max_counts), structure.states
    powers.check_size(states.size**2, "Use a smaller `dt`, so that bins hold fewer counts.")
    quiet = states.matrix(generator.flow(currents=False, clicks=False))
    return expand(quiet, list(map(states.matrix, generator.clicks)), powers)


def tabulated_counts(generator: Generator, structure: Structure) -> AbstractStage:
    series = count_series(generator, structure)
    weights = count_weights(series, structure.states.populations)
    return counts_stage(series, weights, structure.max_counts)


def counts_stage(series: Series, weights: Array, max_counts: int) -> AbstractStage:
    """The stage that picks from `series`, whose `count_weights` are `weights`."""
    tails = tail_sums(weights)
    if len(tails) > _FEW:
        return ManyCountsStage(series, tails, max_counts)
    maps = Matrix(series.entries[0], series.keep), *map(Matrix, series.entries[1:])
    log_scales = rows.log_of_power(series.exponents, tails.dtype)
    return FewCountsStage(maps, log_scales, Matrix(tails), max_counts)
