"""Choosing between dense and sparse operators, and between density matrices and kets.

Kets are always used, and shown, where `gives_kets` holds. Otherwise they are used only where they
change nothing: for at most one detector of currents, whose bins keep a pure state pure.
"""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.interface import AbstractStepper, Clock
from qhtjax.models.modulated import pin_functions
from qhtjax.models.quantum import planning
from qhtjax.models.quantum.equation import MasterEquation, as_density_matrix, check_size
from qhtjax.models.quantum.large import planning as large
from qhtjax.models.quantum.large.pulses import lasting_part
from qhtjax.models.quantum.large.stepper import LargeStepper
from qhtjax.models.quantum.large.structure import commute, is_reducible, is_understood, matrices
from qhtjax.models.quantum.large.timeline import is_known
from qhtjax.models.quantum.offsets import offset_status
from qhtjax.models.quantum.planning import TABULATED, Request
from qhtjax.models.quantum.stepper import KetMemory, Memory
from qhtjax.models.quantum.timeline import Timeline
from qhtjax.models.quantum.truncation import Truncated
from qhtjax.solvers.formats import dense, structured
from qhtjax.solvers.holding import nothing_held
from qhtjax.solvers.large.survey import Profile
from qhtjax.solvers.sparse import Dense
from qhtjax.solvers.splitting import Splitting
from qhtjax.status import Status
from qhtjax.tracing import array_module, compiled, complex_dtype, is_concrete, now, run_once

SMALL = 6  # levels up to which operators are always dense
SHOWN_AS_MATRICES = 64  # levels up to which results always hold density matrices

_MOST_TERMS = 32  # of a half step, beyond which a table is cheaper where there can be one
KETS_NEED = (
    "Kets need a ket as `initial`, no `dissipators`, detectors that commute, and efficiencies of 1 "
    "and dark rates of 0 that are not traced: under `jit`, close over the model or build it "
    "inside. For a lossy model, use `qht.filter_wavefunctions`."
)


def _loses_nothing(equation: MasterEquation, initial: Any) -> bool:
    perfect = all(is_known(detector.efficiency, 1) for detector in equation.detectors)
    perfect &= all(is_known(counter.dark_rate, 0) for counter in equation.counters)
    return initial.ndim == 1 and not equation.dissipators and perfect


def allows_kets(equation: MasterEquation, initial: Any) -> bool:
    """Detectors must commute, since a bin does not say in which order they acted."""
    pairs = itertools.combinations([detector.operator for detector in equation.detectors], 2)
    return _loses_nothing(equation, initial) and all(commute(*x) for x in pairs)


def gives_kets(equation: MasterEquation, initial: Any) -> bool:
    return equation.dimension > SHOWN_AS_MATRICES and allows_kets(equation, initial)


def initial_state(equation: MasterEquation, initial: Any, dtype: Any) -> Array:
    if gives_kets(equation, initial):
        return jnp.asarray(
            initial / array_module(initial).linalg.norm(initial), complex_dtype(dtype)
        )
    check_size(equation.dimension, KETS_NEED)
    return jnp.asarray(as_density_matrix(initial), complex_dtype(dtype))


def initial_memory(state: Array) -> KetMemory | Memory:
    held, leaked = nothing_held(len(state), state.real.dtype), jnp.zeros((), state.real.dtype)
    if state.ndim == 1:
        return KetMemory(state, held, leaked)
    return Memory(state, jnp.eye(len(state), dtype=state.dtype), held, leaked)


def resumed(initial: Any, memory: Any) -> Any:
    """The `initial` with which a stream goes on: a density matrix, once it has held one."""
    unchanged = len(initial) <= SHOWN_AS_MATRICES or isinstance(memory, KetMemory)
    return initial if unchanged else as_density_matrix(initial)


def plan(
    equation: MasterEquation,
    initial: Any,
    clock: Clock,
    solver: Any,
    dtype: Any,
    max_counts: int | None,
    draws: bool,
    truncated: Truncated,
    alone: int = 0,
) -> AbstractStepper:
    """See `AbstractModel.plan` and `Request`."""
    arguments = equation, initial, clock, solver, dtype, max_counts, draws
    if gives_kets(equation, initial):
        return plan_kets(*arguments, truncated, alone)
    check_size(equation.dimension, KETS_NEED)
    if equation.dimension > SMALL and _is_plain(solver):
        stepper = _plan_sparse(_request(*arguments, truncated, alone))
        if stepper is not None:
            return stepper
    return planning.plan(*arguments, truncated=truncated)


def plan_kets(
    equation: MasterEquation,
    initial: Any,
    clock: Clock,
    solver: Any,
    dtype: Any,
    max_counts: int | None,
    draws: bool,
    truncated: Truncated,
    alone: int = 0,
) -> LargeStepper:
    """A run on kets, at any size and for any detectors. The caller vouches that nothing is lost."""
    if not _is_plain(solver):
        raise ValueError(
            "A model that runs on kets takes neither sub-steps nor another solver. Use a smaller "
            "`dt`, or give `initial` as a density matrix."
        )
    request = _request(equation, initial, clock, solver, dtype, max_counts, draws, truncated, alone)
    return large.plan(request, kets=True, shows_kets=True)


def _is_plain(solver: Any) -> bool:
    return solver is None or (isinstance(solver, Splitting) and solver.steps == 1)


def _request(
    equation: MasterEquation, initial: Any, clock: Clock, solver: Any, *rest: Any
) -> Request:
    equation = pin_functions(equation).map_matrices(structured)
    return Request(equation, initial, clock, solver or Splitting(), *rest)


def _may_need_slices(request: Request) -> bool:
    """Whether a local oscillator is steep in some bin. If that is not known, the run checks it."""
    equation = request.equation
    if not equation.has_ramps or not is_concrete(equation.counters, request.clock):
        return False
    counting = MasterEquation(None, (), tuple(equation.counters), equation.dimension)
    timeline = Timeline(counting.map_matrices(dense), request.clock, np.dtype(request.dtype))
    with now(True):
        return bool(compiled(Timeline.is_ever_steep)(timeline))


def _plan_sparse(request: Request) -> LargeStepper | None:
    """A stepper that shows density matrices, unless the dense one would do better."""
    equation, dimension = request.equation, request.equation.dimension
    kets = _loses_nothing(equation, request.initial) and not request.clock.piece
    kets &= len(equation.detectors) <= 1 and not equation.counters
    table = dimension <= TABULATED and not equation.varies
    parts = [part for operator in equation.operators for part in matrices(operator)]
    if not all(is_understood(each.operator) for each in equation.current_detectors):
        return None
    if not request.draws and dimension <= SHOWN_AS_MATRICES and _may_need_slices(request):
        return None
    if is_concrete(offset := offset_status(equation, request.clock, request.dtype)) and offset:
        return None
    if not kets and any(isinstance(part, Dense) for part in parts):
        return None
    if (
        not kets
        and table
        and (equation.counters or not equation.detectors or not is_concrete(equation))
    ):
        return None

    stepper = large.plan(request, kets=kets, shows_kets=False)
    # Only the dense stepper holds up levels in the basis of the measurement, and takes sub-steps.
    bases = [basis for basis in stepper.timeline.bases if basis is not None]
    if bases and not request.draws:
        lasting = lasting_part(equation, request.clock, request.dtype) or equation
        if any(is_reducible(lasting, basis) for basis in bases):
            return None
    if is_concrete(stepper.status) and stepper.status == Status.TOO_COARSE:
        return None
    if table and is_concrete(equation):
        if stepper.status or stepper.recipe.polynomial.cost > _MOST_TERMS:  # type: ignore[union-attr]
            return None
        uniform = np.full(dimension, 1 / dimension, request.dtype)
        settings = uniform, stepper.recipe, stepper.solver.tolerance
        if np.asarray(run_once(Profile.status, stepper.profile, *settings)):
            return None
    return stepper
