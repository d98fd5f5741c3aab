"""How hard one step of a sparse equation is: the counterpart of `solvers/survey.py`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from qhtjax.solvers.large.exponential import Size
from qhtjax.solvers.large.generator import Currents, SparseGenerator
from qhtjax.solvers.large.kraus import half_decay
from qhtjax.solvers.large.measurement import is_strong
from qhtjax.solvers.large.step import Recipe
from qhtjax.solvers.sparse import AbstractOperator, Banded, probes, total
from qhtjax.solvers.survey import splitting_error
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module

_PROBES = 4
_RARE = 1e-7  # a chance in one bin that changes no result


class Bounds(NamedTuple):
    """What holds for any state. `signal` and `clicks` are as in `Survey`.

    Attributes:
        flow: The size that the step's polynomial must cover.
        quanta: For each detector of currents, a bound on the mean number that it takes.
        decays: For each of them, the size of the exponent of its A.
        strong: For each of them, `is_strong`.
    """

    flow: Size
    quanta: list[Array]
    decays: list[Size]
    signal: Array
    clicks: Array
    strong: Array


def bounds(generator: SparseGenerator, recipe: Recipe) -> Bounds:
    generator = jax.lax.stop_gradient(generator)
    zero = jnp.zeros((), generator.hamiltonian.diagonal.real.dtype)
    sizes = [recipe.size(flow) for flow in recipe.flows(generator)]
    norms = [detector.measured.norm for detector in generator.currents]
    return Bounds(
        flow=Size(*(jnp.stack(each).max() for each in zip(*sizes, strict=True))),
        quanta=[norm**2 for norm in norms],
        decays=[Size.of(half_decay(detector.measured), 1) for detector in generator.currents],
        signal=2 * jnp.stack([zero, *norms]).max(),
        clicks=total([zero, *(counter.rate.norm for counter in generator.counters)]),
        strong=jnp.asarray(list(map(is_strong, generator.currents)), bool),
    )


class Ratio(NamedTuple):
    """Of the sizes of two operators in a state. Each array has a squared size for each level."""

    top: Array
    bottom: Array
    scale: Array  # beside which `bottom` may be only rounding

    def at(self, populations: Array) -> Array:
        top, bottom, scale = (jnp.sqrt(populations @ each) for each in self)
        return jnp.where(bottom > 16 * jnp.finfo(bottom.dtype).eps * scale, top / bottom, 0)


class Splitter(NamedTuple):
    """What `splitting_error` needs of one detector. The `curvature` lacks its `diagonal` below."""

    curvature: Ratio
    diagonal: Array
    jumps: list[Ratio]

    def error(self, populations: Array, counters: bool) -> Array:
        centred = self.diagonal - self.diagonal @ populations.astype(self.diagonal.dtype)
        bottom = self.curvature.bottom + 2 * jnp.abs(centred) ** 2
        curvature = self.curvature._replace(bottom=bottom).at(populations)
        jump = jnp.stack([0 * curvature, *(2 * each.at(populations) for each in self.jumps)]).max()
        return splitting_error(curvature, jump, counters)


class Profile(NamedTuple):
    """How well a step does on each level, so that it can be judged on those that are visited.

    `unheld_quanta` and `unheld_counts` are about the chances of more than a step has terms for.
    """

    splitters: list[Splitter]
    unheld_quanta: Array
    unheld_counts: Array

    def status(self, populations: Array, recipe: Recipe, tolerance: float) -> Array:
        coarse = populations @ self.unheld_quanta > _RARE
        for splitter in self.splitters:
            coarse |= splitter.error(populations, bool(recipe.counters)) > tolerance
        overflows = populations @ self.unheld_counts > _RARE
        return worst(flag(Status.TOO_COARSE, coarse), flag(Status.TOO_MANY_COUNTS, overflows))


def profile(generator: SparseGenerator, recipe: Recipe) -> Profile:
    """Kets also split the clicks from the dynamics, and keep only so many of them."""
    xp, hamiltonian = array_module(generator), generator.hamiltonian
    generator = generator if xp is np else jax.lax.stop_gradient(generator)
    splitters = [
        _splitter(
            each.measured, generator.hamiltonian, [generator.jumps[k] for k in clashes], current
        )
        for each, clashes in zip(generator.detectors, recipe.clashes, strict=True)
        if (current := isinstance(each, Currents)) or recipe.kets
    ]

    def unheld(rate: AbstractOperator, most: int) -> Array:
        rates, special = rate.column_sums, scipy.special if xp is np else jax.scipy.special
        return special.gammainc(xp.full_like(rates, most + 1), rates)

    quanta = counts = xp.zeros(hamiltonian.dimension, hamiltonian.diagonal.real.dtype)
    for detector, series in zip(generator.currents, recipe.series, strict=True):
        if not series.complete:
            quanta = quanta + unheld(detector.measured.dagger @ detector.measured, series.degree)
    if recipe.kets and generator.counters:
        counts = unheld(total([each.rate for each in generator.counters]), recipe.max_counts)
    return Profile(splitters, quanta, counts)


def _squares(operator: AbstractOperator) -> Array:
    """The diagonal of `XX† + X†X`: exact for bands, and otherwise estimated on probes."""
    if isinstance(operator, Banded):
        return total([(abs(each.bands) ** 2).sum(0) for each in (operator, operator.dagger)])
    sample = probes(operator.dimension, _PROBES, operator.dtype)
    return total([(abs(each.apply(sample)) ** 2).mean(1) for each in (operator, operator.dagger)])


def _commutator(first: AbstractOperator, second: AbstractOperator) -> AbstractOperator:
    return first @ second - second @ first


def _splitter(
    operator: AbstractOperator, hamiltonian: AbstractOperator, jumps: list, current: bool
) -> Splitter:
    """`jumps` are those that do not commute with the measured `operator`."""

    def change(x: AbstractOperator) -> AbstractOperator:
        lost = [j.dagger @ _commutator(x, j) + _commutator(j.dagger, x) @ j for j in jumps]
        return total([_commutator(hamiltonian, x) * 1j, *(each * 0.5 for each in lost)])

    def jump_by(other: AbstractOperator) -> Ratio:
        first = _commutator(operator, other)
        return Ratio(*map(_squares, (_commutator(operator, first), first, operator @ other)))

    outside = operator - Banded.from_diagonal(operator.diagonal)
    curvature = Ratio(*map(_squares, (change(change(operator)), outside, operator)))
    others = [hamiltonian, *jumps, *(jump.dagger for jump in jumps)] if current else []
    return Splitter(curvature, operator.diagonal, list(map(jump_by, others)))
