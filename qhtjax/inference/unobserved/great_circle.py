"""A qubit whose true state stays on a great circle, as a process in the angle θ along it.

In a suitable basis all its operators are real, and its state is `ψ = (cos θ/2, sin θ/2)`. For an
operator M, write `Mψ = aψ + bψ⊥`. A homodyne detector then adds `2b dW + 2ab dt` to θ, and the
evolution G between clicks adds `2b dt`. What they do to the norm weights the path.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.inference.unobserved.completion import completed, equation_of
from qhtjax.linear.sparse import dagger
from qhtjax.models.classical.axis import Axis
from qhtjax.models.classical.diffusion import DiffusionModel
from qhtjax.models.quantum.equation import INPUT_TOLERANCE, MasterEquation, as_density_matrix
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.tracing import is_concrete, run_once

_STENCIL = range(-2, 4)  # of the interpolation between grid points


class RealQubit(NamedTuple):
    """Real operators, per step, in a `basis` whose first ket is the initial state.

    The observed `currents` and `jumps` come before the unobserved ones.
    """

    basis: Any
    drift: Any
    currents: Any
    jumps: Any


def _refuse(reason: str) -> ValueError:
    return ValueError(f'`qht.FokkerPlanck` needs {reason}. Use `method="particles"`.')


def _operators(equation: MasterEquation, step: Any, dtype: Any) -> tuple[Any, ...]:
    generator = equation.generator(0.0, dtype).per_step(step)
    missed = 1 - generator.current_efficiencies, 1 - generator.counter_efficiencies
    mixes = jnp.concatenate([*missed, generator.dark_rates]).any()
    return generator.flow(clicks=False).drift, generator.currents, generator.displaced, mixes


def real_qubit(model: QuantumModel, unobserved: Any, step: float, dtype: Any) -> RealQubit:
    whole = completed(model, unobserved)
    if whole.dimension != 2 or not is_concrete(whole):
        raise _refuse("a qubit whose parameters are known numbers, not traced values")
    if whole.controllers:
        raise _refuse("detectors that are not adaptive")
    equation = equation_of(whole)
    if equation.varies or whole.channels[0] == model.channels[0]:
        raise _refuse("constant operators and settings, and an unobserved `qht.Homodyne`")
    *operators, mixes = jax.device_get(run_once(_operators, equation, np.array(step), dtype))
    purities, kets = np.linalg.eigh(np.asarray(as_density_matrix(model.initial), complex))
    if mixes or purities[0] > INPUT_TOLERANCE:
        raise _refuse("a pure true state: a pure `initial`, perfect detectors and no dark counts")

    drift, currents, jumps = operators
    drift = drift - 0.5j * np.trace(drift).imag * np.eye(2)
    basis = kets[:, ::-1]
    basis = basis * [1, _turn(*(dagger(basis) @ x @ basis for x in (drift, currents, jumps)))]
    drift, currents, jumps = (dagger(basis) @ x @ basis for x in (drift, currents, jumps))
    jumps = jumps * np.exp(-0.5j * np.angle((jumps**2).sum((1, 2), keepdims=True)))
    if any(abs(x.imag).max() > INPUT_TOLERANCE * abs(x).max() for x in (drift, *currents, *jumps)):
        raise _refuse(
            "a true state that stays on one great circle, but a drive, a phase or `initial` "
            "takes this one off it"
        )
    return RealQubit(basis, *(x.real.astype(dtype) for x in (drift, currents, jumps)))


def _turn(drift: np.ndarray, currents: np.ndarray, jumps: np.ndarray) -> complex:
    """The phase of the second ket that makes the operators real, if any does."""

    def unit(matrices: np.ndarray) -> np.ndarray:
        sizes = abs(matrices).max((1, 2), keepdims=True)
        return matrices / np.where(sizes > 0, sizes, 1)

    jumps = unit(jumps)  # whose own phases are free
    fixed = unit(np.concatenate([[drift], currents, dagger(jumps) @ jumps, jumps @ dagger(jumps)]))
    squares = fixed[:, 1, 0] ** 2, fixed[:, 0, 1].conj() ** 2
    crossed = jumps[:, 1, 0] * jumps[:, 0, 1].conj()
    total = np.sum(squares)
    return np.exp(0.5j * np.angle(total if abs(total) > INPUT_TOLERANCE else crossed.sum()))


def grid_kets(points: int, dtype: Any) -> np.ndarray:
    """`(2, points)`, from θ = 0."""
    halves = np.pi * np.arange(points) / points
    return np.stack([np.cos(halves), np.sin(halves)]).astype(dtype)


def unobserved_flow(qubit: RealQubit, observed: tuple[int, int], points: int) -> Array:
    """The generator of the weights on the grid while nothing is observed (Eq. 38, for any δ)."""
    homodynes = qubit.currents[observed[0] :]

    def parts(operators: Any, angle: Any) -> tuple[Array, Array]:
        cos, sin = (f(angle / 2).astype(operators.dtype) for f in (jnp.cos, jnp.sin))
        after = operators @ jnp.stack([cos, sin])
        return after @ jnp.stack([cos, sin]), after @ jnp.stack([-sin, cos])

    def drift(angle: Array) -> Array:
        return 2 * (parts(qubit.drift, angle)[1] + jnp.dot(*parts(homodynes, angle)))

    def growth(angle: Array) -> Array:
        return 2 * parts(qubit.drift, angle)[0] + (jnp.stack(parts(homodynes, angle)) ** 2).sum()

    half_cell = math.pi / points
    angle = DiffusionModel(
        drift=drift,
        diffusion=lambda x: 4 * (parts(homodynes, x)[1] ** 2).sum(),
        initial=np.ones(points),  # only the motion is used
        grid=Axis(-half_cell, 2 * math.pi - half_cell, points, edges="periodic"),
    )
    flow = jax.vmap(lambda weights: angle.drift(0.0, weights), out_axes=1)(jnp.eye(points))
    flow = flow.astype(qubit.drift.dtype) + jnp.diag(jax.vmap(growth)(jnp.asarray(angle.points)))
    one = jnp.eye(points, dtype=flow.dtype)
    return sum((push(jump, one) for jump in qubit.jumps[observed[1] :]), flow)


def push(kraus: Array, weights: Array) -> Array:
    """`(points, lanes)` weights on the grid after the real operator `kraus`."""
    points = len(weights)
    first, second = kraus @ grid_kets(points, weights.dtype)
    squares = first**2 + second**2
    position = jnp.arctan2(second, jnp.where(squares > 0, first, 1)) * (points / math.pi)
    below = jnp.floor(position)
    after = jnp.zeros_like(weights)
    for node in _STENCIL:
        others = [k for k in _STENCIL if k != node]
        share = squares * math.prod((position - below - k) / (node - k) for k in others)
        after = after.at[(below.astype(jnp.int32) + node) % points].add(share[:, None] * weights)
    return after
