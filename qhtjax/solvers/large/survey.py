"""How hard one step of a sparse equation is: the counterpart of `solvers/survey.py`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers.large.exponential import Size
from qhtjax.solvers.large.generator import SparseGenerator, multiple_of_identity
from qhtjax.solvers.large.kraus import half_decay
from qhtjax.solvers.large.measurement import is_strong
from qhtjax.solvers.large.step import Recipe
from qhtjax.solvers.sparse import AbstractOperator, Banded, probes, total
from qhtjax.solvers.survey import splitting_error

_PROBES = 4


class Bounds(NamedTuple):
    """What holds for any state. `signal`, `clicks`, `strong` and `fed` are as in `Survey`.

    Attributes:
        flow: The size that the step's polynomial must cover.
        quanta: For each detector of currents, a bound on the mean number that it takes.
        decays: For each of them, the size of the exponent of its A.
    """

    flow: Size
    quanta: list[Array]
    decays: list[Size]
    signal: Array
    clicks: Array
    strong: Array
    fed: Array


def bounds(generator: SparseGenerator, recipe: Recipe) -> Bounds:
    generator = jax.lax.stop_gradient(generator)
    zero = jnp.zeros((), generator.hamiltonian.diagonal.real.dtype)
    sizes = [recipe.size(flow) for flow in recipe.flows(generator)]
    norms = [detector.measured.norm for detector in generator.currents]
    pairs = zip(generator.currents, recipe.series, strict=True)
    strong = [is_strong(detector) for detector, series in pairs if series.normal]
    links = [generator.hamiltonian, *generator.jumps, *(x.dagger @ x for x in generator.jumps)]
    return Bounds(
        flow=Size(*(jnp.stack(each).max() for each in zip(*sizes, strict=True))),
        quanta=[norm**2 for norm in norms],
        decays=[Size.of(half_decay(detector.measured), 1) for detector in generator.currents],
        signal=2 * jnp.stack([zero, *norms]).max(),
        clicks=total([zero, *(counter.rate.norm for counter in generator.counters)]),
        strong=jnp.asarray(strong, bool).any(),
        fed=total([(x - Banded.from_diagonal(x.diagonal)).dagger.column_sums for x in links]) > 0,
    )


def overflow(rate: AbstractOperator, most: int, populations: Array) -> Array:
    """About the chance that more than `most` quanta arrive in a step, at the observable `rate`."""
    rates = rate.column_sums
    return populations @ jax.scipy.special.gammainc(jnp.full_like(rates, most + 1), rates)


def error(generator: SparseGenerator, recipe: Recipe, populations: Array) -> Array:
    """`Survey.error`, for a mixture of levels. Kets also split the clicks from the dynamics."""
    generator, populations = jax.lax.stop_gradient((generator, populations))
    hamiltonian, dtype = generator.hamiltonian, generator.hamiltonian.dtype
    roots = jnp.sqrt(jnp.abs(populations) / _PROBES).astype(dtype)
    sample = roots[:, None] * probes(len(populations), _PROBES, dtype)

    def size(operator: AbstractOperator) -> Array:
        return jnp.linalg.norm(jnp.stack([operator.apply(sample), operator.dagger.apply(sample)]))

    def ratio(top: AbstractOperator, bottom: AbstractOperator, scale: AbstractOperator) -> Array:
        above_rounding = size(bottom) > 16 * jnp.finfo(dtype).eps * size(scale)
        return jnp.where(above_rounding, size(top) / size(bottom), 0)

    def commutator(first: AbstractOperator, second: AbstractOperator) -> AbstractOperator:
        return first @ second - second @ first

    def one(operator: AbstractOperator, jumps: list[AbstractOperator], current: bool) -> Any:
        def change(x: AbstractOperator) -> AbstractOperator:
            lost = [j.dagger @ commutator(x, j) + commutator(j.dagger, x) @ j for j in jumps]
            return total([commutator(hamiltonian, x) * 1j, *(each * 0.5 for each in lost)])

        def jump_by(other: AbstractOperator) -> Array:
            first = commutator(operator, other)
            return 2 * ratio(commutator(operator, first), first, operator @ other)

        mean = operator.diagonal @ populations.astype(dtype)
        centred = operator - multiple_of_identity(mean, operator)
        curvature = ratio(change(change(operator)), centred, operator)
        others = [hamiltonian, *jumps, *(jump.dagger for jump in jumps)] if current else []
        jump = jnp.stack([0 * curvature, *map(jump_by, others)]).max()
        return splitting_error(curvature, jump, bool(recipe.counters))

    errors = [jnp.zeros((), populations.dtype)]
    for number, detector in enumerate(generator.detectors if recipe.kets else generator.currents):
        jumps = [generator.jumps[k] for k in recipe.clashes[number]]
        errors.append(one(detector.measured, jumps, number < len(generator.currents)))
    return jnp.stack(errors).max()
