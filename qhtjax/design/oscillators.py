"""The local oscillators that keep a system on given states."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
from jax import Array

from qhtjax.design.channels import Channels, cycle
from qhtjax.engine.noise import check_key
from qhtjax.models.adaptive.controllers import FiniteStateController
from qhtjax.models.adaptive.detector import Adaptive
from qhtjax.models.modulated import as_array
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.status import Status, conclude, enforce, flag, python_integer, worst
from qhtjax.tracing import as_inexact, compiled, complex_dtype, real_dtype

_OPTIMIZER = optax.adam(0.05)


class Scheme(eqx.Module):
    """All that the residual needs besides the oscillators, in units of the channels' `rate`."""

    drift: Array
    jumps: Array  # (states, counters, d, d), after the mixing
    kets: Array
    transitions: Array

    def residual(self, oscillators: Array) -> Array:
        kets = self.kets / jnp.linalg.norm(self.kets, axis=1, keepdims=True).astype(self.kets.dtype)
        jumped = jnp.einsum("smij,sj->smi", self.jumps, kets)
        waited = kets @ self.drift.T - (oscillators.conj()[..., None] * jumped).sum(1)
        reached = jnp.hstack([waited[:, None], jumped + oscillators[..., None] * kets[:, None]])
        targets = jnp.hstack([kets[:, None], kets[self.transitions]])
        missed = reached - (targets.conj() * reached).sum(-1, keepdims=True) * targets
        return jnp.stack([missed.real, missed.imag], -1)


class OscillatorFit(eqx.Module):
    """The result of `fit_oscillators`.

    Attributes:
        oscillators: `(size, counters)` complex amplitudes.
        residual: The norm of `ensemble_residual`.
        detectors: The scheme, whose controller starts in state 0.
    """

    oscillators: Array
    residual: Array
    detectors: list[Adaptive]
    status: Array


def ensemble_residual(
    model: QuantumModel,
    states: Any,
    oscillators: Any,
    *,
    transitions: Any = None,
    mixing: Any = None,
    keep_detectors: bool | None = None,
) -> Array:
    """How far counting with `oscillators` is from keeping `model` on `states`; zero if it does.

    In state j, counter m clicks with `Lₘ + αⱼₘ`, and the state drifts by `G = -iH - Σ(L†L/2 + α*L)`
    in between. The result is `(size, 1 + counters, d, 2)`: the real and imaginary parts of what
    `Gψⱼ` has beside ψⱼ, then of what each click has beside its target. It is dimensionless, with
    `Σ tr L†L` as the unit of rate, and differentiable in everything but `transitions`.

    Args:
        states: `(size, d)` kets, of any norm.
        oscillators: `(size, counters)`. The counters take the model's `dissipators`, then its
            detectors' operators. See `find_ensembles` for `keep_detectors`.
        transitions, mixing: As in `FiniteStateController`. By default, each click leads to the
            next state, and no channels are mixed.

    >>> import qhtjax as qht
    >>> from qhtjax.operators import excited, ground, sigma_minus, sigma_plus
    >>> qubit = qht.QuantumModel(initial=ground, dissipators=[sigma_minus, 0.2 * sigma_plus])
    >>> float(abs(ensemble_residual(qubit, [ground, excited], np.zeros((2, 2)))).max())
    0.0
    """
    channels, scheme = _prepare(model, states, transitions, mixing, keep_detectors)
    return compiled(Scheme.residual)(
        scheme, _in_units(oscillators, "oscillators", channels, scheme)
    )


def fit_oscillators(
    model: QuantumModel,
    states: Any,
    *,
    key: Array | None = None,
    start: Any = None,
    transitions: Any = None,
    mixing: Any = None,
    keep_detectors: bool | None = None,
    optimizer: optax.GradientTransformation = _OPTIMIZER,
    steps: int = 200,
    tolerance: float = 1e-3,
    throw: bool = True,
) -> OscillatorFit:
    """The oscillators that minimise `ensemble_residual`, whose arguments these share.

    `optimizer` descends for `steps`, from `start`, from a random point if there is a `key`, or else
    from zero. Levenberg-Marquardt then polishes the result, and gives it its derivative.

    Args:
        tolerance: The largest residual at which `states` count as an ensemble. The default lets
            through states that were rounded to four digits.
        throw: If `False`, other states give NaN oscillators and a `.status` instead of raising.

    >>> import qhtjax as qht
    >>> from qhtjax.operators import ground, sigma_minus, sigma_plus
    >>> qubit = qht.QuantumModel(initial=ground, dissipators=[sigma_minus, 0.05**0.5 * sigma_plus])
    >>> half = np.array([2.974401, -1.426857, -2.596851]) / 2
    >>> fit = fit_oscillators(qubit, np.stack([np.cos(half), np.sin(half)], 1))
    >>> [f"{amplitude:.4f}" for amplitude in fit.oscillators[1].real]
    ['-0.3684', '0.2552']
    """
    channels, scheme = _prepare(model, states, transitions, mixing, keep_detectors)
    parts = jnp.zeros((2, *scheme.transitions.shape), real_dtype(scheme.kets))
    if start is not None:
        start = _in_units(start, "start", channels, scheme)
        parts = jnp.stack([start.real, start.imag])
    elif key is not None:
        check_key(key)
        parts = jax.random.normal(key, parts.shape, parts.dtype)
    found, residual = _fit(scheme, parts, optimizer, python_integer(steps, "steps", least=0))
    status = flag(Status.NOT_AN_ENSEMBLE, ~(residual <= tolerance))
    found *= jnp.asarray(channels.rate**0.5, found.dtype)
    table = cycle(*found.shape) if transitions is None else transitions
    detectors = channels.detectors(np.zeros(found.shape), table, mixing)
    found = conclude(found, status, throw)
    detectors = eqx.tree_at(lambda each: each[0].controller.settings, detectors, found)
    return OscillatorFit(found, residual, detectors, status)


@compiled
def _fit(scheme: Scheme, parts: Array, optimizer: Any, steps: int) -> tuple[Array, Array]:
    """Works on real and imaginary `parts`, which every optimiser treats alike."""

    def residual(parts: Array, scheme: Scheme) -> Array:
        return scheme.residual(jax.lax.complex(*parts))

    fixed = jax.lax.stop_gradient(scheme)

    def loss(parts: Array) -> Array:
        return (residual(parts, fixed) ** 2).sum()

    def step(_: Array, carry: tuple[Array, Any]) -> tuple[Any, Any]:
        parts, memory = carry
        value, slope = jax.value_and_grad(loss)(parts)
        change, memory = optax.with_extra_args_support(optimizer).update(
            slope, memory, parts, value=value, grad=slope, value_fn=loss
        )
        return optax.apply_updates(parts, change), memory

    parts = jax.lax.stop_gradient(parts)
    with jax.numpy_dtype_promotion("standard"):
        parts = jax.lax.fori_loop(0, steps, step, (parts, optimizer.init(parts)))[0]
    precision = 16 * float(jnp.finfo(parts.dtype).eps)
    solver: Any = optx.LevenbergMarquardt(rtol=precision, atol=precision)
    parts = optx.least_squares(residual, solver, parts, scheme, max_steps=100, throw=False).value
    return jax.lax.complex(*parts), optax.safe_norm(residual(parts, scheme).ravel(), 0.0)


def _prepare(
    model: QuantumModel, states: Any, transitions: Any, mixing: Any, keep_detectors: bool | None
) -> tuple[Channels, Scheme]:
    channels = Channels.of(model, keep_detectors)
    if isinstance(states, list | tuple):
        states = [as_array(each, "Each of `states`").squeeze() for each in states]
    kets = as_inexact(states, "`states`")
    if kets.shape[1:] != (model.dimension,) or not len(kets):
        raise ValueError(
            f"`states` must be kets, of shape (size, {model.dimension}), not {kets.shape}."
        )
    transitions = cycle(len(kets), len(channels.jumps)) if transitions is None else transitions
    controller = FiniteStateController(
        settings=np.zeros(np.shape(transitions)), transitions=transitions, mixing=mixing
    )
    if controller.states != len(kets) or controller.counters < len(channels.jumps):
        raise ValueError(
            f"`transitions` must have a row for each of the {len(kets)} states, and a column for "
            f"each of the model's {len(channels.jumps)} channel(s) and for each empty port."
        )
    wide, scaled = (
        complex_dtype(np.result_type(model.dtype, real_dtype(kets))),
        channels.dimensionless(),
    )
    jumps = jnp.asarray(scaled.padded(controller.counters), wide)
    mixing = np.eye(len(jumps))[None] if mixing is None else controller.mixing
    mixing = jnp.broadcast_to(jnp.asarray(mixing, wide), (len(kets), len(jumps), len(jumps)))
    scheme = Scheme(
        jnp.asarray(scaled.drift, wide),
        (mixing[..., None, None] * jumps[None, None]).sum(2),
        jnp.asarray(kets, wide),
        jnp.array(controller.transitions, jnp.int32),
    )
    size = abs(kets).max(1)
    invalid = flag(Status.BAD_KETS, ~((size > 0) & (size < np.inf)).all())
    return channels, enforce(scheme, worst(invalid, controller.status()))


def _in_units(oscillators: Any, name: str, channels: Channels, scheme: Scheme) -> Array:
    oscillators = as_inexact(oscillators, f"`{name}`")
    if oscillators.shape != scheme.transitions.shape:
        raise ValueError(
            f"`{name}` must have a row for each state and a column for each channel: the shape "
            f"{scheme.transitions.shape}, not {oscillators.shape}."
        )
    wide = scheme.kets.dtype
    return jnp.asarray(oscillators, wide) / jnp.asarray(channels.rate**0.5, wide)
