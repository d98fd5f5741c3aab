"""One step of the splitting scheme for a large system, and the recipe from which it is built."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers.bin_map import Noise, Outcome, either
from qhtjax.solvers.coordinates import dagger
from qhtjax.solvers.large import forms
from qhtjax.solvers.large.exponential import Exponential, Polynomial, Size
from qhtjax.solvers.large.flows import (
    AbstractFixedLink,
    Conjugation,
    Counting,
    Links,
    evolution,
    is_elementwise,
)
from qhtjax.solvers.large.generator import Currents, Flow, SparseGenerator
from qhtjax.solvers.large.kraus import AbstractKraus, AppliedKraus, DenseKraus, ShiftKraus
from qhtjax.solvers.large.measurement import DiagonalMeasurement, SeriesMeasurement, is_strong
from qhtjax.solvers.large.planes import Planes
from qhtjax.solvers.near_identity import LARGEST_NORM
from qhtjax.solvers.sparse import Banded, is_diagonal

_MOST_PATTERNS = 64  # of counts that kets follow side by side; more counters take turns
_DENSE_KRAUS = 64  # levels up to which kets use dense Kraus operators


@dataclasses.dataclass(frozen=True)
class Series:
    """How a detector of currents is measured.

    Attributes:
        normal: Whether its operator may be normal.
        degree: Of its Kraus series, or 0 if it is measured in an eigenbasis.
        complete: Whether the terms left out are known not to matter in any state.
        decay: The polynomial for A, if that is applied to kets.
    """

    channels: range
    normal: bool
    degree: int = 0
    complete: bool = True
    decay: Polynomial | None = None


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that is fixed about the steps of a run.

    Attributes:
        tabulate: Whether an evolution without jumps is worth multiplying out.
        joining: The polynomial for two half steps as one, if they are to be joined.
        clashes: For each detector, the `SparseGenerator.jumps` that may not commute with its
            operator or with the adjoint.
    """

    kets: bool
    tabulate: bool
    series: tuple[Series, ...]
    counters: int
    clashes: tuple[tuple[int, ...], ...]
    max_counts: int = 0
    polynomial: Polynomial | None = None
    joining: Polynomial | None = None

    @property
    def currents(self) -> int:
        return self.series[-1].channels.stop if self.series else 0

    @property
    def counter_groups(self) -> list[tuple[int, ...]]:
        """The counters that share a stage."""
        many = math.comb(self.counters + self.max_counts, self.counters) > _MOST_PATTERNS
        if self.kets and many:
            return [(k,) for k in range(self.counters)]
        return [tuple(range(self.counters))] if self.counters else []

    @property
    def order_matters(self) -> bool:
        if self.counters:
            return len(self.series) + len(self.counter_groups) > 1
        others = range(len(self.series))
        return any(k != j and k in others for j, each in enumerate(self.clashes) for k in each)

    @property
    def footprint(self) -> int:
        """About how many numbers a step needs for each element of a state."""
        stacks = [math.comb(len(x) + self.max_counts, len(x)) for x in self.counter_groups]
        return 4 * max([1, *stacks, *(each.degree for each in self.series if each.decay)])

    def flows(self, generator: SparseGenerator) -> list[Flow]:
        """What is exponentiated: a flow for each group of counters, or else the one at each end."""
        if groups := self.counter_groups:
            return [generator.unobserved(1 / len(groups), group) for group in groups]
        return [generator.unobserved(0.5 if self.series else 1.0)]

    def size(self, flow: Flow) -> Size:
        """What the `polynomial` must cover of `flow`."""
        if self.counters:
            return Size.of(flow, 2 - self.kets)
        size = Size.of(flow, 1 + bool(flow.jumps))
        if is_elementwise(flow) or (self.tabulate and not flow.jumps):
            return Size(*(jnp.where(size.plain <= LARGEST_NORM, 0, each) for each in size))
        return size


def is_shift(operator: Any) -> bool:
    return isinstance(operator, Banded) and len(operator.offsets) == 1


def is_applied(operator: Any, kets: bool) -> bool:
    """Whether its Kraus series is applied afresh to each ket."""
    return kets and not is_shift(operator) and operator.dimension > _DENSE_KRAUS


def measure(detector: Currents, series: Series, basis: Array | None) -> Links:
    """The stages of one detector. `basis` makes its operator diagonal, if one is known."""
    operator: Any = detector.measured
    amplitudes = list(map(Planes.of, detector.amplitudes))

    def diagonal(values: Array) -> DiagonalMeasurement:
        strong = is_strong(detector)
        return DiagonalMeasurement(Planes.of(values), amplitudes, strong, series.channels)

    if is_diagonal(operator):
        return (diagonal(operator.diagonal),)
    if basis is not None:
        stage = diagonal((basis.conj() * operator.apply(basis)).sum(0))
        return Conjugation(Planes.of(dagger(basis))), stage, Conjugation(Planes.of(basis))
    kraus: AbstractKraus
    if is_shift(operator):
        kraus = ShiftKraus.of(operator, series.degree)
    elif series.decay is not None:
        kraus = AppliedKraus.of(operator, series.degree, series.decay)
    else:
        kraus = DenseKraus.of(operator, series.degree)
    return (SeriesMeasurement(kraus, amplitudes, series.channels, series.normal),)


class Step(eqx.Module):
    """The stages of the detectors, in `groups`, between two half steps at the `ends`.

    Where their order matters, density matrices take the mean of both orders, as `Chain` does. Kets
    take them in turns, in odd and even bins. States come and go with a weight of nearly 1.

    Attributes:
        joins: The half step and two of them as one, in the same form; see `within_block`.
    """

    ends: tuple[AbstractFixedLink | None, AbstractFixedLink | None]
    groups: tuple[Links, ...]
    joins: tuple[AbstractFixedLink, ...]
    recipe: Recipe = eqx.field(static=True)

    @classmethod
    def of(cls, generator: SparseGenerator, recipe: Recipe, measurements: list[Links]) -> "Step":
        flows, polynomial = recipe.flows(generator), recipe.polynomial
        assert polynomial is not None
        if not recipe.counters:
            link = evolution(flows[0], polynomial, recipe.kets, recipe.tabulate)
            if not measurements:
                return cls((None, None), ((link,),), (), recipe)
            joins = tuple(
                evolution(flows[0].times(x), recipe.joining, recipe.kets, recipe.tabulate, True)
                for x in (1, 2)
                if recipe.joining is not None
            )
            return cls((link, link), tuple(measurements), joins, recipe)
        groups, middle = list(measurements), len(measurements) // 2
        for number, (flow, counters) in enumerate(zip(flows, recipe.counter_groups, strict=True)):
            clicks = tuple(generator.counters[k].click(recipe.kets) for k in counters)
            quiet = Exponential.of(flow, polynomial, 2 - recipe.kets)
            uniform = 2 + recipe.currents + number
            stage = Counting(quiet, clicks, counters, recipe.max_counts, uniform)
            groups.insert(middle + number, (stage,))
        return cls((None, None), tuple(groups), (), recipe)

    @property
    def _joinable(self) -> bool:
        return len(set(map(jax.tree.structure, self.joins))) == 1

    def begin_block(self, state: Planes) -> Planes:
        return _through(self.ends[0], state) if self._joinable else state

    def within_block(self, last: Array) -> "Step":
        """See `AbstractStepper.within_block`."""
        if not self._joinable:
            return self
        return dataclasses.replace(self, ends=(None, either(last, *self.joins)), joins=())

    def _chain(
        self, reverse: bool, state: Planes, outcome: Outcome, noise: Noise | None = None
    ) -> tuple[Planes, Array, Outcome]:
        total = jnp.zeros(state.real.shape[-1], state.real.dtype)
        for link in sum(self.groups[:: -1 if reverse else 1], ()):
            state, log, outcome = link.run(state, outcome, noise)
            total = total if log is None else total + log
        return state, total, outcome

    def _both_orders(
        self, state: Planes, outcome: Outcome, noise: Noise | None
    ) -> tuple[Planes, Array, Outcome]:
        if noise is not None:
            drawn = (self._chain(reverse, state, outcome, noise)[2] for reverse in (False, True))
            outcome = jax.tree.map(lambda a, b: jnp.where(noise.uniforms[1] < 0.5, b, a), *drawn)
        both = [self._chain(reverse, state, outcome)[:2] for reverse in (False, True)]
        shift = jax.lax.stop_gradient(jnp.maximum(both[0][1], both[1][1]))
        shift = jnp.where(shift > -jnp.inf, shift, 0)
        first, second = (forms.scale(x, jnp.exp(log - shift) / 2) for x, log in both)
        state, log = forms.normalise(first + second)
        return state, log + shift, outcome

    def run(
        self, odd: Array, state: Planes, outcome: Outcome | None, noise: Noise | None = None
    ) -> tuple[Planes, Array, Outcome]:
        """The state after `outcome`, or after one drawn from `noise`, and its log-likelihood.

        `odd` is the parity of the bin.
        """
        if outcome is None:
            outcome = Outcome((None,) * self.recipe.currents, (None,) * self.recipe.counters)
        given = _through(self.ends[0], state), outcome, noise
        if not self.recipe.order_matters:
            state, log, outcome = self._chain(False, *given)
        elif self.recipe.kets:
            turns = lambda: self._chain(True, *given), lambda: self._chain(False, *given)
            state, log, outcome = jax.lax.cond(odd, *turns)
        else:
            state, log, outcome = self._both_orders(*given)
        return _through(self.ends[1], state), log, outcome


def _through(link: AbstractFixedLink | None, state: Planes) -> Planes:
    return state if link is None else link.apply(state)
