"""Choosing the recipe of a run with sparse operators."""

import dataclasses
import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from qhtjax.models.interface import LONGEST_BLOCK
from qhtjax.models.quantum import truncation
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.models.quantum.large import structure
from qhtjax.models.quantum.large.pulses import find_pulses
from qhtjax.models.quantum.large.reach import reached_part
from qhtjax.models.quantum.large.stepper import LargeStepper
from qhtjax.models.quantum.large.timeline import SparseTimeline
from qhtjax.models.quantum.large.varying import VaryingStepper
from qhtjax.models.quantum.offsets import offset_status
from qhtjax.models.quantum.planning import Request, check_inputs, held_block
from qhtjax.models.quantum.timeline import envelope
from qhtjax.solvers.classes import MOST_KNOWN, MOST_LINKED
from qhtjax.solvers.classical.offset import summed_bins
from qhtjax.solvers.counts import MOST_DIRECT_COUNTS, count_limit, likely_counts, may_overflow
from qhtjax.solvers.large.exponential import Polynomial, Size
from qhtjax.solvers.large.planes import without_zeros
from qhtjax.solvers.large.step import Recipe, Series, is_applied
from qhtjax.solvers.large.survey import Bounds, Profile, profile
from qhtjax.solvers.sparse import Banded, is_diagonal
from qhtjax.solvers.splitting import Splitting
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import compiled, is_concrete, now, run_once

_TABULATED = 128  # levels up to which a constant evolution without jumps is multiplied out
_HIGHEST_DEGREE = 32  # of a Kraus series
_TRACED_DEGREE = 12
_MILD = 0.5  # the norm of a half step up to which kets do without a table
_MOST_STEPS = 10_000


def plan(request: Request, *, kets: bool, shows_kets: bool) -> LargeStepper:
    """Prepare a run of an equation whose matrices are `AbstractOperator`s."""
    equation, clock, solver, dtype = request.equation, request.clock, request.solver, request.dtype
    status, dimension = check_inputs(equation, request.initial, clock), equation.dimension
    leaks = truncation.leak_rates(envelope(equation, clock, dtype), clock, dtype, request.truncated)
    clashes = structure.clashes(equation)  # a cut can make operators fail to commute
    equation, initial = reached_part(request, kets), request.initial
    if (levels := equation.dimension) < dimension:
        initial = np.asarray(initial)[(slice(levels),) * initial.ndim]
        leaks = np.asarray(leaks)[:levels] if leaks is not None and np.any(leaks[:levels]) else None
    bases = [structure.measurement_basis(each.operator) for each in equation.current_detectors]
    timeline = SparseTimeline.of(equation, clock, bases, dtype)
    concrete = is_concrete(timeline)
    recipe = _outline(equation, clashes, kets, concrete)

    def survey(recipe: Recipe) -> Any:
        run = (
            compiled(SparseTimeline.survey)
            if equation.varies
            else partial(run_once, SparseTimeline.survey)
        )
        with now(concrete):
            found = run(timeline, recipe)
        return jax.device_get(found) if concrete else found

    bounds, variation, valid = survey(recipe)
    known = concrete and not valid
    counted = dataclasses.replace(recipe, max_counts=_max_counts(request, recipe, bounds, known))
    if counted.counter_groups != recipe.counter_groups:
        bounds = survey(counted)[0]
    if known and _is_worth_a_table(counted, bounds, equation):
        counted = dataclasses.replace(counted, tabulate=True)
        bounds = survey(counted)[0]
    recipe, stiff = _fill_in(counted, timeline, bounds, solver, known)
    overflows = request.draws and not kets and recipe.counters > 0
    status = worst(
        status,
        valid,
        offset_status(request.equation, clock, dtype),
        flag(Status.TOO_COARSE, variation > solver.tolerance),
        stiff,
        flag(Status.TOO_MANY_COUNTS, overflows and may_overflow(bounds.clicks, recipe.max_counts)),
    )

    with now(concrete):
        step = steady = None
        if equation.varies:
            steady = run_once(SparseTimeline.steady_measurements, timeline, recipe)
        else:
            step = run_once(SparseTimeline.build, timeline, np.zeros((), np.int32), recipe)
    if concrete:
        step, steady = without_zeros((step, steady))
    peak = envelope(equation, clock, dtype)
    block = held_block(bounds, recipe.currents, equation.dimension)
    pulses = None if request.draws else find_pulses(equation, peak, clock, dtype, block)
    most = MOST_LINKED if kets else MOST_KNOWN
    classes: Any = None if request.draws else pulses or structure.classes(peak, most=most)
    ramps = equation.has_ramps and not request.draws
    kind = partial(VaryingStepper, ramps=ramps) if pulses or ramps else LargeStepper
    return kind(
        timeline=timeline,
        profile=_profile(dataclasses.replace(timeline, equation=peak), recipe),
        step=step,
        steady=steady,
        initial=initial,
        clock=clock,
        status=status,
        strong=bounds.strong & np.array([not each.degree for each in recipe.series], bool),
        classes=classes,
        leaks=leaks,
        dimension=dimension,
        block=summed_bins(bounds.signal, LONGEST_BLOCK if classes is None else block),
        recipe=recipe,
        solver=solver,
        shows_kets=shows_kets,
        truncated=request.truncated,
    )


def _profile(steady: SparseTimeline, recipe: Recipe) -> Profile:
    """A concrete one is found with NumPy, which spares a long compilation."""
    generator = run_once(SparseTimeline.at, steady, np.zeros((), np.int32))
    if not is_concrete(generator):
        return compiled(profile)(generator, recipe)
    with np.errstate(all="ignore"):  # operators that are not finite have a status already
        return profile(jax.device_get(generator), recipe)


def _outline(equation: MasterEquation, clashes: tuple, kets: bool, concrete: bool) -> Recipe:
    """As much of the recipe as does not depend on sizes."""
    detectors = equation.current_detectors
    edges = itertools.accumulate((len(detector.kinds) for detector in detectors), initial=0)
    series = [
        Series(range(*pair), structure.may_be_normal(detector.operator))
        for detector, pair in zip(detectors, itertools.pairwise(edges), strict=True)
    ]
    tabulate = _may_tabulate(equation) and not (kets and concrete and _has_few_bands(equation))
    return Recipe(kets, tabulate, tuple(series), len(equation.counters), clashes)


def _may_tabulate(equation: MasterEquation) -> bool:
    return equation.dimension <= _TABULATED and not equation.varies


def _has_few_bands(equation: MasterEquation) -> bool:
    """Whether a few terms of a polynomial cost a ket less than a product with a table."""
    energies = equation.hamiltonian is not None and structure.stored(equation.hamiltonian)
    return isinstance(energies, Banded) and 4 * len(energies.offsets) <= equation.dimension


def _is_worth_a_table(recipe: Recipe, bounds: Bounds, equation: MasterEquation) -> bool:
    """Whether the polynomial would need many terms after all."""
    possible = _may_tabulate(equation) and not recipe.tabulate and not recipe.counters
    return possible and bounds.flow.plain > _MILD


def _max_counts(request: Request, recipe: Recipe, bounds: Bounds, known: bool) -> int:
    """Kets need every likely count, to be normalised, but are judged on the levels they visit."""
    asked, given = request.solver.max_counts, request.max_counts
    clicks = float(bounds.clicks) if known else None
    if recipe.kets and not asked:
        asked = 8 if clicks is None else min(likely_counts(min(clicks, 99)), MOST_DIRECT_COUNTS)
    return count_limit(asked, given, request.draws, clicks, recipe.counters, False)


def _fill_in(
    recipe: Recipe, timeline: SparseTimeline, bounds: Bounds, solver: Splitting, known: bool
) -> tuple[Recipe, Any]:
    """The recipe with its polynomials and series, and the `Status` of the polynomials."""
    eps, covered = float(jnp.finfo(timeline.dtype).eps), []

    def polynomial(size: Size, tolerance: float) -> Polynomial:
        sized = known and size.plain < _MOST_STEPS
        chosen = Polynomial.covering(size if sized else None, tolerance, solver.taylor_steps)
        covered.append(chosen.covers(size))
        return chosen

    filled = []
    for number, series in enumerate(recipe.series):
        operator = timeline.equation.current_detectors[number].operator
        parts = structure.matrices(operator)
        if timeline.bases[number] is None and not all(map(is_diagonal, parts)):
            highest = structure.highest_power(operator, _HIGHEST_DEGREE)
            needed = min(highest, _degree(float(bounds.quanta[number]), eps) if known else highest)
            degree = max(2, min(needed, _HIGHEST_DEGREE if known else _TRACED_DEGREE))
            applied = is_applied(structure.stored(operator), recipe.kets)
            decay = polynomial(bounds.decays[number], eps) if applied else None
            series = Series(series.channels, series.normal, degree, degree >= needed, decay)
        filled.append(series)
    # Counts are exact. A half step need only be far more accurate than the splitting around it.
    main = polynomial(bounds.flow, eps if recipe.counters else eps**0.75)
    joining, double = None, Size(*(2 * each for each in bounds.flow))
    if known and double.plain < _MOST_STEPS and not timeline.equation.varies:
        joining = Polynomial.covering(double, main.tolerance, solver.taylor_steps)
        joining = joining if joining.covers(double) else None
    recipe = dataclasses.replace(recipe, series=tuple(filled), polynomial=main, joining=joining)
    return recipe, worst(*(flag(Status.TOO_STIFF, ~each) for each in covered))


def _degree(quanta: float, eps: float) -> int:
    """The even degree beyond which a Poisson distribution of mean `quanta` has only rounding."""
    degrees = np.arange(4, _HIGHEST_DEGREE + 1, 2)
    return 4 + 2 * int((scipy.special.gammainc(degrees + 1, quanta) > eps).sum())
