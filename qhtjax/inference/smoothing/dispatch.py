"""One entry point for the smoothers of all kinds of model."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from qhtjax.inference.smoothing.classical import smooth_hidden
from qhtjax.inference.smoothing.gaussian import smooth_gaussian
from qhtjax.inference.smoothing.result import Smoothed
from qhtjax.inference.unobserved.result import SmoothedQuantum
from qhtjax.inference.unobserved.smoothing import smooth_quantum
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.interface import AbstractModel, check_models
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.records.record import Record


def smooth(
    model: AbstractModel,
    record: Record,
    *,
    unobserved: Sequence[Any] | None = None,
    final_effect: Any = None,
    key: Array | None = None,
    particles: int | None = None,
    method: Any = None,
    entropy: bool | None = None,
    observables: Sequence[Any] | None = None,
    save_every: int | None = 1,
    save_states: bool = True,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> Smoothed | SmoothedQuantum:
    """The best estimate of the state at each time, given the record before and after it.

    For a classical model it is Bayes's rule, and for a hybrid one it is that of the hidden process.
    For a quantum model it is the mean of the true state, which is the state given also what the
    `unobserved` detectors saw. The last six options are those of `filter`.

    Args:
        unobserved: Detectors that make up exactly what a quantum model loses: its `dissipators`,
            and the share 1 - η of each detector. A lossy model needs them.
        final_effect: What was found at the end, as in `retrofilter`.
        key: For a `QuantumModel`, the noise of the true states that are sampled.
        particles: How many of those to sample.
        method: For a `QuantumModel`, "particles" by default, "ensemble" or a `FokkerPlanck`.
        entropy: For a `QuantumModel`, whether to find the mean entropy of the true states.

    >>> import qhtjax as qht
    >>> constant = qht.GaussianModel(
    ...     dynamics=0, process_noise=0, observation=1, initial_mean=0, initial_covariance=1
    ... )
    >>> result = qht.smooth(constant, qht.Record(dt=1, increments=[1, 2]))
    >>> print(*(f"{mean:.3f}" for mean in result.means[:, 0]))  # 3/(1 + 2) at all times
    1.000 1.000 1.000
    """
    check_models(model)
    options: dict[str, Any] = {
        "final_effect": final_effect,
        "observables": observables,
        "save_every": save_every,
        "save_states": save_states,
        "solver": solver,
        "throw": throw,
        "progress": progress,
    }
    if isinstance(model, QuantumModel):
        sampling: dict[str, Any] = {"key": key, "particles": particles, "entropy": entropy}
        method = "particles" if method is None else method
        return smooth_quantum(
            model, record, unobserved=unobserved, method=method, **sampling, **options
        )
    if method is not None or entropy:
        raise ValueError("`method` and `entropy` are only for a `QuantumModel`.")
    if isinstance(model, GaussianModel):
        return smooth_gaussian(model, record, unobserved=unobserved, **options)
    if model.hidden_points is None:
        raise ValueError(
            f"There is no smoothed state for a `{type(model).__name__}`, because it would depend "
            "on how what is lost is measured. For an ideal detector, use "
            "`qht.past_probabilities` or `qht.weak_values`."
        )
    if unobserved is not None:
        raise ValueError(
            "Leave out `unobserved`: the hidden process is classical, so its smoothed state does "
            "not depend on what others measure."
        )
    return smooth_hidden(model, record, **options)
