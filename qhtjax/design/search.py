"""Multistart for pure states with `𝓛ρⱼ = Σₖ κⱼₖ ρₖ - λⱼ ρⱼ` and κ ≥ 0, in float64.

A nearly pure steady state ρ crowds an ensemble around one ket, where random starts miss it. The
search therefore runs on the kets `ρ^(-1/2) ψ`, which an ensemble spreads over the whole space.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax import Array

from qhtjax.design.channels import Channels
from qhtjax.linear.sparse import dagger
from qhtjax.tracing import compiled

_EMPTY = 1e-14  # a weight in the steady state that is only rounding
_DAMPED, _UNDAMPED = 80, 25  # steps from each start

Edges = tuple[tuple[int, int], ...]  # the transitions that may have a rate


class Frame(NamedTuple):
    """The states that last: `basis` has their steady state's eigenvectors times `√weights`."""

    basis: np.ndarray
    weights: np.ndarray
    unique: bool

    @classmethod
    def of(cls, channels: Channels, real: bool) -> "Frame":
        one, flow = np.eye(len(channels.drift)), _superoperator(channels)
        growth = np.sort(np.linalg.eigvals(flow).real)[::-1]
        shift = 1e-12 * max(float(np.linalg.norm(flow, 1)), 1)
        resolvent = np.linalg.inv((growth[0] + shift) * np.eye(len(flow)) - flow) * shift
        steady = (resolvent @ (resolvent @ (resolvent @ one.ravel()))).reshape(one.shape)
        steady /= np.trace(steady)
        weights, vectors = np.linalg.eigh(steady.real if real else steady)
        kept = weights > _EMPTY
        unique = bool((growth[1:] < growth[0] - 1e4 * shift).all())
        return cls(vectors[:, kept] * np.sqrt(weights[kept]), weights[kept], unique)

    def flow(self, channels: Channels) -> np.ndarray:
        """𝓛 in this frame, acting on the real plus the imaginary part of a Hermitian matrix."""
        inverse, rank = dagger(self.basis) / self.weights[:, None], len(self.weights)
        flow = _superoperator(jax.tree.map(lambda x: inverse @ x @ self.basis, channels))
        return flow.real + flow.imag.reshape(-1, rank, rank).mT.reshape(flow.shape)


def _superoperator(channels: Channels) -> np.ndarray:
    one = np.eye(len(channels.drift))
    drift = np.kron(channels.drift, one) + np.kron(one, channels.drift.conj())
    return drift + sum(np.kron(jump, jump.conj()) for jump in channels.jumps)


class Solutions(NamedTuple):
    """Where each start ended.

    Attributes:
        rates: `rates[from, to]` between the unit `kets`.
        step: The length of the Gauss-Newton step that would come next.
        singular: The singular values of the residual's Jacobian.
    """

    kets: Any
    rates: Any
    residual: Any
    step: Any
    singular: Any


def random_kets(rng: np.random.Generator, frame: Frame, shape: tuple, real: bool) -> np.ndarray:
    """`(*shape, parts, levels)` real and imaginary parts, on every scale that the frame has."""
    powers = rng.uniform(-0.5, 0.5, (*shape, 1, 1)) * rng.uniform(0, 1.5, (shape[0], 1, 1, 1))
    parts = rng.normal(size=(*shape, 2 - real, len(frame.weights))) * frame.weights**powers
    return parts / np.linalg.norm(parts, axis=(-2, -1), keepdims=True)


@compiled
def descend(flow: Array, starts: Array, edges: Edges) -> Solutions:
    """Run Levenberg-Marquardt from each of the `random_kets`, and then undamped steps.

    Those cross the curved valleys of a nearly symmetric model, along which damped steps crawl.
    """
    source, target = np.array(edges, np.int32).reshape(-1, 2).T
    shape, count = starts.shape[1:], starts[0].size

    def residual(unknowns: Array, args: Any = None) -> Array:
        """Of the kets' parts, followed by the root of each edge's rate."""
        change, pulls = _balance(flow, unknowns[:count].reshape(shape), source, target)
        return change.at[source].add(-(unknowns[count:] ** 2)[:, None] * pulls).ravel()

    def newton(_: Array, carry: tuple[Array, Solutions]) -> tuple[Array, Solutions]:
        parts, roots = _normalised(carry[0][:count].reshape(shape)), carry[0][count:]
        unknowns = jnp.concatenate([parts.ravel(), roots])
        missed, slopes = residual(unknowns), jax.jacfwd(residual)(unknowns)
        step, _, _, singular = jnp.linalg.lstsq(jnp.nan_to_num(slopes), missed, rcond=1e-12)
        rates = jnp.zeros((len(parts),) * 2, roots.dtype).at[source, target].set(roots**2)
        sizes = jnp.linalg.norm(missed), jnp.linalg.norm(step)
        kets = jax.lax.complex(parts[:, 0], parts[:, 1:].sum(1))
        return unknowns - step, Solutions(kets, rates, *sizes, singular)

    def solve(parts: Array) -> Solutions:
        change, pulls = (jnp.linalg.norm(x, axis=1) for x in _balance(flow, parts, source, target))
        roots = jnp.sqrt(change[source] / pulls * (len(parts) / max(len(edges), 1)))
        solver: Any = optx.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
        start = jnp.concatenate([parts.ravel(), roots])
        near = optx.least_squares(residual, solver, start, max_steps=_DAMPED, throw=False).value
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(newton, 0, (near, None))[1])
        return jax.lax.fori_loop(0, _UNDAMPED, newton, (near, blank))[1]

    return jax.vmap(solve)(starts)


def _normalised(parts: Array) -> Array:
    return parts / jnp.sqrt((parts**2).sum((1, 2), keepdims=True))


def _balance(flow: Array, parts: Array, source: Any, target: Any) -> tuple[Array, Array]:
    """`𝓛ρⱼ` for each state, and the target ρₖ of each edge, less their parts along ρⱼ."""
    parts = _normalised(parts)
    real, imaginary = parts[:, 0, :, None], parts[:, 1:, :, None].sum(1)
    states = real * (real - imaginary).mT + imaginary * (real + imaginary).mT
    states = states.reshape(len(parts), -1)

    def beside(vectors: Array, states: Array) -> Array:
        return vectors - (vectors * states).sum(1, keepdims=True) * states

    return beside(states @ flow.T, states), beside(states[target], states[source])
