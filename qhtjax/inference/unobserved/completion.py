"""A model completed by detectors of all that it loses, and the check that they are just that."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.sparse import dagger, norm, times
from qhtjax.models.adaptive.controllers import Seen
from qhtjax.models.adaptive.detector import Adaptive, plain_detectors
from qhtjax.models.detectors import AbstractDetector, Counter
from qhtjax.models.gaussian.system import combine
from qhtjax.models.interface import Clock
from qhtjax.models.modulated import OperatorSum, Term, lift_functions, terms
from qhtjax.models.quantum.equation import INPUT_TOLERANCE, MasterEquation
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.status import Status, flag
from qhtjax.tracing import array_module, is_concrete, run_once


def as_detectors(unobserved: Any) -> tuple[Any, ...]:
    kinds = AbstractDetector | Adaptive
    several = isinstance(unobserved, Sequence)
    detectors = tuple(unobserved) if several else (unobserved,)
    if not all(isinstance(each, kinds) for each in detectors):
        raise ValueError(
            "`unobserved` takes a list of detectors, such as `[qht.Counter(L)]` or "
            "`[qht.Homodyne(L)]` for a lost operator L."
        )
    return detectors


def completed(model: QuantumModel, unobserved: Sequence[Any]) -> QuantumModel:
    """`model` with `unobserved` in place of its losses. Their channels come last.

    Its truncation is not watched, since one true state may stray where few do.
    """
    observed = [_observed_part(detector, model.channels) for detector in model.detectors]
    return QuantumModel(
        hamiltonian=model.hamiltonian,
        initial=model.initial,
        detectors=[*observed, *unobserved],
        truncated=False,
    )


def equation_of(model: QuantumModel) -> MasterEquation:
    detectors = plain_detectors(model.detectors)
    return MasterEquation(model.hamiltonian, model.dissipators, detectors, model.dimension)


def lost_parts(model: QuantumModel) -> list[tuple[Any, AbstractDetector | None]]:
    """The `dissipators`, then `√(1 - η) L` of each detector that may miss some, with that one."""
    missed = [
        (_scaled(each.operator, combine(_root_of_rest, (each.efficiency, 0))), each)
        for each in plain_detectors(model.detectors)
        if not _is_perfect(each)
    ]
    return [*((operator, None) for operator in model.dissipators), *missed]


def _is_perfect(detector: AbstractDetector) -> bool:
    efficiency = detector.efficiency
    known = not callable(efficiency) and is_concrete(efficiency)
    return known and bool((np.asarray(efficiency) == 1).all())


def _root(efficiency: Any) -> Any:
    return array_module(efficiency).sqrt(efficiency)


def _root_of_rest(efficiency: Any) -> Any:
    return _root(1 - efficiency)


def _product(first: Any, second: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return first * second


def _times(first: Any, second: Any) -> Any:
    return combine(_product, (first, 0), (second, 0))


def _scaled(operator: Any, factor: Any) -> OperatorSum:
    """The matrices are left as they are, so that what is known of them stays known."""
    return OperatorSum(
        tuple(Term(_times(factor, term.coefficient), term.operator) for term in terms(operator))
    )


def _observed_part(detector: Any, channels: tuple[int, int]) -> Any:
    """A perfect detector of `√η L`, which gives the same record."""
    if isinstance(detector, Adaptive):
        return _observed_group(detector, channels)
    if _is_perfect(detector):
        return detector
    root = combine(_root, (detector.efficiency, 0))
    settings = dict(zip(detector.setting_names[1:], detector.settings[1:], strict=True))
    if isinstance(detector, Counter):
        settings["local_oscillator"] = _times(root, detector.local_oscillator)
    return type(detector)(_scaled(detector.operator, root), **settings)


def _observed_group(group: Adaptive, channels: tuple[int, int]) -> Adaptive:
    shares = [x.efficiency if isinstance(x, Counter) else np.ones(()) for x in group.detectors]
    if any(callable(share) or share.ndim for share in shares):
        raise ValueError("Give each observed adaptive counter a constant `efficiency`.")
    roots = _root(array_module(shares).stack(shares))
    controller = group.controller
    if not group.finite:
        controller = _Confined(controller, roots, channels)
    else:
        mixed = roots[group.counted]
        if controller.mixing is not None and is_concrete(mixed) and np.ptp(mixed):
            raise ValueError(
                "What these counters lose depends on their controller's `mixing`, so no fixed "
                "detectors make it up. Give them one `efficiency`."
            )
        table = combine(_product, (roots[None], 2), (controller.settings, 2))
        controller = eqx.tree_at(lambda each: each.settings, controller, table)
    return Adaptive([_observed_part(each, channels) for each in group.detectors], controller)


class _Confined(eqx.Module):
    """A controller that sees only the first `channels`, with its settings times `factors`."""

    controller: Any
    factors: Array
    channels: tuple[int, int] = eqx.field(static=True)

    def init(self) -> Any:
        return self.controller.init()

    def settings(self, state: Any, time: Array) -> Any:
        given = self.controller.settings(state, time)
        values = given if isinstance(given, Sequence) else jnp.atleast_1d(given)
        return tuple(_product(x, factor) for x, factor in zip(values, self.factors, strict=True))

    def update(self, state: Any, seen: Seen) -> Any:
        increments, counts = seen.all_increments, seen.all_counts
        seen = seen._replace(
            all_increments=increments[: self.channels[0]], all_counts=counts[: self.channels[1]]
        )
        return self.controller.update(state, seen)


def audit(
    model: QuantumModel, unobserved: Sequence[Any], clock: Clock, dtype: Any
) -> tuple[Any, Any]:
    """The `Status` of `unobserved` as all of the model's loss, in every bin.

    Also returns a bound on the clicks in a bin from the operator of each unobserved counter.
    """
    hidden, size = plain_detectors(unobserved), model.dimension
    lost = MasterEquation(None, model.dissipators, plain_detectors(model.detectors), size)
    found = MasterEquation(None, tuple(each.operator for each in hidden), (), size)
    bins = int(clock.bins) if lost.varies or found.varies else 1
    counted = tuple(isinstance(each, Counter) for each in hidden)
    equations = lift_functions((lost, found))
    result = run_once(_audit, *equations, clock, bins, counted, np.dtype(dtype))
    return jax.device_get(result) if is_concrete(result) else result


def _audit(
    lost: MasterEquation,
    found: MasterEquation,
    clock: Clock,
    bins: int,
    counted: tuple[bool, ...],
    dtype: Any,
) -> tuple[Array, Array]:
    def one(bin: Array) -> tuple[Array, list[Array]]:
        first, second = (
            equation.generator(clock.time(bin, 0.5), dtype, bin).per_step(clock.dt)
            for equation in (lost, found)
        )
        loss, given = first.flow(currents=False, clicks=False), second.dissipators
        weights = jnp.concatenate([loss.weights, -jnp.ones(len(given), dtype)])
        cancel = _cancel(*jax.lax.stop_gradient((jnp.concatenate([loss.jumps, given]), weights)))
        return cancel, [norm(given[k]) ** 2 for k in np.flatnonzero(counted)]

    batch = min(bins, max(1, 4096 // lost.dimension**2))
    cancel, clicks = jax.lax.map(one, jnp.arange(bins, dtype=jnp.int32), batch_size=batch)
    return flag(Status.BAD_UNOBSERVED, ~cancel.all()), jnp.asarray(
        [each.max() for each in clicks], dtype
    )


def _cancel(operators: Array, weights: Array) -> Array:
    """Whether `Σ weight·D[L]` is zero, up to rounding in the operators.

    Each direction in their span is judged by its own size, so a weak channel is not overlooked.
    """
    count, size = operators.shape[:2]
    if not count:
        return jnp.array(True)
    scales = jnp.linalg.norm(operators.reshape(count, -1), axis=1)
    allowed = INPUT_TOLERANCE * jnp.where(weights != 0, scales, 0).max()
    operators, signs = times(jnp.sqrt(abs(weights)), operators), jnp.sign(weights)
    means = jnp.trace(operators, axis1=1, axis2=2) / size
    traceless = operators - means[:, None, None] * jnp.eye(size, dtype=means.dtype)[None]
    left, sizes, _ = jnp.linalg.svd(traceless.reshape(count, -1), full_matrices=False)
    excess = abs(dagger(left) @ (signs.astype(left.dtype)[:, None] * left))
    jumps = excess * jnp.outer(sizes, sizes) <= allowed * (sizes[:, None] + sizes[None, :])
    shift = times(signs, times(means.conj(), traceless)).sum(0)  # acts as a Hamiltonian
    turns = jnp.linalg.norm(shift - dagger(shift)) * math.sqrt(size)
    return jumps.all() & (turns * INPUT_TOLERANCE <= 4 * allowed**2)
