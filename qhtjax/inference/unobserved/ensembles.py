"""Smoothing as a finite sum over the possible true states (Eqs. 26 and 41).

The labels of those states are kept in a classical register beside the system. Unobserved clicks
move it, so the ordinary filter of the two gives each state with its probability.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.inference.unobserved.completion import completed, equation_of
from qhtjax.inference.unobserved.moments import Moments, smoothed_weights
from qhtjax.inference.unobserved.task import Task, filtered_states
from qhtjax.linear.sparse import dagger, dense
from qhtjax.models.adaptive.detector import Adaptive, plain_detectors
from qhtjax.models.detectors import Counter
from qhtjax.models.modulated import evaluate, map_matrices, terms
from qhtjax.models.quantum.equation import MasterEquation, as_density_matrix
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.solvers.coordinates import to_coordinates
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, compiled, complex_dtype, is_concrete


def allowed_impurity(dtype: Any) -> float:
    """Of a member of an ensemble, on average."""
    return 1e-6 if np.dtype(dtype) == np.float64 else 1e-4


def stays_on_levels(model: QuantumModel, unobserved: Sequence[Any]) -> bool:
    """Whether the true state is always one of the basis states, so that smoothing is classical."""
    whole = completed(model, unobserved)
    if not is_concrete(whole):
        return False
    counters, still = equation_of(whole).counters, equation_of(whole).current_operators
    still += [] if whole.hamiltonian is None else [whole.hamiltonian]

    def nonzero(value: Any) -> bool:
        return callable(value) or bool(np.any(value))

    def links(operator: Any) -> np.ndarray:
        used = [np.asarray(x.operator) != 0 for x in terms(operator) if nonzero(x.coefficient)]
        return np.any([np.zeros((whole.dimension,) * 2, bool), *used], 0)

    def permutes(pattern: np.ndarray) -> bool:
        return max(pattern.sum(0).max(), pattern.sum(1).max()) <= 1

    one = np.eye(whole.dimension, dtype=bool)
    blurred = [nonzero(x.dark_rate) or nonzero(x.local_oscillator) for x in counters]
    missed = [callable(x.efficiency) or np.any(x.efficiency != 1) for x in counters]
    return (
        np.count_nonzero(whole.initial) == 1
        and all(permutes(links(operator) | one) for operator in still)
        and all(
            permutes(links(counter.operator) | (one & (blur or miss)))
            for counter, blur, miss in zip(counters, blurred, missed, strict=True)
        )
    )


def sum_over_levels(task: Task) -> tuple[Moments, Array]:
    """Eq. 26."""
    states, status = filtered_states(task, task.model)
    return compiled(_over_levels)(task.effects[:, task.schedule.edges], states), status


def _over_levels(effects: Array, states: Array) -> Moments:
    weights = jnp.diagonal(effects.real * states.real, axis1=-2, axis2=-1)
    weights = weights / weights.sum(-1, keepdims=True)
    zero = jnp.zeros(weights.shape[:2], states.real.dtype)
    return Moments(
        jax.vmap(jax.vmap(jnp.diag))(weights.astype(states.dtype)), zero + 1, zero, weights
    )


class Click(NamedTuple):
    """An unobserved `counter` that takes the register from `source` to `target`."""

    source: int
    target: int
    counter: Any


def constant_parts(counter: Any, dtype: Any) -> tuple[Any, Any, Any, Any]:
    """A counter's operator, efficiency, dark rate and local oscillator, all complex."""
    if not isinstance(counter, Counter) or MasterEquation(None, (), (counter,), 1).varies:
        raise ValueError(Status.NO_FINITE_ENSEMBLE.message)
    parts = evaluate(counter.operator, 0.0, None, dtype), *counter.settings
    return tuple(jnp.asarray(part).astype(complex_dtype(dtype)) for part in parts)  # type: ignore[return-value]


def with_register(task: Task, clicks: Sequence[Click], size: int, first: int) -> QuantumModel:
    """The model beside a register of `size` states, which starts in `first`."""
    model, dtype = task.model, task.run.steppers[0].dtype
    labels = np.eye(size, dtype=dtype)

    def beside(matrix: Any, register: Any = labels) -> Any:
        matrix = dense(matrix)
        xp = array_module(matrix)
        return xp.kron(register.astype(matrix.dtype), xp.asarray(matrix))

    def widened(detector: Any) -> Any:
        return eqx.tree_at(lambda x: x.operator, detector, map_matrices(beside, detector.operator))

    detectors = [widened(each) for each in completed(model, ()).detectors]
    hamiltonian = 0 if model.hamiltonian is None else map_matrices(beside, model.hamiltonian)
    dissipators = []
    with jax.ensure_compile_time_eval(), jax.numpy_dtype_promotion("standard"):
        for source, target, counter in clicks:
            operator, efficiency, dark_rate, oscillator = constant_parts(counter, dtype)
            stay, move = (np.outer(labels[label], labels[source]) for label in (source, target))
            one, shift = jnp.eye(len(operator)), efficiency * oscillator.conj() * operator
            hamiltonian = hamiltonian + beside(-0.5j * (shift - dagger(shift)), stay)
            dissipators.append(beside(jnp.sqrt(efficiency) * (operator + oscillator * one), move))
            for rate, jump, step in ((1 - efficiency, operator, stay), (dark_rate, one, move)):
                if not is_concrete(rate) or rate:
                    dissipators.append(beside(jnp.sqrt(rate) * jump, step))
        initial = beside(as_density_matrix(model.initial), np.diag(labels[first]))
    return QuantumModel(
        hamiltonian=hamiltonian,
        initial=initial,
        detectors=detectors,
        dissipators=dissipators,
        truncated=False,
    )


def sum_over_controllers(task: Task) -> tuple[Moments, Array]:
    """Eq. 41, where each joint state of the unobserved controllers goes with one pure state."""
    groups = [each for each in task.unobserved if isinstance(each, Adaptive)]
    plain = [each for each in task.unobserved if not isinstance(each, Adaptive)]
    counted = all(isinstance(each, Counter) for each in plain_detectors(task.unobserved))
    if not (counted and all(group.finite for group in groups)):
        raise ValueError(Status.NO_FINITE_ENSEMBLE.message)
    labels = list(itertools.product(*(range(group.controller.states) for group in groups)))
    clicks = []
    for source, label in enumerate(labels):
        clicks += [Click(source, source, counter) for counter in plain]
        for k, (group, state) in enumerate(zip(groups, label, strict=True)):
            moves = zip(group.controller.transitions[state], group.in_state(state), strict=True)
            for after, counter in moves:
                target = labels.index((*label[:k], after, *label[k + 1 :]))
                clicks.append(Click(source, target, counter))
    first = labels.index(tuple(group.controller.initial for group in groups))
    states, status = filtered_states(task, with_register(task, clicks, len(labels), first))
    moments = compiled(_over_blocks)(task.effects[:, task.schedule.edges], states)
    impure = (1 - moments.purity > allowed_impurity(moments.purity.dtype)).any(1)
    return moments, worst(status, flag(Status.NO_FINITE_ENSEMBLE, impure))


def _over_blocks(effects: Array, states: Array) -> Moments:
    levels = effects.shape[-1]

    def one(effect: Array, state: Array) -> Moments:
        blocks = jnp.einsum("aiaj->aij", state.reshape(-1, levels, len(state) // levels, levels))
        weights = smoothed_weights(effect, to_coordinates(blocks).T)
        moments = Moments.of(to_coordinates(blocks).T, weights, False).with_matrices()
        return moments._replace(entropy=jnp.zeros_like(moments.purity), occupations=weights)

    return jax.vmap(jax.vmap(one))(effects, states)
