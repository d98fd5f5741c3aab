"""Choosing how to run a quantum model with adaptive detectors."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.adaptive.solver import FEW_LEVELS, AdaptiveSolver
from qhtjax.models.adaptive.stepper import AdaptiveStepper, Memory
from qhtjax.models.adaptive.switched import SwitchedEquation
from qhtjax.models.adaptive.wiring import Wired
from qhtjax.models.interface import Clock
from qhtjax.models.modulated import lift_functions
from qhtjax.models.quantum import planning
from qhtjax.models.quantum.equation import MasterEquation, as_density_matrix, state_status
from qhtjax.models.quantum.offsets import offset_status
from qhtjax.models.quantum.stepper import QuantumStepper
from qhtjax.models.quantum.stepper import initial_memory as quantum_memory
from qhtjax.models.quantum.structure import own_basis, rotate
from qhtjax.models.quantum.timeline import Timeline
from qhtjax.models.quantum.truncation import Truncated, leak_rates
from qhtjax.solvers.coordinates import to_coordinates
from qhtjax.solvers.counts import count_limit, largest_mean, likely_counts, may_overflow
from qhtjax.solvers.exact import ExactMap
from qhtjax.solvers.solver import AbstractBinSolver
from qhtjax.solvers.splitting import Splitting
from qhtjax.solvers.states import DensityMatrices
from qhtjax.solvers.stock import bin_solver
from qhtjax.solvers.survey import Survey
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, is_concrete, now, values_of

_MOST_LEVELS = 1024  # of controllers and system together
_TABULATED, _TABULATED_EACH_BIN = 256, 36  # coordinates up to which maps are matrices
_LEAST_ROOM = 0.2  # clicks a bin for which draws under a general controller prepare


def _by_kind(controls: Sequence[Wired]) -> tuple[tuple[Wired, ...], tuple[Wired, ...]]:
    """The finite-state controllers, and the general ones."""
    return tuple(x for x in controls if x.finite), tuple(x for x in controls if not x.finite)


def initial_memory(system: MasterEquation, controls: Sequence[Wired], state: Array) -> Memory:
    finite, general = _by_kind(controls)
    joint = jnp.asarray(SwitchedEquation(system, finite).starting_from(state))
    return Memory(quantum_memory(joint), tuple(each.init() for each in general))


def plan(
    system: MasterEquation,
    controls: Sequence[Wired],
    initial: Any,
    clock: Clock,
    solver: Any,
    dtype: Any,
    max_counts: int | None,
    draws: bool,
    truncated: Truncated,
) -> AdaptiveStepper:
    """See `AbstractModel.plan`."""
    solver = bin_solver(solver)
    finite, general = _by_kind(controls)
    _check_size(SwitchedEquation(system, finite))
    offset = offset_status(lift_functions(system), clock, dtype)
    leaks = leak_rates(lift_functions(system), clock, dtype, truncated)
    splits = isinstance(solver, Splitting)
    sparse = splits and not finite and system.dimension > FEW_LEVELS
    # A phase needs a normal operator to be diagonal, even if that fills the others.
    sparse = sparse and all(own_basis(each) is None for each in system.current_operators)
    system, _, basis = planning.in_best_form(system, solver, sparse, False, draws, True)
    state = as_density_matrix(initial)
    state = state if basis is None else rotate(state, basis)
    equation: Any = lift_functions(SwitchedEquation(system, finite))
    watch = system.dimension > planning.ALL_LEVELS_MATTER
    own_clock = clock if equation.varies else Clock(clock.dt, 1)
    timeline = Timeline(equation, own_clock, np.dtype(dtype), judged=not watch)
    concrete = is_concrete(timeline)
    values = values_of(timeline)
    survey, valid, peak = values.surveyed()
    valid = worst(valid, *(each.controller.status() for each in finite))
    status = worst(valid, offset, state_status(initial), clock.check_lengths(equation.lengths))
    known = is_concrete(values) and not valid

    counters, tabulate = len(system.counters), _tabulates(equation, solver)
    clicks, added = float(survey.clicks) if known else None, None
    if any(each.counters for each in general):
        added = _first_oscillators(general, clock, dtype)
        clicks = max(_LEAST_ROOM, 2 * (math.sqrt(clicks or 0) + math.sqrt(added)) ** 2)
        max_counts = max_counts or solver.max_counts or likely_counts(clicks)
    most = count_limit(
        solver.max_counts, max_counts, draws, clicks, counters, tabulate and added is None
    )
    if draws and counters:
        status = worst(status, flag(Status.TOO_MANY_COUNTS, may_overflow(survey.clicks, most)))
    signal = float(survey.signal) if known else None
    structure = dataclasses.replace(
        planning.structure_of(system, dtype, signal, splits=splits),
        states=DensityMatrices(equation.dimension),
        max_counts=most,
        tabulate=tabulate,
    )

    resolved, survey = planning.resolve(solver, survey, values, structure, known)
    phased = tuple(channel for each in general for channel in each.currents)
    solver = AdaptiveSolver(
        resolved.max_counts, resolved, equation.blocks, phased, added is not None
    )
    status = worst(status, solver.status(survey, structure))
    if splits and any(not (structure.diagonal[k] or structure.nilpotency[k]) for k in phased):
        # Outside its eigenbasis, the factors of so strong a measurement would cancel badly.
        too_strong = survey.strong & (survey.signal > 4 * math.sqrt(solver.steps))
        status = worst(status, flag(Status.TOO_COARSE, too_strong))
    if equation.has_functions or general:
        status = worst(status, clock.check_resolution())

    strong = survey.strong & splits
    basis = None if basis is None else equation.lift(basis)
    leaks = None if leaks is None else array_module(leaks).tile(leaks, equation.blocks)
    judge = planning.profile_of(peak, structure, watch)
    joint = QuantumStepper(
        timeline=timeline,
        maps=planning.constant_maps(timeline, solver, structure),
        initial=to_coordinates(equation.starting_from(state)).astype(dtype),
        basis=basis,
        status=status,
        strong=strong,
        pure=None,
        surely_strong=concrete and bool(strong),
        solver=solver,
        structure=structure,
        support=tuple(range(equation.dimension**2)),
        profile=judge,
        precision=timeline.dtype,
        traced=not concrete,
        **planning.leak_means(leaks, basis, structure.states, system.is_sparse),
        **planning.held_levels(timeline, survey, solver, structure, draws),
    )
    crowded = _room_for_counts(survey, most) if draws and added is not None else np.inf
    return AdaptiveStepper(
        status, joint, general, clock, array_module(crowded).asarray(crowded, dtype)
    )


def _check_size(equation: SwitchedEquation) -> None:
    if equation.dimension > _MOST_LEVELS:
        raise ValueError(
            f"The controllers' {equation.blocks:,} state(s) times the system's levels make "
            f"{equation.dimension:,}, and the limit with adaptive detectors is {_MOST_LEVELS:,}. "
            "A controller that switches at bin edges counts as one state."
        )


def _tabulates(equation: SwitchedEquation, solver: AbstractBinSolver) -> bool:
    """Counters alone need tables only within the blocks."""
    size, exact = equation.dimension**2, isinstance(solver, ExactMap)
    if not (exact or equation.system.current_detectors):
        size //= equation.blocks
    return size <= (_TABULATED_EACH_BIN if equation.varies and not exact else _TABULATED)


def _first_oscillators(general: Sequence[Wired], clock: Clock, dtype: Any) -> float:
    """`Σ|α|²dt` of the general controllers at the start, or 0 if that is not known."""
    with now(is_concrete(general)):
        values = [
            each.settings(each.init(), jnp.asarray(clock.start, dtype))[0] for each in general
        ]
    if not is_concrete(values):
        return 0.0
    total = sum(abs(complex(x)) ** 2 for x in jax.tree.leaves(values)) * float(clock.dt)
    return total if math.isfinite(total) else 0.0


def _room_for_counts(survey: Survey, max_counts: int) -> Any:
    """The largest `Σ|α|²dt` at which more than `max_counts` clicks in a bin are negligible."""
    return (largest_mean(max_counts) ** 0.5 - survey.clicks**0.5) ** 2
