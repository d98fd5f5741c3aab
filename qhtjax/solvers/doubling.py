"""The constant Riccati equation `dΣ/dt = FΣ + ΣFᵀ + Q - ΣHΣ`, solved by doubling its time span.

Matrices may be complex symmetric. `log_det` keeps to its branch while the covariances that they
describe are `s·K₀ + (1 - s)·K₁` with positive K₀ and K₁, since the numerical ranges then lie in a
sector narrower than π.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.tracing import array_module, full_precision

MOST_DOUBLINGS = 64
REACH = 0.5  # the most that `fastest_rate` times a `short_flow`'s time may be


class Riccati(NamedTuple):
    drift: Any  # F
    noise: Any  # Q
    information: Any  # H

    @property
    def hamiltonian(self) -> Any:
        rows = [[-self.drift.T, self.information], [self.noise, self.drift]]
        return array_module(self).block(rows)

    def change(self, covariance: Array) -> Array:
        half = (self.drift - covariance @ self.information / 2) @ covariance
        return half + half.T + self.noise

    def around(self, covariance: Array) -> "Riccati":
        """The equation of `Σ - covariance`.

        Its flow stays bounded where F is unstable and free of noise, as at an efficiency of 1.
        """
        drift = self.drift - covariance @ self.information
        return Riccati(drift, self.change(covariance), self.information)


class Flow(NamedTuple):
    """Over one span, Σ becomes `P + Φ(1 + ΣW)⁻¹ΣΦᵀ`, and `∫tr(HΣ)dt` is `ℓ + ln det(1 + ΣW)`."""

    growth: Array  # Φ - 1, which keeps short spans accurate
    noise: Array  # P
    information: Array  # W
    trace: Array  # ℓ


def fastest_rate(equation: Riccati) -> Any:
    """Nearly the spectral radius of the Hamiltonian's absolute values, which no unit changes."""
    xp = array_module(equation)
    power, rate = abs(equation.hamiltonian), 1.0
    power = power if xp is np else jax.lax.stop_gradient(power)
    for squarings in range(7):
        size = power.max()
        rate = rate * size ** (0.5**squarings)
        power = power / xp.where(size > 0, size, 1)
        power = power @ power
    return rate


@jax.custom_jvp
def log_det(matrix: Array) -> Array:
    """`ln det(1 + matrix)` by eigenvalues. For a real one, NaN unless all are above -1."""
    values = jnp.linalg.eigvals(matrix)
    total = jnp.log1p(values).sum()
    if jnp.iscomplexobj(matrix):
        return total
    return jnp.where((values.real > -1).all(), total.real, jnp.nan)


@log_det.defjvp
@full_precision
def _log_det_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (matrix,), (tangent,) = primals, tangents
    return log_det(matrix), (jnp.linalg.inv(plus_one(matrix)).T * tangent).sum()


def plus_one(matrix: Array) -> Array:
    return matrix + jnp.eye(len(matrix), dtype=matrix.dtype)


def symmetric(matrix: Array) -> Array:
    return (matrix + matrix.T) / 2


def short_flow(equation: Riccati, time: Array) -> Flow:
    """The flow over a `time` within `REACH`, from the exponential of the Hamiltonian."""
    n, dtype = len(equation.drift), equation.drift.dtype
    step = equation.hamiltonian * time.astype(dtype)

    def horner(rest: Array, order: Any) -> tuple[Array, None]:
        return (step + step @ rest) / order, None

    rest = jax.lax.scan(horner, jnp.zeros_like(step), np.arange(16, 0, -1).astype(dtype))[0]
    corner = rest[:n, :n]
    inverse = jnp.linalg.inv(plus_one(corner))
    return Flow(
        -(inverse @ corner).T,
        symmetric(rest[n:, :n] @ inverse),
        symmetric(inverse @ rest[:n, n:]),
        log_det(corner) + jnp.trace(step[n:, n:]),
    )


def doubled(flow: Flow) -> tuple[Flow, Array]:
    """The flow over twice the span, and how much the new part of ℓ magnifies rounding in P."""
    growth, noise, information, trace = flow
    product, transition = noise @ information, plus_one(growth)
    inverse = jnp.linalg.inv(plus_one(product))
    weight = information @ inverse
    inner = growth - inverse @ product @ transition
    result = Flow(
        growth + inner + growth @ inner,
        symmetric(noise + transition @ inverse @ noise @ transition.T),
        symmetric(information + transition.T @ weight @ transition),
        2 * trace + log_det(product),
    )
    return result, abs(jax.lax.stop_gradient(weight * noise)).sum()
