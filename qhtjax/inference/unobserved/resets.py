"""Smoothing as a finite sum, where every unobserved click resets the state.

The true state then depends only on which counter clicked last, in which bin, and on the observed
record since. Merging the times within a bin costs an error of second order in `dt`, and none where
the states that clicks leave are stationary.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.inference.effects import plan_linear
from qhtjax.inference.unobserved.ensembles import (
    Click,
    allowed_impurity,
    constant_parts,
    with_register,
)
from qhtjax.inference.unobserved.moments import Moments, purity_of, smoothed_weights
from qhtjax.inference.unobserved.task import Task, observed_outcomes
from qhtjax.linear.sparse import dagger
from qhtjax.models.linear_form import AbstractLinearForm
from qhtjax.models.quantum.equation import as_density_matrix
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Outcome
from qhtjax.solvers.coordinates import functional, rescale, to_coordinates, to_matrix, trace
from qhtjax.status import Status, flag, python_integer, worst
from qhtjax.tracing import compiled

_MEMBERS = 8192


class _Members(NamedTuple):
    """The coordinates of the possible true states, each times its probability."""

    unclicked: Array  # (d², 1)
    old: Array  # (d², counters): all that left `recent`, merged
    recent: Array  # (d², bins, counters), by the bin of the last click, in a ring

    @property
    def stacked(self) -> Array:
        return jnp.concatenate([part.reshape(len(part), -1) for part in self], 1)


def sum_over_resets(task: Task, members: Any, throw: bool) -> tuple[Moments, Array]:
    """Keeps up to `members` true states, and checks that merging the oldest changes nothing."""
    counters, dtype = task.unobserved, task.run.steppers[0].dtype
    members = _MEMBERS if members is None else python_integer(members, "particles")
    resets = worst(*(compiled(_reset_status)(*constant_parts(x, dtype)) for x in counters))
    size = 1 + len(counters)
    clicks = [Click(j, 1 + k, x) for j in range(size) for k, x in enumerate(counters)]
    run, form = plan_linear(with_register(task, clicks, size, 0), task.record, task.solver, throw)
    depth = min(max(members // len(counters), 1), task.schedule.bins)
    inputs = as_density_matrix(task.model.initial), observed_outcomes(run), task.effects
    moments, merged = compiled(_sum)(form, *inputs, depth, task.entropy)
    moments = jax.tree.map(lambda leaf: leaf[:, task.schedule.edges], moments)
    lost = flag(Status.NO_FINITE_ENSEMBLE, merged > allowed_impurity(dtype))
    return moments, worst(jnp.reshape(run.status, -1), resets, lost)


def _reset_status(operator: Array, efficiency: Array, dark_rate: Array, oscillator: Array) -> Array:
    """Whether every click leaves the same pure state."""
    one = jnp.eye(len(operator), dtype=operator.dtype)
    jump = operator + oscillator * one
    left = rescale(to_coordinates(efficiency * jump @ dagger(jump) + dark_rate * one)[:, None])[0]
    impurity = (trace(left) - purity_of(left))[0]
    return flag(Status.NO_FINITE_ENSEMBLE, impurity > allowed_impurity(impurity.dtype))


def _transfers(form: AbstractLinearForm, levels: int, bin: Array, outcome: Outcome) -> Array:
    """The `(d², d²)` maps of a bin with no unobserved click, and with each counter's last."""
    space, dtype = form.space, form.stepper.dtype
    duals = to_matrix(jnp.diag(1 / (2 - jnp.eye(levels, dtype=dtype).ravel())))
    labels = jnp.eye(space.levels // levels, dtype=duals.dtype)
    effects = jnp.einsum("ra,rb,cij->rcaibj", labels, labels, duals).reshape(-1, *space.shape)
    shared = jax.tree.map(lambda leaf: leaf[0], form.stepper.prepare(bin[None]))
    outcome = jax.tree.map(lambda value: jnp.full(len(effects), value), outcome)
    before, _ = form.transposed_step(shared, space.lay_out(space.conceal(effects, dtype)), outcome)
    return functional(space.expose(rows.stack(before))[:, :levels, :levels]).reshape(
        -1, levels**2, levels**2
    )


def _sum(
    form: AbstractLinearForm,
    initial: Array,
    observed: Outcome,
    effects: Array,
    depth: int,
    entropy: bool,
) -> tuple[Moments, Array]:
    """The moments at all edges, and the most impurity that the merged members add at any."""
    levels, dtype = len(initial), form.stepper.dtype
    counters = form.space.levels // levels - 1

    def look(members: _Members, effect: Array) -> tuple[Moments, Array]:
        weights = smoothed_weights(effect, members.stacked)
        old = weights[1 : 1 + counters]
        merged = old.sum() - Moments.of(members.old, old, False).purity
        return Moments.of(members.stacked, weights, entropy), merged

    def step(members: _Members, inputs: tuple) -> tuple[_Members, Any]:
        bin, outcome, effect = inputs
        maps, slot = _transfers(form, levels, bin, outcome), bin % depth
        filtered = members.stacked.sum(1)
        maps = maps / trace((maps.sum(0) @ filtered)[:, None])[0]
        unclicked, old, recent = (jnp.tensordot(maps[0], part, 1) for part in members)
        born = (maps[1:] @ filtered).T
        after = _Members(unclicked, old + recent[:, slot], recent.at[:, slot].set(born))
        return after, look(members, effect)

    def one_record(record: tuple[Outcome, Array]) -> tuple[Moments, Array]:
        observed, effects = record
        empty = jnp.zeros((levels**2, depth, counters), dtype)
        members = _Members(to_coordinates(initial).astype(dtype)[:, None], empty[:, 0], empty)
        bins = jnp.arange(len(effects) - 1, dtype=np.int32)
        members, seen = jax.lax.scan(step, members, (bins, observed, effects[:-1]))
        moments, merged = jax.tree.map(
            lambda most, last: jnp.concatenate([most, last[None]]), seen, look(members, effects[-1])
        )
        return moments.with_matrices(), merged.max()

    return jax.lax.map(one_record, (observed, effects))
