"""Planning each kind of model for a record with gaps: its filter, and its step with no record."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.classical import motion as moving
from qhtjax.models.classical.base import AbstractClassicalModel
from qhtjax.models.custom import AbstractFilter
from qhtjax.models.detected.model import DetectedModel
from qhtjax.models.discrete.model import DiscreteModel
from qhtjax.models.gaps.kalman import LaneKalman
from qhtjax.models.gaps.stepper import InterruptedStepper
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.gaussian.stepper import KalmanStepper
from qhtjax.models.hybrid.model import HybridModel
from qhtjax.models.interface import AbstractModel, AbstractStepper, Clock
from qhtjax.models.mixture.model import MixtureModel
from qhtjax.models.quantum import planning as quantum
from qhtjax.models.quantum.equation import MasterEquation, check_size
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.models.quantum.stepper import UNROLLED, QuantumStepper
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome
from qhtjax.solvers.classical.midpoint import Midpoint
from qhtjax.solvers.holding import count_bin
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.splitting import Splitting
from qhtjax.status import worst
from qhtjax.tracing import run_once

Planned = tuple[Any, Any]  # the `seeing` and the `blind` of an `InterruptedStepper`


class Interrupted(AbstractModel):
    """`model`, for records that may have `gaps`, or end early if they are `ragged`."""

    model: AbstractModel
    gaps: bool = eqx.field(static=True)
    ragged: bool = eqx.field(static=True)

    @property
    def channel_kinds(self) -> tuple[str, ...]:
        return self.model.channel_kinds

    @property
    def controllers(self) -> tuple:
        return self.model.controllers

    @property
    def dtype(self) -> np.dtype:
        return self.model.dtype

    def initial_state(self) -> Any:
        return self.model.initial_state()

    def plan(self, clock: Clock, **options: Any) -> AbstractStepper:  # type: ignore[override]
        model = self.model
        if self.gaps and isinstance(model, MixtureModel):
            parts = tuple(dataclasses.replace(self, model=part) for part in model.models)
            return eqx.tree_at(lambda x: x.models, model, parts).plan(clock, **options)
        if self.gaps:
            seeing, blind = plan_gaps(model, clock, **options)
        else:
            seeing, blind = model.plan(clock, **options), None
        status = worst(seeing.status, (blind or seeing).status)
        return InterruptedStepper(seeing=seeing, blind=blind, status=status, ragged=self.ragged)


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"Gaps, and streams of unequal length, are not supported with {what}. Take the stretches "
        "between the gaps one at a time, with `record.window`."
    )


@functools.singledispatch
def plan_gaps(model: AbstractModel, clock: Clock, **options: Any) -> Planned:
    raise _refusal(f"a `{type(model).__name__}`")


@plan_gaps.register
def _gaussian(model: GaussianModel, clock: Clock, **options: Any) -> Planned:
    shared = model.plan(clock, **options)
    if not isinstance(shared, KalmanStepper):
        raise _refusal("a diffrax solver on a Gaussian model")
    return (LaneKalman.of(shared),) * 2


@plan_gaps.register
def _custom(model: AbstractFilter, clock: Clock, **options: Any) -> Planned:
    return (model.plan(clock, **options),) * 2


@plan_gaps.register
def _detected(model: DetectedModel, clock: Clock, **options: Any) -> Planned:
    stepper: Any = model.plan(clock, **options)
    if isinstance(stepper, KalmanStepper):
        return (LaneKalman.of(stepper),) * 2
    return stepper, run_once(type(stepper).blind, stepper)


@plan_gaps.register
def _quantum(model: QuantumModel, clock: Clock, **options: Any) -> Planned:
    if model.controllers:
        raise _refusal("`Adaptive` detectors")
    check_size(model.dimension, "Gaps need one.")
    options["truncated"] = model.truncated
    stepper = quantum.plan(model._equation, model.initial, clock, **options)
    # A gap mixes the state, and can fill coordinates that this record's outcomes do not.
    stepper = dataclasses.replace(
        stepper, pure=None, support=tuple(range(min(model.dimension, UNROLLED) ** 2))
    )
    solver = options["solver"] if isinstance(options["solver"], Splitting) else None
    return stepper, _unobserved(stepper, clock, solver)


def _unobserved(stepper: QuantumStepper, clock: Clock, solver: Any) -> QuantumStepper:
    """The master equation in the basis of `stepper`: each detector is only a dissipator."""
    equation = stepper.timeline.equation
    lost = (*equation.dissipators, *(detector.operator for detector in equation.detectors))
    equation = MasterEquation(equation.hamiltonian, lost, (), equation.dimension)
    mixed = np.eye(equation.dimension, dtype=stepper.dtype) / equation.dimension
    blind = quantum.plan(equation, mixed, clock, solver, stepper.dtype, None, True)
    fields = ("timeline", "maps", "solver", "structure", "status")
    return dataclasses.replace(stepper, **{name: getattr(blind, name) for name in fields})


@plan_gaps.register
def _hybrid(model: HybridModel, clock: Clock, **options: Any) -> Planned:
    stepper: Any = model.plan(clock, **options)
    own = stepper.systems.example.solver
    # The steps of the system must still alternate with those of the hidden process.
    solver = Splitting(substeps=own.steps)
    systems = stepper.systems.transform(lambda each: _unobserved(each, clock, solver))
    return stepper, dataclasses.replace(
        stepper, systems=systems, status=systems.map(lambda each: each.status).max()
    )


class Coast(AbstractBinMap):
    """A bin of a classical process in which nothing is seen: `times` steps, each a `Midpoint`."""

    step: Midpoint | None = None
    times: int = eqx.field(static=True, default=0)

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        if (step := self.step) is not None:
            state = jax.lax.scan(
                lambda x, _: step.absorb(x, outcome), state, None, self.times, unroll=self.times < 2
            )[0]
        return state, jnp.zeros_like(self.weight(state))

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        return Outcome((), ())

    def weight(self, state: Rows) -> Array:
        return rows.total(state)

    @property
    def elementwise(self) -> bool:
        return True


@plan_gaps.register
def _classical(model: AbstractClassicalModel, clock: Clock, **options: Any) -> Planned:
    stepper: Any = model.plan(clock, **options)
    maps: AbstractBinMap
    if stepper.midpoint is not None:
        maps = dataclasses.replace(stepper.midpoint, measurement=Coast())
    else:
        process, times = model.process().astype(stepper.dtype), stepper.noise.substeps
        dt = np.asarray(clock.dt / times, stepper.dtype)
        steps, _ = moving.implicit_steps(process, dt, getattr(options["solver"], "taylor_steps", 0))
        transport = run_once(_transport, process.motion, dt, steps)
        maps = Coast(Midpoint(transport, Coast(), process.nodes, process.on_grid), times)
    return stepper, dataclasses.replace(stepper, maps=maps)


def _transport(motion: Any, dt: Array, steps: int) -> Any:
    return moving.transport(motion.per_step(dt), steps)


class AnyOutcome(eqx.Module):
    """A step of a discrete model whose outcome was lost: the sum of the maps of all."""

    stepper: Any
    status: Any
    shallow: bool = eqx.field(static=True, default=False)

    def prepare(self, bins: Array) -> Any:
        return self.stepper.prepare(bins)

    def absorb(self, shared: Any, state: Any, outcome: Outcome) -> tuple[Any, Array]:
        zero, maps = jnp.zeros_like(rows.total(state.vector)), self.stepper.maps

        def add(total: Rows, label: Array) -> tuple[Rows, None]:
            labels = jnp.full(zero.shape, label)
            after = maps.apply(0 if shared is None else shared, state.vector, labels)
            return rows.add(total, after), None

        labels = jnp.arange(self.stepper.max_counts + 1, dtype=jnp.int32)
        vector = jax.lax.scan(add, rows.scale(state.vector, zero), labels)[0]
        return state._replace(vector=vector, hold=count_bin(state.hold)), zero


@plan_gaps.register
def _discrete(model: DiscreteModel, clock: Clock, **options: Any) -> Planned:
    stepper = model.plan(clock, **options)
    return stepper, AnyOutcome(stepper, stepper.status)
