"""The measurement that best tells two hypotheses apart."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from qhtjax.decision.chernoff import chernoff
from qhtjax.decision.errors import error_probabilities, is_zero
from qhtjax.decision.inversion import exact_error_probabilities
from qhtjax.decision.weighted import is_exact
from qhtjax.design.descent import Descent, Optimum
from qhtjax.engine.estimates import Estimate, normal_estimate
from qhtjax.models.quantum.zeros import with_known_zeros
from qhtjax.status import python_integer

OBJECTIVES = "bayes_error", "chernoff_exponent", "chernoff_rate"
_FINAL_SHARE = 32  # times the trajectories of a step


def design_measurement(
    build: Callable[[Any], Any],
    start: Any,
    *,
    duration: float,
    objective: str = "bayes_error",
    key: Array | None = None,
    dt: float | None = None,
    trajectories: int | None = None,
    final_trajectories: int | None = None,
    log_threshold: float = 0.0,
    sampler: str = "direct",
    solver: Any = None,
    bounds: Any = None,
    optimiser: Any = None,
    steps: int = 200,
    progress: bool = True,
) -> Optimum:
    """Tune phases, drives, local oscillators or controllers, from `start` to a local optimum.

    With `key`, `dt` and `trajectories`, every step samples new records of any two models. Without
    them the objective is exact, for two Gaussian models. `start`, `bounds`, `optimiser` and `steps`
    are those of `optimise`.

    Args:
        build: Gives `(h0, h1)` from the parameters. JAX must be able to trace it.
        objective: "bayes_error" is minimised, with the `log_threshold` and `sampler` of
            `error_probabilities`. "chernoff_exponent" and "chernoff_rate" are maximised.
        final_trajectories: For the reported value; by default 32 times `trajectories`.

    docs/design.md has examples.
    """
    if objective not in OBJECTIVES:
        raise ValueError(
            f"`objective` must be one of {', '.join(OBJECTIVES)}, not {objective!r}. For a "
            "function of your own, use `qht.optimise`."
        )
    is_error = objective == "bayes_error"
    if not is_error and (sampler != "direct" or not is_zero(log_threshold)):
        raise ValueError('`log_threshold` and `sampler` apply only to `objective="bayes_error"`.')

    def measure(parameters: Any, key: Array | None, count: Any, show: bool) -> Estimate:
        pair = _pair(with_known_zeros(build, parameters))
        options: dict[str, Any] = {"duration": duration, "log_threshold": log_threshold}
        if not (exact := is_exact(*pair, "design_measurement", key, dt, count)):
            options |= {"key": key, "dt": dt, "trajectories": count}
            options |= {"solver": solver, "progress": show}
        if not is_error:
            return _exponent(chernoff(*pair, **options), objective)
        if exact:
            return exact_error_probabilities(*pair, **options).bayes_error
        return error_probabilities(*pair, sampler=sampler, **options).bayes_error

    def score(parameters: Any, key: Array | None) -> tuple[Array, Array]:
        value = measure(parameters, key, trajectories, False).value
        # These values are never 0 by chance, and may move by many powers of ten.
        level = jnp.log(value) if key is None or sampler == "tilted" else value
        return value, level if is_error else -level

    final = _final_count(trajectories, final_trajectories)
    descent = Descent(score, start, bounds, optimiser, steps)

    def evaluate(point: Any, fresh: Array | None) -> Estimate:
        return measure(descent.coordinates.parameters(point), fresh, final, progress)

    return descent.run(key, evaluate, progress)


def _pair(models: Any) -> tuple[Any, Any]:
    if not isinstance(models, Sequence) or len(models) != 2:
        raise ValueError("`build` must return the two hypotheses, `(h0, h1)`.")
    return models[0], models[1]


def _final_count(trajectories: Any, final: Any) -> int | None:
    if final is not None:
        return python_integer(final, "final_trajectories")
    if trajectories is None:
        return None
    return _FINAL_SHARE * python_integer(trajectories, "trajectories")


def _exponent(bounds: Any, objective: str) -> Estimate:
    name = objective.removeprefix("chernoff_")
    value, error = getattr(bounds, name), getattr(bounds, f"{name}_error")
    if value is None:
        raise ValueError('Models that depend on time have no rate: use "chernoff_exponent".')
    return normal_estimate(value, error, 0.95)
