"""The filter's states and the retrofilter's effects, side by side at the saved edges."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.engine.backward import Held
from qhtjax.engine.batch import Saved, Wanted
from qhtjax.engine.loop import LogSum
from qhtjax.inference.effects import (
    Packed,
    backward_stepper,
    balance,
    cell_weights,
    check_effect,
    largest_exponent,
    log_overlap,
    run_backward,
)
from qhtjax.inference.preparation import edge_times, schedule_for
from qhtjax.inference.replay import Run
from qhtjax.linear.sparse import dagger
from qhtjax.models.linear_form import AbstractLinearForm, Space
from qhtjax.status import Status, conclude, flag, worst
from qhtjax.tracing import compiled

_DRIFT = 0.02  # nats by which ln tr(ρ̃E) may change over a record, besides rounding
_CANCELLED = 1e3  # in units of eps: a sum that is mostly rounding


def combine(
    run: Run,
    form: AbstractLinearForm,
    product: Callable[..., Any],
    *,
    final_effect: Any,
    save_every: int | None,
    throw: bool,
    progress: bool,
) -> tuple[Any, Any, Array, Array]:
    """The times, `product(form, state, effect, edge)` at each, the log-likelihoods and statuses.

    `product` is a pytree. It takes `Held` vectors, and gives arrays with the lanes first.
    """
    status, schedule = run.status, schedule_for(run.clock, save_every)
    if final_effect is not None:
        final_effect, valid = check_effect(final_effect, form.space, run, throw)
        status = worst(status, valid)
    wanted = Wanted(Packed(form), log_likelihoods=True)
    past = run.forward(schedule, wanted, progress=progress)
    stepper = backward_stepper(form, schedule)
    future = run_backward(run, stepper, schedule, final_effect, wanted, progress)
    edges = schedule.edges.astype("int32")
    values, total, found = compiled(_combine)(form, product, past.saved, future.saved, edges)
    status = worst(status, run.unflatten(worst(past.status, future.status, found)))
    values, total = conclude(run.unflatten((values, total)), status, throw)
    return edge_times(run.clock, schedule), values, total, status


def _combine(
    form: AbstractLinearForm, product: Callable[..., Any], past: Saved, future: Saved, edges: Array
) -> tuple[Any, Array, Array]:
    def at_edge(past: Any, future: Any, edge: Array) -> tuple[Any, LogSum, Array]:
        state, effect = jax.tree.map(jnp.transpose, (past.expectations, future.expectations))
        total = past.log_likelihoods[0].plus(log_overlap(form.space, state, effect))
        for part in future.log_likelihoods[0]:
            total = total.plus(part)
        interference = cell_weights(form.space, state, effect).sum(0)  # its largest term is 1
        return product(form, state, effect, edge), total, interference

    values, totals, interference = jax.vmap(at_edge, (1, 1, 0), 1)(past, future, edges)
    last = LogSum(totals.rounded[:, -1:], totals.error[:, -1:])
    eps, bins = float(jnp.finfo(last.error.dtype).eps), edges[-1].astype(last.error.dtype)
    # tr(ρ̃E) is constant in time, unless what matters has underflowed in one of the two.
    steady = (abs(totals.minus(last)) <= _DRIFT + 4 * eps * (abs(last.rounded) + bins)).all(1)
    forbidden = last.rounded[:, 0] == -jnp.inf
    if getattr(product, "disturbs", False):  # it can open a way that interference had closed
        steady |= (interference < _CANCELLED * eps).any(1)
        forbidden = (values == 0).all((1, 2))
    finite = [jnp.isfinite(x).reshape(len(x), -1).all(1) for x in jax.tree.leaves(values)]
    lost = flag(Status.LOST_OVERLAP, ~jnp.stack([steady, *finite]).all(0))
    return values, last.value[:, 0], jnp.where(forbidden, jnp.int32(Status.IMPOSSIBLE_RECORD), lost)


def depths_of(space: Space, held: Held) -> Array:
    return jnp.zeros_like(space.masses(held.vectors)) if held.depths is None else held.depths


def jordan_product(space: Space, state: Held, effect: Held) -> Array:
    """`(Eρ + ρE)/2` in each cell, as vectors of trace 1. Without coherences it is Bayes's rule."""
    logs, shift = balance(space, state, effect)
    if space.levels == 1:
        product = space.weigh(state.vectors, logs) * effect.vectors
    else:
        rows, columns, inner = (
            x.T.reshape(-1, *space.cells, space.levels)
            for x in (depths_of(space, effect) + shift[None], depths_of(space, state), logs)
        )
        left, right = space.blocks(effect.vectors), space.blocks(state.vectors)
        outer = jnp.minimum(-rows[..., :, None] - columns[..., None, :], largest_exponent(logs))
        right *= jnp.exp(inner / 2)[..., None].astype(right.dtype)
        matrices = left @ right * jnp.exp(outer / 2).astype(right.dtype)
        product = space.from_blocks((matrices + dagger(matrices)) / 2)
    return product / space.trace(product)[None]
