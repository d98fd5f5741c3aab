"""Planning a hybrid model: one solver for the system at every node, and the hidden motion."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.sparse import dense, times
from qhtjax.models.classical import motion as moving
from qhtjax.models.classical.guard import Guard
from qhtjax.models.classical.motion import known
from qhtjax.models.classical.process import Process
from qhtjax.models.hybrid.classes import hybrid_classes
from qhtjax.models.hybrid.nodes import Nodes
from qhtjax.models.hybrid.stepper import HybridStepper
from qhtjax.models.interface import LONGEST_BLOCK, Clock, NoiseShape
from qhtjax.models.linear_form import Space
from qhtjax.models.modulated import lift_functions
from qhtjax.models.quantum import planning as quantum
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.models.quantum.offsets import needed_centring
from qhtjax.models.quantum.stepper import QuantumStepper
from qhtjax.models.quantum.timeline import Timeline, hardest
from qhtjax.solvers.centring import Centring
from qhtjax.solvers.classical.offset import summed_bins
from qhtjax.solvers.classical.transport import AbstractMotion, AbstractTransport
from qhtjax.solvers.counts import count_limit
from qhtjax.solvers.solver import TOLERANCE
from qhtjax.solvers.splitting import Splitting
from qhtjax.solvers.substeps import Lattice
from qhtjax.solvers.survey import Survey
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, compiled


def plan(
    process: Process,
    points: Any,
    systems: Nodes,
    clock: Clock,
    solver: Any,
    max_counts: int | None,
    draws: bool,
) -> HybridStepper:
    """See `AbstractModel.plan`. `systems` holds the `QuantumModel` of each node."""
    solver = Splitting() if solver is None else solver
    dtype = process.initial.dtype
    dt = np.asarray(clock.dt, dtype)
    steps, status = moving.implicit_steps(process, dt, getattr(solver, "taylor_steps", None))
    timelines = systems.transform(lambda system: _timeline(system, clock, dtype))
    found = compiled(_survey)(process, timelines, dt, clock.bins, steps)
    seen = known(found)
    inner, outer, valid, offset = found if seen is None else seen
    centring = timelines.example.centring if seen is None or offset else Centring()
    status = worst(status, process.status, outer.status, valid)
    example = systems.example
    if seen is not None and not np.max(status) and isinstance(solver, Splitting):
        clicks, counters = float(inner.clicks), example.channels[1]
        counts = count_limit(solver.max_counts, max_counts, draws, clicks, counters, True)
        solver = _resolve(solver, inner, outer, example, process.nodes, counts)

    def one(system: QuantumModel) -> QuantumStepper:
        arguments = system._equation, system.initial, clock, solver, dtype, max_counts, draws
        return quantum.plan(
            *arguments, traced_basis=False, truncated=system.truncated, centring=centring
        )

    steppers = systems.transform(one)
    first = steppers.example
    substeps, tolerance = first.solver.steps, getattr(solver, "tolerance", TOLERANCE)
    coarse = flag(Status.TOO_COARSE, outer.worst > tolerance * substeps**2)
    status = worst(status, coarse, first.status.max())

    block = quantum.held_block(inner, example.channels[0], process.nodes * example.dimension)
    classes, members = (None, None) if draws else hybrid_classes(process, steppers, block)
    noise, xp = first.noise_shape, array_module(outer)
    return HybridStepper(
        systems=steppers,
        transport=compiled(_transport)(process.motion, dt / substeps, steps),
        space=Space(process.shape, first.structure.dimension, False, first.basis),
        initial=steppers.map(lambda each, weight: weight * each.initial, process.initial).ravel(),
        points=points,
        guard=Guard.of(process, outer.errors / tolerance / substeps**2 if steps else None),
        classes=classes,
        members=members,
        twinned=classes is not None and process.may_open,
        status=status,
        step_error=xp.asarray(xp.maximum(outer.error, outer.haste) / substeps**2),
        clips=process.on_grid,
        block=summed_bins(inner.signal, LONGEST_BLOCK if classes is None else block),
        noise=NoiseShape(noise.normals, noise.uniforms + 1, substeps),
        most_counts=first.max_counts,
    )


def _timeline(system: QuantumModel, clock: Clock, dtype: np.dtype) -> Timeline:
    equation = lift_functions(system._equation).map_matrices(dense)
    centring = needed_centring(equation, clock.dt, dtype)
    watch = equation.dimension > quantum.ALL_LEVELS_MATTER
    own_clock = clock if equation.varies else Clock(clock.dt, 1)
    return Timeline(equation, own_clock, dtype, centring, judged=not watch)


def _survey(
    process: Process, timelines: Nodes, dt: Array, bins: Array, steps: int
) -> tuple[Survey, moving.Survey, Array, Array]:
    """The hardest that the system is at any node, how it follows the motion, and its `Status`.

    Lastly, whether some operator needs its centring.
    """

    def has_offset(timeline: Timeline) -> Array:
        def in_bin(bin: Array) -> Array:
            centres = timeline.centring.centres(timeline.at(bin, 0.5).per_step(dt))
            return jnp.array([(each != 0).any() for each in centres.values()], bool).any()

        return hardest(timeline.clock, in_bin, 16) if any(timeline.centring) else jnp.array(False)

    def effects(timeline: Timeline, bin: Array) -> Array:
        """Numbers whose differences between nodes show in one bin."""
        at = jax.lax.stop_gradient(timeline.at(bin, 0.5)).per_step(dt)
        turn = at.hamiltonian - at.identity * jnp.diagonal(at.hamiltonian).mean()
        seen = jnp.concatenate([turn[None], at.measured, at.dissipators / 2]).ravel()
        clicks = times(jnp.sqrt(at.counter_efficiencies), at.displaced).ravel()
        seen = jnp.concatenate([seen, clicks]) / math.sqrt(at.dimension)
        return 2 * jnp.concatenate([seen.real, seen.imag, jnp.sqrt(at.dark_rates)])

    def widest(bin: Array, found: Array) -> Array:
        values = timelines.map(lambda timeline: effects(timeline, bin))
        return jnp.where(values.var(0).sum() > found.var(0).sum(), values, found)

    first = jnp.zeros((), jnp.int32)
    values = timelines.map(lambda timeline: effects(timeline, first))
    values = jax.lax.fori_loop(first + 1, timelines.example.clock.bins.max(), widest, values)
    inner, valid = jax.tree.map(lambda leaf: leaf.max(0), timelines.map(lambda x: x.survey()[:2]))
    outer = moving.survey(process, values, dt, bins, steps)
    return inner, outer, valid, timelines.map(has_offset).any()


def _resolve(
    solver: Splitting,
    inner: Survey,
    outer: moving.Survey,
    system: QuantumModel,
    nodes: int,
    counts: int,
) -> Splitting:
    """The settings that the system's own plan would choose, if its values were not traced."""
    lattice = Lattice(1, *system.channels, counts, 2)
    error, numbers = max(float(inner.error), float(outer.worst)), nodes * system.dimension**2
    steps = moving.substeps_for(solver, error, lattice, numbers)
    return dataclasses.replace(solver, substeps=steps, max_counts=counts or None)


def _transport(motion: AbstractMotion, dt: Array, steps: int) -> AbstractTransport:
    return moving.transport(motion.per_step(dt), steps)
