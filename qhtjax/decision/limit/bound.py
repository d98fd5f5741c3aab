"""The least error that any measurement of the system and its field could reach."""

import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.decision.likelihood_ratio import check_priors
from qhtjax.decision.limit.finite import discrete_overlap, quantum_overlap
from qhtjax.decision.limit.gaussian import gaussian_overlap
from qhtjax.inference.linear import Precision, best_precision
from qhtjax.models.discrete.model import DiscreteModel
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.interface import AbstractModel, check_models
from qhtjax.models.mixture.model import MixtureModel
from qhtjax.models.modulated import lift_functions
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.status import Status, conclude, python_number, worst
from qhtjax.tracing import compiled

_OVERLAPS: dict[type, Callable[..., tuple[Array, Any]]] = {
    QuantumModel: quantum_overlap,
    GaussianModel: gaussian_overlap,
    DiscreteModel: discrete_overlap,
}


class QuantumLimit(eqx.Module):
    """The result of `quantum_limit`.

    Attributes:
        bayes_error: No measurement errs less often.
        exponent: `-ln F`, which no measurement's Chernoff exponent exceeds. It does not underflow.
        fidelity: F, the squared overlap of the two states of the system and its field.
    """

    bayes_error: Array
    exponent: Array
    fidelity: Array
    status: Array


def quantum_limit(
    h0: AbstractModel,
    h1: AbstractModel,
    *,
    duration: float,
    priors: Any = (0.5, 0.5),
    throw: bool = True,
) -> QuantumLimit:
    """Helstrom's error `2π₀π₁F/(1 + √(1 - 4π₀π₁F))` for the system and all that it has emitted.

    Channels pair by position, `detectors` first and then `dissipators`. Mixed initial states get
    the purifications that overlap most at the end, which give the tightest bound. Arrays over bins
    are taken as equal bins over `duration`, which for a `DiscreteModel` counts steps. Gaussian
    models may differ only in the forces on their modes, and in their initial means.

    >>> import qhtjax as qht
    >>> atoms = qht.scenarios.rabi_frequency(omega0=0.0, omega1=4.0)
    >>> round(quantum_limit(*atoms, duration=1).bayes_error.item(), 6)
    0.012602
    """
    check_models(h0, h1)
    duration = python_number(duration, "duration")
    priors, valid = check_priors(priors, 2)
    pair = _lifted(h0), _lifted(h1)
    with best_precision(pair, pair, priors) as precision:
        log, status = _log_overlap(_lifted(h0), _lifted(h1), duration, precision, throw)
        status = worst(status, valid)
        values = conclude(compiled(_helstrom)(log, priors), status, throw)
        return QuantumLimit(*precision.finish(values, Status.OK.value), status)  # type: ignore[call-arg]


def _lifted(model: Any) -> Any:
    if isinstance(model, MixtureModel):
        return eqx.tree_at(lambda x: x.models, model, tuple(map(_lifted, model.models)))
    if type(model) not in _OVERLAPS:
        raise ValueError(
            f"A {type(model).__name__} does not say what its quantum state and field are, so it "
            "has no quantum limit. Write it as a `qht.QuantumModel`."
        )
    return lift_functions(model)


def _log_overlap(
    h0: Any, h1: Any, duration: float, precision: Precision, throw: bool
) -> tuple[Array, Any]:
    """For mixtures, the mean overlap of their parts, since telling which part holds only helps."""
    if isinstance(h0, MixtureModel) or isinstance(h1, MixtureModel):
        both = [x if isinstance(x, MixtureModel) else MixtureModel([x]) for x in (h0, h1)]
        pairs = itertools.product(both[0].models, both[1].models)
        logs, found = zip(
            *(_log_overlap(*x, duration, precision, throw) for x in pairs), strict=True
        )
        first, second = (jnp.asarray(x.weights, precision.working) for x in both)
        weights = jnp.outer(first, second).ravel()
        mean = jax.nn.logsumexp(jnp.stack(logs), b=weights / weights.sum())
        return mean, worst(*found, *(x.status() for x in both))
    if type(h0) is not type(h1):
        raise ValueError(
            f"The quantum limit needs two models of one kind, not a {type(h0).__name__} and a "
            f"{type(h1).__name__}."
        )
    return _OVERLAPS[type(h0)](h0, h1, duration, precision, throw)


def _helstrom(log_overlap: Array, priors: Array) -> tuple[Array, Array, Array]:
    first, second = priors.astype(log_overlap.dtype)
    exponent = jnp.where(log_overlap >= 0, 0, -2 * log_overlap)
    fidelity = jnp.exp(-exponent)
    gap = (first - second) ** 2 - 4 * first * second * jnp.expm1(-exponent)  # 1 - 4π₀π₁F
    return 2 * first * second * fidelity / (1 + jnp.sqrt(gap)), exponent, fidelity
