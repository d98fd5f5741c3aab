"""Choosing how to run a quantum model: basis, representation, sub-steps and table sizes."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from qhtjax.models.interface import LONGEST_BLOCK, Clock
from qhtjax.models.modulated import pin_functions
from qhtjax.models.quantum.equation import MasterEquation, as_density_matrix, state_status
from qhtjax.models.quantum.offsets import needed_centring
from qhtjax.models.quantum.stepper import QuantumStepper
from qhtjax.models.quantum.structure import is_diagonal, measurement_basis, nilpotency, rotate
from qhtjax.models.quantum.timeline import Couplings, Timeline
from qhtjax.models.quantum.truncation import Truncated, leak_rates
from qhtjax.solvers.bin_map import Structure
from qhtjax.solvers.centring import Centring
from qhtjax.solvers.classes import find_classes
from qhtjax.solvers.classical.offset import summed_bins
from qhtjax.solvers.coordinates import functional, to_coordinates
from qhtjax.solvers.counts import count_limit, may_overflow
from qhtjax.solvers.exact import ExactMap
from qhtjax.solvers.formats import dense
from qhtjax.solvers.holding import block_length
from qhtjax.solvers.pulses import Pulses
from qhtjax.solvers.rows import Matrix
from qhtjax.solvers.solver import AbstractBinSolver
from qhtjax.solvers.splitting import Splitting
from qhtjax.solvers.stock import Stock
from qhtjax.solvers.survey import Survey
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, compiled, is_concrete, now, run_once

TABULATED = 16  # levels up to which maps are matrices
_TABULATED_EACH_BIN = 6  # the same for maps that are rebuilt in every bin
_ALL_LEVELS_MATTER = 6  # above this, the step is judged on the states that the run visits
_MARGIN = 1.25  # for the states that a run visits being other than the typical one


class Request(NamedTuple):
    """The arguments of `plan`. `alone` counts trajectories that absorb only what they draw."""

    equation: MasterEquation
    initial: Any
    clock: Clock
    solver: Any
    dtype: Any
    max_counts: int | None
    draws: bool
    truncated: Truncated
    alone: int = 0


def check_inputs(equation: MasterEquation, initial: Any, clock: Clock) -> Any:
    """The `Status` of the initial state, and of coefficients on the bins of `clock`."""
    lengths = {len(x) for x in equation.coefficients if not callable(x) and x.ndim}
    status = worst(state_status(initial), clock.check_lengths(lengths))
    return worst(status, clock.check_resolution()) if equation.has_functions else status


def plan(
    equation: MasterEquation,
    initial: Any,
    clock: Clock,
    solver: Any,
    dtype: Any,
    max_counts: int | None,
    draws: bool,
    *,
    truncated: Truncated = False,
    traced_basis: bool = True,
    centring: Centring | None = None,
) -> QuantumStepper:
    """See `AbstractModel.plan`. Traced leaves are taken as general; concrete ones specialise.

    Without `traced_basis`, the state is rotated only into a basis that is concrete.
    """
    solver = Splitting() if solver is None else solver
    solver = solver if isinstance(solver, AbstractBinSolver) else Stock(solver=solver)
    status = check_inputs(equation, initial, clock)
    equation = pin_functions(equation)
    leaks = leak_rates(equation, clock, dtype, truncated)
    equation = equation.map_matrices(dense)
    centring = centring or needed_centring(equation, clock.dt, dtype)
    powers = tuple(map(nilpotency, equation.current_operators))
    state, basis = as_density_matrix(initial), measurement_basis(equation, traced_basis)
    if basis is not None:
        equation, state = equation.map_matrices(lambda x: rotate(x, basis)), rotate(state, basis)

    own_clock = clock if equation.varies else Clock(clock.dt, 1)
    timeline = Timeline(equation, own_clock, np.dtype(dtype), centring)
    concrete = is_concrete(timeline)
    with now(concrete):
        surveyed = (
            compiled(Timeline.survey) if equation.varies else partial(run_once, Timeline.survey)
        )
        survey, valid = surveyed(timeline)
    if concrete:
        survey, valid = jax.device_get((survey, valid))
    status = worst(status, valid)
    known = survey if concrete and not valid else None

    limit = _TABULATED_EACH_BIN if equation.varies else TABULATED
    tabulate = equation.dimension <= (TABULATED if isinstance(solver, ExactMap) else limit)
    counters = len(equation.counters)
    clicks = None if known is None else float(known.clicks)
    max_counts = count_limit(solver.max_counts, max_counts, draws, clicks, counters, tabulate)
    if draws and counters:
        status = worst(
            status, flag(Status.TOO_MANY_COUNTS, may_overflow(survey.clicks, max_counts))
        )
    diagonal = tuple(map(is_diagonal, equation.current_operators))
    structure = Structure(
        equation.dimension,
        diagonal,
        powers,
        equation.current_sources,
        counters,
        max_counts,
        tabulate,
    )

    coordinates = to_coordinates(state).astype(dtype)
    # The top levels of a large system would set a needlessly fine step, though nothing is there.
    watch = equation.dimension > _ALL_LEVELS_MATTER and structure.currents > 0
    if watch:
        error = 0 * survey.error
        if known and tabulate and not equation.varies and is_concrete(coordinates):
            error = _MARGIN * np.asarray(
                run_once(_typical_error, timeline, coordinates, clock.bins)
            )
        survey = dataclasses.replace(survey, error=error)
    solver, survey = resolve(solver, survey, timeline, structure, known is not None)
    status = worst(status, solver.status(survey, structure))

    maps = None
    if not equation.varies:
        with now(concrete):
            maps = run_once(Timeline.build, timeline, np.zeros((), np.int32), solver, structure)
            maps = maps.pruned() if concrete else maps
    sparse = maps is not None and concrete and is_concrete(state)
    support = np.flatnonzero(coordinates) if sparse else range(state.size)
    resumed = clock.piece and equation.varies  # earlier bins may have mixed the state
    strong = survey.strong & isinstance(solver, Splitting)
    return QuantumStepper(
        timeline=timeline,
        maps=maps,
        initial=coordinates,
        basis=basis,
        status=status,
        strong=strong,
        pure=None if resumed else _stays_pure(state, survey, solver, structure, dtype),
        surely_strong=concrete and bool(strong),
        solver=solver,
        structure=structure,
        support=tuple(map(int, support)),
        watch=watch,
        precision=timeline.dtype,
        leaks=None if leaks is None else leak_functional(leaks, basis),
        traced=not concrete,
        **held_levels(timeline, survey, solver, structure, draws),
    )


def leak_functional(values: Any, basis: Any) -> Matrix:
    """The mean of an observable that is diagonal for the user, on coordinates in `basis`."""
    matrix = array_module(values).diag(values)
    matrix = matrix if basis is None else rotate(matrix, basis)
    return Matrix(functional(matrix).astype(values.dtype)[None])


def _typical_error(timeline: Timeline, initial: Any, bins: Any) -> Any:
    return timeline.survey(timeline.typical_state(initial, bins))[0].error


def resolve(
    solver: AbstractBinSolver, survey: Survey, timeline: Timeline, structure: Structure, known: bool
) -> tuple[AbstractBinSolver, Survey]:
    """Fill in the solver's settings. Finer steps may reveal more of a function of time."""
    steps = solver.steps
    while True:
        if timeline.equation.has_functions:
            with now(known):
                found = compiled(Timeline.variation)(timeline, np.array(steps, np.int32))
            found = (jax.device_get(found) if known else found) * steps**2
            survey = dataclasses.replace(
                survey, variation=array_module(found, survey).fmax(survey.variation, found)
            )
        resolved = solver.resolve(survey if known else None, structure, timeline.dtype)
        if resolved.steps == steps or not timeline.equation.has_functions:
            return resolved, survey
        steps = resolved.steps


def held_levels(
    timeline: Timeline, survey: Survey, solver: AbstractBinSolver, structure: Structure, draws: bool
) -> dict[str, Any]:
    """The fields of a stepper for holding up levels, which only a given record can revive."""
    block = held_block(survey, structure.currents, structure.dimension)
    if timeline.equation.varies and not draws:
        links = survey.links, ~survey.lapses
        if pulses := Pulses.of(Couplings(timeline, solver.steps), *links, block):
            return {"classes": pulses, "block": block, "links": links}
    classes = None if draws else find_classes(survey.links)
    block = summed_bins(survey.signal, LONGEST_BLOCK if classes is None else block)
    return {"classes": classes, "block": block}


def held_block(survey: Any, currents: int, levels: int) -> int:
    """The bins between two lifts of held levels. `survey` bounds `signal` and `clicks`."""
    swing = None
    if is_concrete(survey):
        swing = 2 * currents * float(survey.signal) ** 2 + 4 * float(survey.clicks)
    return block_length(swing, LONGEST_BLOCK, levels)


def _stays_pure(state: Any, survey: Survey, solver: Any, structure: Structure, dtype: Any) -> Any:
    """Whether a pure state meets one Kraus operator a bin. See `QuantumStepper.pure`."""
    one_kraus = isinstance(solver, Splitting) and solver.steps == 1
    one_kraus &= not structure.counters
    if not one_kraus or len(structure.channels_by_detector) > 1 or structure.dimension == 1:
        return None
    pure = (1 - (abs(state) ** 2).sum() < 4 * np.finfo(dtype).eps) & ~survey.mixes
    if is_concrete(pure) and not pure:
        return None
    return pure.astype(dtype).reshape(1)
