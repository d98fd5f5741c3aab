"""What the state and the effect say together: weak values, and the results of past measurements."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.engine.backward import Held
from qhtjax.inference.effects import largest_exponent, plan_linear
from qhtjax.inference.reports import readout_of
from qhtjax.inference.smoothing.products import combine, depths_of, jordan_product
from qhtjax.inference.smoothing.result import Smoothed
from qhtjax.linear.sparse import dagger
from qhtjax.models.discrete import kraus as operators
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.interface import AbstractModel
from qhtjax.models.linear_form import AbstractLinearForm
from qhtjax.models.quantum.structure import rotate
from qhtjax.records.record import Record
from qhtjax.solvers.coordinates import NO_WEIGHT
from qhtjax.status import enforce, worst
from qhtjax.tracing import is_concrete

_ROUNDING = 16  # in units of eps: a sum this much smaller than its terms is taken for zero


class PastProbabilities(eqx.Module):
    """The result of `past_probabilities`, whose `probabilities` are `(..., edges, outcomes)`."""

    times: Array
    probabilities: Array
    status: Array


def weak_values(
    model: AbstractModel,
    record: Record,
    *,
    final_effect: Any = None,
    observables: Sequence[Any] | None = None,
    save_every: int | None = 1,
    save_states: bool = True,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> Smoothed:
    """The smoothed weak-value state `(Eρ + ρE)/(2 tr Eρ)` (Eq. 8 of the paper on smoothing).

    It is Hermitian with trace 1, but need not be positive. Its expectation of a Hermitian operator
    is the real part of that operator's weak value. The options are those of `retrofilter`.

    >>> import qhtjax as qht
    >>> from qhtjax.operators import sigma_z
    >>> idle = qht.DiscreteModel(kraus=[[[1, 0], [0, 1]]], initial=[0.8, 0.6])
    >>> options = {"final_effect": [1, -1], "observables": [sigma_z]}
    >>> result = qht.weak_values(idle, qht.Record(outcomes=[0]), **options)
    >>> print(f"{result.expectations[0, 0]:.3f}")
    7.000
    """
    run, form = _plan_quantum(model, record, solver, throw, "weak_values")
    times, (states, expectations), total, status = combine(
        run,
        form,
        _WeakValue(readout_of(form.stepper, observables), save_states),
        final_effect=final_effect,
        save_every=save_every,
        throw=throw,
        progress=progress,
    )
    return Smoothed(
        times=times, states=states, expectations=expectations, log_likelihood=total, status=status
    )


class _WeakValue(eqx.Module):
    readout: Callable[..., Array] | None
    states: bool = eqx.field(static=True)

    def __call__(self, form: AbstractLinearForm, state: Held, effect: Held, edge: Array) -> Any:
        vectors = jordan_product(form.space, state, effect)
        unpacked = form.unpack(form.space.lay_out(vectors))
        return (
            form.stepper.expose(unpacked, edge) if self.states else None,
            None if self.readout is None else self.readout(form.stepper, unpacked, edge),
        )


def past_probabilities(
    model: AbstractModel,
    record: Record,
    *,
    kraus: Any,
    final_effect: Any = None,
    save_every: int | None = 1,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> PastProbabilities:
    """The chances of the outcomes of one measurement in the past, given the whole record.

    At each saved edge, they are for an unread measurement made at that time and no other. They
    are proportional to `Σ tr(E KρK†)`, over the operators K of the outcome. All are zero at an
    edge where no outcome makes the record possible.

    Args:
        kraus: For each outcome, an operator or a list of them, as in `DiscreteModel`.

    >>> import numpy as np, qhtjax as qht
    >>> boxes = qht.DiscreteModel(kraus=[np.eye(3)], initial=np.ones(3) / 3**0.5)
    >>> look = [np.diag([1, 0, 0]), np.diag([0, 1, 1])]  # in the first box only
    >>> past = qht.past_probabilities(
    ...     boxes, qht.Record(outcomes=[0]), kraus=look, final_effect=[1, 1, -1]
    ... )
    >>> print(f"{past.probabilities[0, 0]:.3f}")
    1.000
    """
    run, form = _plan_quantum(model, record, solver, throw, "past_probabilities")
    kraus, levels = operators.with_all_axes(operators.gather(kraus)), form.space.levels
    if len(kraus) > 1 or kraus.shape[-1] != levels:
        raise ValueError(
            f"`kraus` must be one measurement: for each outcome, a ({levels}, {levels}) operator "
            "or a list of them."
        )
    valid = operators.kraus_status(kraus)
    if throw and is_concrete(valid):
        enforce(None, valid)
    if (basis := form.space.basis) is not None:
        turned = [rotate(matrix, basis) for matrix in kraus.reshape(-1, levels, levels)]
        kraus = operators.stack(turned).reshape(kraus.shape)
    times, probabilities, _, status = combine(
        run._replace(status=worst(run.status, valid)),
        form,
        _Measurement(kraus[0]),
        final_effect=final_effect,
        save_every=save_every,
        throw=throw,
        progress=progress,
    )
    return PastProbabilities(times, probabilities, status)


class _Measurement(eqx.Module):
    kraus: Array  # (outcomes, operators, d, d)
    disturbs: ClassVar[bool] = True

    def __call__(self, form: AbstractLinearForm, state: Held, effect: Held, edge: Array) -> Array:
        space = form.space
        lanes, levels = state.vectors.shape[1], space.levels

        def parts(held: Held) -> tuple[Array, Array, Array]:
            matrices = space.blocks(held.vectors).reshape(lanes, -1, 1, 1, levels, levels)
            masses, depths = (
                x.T.reshape(lanes, -1, levels)
                for x in (jax.lax.stop_gradient(space.masses(held.vectors)), depths_of(space, held))
            )
            return matrices, jnp.where(masses > 0, jnp.log(masses), NO_WEIGHT), depths

        (after, later, rows), (before, earlier, columns) = parts(effect), parts(state)
        # The depths move into the operators, scaled so that the likeliest passage has weight 1.
        depths = rows[..., :, None] + columns[..., None, :]
        logs = later[..., :, None] + earlier[..., None, :] - depths
        linked = (self.kraus != 0).any((0, 1))[None, None]
        shift = jnp.where(linked, logs, NO_WEIGHT).max((1, 2, 3), keepdims=True)
        lifts = jnp.minimum(-depths - jax.lax.stop_gradient(shift), largest_exponent(logs))
        factors = jnp.exp(lifts / 2).astype(before.dtype)[:, :, None, None]
        kraus = self.kraus.astype(before.dtype)[None, None] * factors
        weights = ((after @ kraus) * (before @ dagger(kraus)).mT).real.sum((1, 3, 4, 5))
        weights -= jax.lax.stop_gradient(jnp.minimum(weights, 0))
        total = weights.sum(1, keepdims=True)
        impossible = total < _ROUNDING * float(jnp.finfo(total.dtype).eps) * _largest_term(
            after, kraus, before
        )
        return jnp.where(impossible | (total == 0), 0, weights / jnp.where(total == 0, 1, total))


def _largest_term(effects: Array, kraus: Array, states: Array) -> Array:
    """Of the sum over levels in `tr(E KρK†)`, as `(lanes, 1)`."""
    later, earlier = (jnp.diagonal(x, axis1=-2, axis2=-1).real for x in (effects, states))
    terms = later[..., :, None] * abs(jax.lax.stop_gradient(kraus)) ** 2 * earlier[..., None, :]
    return terms.max((1, 2, 3, 4, 5))[:, None]


def _plan_quantum(model: Any, record: Record, solver: Any, throw: bool, name: str) -> Any:
    if not isinstance(model, GaussianModel):
        run, form = plan_linear(model, record, solver, throw)
        if form.space.dimension is not None:
            return run, form
    raise ValueError(
        f"`{name}` needs a quantum system with levels. For other models, use `qht.smooth`."
    )
