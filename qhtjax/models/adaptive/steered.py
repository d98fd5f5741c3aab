"""Maps and stages whose oscillators and phases differ from lane to lane.

They are built once without `settings`, which `steer` fills in for each bin.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import scipy.special
from jax import Array

from qhtjax.linear.exponential import Size, evolve
from qhtjax.linear.sparse import norm, times
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome, Structure
from qhtjax.solvers.coordinates import populations
from qhtjax.solvers.counts import count_powers, draw_counts, largest_mean
from qhtjax.solvers.generator import Generator, back_action
from qhtjax.solvers.ladder import AppliedCountsStage
from qhtjax.solvers.ramps import SLICES
from qhtjax.solvers.reductions import tail_sums
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.series import Powers, raised, rank
from qhtjax.solvers.solver import AbstractBinSolver, Bin
from qhtjax.solvers.stages import AbstractStage
from qhtjax.solvers.substeps import Substeps
from qhtjax.tracing import held, largest_or_bound


class Settings(NamedTuple):
    """What is added to each counter's oscillator and each current's phase, with the lanes last."""

    oscillators: Array
    phases: Array

    @property
    def turns(self) -> Array:
        return jax.lax.complex(jnp.cos(self.phases), jnp.sin(self.phases))

    def covering(self, state: Rows) -> "Settings":
        """For a `state` that may hold several copies of the lanes, as sub-steps make."""
        copies = jax.tree.leaves(state)[0].shape[-1] // self.phases.shape[-1]
        return Settings(*(jnp.tile(each, (1, copies)) for each in self))

    def applied_to(self, generator: Generator) -> Generator:
        """`generator` with one lane's settings."""
        own, added = generator.local_oscillators, self.oscillators
        return dataclasses.replace(
            generator,
            currents=times(self.turns, generator.currents),
            local_oscillators=own.astype(added.dtype)
            + added.reshape(added.shape + (1,) * (own.ndim - 1)),
            displaced=generator.displaced + times(added, generator.identity),
        )


class AbstractSteered(eqx.Module):
    """A map or a stage whose last field is `settings`."""


def steer(maps: Any, settings: Settings) -> Any:
    """`maps` with `settings`, whose unit of time is the bin."""
    if isinstance(maps, Substeps):
        finer = settings._replace(oscillators=settings.oscillators / math.sqrt(maps.lattice.steps))
        fill = jax.vmap(steer, (0, None)) if maps.varies else steer
        return dataclasses.replace(maps, step=fill(maps.step, finer))
    return jax.tree.map(
        lambda node: dataclasses.replace(node, settings=settings) if is_steered(node) else node,
        maps,
        is_leaf=is_steered,
    )


def is_steered(node: Any) -> bool:
    return isinstance(node, AbstractSteered)


def lane_by_lane(function: Callable[..., Any], settings: Settings, state: Rows, *more: Any) -> Any:
    """`function(settings, state, *more)` for each lane's settings, given a batch of that lane."""

    def one(settings: Settings, lane: Any) -> Any:
        result = function(settings, *jax.tree.map(lambda leaf: leaf[..., None], lane))
        return jax.tree.map(lambda leaf: leaf[..., 0], result)

    return jax.vmap(one, -1, -1)(settings.covering(state), (rows.stack(state), *more))


class RebuiltMap(AbstractBinMap, AbstractSteered):
    """Any solver's map, built anew for each lane."""

    generator: Generator
    solver: AbstractBinSolver = eqx.field(static=True)
    structure: Structure = eqx.field(static=True)
    settings: Any = None

    def _build(self, settings: Settings) -> AbstractBinMap:
        generator = settings.applied_to(self.generator)
        return self.solver.build(Bin(lambda _: generator, False), self.structure)

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        after, log = lane_by_lane(
            lambda own, *lane: self._build(own).absorb(*lane), self.settings, state, outcome
        )
        return rows.unstack(after, state), log

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        return lane_by_lane(
            lambda own, *lane: self._build(own).draw(*lane), self.settings, state, noise
        )

    @property
    def footprint(self) -> int:
        return 64 * self.structure.dimension**2


def _displaced(settings: Settings, generator: Generator) -> Generator:
    """The phases change nothing for counts, and leaving them out keeps their terms shared."""
    return dataclasses.replace(settings.applied_to(generator), currents=generator.currents)


class RebuiltCountsStage(AbstractStage, AbstractSteered):
    """Counts of a system of any size, with each lane's own operators acting on its state."""

    generator: Generator
    structure: Structure = eqx.field(static=True)
    slices: Any = None  # see `ramps`
    settings: Any = None

    def _run(self, method: Callable[..., Any], state: Rows, *more: Any) -> Any:
        """A `method` of each lane's own stage."""

        def one(settings: Settings, *lane: Any) -> Any:
            finer = settings._replace(oscillators=settings.oscillators / math.sqrt(SLICES))
            slices = self.slices and jax.vmap(partial(_displaced, finer))(self.slices)
            generator = _displaced(settings, self.generator)
            return method(AppliedCountsStage.of(generator, slices, self.structure), *lane)

        return lane_by_lane(one, self.settings, state, *more)

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        after, log = self._run(AppliedCountsStage.apply, state, outcome)
        return rows.unstack(after, state), log

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        return self._run(AppliedCountsStage.draw, state, noise, outcome)

    @property
    def footprint(self) -> int:
        return 4 * count_powers(self.structure.counters, self.structure.max_counts).size


class DisplacedCountsStage(AbstractStage, AbstractSteered):
    """Counts of a small system, whose superoperators are polynomials in the oscillators.

    A counter's `L + α` is written as `T + c` with a traceless T, so that a coherent signal is
    nulled exactly. A click is then `clicks + Re c·cross[0] + Im c·cross[1] + η|c|²`, and its last
    three terms are taken from `quiet`. Multiples of the identity there are summed in closed form.
    """

    quiet: Array
    decay: Array
    clicks: Array
    cross: Array
    centres: Array
    efficiencies: Array
    largest: Array  # the norm of `quiet` under any oscillators that draws have room for
    max_counts: int = eqx.field(static=True)
    settings: Any = None

    @classmethod
    def of(cls, generator: Generator, max_counts: int) -> "DisplacedCountsStage":
        centres = jnp.trace(generator.displaced, axis1=1, axis2=2) / generator.dimension
        phases = jnp.zeros(len(generator.currents), generator.dtype)
        centred = Settings(-centres, phases).applied_to(generator)
        scaled = times(generator.counter_efficiencies, centred.displaced)
        cross = jax.vmap(jax.vmap(lambda x: back_action(x).matrix))(
            jnp.stack([scaled, -1j * scaled], 1)
        )
        quiet = centred.flow(currents=False, clicks=False).matrix
        decay = -jnp.diagonal(quiet).mean()
        quiet += decay * jnp.eye(len(quiet), dtype=quiet.dtype)
        clicks = jnp.stack([click.matrix for click in centred.clicks])
        efficiencies = generator.counter_efficiencies
        amplitudes = abs(held(centres)) + largest_mean(max_counts) ** 0.5
        largest = norm(quiet) + (amplitudes * norm(cross).sum(1)).sum()
        return cls(quiet, decay, clicks, cross, centres, efficiencies, largest, max_counts)

    def _evolve(self, state: Rows) -> tuple[Array, Array]:
        """The `(counts, d², lanes)` states, and the `(counts, lanes)` logs of their scales.

        State n is held times `n!/rateⁿ`, as in `ladder`.
        """
        vectors, powers = rows.stack(state), count_powers(len(self.clicks), self.max_counts)
        amplitudes = self.centres[:, None] + self.settings.covering(state).oscillators
        real, imaginary = amplitudes.real[:, None, None], amplitudes.imag[:, None, None]
        cross = real * self.cross[:, 0, ..., None] + imaginary * self.cross[:, 1, ..., None]
        steady = self.efficiencies[:, None, None, None] * (real**2 + imaginary**2)
        identity = jnp.eye(len(vectors), dtype=vectors.dtype)[None, ..., None]
        quiet, clicks = self.quiet[..., None] - cross.sum(0), self.clicks[..., None] + cross
        clicks += steady * identity
        rates = norm(jnp.moveaxis(clicks, -1, 1))
        rates = jnp.where(rates > 0, rates, 1)
        clicks /= rates[:, None, None]
        exponents = powers.exponents.astype(vectors.dtype)

        start = jnp.zeros((powers.size, *vectors.shape), vectors.dtype).at[0].set(vectors)
        log_factorials = scipy.special.gammaln(exponents + 1).sum(1, keepdims=True)
        logs = exponents @ jnp.log(rates) - log_factorials - self.decay - steady.sum(0)[0]
        size = largest_or_bound(norm(jnp.moveaxis(quiet, -1, 0)), self.largest)
        ladder = _Ladder(quiet, clicks, powers)
        return evolve(ladder, start, Size(size, size), more=2 * self.max_counts), logs

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        states, logs = self._evolve(state)
        index = rank(outcome.counts, self.max_counts)[None]
        chosen = jnp.take_along_axis(states, index[None], 0, mode="clip")[0]
        return rows.unstack(chosen, state), jnp.take_along_axis(logs, index, 0, mode="clip")[0]

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        states, logs = self._evolve(state)
        tails = tail_sums(populations(states.swapaxes(0, 1)).sum(0) * jnp.exp(logs))
        counts = draw_counts(tails, noise.uniforms[0], len(outcome.counts), self.max_counts)
        return outcome._replace(counts=counts)

    @property
    def footprint(self) -> int:
        counters, size = self.clicks.shape[-3:-1]
        return 3 * count_powers(counters, self.max_counts).size + (counters + 1) * size


class _Ladder(eqx.Module):
    """Each lane's own maps, on `(counts, d², lanes)` states."""

    quiet: Array
    clicks: Array
    powers: Powers = eqx.field(static=True)

    def __call__(self, states: Array) -> Array:
        result, exponents = _times(self.quiet, states), self.powers.exponents.astype(states.dtype)
        for k, click in enumerate(self.clicks):
            earlier = raised(self.powers, k, states, lambda same: same)
            result += exponents[:, k, None, None] * _times(click, earlier)
        return result


def _times(matrices: Array, states: Array) -> Array:
    """Each lane's matrix on each of its states, elementwise so that XLA vectorises over lanes."""
    columns = range(matrices.shape[1])
    return rows.total(tuple(matrices[None, :, j] * states[:, None, j] for j in columns))
