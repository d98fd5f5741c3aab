"""Setting up the tilted sampler, and reading estimates from its independent populations."""

import math
from typing import Any

import jax.numpy as jnp
import scipy.special
from jax import Array

from qhtjax.engine.estimates import Estimate, normal_reach
from qhtjax.engine.loop import Schedule, Steppers
from qhtjax.engine.noise import check_key
from qhtjax.engine.resampling import normalise
from qhtjax.engine.tilted.sampler import Sampler
from qhtjax.inference.preparation import plan_all, schedule_for
from qhtjax.models.edges import edge_status
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.interface import LIKELIHOODS, AbstractModel, Clock, check_testable
from qhtjax.status import python_integer, worst
from qhtjax.tracing import held

_MOST_SCATTER = 0.7  # of 32 populations, relative to their mean: beyond it their tail is unseen


def default_spacing(bins: int) -> int:
    """An even spacing that divides `bins` if there is one, since those run fastest."""
    spacings = [bins // parts for parts in range(20, 41) if bins % parts == 0]
    return min(spacings, key=lambda spacing: spacing % 2, default=max(1, bins // 40 * 2))


def is_exact(h0: Any, h1: Any, caller: str, *sampling: Any) -> bool:
    """Whether a call with these `key`, `dt` and `trajectories` needs no sampling."""
    check_testable(h0, h1)
    given = [each is not None for each in sampling]
    if all(given):
        return False
    if any(given) or not all(isinstance(model, GaussianModel) for model in (h0, h1)):
        raise ValueError(
            f"`{caller}` needs all of `key`, `dt` and `trajectories`. Only a pair of "
            "`qht.GaussianModel`s may have none, and then the result is exact."
        )
    return True


def sampler_of(
    model: AbstractModel, steppers: Steppers, schedule: Schedule, count: int, progress: bool
) -> Sampler:
    """A sampler with `count` trajectories for each hypothesis, one of which is `model`."""
    return Sampler(steppers, schedule.edges, 2 * count, model.alternatives > 0, progress)


def plan_sampler(
    h0: AbstractModel,
    h1: AbstractModel,
    *,
    key: Any,
    dt: Any,
    duration: float,
    trajectories: Any,
    solver: Any,
    throw: bool,
    progress: bool,
) -> tuple[Sampler, Any]:
    """A sampler, and the `Status` of its plans."""
    check_key(key)
    count, clock = python_integer(trajectories, "trajectories"), Clock.covering(duration, dt)
    schedule = schedule_for(clock, default_spacing(int(clock.bins)))
    steppers, status = plan_all(
        [h0, h1], clock, solver=solver, throw=throw, draws=True, purpose=LIKELIHOODS
    )
    status = worst(status, edge_status((h0, h1), clock))
    return sampler_of(h0, steppers, schedule, count, progress), status


def log_mean(logs: Array) -> tuple[Array, Array]:
    """The log of the mean of estimates along a first axis, and each one's relative deviation."""
    weights, total = normalise(jnp.moveaxis(logs, 0, -1))
    deviations = jnp.moveaxis(weights, -1, 0) * len(logs) - 1
    return total - math.log(len(logs)), jnp.where(total[None] == -jnp.inf, 0, deviations)


def standard_error(deviations: Array) -> Array:
    """Of a mean over populations, given their `deviations` from it."""
    return jnp.sqrt((held(deviations) ** 2).sum(0) / math.perm(len(deviations), 2))


def is_trusted(deviations: Array) -> Array:
    """Whether relative `deviations` are small enough for their scatter to be a true error bar."""
    count = len(deviations)
    return standard_error(deviations) * math.sqrt(count) <= _MOST_SCATTER * (count / 32) ** 0.25


def with_interval(
    value: Array, deviations: Array, confidence: float, step_error: Any = 0.0
) -> Estimate:
    """Student's interval around an exponent, widened by the solver's relative `step_error`."""
    sampled, solved = standard_error(deviations), share_of(value, step_error)
    student = float(scipy.special.stdtrit(len(deviations) - 1, (1 + confidence) / 2))
    reach = jnp.hypot(student * sampled, normal_reach(confidence) * solved)
    return Estimate(value, jnp.hypot(sampled, solved), value - reach, value + reach)


def share_of(exponent: Array, step_error: Any) -> Array:
    """The solver's part in the standard error of `exponent`."""
    return step_error * jnp.where(jnp.isfinite(exponent), abs(held(exponent)), 0)
