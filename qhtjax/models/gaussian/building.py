"""Gaussian models from quantum terms, and with classical processes attached."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qhtjax.models.detectors import AbstractCurrentDetector, efficiency_status
from qhtjax.models.gaussian.kalman_bucy import GaussianState
from qhtjax.models.gaussian.system import (
    RANKS,
    TOLERANCE,
    LinearSystem,
    as_field,
    combine,
    example,
    is_covariance,
)
from qhtjax.models.modulated import as_array
from qhtjax.solvers.generator import above_zero, amplitude_of
from qhtjax.status import Status, enforce, flag
from qhtjax.tracing import array_module, complex_dtype, full_precision


def _cast(value: Any, dtype: Any, xp: Any) -> Any:
    """`value` with the precision of `dtype` or, if it is to be traced, the most that JAX allows."""
    return xp.asarray(value).astype(dtype if xp is np else jax.dtypes.canonicalize_dtype(dtype))


def symplectic(size: int, dtype: Any) -> np.ndarray:
    """Ω, with `[x, xᵀ] = iΩ`."""
    return np.kron(np.eye(size // 2), [[0, 1], [-1, 0]]).astype(dtype)


def from_quantum(
    hamiltonian: Any,
    detectors: Sequence[Any],
    dissipators: Sequence[Any],
    force: Any,
    mean: Any,
    covariance: Any,
) -> dict[str, Any]:
    """The arguments of `GaussianModel`, as `GaussianModel.from_quantum` describes them."""
    hamiltonian = as_field(hamiltonian, 2, "`hamiltonian`")
    shape, dtype = (getattr(example(hamiltonian, 2), name) for name in ("shape", "dtype"))
    size = shape[0]
    if size % 2 or shape != (size, size):
        raise ValueError(f"`hamiltonian` needs a row and a column for each q and p, not {shape}.")
    jumps, observation, correlation = detection(detectors, dissipators, size, dtype)
    stacked = jumps, 2

    covariance = np.eye(size, dtype=dtype) / 2 if covariance is None else covariance
    covariance = as_field(covariance, 2, "`initial_covariance`")
    if covariance.shape == shape:
        wide = complex_dtype(covariance.dtype)
        physical = is_covariance(covariance.astype(wide) + 0.5j * symplectic(size, wide))
        covariance = enforce(covariance, flag(Status.UNPHYSICAL, ~physical))
    return {
        "dynamics": combine(_dynamics, (hamiltonian, 2), stacked),
        "process_noise": combine(_back_action, stacked),
        "observation": observation,
        "noise_correlation": correlation,
        "drive": None if force is None else combine(_drive, (as_field(force, 1, "`force`"), 1)),
        "initial_mean": np.zeros(size, dtype) if mean is None else mean,
        "initial_covariance": covariance,
        "modes": size // 2,
    }


def detection(
    detectors: Sequence[Any], dissipators: Sequence[Any], size: int, dtype: Any
) -> tuple[Any, Any, Any]:
    """The vectors of all jump operators, and the C and Γ of the currents."""
    if not detectors or not all(isinstance(each, AbstractCurrentDetector) for each in detectors):
        raise ValueError(
            "A Gaussian model needs `Homodyne` or `Heterodyne` detectors, and no others."
        )
    jumps = [each.operator for each in detectors] + [
        as_array(x, "A dissipator") for x in dissipators
    ]
    if any(getattr(jump, "shape", None) != (size,) for jump in jumps):
        raise ValueError(f"Each jump operator must be the {size} coefficients l of L = l·x.")
    xp = array_module(jumps)
    stacked = xp.stack([_cast(jump, complex_dtype(dtype), xp) for jump in jumps]), 2
    settings = [(setting, 0) for each in detectors for setting in each.settings]
    currents = functools.partial(_currents, tuple(type(each) for each in detectors))
    measured = combine(currents, stacked, *settings), 2
    return stacked[0], combine(_observation, measured), combine(_correlation, measured)


def _currents(kinds: tuple[type[AbstractCurrentDetector], ...], jumps: Any, *settings: Any) -> Any:
    """The vector of `√η e^{iφ} L` for each current."""
    xp, remaining, vectors = array_module(jumps, settings), iter(settings), []
    for kind, jump in zip(kinds, jumps, strict=False):
        efficiency, *others = (xp.asarray(next(remaining)) for _ in kind.setting_names)
        checked = above_zero(enforce(efficiency, efficiency_status(efficiency)))
        root = amplitude_of(checked).astype(jump.dtype)
        vectors += [
            root * x * jump for x in kind.amplitudes(*(x.astype(jump.dtype) for x in others))
        ]
    return xp.stack(vectors)


@full_precision
def _dynamics(hamiltonian: Any, jumps: Any) -> Any:
    asymmetry = abs(hamiltonian - hamiltonian.T) > TOLERANCE * (
        abs(hamiltonian) + abs(hamiltonian.T)
    )
    hamiltonian = enforce(hamiltonian, flag(Status.NOT_HERMITIAN, asymmetry.any()))
    damping = (jumps.conj().T @ jumps).imag.astype(hamiltonian.dtype)
    return symplectic(len(hamiltonian), hamiltonian.dtype) @ (hamiltonian + damping)


@full_precision
def _back_action(jumps: Any) -> Any:
    kicks = jumps @ symplectic(jumps.shape[1], jumps.dtype).T
    return (kicks.conj().T @ kicks).real


def _observation(measured: Any) -> Any:
    return 2 * measured.real


@full_precision
def _correlation(measured: Any) -> Any:
    return measured.imag @ symplectic(measured.shape[1], measured.real.dtype)


@full_precision
def _drive(force: Any) -> Any:
    return force @ symplectic(len(force), force.dtype)


def attach(
    system: LinearSystem,
    start: GaussianState,
    dynamics: Any,
    noise: Any,
    force: Any,
    signal: Any,
    mean: Any,
    covariance: Any,
) -> dict[str, Any]:
    """The arguments of `GaussianModel`, as `GaussianModel.attach` describes them."""
    dynamics, noise = as_field(dynamics, 2, "`dynamics`"), as_field(noise, 2, "`process_noise`")
    (k, n), m = example(system.observation, 2).shape, example(dynamics, 2).shape[0]
    if force is None and signal is None:
        raise ValueError("Give `force`, `signal` or both, to say what the process acts on.")

    def given(value: Any, shape: tuple[int, ...], name: str) -> tuple[Any, int]:
        field = as_field(np.zeros(shape, np.float32) if value is None else value, len(shape), name)
        if example(field, len(shape)).shape != shape:
            raise ValueError(f"{name} must have the shape {shape}.")
        return field, len(shape)

    own = given(dynamics, (m, m), "`dynamics`"), given(noise, (m, m), "`process_noise`")
    if covariance is None:
        if any(callable(value) or value.ndim > 2 for value, _ in own):
            raise ValueError("A process that depends on time needs an `initial_covariance`.")
        covariance = stationary(dynamics, noise)
    old = LinearSystem(*zip(system, RANKS, strict=True))
    apart = given(None, (n, m), "")
    return {
        "dynamics": combine(_triangle, old.dynamics, given(force, (n, m), "`force`"), own[0]),
        "process_noise": combine(_triangle, old.process_noise, apart, own[1]),
        "observation": combine(beside, old.observation, given(signal, (k, m), "`signal`")),
        "noise_correlation": combine(beside, old.noise_correlation, given(None, (k, m), "")),
        "drive": combine(beside, old.drive, given(None, (m,), "")),
        "offset": system.offset,
        "initial_mean": combine(beside, (start.mean, 1), given(mean, (m,), "`initial_mean`")),
        "initial_covariance": combine(
            _triangle,
            (start.covariance, 2),
            apart,
            given(covariance, (m, m), "`initial_covariance`"),
        ),
    }


def beside(*parts: Any) -> Any:
    """Join along the last axis, in the higher precision."""
    xp, dtype = array_module(parts), np.result_type(*(part.dtype for part in parts))
    return xp.concatenate([_cast(part, dtype, xp) for part in parts], -1)


def _triangle(first: Any, corner: Any, second: Any) -> Any:
    """`[[first, corner], [0, second]]`."""
    return beside(
        beside(first, corner).T, beside(np.zeros(corner.shape[::-1], np.float32), second).T
    ).T


def stationary(dynamics: Any, noise: Any) -> Any:
    """The V with `AV + VAᵀ + D = 0`. It is a covariance only if the process is stable."""
    xp = array_module(dynamics, noise)
    if xp is np and not np.linalg.eigvals(np.nan_to_num(dynamics)).real.max() < 0:
        raise ValueError("This process has no stationary state: give an `initial_covariance`.")
    dynamics = xp.asarray(dynamics)
    one = xp.eye(len(dynamics), dtype=dynamics.dtype)
    lyapunov = xp.kron(dynamics, one) + xp.kron(one, dynamics)
    covariance = -xp.linalg.solve(lyapunov, xp.ravel(noise).astype(one.dtype)).reshape(one.shape)
    return (covariance + covariance.T) / 2
