"""Derivatives of sampled results: hold each record, and differentiate its likelihood.

`∇E[f] = E[∇f + (f - b)·∇ln p]` for any constant b. Unlike the derivative of a sampled path, this
is right through clicks, and through any jump of f as a function of the record.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from qhtjax.engine.chunks import Layout, lay_out
from qhtjax.engine.hosts import shared_chunks
from qhtjax.engine.loop import AbstractProposal, Draw, Schedule, Steppers
from qhtjax.engine.noise import Count, Words
from qhtjax.engine.scans import KEPT, counted_scan, recomputed
from qhtjax.engine.tuning import call, on_host
from qhtjax.solvers.bin_map import Outcome
from qhtjax.tracing import held

T = TypeVar("T")

_KEPT_STATES = 512  # one for each block, besides what the bins of a block need
_WHOLE_VECTORS = 64  # lanes
_FEWEST_LANES = 8  # which serve each other as baselines


class Held(AbstractProposal):
    """Bins drawn by the last stepper, which no derivative moves."""

    keys: Words

    def block(self, steppers: Steppers, schedule: Schedule, first: Array, supplied: Any) -> Any:
        return Draw(self.keys).block(steppers[-1:], schedule, first, supplied)

    def outcome(
        self, steppers: Steppers, shared: Sequence, states: Sequence, given: Any
    ) -> Outcome:
        stepper, common, state = held((steppers[-1], shared[-1], states[-1]))
        return _kept(stepper.draw(common, state, given))


class Either(AbstractProposal):
    """As `Held` in the lanes that are `second`. In the others, the last stepper but one draws."""

    keys: Words
    second: Array

    def block(self, steppers: Steppers, schedule: Schedule, first: Array, supplied: Any) -> Any:
        drawers = {each.noise_shape: each for each in steppers[-2:]}
        noise = {
            shape: Draw(self.keys).block((each,), schedule, first, None)
            for shape, each in drawers.items()
        }
        return [noise[each.noise_shape] for each in steppers[-2:]]

    def outcome(
        self, steppers: Steppers, shared: Sequence, states: Sequence, given: Any
    ) -> Outcome:
        inputs = held((steppers[-2:], shared[-2:], states[-2:]))
        null, rival = (each.draw(*rest) for each, *rest in zip(*inputs, given, strict=True))
        return _kept(jax.tree.map(lambda a, b: jnp.where(self.second, b, a), null, rival))


def _kept(outcome: Outcome) -> Outcome:
    return jax.tree.map(lambda part: checkpoint_name(part, KEPT), outcome)


def score(log_likelihood: Array) -> Array:
    """Zeros with the derivative of `log_likelihood`, except where the record is forbidden."""
    finite = jnp.where(jnp.isfinite(log_likelihood), log_likelihood, 0)
    return finite - jax.lax.stop_gradient(finite)


def lay_out_reversibly(steppers: Steppers, count: int, bins: int, kept: int) -> Layout:
    """`lay_out` for reverse mode, which keeps more of each lane and takes longer over it."""
    for each in steppers:
        blocks = min(-(-bins // each.longest_block), _KEPT_STATES)
        kept += blocks * min(each.state_size, each.footprint) + each.longest_block * each.footprint
    layout = lay_out(steppers, count, 4 * bins, kept // 2)
    tile = layout.tile // 2 if layout.tile > _WHOLE_VECTORS else layout.tile  # to share the cache
    tile = max(tile, _FEWEST_LANES)
    return Layout(tile, -(-layout.chunk // tile))


def fold_tiles(
    run_tile: Callable[..., T],
    merge: Callable[[T, T], T],
    inputs: Any,
    count: int,
    layout: Layout,
    progress: tqdm.tqdm,
) -> T:
    """Merge `run_tile(inputs, trajectories, counted, tuned)` over `count` trajectories.

    Only the trajectories that are `counted` were asked for, and zeros must change no merge.
    Memory does not grow with the trajectories, in reverse mode either.
    """

    def arguments(first: int, layout: Layout) -> tuple:
        return run_tile, merge, inputs, Count.of(first), Count.of(count), layout

    if not on_host(inputs):
        whole = Layout(layout.tile, -(-count // layout.tile))
        return call(_fold, *arguments(0, whole))

    def widen(leaf: Any) -> Any:
        wide = np.promote_types(leaf.dtype, np.float64) if eqx.is_inexact_array(leaf) else None
        return np.asarray(leaf, wide)

    chunks = shared_chunks(
        lambda first: call(_fold, *arguments(first, layout)), count, layout.chunk, progress
    )
    first = next(chunks)
    rest = (jax.tree.map(widen, chunk) for chunk in chunks)
    total = functools.reduce(merge, rest, jax.tree.map(widen, first))
    return jax.tree.map(lambda wide, like: np.asarray(wide, like.dtype), total, first)


def _fold(
    run_tile: Callable[..., T],
    merge: Callable[[T, T], T],
    inputs: Any,
    first: Count,
    stop: Count,
    layout: Layout,
    tuned: bool,
) -> T:
    @jax.jit  # traced once, for its shapes and for the loop
    def one(first: Count) -> T:
        trajectories = first.plus(jnp.arange(layout.tile, dtype=np.uint32))
        return run_tile(inputs, trajectories, trajectories.below(stop), tuned)

    def step(_: Array, carry: tuple[Count, T], __: None) -> tuple[tuple[Count, T], None]:
        first, total = carry
        return (first.plus(np.uint32(layout.tile)), merge(total, recomputed(one)(first))), None

    if layout.tiles == 1:
        return one(first)
    empty = jax.tree.map(jnp.zeros_like, one.eval_shape(first))
    return counted_scan(step, (first, empty), None, layout.tiles)[0][1]
