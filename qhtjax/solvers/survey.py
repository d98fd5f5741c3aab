"""How hard one step of an equation is. Solvers choose their settings from this, and check them."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers.coordinates import dagger
from qhtjax.solvers.currents import is_strong
from qhtjax.solvers.generator import Generator
from qhtjax.solvers.near_identity import norm
from qhtjax.solvers.pulses import is_on


class Survey(eqx.Module):
    """Dimensionless sizes for one bin; for an equation that varies, the largest over the bins.

    Attributes:
        norm: A bound on the norm of the Lindbladian with its clicks.
        clicks: A bound on the mean number of clicks.
        signal: A bound on the mean of a current, in units of its noise.
        strong: Whether some current is drawn as a discrete mixture.
        mixes: Whether anything goes unobserved by the currents.
        error: The relative error of splitting the currents from the other dynamics.
        jump: By how much, in units of its noise, the dynamics make a current's mean jump.
        variation: The relative error of taking functions of time at the middle of each step,
            times the squared number of steps.
        links: `[to, from]`, whether the dynamics move weight straight between two levels.
        lapses: The same, for whether they fail to. Over several bins, both may hold.
    """

    norm: Array
    clicks: Array
    signal: Array
    strong: Array
    mixes: Array
    error: Array
    jump: Array
    variation: Array
    links: Array
    lapses: Array


def survey(generator: Generator, typical: Array | None = None) -> Survey:
    """Size up one step, for the `typical` density matrix or else for the fully mixed one."""
    generator, typical = jax.lax.stop_gradient((generator, typical))
    if typical is None:
        typical = generator.identity / generator.dimension
    zero = jnp.zeros((), generator.dtype)
    measured = generator.measured
    clicks = norm(generator.signals[len(measured) :].sum(0))
    error, jump = jax.vmap(lambda operator: _splitting(generator, operator, typical))(measured)
    lost = generator.flow(currents=False)
    amplitudes = couplings(generator)
    return Survey(
        norm=generator.flow(clicks=False).norm + clicks,
        clicks=clicks,
        signal=2 * jnp.max(norm(measured), initial=zero),
        strong=jax.vmap(is_strong)(measured).any(),
        mixes=(lost.weights * norm(lost.jumps) > 0).any(),
        error=jnp.max(error, initial=zero),
        jump=jnp.max(jump, initial=zero),
        variation=zero,
        links=amplitudes != 0,
        lapses=~is_on(amplitudes),
    )


def couplings(generator: Generator) -> Array:
    """`[to, from]`, the largest amplitude with which one step links two levels."""
    flow = generator.flow()
    return abs(jnp.concatenate([flow.drift[None], flow.jumps])).max(0)


def _splitting(generator: Generator, operator: Array, typical: Array) -> tuple[Array, Array]:
    """The error and the jump for one measured operator. Both vanish if it is conserved."""
    flow = generator.flow()

    def size(matrix: Array) -> Array:
        squared = typical.conj() * (dagger(matrix) @ matrix + matrix @ dagger(matrix))
        return jnp.sqrt(jnp.abs(squared.sum().real))

    def ratio(top: Array, bottom: Array) -> Array:
        return jnp.where(size(bottom) > 0, size(top) / size(bottom), 0)

    def above_rounding(matrix: Array, scale: Array) -> Array:
        limit = 16 * jnp.finfo(matrix.dtype).eps * scale * norm(operator)
        return jnp.where(norm(matrix) > limit, matrix, 0)

    def jump_by(other: Array) -> Array:
        commutator = above_rounding(operator @ other - other @ operator, norm(other))
        return 2 * ratio(operator @ commutator - commutator @ operator, commutator)

    curvature = flow.adjoint(above_rounding(flow.adjoint(operator), flow.norm))
    centred = operator - (typical.conj() * operator).sum() * generator.identity
    others = jnp.concatenate([generator.hamiltonian[None], flow.jumps, dagger(generator.currents)])
    jump = jax.vmap(jump_by)(others).max()
    return splitting_error(ratio(curvature, centred), jump, len(generator.counters) > 0), jump


def splitting_error(curvature: Array, jump: Array, counters: bool) -> Array:
    """The relative error for a signal with that relative `curvature`, and that `jump`.

    The signal is taken at one instant of the bin, which misses its curvature: by the midpoint
    rule, or by the trapezoid rule where the clicks take the whole bin before or after it. A strong
    measurement also tells when within the bin the signal jumped, and slows a drive.
    """
    return jnp.maximum(curvature / (12 if counters else 24), (jump / 2) ** 4 / 48)
