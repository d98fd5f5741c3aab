"""A system together with its finite-state controllers, as one equation on controller ⊗ system.

Its state is block-diagonal, with a block for each joint state of the controllers. A click moves
weight from block to block, so the exact map for a bin's counts sums over their times and orders.
"""

import dataclasses
import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.sparse import times
from qhtjax.models.adaptive.wiring import Wired
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.coordinates import to_coordinates, to_matrix
from qhtjax.solvers.counts import count_powers, count_weights, counts_stage
from qhtjax.solvers.generator import Flow, Generator
from qhtjax.solvers.ramps import in_turn
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.series import Series, expand
from qhtjax.solvers.stages import AbstractStage
from qhtjax.tracing import array_module, complex_dtype


class SwitchedGenerator(Generator):
    """Block-diagonal operators. `local_oscillators` has a value for each counter and level.

    Attributes:
        targets: For each counter, the block to which its click moves each block.
    """

    targets: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    def _plain(self) -> Generator:
        fields = dataclasses.fields(Generator)
        return Generator(*(getattr(self, field.name) for field in fields))

    def per_step(self, step: Any) -> "SwitchedGenerator":
        return SwitchedGenerator(**vars(self._plain().per_step(step)), targets=self.targets)

    def flow(self, *, currents: bool = True, clicks: bool = True) -> Flow:
        amplitudes = self.local_oscillators[..., None]
        bare = dataclasses.replace(self._plain(), local_oscillators=0 * amplitudes[:, 0, 0])
        quiet = bare.flow(currents=currents, clicks=False)
        shifts = amplitudes.conj() * (self.counters + amplitudes * self.identity[None] / 2)
        parts = [quiet, *self.clicks] if clicks else [quiet]
        return Flow(
            quiet.drift - times(self.counter_efficiencies, shifts).sum(0),
            jnp.concatenate([part.jumps for part in parts]),
            jnp.concatenate([part.weights for part in parts]),
        )

    @property
    def clicks(self) -> list[Flow]:
        """Real and dark clicks alike move the controller."""
        flows = []
        for k, targets in enumerate(self.targets):
            levels = np.eye(self.dimension // len(targets))
            moves = jnp.asarray(np.kron(_moves(targets), levels), self.displaced.dtype)
            weights = jnp.stack([self.counter_efficiencies[k], self.dark_rates[k]])
            jumps = jnp.concatenate([moves @ self.displaced[k], moves])
            flows.append(Flow(0 * self.identity, jumps, jnp.repeat(weights, len(moves))))
        return flows


def _moves(targets: tuple[int, ...]) -> np.ndarray:
    """Matrices that sum to the map `targets`. Each is one to one, or blocks would interfere."""
    layers = [targets[:source].count(target) for source, target in enumerate(targets)]
    moves = np.zeros((max(layers) + 1, len(targets), len(targets)))
    moves[layers, targets, range(len(targets))] = 1
    return moves


class SwitchedEquation(eqx.Module):
    """What a `Timeline` needs of an equation, for a `system` and its finite-state `controls`."""

    system: MasterEquation
    controls: tuple[Wired, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(each.controller.states for each in self.controls)

    @property
    def blocks(self) -> int:
        return math.prod(self.shape)

    @property
    def dimension(self) -> int:
        return self.blocks * self.system.dimension

    @property
    def _tables(self) -> list[Any]:
        return [each.controller.settings for each in self.controls]

    @property
    def lengths(self) -> set[int]:
        """Of its arrays over bins."""
        tables = {len(x) for x in self._tables if not callable(x) and x.ndim == 3}
        return tables | {len(x) for x in self.system.coefficients if not callable(x) and x.ndim}

    @property
    def is_sparse(self) -> bool:
        return self.system.is_sparse

    @property
    def has_functions(self) -> bool:
        return self.system.has_functions or any(map(callable, self._tables))

    @property
    def has_ramps(self) -> bool:
        moving = (callable(x.controller.settings) and any(x.counted) for x in self.controls)
        return self.system.has_ramps or any(moving)

    @property
    def varies(self) -> bool:
        return self.has_functions or bool(self.lengths)

    @property
    def channel_order(self) -> np.ndarray:
        return self.system.channel_order

    def lift(self, matrix: Any) -> Any:
        """An operator of the system, on the joint space."""
        return array_module(matrix).kron(np.eye(self.blocks, dtype=matrix.dtype), matrix)

    def starting_from(self, state: Any) -> Any:
        """The joint state when the controllers start."""
        first = np.ravel_multi_index([x.controller.initial for x in self.controls], self.shape)
        projector = np.diag(np.arange(self.blocks) == first).astype(state.dtype)
        return array_module(state).kron(projector, state)

    def generator(self, time: Any, dtype: Any, bin: Any = None) -> Generator:
        base, wide = self.system.generator(time, dtype, bin), complex_dtype(dtype)
        if not self.controls:
            return base
        hamiltonian, dissipators, currents, counters, oscillators = (
            jnp.broadcast_to(x, (self.blocks, *x.shape))
            for x in (
                base.hamiltonian,
                base.dissipators,
                base.currents,
                base.counters,
                base.local_oscillators,
            )
        )
        labels = np.indices(self.shape, np.int32).reshape(len(self.shape), -1)
        targets = np.tile(np.arange(self.blocks), (len(base.counters), 1))
        for position, (each, states) in enumerate(zip(self.controls, labels, strict=True)):
            controller, counted = each.controller, np.array(each.counted)
            table = _sample(controller.settings, time, bin, wide)
            table = jnp.broadcast_to(table, (controller.states, len(counted)))[states]
            own, turned = np.array(each.counters, np.int32), np.array(each.currents, np.int32)
            oscillators = oscillators.at[:, own].add(table[:, counted])
            turns = jnp.exp(1j * table[:, ~counted].real.astype(wide))[..., None, None]
            currents = currents.at[:, turned].set(turns * currents[:, turned])
            if controller.mixing is not None:
                mixing = jnp.asarray(controller.mixing, wide)[states]
                mixed = jnp.einsum("sml,lij->smij", mixing, base.counters[own])
                counters = counters.at[:, own].set(mixed)
            steps = np.array(controller.transitions)[states].T - states[None]
            targets[own] += steps * math.prod(self.shape[position + 1 :])
        displaced = counters + oscillators[..., None, None] * base.identity[None, None]
        return SwitchedGenerator(
            _block_diagonal(hamiltonian),
            _block_diagonal(dissipators),
            _block_diagonal(currents),
            base.current_efficiencies,
            _block_diagonal(counters),
            base.counter_efficiencies,
            base.dark_rates,
            jnp.repeat(oscillators.T, base.dimension, 1),
            _block_diagonal(displaced),
            tuple(map(tuple, targets.tolist())),
        )


def _sample(table: Any, time: Any, bin: Any, dtype: Any) -> Array:
    if callable(table):
        return jnp.asarray(table(time)).astype(dtype)
    table = jnp.asarray(table, dtype)
    return table[jnp.minimum(bin, len(table) - 1)] if table.ndim == 3 else table


def _block_diagonal(blocks: Array) -> Array:
    """`(blocks, ..., d, d)` to `(..., blocks·d, blocks·d)`."""
    count, size = len(blocks), len(blocks) * blocks.shape[-1]
    joint = jnp.einsum("s...ij,st->...sitj", blocks, jnp.eye(count, dtype=blocks.dtype))
    return joint.reshape(*blocks.shape[1:-2], size, size)


@functools.cache
def block_coordinates(blocks: int, levels: int) -> np.ndarray:
    """Where the coordinates of each block in turn lie among those of the joint state."""
    return np.flatnonzero(np.kron(np.eye(blocks), np.ones((levels, levels)))).astype(np.int32)


def spread(vectors: Rows, blocks: int, levels: int) -> Rows:
    """The joint state whose `block_coordinates` are `vectors`."""
    inside, size = block_coordinates(blocks, levels), (blocks * levels) ** 2
    if isinstance(vectors, tuple):
        return tuple(map(dict(zip(inside.tolist(), vectors, strict=True)).get, range(size)))
    return jnp.zeros((size, *vectors.shape[1:]), vectors.dtype).at[inside].set(vectors)


class BlockCountsStage(AbstractStage):
    """A table of maps for the counts in a bin, which leaves out what lies between the blocks."""

    table: AbstractStage
    blocks: int = eqx.field(static=True)
    levels: int = eqx.field(static=True)

    @classmethod
    def of(
        cls, generator: Generator, blocks: int, max_counts: int, slices: Generator | None
    ) -> "BlockCountsStage":
        """For `slices`, see `ramps`."""
        levels = generator.dimension // blocks
        inside = block_coordinates(blocks, levels)
        powers = count_powers(len(generator.counters), max_counts)
        powers.check_size(len(inside) ** 2, "Use a smaller `dt`, so that bins hold fewer counts.")
        basis = to_matrix(spread(jnp.eye(len(inside), dtype=generator.dtype), blocks, levels).T)

        def series_of(part: Generator) -> Series:
            quiet, *linear = (
                to_coordinates(jax.vmap(flow)(basis))[:, inside].T
                for flow in (part.flow(currents=False, clicks=False), *part.clicks)
            )
            return expand(quiet, linear, powers)

        series = series_of(generator) if slices is None else in_turn(powers, series_of, slices)
        diagonal = np.tile(np.eye(levels, dtype=bool).ravel(), blocks)
        weights = count_weights(series, lambda vectors: vectors[diagonal])
        return cls(counts_stage(series, weights, max_counts), blocks, levels)

    def _inside(self, state: Rows) -> Rows:
        return rows.take(state, block_coordinates(self.blocks, self.levels))

    def apply(self, state: Rows, outcome: Outcome) -> tuple[Rows, Any]:
        after, log = self.table.apply(self._inside(state), outcome)
        return spread(after, self.blocks, self.levels), log

    def draw(self, state: Rows, noise: Noise, outcome: Outcome) -> Outcome:
        return self.table.draw(self._inside(state), noise, outcome)

    def pruned(self) -> "BlockCountsStage":
        return dataclasses.replace(self, table=self.table.pruned())

    @property
    def footprint(self) -> int:
        return -(-self.table.footprint // self.blocks)
