"""A coarse bin as several steps, summed over every way in which they could share its outcome.

Spreading a current evenly over the sub-steps would not converge, because the record does not say
how it varied within the bin. That path is a Brownian bridge. It is summed over here on a lattice
spaced by about one sub-step's noise, where the trapezoid rule is accurate to 1e-6, together with
the counts so far. Every weight is positive, so states stay positive.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome
from qhtjax.solvers.coordinates import NO_WEIGHT, bring_into_range, relative_weights
from qhtjax.solvers.counts import count_powers
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.series import rank


class Edges(NamedTuple):
    """For each node after a sub-step, the ways to reach it. All are `(ways, nodes, ...)`."""

    sources: np.ndarray
    moves: np.ndarray  # for each channel: a current's excess over its even share, or the counts
    log_weights: np.ndarray


@dataclasses.dataclass(frozen=True)
class Lattice:
    """The paths within a bin. A node is each current's excess so far, then the counts so far.

    `jump` is how far a signal may jump, in units of one sub-step's noise: 0, 1 or 2.
    """

    steps: int
    currents: int
    counters: int
    max_counts: int
    jump: int

    @property
    def spacing(self) -> float:
        """In units of one sub-step's noise. Few steps make a narrow bridge, which needs less."""
        return min(1.0, math.sqrt(self.steps / 5))

    @property
    def band(self) -> int:
        """The largest move in one sub-step."""
        return math.ceil((4 + self.jump) * math.sqrt(1 - 1 / self.steps) / self.spacing)

    @property
    def width(self) -> int:
        """The largest excess: 4.5 standard deviations of the bridge, plus a jump at the middle."""
        reach = 2.25 * math.sqrt(self.steps) + (self.jump + 0.5) * self.steps / 4
        return min(max(math.ceil(reach / self.spacing), self.band), self.band * (self.steps // 2))

    @property
    def edges_a_step(self) -> int:
        patterns = math.comb(self.counters + self.max_counts, self.counters)
        moves = (2 * self.band + 1) ** self.currents
        if self.steps == 2:
            return moves * patterns**2
        return moves * patterns**2 * (2 * self.width + 1) ** self.currents

    @property
    def cost(self) -> int:
        """How many plain steps one bin costs."""
        return self.edges_a_step * max(2, self.steps - 2)

    def _nodes(self, width: int, counted: bool = True) -> np.ndarray:
        excess = np.indices((2 * width + 1,) * self.currents) - width
        excess = excess.reshape(self.currents, (2 * width + 1) ** self.currents).T
        counts = np.zeros((1, self.counters), int)
        if counted and self.counters:
            counts = count_powers(self.counters, self.max_counts).exponents
        return np.hstack([np.repeat(excess, len(counts), 0), np.tile(counts, (len(excess), 1))])

    def _connect(self, before: np.ndarray, after: np.ndarray) -> Edges:
        moves = after[None].astype(np.int16) - before[:, None].astype(np.int16)
        excess, counts = moves[..., : self.currents], moves[..., self.currents :]
        allowed: Any = (abs(excess) <= self.band).all(-1) & (counts >= 0).all(-1)
        sources = np.argsort(~allowed, axis=0, kind="stable")[: allowed.sum(0).max()]
        chosen = sources, np.arange(len(after))[None]
        moves = np.where(allowed[chosen][..., None], moves[chosen], 0)
        logs = (
            -((self.spacing * moves[..., : self.currents]) ** 2).sum(-1) / 2
            - self.currents * self._log_total()
        )
        return Edges(sources.astype(np.int32), moves, np.where(allowed[chosen], logs, NO_WEIGHT))

    def _log_total(self) -> float:
        """One sub-step's share of the log of the weight of all paths of one current."""
        kernel = np.exp(-((self.spacing * np.arange(-self.band, self.band + 1)) ** 2) / 2)
        weights = (np.arange(-self.width, self.width + 1) == 0).astype(float)
        for _ in range(self.steps):
            weights = np.convolve(weights, kernel / kernel.sum(), "same")
        return math.log(kernel.sum()) + math.log(weights[self.width]) / self.steps


@functools.lru_cache(maxsize=8)
def _edges(lattice: Lattice) -> tuple[Edges, Edges | None, Edges]:
    """The edges of the first sub-step, of those in the middle, and of the last."""
    start, inside, end = lattice._nodes(0, False), lattice._nodes(lattice.width), lattice._nodes(0)
    middle = lattice._connect(inside, inside) if lattice.steps > 2 else None
    return lattice._connect(start, inside), middle, lattice._connect(inside, end)


class Substeps(AbstractBinMap):
    """`step` is the map of one sub-step or, if the equation `varies`, of each one, stacked."""

    step: AbstractBinMap
    lattice: Lattice = eqx.field(static=True)
    varies: bool = eqx.field(static=True)

    def at(self, index: Any) -> AbstractBinMap:
        """The map of one sub-step."""
        return jax.tree.map(lambda leaf: leaf[index], self.step) if self.varies else self.step

    def weight(self, state: Rows) -> Array:
        return self.at(0).weight(state)

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        lattice, vectors = self.lattice, rows.stack(state)
        size, lanes = vectors.shape
        shares = [current / math.sqrt(lattice.steps) for current in outcome.currents]

        def advance(nodes: tuple[Array, Array], index: Any, edges: Edges) -> tuple[Array, Array]:
            """From `(size, nodes, lanes)` states and their `(nodes, lanes)` logs to the next."""
            ways, count = edges.sources.shape

            def flat(values: Any) -> Array:
                return jnp.broadcast_to(values, (ways, count, lanes)).ravel()

            moves = np.moveaxis(edges.moves, -1, 0)[..., None]
            part = Outcome(
                tuple(
                    flat(u[None, None] + (lattice.spacing * moves[k]).astype(u.dtype))
                    for k, u in enumerate(shares)
                ),
                tuple(flat(counts.astype(np.int32)) for counts in moves[lattice.currents :]),
            )
            before = rows.unstack(nodes[0][:, edges.sources].reshape(size, -1), state)
            after, logs = self.at(index).absorb(before, part)
            after, scales = bring_into_range(after, self.weight(after))
            logs += scales
            logs += flat(nodes[1][edges.sources] + edges.log_weights[..., None].astype(logs.dtype))
            weights, shift = relative_weights(
                logs.reshape(ways, -1), self.weight(after).reshape(ways, -1)
            )
            merged = (rows.stack(after).reshape(size, ways, -1) * weights[None]).sum(1)
            return merged.reshape(size, count, lanes), shift.reshape(count, lanes)

        first, middle, last = _edges(lattice)
        nodes = advance((vectors[:, None], jnp.zeros((1, lanes), vectors.dtype)), 0, first)
        if middle is not None:
            step = jax.checkpoint(lambda nodes, index: (advance(nodes, index, middle), None))
            nodes = jax.lax.scan(step, nodes, jnp.arange(1, lattice.steps - 1))[0]
        vectors, logs = advance(nodes, lattice.steps - 1, last)
        index = (
            rank(outcome.counts, lattice.max_counts) if lattice.counters else np.zeros(lanes, int)
        )
        lane = np.arange(lanes)
        return rows.unstack(vectors[:, index, lane], state), logs[index, lane]

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        """Simulate the sub-steps, and add up their outcomes."""

        def step(vectors: Array, inputs: tuple[Array, Noise]) -> tuple[Array, Outcome]:
            current, fine = rows.unstack(vectors, state), self.at(inputs[0])
            outcome = fine.draw(current, inputs[1])
            after = fine.absorb(current, outcome)[0]
            return rows.stack(rows.scale(after, 1 / self.weight(after))), outcome

        steps = self.lattice.steps
        parts = jax.lax.scan(step, rows.stack(state), (jnp.arange(steps), noise))[1]
        return Outcome(
            tuple(part.sum(0) / math.sqrt(steps) for part in parts.currents),
            tuple(part.sum(0, dtype=jnp.int32) for part in parts.counts),
        )

    def pruned(self) -> "Substeps":
        return Substeps(self.step.pruned(), self.lattice, self.varies)

    @property
    def footprint(self) -> int:
        return self.step.footprint * self.lattice.edges_a_step
