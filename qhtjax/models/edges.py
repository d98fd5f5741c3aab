"""Models at the edge of a parameter's range, where sampled records can miss a derivative.

A click that cannot happen is never drawn, although a derivative may make it possible. Derivatives
filter a model that is `nudged` off the edge, on records of one that is `darkened` enough to click.
A model that gives kets needs neither, since its chances are squares and so are flat at 0.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.models.classical.diffusion import DiffusionModel
from qhtjax.models.classical.functions import flatten_points
from qhtjax.models.classical.markov import MarkovModel
from qhtjax.models.detectors import Counter
from qhtjax.models.hybrid.model import HybridModel
from qhtjax.models.interface import AbstractModel, Clock
from qhtjax.models.lifted import Lifted
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import is_concrete, is_differentiated

_NUDGED_CLICKS, _DRAWN_CLICKS = 1e-9, 0.1  # dark ones in a record
_NUDGED_EFFICIENCY = 1e-5  # whose clicks outnumber the dark ones
_MOST_TIMES = 1024  # at which a setting that is a function of time is looked at


def nudged(model: AbstractModel, clock: Clock) -> AbstractModel:
    """Nearly the same model, which forbids no counts."""
    return _with_dark_clicks(model, _NUDGED_CLICKS / float(clock.dt * clock.bins))


def darkened(model: AbstractModel, clock: Clock) -> AbstractModel:
    """The model with a stray click in about every tenth record."""
    rate = _DRAWN_CLICKS / float(clock.dt * max(clock.bins, 10)) / model.channels[1]
    return _with_dark_clicks(model, rate)


def _is_source(node: Any) -> bool:
    return isinstance(node, Counter | MarkovModel | DiffusionModel | HybridModel)


def _gives_kets(node: Any) -> bool:
    return isinstance(node, QuantumModel) and node.gives_kets


def _with_dark_clicks(model: Any, rate: float) -> Any:
    def lift(efficiency: Any) -> Any:
        if is_concrete(efficiency):
            return efficiency
        return jnp.where(efficiency == 0, efficiency + _NUDGED_EFFICIENCY, efficiency)

    def change(node: Any) -> Any:
        if isinstance(node, Counter):
            return _map_field(_map_field(node, "efficiency", lift), "dark_rate", lambda x: x + rate)
        if isinstance(node, MarkovModel | DiffusionModel) and node.click_rates is not None:
            return _map_field(node, "click_rates", lambda x: x + rate)
        if isinstance(node, HybridModel):
            return _map_field(node, "system", lambda system: _with_dark_clicks(system, rate))
        return node

    return jax.tree.map(change, model, is_leaf=lambda node: _is_source(node) or _gives_kets(node))


def _map_field(node: Any, name: str, change: Callable) -> Any:
    """`node` with a field changed, or what that field returns if it is a function."""

    def replace(value: Any) -> Any:
        return _followed_by(value, change) if callable(value) else change(value)

    return eqx.tree_at(lambda each: getattr(each, name), node, replace_fn=replace)


def _followed_by(function: Callable, change: Callable) -> Callable:
    def changed(argument: Any) -> Any:
        value = function(argument)
        return change(value if isinstance(value, AbstractModel) else jnp.asarray(value))

    return changed


def edge_status(model: Any, clock: Clock) -> Any:
    """`EDGE_DERIVATIVE` while a derivative flows through a setting of 0 that switches on clicks."""

    def largest(setting: Any) -> Any:
        """A gate that is shut for a while is no edge."""
        if not callable(setting):
            return setting
        lifted = Lifted.of(lambda time: jnp.asarray(setting(time)), 0.0)
        times = clock.time(np.linspace(0, clock.bins - 1, min(clock.bins, _MOST_TIMES)), 0.5)
        return None if is_concrete(lifted) else jax.vmap(lifted)(times).max()

    def settings(node: Any) -> list[Any]:
        if isinstance(node, Counter):
            return [largest(node.efficiency), largest(node.dark_rate)]
        if isinstance(node, MarkovModel | DiffusionModel) and node.channels[1]:
            return [node.process().emission.means.max(0)]
        if isinstance(node, HybridModel):
            point = flatten_points(node.hidden.points, node.hidden.shape)[0]
            return within(node.system(point) if callable(node.system) else node.system)
        return []

    def within(tree: Any) -> list[Any]:
        return [x for node in jax.tree.leaves(tree, is_leaf=_is_source) for x in settings(node)]

    traced = [x for x in within(model) if isinstance(x, jax.core.Tracer)]
    return worst(
        *(flag(Status.EDGE_DERIVATIVE, (x == 0).any() & (is_differentiated(x) > 0)) for x in traced)
    )
