"""Choosing how to run a quantum model: levels, basis, coordinates, sub-steps and tables."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np

from qhtjax.linear.exponential import polynomial_passes
from qhtjax.linear.sparse import Sparse, concatenate, dense
from qhtjax.models.interface import LONGEST_BLOCK, Clock, Purpose
from qhtjax.models.modulated import is_known, lift_functions, terms
from qhtjax.models.quantum import reach
from qhtjax.models.quantum import structure as analysis
from qhtjax.models.quantum.equation import (
    MasterEquation,
    as_density_matrix,
    check_size,
    state_status,
)
from qhtjax.models.quantum.offsets import needed_centring
from qhtjax.models.quantum.stepper import (
    UNROLLED,
    Embedding,
    QuantumStepper,
    are_hermitian,
    as_observables,
    stepped_operators,
)
from qhtjax.models.quantum.timeline import Couplings, Timeline, envelope
from qhtjax.models.quantum.truncation import Truncated, leak_rates
from qhtjax.solvers.bin_map import Structure
from qhtjax.solvers.centring import Centring
from qhtjax.solvers.classes import MOST_KNOWN, MOST_LINKED, find_classes
from qhtjax.solvers.classical.offset import summed_bins
from qhtjax.solvers.counts import MOST_DIRECT_COUNTS, count_limit, likely_counts, may_overflow
from qhtjax.solvers.exact import ExactMap
from qhtjax.solvers.generator import Generator
from qhtjax.solvers.holding import block_length
from qhtjax.solvers.kraus import is_lowering, needed_degree
from qhtjax.solvers.pulses import Pulses
from qhtjax.solvers.solver import AbstractBinSolver
from qhtjax.solvers.splitting import Splitting
from qhtjax.solvers.states import AbstractStates, DensityMatrices, Kets
from qhtjax.solvers.stock import Stock, bin_solver
from qhtjax.solvers.survey import ALL_LEVELS_MATTER, Profile, Survey, profile
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, compiled, is_concrete, now, run_once, values_of

TABULATED = 16  # levels of a density matrix up to which maps can be matrices
_TABULATED_EACH_BIN = 6  # the same for maps that are rebuilt in every bin
SHOWN_AS_MATRICES = 64  # levels up to which results hold density matrices unless kets are asked for
_MARGIN = 1.25  # for the states that a run visits being other than the typical one
_UNKNOWN_QUANTA, _UNKNOWN_COUNTS = 1.0, 8  # in a bin, for operators that are traced

KETS_NEED = (
    "Kets need a ket as `initial`, no `dissipators`, and efficiencies of 1 and dark rates of 0 "
    "that are not traced: under `jit`, close over the model or build it inside. They take no "
    "sub-steps and no other solver. A filter also needs detectors that commute. For a lossy model, "
    "use `qht.filter_wavefunctions`."
)


def loses_nothing(equation: MasterEquation, initial: Any) -> bool:
    perfect = all(is_known(detector.efficiency, 1) for detector in equation.detectors)
    perfect &= all(is_known(counter.dark_rate, 0) for counter in equation.counters)
    return initial.ndim == 1 and not equation.dissipators and perfect


def has_exact_kets(equation: MasterEquation, initial: Any) -> bool:
    """Detectors must commute, since a bin does not say in which order they acted."""
    pairs = itertools.combinations([detector.operator for detector in equation.detectors], 2)
    return loses_nothing(equation, initial) and all(analysis.commute(*x) for x in pairs)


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
    purpose: Purpose | None = None,
    kets: bool = False,
    traced_basis: bool = True,
    centring: Centring | None = None,
) -> QuantumStepper:
    """See `AbstractModel.plan`. Traced leaves are taken as general; concrete ones specialise.

    Args:
        purpose: With none, every coordinate of every level is stepped.
        kets: Whether results hold kets. The caller vouches that nothing is lost.
        traced_basis: Whether the state may be rotated into a basis that is traced.
    """
    solver, dtype = bin_solver(solver), np.dtype(dtype)
    status, dimension = check_inputs(equation, initial, clock), equation.dimension
    if not kets:
        check_size(dimension, KETS_NEED)
    equation = lift_functions(equation)
    leaks = leak_rates(equation, clock, dtype, truncated)
    levels = reach.levels(equation, initial, clock, dtype, purpose, kets)
    equation, initial, leaks = reach.restricted(equation, initial, leaks, levels)
    sparse = not isinstance(solver, ExactMap) and (kets or equation.dimension > UNROLLED)
    equation, bases, basis = in_best_form(equation, solver, sparse, kets, draws, traced_basis)
    centring = centring or needed_centring(equation, clock.dt, dtype)
    watch = kets or dimension > ALL_LEVELS_MATTER
    own_clock = clock if equation.varies else Clock(clock.dt, 1)
    timeline = Timeline(
        equation, own_clock, dtype, centring, bases, not (watch or equation.is_sparse)
    )
    values = values_of(timeline)
    survey, valid, peak = values.surveyed()
    known = is_concrete(values) and not valid
    signal, clicks = _strengths(values, survey if known else None)

    def structure_for(kets: bool) -> tuple[Structure, Any]:
        """It and the initial coordinates."""
        state = _in_basis(initial, basis, kets)
        structure = structure_of(
            equation, dtype, signal, kets, bases, centring.currents, isinstance(solver, Splitting)
        )
        if (
            purpose is not None
            and isinstance(solver, Splitting)
            and not kets
            and _acts_sparsely(structure, equation)
        ):
            # In another basis, the weight at a truncated top depends on the coherences.
            wanted = purpose.observables if leaks is None or basis is None else None
            if wanted is not None and (wanted := as_observables(wanted, dimension)):
                read = stepped_operators(wanted, levels, basis, True, dtype)
                wanted = read if are_hermitian(wanted) else concatenate([read, read * -1j])
            states = reach.coordinates(peak, None if clock.piece else state, wanted)
            structure = dataclasses.replace(structure, states=states)
        tabulate = _tabulates(
            structure,
            equation,
            solver,
            peak,
            known,
            max(max_counts or 0, solver.max_counts or 0),
            clicks,
        )
        most = _max_counts(structure, solver, max_counts, draws, clicks, tabulate)
        structure = dataclasses.replace(structure, tabulate=tabulate, max_counts=most)
        return structure, structure.states.from_arrays(state[None])[:, 0].astype(dtype)

    # Kets change no result if each bin has one Kraus operator, which sub-steps would not.
    alike = purpose is not None and not clock.piece and is_concrete(basis)
    alike = alike and _may_be_kets(equation, initial, solver)
    structure, start = structure_for(kets or alike)
    judge = profile_of(peak, structure, not timeline.judged)
    if judge is not None and not watch:
        survey, judge = survey.judged(judge), None
    if judge is not None and known and not kets and is_concrete(initial):
        survey = _judged(survey, judge, values, clock, solver, lambda: structure_for(False))
    resolved, survey = resolve(solver, survey, values, structure, known and not kets)
    if alike and not kets and resolved.steps > 1:
        structure, start = structure_for(False)
        judge = profile_of(peak, structure, watch)
    solver = resolved
    status = worst(status, valid, solver.status(survey, structure))
    if draws and structure.counters and not kets:
        status = worst(
            status, flag(Status.TOO_MANY_COUNTS, may_overflow(survey.clicks, structure.max_counts))
        )
    maps = constant_maps(timeline, solver, structure)
    exact = maps is not None and is_concrete(timeline, start) and len(start) <= UNROLLED**2
    resumed = clock.piece and equation.varies  # earlier bins may have mixed the state
    strong = survey.strong & isinstance(solver, Splitting) & _draws_mixtures(structure)
    embedded = levels is not None or structure.states.kets
    return QuantumStepper(
        timeline=timeline,
        maps=maps,
        initial=start,
        basis=basis,
        status=status,
        strong=strong,
        pure=None if resumed else _stays_pure(initial, survey, solver, structure, dtype),
        surely_strong=is_concrete(timeline) and bool(strong),
        solver=solver,
        structure=structure,
        support=tuple(
            map(int, np.flatnonzero(start) if exact else range(min(len(start), UNROLLED**2)))
        ),
        precision=dtype,
        profile=judge,
        embedding=Embedding(levels or tuple(range(dimension)), dimension, kets)
        if embedded
        else None,
        first=clock.first if structure.states.kets else None,
        ramps=kets and equation.has_ramps and not draws,
        traced=not is_concrete(timeline),
        **leak_means(leaks, basis, structure.states, equation.is_sparse),
        **held_levels(timeline, survey, solver, structure, draws, signal, clicks),
    )


def for_diffrax(equation: MasterEquation) -> MasterEquation:
    """The equation for `model.terms`, all of whose numbers diffrax will trace."""
    return analysis.with_sparse_operators(lift_functions(equation), kets=False)


def suits_kets(solver: Any) -> bool:
    """Sub-steps and other solvers leave a mixed state."""
    return solver is None or (isinstance(solver, Splitting) and solver.steps == 1)


def in_best_form(
    equation: MasterEquation,
    solver: AbstractBinSolver,
    sparse: bool,
    kets: bool,
    draws: bool,
    traced_basis: bool,
) -> tuple[MasterEquation, tuple, Any]:
    """The equation to step, `Bin.bases`, and the basis of all its operators or `None`.

    A measurement's own basis keeps the digits of small populations, but can cost the sparsity.
    """

    def in_form(equation: MasterEquation) -> MasterEquation:
        return (
            analysis.with_sparse_operators(equation, kets)
            if sparse
            else equation.map_matrices(dense)
        )

    given = in_form(equation)
    if given.is_sparse and isinstance(solver, Stock):
        return given, (), None
    bases = tuple(map(analysis.own_basis, given.current_operators)) if sparse else ()
    if (kets or given.is_sparse) and not any(each is not None for each in bases):
        return given, (), None
    basis = analysis.measurement_basis(given, traced_basis and not kets)
    if basis is not None:
        turned = in_form(given.map_matrices(lambda x: analysis.rotate(dense(x), basis)))
        cheap = turned.is_sparse or not given.is_sparse or equation.dimension <= TABULATED
        if cheap or not (draws or analysis.is_irreducible(given, basis)):
            given, bases = turned, tuple(map(analysis.own_basis, turned.current_operators)) * sparse
        else:
            basis = None
    large = kets or equation.dimension > TABULATED
    return given, bases * (large and any(each is not None for each in bases)), basis


def _in_basis(initial: Any, basis: Any, kets: bool) -> Any:
    if not kets:
        state = as_density_matrix(initial)
        return state if basis is None else analysis.rotate(state, basis)
    xp = array_module(initial)
    ket = xp.asarray(initial) / xp.linalg.norm(initial)
    return ket if basis is None else ket.astype(complex) @ xp.asarray(basis.conj(), complex)


def _strengths(timeline: Timeline, survey: Survey | None) -> tuple[float | None, float | None]:
    """`Survey.signal` and `Survey.clicks` if they are known, as they are under a traced drive."""
    if survey is not None:
        return float(survey.signal), float(survey.clicks)

    def alone(detectors: list) -> Survey | None:
        part = MasterEquation(None, (), tuple(detectors), timeline.equation.dimension)
        values = part.coefficients
        for each in detectors:  # no efficiency gives more than 1, and no phase matters
            spare = each.settings[:1] if each.kinds == ("counts",) else each.settings
            values = [
                np.ones(()) if any(x is y for y in spare) and not is_concrete(x) else x
                for x in values
            ]
        part = part.with_coefficients(values)
        if not is_concrete(part, timeline.clock):
            return None
        part = envelope(part, timeline.clock, timeline.dtype)
        found, status, _ = dataclasses.replace(
            timeline, equation=part, judged=False, bases=()
        ).surveyed()
        return None if status else found

    def size(detectors: list, name: str) -> float | None:
        found = alone(detectors) if detectors else None
        return float(getattr(found, name)) if found else None if detectors else 0.0

    equation = timeline.equation
    return size(equation.current_detectors, "signal"), size(equation.counters, "clicks")


def structure_of(
    equation: MasterEquation,
    dtype: Any,
    signal: float | None = None,
    kets: bool = False,
    bases: tuple = (),
    centred: bool = False,
    splits: bool = True,
) -> Structure:
    """As much of it as does not depend on the coordinates."""
    size = equation.dimension
    operators, sources = equation.current_operators, equation.current_sources
    diagonal = tuple(map(analysis.is_diagonal, operators))
    powers = tuple(map(analysis.nilpotency, operators))
    states = Kets(size) if kets else DensityMatrices(size)
    structure = Structure(states, diagonal, powers, sources, len(equation.counters), 0, False)
    if not (splits and (kets or equation.is_sparse or bases)):
        return structure
    labels: list[Any] = []
    degrees = []
    for k, operator in enumerate(operators):
        if diagonal[k] or (bases and bases[k] is not None):
            exact = diagonal[k] and not centred
            labels.append(analysis.eigenvalue_labels(operator) if exact else tuple(range(size)))
            degrees.append(0)
            continue
        quanta = _UNKNOWN_QUANTA if signal is None else sources.count(sources[k]) * signal**2 / 4
        needed = max(needed_degree(quanta, dtype), size * (size <= ALL_LEVELS_MATTER))
        degree = max(2, min(needed, (powers[k] or np.inf) - 1))
        labels.append(None)
        degrees.append(int(degree) * (kets or (not centred and _lowers(operator))))
    commuting, clashes = analysis.currents_commute(equation), analysis.clashes(equation)
    more = {"labels": tuple(labels), "degrees": tuple(degrees), "commuting": commuting}
    return dataclasses.replace(structure, clashes=clashes, **more)  # type: ignore[arg-type]


def _lowers(operator: Any) -> bool:
    matrices = [jax.tree.map(_ones, term.operator) for term in terms(operator)]
    return is_lowering(sum(matrices[1:], matrices[0]))


def _ones(leaf: Any) -> np.ndarray:
    return np.ones(leaf.shape, leaf.dtype)


def _acts_sparsely(structure: Structure, equation: MasterEquation) -> bool:
    """Whether every stage acts through the patterns of the operators."""
    if not equation.is_sparse or not all(isinstance(x, Sparse) for x in equation.matrices):
        return False
    return all(x or y for x, y in zip(structure.diagonal, structure.degrees, strict=True))


def _may_be_kets(equation: MasterEquation, initial: Any, solver: AbstractBinSolver) -> bool:
    if not suits_kets(solver) or equation.counters:
        return False
    if equation.dimension <= ALL_LEVELS_MATTER or not loses_nothing(equation, initial):
        return False
    return analysis.currents_commute(equation) and all(
        map(_alike_on_kets, equation.current_operators)
    )


def _alike_on_kets(operator: Any) -> bool:
    """A normal operator can be measured strongly, for which kets need its eigenbasis."""
    if analysis.is_diagonal(operator) or analysis.nilpotency(operator):
        return True
    first, *others = terms(operator)
    if others or not is_concrete(first.operator):
        return False
    normal = analysis.commute(operator, operator, adjoint=True)
    return not normal or analysis.own_basis(operator) is not None


def _draws_mixtures(structure: Structure) -> bool:
    return not structure.degrees or not all(structure.degrees)


def _tabulates(
    structure: Structure,
    equation: MasterEquation,
    solver: AbstractBinSolver,
    peak: Generator,
    known: bool,
    counts: int,
    clicks: float | None,
) -> bool:
    """Whether a product with a table costs less than the polynomial, where there can be one."""
    states, each_bin = structure.states, equation.varies and not isinstance(solver, ExactMap)
    if states.size > (_TABULATED_EACH_BIN if each_bin else TABULATED) ** 2:
        return False
    if not equation.is_sparse:
        return not (states.kets and structure.counters)
    if structure.counters and (states.kets or structure.counters > 1):
        return not states.kets
    if max(counts, likely_counts(min(clicks or 0, 99))) > MOST_DIRECT_COUNTS:
        return True
    flow = (peak if known else jax.tree.map(_ones, peak)).flow()
    passes = polynomial_passes(flow.size(states.kets), peak.dtype) if known else 5
    products = states.size**2 * (1 + 2 * structure.counters) * (8 if each_bin else 1)
    return products < 1.5 * passes * states.count_entries(flow)


def _max_counts(
    structure: Structure, solver: Any, given: int | None, draws: bool, clicks: Any, tabulate: bool
) -> int:
    """Kets need every likely count, to be normalised, but are judged on the levels they visit."""
    asked = solver.max_counts
    if structure.states.kets and not asked:
        asked = _UNKNOWN_COUNTS if clicks is None else likely_counts(min(clicks, 99))
        asked = min(asked, MOST_DIRECT_COUNTS)
    return count_limit(asked, given, draws, clicks, structure.counters, tabulate)


def profile_of(peak: Generator, structure: Structure, watch: bool) -> Profile | None:
    if not watch or not (structure.currents or (structure.states.kets and structure.counters)):
        return None
    if not is_concrete(peak):
        return compiled(profile)(peak, structure)
    with np.errstate(all="ignore"):  # operators that are not finite have a status already
        return profile(peak, structure)


def _judged(
    survey: Survey, judge: Profile, timeline: Timeline, clock: Clock, solver: Any, density: Any
) -> Survey:
    """The empty top levels of a large system would set a needlessly fine step."""
    if not judge.errors()[0] > getattr(solver, "tolerance", np.inf) / 16:
        return survey
    structure, start = density()
    typical = run_once(Timeline.typical_populations, timeline, start, clock.bins, structure)
    judged = survey.judged(judge, np.asarray(typical))
    error = _MARGIN * judged.error
    return dataclasses.replace(judged, error=error * (error > solver.tolerance))


def constant_maps(timeline: Timeline, solver: AbstractBinSolver, structure: Structure) -> Any:
    """The map of every bin, or `None` if it varies."""
    if timeline.equation.varies:
        return None
    with now(concrete := is_concrete(timeline)):
        maps = run_once(Timeline.build, timeline, np.zeros((), np.int32), solver, structure)
        return maps.pruned() if concrete else maps


def leak_means(rates: Any, basis: Any, states: AbstractStates, sparse: bool) -> dict[str, Any]:
    """The fields of a stepper for `truncation.leak_rates`, which are diagonal for the user."""
    if rates is None:
        return {}
    xp, levels = array_module(rates), np.arange(len(rates))
    if sparse and basis is None:
        both = xp.concatenate([rates, xp.ones_like(rates)])
        places = np.tile(levels, 2)
        operators = Sparse.of(places, places, both, len(rates), np.arange(len(both)) // len(rates))
    else:
        matrix = xp.diag(rates) if basis is None else analysis.rotate(xp.diag(rates), basis)
        operators = array_module(matrix).stack([matrix, np.eye(len(rates), dtype=matrix.dtype)])
        operators = operators.astype(np.promote_types(rates.dtype, np.complex64))
    return {"leaks": states.means(operators), "largest_leak": rates.max()}


def resolve(
    solver: AbstractBinSolver, survey: Survey, timeline: Timeline, structure: Structure, known: bool
) -> tuple[AbstractBinSolver, Survey]:
    """Fill in the solver's settings. Finer steps may reveal more of a function of time."""
    steps = solver.steps
    while True:
        if timeline.equation.has_functions:
            with now(known):
                found = run_once(Timeline.variation, timeline, np.array(steps, np.int32))
            found = (jax.device_get(found) if known else found) * steps**2
            survey = dataclasses.replace(
                survey, variation=array_module(found, survey).fmax(survey.variation, found)
            )
        resolved = solver.resolve(survey if known else None, structure, timeline.dtype)
        if resolved.steps == steps or not timeline.equation.has_functions:
            return resolved, survey
        steps = resolved.steps


def held_levels(
    timeline: Timeline,
    survey: Survey,
    solver: AbstractBinSolver,
    structure: Structure,
    draws: bool,
    signal: float | None = None,
    clicks: float | None = None,
) -> dict[str, Any]:
    """The fields of a stepper for holding up levels, which only a given record can revive."""
    if signal is not None and clicks is not None:
        survey = dataclasses.replace(
            survey, signal=np.array(signal, timeline.dtype), clicks=np.array(clicks)
        )
    block = held_block(survey, structure.currents, structure.dimension)
    if timeline.equation.varies and not draws:
        links = survey.links, jax.tree.map(lambda x: ~x, survey.lapses)
        if pulses := Pulses.of(Couplings(timeline, solver.steps), *links, block):
            return {"classes": pulses, "block": block, "links": links}
    most = MOST_LINKED if structure.states.kets else MOST_KNOWN
    classes = None if draws else find_classes(survey.links, None, most)
    block = summed_bins(survey.signal, LONGEST_BLOCK if classes is None else block)
    return {"classes": classes, "block": block}


def held_block(survey: Any, currents: int, levels: int) -> int:
    """The bins between two lifts of held levels. `survey` bounds `signal` and `clicks`."""
    swing = None
    if is_concrete(survey.signal, survey.clicks):
        swing = 2 * currents * float(survey.signal) ** 2 + 4 * float(survey.clicks)
    return block_length(swing, LONGEST_BLOCK, levels)


def _stays_pure(initial: Any, survey: Survey, solver: Any, structure: Structure, dtype: Any) -> Any:
    """Whether a pure state meets one Kraus operator a bin. See `QuantumStepper.pure`."""
    one_kraus = isinstance(solver, Splitting) and solver.steps == 1
    one_kraus &= not structure.counters and structure.states == DensityMatrices(structure.dimension)
    if not one_kraus or len(structure.channels_by_detector) > 1 or structure.dimension == 1:
        return None
    pure = (
        1 - (abs(as_density_matrix(initial)) ** 2).sum() < 4 * np.finfo(dtype).eps
    ) & ~survey.mixes
    if is_concrete(pure) and not pure:
        return None
    return pure.astype(dtype).reshape(1)
