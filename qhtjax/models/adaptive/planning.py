"""Choosing how to run a quantum model with adaptive detectors."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from qhtjax.models.adaptive.solver import FEW_LEVELS, AdaptiveSolver
from qhtjax.models.adaptive.stepper import AdaptiveStepper, Limits, Memory
from qhtjax.models.adaptive.switched import SwitchedEquation
from qhtjax.models.adaptive.wiring import Wired
from qhtjax.models.interface import Clock
from qhtjax.models.modulated import pin_functions
from qhtjax.models.quantum import planning, routes
from qhtjax.models.quantum.equation import MasterEquation, as_density_matrix, state_status
from qhtjax.models.quantum.offsets import offset_status
from qhtjax.models.quantum.stepper import QuantumStepper
from qhtjax.models.quantum.structure import is_diagonal, measurement_basis, nilpotency, rotate
from qhtjax.models.quantum.timeline import Timeline
from qhtjax.models.quantum.truncation import Truncated, leak_rates
from qhtjax.solvers.bin_map import Structure
from qhtjax.solvers.coordinates import to_coordinates
from qhtjax.solvers.counts import NEGLIGIBLE, count_limit, likely_counts, may_overflow
from qhtjax.solvers.exact import ExactMap
from qhtjax.solvers.formats import dense
from qhtjax.solvers.solver import AbstractBinSolver
from qhtjax.solvers.splitting import Splitting
from qhtjax.solvers.stages import TAYLOR_REACH, Taylor
from qhtjax.solvers.stock import Stock
from qhtjax.solvers.survey import Survey
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, compiled, is_concrete, now, run_once

_MOST_LEVELS = 1024  # of controllers and system together
_TABULATED, _TABULATED_EACH_BIN = 256, 36  # coordinates up to which maps are matrices
_ALL_LEVELS_MATTER = 6  # above this, the step is judged on the states that the run visits
_LEAST_ROOM = 0.2  # clicks a bin for which draws under a general controller prepare
_MOST_TAYLOR_STEPS = 10_000


def _by_kind(controls: Sequence[Wired]) -> tuple[tuple[Wired, ...], tuple[Wired, ...]]:
    """The finite-state controllers, and the general ones."""
    return tuple(x for x in controls if x.finite), tuple(x for x in controls if not x.finite)


def initial_memory(system: MasterEquation, controls: Sequence[Wired], state: Array) -> Memory:
    finite, general = _by_kind(controls)
    joint = jnp.asarray(SwitchedEquation(system, finite).starting_from(state))
    return Memory(routes.initial_memory(joint), tuple(each.init() for each in general))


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
    solver = Splitting() if solver is None else solver
    solver = solver if isinstance(solver, AbstractBinSolver) else Stock(solver=solver)
    finite, general = _by_kind(controls)
    _check_size(SwitchedEquation(system, finite))
    offset = offset_status(pin_functions(system), clock, dtype)
    leaks = leak_rates(pin_functions(system), clock, dtype, truncated)
    system, state = system.map_matrices(dense), as_density_matrix(initial)
    powers, basis = tuple(map(nilpotency, system.current_operators)), measurement_basis(system)
    if basis is not None:
        system, state = system.map_matrices(lambda x: rotate(x, basis)), rotate(state, basis)
    equation: Any = pin_functions(SwitchedEquation(system, finite))
    timeline = Timeline(equation, clock if equation.varies else Clock(clock.dt, 1), np.dtype(dtype))
    concrete = is_concrete(timeline)
    with now(concrete):
        survey, valid = compiled(Timeline.survey)(timeline)
    if concrete:
        survey, valid = jax.device_get((survey, valid))
    valid = worst(valid, *(each.controller.status() for each in finite))
    status = worst(valid, offset, state_status(initial), clock.check_lengths(equation.lengths))
    known = concrete and not valid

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
    diagonal = tuple(map(is_diagonal, system.current_operators))
    structure = Structure(
        equation.dimension, diagonal, powers, system.current_sources, counters, most, tabulate
    )

    watch = system.dimension > _ALL_LEVELS_MATTER and structure.currents > 0
    survey = dataclasses.replace(survey, error=0 * survey.error) if watch else survey
    resolved, survey = planning.resolve(solver, survey, timeline, structure, known)
    taylor, stiff = None, np.inf
    if added is not None:
        asked = getattr(solver, "taylor_steps", None) or (None if known else 1)
        taylor, stiff = _room(resolved, asked, survey, equation, added, most, dtype)
    phased = tuple(channel for each in general for channel in each.currents)
    solver = AdaptiveSolver(resolved.max_counts, resolved, equation.blocks, phased, taylor)
    status = worst(status, solver.status(survey, structure))
    if isinstance(resolved, Splitting) and any(not (diagonal[k] or powers[k]) for k in phased):
        # Outside its eigenbasis, the factors of so strong a measurement would cancel badly.
        too_strong = survey.strong & (survey.signal > 4 * math.sqrt(solver.steps))
        status = worst(status, flag(Status.TOO_COARSE, too_strong))
    if equation.has_functions or general:
        status = worst(status, clock.check_resolution())

    maps = None
    if not equation.varies:
        with now(concrete):
            maps = run_once(Timeline.build, timeline, np.zeros((), np.int32), solver, structure)
            maps = maps.pruned() if concrete else maps
    strong = survey.strong & isinstance(resolved, Splitting)
    basis = None if basis is None else equation.lift(basis)
    if leaks is not None:
        leaks = planning.leak_functional(array_module(leaks).tile(leaks, equation.blocks), basis)
    joint = QuantumStepper(
        timeline=timeline,
        maps=maps,
        initial=to_coordinates(equation.starting_from(state)).astype(dtype),
        basis=basis,
        status=status,
        strong=strong,
        pure=None,
        surely_strong=concrete and bool(strong),
        solver=solver,
        structure=structure,
        support=tuple(range(equation.dimension**2)),
        watch=watch,
        precision=timeline.dtype,
        leaks=leaks,
        traced=not concrete,
        **planning.held_levels(timeline, survey, solver, structure, draws),
    )
    crowded = _room_for_counts(survey, most) if draws and added is not None else np.inf
    limits = (array_module(x).asarray(x, dtype) for x in (stiff, crowded))
    return AdaptiveStepper(status, joint, general, clock, Limits(*limits))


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


def _room(
    solver: AbstractBinSolver,
    steps: int | None,
    survey: Survey,
    equation: SwitchedEquation,
    added: float,
    max_counts: int,
    dtype: Any,
) -> tuple[Taylor, Any]:
    """How to apply the counts' exponential, and the largest `a² = Σ|α|²dt` that this covers.

    The oscillators add at most `2a√clicks + a²` to its norm, or `4a√clicks` in a small system.
    """
    small = not equation.controls and equation.dimension <= FEW_LEVELS
    if not isinstance(solver, Splitting) or (small and equation.dimension == 1):
        return Taylor(1, max_counts), np.inf
    xp, root = array_module(survey), survey.clicks**0.5
    if steps is None:
        size = max(2 * math.sqrt(added), 1)
        needed = float(survey.norm + size * (4 * root if small else 2 * root + size))
        steps = math.ceil(needed / (TAYLOR_REACH * solver.steps)) or 1
    if steps > _MOST_TAYLOR_STEPS:
        raise ValueError(Status.TOO_STIFF.message)
    spare = TAYLOR_REACH * steps * solver.steps - survey.norm
    slope = 4 * root if small else root + xp.sqrt(root**2 + abs(spare))
    largest = xp.where(slope > 0, spare / xp.where(slope > 0, slope, 1), np.inf)
    order = Taylor.covering(math.inf, dtype, steps).order + 2 * max_counts
    return Taylor(steps, order), xp.where(spare < 0, -1, largest**2)


def _room_for_counts(survey: Survey, max_counts: int) -> Any:
    """The largest `Σ|α|²dt` at which more than `max_counts` clicks in a bin are negligible."""
    mean = scipy.special.gammaincinv(max_counts + 1, 2 * NEGLIGIBLE).item()
    return (mean**0.5 - survey.clicks**0.5) ** 2
