"""Smoothing a Gaussian model, classical or quantum."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.batch import Recorded, Wanted, check_size
from qhtjax.engine.loop import Schedule
from qhtjax.inference import gaussian_effects
from qhtjax.inference.preparation import edge_times, plan_all, schedule_for
from qhtjax.inference.replay import Run, plan_run
from qhtjax.inference.reports import readout_of
from qhtjax.inference.smoothing.result import Smoothed
from qhtjax.models.detectors import AbstractDetector
from qhtjax.models.gaussian.effects import GaussianEffect, condition
from qhtjax.models.gaussian.kalman_bucy import GaussianState
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.gaussian.stepper import KalmanStepper, Readout, State
from qhtjax.models.gaussian.unobserved import fully_watched
from qhtjax.models.interface import AbstractStepper
from qhtjax.records.record import Record
from qhtjax.solvers import rows
from qhtjax.status import Status, conclude, flag, worst
from qhtjax.tracing import compiled, is_concrete

_CHOOSE = (
    "This quantum model loses information, and its smoothed state depends on how that is measured. "
    "Pass `unobserved=[...]`: homodyne or heterodyne detectors on its `dissipators` and on the "
    "share 1 - η of each of its detectors. To smooth its Wigner function as a classical process, "
    "pass `model.as_classical()`: that is right for an attached process, but may give the modes "
    "a covariance that no quantum state has."
)


def smooth_gaussian(
    model: GaussianModel,
    record: Record,
    *,
    unobserved: Any,
    final_effect: Any,
    observables: Sequence[Any] | None,
    save_every: int | None,
    save_states: bool,
    solver: Any,
    throw: bool,
    progress: bool,
) -> Smoothed:
    run = plan_run([model], record, solver=solver, throw=throw)
    stepper: Any = run.steppers[0]
    schedule = schedule_for(run.clock, save_every)
    readout = readout_of(stepper, observables)
    final, valid = gaussian_effects.check_effect(final_effect, run, stepper.world.scales, throw)
    true, watched = _true_covariances(model, unobserved, run, schedule, solver, throw)
    check_size(run.count * len(schedule.edges) * stepper.state_size * save_states)
    states, total, status = smoothed_states(run, schedule, final, true, progress)
    status = worst(run.status, valid, watched, run.unflatten(status))
    values = *compiled(_report)(states, readout, save_states), states.mean, total
    states, expectations, means, total = conclude(run.unflatten(values), status, throw)
    return Smoothed(
        times=edge_times(run.clock, schedule),
        states=states,
        expectations=expectations,
        means=means,
        log_likelihood=total,
        status=status,
    )


def smoothed_states(
    run: Run, schedule: Schedule, final: GaussianEffect, true: Array | None, progress: bool
) -> tuple[GaussianState, Array, Array]:
    """The states, log-likelihoods and statuses of a flat batch, which shares its covariances."""
    stepper = run.steppers[0]
    if not isinstance(stepper, KalmanStepper):
        raise ValueError("The past of a Gaussian model needs the default `solver`, which is exact.")
    filtered = run.forward(schedule, Wanted(_Means(stepper.sizes[0])), progress=progress)
    means = filtered.saved.expectations
    states, status = compiled(_smooth)(stepper, run.source, schedule, final, means, true)
    total = compiled(gaussian_effects.total_log_likelihood)(
        filtered.final_state, filtered.log_likelihoods[0], final, stepper.world.scales
    )
    return states, total, worst(filtered.status, status)


class _Means(eqx.Module):
    """A readout of the means, in the stepper's units."""

    size: int = eqx.field(static=True)

    def __call__(self, stepper: KalmanStepper, state: State, edge: Array) -> Array:
        return rows.stack(state.mean).T


def _smooth(
    stepper: KalmanStepper,
    source: Recorded,
    schedule: Schedule,
    final: GaussianEffect,
    means: Array,
    true: Array | None,
) -> tuple[GaussianState, Array]:
    across, down = stepper.world.scales[None, None], stepper.world.scales[None, :, None]
    effects = gaussian_effects.run_backward(stepper.world, source, schedule, final)[0]
    filtered = GaussianState(
        means.swapaxes(0, 1), stepper.covariance_at(schedule.edges.astype(np.int32))
    )
    known = jnp.zeros_like(effects.precision)
    if true is not None:
        known = known.at[:, : true.shape[1], : true.shape[1]].set(true) / down / across
    means, covariances = jax.vmap(condition)(filtered, effects, known)
    states = GaussianState(means.swapaxes(0, 1) * across, covariances * down * across)
    return states, flag(Status.DIVERGED, ~jnp.isfinite(means).all((0, 2)))


def _report(states: GaussianState, readout: Readout | None, save_states: bool) -> tuple[Any, Any]:
    means, covariances = states
    each = GaussianState(means, jnp.broadcast_to(covariances, (len(means), *covariances.shape)))
    return each if save_states else None, None if readout is None else jax.vmap(readout.of)(each)


def _true_covariances(
    model: GaussianModel, unobserved: Any, run: Run, schedule: Schedule, solver: Any, throw: bool
) -> tuple[Array | None, Any]:
    """Those of the quantum modes given both records, at the saved edges, and their `Status`."""
    if not model.modes:
        if unobserved is not None:
            raise ValueError(
                "`unobserved` is for quantum systems. Leave it out, or build the model with "
                "`GaussianModel.from_quantum`."
            )
        return None, np.int32(Status.OK)
    detectors = [unobserved] if isinstance(unobserved, AbstractDetector) else list(unobserved or ())
    watched, status = fully_watched(model, detectors, run.clock)
    if throw and is_concrete(status) and status:
        raise ValueError(_CHOOSE if unobserved is None else Status.BAD_UNOBSERVED.message)
    dtype = run.steppers[0].dtype
    (stepper,), planned = plan_all([watched], run.clock, solver=solver, throw=throw, dtype=dtype)
    edges = schedule.edges.astype(np.int32)
    return compiled(_covariances)(stepper, edges).astype(dtype), worst(status, planned)


def _covariances(stepper: AbstractStepper, edges: Array) -> Array:
    return jax.vmap(lambda edge: stepper.expose(stepper.start(1), edge).covariance[0])(edges)
