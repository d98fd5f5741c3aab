"""A hypothesis that leaves open which of several models holds."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.interface import (
    AbstractModel,
    AbstractStepper,
    Clock,
    check_models,
    controllers_status,
)
from qhtjax.models.mixture.stepper import Memory, MixtureStepper
from qhtjax.solvers.generator import above_zero
from qhtjax.status import Status, enforce, flag, python_integer, worst
from qhtjax.tracing import array_module, as_inexact, is_concrete

MOST_MODELS = 4096

_NO_DERIVATIVE = (
    "A mixture keeps the logs of its `weights`, so it has no derivative where one is 0. Keep them "
    "above 0, or out of what is differentiated."
)


class MixtureModel(AbstractModel):
    """A composite hypothesis: one of `models` holds throughout, with the prior `weights`.

    Its likelihood is the weighted mean of theirs, and its state is the posterior probability of
    each. `observables` are those of the models, averaged over that posterior.

    Args:
        models: Of any kinds, with the same channels.
        weights: Probabilities that sum to 1, equal by default.
        parameters: Each model's parameters along a first axis, for `parameter_moments`.

    >>> import qhtjax as qht
    >>> def source(rate):
    ...     return qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[rate])
    >>> unknown = MixtureModel.over(source, [1.0, 2.0])
    >>> posterior = qht.filter(unknown, qht.Record(dt=0.5, counts=[1, 2])).final_state
    >>> print(f"{posterior[1]:.4f}")  # 8/(8 + e)
    0.7464
    """

    models: tuple[AbstractModel, ...]
    weights: Array
    parameters: Any

    def __init__(
        self, models: Sequence[AbstractModel], *, weights: Any = None, parameters: Any = None
    ) -> None:
        if not isinstance(models, Sequence):
            raise ValueError("`models` must be a list of models.")
        self.models, count = tuple(models), _check_count(len(models))
        self.weights = as_inexact(
            np.full(count, 1 / count) if weights is None else weights, "`weights`"
        )
        self.parameters = None if parameters is None else as_inexact(parameters, "`parameters`")

    def __check_init__(self) -> None:
        check_models(*self.models)
        count = len(self.models)
        if self.weights.shape != (count,) or jnp.iscomplexobj(self.weights):
            raise ValueError(f"`weights` must hold {count} probabilities, one for each model.")
        if self.parameters is not None and self.parameters.shape[:1] != (count,):
            raise ValueError(f"`parameters` must have a first axis over the {count} models.")
        if len({model.channel_kinds for model in self.models}) > 1:
            raise ValueError("The `models` of a mixture must list their detectors in one order.")
        if is_concrete(status := self.status()):
            enforce(None, status)

    @classmethod
    def over(
        cls, build: Callable[[Any], AbstractModel], parameters: Any, *, weights: Any = None
    ) -> "MixtureModel":
        """The mixture of `build(p)` for each number or row p of `parameters`."""
        parameters = as_inexact(parameters, "`parameters`")
        _check_count(len(parameters) if parameters.ndim else 0)
        return cls([build(each) for each in parameters], weights=weights, parameters=parameters)

    @classmethod
    def from_prior(
        cls, build: Callable[[Any], AbstractModel], prior: Any, *, points: int = 16
    ) -> "MixtureModel":
        """`over` the Gauss-Legendre quantiles of a continuous `prior` from `scipy.stats`."""
        if not callable(getattr(prior, "ppf", None)):
            raise ValueError("`prior` must have a `ppf`, as `scipy.stats.uniform(1, 2)` has.")
        count = _check_count(python_integer(points, "points"))
        nodes, weights = np.polynomial.legendre.leggauss(count)
        return cls.over(build, prior.ppf((nodes + 1) / 2), weights=weights / 2)

    def parameter_moments(self, posterior: Any) -> tuple[Array, Array]:
        """The mean and the standard deviation of each parameter, for states `(..., models)`."""
        if self.parameters is None:
            raise ValueError("This mixture has no `parameters`. Build it with `MixtureModel.over`.")
        posterior = jnp.asarray(posterior)
        if posterior.shape[-1:] != self.weights.shape:
            raise ValueError("`posterior` must have a last axis over the models, as states have.")
        values = jnp.asarray(self.parameters, jnp.result_type(posterior))
        axis = posterior.ndim - 1
        weights = posterior.reshape(posterior.shape + (1,) * (values.ndim - 1))
        values = values.reshape((1,) * axis + values.shape)
        mean = (weights * values).sum(axis, keepdims=True)
        return mean.squeeze(axis), jnp.sqrt((weights * (values - mean) ** 2).sum(axis))

    def status(self) -> Any:
        """Whether the weights are a distribution, and the models share their controllers."""
        weights = array_module(self.weights).asarray(self.weights)
        valid = (weights >= 0).all() & (abs(weights.sum() - 1) < 1e-5)
        return worst(flag(Status.BAD_PROBABILITY, ~valid), controllers_status(*self.models))

    @property
    def channel_kinds(self) -> tuple[str, ...]:
        return self.models[0].channel_kinds

    @property
    def alternatives(self) -> int:
        return self.models[0].alternatives

    @property
    def controllers(self) -> tuple:
        return self.models[0].controllers

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(model.dtype for model in self.models))

    def initial_state(self) -> Array:
        return jnp.asarray(self.weights / self.weights.sum(), self.dtype)

    def initial_memory(self) -> Memory:
        parts = tuple(model.initial_memory() for model in self.models)
        return Memory(parts, jnp.log(self.initial_state()))

    def resumed(self, memory: Memory) -> "MixtureModel":
        pairs = zip(self.models, memory.parts, strict=True)
        return eqx.tree_at(lambda x: x.models, self, tuple(x.resumed(part) for x, part in pairs))

    def plan(
        self, clock: Clock, *, solver: Any, dtype: Any, max_counts: int | None, draws: bool
    ) -> AbstractStepper:
        options = {"solver": solver, "dtype": dtype, "draws": draws}
        parts = [model.plan(clock, max_counts=max_counts, **options) for model in self.models]
        most = max(part.max_counts for part in parts)
        parts = [
            part if part.max_counts == most else model.plan(clock, max_counts=most, **options)
            for model, part in zip(self.models, parts, strict=True)
        ]
        weights = above_zero(self.weights / self.weights.sum(), _NO_DERIVATIVE).astype(dtype)
        return MixtureStepper.of(parts, weights, self.status(), draws)


def _check_count(count: int) -> int:
    if not 1 <= count <= MOST_MODELS:
        raise ValueError(f"A mixture needs a list of 1 to {MOST_MODELS:,} models, not {count:,}.")
    return count
