"""Which channels of a record each controller sets and sees."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.adaptive.controllers import FiniteStateController, Seen
from qhtjax.models.adaptive.detector import Adaptive, checked_settings, plain_detectors
from qhtjax.solvers.bin_map import Outcome


class Wired(eqx.Module):
    """A controller, and its detectors' places among a model's `counters` and `currents`."""

    controller: Any
    counted: tuple[bool, ...] = eqx.field(static=True)
    counters: tuple[int, ...] = eqx.field(static=True)
    currents: tuple[int, ...] = eqx.field(static=True)

    @property
    def finite(self) -> bool:
        return isinstance(self.controller, FiniteStateController)

    def init(self) -> Any:
        """The state of a general controller, in types that its updates will keep."""
        arrays = jax.tree.map(jnp.asarray, self.controller.init())
        return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), arrays)

    def settings(self, state: Any, time: Array) -> tuple[list[Array], list[Array]]:
        """One trajectory's oscillators and phases."""
        values = checked_settings(self.controller.settings(state, time), self.counted)
        pairs = list(zip(values, self.counted, strict=True))
        return [x for x, counts in pairs if counts], [x for x, counts in pairs if not counts]

    def update(self, state: Any, time: Array, dt: Array, outcome: Outcome) -> Any:
        """One trajectory's state after `outcome`."""
        increments = jnp.asarray(outcome.currents, dt.dtype) * jnp.sqrt(dt)
        counts = jnp.asarray(outcome.counts, jnp.int32)
        own = (
            increments[np.array(self.currents, np.int32)],
            counts[np.array(self.counters, np.int32)],
        )
        after = self.controller.update(state, Seen(time, dt, *own, increments, counts))
        if _layout(after) != _layout(state) or not all(
            map(_fits, jax.tree.leaves(after), jax.tree.leaves(state))
        ):
            raise ValueError(
                "A controller's `update` must return a state with the structure, shapes and kinds "
                "of number that its `init` gives. Start a float at 0.0, not at 0."
            )
        return jax.tree.map(lambda new, old: jnp.asarray(new).astype(old.dtype), after, state)


def _layout(state: Any) -> Any:
    return jax.tree.structure(state), [jnp.shape(leaf) for leaf in jax.tree.leaves(state)]


def _fits(new: Any, old: Array) -> bool:
    """Whether `new` loses no more than precision in the type of `old`."""
    kinds = jnp.inexact, jnp.complexfloating, jnp.number
    dtype = jnp.asarray(new).dtype
    return all(jnp.issubdtype(old.dtype, kind) for kind in kinds if jnp.issubdtype(dtype, kind))


def wire(detectors: Sequence[Any]) -> tuple[Wired, ...]:
    """The controllers among a model's `detectors`."""
    wired, used = [], {"counts": 0, "current": 0}
    for entry in detectors:
        before = used.copy()
        for detector in plain_detectors([entry]):
            used[detector.kinds[0]] += len(detector.kinds)
        if isinstance(entry, Adaptive):
            counters, currents = (tuple(range(before[kind], used[kind])) for kind in used)
            wired.append(Wired(entry.controller, tuple(entry.counted.tolist()), counters, currents))
    return tuple(wired)
