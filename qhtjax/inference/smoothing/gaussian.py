"""Smoothing a Gaussian model, classical or quantum."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.batch import Wanted
from qhtjax.engine.loop import Schedule
from qhtjax.inference import gaussian_effects
from qhtjax.inference.preparation import edge_times, plan_all, schedule_for
from qhtjax.inference.replay import Run, plan_run
from qhtjax.inference.smoothing.result import Smoothed
from qhtjax.models.detectors import AbstractDetector
from qhtjax.models.gaussian.effects import GaussianEffect, condition
from qhtjax.models.gaussian.kalman_bucy import GaussianState
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.gaussian.stepper import Readout, World
from qhtjax.models.gaussian.unobserved import fully_watched
from qhtjax.models.interface import AbstractStepper
from qhtjax.records.record import Record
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
    readout = None if observables is None or not len(observables) else stepper.readout(observables)
    final, valid = gaussian_effects.check_effect(final_effect, run, stepper.world.scales, throw)
    true, watched = _true_covariances(model, unobserved, run, schedule, solver, throw)
    states, total, status = smoothed_states(run, schedule, final, true, progress)
    status = worst(run.status, valid, watched, run.unflatten(status))
    values = states if save_states else None, compiled(_read)(readout, states), states.mean, total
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
    """The states, log-likelihoods and statuses of a flat batch."""
    world = run.steppers[0].world  # type: ignore[attr-defined]
    filtered = run.forward(schedule, Wanted(states=True), progress=progress)
    states = compiled(_smooth)(world, run.source, schedule, final, filtered.saved.states, true)
    total = compiled(gaussian_effects.total_log_likelihood)(
        filtered.final_state, filtered.log_likelihoods[0], final, world.scales
    )
    return states[0], total, worst(filtered.status, states[1])


def _smooth(
    world: World,
    source: Any,
    schedule: Schedule,
    final: GaussianEffect,
    filtered: GaussianState,
    true: Array | None,
) -> tuple[GaussianState, Array]:
    scales = world.scales
    across, down = scales[None], scales[:, None]
    effects = gaussian_effects.run_backward(world, source, schedule, final)[0]
    known = jnp.zeros_like(effects.precision)
    if true is not None:
        known = known.at[:, : true.shape[1], : true.shape[1]].set(true)

    def at_edge(state: GaussianState, effect: GaussianEffect, known: Array) -> GaussianState:
        scaled = gaussian_effects.in_units(state, scales)
        mean, covariance = condition(scaled, effect, known / down / across)
        covariances = jnp.broadcast_to(covariance * down * across, state.covariance.shape)
        return GaussianState(mean * across, covariances)

    states = jax.vmap(at_edge, (1, 0, 0), 1)(filtered, effects, known)
    return states, flag(Status.DIVERGED, ~jnp.isfinite(states.mean).all((1, 2)))


def _read(readout: Readout | None, states: GaussianState) -> Array | None:
    return None if readout is None else jax.vmap(readout.of)(states)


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
    if not hasattr(stepper, "covariances"):
        raise ValueError("Quantum smoothing of a Gaussian model needs the default `solver`.")
    edges = schedule.edges.astype(np.int32)
    return compiled(_covariances)(stepper, edges).astype(dtype), worst(status, planned)


def _covariances(stepper: AbstractStepper, edges: Array) -> Array:
    return jax.vmap(lambda edge: stepper.expose(stepper.start(1), edge).covariance[0])(edges)
