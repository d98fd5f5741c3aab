"""A mixture prepared for one run: a filter for each part, and the posterior over the parts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.interface import AbstractStepper, NoiseShape
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.status import worst
from qhtjax.tracing import array_module, forbid_derivative, once

_NO_DERIVATIVE = (
    "A derivative through a mixture's simulation would be wrong, since it chooses among its "
    "models. For a mean over trajectories, use `qht.expectation`."
)


class State(NamedTuple):
    groups: tuple[Any, ...]  # the states of each group's parts, along a first axis
    log_weights: Array  # (parts, lanes)


class Memory(NamedTuple):
    parts: tuple[Any, ...]
    log_weights: Array


class Readout(eqx.Module):
    parts: list[Callable[..., Array]]

    def __call__(self, stepper: "MixtureStepper", state: State, edge: Array) -> Array:
        each = zip(
            self.parts, stepper.split(stepper.groups), stepper.split(state.groups), strict=True
        )
        values = [readout(part, own, edge) for readout, part, own in each]
        dtype = np.result_type(*(value.dtype for value in values))
        return _mean(jnp.stack([value.astype(dtype) for value in values]), state)


class MixtureStepper(AbstractStepper):
    """Parts whose plans differ only in their numbers are stacked, and so compiled once.

    Attributes:
        groups: Steppers whose arrays have a first axis over parts.
        members: For each group, the numbers of its parts.
        draws: Whether the posterior is needed in every bin, and not only between blocks.
    """

    groups: tuple[AbstractStepper, ...]
    weights: Array
    status: Any
    members: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    shapes: tuple[NoiseShape, ...] = eqx.field(static=True)
    draws: bool = eqx.field(static=True)
    most_counts: int = eqx.field(static=True)
    numbers: int = eqx.field(static=True)
    block: int = eqx.field(static=True)
    varying: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls, parts: list[AbstractStepper], weights: Array, status: Any, draws: bool
    ) -> "MixtureStepper":
        layouts, members = list(map(_layout, parts)), dict[int, list[int]]()
        for number, layout in enumerate(layouts):
            members.setdefault(layouts.index(layout), []).append(number)
        return cls(
            groups=tuple(_stack([parts[k] for k in group]) for group in members.values()),
            weights=weights,
            status=worst(status, *(part.status for part in parts)),
            members=tuple(map(tuple, members.values())),
            shapes=tuple(parts[first].noise_shape for first in members),
            draws=draws,
            most_counts=parts[0].max_counts,
            numbers=sum(parts[k].footprint * len(group) for k, group in members.items()),
            block=min(part.longest_block for part in parts),
            varying=any(part.varies for part in parts),
        )

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    @property
    def max_counts(self) -> int:
        return self.most_counts

    @property
    def noise_shape(self) -> NoiseShape:
        """The last uniform chooses the part."""
        normals, uniforms, substeps = map(max, zip(*self.shapes, strict=True))
        return NoiseShape(normals, uniforms + 1, substeps)

    @property
    def footprint(self) -> int:
        return self.numbers

    @property
    def state_size(self) -> int:
        return len(self.weights)

    @property
    def longest_block(self) -> int:
        return self.block

    @property
    def varies(self) -> bool:
        return self.varying

    def _each(self, function: Callable, *by_group: Sequence) -> tuple:
        """For each group, `function(part, *its values)` along a first axis over its parts."""
        return tuple(
            eqx.filter_vmap(function)(*x) for x in zip(self.groups, *by_group, strict=True)
        )

    def _join(self, by_group: Sequence) -> Any:
        """The groups' arrays along one first axis, in the order of the models."""
        order = np.argsort(np.concatenate(self.members)).astype(np.int32)
        if len(by_group) == 1:
            return by_group[0]
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[order], *by_group)

    def split(self, by_group: Sequence) -> tuple:
        """The groups' pytrees as one for each model."""
        found = {
            number: jax.tree.map(lambda x, k=k: x[k, ...] if eqx.is_array(x) else x, tree)
            for group, tree in zip(self.members, by_group, strict=True)
            for k, number in enumerate(group)
        }
        return tuple(found[number] for number in sorted(found))

    def start(self, lanes: int, memory: Memory | None = None) -> State:
        if memory is None:
            logs = jnp.broadcast_to(jnp.log(self.weights)[:, None], (len(self.weights), lanes))
            return State(self._each(lambda part: part.start(lanes)), logs)
        stacked = [_stack([memory.parts[k] for k in group]) for group in self.members]
        groups = self._each(lambda part, own: part.start(lanes, own), stacked)
        return State(groups, memory.log_weights.T.astype(self.dtype))

    def suspend(self, state: State, edge: Array) -> Memory:
        groups = self._each(lambda part, own: part.suspend(own, edge), state.groups)
        return Memory(self.split(groups), state.log_weights.T)

    def prepare(self, bins: Array) -> tuple:
        shared = self._each(lambda part: part.prepare(bins))
        return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), shared)

    def absorb(self, shared: tuple, state: State, outcome: Outcome) -> tuple[State, Array]:
        steps = self._each(lambda part, *given: part.absorb(*given, outcome), shared, state.groups)
        state, common = self._weighed(state, steps)
        if self.draws:  # the next draw needs each part's whole weight in `log_weights`
            state, log = self.settle(state)
            state = State(state.groups, state.log_weights + log[None])
        return state, common

    def _weighed(self, state: State, steps: Sequence[tuple[Any, Array]]) -> tuple[State, Array]:
        """The largest log is returned apart, since it would cost the weights their digits."""
        groups, logs = zip(*steps, strict=True)
        joined = self._join(logs)
        common = jax.lax.stop_gradient(jnp.where(state.log_weights > -jnp.inf, joined, -jnp.inf))
        common = jnp.where(jnp.isfinite(common.max(0)), common.max(0), 0)
        return State(groups, state.log_weights + (joined - common[None])), common

    def draw(self, shared: tuple, state: State, noise: Noise) -> Outcome:
        def draw(part: AbstractStepper, common: Any, own: Any, shape: NoiseShape) -> Outcome:
            needed = Noise(noise.normals[: shape.normals], noise.uniforms[: shape.uniforms])
            return part.draw(common, own, self._for_substeps(needed, shape.substeps))

        outcomes = self._join(self._each(draw, shared, state.groups, self.shapes))
        outcomes, logs = forbid_derivative((outcomes, state.log_weights), _NO_DERIVATIVE)
        totals = jnp.exp(logs - logs.max(0, keepdims=True)).cumsum(0)
        level = self._for_substeps(noise.uniforms[-1], 1) * totals[-1]
        chosen = once((totals[:-1] < level[None]).sum(0, dtype=jnp.int32))
        return jax.tree.map(lambda x: jnp.take_along_axis(x, chosen[None], 0)[0], outcomes)

    def _for_substeps(self, noise: Any, substeps: int) -> Any:
        if self.noise_shape.substeps == 1:
            return noise
        return jax.tree.map(lambda x: x[0] if substeps == 1 else x[:substeps], noise)

    def settle(self, state: State) -> tuple[State, Array]:
        settled = self._each(lambda part, own: part.settle(own), state.groups)
        state, common = self._weighed(state, settled)
        log = jax.nn.logsumexp(state.log_weights, 0)
        logs = state.log_weights - jnp.where(log == -jnp.inf, 0, log)[None]
        return State(state.groups, logs), common + log

    def expose(self, state: State, edge: Array) -> Array:
        return jnp.exp(state.log_weights).T

    def signals(self, state: State, edge: Array) -> Any:
        values = self._each(lambda part, own: part.signals(own, edge), state.groups)
        return None if any(x is None for x in values) else _mean(self._join(values), state)

    def readout(self, observables: Sequence[Any]) -> Callable[..., Array]:
        return Readout([part.readout(observables) for part in self.split(self.groups)])

    def review(self, state: State, drawn: bool) -> Array:
        found = self._each(lambda part, own: jnp.asarray(part.review(own, drawn)), state.groups)
        return functools.reduce(jnp.maximum, (status.max(0) for status in found))


def _mean(values: Array, state: State) -> Array:
    """The posterior mean of `(parts, lanes, n)` values."""
    return (values * jnp.exp(state.log_weights)[..., None].astype(values.dtype)).sum(0)


def _layout(part: AbstractStepper) -> tuple:
    leaves, structure = jax.tree.flatten(part)
    return [(x.shape, x.dtype) if eqx.is_array(x) else x for x in leaves], structure


def _stack(trees: list[Any]) -> Any:
    def stack(*leaves: Any) -> Any:
        if not eqx.is_array(leaves[0]):
            return leaves[0]
        return array_module(leaves).stack(leaves)

    return jax.tree.map(stack, *trees)
