"""Smoothing a hidden chain or diffusion, which may drive a quantum system."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array

from qhtjax.engine.backward import Held
from qhtjax.inference.effects import cell_weights, plan_linear
from qhtjax.inference.reports import if_any
from qhtjax.inference.smoothing.products import combine
from qhtjax.inference.smoothing.result import Smoothed
from qhtjax.models.classical.functions import as_observables
from qhtjax.models.interface import AbstractModel
from qhtjax.models.linear_form import AbstractLinearForm
from qhtjax.records.record import Record


def smooth_hidden(
    model: AbstractModel,
    record: Record,
    *,
    observables: Sequence[Any] | None,
    save_states: bool,
    solver: Any,
    throw: bool,
    **options: Any,
) -> Smoothed:
    run, form = plan_linear(model, record, solver, throw)
    points, cells = model.hidden_points, form.space.cells
    values = coordinates = None
    if (observables := if_any(observables)) is not None:
        values = as_observables(observables, points, cells)
    if np.issubdtype(points.dtype, np.floating):
        coordinates = points.reshape(-1, *(points.shape[len(cells) :] or (1,))).T
    times, (states, expectations, means), total, status = combine(
        run, form, _Posterior(values, coordinates, save_states), throw=throw, **options
    )
    return Smoothed(
        times=times,
        states=states,
        expectations=expectations,
        means=means,
        log_likelihood=total,
        status=status,
    )


class _Posterior(eqx.Module):
    """Bayes's rule (Eq. 6), and the means of some `(functions, cells)` values."""

    observables: Any
    coordinates: Any
    states: bool = eqx.field(static=True)

    def __call__(self, form: AbstractLinearForm, state: Held, effect: Held, edge: Array) -> Any:
        weights = cell_weights(form.space, state, effect).T
        weights /= weights.sum(1, keepdims=True)
        means = jax.tree.map(
            lambda values: weights @ values.T.astype(weights.dtype),
            (self.observables, self.coordinates),
        )
        return weights.reshape(-1, *form.space.cells) if self.states else None, *means
