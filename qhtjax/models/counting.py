"""A model as time tags need it: a constant linear process that only counters watch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.sparse import dense
from qhtjax.models.classical.functions import as_observables as chain_observables
from qhtjax.models.classical.guard import CUTOFF_WEIGHT
from qhtjax.models.classical.markov import MarkovModel
from qhtjax.models.interface import AbstractModel, Clock
from qhtjax.models.mixture.model import MixtureModel
from qhtjax.models.quantum import equation as quantum
from qhtjax.models.quantum import truncation
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.models.quantum.stepper import Readout, are_hermitian, as_observables
from qhtjax.solvers.clicks.flow import ClickFlow
from qhtjax.solvers.coordinates import functional, to_coordinates, to_matrix
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, compiled, complex_dtype, is_concrete, run_once

MOST_LEVELS = 16
MOST_STATES = MOST_LEVELS**2


class Counting(NamedTuple):
    """A quantum or Markov model, in real coordinates.

    Attributes:
        watched: The functional that tells how much weight reaches a cut in the space, or `None`.
    """

    model: QuantumModel | MarkovModel
    flow: ClickFlow
    watched: Any
    status: Any

    @classmethod
    def of(cls, model: Any, dtype: np.dtype, duration: float) -> "Counting":
        if isinstance(model, MarkovModel):
            process = model.process().astype(dtype)
            xp, rates = array_module(process), process.emission.means.T
            clicks = rates[:, None] * xp.eye(process.nodes, dtype=dtype)[None]
            jumps = process.motion.rates  # type: ignore[attr-defined]
            silent = jumps.T - xp.diag(jumps.sum(1) + rates.sum(0))
            flow = ClickFlow(silent, clicks, xp.ones(process.nodes, dtype), process.initial)
            cutoff = None if process.cutoff is None else process.cutoff.astype(dtype)
            return cls(model, flow, cutoff, process.status)
        flow, status = run_once(_quantum_flow, model._equation, model.initial, dtype)
        leaks = truncation.leak_rates(model._equation, Clock(duration, 1), dtype, model.truncated)
        watched = None if leaks is None else functional(array_module(leaks).diag(leaks))
        return cls(model, flow, watched, worst(status, quantum.state_status(model.initial)))

    def states(self, coordinates: Any) -> Any:
        """`(..., size)` coordinates as users write states."""
        is_chain = isinstance(self.model, MarkovModel)
        return coordinates if is_chain else compiled(to_matrix)(coordinates)

    def expectations(self, coordinates: Any, observables: Sequence[Any]) -> Any:
        model, dtype = self.model, coordinates.dtype
        if isinstance(model, MarkovModel):
            return apply(chain_observables(observables, model.points, model.shape), coordinates)
        matrices = list(map(dense, as_observables(observables, model.dimension)))
        real = are_hermitian(matrices)
        readout = Readout.of(array_module(matrices).asarray(matrices, complex_dtype(dtype)), real)
        means = apply(readout.real.entries, coordinates)
        if readout.imaginary is None:
            return means
        return jax.lax.complex(means, apply(readout.imaginary.entries, coordinates))

    def truncation_status(self, coordinates: Any, shares: Any) -> Any:
        """From `(members, times, size)` states, each of which lasts for a share of the record."""
        weights = apply(self.watched[None], coordinates)[..., 0]
        if isinstance(self.model, MarkovModel):
            return flag(Status.TRUNCATED_CHAIN, weights.max(-1) > CUTOFF_WEIGHT)
        rounding = float(jnp.finfo(weights.dtype).eps) * self.watched.max()
        leaks = (weights - rounding).clip(0) * shares.astype(weights.dtype)[None]
        return truncation.status(leaks.sum(-1))


def apply(functionals: Any, coordinates: Any) -> Any:
    """`(n, size)` functionals on `(..., size)` coordinates."""
    if is_concrete(functionals, coordinates):
        return np.asarray(coordinates) @ np.asarray(functionals, coordinates.dtype).T
    return jnp.matmul(coordinates, functionals.astype(coordinates.dtype).T, precision="highest")


def _quantum_flow(equation: Any, initial: Array, dtype: np.dtype) -> tuple[ClickFlow, Array]:
    generator = equation.generator(0.0, dtype)
    flow = ClickFlow(
        generator.flow(clicks=False).matrix,
        jnp.stack([click.matrix for click in generator.clicks]),
        jnp.eye(equation.dimension, dtype=dtype).ravel(),
        to_coordinates(quantum.as_density_matrix(initial)).astype(dtype),
    )
    return flow, quantum.generator_status(generator)


def obstacle(model: AbstractModel) -> str | None:
    """Why `model` has no click-to-click form, to follow the words "this one"."""
    if isinstance(model, MixtureModel):
        return next(filter(None, map(obstacle, model.models)), None)
    if model.channels[0]:
        return "has currents"
    if not isinstance(model, QuantumModel | MarkovModel):
        return f"is a {type(model).__name__}"
    if not model.channels[1]:
        return "has no counter"
    if isinstance(model, MarkovModel):
        states = len(model.initial)
        return f"has {states:,} states, above {MOST_STATES}" if states > MOST_STATES else None
    if model.controllers or model._equation.varies:
        return "has adaptive detectors" if model.controllers else "depends on time"
    levels = model.dimension
    return f"has {levels:,} levels, above {MOST_LEVELS}" if levels > MOST_LEVELS else None


def check_counting(model: AbstractModel, advice: str) -> None:
    if reason := obstacle(model):
        raise ValueError(
            "Time tags take a small, constant `QuantumModel` or `MarkovModel` that has only "
            f"counters, and this one {reason}. {advice}"
        )
