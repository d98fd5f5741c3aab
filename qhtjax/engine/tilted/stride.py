"""A few bins in which each lane follows one of the two hypotheses.

If a lane follows h1 with the chance a, its bins have the density `(1 - a)p₀ + a·p₁`. Both filters
know their own term, so any model can be tilted, and no weight grows by more than `1/min(a, 1 - a)`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.engine.fused.launch import scan_lanes
from qhtjax.engine.kernel import prepared
from qhtjax.engine.loop import (
    LogSum,
    Schedule,
    Steppers,
    Track,
    advance,
    close_block,
    open_block,
)
from qhtjax.engine.noise import Words, coin
from qhtjax.engine.scans import for_loop
from qhtjax.engine.scores import Either, score
from qhtjax.tracing import held


def run_stride(
    steppers: Steppers,
    states: tuple,
    keys: Words,
    shares: Array,
    first: Array,
    stop: Array,
    reversible: bool,
) -> tuple[tuple, Array, Array | None]:
    """The settled states after the bins from `first` up to `stop`, and the ln Λ of those bins.

    If it is to be `reversible`, also the `score` of each hypothesis.
    `shares` is each lane's chance of following h1.
    """
    proposal, pair = Either(keys, coin(keys, first, shares)), Schedule(2, 2)

    def run_pair(index: Array, block: tuple) -> tuple:
        bin = first + 2 * index
        bins = jnp.minimum(bin + jnp.arange(2, dtype=jnp.int32), stop - 1)
        # A stride may start at an odd bin, so the noise of a pair is numbered by its first bin.
        noise = proposal.block(steppers, pair, 2 * bin, None)
        inputs = [each.prepare(bins) for each in steppers], noise

        def run_bin(offset: Array, block: tuple) -> tuple:
            shared, noise = jax.tree.map(lambda leaf: leaf[offset], inputs)
            return advance(steppers, proposal, block, shared, noise, None)[0]

        return for_loop(jnp.minimum(stop - bin, 2), run_bin, block, 2 if reversible else None)

    zero = jnp.zeros_like(shares)
    tracks = tuple(Track(state, LogSum(zero, zero)) for state in states)
    most = -(-min(each.longest_block for each in steppers) // 2) if reversible else None
    block = for_loop((stop - first + 1) // 2, run_pair, open_block(tracks), most)
    null, rival = close_block(steppers, tracks, block)
    logs = null.log_likelihood, rival.log_likelihood
    scores = score(jnp.stack([each.value for each in logs])) if reversible else None
    return (null.state, rival.state), held(logs[1].minus(logs[0])), scores


def fused_stride(
    steppers: Steppers, states: tuple, keys: Words, shares: Array, first: Array, stop: Array
) -> tuple[tuple, Array, None]:
    """`run_stride` as one call of the GPU kernel, which has no derivative."""
    steppers = tuple(prepared(each, first, stop, each.longest_block) for each in steppers)

    def run(_: Array, lane: Any) -> tuple[Any, Array]:
        states, keys, shares = lane
        states, evidence = run_stride(steppers, states, keys, shares, first, stop, False)[:2]
        return (states, keys, shares), evidence

    after, evidence = scan_lanes(run, (states, keys, shares), 1)
    return after[0], evidence[0], None


def log_weights(evidence: Array, shares: Array) -> Array:
    """`ln(p₀/q)` and `ln(p₁/q)` of a stride whose ln Λ is `evidence`, which may be infinite."""
    favoured = jnp.where(evidence > 0, shares, 1 - shares)
    common = jnp.log(favoured + (1 - favoured) * jnp.exp(-abs(evidence)))
    return jnp.stack([jnp.minimum(-evidence, 0), jnp.minimum(evidence, 0)]) - common[None]
