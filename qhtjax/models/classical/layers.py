"""One bin of a chain whose classes feed each other and may lie any number of nats apart.

A class that is held up (see `holding`) feeds others too much, so that a record may have to be
refused. Here each class takes the step alone, and the results are added with their true weights.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers.bin_map import AbstractBinMap, Outcome
from qhtjax.solvers.classes import Classes
from qhtjax.solvers.coordinates import NO_WEIGHT
from qhtjax.solvers.holding import Floors
from qhtjax.tracing import is_concrete

_LARGEST_EXPONENT = 80.0
_TRACED_CLASSES = 16  # states up to which a traced chain takes each as a class


def class_members(classes: Classes | None, nodes: int, dtype: Any) -> Any:
    """The `members` for `absorb_by_class`, or `None` if holding up is to serve."""
    if classes is None or not classes.feed or classes.count < 3:
        return None
    if not is_concrete(classes):
        return np.eye(nodes, dtype=dtype) if nodes <= _TRACED_CLASSES else None
    members = np.unique(classes.links & classes.links.T, axis=0)
    return members.astype(dtype) if len(members) > 2 else None


def absorb_by_class(
    step: AbstractBinMap, members: Array, vector: Array, depths: Array, outcome: Outcome
) -> tuple[Array, Array, Array]:
    """The vector and its depths after `outcome`, and the log of a factor left out.

    Args:
        members: `(classes, nodes)`, 1.0 where a node belongs to a class.
    """
    nodes, lanes = members.shape[1], vector.shape[1]
    by_node, owed = vector.reshape(nodes, -1, lanes), depths.reshape(nodes, -1, lanes)[:, 0]

    def masses(by_node: Array) -> Array:
        return members @ jax.vmap(step.weight)(jax.lax.stop_gradient(by_node))

    def alone(member: Array, mass: Array) -> tuple[Array, Array]:
        own = by_node * member[:, None, None] / mass[None, None]
        after, log = step.absorb(own.reshape(vector.shape), outcome)
        return after.reshape(by_node.shape), log

    before = masses(by_node)
    before = jnp.where(before > 0, before, 1)
    afters, logs = jax.vmap(alone)(members, before)
    logs += jnp.log(before) - members @ owed / members.sum(1, keepdims=True)

    arrived = jax.vmap(masses)(afters)  # from, to, lanes
    fixed = jax.lax.stop_gradient(logs)[:, None]
    tops = jnp.where(arrived > 0, jnp.log(arrived) + fixed, NO_WEIGHT).max(0)
    shift = jnp.where(tops.max(0) > NO_WEIGHT, tops.max(0), 0)
    lifts = jnp.maximum(Floors.of(vector.dtype).plain - (tops - shift[None]), 0)
    lifts = members.T @ jnp.where(tops > NO_WEIGHT, lifts, 0)
    factors = jnp.exp(jnp.minimum((logs - shift[None])[:, None] + lifts[None], _LARGEST_EXPONENT))
    vector = (afters * factors[:, :, None]).sum(0).reshape(vector.shape)
    return vector, jnp.repeat(lifts, len(depths) // nodes, 0), shift
