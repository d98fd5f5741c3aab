"""Currents whose signals share a large offset, which would cost a likelihood ratio its digits.

The offset b adds `b·(u - b) + b²/2` to the log-likelihood of each bin. With few bits in b, the last
term is exact. The rest is rounded to the same grid, so that the logs of a block sum exactly, and
what that leaves over stays in the weight of the state.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome
from qhtjax.solvers.classical.emission import AbstractClassicalMap, Emission
from qhtjax.solvers.rows import Rows, binary_exponent, power_of_two
from qhtjax.status import Status, flag
from qhtjax.tracing import is_concrete, once

_LEAST = 4.0  # in units of one bin's noise
_BITS = 8
_MOST_GRAINS = 2**20
_MOST_LEFT = 8.0  # nats that the weight of a state can take
_LARGEST = 2048.0  # of the offsets together, above which the grid is coarser than that
_WIDEST = 32.0  # of the signals that an offset leaves, whose logs a block can still sum


class Offset(AbstractClassicalMap):
    """`step` is the map for the currents less their `offsets`."""

    step: AbstractBinMap
    offsets: Array

    def centred(self, outcome: Outcome) -> Outcome:
        currents = tuple(u - self.offsets[k] for k, u in enumerate(outcome.currents))
        return outcome._replace(currents=currents)

    def restore(self, log: Array, centred: Outcome) -> tuple[Array, Array]:
        """A factor for the state and this map's log, from that of `step` on a `centred` outcome."""
        offsets = [self.offsets[k] for k in range(len(self.offsets))]
        steady = sum(b * b / 2 for b in offsets)
        log += sum(b * v for b, v in zip(offsets, centred.currents, strict=True))
        grain = power_of_two(binary_exponent(jnp.maximum(steady, 1)) - 2 * _BITS - 1, log.dtype)
        grains = jnp.clip(jax.lax.stop_gradient(log) / grain, -_MOST_GRAINS, _MOST_GRAINS)
        rounded = (once(grains.astype(jnp.int32) + _MOST_GRAINS) - _MOST_GRAINS).astype(log.dtype)
        left = jax.lax.stop_gradient(log) - rounded * grain
        left = jnp.where(jnp.abs(left) < jnp.minimum(2 * grain, _MOST_LEFT), left, 0)
        return jnp.exp(left), steady + (log - left)

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        centred = self.centred(outcome)
        state, log = self.step.absorb(state, centred)
        factor, log = self.restore(log, centred)
        return rows.scale(state, factor), log

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        return dataclasses.replace(self, offsets=-self.offsets).centred(
            self.step.draw(state, noise)
        )

    @property
    def elementwise(self) -> bool:
        return self.step.elementwise

    @property
    def footprint(self) -> int:
        return self.step.footprint


def common_offsets(emission: Emission) -> Array:
    """For each current, a number of few bits near all its signals; or 0 if that would not help."""
    signals = jax.lax.stop_gradient(emission.signals)
    middle, spread = (signals.max(0) + signals.min(0)) / 2, jnp.ptp(signals, axis=0)
    grain = power_of_two(binary_exponent(middle) - _BITS, middle.dtype)
    return jnp.where(abs(middle) > _LEAST + spread, jnp.round(middle / grain) * grain, 0)


def offsets_status(offsets: Any) -> Any:
    """The `Status` of an `Offset`."""
    large = (offsets**2).sum() >= _LARGEST**2
    return flag(Status.LARGE_OFFSET, large & (offsets.dtype == jnp.float32))


def summed_bins(signal: Any, longest: int) -> int:
    """The bins in a block, for currents whose means less their offsets reach `signal`.

    Those of a very strong signal have logs so large that each needs the compensated sum.
    """
    strong = is_concrete(signal) and signal.dtype == jnp.float32 and signal > _WIDEST
    return 1 if strong else longest
