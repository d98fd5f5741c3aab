"""The exact law of one bin of a linear system: its next state and its integrated currents."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.linear.sparse import norm
from qhtjax.models.gaussian.system import LinearSystem, white_noise
from qhtjax.solvers.near_identity import NearIdentity, halvings, repeat, taylor_change, taylor_order
from qhtjax.solvers.rows import power_of_two


class Transition(NamedTuple):
    """`z ↦ mean·z + noise of this covariance`, for `z = (x, dY/√dt, 1)`."""

    mean: NearIdentity
    covariance: Array

    def then(self, later: "Transition") -> "Transition":
        matrix = later.mean.whole
        return Transition(
            later.mean @ self.mean, matrix @ self.covariance @ matrix.T + later.covariance
        )


def transition(
    system: LinearSystem, dt: Array, share: float = 1.0, floor: Any = None
) -> Transition:
    """The transition over `share` of a bin, with constant matrices.

    A Taylor series covers a short slice, which is then doubled. Unlike the exponential of a block
    matrix, this never runs a stable mode backwards, so stiff systems do not overflow.

    Args:
        floor: The strength of each current's white noise, if it is not 1.
    """
    (k, n), dtype = system.observation.shape, dt.dtype
    root, zeros = jnp.sqrt(dt), jnp.zeros((n + k + 1, n + k + 1), dtype)
    x, y = slice(0, n), slice(n, n + k)
    rates = zeros.at[x, x].set(system.dynamics * dt).at[y, x].set(system.observation * root)
    rates = rates.at[x, -1].set(system.drive * dt).at[y, -1].set(system.offset * root)
    cross = system.noise_correlation * root
    noise = zeros.at[x, x].set(system.process_noise * dt).at[y, y].set(white_noise(floor, k, dtype))
    noise = noise.at[y, x].set(cross).at[x, y].set(cross.T)

    doublings = halvings(2 * share * norm(rates[x, x]))
    rates, noise = (part * share * power_of_two(-doublings, dtype) for part in (rates, noise))
    order = taylor_order(dtype) + 2  # the currents and the drive each cost the series one order

    def term(total: Array, inverse: Array) -> tuple[Array, None]:
        half = rates @ total
        return noise + (half + half.T) * inverse, None

    covariance = jax.lax.scan(term, noise, 1 / jnp.arange(order, 1, -1, dtype=dtype))[0]
    change = taylor_change(rates.__matmul__, jnp.eye(len(rates), dtype=dtype), order)
    start = Transition(NearIdentity.one_plus(change), covariance)
    return repeat(lambda half: half.then(half), start, doublings)


def varying_transition(system_at: Any, dt: Array, steps: int, floor: Any = None) -> Transition:
    """The transition over a bin in which `system_at(fraction)` changes, by the midpoint rule."""

    def part(index: Any) -> Transition:
        return transition(system_at((index + 0.5) / steps), dt, 1 / steps, floor)

    size = sum(jax.eval_shape(system_at, 0.5).observation.shape) + 1
    zeros = jnp.zeros((size, size), dt.dtype)
    start = Transition(NearIdentity.one_plus(zeros), zeros)
    indices = jnp.arange(float(steps))
    return jax.lax.scan(lambda total, index: (total.then(part(index)), None), start, indices)[0]
