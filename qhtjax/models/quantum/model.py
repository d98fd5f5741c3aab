"""A quantum system under continuous measurement."""

from collections.abc import Sequence
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.adaptive import planning as adaptive
from qhtjax.models.adaptive.detector import Adaptive, plain_detectors
from qhtjax.models.adaptive.wiring import Wired, wire
from qhtjax.models.detectors import AbstractDetector, Homodyne
from qhtjax.models.interface import AbstractModel, AbstractStepper, Clock, Purpose
from qhtjax.models.matrices import as_sparse
from qhtjax.models.modulated import as_array, as_operator, terms
from qhtjax.models.quantum import equation, planning
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.models.quantum.stepper import KetMemory, initial_memory
from qhtjax.models.quantum.truncation import Truncated, as_truncated
from qhtjax.models.quantum.variances import convert_variances
from qhtjax.solvers.coordinates import to_coordinates, to_matrix
from qhtjax.solvers.terms import Diffusion, Drift, refuse_counters
from qhtjax.status import Status, enforce, flag
from qhtjax.tracing import array_module, complex_dtype, is_concrete, real_dtype


class QuantumModel(AbstractModel):
    """A finite quantum system, the detectors that watch it, and what it loses unseen.

    Its mean state follows `dρ/dt = -i[H, ρ] + Σ D[L]ρ`, summed over the operators of `detectors`
    and `dissipators`. An operator is a NumPy, JAX, SciPy sparse, QuTiP or dynamiqs matrix, or a sum
    with `Modulated` terms. Sparse and banded ones are applied as such.

    States come back as density matrices, except that a model of more than 64 levels that loses
    nothing gives kets: see `gives_kets`.

    Args:
        hamiltonian: H, with ħ = 1.
        initial: A ket or a density matrix.
        detectors: Any mix of `Homodyne`, `Heterodyne`, `Counter` and `Adaptive`.
        dissipators: The jump operators that nobody observes.
        truncated: Where the space is cut off. A run is refused if enough weight gets there to move
            ln Λ. By default, at the top of each oscillator that the operators reveal. `True` adds
            the last level, a list of levels or a boolean mask names the top, and `False` says that
            the system has no more levels.

    >>> from qhtjax.operators import ground, sigma_minus, sigma_x
    >>> atom = QuantumModel(
    ...     hamiltonian=sigma_x, initial=ground, detectors=[Homodyne(sigma_minus, efficiency=0.8)]
    ... )
    >>> atom.dimension, atom.channels
    (2, (1, 0))
    """

    hamiltonian: Any
    initial: Array
    detectors: tuple[AbstractDetector | Adaptive, ...]
    dissipators: tuple[Any, ...]
    truncated: Truncated = eqx.field(static=True)

    def __init__(
        self,
        *,
        hamiltonian: Any = None,
        initial: Any,
        detectors: Sequence[AbstractDetector | Adaptive] = (),
        dissipators: Sequence[Any] = (),
        truncated: Any = None,
    ) -> None:
        self.hamiltonian = (
            None if hamiltonian is None else as_operator(hamiltonian, "`hamiltonian`")
        )
        initial = as_array(initial, "`initial`")
        self.initial = initial[:, 0] if initial.shape[1:] == (1,) else initial
        self.detectors = tuple(
            [detectors] if isinstance(detectors, AbstractDetector | Adaptive) else detectors
        )
        if not isinstance(dissipators, Sequence) and np.ndim(dissipators) != 3:
            raise ValueError("`dissipators` must be a list of operators.")
        self.dissipators = tuple(as_operator(each, "Each of `dissipators`") for each in dissipators)
        self.truncated = as_truncated(truncated, len(initial) if initial.ndim else 0)

    def __check_init__(self) -> None:
        if not all(isinstance(each, AbstractDetector | Adaptive) for each in self.detectors):
            raise ValueError(
                "`detectors` takes `qht.Homodyne`, `qht.Heterodyne`, `qht.Counter` and "
                "`qht.Adaptive` objects. An operator that nobody observes belongs in `dissipators`."
            )
        shape = self.initial.shape
        if not shape or not shape[0] or shape not in (shape[:1], shape[:1] * 2):
            raise ValueError(f"`initial` must be a ket or a square matrix, not of shape {shape}.")
        for matrix in self._matrices:
            if matrix.shape != shape[:1] * 2:
                raise ValueError(
                    f"`initial` has {shape[0]} levels, but an operator has the shape "
                    f"{matrix.shape}. All must act on the same space."
                )
            if is_concrete(matrix):
                enforce(None, equation.finite_status(*jax.tree.leaves(matrix)))
        if is_concrete(self.initial):
            enforce(None, equation.state_status(self.initial))
        self._check_constant_hamiltonian()

    def _check_constant_hamiltonian(self) -> None:
        """One that is traced or depends on time is checked, at every bin, when it is used."""
        parts = () if self.hamiltonian is None else terms(self.hamiltonian)
        constant = all(not callable(p.coefficient) and not p.coefficient.ndim for p in parts)
        if parts and constant and is_concrete(parts):
            whole: Any = sum(
                as_sparse(p.operator).astype(complex) * np.asarray(p.coefficient) for p in parts
            )
            whole = whole.astype(complex_dtype(real_dtype(*(p.operator for p in parts))))
            enforce(None, equation.finite_status(*jax.tree.leaves(whole)))
            enforce(None, flag(Status.NOT_HERMITIAN, ~equation.is_hermitian(whole)))

    @classmethod
    def from_variances(
        cls,
        *,
        c: Any,
        Q: Any,
        R: Any,
        hamiltonian: Any = None,
        initial: Any,
        dissipators: Sequence[Any] = (),
        truncated: Any = None,
    ) -> "QuantumModel":
        """A model in the notation of Eq. 5 of Tsang's "Continuous Quantum Hypothesis Testing".

        The record is `dy = ⟨c + c†⟩/2 dt + noise` of variance `R dt`, of which `Q dt` is quantum
        limited: `L = c/(2√Q)` and `η = Q/R`. For a vector record, `c` is a list, and `Q` and `R`
        are numbers, vectors or covariance matrices. Records go through `Calibration(noise=R)`.
        """
        measured, efficiencies, lost = convert_variances(c, Q, R)
        return cls(
            hamiltonian=hamiltonian,
            initial=initial,
            detectors=[
                Homodyne(x, efficiency=e) for x, e in zip(measured, efficiencies, strict=True)
            ],
            dissipators=[*dissipators, *lost],
            truncated=truncated,
        )

    @property
    def dimension(self) -> int:
        return self.initial.shape[-1]

    @property
    def channel_kinds(self) -> tuple[str, ...]:
        return self._equation.channel_kinds

    @property
    def dtype(self) -> np.dtype:
        return real_dtype(self.initial, *self._matrices)

    @property
    def _equation(self) -> MasterEquation:
        detectors = plain_detectors(self.detectors)
        return MasterEquation(self.hamiltonian, self.dissipators, detectors, self.dimension)

    @property
    def controllers(self) -> tuple[Wired, ...]:
        return wire(self.detectors)

    @property
    def _matrices(self) -> list[Any]:
        return self._equation.matrices

    @property
    def gives_kets(self) -> bool:
        """Whether results hold kets: above 64 levels, from a ket, and with nothing lost.

        That is, no `dissipators`, and efficiencies of 1 and dark rates of 0 that are not traced.
        Adaptive detectors, gaps, sub-steps and other solvers give density matrices.
        """
        large = self.dimension > planning.SHOWN_AS_MATRICES and not self.controllers
        return large and planning.has_exact_kets(self._equation, self.initial)

    def initial_state(self) -> Array:
        if self.gives_kets:
            ket = self.initial / array_module(self.initial).linalg.norm(self.initial)
            return jnp.asarray(ket, complex_dtype(self.dtype))
        equation.check_size(self.dimension, planning.KETS_NEED)
        return jnp.asarray(equation.as_density_matrix(self.initial), complex_dtype(self.dtype))

    def initial_memory(self) -> Any:
        if self.controllers:
            return adaptive.initial_memory(self._equation, self.controllers, self.initial_state())
        return initial_memory(self.initial_state())

    def resumed(self, memory: Any) -> "QuantumModel":
        """A stream that has held a density matrix goes on with one."""
        return self if isinstance(memory, KetMemory) else self.as_linear()

    def as_linear(self) -> "QuantumModel":
        if not self.gives_kets:
            return self
        equation.check_size(self.dimension, "A linear filter needs them.")
        return eqx.tree_at(lambda x: x.initial, self, equation.as_density_matrix(self.initial))

    def plan(
        self, clock: Clock, *, solver: Any, dtype: Any, max_counts: int | None, draws: bool
    ) -> AbstractStepper:
        run = self.initial, clock, solver, dtype, max_counts, draws
        if self.controllers:
            return adaptive.plan(self._equation, self.controllers, *run, self.truncated)
        kets = self.gives_kets and planning.suits_kets(solver)
        return planning.plan(self._equation, *run, truncated=self.truncated, kets=kets)

    def plan_for(self, purpose: Purpose, clock: Clock, **options: Any) -> AbstractStepper:
        if self.controllers:
            return super().plan_for(purpose, clock, **options)
        suits = planning.suits_kets(options["solver"])
        if purpose.kets and not (suits and planning.loses_nothing(self._equation, self.initial)):
            raise ValueError(planning.KETS_NEED)
        kets = purpose.kets or (suits and self.gives_kets)
        options |= {"truncated": self.truncated, "kets": kets}
        return planning.plan(self._equation, self.initial, clock, purpose=purpose, **options)

    # The linear filtering equation df = 𝓛f dt + Σ 𝒞f dY, for diffrax. The likelihood is tr f.

    @property
    def _fixed_equation(self) -> MasterEquation:
        if self.controllers:
            raise ValueError(
                "With `qht.Adaptive` detectors, the equation depends on the controller's state, so "
                "it has no diffrax terms. Pass the diffrax solver to `qht.filter` as `solver=`."
            )
        return planning.for_diffrax(self._equation)

    def to_coordinates(self, state: Any = None) -> Array:
        """The d² real coordinates of a ket or a density matrix; by default, of `initial`."""
        state = self.initial if state is None else as_array(state, "`state`")
        return jnp.asarray(to_coordinates(equation.as_density_matrix(state)), self.dtype)

    def from_coordinates(self, coordinates: Array) -> Array:
        """The matrices f of `(..., d²)` coordinates. Divide by the trace for the state."""
        return to_matrix(jnp.asarray(coordinates))

    def drift(self, time: Any, coordinates: Array, args: Any = None) -> Array:
        """The Itô drift `𝓛f`."""
        return Drift(self._fixed_equation)(time, coordinates)

    def diffusion(self, time: Any, coordinates: Array, args: Any = None) -> Array:
        """`𝒞f = √η(Lf + fL†)` for each current, as a `(d², currents)` matrix."""
        return Diffusion(self._fixed_equation)(time, coordinates)

    def terms(self, control: Any, *, stratonovich: bool = False) -> diffrax.MultiTerm:
        """The equation as diffrax terms, driven by `control`, the path Y of shape `(currents,)`.

        Set `stratonovich` for a Stratonovich solver such as `diffrax.Heun`.
        """
        refuse_counters(self.channels[1])
        equation = self._fixed_equation
        drift = Drift(equation, stratonovich, planning.structure_of(equation, self.dtype))
        return diffrax.MultiTerm(
            diffrax.ODETerm(drift), diffrax.ControlTerm(Diffusion(equation), control)
        )
