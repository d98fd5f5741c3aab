"""What the solver's time step may add to the error of a tilted result.

A solver estimates its relative error in a rate. An exponent such as -ln P inherits a multiple of
it, so at P = 1e-12 an error of 1% in the signal can double P.
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.models.classical.stepper import ClassicalStepper
from qhtjax.models.custom import FilterStepper
from qhtjax.models.hybrid.stepper import HybridStepper
from qhtjax.models.mixture.stepper import MixtureStepper
from qhtjax.models.quantum.planning import profile_of
from qhtjax.models.quantum.stepper import QuantumStepper
from qhtjax.models.quantum.timeline import Timeline
from qhtjax.solvers.exact import ExactMap
from qhtjax.solvers.solver import TOLERANCE
from qhtjax.solvers.stock import Stock
from qhtjax.tracing import array_module, held, is_concrete, now, run_once

# The evidence in a weak random signal grows as its fourth power. Against exact maps, ln P of
# monitored qubits was off by 1.6 to 8 times the solver's estimate.
_MAGNIFIED = 4
_FIRST_ORDER = 1 / 12  # of the norm of a step, for a stock solver


def exponent_error(steppers: Any) -> Any:
    """The relative standard error that the solver leaves in an exponent. It is 0 if exact."""
    error = _MAGNIFIED * _largest(held(steppers))
    return array_module(error).asarray(error, steppers[0].dtype)


def _largest(tree: Any) -> Any:
    """Over all the steppers within `tree`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: type(node) in _ERRORS)
    errors = [_ERRORS[type(node)](node) for node in nodes if type(node) in _ERRORS]
    return functools.reduce(array_module(errors).maximum, errors, 0.0)


def _quantum(stepper: QuantumStepper) -> Any:
    timeline, solver = stepper.timeline, stepper.solver
    error: Any = 0.0
    with now(is_concrete(timeline)):
        if stepper.structure.currents and not isinstance(solver, ExactMap):
            survey, _, peak = timeline.surveyed()
            if not timeline.judged:
                judge: Any = stepper.profile or profile_of(peak, stepper.structure, True)
                survey = survey.judged(judge)
            if isinstance(solver, Stock):
                return survey.norm * _FIRST_ORDER
            error += survey.error / solver.steps**2
        if timeline.equation.has_functions:
            error += run_once(Timeline.variation, timeline, np.array(solver.steps, np.int32))
        return _accepted(error, solver)


def _accepted(error: Any, solver: Any) -> Any:
    """Levels that are never visited can put `error` above the tolerance, which the run checks."""
    return array_module(error).minimum(error, getattr(solver, "tolerance", TOLERANCE))


def _mixed(stepper: MixtureStepper) -> Any:
    each = [eqx.filter_vmap(lambda x: jnp.asarray(_largest(x)))(x) for x in stepper.groups]
    return functools.reduce(jnp.maximum, (errors.max() for errors in each))


_ERRORS: dict[type, Any] = {
    QuantumStepper: _quantum,
    ClassicalStepper: lambda stepper: stepper.step_error,
    FilterStepper: lambda stepper: stepper.model.step_error(stepper.dt),
    MixtureStepper: _mixed,
    HybridStepper: lambda x: jnp.maximum(x.step_error, x.systems.map(_largest).max()),
}
