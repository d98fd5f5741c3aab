"""The map for the counts in a bin, applied to the state where a table would be too large.

One state is evolved for each pattern of counts, and a click feeds the next rung of this ladder.
Rung n is the coefficient of zⁿ in `exp(quiet + Σ z·click)`, held times `n!/rateⁿ` to keep it in
range. That is exact for a density matrix. For a ket it averages the amplitude, and not the state,
over the times of the clicks, which is of second order; the weights are normalised by their sum.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from equinox.internal import unvmap_any, unvmap_max
from jax import Array

from qhtjax.linear.exponential import Size, evolve, transposed
from qhtjax.linear.pattern import Pattern, analysis
from qhtjax.linear.product import SparseMap, multiply
from qhtjax.linear.sparse import diagonal, identity_like, norm, times
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Noise, Outcome, Structure
from qhtjax.solvers.counts import count_powers, draw_counts
from qhtjax.solvers.generator import Generator
from qhtjax.solvers.ramps import is_steep
from qhtjax.solvers.reductions import tail_sums
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.series import Powers, lowered, raised, rank
from qhtjax.solvers.stages import AbstractStage
from qhtjax.solvers.states import AbstractStates
from qhtjax.tracing import held

_MOST_PATTERNS = 64  # of counts that kets follow side by side; more counters take turns
_MOST_ENTRIES = 2**19  # of a whole ladder as one sparse map
_USUAL_COUNTS = 0, 1, 2


def counter_groups(structure: Structure) -> list[tuple[int, ...]]:
    """The counters that share a stage."""
    counters = range(structure.counters)
    if (
        structure.states.kets
        and count_powers(len(counters), structure.max_counts).size > _MOST_PATTERNS
    ):
        return [(k,) for k in counters]
    return [tuple(counters)] if counters else []


class Maps(eqx.Module):
    """What happens between clicks and at that of each counter, as maps of the coordinates.

    Attributes:
        decay: The loss of weight that all levels share, in nats, which `quiet` leaves out.
    """

    quiet: Any
    clicks: list[Any]
    size: Size
    rates: Array
    decay: Array

    @classmethod
    def of(cls, generator: Generator, states: Any) -> "Maps":
        quiet = generator.flow(currents=False, clicks=False)
        floor = held(-diagonal(quiet.drift).real).min()
        quiet = dataclasses.replace(
            quiet, drift=quiet.drift + times(floor, identity_like(quiet.drift))
        )
        size = quiet.size(states.kets).norm  # an error in any of it adds up in the likelihood
        if states.kets:
            clicks, rates = (
                list(map(states.operator, generator.displaced)),
                norm(generator.displaced),
            )
        else:
            clicks = list(map(states.generator, generator.clicks))
            rates = held(jnp.stack([click.norm for click in generator.clicks]))
        rates = jnp.where(rates > 0, rates, 1)
        return cls(states.generator(quiet), clicks, Size(size, size), rates, 2 * floor)

    def transposed(self) -> "Maps":
        clicks = list(map(transposed, self.clicks))
        return dataclasses.replace(self, quiet=transposed(self.quiet), clicks=clicks)

    def climb(self, rungs: Array, height: int, rates: Array) -> Array:
        """Evolve the rungs, one below the other, up to `height` counts."""
        powers, parts = count_powers(len(self.clicks), height), [self.quiet, *self.clicks]
        ladder: Any = _Ladder(self.quiet, self.clicks, rates, powers) if height else self.quiet
        if height and all(isinstance(each, SparseMap) for each in parts):
            patterns = tuple(each.pattern for each in parts)
            if powers.size * sum(map(len, patterns)) <= _MOST_ENTRIES:
                counts = np.arange(1, height + 1, dtype=rungs.dtype)[:, None]
                tables = [
                    (counts / r * x.table[None]).ravel()
                    for x, r in zip(self.clicks, rates, strict=True)
                ]
                ladder = SparseMap(
                    jnp.concatenate([parts[0].table, *tables]), _ladder_pattern(patterns, powers)
                )
        # Each click takes a term, and so may the drive that makes the next one possible.
        return evolve(ladder, rungs, self.size, more=max(2 * height - 1, 0))


class _Ladder(eqx.Module):
    quiet: Callable[[Array], Array]
    clicks: list[Callable[[Array], Array]]
    rates: Array
    powers: Powers = eqx.field(static=True)

    def __call__(self, vectors: Array) -> Array:
        rungs = vectors.reshape(self.powers.size, -1, vectors.shape[1])
        change = jax.vmap(lambda rung: self.quiet(rung))(rungs)
        for k, click in enumerate(self.clicks):
            factors = self.powers.exponents[:, k].astype(rungs.dtype) / self.rates[k]
            change += factors[:, None, None] * raised(self.powers, k, rungs, lambda x: click(x))  # noqa: B023
        return change.reshape(vectors.shape)


@analysis
def _ladder_pattern(patterns: tuple[Pattern, ...], powers: Powers) -> Pattern:
    """Its table is that of `quiet`, and then each click's once for each count."""
    quiet, *clicks = patterns
    size, first = quiet.sizes[0], quiet.sizes[1]
    blocks = [(rung, quiet, 0, rung) for rung in range(powers.size)]
    for k, click in enumerate(clicks):
        pairs = enumerate(zip(powers.exponents[:, k], lowered(powers, k), strict=True))
        blocks += [
            (to, click, first + (n - 1) * click.sizes[1], below) for to, (n, below) in pairs if n
        ]
        first += powers.groups[0][1] * click.sizes[1]
    parts = [
        (to * size + x.rows, slot + x.slots, below * size + x.columns)
        for to, x, slot, below in blocks
    ]
    targets, slots, sources = map(np.concatenate, zip(*parts, strict=True))
    return Pattern(targets, slots, sources, (powers.size * size, first, powers.size * size))


@analysis
def _choice(rungs: int, size: int) -> Pattern:
    each = np.arange(rungs * size)
    return Pattern(each % size, each // size, each, (size, rungs, len(each)))


class AppliedCountsStage(AbstractStage):
    """For some `counters`. A density matrix climbs only as high as the counts that it is given.

    Attributes:
        slices: Whether the step is steep, and the `Maps` of each slice; see `ramps`.
        tails: For density matrices, the functionals that `draw_counts` needs.
        uniform: Which of the noise's uniforms draws the counts.
    """

    reach: ClassVar[int] = 0
    maps: Maps
    slices: tuple[Array, Maps] | None
    tails: Array | None
    states: AbstractStates = eqx.field(static=True)
    counters: tuple[int, ...] = eqx.field(static=True)
    max_counts: int = eqx.field(static=True)
    uniform: int = eqx.field(static=True)

    @classmethod
    def of(
        cls, generator: Generator, slices: Generator | None, structure: Structure, group: int = 0
    ) -> "AppliedCountsStage":
        groups, states = counter_groups(structure), structure.states

        def maps_of(generator: Generator) -> Maps:
            return Maps.of(
                _share(generator, *groups[group]) if len(groups) > 1 else generator, states
            )

        sliced = None
        if slices is not None:
            ends = (jax.tree.map(lambda x, k=k: x[k], slices) for k in (0, -1))
            sliced = is_steep(*ends), jax.vmap(maps_of)(slices)
        uniform = group and 1 + structure.currents + group
        stage = cls(
            maps_of(generator), sliced, None, states, groups[group], structure.max_counts, uniform
        )
        if states.kets:
            return stage
        zero = jnp.zeros((states.size, 1), generator.dtype)
        (trace,) = jax.vjp(states.weight, zero)[1](jnp.ones(1, zero.dtype))
        weights = stage._climb(trace, stage.max_counts, backwards=True)[..., 0]
        scales = jnp.exp(stage._log_scales(stage.max_counts))
        return dataclasses.replace(stage, tails=tail_sums(weights * scales[:, None]))

    def _log_scales(self, height: int) -> Array:
        """Of the factors that the weights of the rungs lack."""
        rates = self.maps.rates
        exponents = count_powers(len(self.counters), height).exponents.astype(rates.dtype)
        log_factorials = scipy.special.gammaln(exponents + 1).sum(1)
        decay = self.maps.decay
        if self.slices is not None:
            decay = jnp.where(self.slices[0], self.slices[1].decay.sum(), decay)
        logs = (1 + self.states.kets) * exponents @ jnp.log(rates) - log_factorials
        return logs if self.states.kets else logs - decay  # kets are normalised anyway

    def _climb(self, vectors: Array, height: int, backwards: bool = False) -> Array:
        """The `(rungs, size, trajectories)` states, or `backwards` the effects."""
        count = count_powers(len(self.counters), height).size
        start = jnp.pad(vectors, ((0, (count - 1) * len(vectors)), (0, 0)))

        def advance(rungs: Array, maps: Maps) -> tuple[Array, None]:
            maps = maps.transposed() if backwards else maps
            return maps.climb(rungs, height, self.maps.rates), None

        def whole(start: Array) -> Array:
            return advance(start, self.maps)[0]

        if (slices := self.slices) is None:
            return whole(start).reshape(count, *vectors.shape)
        in_turn = jax.checkpoint(
            lambda x: jax.lax.scan(advance, x, slices[1], reverse=backwards)[0]
        )
        return jax.lax.cond(
            unvmap_any(slices[0]),
            lambda x: jnp.where(slices[0], in_turn(x), whole(x)),
            whole,
            start,
        ).reshape(count, *vectors.shape)

    def _chances(self, rungs: Array) -> Array:
        weights = self.states.weight(rungs.swapaxes(0, 1))
        return weights * jnp.exp(self._log_scales(self.max_counts))[:, None]

    def _absorb(self, height: int, vectors: Array, index: Array) -> tuple[Array, Array]:
        rungs, states = self._climb(vectors, height), self.states
        chosen, log = rungs[0], self._log_scales(height)[index]
        if height:
            picks = (np.arange(len(rungs), dtype=np.int32)[:, None] == index[None]).astype(
                rungs.dtype
            )
            chosen = multiply(_choice(*rungs.shape[:2]), picks, rungs.reshape(-1, len(index)))
        if states.kets:
            largest = abs(held(chosen)).max(0)  # whose square may underflow
            weights = largest, states.weight(vectors), self._chances(rungs).sum(0)
            largest, before, after = (jnp.where(x > 0, x, 1) for x in weights)
            chosen, log = (
                chosen / largest[None],
                log + 2 * jnp.log(largest) + jnp.log(before / after),
            )
        return chosen, log

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        counts = [outcome.counts[k] for k in self.counters]
        usual = () if self.states.kets else _USUAL_COUNTS
        heights = [n for n in usual if n < self.max_counts] + [self.max_counts]
        branch = (
            unvmap_max(rows.total(tuple(counts)).max()) > np.array(heights[:-1], np.int32)
        ).sum(dtype=np.int32)
        ways = [jax.checkpoint(functools.partial(self._absorb, height)) for height in heights]
        vectors, log = jax.lax.switch(
            branch, ways, rows.stack(state), rank(counts, self.max_counts)
        )
        vectors, more = self.states.in_range(vectors)
        return rows.unstack(vectors, state), log + more

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        if self.tails is None:
            tails = tail_sums(self._chances(self._climb(state, self.max_counts)))
        else:
            tails = self.tails @ rows.stack(state)
        drawn = draw_counts(
            tails, noise.uniforms[self.uniform], len(self.counters), self.max_counts
        )
        counts = dict(enumerate(outcome.counts)) | dict(zip(self.counters, drawn, strict=True))
        return outcome._replace(counts=tuple(counts.values()))

    @property
    def footprint(self) -> int:
        height = self.max_counts if self.states.kets else min(self.max_counts, _USUAL_COUNTS[-1])
        return 3 * math.comb(len(self.counters) + height, height)


def _share(generator: Generator, counter: int) -> Generator:
    """One of the counters, with an equal share of the Hamiltonian."""
    names = "counters", "counter_efficiencies", "dark_rates", "local_oscillators", "displaced"
    own = {name: getattr(generator, name)[counter : counter + 1] for name in names}
    return dataclasses.replace(
        generator, hamiltonian=generator.hamiltonian / len(generator.counters), **own
    )
