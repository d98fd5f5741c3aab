"""What the rest of a record says about the state at each time."""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.backward import Held
from qhtjax.engine.batch import Wanted, check_size
from qhtjax.engine.loop import LogSum, Schedule
from qhtjax.inference import gaussian_effects
from qhtjax.inference.effects import (
    backward_stepper,
    check_effect,
    log_overlap,
    plan_linear,
    run_backward,
)
from qhtjax.inference.preparation import edge_times, schedule_for
from qhtjax.inference.replay import Run, plan_run
from qhtjax.inference.reports import if_any, readout_of
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.interface import AbstractModel
from qhtjax.models.linear_form import AbstractLinearForm
from qhtjax.records.record import Record
from qhtjax.status import Status, conclude, flag, worst
from qhtjax.tracing import compiled


class Retrofiltered(eqx.Module):
    """The result of `retrofilter`. Leading axes `...` are the record's batch.

    The likelihood of the record after an edge, for a state ρ at that edge, is
    `tr(effects·ρ)·exp(log_scales)`.

    Attributes:
        times: `(edges,)`, the saved bin edges.
        effects: `(..., edges, ...)`, in the shape of states and with trace or sum 1. Zero where
            every state forbids the rest of the record. For a Gaussian model, a `GaussianEffect`.
        log_scales: `(..., edges)`.
        expectations: `(..., edges, observables)`, of `effects` taken as states.
        log_likelihood: Of the whole record, and of the `final_effect` if there is one.
    """

    times: Array
    effects: Any
    log_scales: Array
    expectations: Array | None
    log_likelihood: Array
    status: Array


def retrofilter(
    model: AbstractModel,
    record: Record,
    *,
    final_effect: Any = None,
    observables: Sequence[Any] | None = None,
    save_every: int | None = 1,
    save_states: bool = True,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> Retrofiltered:
    """The effect E at each time: `tr(Eρ)` is the likelihood of the record from then on.

    It steps backwards with the transpose of the filter's step, and has the options of `filter`.

    Args:
        final_effect: What was found at the end, such as a post-selection or the `L†L` of a click:
            a ket or a positive operator, or a likelihood for each classical state. A batch of
            records may have one each. A Gaussian model takes a `GaussianEffect`.

    >>> import numpy as np, qhtjax as qht
    >>> from qhtjax.operators import sigma_z
    >>> spin = qht.QuantumModel(initial=[0.5**0.5] * 2, detectors=[qht.Homodyne(sigma_z)])
    >>> record = qht.Record(dt=0.5, increments=[0.3, 0.4])
    >>> result = qht.retrofilter(spin, record, observables=[sigma_z])
    >>> print(*(f"{z:.4f}" for z in result.expectations[:, 0]))  # tanh 1.4, tanh 0.8, 0
    0.8854 0.6640 0.0000
    """
    observables = if_any(observables)
    if isinstance(model, GaussianModel):
        run, backward = plan_run([model], record, solver=solver, throw=throw), _gaussian
    else:
        run, form = plan_linear(model, record, solver, throw)
        backward = functools.partial(_linear, form)  # type: ignore[assignment]
    schedule = schedule_for(run.clock, save_every)
    values, status = backward(
        run, schedule, final_effect, observables, save_states, throw, progress
    )
    status = worst(run.status, status)
    fields: Any = (
        edge_times(run.clock, schedule),
        *conclude(run.unflatten(values), status, throw),
        status,
    )
    return Retrofiltered(*fields)


def _gaussian(
    run: Run,
    schedule: Schedule,
    final_effect: Any,
    observables: Sequence[Any] | None,
    save_states: bool,
    throw: bool,
    progress: bool,
) -> tuple[tuple, Any]:
    if observables is not None:
        raise ValueError(
            "A Gaussian effect is flat where the record says nothing, so it has no expectations. "
            "Read its `information` and `precision`, or give `observables` to `qht.smooth`."
        )
    check_size(run.count * len(schedule.edges) * run.steppers[0].state_size)
    world = run.steppers[0].world  # type: ignore[attr-defined]
    final, valid = gaussian_effects.check_effect(final_effect, run, world.scales, throw)
    filtered = run.forward(schedule_for(run.clock, None), Wanted(), progress=progress)
    effects, logs = compiled(gaussian_effects.run_backward)(world, run.source, schedule, final)
    effects = compiled(gaussian_effects.expose)(effects, world.scales) if save_states else None
    total = compiled(gaussian_effects.total_log_likelihood)(
        filtered.final_state, filtered.log_likelihoods[0], final, world.scales
    )
    status = worst(filtered.status, flag(Status.DIVERGED, ~jnp.isfinite(logs[0])))
    return (effects, logs.T, None, total), worst(valid, run.unflatten(status))


def _linear(
    form: AbstractLinearForm,
    run: Run,
    schedule: Schedule,
    final_effect: Any,
    observables: Sequence[Any] | None,
    save_states: bool,
    throw: bool,
    progress: bool,
) -> tuple[tuple, Any]:
    check_size(run.count * len(schedule.edges) * run.steppers[0].state_size * save_states)
    status = np.int32(Status.OK)
    if final_effect is not None:
        final_effect, status = check_effect(final_effect, form.space, run, throw)
    if form.reviewed:
        filtered = run.forward(schedule_for(run.clock, None), Wanted(), progress=progress)
        status = worst(status, run.unflatten(filtered.status))

    stepper = backward_stepper(form, schedule)
    wanted = Wanted(readout_of(stepper, observables), states=save_states, log_likelihoods=True)
    results = run_backward(run, stepper, schedule, final_effect, wanted, progress)
    saved = results.saved
    assert saved.log_likelihoods is not None
    total = compiled(_log_likelihood)(form, results.memory, results.log_likelihoods[0])
    values = saved.states, saved.log_likelihoods[0].value, saved.expectations, total
    return values, worst(status, run.unflatten(results.status))


def _log_likelihood(form: AbstractLinearForm, first: Held, scale: LogSum) -> Array:
    initial = Held(*form.pack(form.stepper.start(len(scale.rounded))))
    return scale.plus(log_overlap(form.space, initial, jax.tree.map(jnp.transpose, first))).value
