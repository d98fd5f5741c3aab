"""A filter whose lanes each see a bin, miss it or have ended, as the last of its counts says."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.interface import AbstractStepper, NoiseShape
from qhtjax.solvers.bin_map import Noise, Outcome

SEEN, GAP, ENDED = range(3)


class State(NamedTuple):
    own: Any
    bins: Array | None  # how many each lane has passed, if lanes can end


class Readout(eqx.Module):
    own: Callable[..., Array]

    def __call__(self, stepper: "InterruptedStepper", state: State, edge: Array) -> Array:
        return _at_own_edge(lambda *both: self.own(stepper.seeing, *both), state, edge)


class InterruptedStepper(AbstractStepper):
    """Takes each bin with `seeing`, with `blind`, or not at all.

    Attributes:
        blind: Has `prepare` and `absorb`, which give the step of `seeing` averaged over all
            outcomes, on the same states. `None` if there are no gaps.
        ragged: Whether lanes can end.
    """

    seeing: AbstractStepper
    blind: Any
    status: Any
    ragged: bool = eqx.field(static=True)

    def start(self, lanes: int, memory: Any = None) -> State:
        bins = jnp.zeros(lanes, jnp.int32) if self.ragged else None
        return State(self.seeing.start(lanes, memory), bins)

    def prepare(self, bins: Array) -> tuple:
        return self.seeing.prepare(bins), self.blind and self.blind.prepare(bins)

    def absorb(self, shared: tuple, state: State, outcome: Outcome) -> tuple[State, Array]:
        *counts, kind = outcome.counts
        own, log = self.seeing.absorb(shared[0], state.own, outcome._replace(counts=tuple(counts)))
        if self.blind is not None:
            unseen = self.blind.absorb(shared[1], state.own, Outcome((), ()))
            own, log = _select(kind == GAP, unseen, (own, log))
        if state.bins is None:
            return State(own, None), log
        after = State(own, state.bins + 1), log
        return _select(kind == ENDED, (state, jnp.zeros_like(log)), after)

    def draw(self, shared: tuple, state: State, noise: Noise) -> Outcome:
        return self.seeing.draw(shared[0], state.own, noise)

    def settle(self, state: State) -> tuple[State, Array]:
        own, log = self.seeing.settle(state.own)
        if state.bins is not None:  # settling takes it that a bin has passed
            own, log = _select(state.bins > 0, (own, log), (state.own, jnp.zeros_like(log)))
        return State(own, state.bins), log

    def suspend(self, state: State, edge: Array) -> Any:
        return _at_own_edge(self.seeing.suspend, state, edge)

    def expose(self, state: State, edge: Array) -> Any:
        return _at_own_edge(self.seeing.expose, state, edge)

    def signals(self, state: State, edge: Array) -> Array:
        return _at_own_edge(self.seeing.signals, state, edge)

    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        return Readout(self.seeing.readout(observables))

    def review(self, state: State, drawn: bool) -> Array:
        return self.seeing.review(state.own, drawn)

    @property
    def dtype(self) -> np.dtype:
        return self.seeing.dtype

    @property
    def max_counts(self) -> int:
        return self.seeing.max_counts

    @property
    def noise_shape(self) -> NoiseShape:
        return self.seeing.noise_shape

    @property
    def footprint(self) -> int:
        return self.seeing.footprint * (1 if self.blind is None else 2)

    @property
    def state_size(self) -> int:
        return self.seeing.state_size

    @property
    def longest_block(self) -> int:
        return self.seeing.longest_block

    @property
    def varies(self) -> bool:
        return self.seeing.varies

    @property
    def shallow(self) -> bool:
        return self.seeing.shallow and (self.blind is None or self.blind.shallow)


def _select(lanes: Array, chosen: Any, other: Any) -> Any:
    """`chosen` in these `lanes`. What `other` leaves out as always zero stays out."""
    return jax.tree.map(
        lambda old, new: None if old is None else jnp.where(lanes, new, old),
        other,
        chosen,
        is_leaf=lambda leaf: leaf is None,
    )


def _at_own_edge(show: Callable[[Any, Array], Any], state: State, edge: Array) -> Any:
    """`show(state, edge)`, where a lane that has ended stays at its last edge."""
    if state.bins is None:
        return show(state.own, edge)

    def one(own: Any, edge: Array) -> Any:
        shown = show(jax.tree.map(lambda leaf: leaf[..., None], own), edge)
        return jax.tree.map(lambda leaf: leaf[0], shown)

    return jax.vmap(one, in_axes=-1)(state.own, state.bins)
