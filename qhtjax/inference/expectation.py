"""Means over simulated trajectories, with derivatives that are right through clicks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.engine.averages import Ensemble, average
from qhtjax.engine.batch import Results, Wanted
from qhtjax.engine.estimates import Estimate, check_confidence, guard_error_bars, normal_estimate
from qhtjax.engine.loop import Schedule, Steppers
from qhtjax.engine.noise import check_key, check_trajectories
from qhtjax.engine.resampling import without_derivative
from qhtjax.inference.jumps import first_jump, reads
from qhtjax.inference.preparation import edge_times, plan_all, schedule_for
from qhtjax.inference.reports import drawn_record, if_any, readout_of
from qhtjax.inference.scoring import needs_drawers, plan_drawers
from qhtjax.inference.simulation import Simulation
from qhtjax.models.interface import AbstractModel, AbstractStepper, Clock, Purpose, check_models
from qhtjax.models.lifted import Lifted
from qhtjax.status import Status, conclude, worst
from qhtjax.tracing import array_module, as_numbers, compiled, deferred, held, is_concrete

_JUMPS = (
    "`function` makes a discrete choice (`{}`) from a state or a parameter, and a derivative would "
    "miss the jump. Smooth it, as with `jax.nn.sigmoid`, or use `qht.error_probabilities`. "
    "If its value does not jump, pass `continuous=True`."
)


class _Parts(NamedTuple):
    """What a function may read of one trajectory."""

    increments: Any
    counts: Any
    states: Any
    expectations: Any
    final_state: Any


class _OnTile(eqx.Module):
    """`summand` for each lane, as one row. Zeros stand in for what it does not read."""

    summand: Lifted
    example: _Parts = eqx.field(static=True)

    def __call__(self, results: Results) -> Array:
        def one(*given: Any) -> Array:
            zeros = jax.tree.map(jnp.zeros_like, self.example)
            parts = [zero if x is None else x for x, zero in zip(given, zeros, strict=True)]
            return jnp.concatenate([x.ravel() for x in jax.tree.leaves(self.summand(parts))])

        saved = results.saved
        return jax.vmap(one)(
            results.increments,
            results.counts,
            saved.states,
            saved.expectations,
            results.final_state,
        )


def expectation(
    model: AbstractModel,
    function: Callable[[Simulation], Any],
    *,
    key: Array,
    dt: float,
    duration: float,
    trajectories: int,
    observables: Sequence[Any] | None = None,
    save_every: int | None = 1,
    continuous: bool = False,
    confidence: float = 0.95,
    solver: Any = None,
    throw: bool = True,
    progress: bool = True,
) -> Estimate:
    """The mean of `function` over the trajectories that `simulate` would give, and its error bar.

    Its derivative is right through clicks, and for a `function` that jumps with the record. Memory
    does not grow with `trajectories`.

    Args:
        function: Maps the `Simulation` of one trajectory to a real array, or a pytree of them. It
            may read `.record`, `.final_state`, `.times`, `.states` and `.expectations`, and only
            what it reads is kept. The other options are those of `simulate`.
        continuous: Promises that `function` does not jump where it compares a state or a parameter
            with a threshold. Without it, a derivative through such a comparison raises.

    >>> import jax, qhtjax as qht
    >>> def clicked(rate):
    ...     source = qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[rate])
    ...     options = dict(key=jax.random.key(0), dt=0.5, duration=1, trajectories=100_000)
    ...     return expectation(source, lambda run: run.record.counts.any(), **options).value
    >>> print("%.2f %.2f" % jax.value_and_grad(clicked)(1.0))  # 1 - 1/e and 1/e
    0.63 0.37
    """
    check_models(model)
    check_key(key)
    confidence = check_confidence(confidence)
    count = check_trajectories(trajectories, least=2)
    clock = Clock.covering(duration, dt)
    plan = functools.partial(plan_all, [model], clock, solver=solver, throw=throw, draws=True)
    purpose = Purpose(if_any(observables), count)  # most functions that get these read no state
    steppers, planned = plan(purpose=purpose)
    saves = schedule_for(clock, save_every)
    example = _example(model, steppers[0], readout_of(steppers[0], observables), saves)
    summand = Lifted.of(_on_parts(function, model, clock, saves, steppers[0].dtype), example)
    used = _Parts(*map(any, _by_part(example, reads(summand.jaxpr))))
    if purpose.observables is not None and (used.states or used.final_state):
        steppers, planned = plan(purpose=(purpose := Purpose(None, count)))
    if not continuous:
        summand, steppers = _guard_jumps(summand, example, steppers)
    schedule = saves if used.states or used.expectations else schedule_for(clock, None)
    shapes = eqx.filter_eval_shape(summand, example)

    def ensemble(steppers: Steppers, summand: Lifted, key: Array, observables: Any) -> Ensemble:
        wanted = Wanted(
            readout_of(steppers[0], observables) if used.expectations else None,
            states=used.states,
            record=used.increments or used.counts,
        )
        root_dt = np.array(np.sqrt(clock.dt), steppers[0].dtype)
        size = sum(leaf.size for leaf in jax.tree.leaves(shapes))
        return Ensemble(steppers, wanted, _OnTile(summand, example), key, root_dt, schedule, size)

    def with_drawer(model: AbstractModel, *inputs: Any) -> Ensemble:
        filters, drawers = plan_drawers(
            [model], clock, solver, purpose if is_concrete(purpose) else Purpose()
        )
        return ensemble(filters + drawers, *inputs)

    inputs = summand, key, observables
    scored = deferred(with_drawer, model, *inputs) if needs_drawers([model], steppers) else None
    moments = average(ensemble(steppers, *inputs), scored, count=count, progress=progress)
    xp = array_module(moments)
    error = xp.sqrt(held(moments.squares) / count / (count - 1))
    flat = normal_estimate(moments.mean, error, confidence)
    estimate = jax.tree.map(lambda column: _unflatten(jnp.asarray(column), shapes), flat)
    return guard_error_bars(conclude(estimate, worst(planned, moments.status), throw))


def _example(
    model: AbstractModel, stepper: AbstractStepper, readout: Any, saves: Schedule
) -> _Parts:
    """The shapes of one trajectory's results."""
    state, means = eqx.filter_eval_shape(compiled(_first_results), stepper, readout)
    currents, counters = model.channels[0], model.channels[1] + bool(model.alternatives)

    def over(length: int, tree: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((length, *x.shape), x.dtype), tree)

    increments, counts = (
        over(saves.bins, np.empty(channels, dtype)) if channels else None
        for channels, dtype in ((currents, stepper.dtype), (counters, np.int32))
    )
    states, expectations = over(len(saves.edges), (state, means))
    return _Parts(increments, counts, states, expectations, state)


def _first_results(stepper: AbstractStepper, readout: Any) -> Any:
    state, edge = stepper.start(1), jnp.int32(0)
    both = stepper.expose(state, edge), readout and readout(stepper, state, edge)
    return jax.tree.map(lambda leaf: leaf[0], both)


def _on_parts(
    function: Callable, model: AbstractModel, clock: Clock, saves: Schedule, dtype: Any
) -> Callable[[_Parts], Any]:
    def real(value: Any) -> Array:
        value = as_numbers(value, "What `function` returns")
        if jnp.iscomplexobj(value):
            raise ValueError("`function` must return real numbers. Return `.real` and `.imag`.")
        return jnp.asarray(value).astype(dtype)

    def summand(parts: _Parts) -> Any:
        record = drawn_record(model, float(clock.dt), 0.0, parts.increments, parts.counts)
        times, status = jnp.asarray(edge_times(clock, saves), dtype), jnp.int32(Status.OK)
        values = jax.tree.map(real, function(Simulation(record, times, *parts[2:], status)))
        if not sum(leaf.size for leaf in jax.tree.leaves(values)):
            raise ValueError(
                "`function` returned no numbers. For `.expectations`, give `observables`."
            )
        return values

    return summand


def _by_part(example: _Parts, flags: list[bool]) -> list[list[bool]]:
    return [jax.tree.leaves(x) for x in jax.tree.unflatten(jax.tree.structure(example), flags)]


def _guard_jumps(summand: Lifted, example: _Parts, steppers: Steppers) -> tuple[Lifted, Steppers]:
    """Refuse a derivative that would move a state or a parameter across a jump of `summand`."""

    def guard(tree: Any, variables: list) -> Any:
        jump = None if is_concrete(tree) else first_jump(summand.jaxpr, variables)
        return without_derivative(tree, _JUMPS.format(jump)) if jump else tree

    states = summand.jaxpr.invars[len(jax.tree.leaves(example[:2])) :]
    values = [guard(x, [y]) for x, y in zip(summand.values, summand.jaxpr.constvars, strict=True)]
    return Lifted(values, summand.program), guard(steppers, states)


def _unflatten(vector: Array, shapes: Any) -> Any:
    leaves, structure = jax.tree.flatten(shapes)
    parts = jnp.split(vector, np.cumsum([leaf.size for leaf in leaves])[:-1])
    return jax.tree.unflatten(
        structure, [x.reshape(y.shape) for x, y in zip(parts, leaves, strict=True)]
    )
