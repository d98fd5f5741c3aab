"""Choosing the map of a bin for a classical model."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.classical import motion as moving
from qhtjax.models.classical.guard import Guard
from qhtjax.models.classical.layers import class_members
from qhtjax.models.classical.motion import known
from qhtjax.models.classical.process import Process
from qhtjax.models.classical.stepper import ClassicalStepper
from qhtjax.models.interface import LONGEST_BLOCK, Clock, NoiseShape
from qhtjax.models.linear_form import Space
from qhtjax.solvers.bin_map import AbstractBinMap
from qhtjax.solvers.classes import find_classes
from qhtjax.solvers.classical.counted import Counted
from qhtjax.solvers.classical.emission import Emission
from qhtjax.solvers.classical.midpoint import Midpoint, strengths
from qhtjax.solvers.classical.mixing import specialised
from qhtjax.solvers.classical.offset import Offset, common_offsets, offsets_status, summed_bins
from qhtjax.solvers.classical.paths import Frame, sum_paths
from qhtjax.solvers.classical.transport import AbstractMotion, Jumps
from qhtjax.solvers.classical.zakai import StockStep
from qhtjax.solvers.counts import count_limit, count_powers, may_overflow
from qhtjax.solvers.exact import ExactMap
from qhtjax.solvers.holding import block_length
from qhtjax.solvers.solver import TOLERANCE
from qhtjax.solvers.stock import LARGEST_STEP, Stock, bin_solver
from qhtjax.solvers.substeps import Lattice, Substeps
from qhtjax.solvers.terms import refuse_counters
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import compiled, is_concrete, now, run_once

_UNROLLED = 4  # states up to which a state is a tuple of scalars
_FEW = 8  # states up to which the exact maps are cheap
_INTERVALS = 16  # of a lattice of paths, for each of the solver's `substeps`
_CHEAP, _MOST = 2**15, 2**22  # numbers in the map of a bin
_MOST_PRODUCTS = 2**35  # in one doubling of a lattice
_TABLE = 2**27  # the same, for a table of counts


class Survey(eqx.Module):
    """How hard a bin is. All is in the units of one bin.

    Attributes:
        clicks: The largest mean count.
        swing: About the most nats by which one bin changes the odds of two nodes.
        lengths: Of the axes of a lattice of paths.
        offsets: See `common_offsets`.
        signal: The largest that they leave.
    """

    motion: moving.Survey
    clicks: Array
    swing: Array
    norm: Array
    lengths: Array
    offsets: Array
    signal: Array


@dataclasses.dataclass(frozen=True)
class Route:
    """The kind of map: "midpoint", "counted", "paths" on a `lattice`, or a stock `solver`'s."""

    kind: str
    lattice: tuple[int, ...] = ()
    substeps: int = 1
    solver: Any = None


def plan(
    process: Process, points: Any, clock: Clock, solver: Any, max_counts: int | None, draws: bool
) -> ClassicalStepper:
    """See `AbstractModel.plan`."""
    solver = bin_solver(solver)
    currents, counters = (x.shape[1] for x in (process.emission.signals, process.emission.means))
    dt = np.asarray(clock.dt, process.initial.dtype)
    steps, status = moving.implicit_steps(process, dt, getattr(solver, "taylor_steps", None))
    traced = not is_concrete(process)
    run: Any = (lambda f, *args: compiled(f)(*args)) if steps else run_once
    with now(not traced):
        found = run(_survey, process, dt, clock.bins, steps)
    seen = known(found)
    survey = found if seen is None else seen
    status = worst(status, process.status, survey.motion.status, offsets_status(survey.offsets))
    if is_concrete(status) and status:
        seen = None  # its numbers mean nothing

    clicks = None if seen is None else float(seen.clicks)
    max_counts = count_limit(solver.max_counts, max_counts, draws, clicks, counters, True)
    if draws and counters:
        overflows = may_overflow(survey.clicks, max_counts)
        status = worst(status, flag(Status.TOO_MANY_COUNTS, overflows))
    tolerance = getattr(solver, "tolerance", TOLERANCE)
    route = _route(process, solver, seen, traced, max_counts, tolerance)
    status = worst(status, flag(Status.TOO_COARSE, _too_coarse(route, survey, tolerance)))

    emission = dataclasses.replace(process.emission, max_counts=max_counts)
    offsets = _offsets(process, route, survey)
    with now(not traced):
        maps = run(_build, process.motion, emission, offsets, dt, route, steps)
    if offsets is not None:
        maps = Offset(maps, offsets)
    elif isinstance(maps, Midpoint) and not traced:
        maps = specialised(maps)
    classes = None if draws or process.on_grid else find_classes(process.links)
    members = class_members(classes, process.nodes, dt.dtype)
    block = block_length(seen and float(seen.swing), LONGEST_BLOCK, process.nodes)
    unrolled = members is None and not process.on_grid and process.nodes <= _UNROLLED
    xp = jnp if traced else np
    error = xp.maximum(survey.motion.error, survey.motion.haste) / route.substeps**2
    return ClassicalStepper(
        maps=maps,
        space=Space(process.shape, None, unrolled),
        initial=process.initial,
        points=points,
        rates=xp.concatenate([emission.signals, emission.means], 1).T,
        guard=Guard.of(
            process, survey.motion.errors / tolerance / route.substeps**2 if steps else None
        ),
        classes=classes,
        members=members,
        twinned=classes is not None and process.may_open,
        status=status,
        step_error=xp.asarray(error if route.kind in ("midpoint", "stock") else 0 * error),
        block=summed_bins(survey.signal, LONGEST_BLOCK if classes is None else block),
        noise=NoiseShape(currents, 1 + counters, route.substeps),
        most_counts=max_counts,
    )


def _survey(process: Process, dt: Array, bins: Array, steps: int) -> Survey:
    motion, emission = jax.lax.stop_gradient((process.motion, process.emission.per_step(dt)))
    spread, clicks = jnp.ptp(emission.signals, axis=0), emission.means.sum(1).max()
    offsets = common_offsets(emission)
    return Survey(
        motion=moving.survey(process, strengths(emission), dt, bins, steps),
        clicks=clicks,
        swing=(spread**2).sum() / 2 + 8 * clicks,
        norm=motion.norm * dt,
        lengths=Frame.of(emission).lengths(emission),
        offsets=offsets,
        signal=abs(emission.signals - offsets[None]).max(initial=0),
    )


def _route(
    process: Process, solver: Any, survey: Survey | None, traced: bool, counts: int, limit: float
) -> Route:
    currents, counters = (x.shape[1] for x in (process.emission.signals, process.emission.means))
    if isinstance(solver, Stock):
        refuse_counters(counters)
        return Route("stock", solver=solver.solver)
    if process.on_grid:
        if isinstance(solver, ExactMap):
            raise ValueError("`ExactMap` takes no grid. Use `qht.Splitting(substeps=n)`.")
        error = None if survey is None else float(survey.motion.worst)
        lattice = Lattice(1, currents, counters, counts, 1)
        return Route(
            "midpoint", substeps=moving.substeps_for(solver, error, lattice, process.nodes)
        )

    size, asked = process.nodes, getattr(solver, "substeps", None)
    if size == 1 or not (currents or counters):
        return Route("midpoint")
    # A traced rate of zero hides a jump that its derivative sees.
    exact = isinstance(solver, ExactMap) or (asked or 1) > 1 or (traced and size <= _FEW)
    if not exact and survey is not None and survey.motion.jump == 0:
        return Route("midpoint")
    strict = limit / (50 if size <= _FEW else 10)
    fine = survey is None or (survey.motion.error <= strict and survey.motion.worst <= limit)
    if not currents and count_powers(counters, counts).pair_count * max(size**2, 128) <= _TABLE:
        return Route("counted" if exact or size <= _FEW or not fine else "midpoint")
    if fine and not exact:
        return Route("midpoint")
    shape = _lattice(size, min(size - 1, currents + counters), survey, asked, limit)
    passable = not exact and survey is not None and survey.motion.worst <= limit
    if passable and math.prod(shape) * size**2 > 2 * _CHEAP:
        return Route("midpoint")
    return Route("paths", shape) if shape else Route("midpoint")


def _lattice(
    size: int, axes: int, survey: Survey | None, asked: int | None, tolerance: float
) -> tuple[int, ...]:
    """The nodes along each axis: as many as are cheap, or else needed. `()` if too many."""

    def spaced(spacing: float) -> tuple[int, ...]:
        if asked or survey is None:
            return (_INTERVALS * (asked or 1) + 1,) * axes
        intervals = np.maximum(survey.lengths / spacing, 2)
        grain = 2 ** np.maximum(np.floor(np.log2(intervals)) - 2, 0)  # to share compilations
        return tuple(int(x) + 1 for x in np.ceil(intervals / grain) * grain)

    shapes = [spaced(math.sqrt(share * tolerance)) for share in (1, 2, 4, 8)]
    shape = next((x for x in shapes if math.prod(x) * size**2 <= _CHEAP), shapes[-1])
    nodes = math.prod(shape)
    fits = axes <= 3 and nodes * size**2 <= _MOST and nodes**2 * size**3 <= _MOST_PRODUCTS
    return shape if fits else ()


def _too_coarse(route: Route, survey: Survey, tolerance: float) -> Any:
    if route.kind == "stock":
        return survey.norm > 2 * LARGEST_STEP
    if route.kind == "counted":
        return np.False_
    if route.kind == "paths":
        spacings = survey.lengths / (np.array(route.lattice, survey.lengths.dtype) - 1)
        return (spacings**2 > 8.01 * tolerance).any()
    return survey.motion.worst > tolerance * route.substeps**2


def _offsets(process: Process, route: Route, survey: Survey) -> Any:
    """Those of an `Offset`, or `None` if there is known to be no need for one."""
    if process.initial.dtype != np.float32 or route.kind == "stock" or not survey.offsets.size:
        return None
    return None if is_concrete(survey.offsets) and not survey.offsets.any() else survey.offsets


def _build(
    motion: AbstractMotion, emission: Emission, offsets: Any, dt: Array, route: Route, steps: int
) -> AbstractBinMap:
    emission = emission.per_step(dt)
    if offsets is not None:
        emission = dataclasses.replace(emission, signals=emission.signals - offsets[None])
    motion, emission = motion.per_step(dt / route.substeps), emission.per_step(1 / route.substeps)
    if route.kind == "stock":
        return StockStep(motion, emission, route.solver)
    if route.kind == "counted":
        return Counted.of(motion.matrix, emission)
    if route.kind == "paths":
        return sum_paths(motion.matrix, emission, route.lattice)
    nodes, clips = len(emission.signals), not isinstance(motion, Jumps)
    step = Midpoint(moving.transport(motion, steps), emission, nodes, clips)
    if route.substeps == 1:
        return step
    channels = emission.signals.shape[1], emission.means.shape[1]
    return Substeps(step, Lattice(route.substeps, *channels, emission.max_counts, 1), False)
