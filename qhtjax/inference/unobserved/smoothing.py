"""The smoothed quantum state: the mean true state, given the whole observed record."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.inference.preparation import edge_times, schedule_for
from qhtjax.inference.replay import plan_run
from qhtjax.inference.retrofiltering import retrofilter
from qhtjax.inference.unobserved import ensembles
from qhtjax.inference.unobserved.circle import FokkerPlanck, integrate_circle
from qhtjax.inference.unobserved.completion import as_detectors, audit, completed
from qhtjax.inference.unobserved.moments import Moments
from qhtjax.inference.unobserved.resets import sum_over_resets
from qhtjax.inference.unobserved.result import Report, SmoothedQuantum
from qhtjax.inference.unobserved.task import Task, filtered_states
from qhtjax.inference.unobserved.trajectories import sample_true_states
from qhtjax.models.adaptive.detector import Adaptive, plain_detectors
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.records.record import Record
from qhtjax.status import Status, conclude, enforce, worst
from qhtjax.tracing import compiled, is_concrete

_CHOOSE = (
    "This model loses information, so its smoothed state depends on how the environment is taken "
    "to measure what is lost. Classical smoothing is only one such choice, even where the filtered "
    "state and the effect are diagonal. Pass `unobserved=[...]`: a `qht.Counter`, `qht.Homodyne`, "
    "`qht.Heterodyne` or `qht.Adaptive` for each of its `dissipators`, and for `√(1 - η) L` of "
    "each detector with an efficiency η below 1."
)


def smooth_quantum(
    model: QuantumModel,
    record: Record,
    *,
    unobserved: Sequence[Any] | None = None,
    final_effect: Any = None,
    key: Array | None = None,
    particles: int | None = None,
    method: str | FokkerPlanck = "particles",
    entropy: bool | None = None,
    observables: Sequence[Any] | None = None,
    save_every: int | None = 1,
    save_states: bool = True,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> SmoothedQuantum:
    """`smooth` for a quantum model (Eq. 15).

    Args:
        unobserved: Detectors of exactly what the model loses.
        key: For the particles. By default, `jax.random.key(0)`.
        particles: How many true states to follow.
        method: "particles", which serves every case; "ensemble", a finite sum; or `FokkerPlanck()`.
        entropy: Whether to keep the true states' entropy. By default, only for a qubit.
    """
    if not isinstance(method, FokkerPlanck) and method not in ("particles", "ensemble"):
        raise ValueError(
            f'`method` must be "particles", "ensemble" or `qht.FokkerPlanck()`, not {method!r}.'
        )
    run = plan_run([model.as_linear()], record, solver=solver, throw=throw)
    hidden = () if unobserved is None else as_detectors(unobserved)
    if hidden:
        completed(model, plain_detectors(hidden))  # checks their shapes
        if method != "particles" and model.controllers:
            raise ValueError('Observed adaptive detectors need `method="particles"`.')
    report = Report.of(observables, model.dimension, save_states)
    schedule = schedule_for(run.clock, save_every)
    matches, clicks = audit(model, hidden, run.clock, run.steppers[0].dtype)
    if unobserved is None and (matches if is_concrete(matches) else model.dissipators):
        raise ValueError(_CHOOSE)
    if throw and is_concrete(matches):
        enforce(None, matches)

    options: Any = {"solver": solver, "throw": False, "progress": progress}
    future: Any = retrofilter(model, record, final_effect=final_effect, **options)
    status = worst(future.status, matches)
    forbidden = (future.log_likelihood == -jnp.inf) & (status == 0)
    status = jnp.where(forbidden, jnp.int32(Status.IMPOSSIBLE_RECORD), status)
    if throw and is_concrete(status):
        enforce(None, status)
    effects = future.effects.reshape(run.count, *future.effects.shape[len(run.batch_shape) :])
    entropy = model.dimension == 2 if entropy is None else bool(entropy)
    task = Task(model, hidden, record, run, effects, schedule, entropy, solver, progress)

    members = None
    if hidden and isinstance(method, FokkerPlanck):
        moments, found, members = integrate_circle(task, method)
        fields = compiled(Report.exact)(report, moments)
    elif hidden and method == "particles":
        key = jax.random.key(0) if key is None else key
        fields, found = sample_true_states(task, report, clicks, key, particles, throw)
    else:
        moments, found = _finite_sum(task, particles, throw)
        fields = compiled(Report.exact)(report, moments)
    status = jnp.where(status > 0, status, jnp.reshape(found, run.batch_shape))
    fields = conclude(
        run.unflatten(fields) | {"log_likelihood": future.log_likelihood}, status, throw
    )
    return SmoothedQuantum(
        times=edge_times(run.clock, schedule), members=members, status=status, **fields
    )


def _finite_sum(task: Task, members: Any, throw: bool) -> tuple[Moments, Array]:
    if not task.unobserved:  # the true state is the filtered one
        states, status = filtered_states(task, task.model)
        return compiled(_known)(states, task.entropy), status
    if any(isinstance(each, Adaptive) for each in task.unobserved):
        return ensembles.sum_over_controllers(task)
    if ensembles.stays_on_levels(task.model, task.unobserved):
        return ensembles.sum_over_levels(task)
    return sum_over_resets(task, members, throw)


def _known(states: Array, entropy: bool) -> Moments:
    return jax.vmap(jax.vmap(lambda state: Moments.known(state, entropy)))(states).with_matrices()
