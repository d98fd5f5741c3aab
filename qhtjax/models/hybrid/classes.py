"""The classes of a hybrid model, whose masses are the system's levels at each node."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.classical.layers import class_members
from qhtjax.models.classical.motion import known
from qhtjax.models.classical.process import Process
from qhtjax.models.hybrid.nodes import Nodes
from qhtjax.solvers.classes import MOST_LINKED, Classes, as_matrix, closure, find_classes
from qhtjax.solvers.pulses import Pulses, is_pulsed
from qhtjax.tracing import array_module, is_concrete


def hybrid_classes(
    process: Process, steppers: Nodes, ahead: int
) -> tuple[Classes | Pulses | None, Any]:
    """Also the `members` for `absorb_by_class`, or `None`. Lifts are up to `ahead` bins apart."""
    nodes, levels = process.nodes, steppers.example.structure.dimension
    hidden = None if process.links is None else find_classes(process.links)
    within = np.ones((nodes, levels, levels), bool)
    if (own := steppers.example.classes) is not None:
        pulsed = isinstance(own, Pulses)
        found = steppers.map(
            lambda x: tuple(map(as_matrix, x.links)) if pulsed else (x.classes.links,) * 2
        )
        links, lasting = found if (seen := known(found)) is None else seen
        if pulsed and is_pulsed(links, lasting) and (pulses := _pulses(hidden, steppers, ahead)):
            return pulses, None
        within = closure(links)
    if process.links is None:
        shared = find_classes(within.any(0))
        return shared and shared.shared_out(np.tile(np.arange(levels), nodes)), None
    if is_concrete(within) and within.all():
        members = class_members(hidden, nodes, process.initial.dtype)
        return hidden and hidden.shared_out(np.repeat(np.arange(nodes), levels)), members
    return find_classes(_joint(process.links, within)), None


def _joint(jumps: Any, within: Any) -> Any:
    """`[to, from]` for the levels at all nodes, from that between nodes and that `within` each."""
    xp, (nodes, levels, _) = array_module(jumps, within), within.shape
    across = jumps[:, None, :, None] & np.eye(levels, dtype=bool)[None, :, None]
    same, none = np.eye(nodes, dtype=bool)[:, None, :, None], np.zeros((), within.dtype)
    own = xp.where(same, xp.asarray(within)[:, :, None], none)
    return xp.maximum(across.astype(within.dtype), own).reshape(nodes * levels, -1)


def _pulses(hidden: Classes | None, steppers: Nodes, ahead: int) -> Pulses | None:
    """Each level is a group in each class of the `hidden` process, unless that makes too many."""
    hidden = hidden or Classes(np.ones((1, 1), bool), np.zeros(steppers.count, np.int32), 1)
    levels = steppers.example.structure.dimension
    if hidden.count * levels > MOST_LINKED or steppers.example.classes.labels is not None:
        return None
    owners = np.arange(hidden.count, dtype=np.int32) if hidden.labels is None else hidden.labels
    labels = owners[:, None] * levels + np.arange(levels, dtype=np.int32)[None]
    jumps = Classes(hidden.reaches, np.arange(hidden.count), hidden.count).links
    own = steppers.transform(lambda each: each.classes.couplings)
    return Pulses(_Couplings(own, owners, jumps), labels.ravel(), hidden.count * levels, ahead)


class _Couplings(eqx.Module):
    own: Nodes
    owners: Any
    jumps: Any

    def __call__(self, bin: Array) -> Array:
        each = self.own.map(lambda couplings: couplings(bin))
        within = jnp.zeros((len(self.jumps), *each.shape[1:]), each.dtype).at[self.owners].max(each)
        return _joint(self.jumps, within)
