"""The retrofilter as a stepper, so that the one time loop runs it on the reversed record."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.interface import AbstractStepper, NoiseShape
from qhtjax.models.linear_form import AbstractLinearForm
from qhtjax.solvers import holding, rows
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.classes import Classes
from qhtjax.solvers.holding import Hold
from qhtjax.solvers.pulses import Pulses
from qhtjax.solvers.rows import Rows


class Held(NamedTuple):
    """Vectors whose masses are too large by `exp(depths)`, so that none underflows."""

    vectors: Rows
    depths: Array | None


class Effects(NamedTuple):
    vectors: Rows
    hold: Hold | None

    @property
    def depths(self) -> Array | None:
        return self.hold and self.hold.depths


class Backward(AbstractStepper):
    """Steps effects of trace 1 back from the edge `end`. Bins from `bins` on are padding.

    Its log-likelihood is the log of the effect's true trace.
    """

    form: AbstractLinearForm
    classes: Classes | Pulses | None
    end: Any
    bins: Any
    padded: bool = eqx.field(static=True)
    status: Any

    def start(self, lanes: int, memory: Held | None = None) -> Effects:
        space = self.form.space
        memory = memory or Held(space.uniform(lanes, self.dtype).T, None)
        vectors = memory.vectors.T
        hold = Hold.start(self.classes, space.masses(vectors))
        if hold is not None and memory.depths is not None:
            hold = hold._replace(depths=memory.depths.T)
        return Effects(space.lay_out(vectors), hold)

    def suspend(self, state: Effects, edge: Array) -> Held:
        return Held(rows.stack(state.vectors).T, None if state.depths is None else state.depths.T)

    def prepare(self, bins: Array) -> Any:
        bins = self.end - 1 - bins
        shared = self.form.stepper.prepare(jnp.minimum(bins, self.bins - 1))
        return shared, bins < self.bins if self.padded else None

    def absorb(self, shared: Any, state: Effects, outcome: Outcome) -> tuple[Effects, Array]:
        # As in `rescale_exactly`, a trace of 1 must lie far from where the exponent changes.
        exponent = rows.binary_exponent(self.form.space.trace(state.vectors) * math.sqrt(2))
        after = rows.scale(state.vectors, rows.power_of_two(-exponent, self.dtype))
        before, log = self.form.transposed_step(shared[0], after, outcome)
        scale = rows.log_of_power(exponent, self.dtype)
        log += scale
        if self.padded:
            before, log = jax.tree.map(
                lambda new, old: jnp.where(shared[1], new, old), (before, log), (state.vectors, 0)
            )
        return Effects(before, holding.count_bin(holding.note(state.hold, scale))), log

    def draw(self, shared: Any, state: Effects, noise: Noise) -> Outcome:
        raise TypeError("An effect predicts no record.")

    def settle(self, state: Effects) -> tuple[Effects, Array]:
        space = self.form.space
        vectors, log = self._normalise(rows.stack(state.vectors))
        vectors, hold = space.repair(vectors), holding.note(state.hold, log)
        if hold is not None:
            lifts, hold, shift = holding.lift_masses(self.classes, space.masses(vectors), hold)
            vectors, log = space.weigh(vectors, lifts), log + shift
        vectors, more = self._normalise(vectors)
        return Effects(space.lay_out(vectors), hold), log + more

    def _normalise(self, vectors: Array) -> tuple[Array, Array]:
        trace = self.form.space.trace(vectors)
        factor = 1 / jnp.where(trace == 0, 1, trace)
        return vectors * factor[None], jnp.where(trace == 0, -jnp.inf, -jnp.log(jnp.abs(factor)))

    def _released(self, state: Effects) -> Array:
        vectors = rows.stack(state.vectors)
        return vectors if state.depths is None else self.form.space.weigh(vectors, -state.depths)

    def expose(self, state: Effects, edge: Array) -> Array:
        return self.form.space.expose(self._released(state))

    def signals(self, state: Effects, edge: Array) -> Array:
        raise TypeError("An effect predicts no record.")

    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        return _Readout(self.form.stepper.readout(observables))

    def review(self, state: Effects, drawn: bool) -> Array:
        return jnp.asarray(holding.hold_status(state.hold))

    @property
    def dtype(self) -> np.dtype:
        return self.form.stepper.dtype

    @property
    def max_counts(self) -> int:
        return self.form.stepper.max_counts

    @property
    def noise_shape(self) -> NoiseShape:
        return NoiseShape(0, 0, 1)

    @property
    def footprint(self) -> int:
        return 2 * self.form.stepper.footprint

    @property
    def state_size(self) -> int:
        return self.form.stepper.state_size

    @property
    def longest_block(self) -> int:
        return self.form.stepper.longest_block if self.classes is None else 1

    @property
    def varies(self) -> bool:
        return self.form.stepper.varies


class _Readout(eqx.Module):
    forward: Callable[..., Array]

    def __call__(self, stepper: Backward, state: Effects, edge: Array) -> Array:
        form = stepper.form
        edge = jnp.minimum(stepper.end - edge, stepper.bins)
        return self.forward(form.stepper, form.unpack(state.vectors), edge)
