"""A linear system with Gaussian noise, watched through currents."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import diffrax
import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.detectors import AbstractDetector
from qhtjax.models.gaussian import building, kalman_bucy, planning
from qhtjax.models.gaussian.kalman_bucy import GaussianState
from qhtjax.models.gaussian.system import (
    RANKS,
    LinearSystem,
    as_field,
    example,
    start_status,
    system_status,
)
from qhtjax.models.interface import AbstractModel, AbstractStepper, Clock
from qhtjax.status import enforce, python_integer
from qhtjax.tracing import as_inexact, is_concrete, real_dtype


class GaussianModel(AbstractModel):
    """`dx = (A x + b) dt + dw`, seen as the currents `dY = (C x + c) dt + dW` in unit noise.

    Each matrix and vector but the initial ones may also be a function of time, or an array with a
    first axis over the bins. States are `GaussianState(mean, covariance)`.

    Args:
        dynamics: A, of shape `(n, n)`.
        process_noise: D, with `dw dwᵀ = D dt`.
        observation: C, of shape `(currents, n)`.
        noise_correlation: Γ, with `dW dwᵀ = Γ dt` and the shape of C.
        drive: b, a known force.
        offset: c, a known signal.
        modes: How many pairs (q, p) at the front of x are quantum. `from_quantum` sets it, and
            only `qht.smooth` depends on it.

    >>> model = GaussianModel(
    ...     dynamics=-1, process_noise=1, observation=1, initial_mean=0, initial_covariance=0.5
    ... )
    >>> model.dimension, model.channels
    (1, (1, 0))
    """

    dynamics: Any
    process_noise: Any
    observation: Any
    noise_correlation: Any
    drive: Any
    offset: Any
    initial_mean: Array
    initial_covariance: Array
    modes: int = eqx.field(static=True)

    def __init__(
        self,
        *,
        dynamics: Any,
        process_noise: Any,
        observation: Any,
        initial_mean: Any,
        initial_covariance: Any,
        noise_correlation: Any = None,
        drive: Any = None,
        offset: Any = None,
        modes: int = 0,
    ) -> None:
        self.modes = python_integer(modes, "modes", least=0)
        self.dynamics = as_field(dynamics, 2, "`dynamics`")
        self.process_noise = as_field(process_noise, 2, "`process_noise`")
        self.observation = as_field(observation, 2, "`observation`")
        self.noise_correlation = _optional(noise_correlation, 2, "`noise_correlation`")
        self.drive = _optional(drive, 1, "`drive`")
        self.offset = _optional(offset, 1, "`offset`")
        self.initial_mean = as_field(
            as_inexact(initial_mean, "`initial_mean`"), 1, "`initial_mean`"
        )
        name = "`initial_covariance`"
        self.initial_covariance = as_field(as_inexact(initial_covariance, name), 2, name)

    def __check_init__(self) -> None:
        n, k = self.dimension, self.channels[0]
        found = {
            name: example(x, r).shape
            for name, x, r in zip(LinearSystem._fields, self.system, RANKS, strict=True)
        }
        found |= {
            name: getattr(self, name).shape for name in ("initial_mean", "initial_covariance")
        }
        expected = (n, n), (n, n), (k, n), (k, n), (n,), (k,), (n,), (n, n)
        for (name, shape), wanted in zip(found.items(), expected, strict=True):
            if shape != wanted or not n:
                raise ValueError(
                    f"`{name}` has the shape {shape}, but {n} variable(s) and {k} current(s) need "
                    f"{wanted}."
                )
        if 2 * self.modes > n:
            raise ValueError(f"{self.modes} `modes` need {2 * self.modes} variables, not {n}.")
        if is_concrete(self.initial_mean, self.initial_covariance):
            enforce(None, start_status(self.initial_mean, self.initial_covariance))
        if is_concrete(self.system) and not self.system.varies:
            enforce(None, system_status(self.system))

    @classmethod
    def from_quantum(
        cls,
        *,
        hamiltonian: Any,
        detectors: Sequence[AbstractDetector],
        dissipators: Sequence[Any] = (),
        force: Any = None,
        initial_mean: Any = None,
        initial_covariance: Any = None,
    ) -> "GaussianModel":
        """The Wigner function of the modes `x = (q₁, p₁, q₂, p₂, ...)`, with its back-action.

        Args:
            hamiltonian: The symmetric G in `H = xᵀGx/2 - force·x`, with ħ = 1.
            detectors: `Homodyne` and `Heterodyne`, each with the vector l of its `L = l·x`.
            dissipators: The vectors of the jump operators that nobody observes.
            initial_mean: Zero by default.
            initial_covariance: The vacuum's 1/2 by default. It must obey the uncertainty principle.

        >>> import qhtjax as qht
        >>> a = np.array([1, 1j]) / 2**0.5
        >>> detectors = [qht.Homodyne(a)]
        >>> cavity = GaussianModel.from_quantum(hamiltonian=np.zeros((2, 2)), detectors=detectors)
        >>> cavity.dynamics.diagonal().round(3).tolist()
        [-0.5, -0.5]
        """
        parts = hamiltonian, detectors, dissipators, force, initial_mean, initial_covariance
        return cls(**building.from_quantum(*parts))

    def attach(
        self,
        *,
        dynamics: Any,
        process_noise: Any,
        force: Any = None,
        signal: Any = None,
        initial_mean: Any = None,
        initial_covariance: Any = None,
    ) -> "GaussianModel":
        """This model with a classical process `dz = dynamics·z dt + noise` appended to its state.

        Args:
            force: An `(n, m)` matrix: `force·z` is added to this model's `dx/dt`.
            signal: A `(currents, m)` matrix: `signal·z` is added to the currents as coloured noise.
            initial_mean: Zero by default.
            initial_covariance: By default, that of the stationary process.
        """
        parts = dynamics, process_noise, force, signal, initial_mean, initial_covariance
        fields = building.attach(self.system, self.initial_state(), *parts)
        return GaussianModel(**fields, modes=self.modes)

    def as_classical(self) -> "GaussianModel":
        """The classical process with the same records, which `qht.smooth` smooths classically."""
        return dataclasses.replace(self, modes=0)

    @property
    def dimension(self) -> int:
        return self.initial_mean.shape[-1]

    @property
    def channel_kinds(self) -> tuple[str, ...]:
        return ("current",) * example(self.observation, 2).shape[0]

    @property
    def dtype(self) -> np.dtype:
        given = self.dynamics, self.process_noise, self.observation, self.initial_covariance
        return real_dtype(*(value for value in given if not callable(value)))

    @property
    def system(self) -> LinearSystem:
        """All the matrices, with zeros for those that were left out."""
        n, k = self.dimension, self.channels[0]
        optional = (self.noise_correlation, (k, n)), (self.drive, (n,)), (self.offset, (k,))
        filled = (np.zeros(shape, self.dtype) if x is None else x for x, shape in optional)
        return LinearSystem(self.dynamics, self.process_noise, self.observation, *filled)

    def initial_state(self) -> GaussianState:
        return GaussianState(self.initial_mean, self.initial_covariance)

    def resumed(self, memory: GaussianState) -> "GaussianModel":
        covariance = memory.covariance[(0,) * (memory.covariance.ndim - 2)]
        return eqx.tree_at(lambda model: model.initial_covariance, self, covariance)

    def plan(
        self, clock: Clock, *, solver: Any, dtype: Any, max_counts: int | None, draws: bool
    ) -> AbstractStepper:
        return planning.plan(self.system, self.initial_state(), clock, solver, dtype)

    # The Kalman-Bucy filter and its log-likelihood (Eqs. 62-66), for diffrax.

    def to_coordinates(self, state: GaussianState | None = None) -> Array:
        """A mean, a covariance and a log-likelihood of 0 as one vector; by default, the initial."""
        mean, covariance = self.initial_state() if state is None else state
        return kalman_bucy.pack(mean, covariance, 0).astype(self.dtype)

    def from_coordinates(self, coordinates: Array) -> tuple[GaussianState, Array]:
        """The state and the log-likelihood in `(..., n² + n + 1)` coordinates."""
        return kalman_bucy.unpack(jnp.asarray(coordinates))

    def drift(self, time: Any, coordinates: Array, args: Any = None) -> Array:
        """The Itô coefficient of dt."""
        return kalman_bucy.Drift(self.system)(time, coordinates)

    def diffusion(self, time: Any, coordinates: Array, args: Any = None) -> Array:
        """The coefficient of each current's dY, with the currents on the last axis."""
        return kalman_bucy.Diffusion(self.system)(time, coordinates)

    def terms(self, control: Any, *, stratonovich: bool = False) -> diffrax.MultiTerm:
        """The filter as diffrax terms, driven by `control`, the path Y of shape `(currents,)`."""
        return kalman_bucy.terms(self.system, control, stratonovich)


def _optional(value: Any, rank: int, name: str) -> Any:
    return None if value is None else as_field(value, rank, name)
