"""How long a measurement must last for a given error."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from qhtjax.decision.errors import ErrorsOverTime, error_probabilities
from qhtjax.decision.inversion import exact_error_probabilities
from qhtjax.decision.likelihood_ratio import check_priors
from qhtjax.decision.limit.bound import quantum_limit
from qhtjax.decision.limit.finite import array_lengths
from qhtjax.decision.rules import bayes_threshold
from qhtjax.engine.estimates import Estimate, normal_reach
from qhtjax.engine.tuning import on_host
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.interface import AbstractModel, Clock, check_models
from qhtjax.models.mixture.model import MixtureModel
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.status import python_number

Curve = Callable[[float], float]

METHODS = "direct", "tilted", "exact", "quantum_limit"

_SAMPLED_TIMES = 256
_SCANS_A_DOUBLING = 16
_MOST_HALVINGS = 40


def measuring_time(
    h0: AbstractModel,
    h1: AbstractModel,
    *,
    error: float,
    duration: float,
    priors: Any = None,
    method: str = "direct",
    key: Any = None,
    dt: float | None = None,
    trajectories: int | None = None,
    confidence: float = 0.95,
    solver: Any = None,
    progress: bool = True,
) -> Estimate:
    """The time at which the Bayes error first falls to `error`, if that is within `duration`.

    This is a search, which JAX cannot trace.

    Args:
        method: "direct" and "tilted" are the samplers of `error_probabilities`, and need `key`,
            `dt` and `trajectories`. "exact" is for Gaussian models. "quantum_limit" gives the time
            that the best possible measurement would need.

    >>> import qhtjax as qht
    >>> atoms = qht.scenarios.rabi_frequency(omega0=0.0, omega1=4.0)
    >>> time = measuring_time(*atoms, error=0.1, duration=1, method="quantum_limit")
    >>> round(time.value.item(), 2)
    0.48
    """
    check_models(h0, h1)
    if method not in METHODS:
        raise ValueError(f"`method` must be one of {', '.join(METHODS)}, not {method!r}.")
    if not on_host(h0, h1, priors, key):
        raise ValueError("`measuring_time` is a search. Call it outside `jit`, `vmap` and `grad`.")
    target, duration = python_number(error, "error"), python_number(duration, "duration")
    threshold, priors = bayes_threshold(priors=priors), check_priors(priors, 2)[0]
    if target >= (guess := float(min(priors))):
        raise ValueError(f"`error` must be below {guess:g}, which a guess reaches unaided.")

    if method in ("direct", "tilted"):
        if key is None or dt is None or trajectories is None:
            raise ValueError(f'`method="{method}"` needs `key`, `dt` and `trajectories`.')
        errors = error_probabilities(
            h0,
            h1,
            key=key,
            dt=dt,
            duration=duration,
            trajectories=trajectories,
            log_threshold=threshold,
            sampler=method,
            confidence=confidence,
            save_every=-(-int(Clock.covering(duration, dt).bins) // _SAMPLED_TIMES),
            solver=solver,
            progress=progress,
        )
        return _crossing(jax.device_get(errors.over_time), target, guess, confidence)

    @functools.cache
    def error_at(time: float) -> float:
        if method == "quantum_limit":
            return float(quantum_limit(h0, h1, duration=time, priors=priors).bayes_error)
        exact = exact_error_probabilities(h0, h1, duration=time, log_threshold=threshold)  # type: ignore[arg-type]
        return float(exact.bayes_error.value)

    if _has_bins(h0) or _has_bins(h1):
        raise ValueError(
            f'`method="{method}"` varies the duration freely, so it takes neither discrete steps '
            "nor arrays over bins. Give functions of time, or use a sampler."
        )
    around = (_bracket if method == "exact" else _first_bracket)(error_at, target, duration)
    time = jnp.asarray(_root(error_at, target, *around))
    return Estimate(time, jnp.zeros_like(time), time, time)


def _has_bins(model: AbstractModel) -> bool:
    if isinstance(model, MixtureModel):
        return any(map(_has_bins, model.models))
    if isinstance(model, GaussianModel):
        return bool(model.system.array_lengths)
    return bool(array_lengths(model) if isinstance(model, QuantumModel) else model.alternatives)


def _too_short(reached: Any) -> ValueError:
    return ValueError(
        f"The error is still {reached:.3g} at the end of `duration`. Give a longer one, or a "
        "larger `error` if the hypotheses stop differing."
    )


def _bracket(error_at: Curve, target: float, duration: float) -> tuple[float, float]:
    """Two times around the root of an error that never rises."""
    if (reached := error_at(duration)) > target:
        raise _too_short(reached)
    for high in duration / 2.0 ** np.arange(_MOST_HALVINGS):
        if error_at(high / 2) > target:
            return high / 2, high
    return 0.0, 0.0


def _first_bracket(error_at: Curve, target: float, duration: float) -> tuple[float, float]:
    """The same for the first root of the quantum limit, which dips as an overlap turns over."""
    start = duration / 2.0**_MOST_HALVINGS
    initial = error_at(start)
    if initial <= target:
        return 0.0, 0.0
    while 4 * start <= duration and error_at(4 * start) > max(target, 0.9 * initial):
        start *= 2
    times = np.geomspace(start, duration, round(_SCANS_A_DOUBLING * math.log2(duration / start)))
    for earlier, last, time in zip([start, *times], times, times[1:], strict=False):
        if error_at(time) <= target:
            return last, time
        if error_at(last) < (1 - 1e-6) * min(error_at(earlier), error_at(time)):
            dip = scipy.optimize.minimize_scalar(error_at, (earlier, last, time), method="golden")
            if dip.fun <= target:
                return earlier, dip.x
    raise _too_short(error_at(duration))


def _root(error_at: Curve, target: float, low: float, high: float) -> float:
    def excess(share: float) -> float:
        return math.log(max(error_at(share * high) / target, 1e-300))

    return high and high * scipy.optimize.brentq(excess, low / high, 1, xtol=1e-10)


def _crossing(history: ErrorsOverTime, target: float, guess: float, confidence: float) -> Estimate:
    """The interval runs from the last time known to be too short to the first known to suffice."""
    times, errors = history.times, history.bayes_error
    if errors.low[-1] > target:
        raise _too_short(errors.value[-1])
    values = np.concatenate([[guess], errors.value[1:]])
    if not (errors.high <= target).any() or not (values <= target).any():
        raise ValueError(
            f"The error is not known to fall below {target:g}: its interval ends at "
            f"{np.nanmin(errors.high):.2g}. Use more `trajectories`, a longer `duration`, or "
            '`method="tilted"`.'
        )
    after = int((values <= target).argmax())
    before = int(np.flatnonzero(values[:after] > target)[-1])
    share = 1.0
    if values[after] > 0:
        share = math.log(values[before] / target) / math.log(values[before] / values[after])
    value = times[before] + share * (times[after] - times[before])
    low = times[:after][errors.low[:after] > target].max(initial=0)
    high = max(times[(errors.high <= target).argmax()], times[after])
    error = (high - low) / (2 * normal_reach(confidence))
    return Estimate(*(jnp.asarray(x, errors.value.dtype) for x in (value, error, low, high)))
