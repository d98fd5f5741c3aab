"""Detectors on what the quantum modes of a Gaussian model lose."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.models.gaussian import building
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.gaussian.system import TOLERANCE, LinearSystem, combine
from qhtjax.models.interface import Clock
from qhtjax.status import Status, flag
from qhtjax.tracing import array_module, complex_dtype, full_precision, is_concrete, now


def fully_watched(
    model: GaussianModel, unobserved: Sequence[Any], clock: Clock
) -> tuple[GaussianModel, Any]:
    """The modes of `model` under its own and the `unobserved` detectors, and the `Status` of that.

    Classical processes are left out: given their path, they change no covariance.
    """
    size, system = 2 * model.modes, model.system

    def cut(field: Any, rows: int | None) -> Any:
        return combine(functools.partial(_corner, rows, size), (field, 2))

    dynamics, noise = cut(system.dynamics, size), cut(system.process_noise, size)
    seen = [cut(system.observation, None), cut(system.noise_correlation, None)]
    own = LinearSystem(dynamics, noise, seen[0], seen[1], np.zeros(size), np.zeros(1))
    jumps = np.zeros((0, size), complex_dtype(model.dtype))
    if unobserved:
        jumps, *others = building.detection(unobserved, (), size, model.dtype)
        seen = [combine(_below, (a, 2), (b, 2)) for a, b in zip(seen, others, strict=True)]
    watched = GaussianModel(
        dynamics=dynamics,
        process_noise=noise,
        observation=seen[0],
        noise_correlation=seen[1],
        initial_mean=np.zeros(size, model.dtype),
        initial_covariance=model.initial_covariance[:size, :size],
    )
    return watched, flag(Status.BAD_UNOBSERVED, ~_always_complete(own, jumps, clock, model.dtype))


def _corner(rows: int | None, columns: int, matrix: Any) -> Any:
    return matrix[:rows, :columns]


def _below(first: Any, second: Any) -> Any:
    return building.beside(first.T, second.T).T


def _always_complete(system: LinearSystem, jumps: Any, clock: Clock, dtype: Any) -> Any:
    if not system.varies:
        return _complete(system, jumps)

    def at(bin: Any) -> Any:
        return _complete(system.at(clock.time(bin, 0.5), dtype, bin), jumps)

    with now(is_concrete(system, jumps)):
        return jax.vmap(at)(jnp.arange(int(clock.bins), dtype=jnp.int32)).all()


@full_precision
def _complete(system: LinearSystem, jumps: Any) -> Any:
    """Whether `Σ l*lᵀ` over the currents and `jumps` is that of the master equation."""
    xp = array_module(system, jumps)
    eps = max(float(jnp.finfo(field.dtype).eps) for field in system[:4])
    wide = np.dtype(complex) if xp is np else complex_dtype(system.dynamics.dtype)
    dynamics, noise, observation, correlation, jumps = (
        xp.asarray(field).astype(wide) for field in (*system[:4], jumps)
    )
    omega = building.symplectic(len(dynamics), wide)
    generator = omega.T @ dynamics  # the Hamiltonian, plus an antisymmetric damping
    total = omega.T @ noise @ omega + 0.5j * (generator - generator.T)
    watched = xp.concatenate([observation / 2 + 1j * correlation @ omega.T, jumps])
    found = watched.conj().T @ watched
    sizes = xp.sqrt(abs(xp.diagonal(total)) + abs(xp.diagonal(found)))
    allowed = TOLERANCE * xp.outer(sizes, sizes) + 4 * eps * abs(generator)
    return (abs(total - found) <= allowed).all()
