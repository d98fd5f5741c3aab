"""What can be done with a given record. Each operation and its oracle give a dict of arrays."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import qhtjax as qht
from tests.conformance import oracles
from tests.conformance.kinds import Kind

NULL, OTHER, RIVAL = (0.5, 0.4), (0.75, 0.875), (1.0, 1.0)  # parameters of a kind
MEMBERS, SAVE_EVERY = 2, 5


class Case:
    """A kind of model, with two fixed records that are not far from its own."""

    def __init__(self, kind: Kind):
        self.kind, self.dt, self.bins = kind, kind.dt, kind.bins
        self.oracle = functools.cache(kind.oracle)
        self.example = self.oracle(RIVAL)
        self.edges = np.r_[0 : self.bins : SAVE_EVERY, self.bins]
        currents, counters, outcomes = self.example.channels
        rng, shape = np.random.default_rng(0), (MEMBERS, self.bins)
        self.noise = rng.normal(size=(*shape, currents)) + np.reshape(kind.signal, (-1, 1))
        self.counts = np.zeros((*shape, counters), int)
        if counters:  # one bin has two clicks, of different counters if there are several
            self.counts[0, 1, 0] = self.counts[0, -2, -1] = self.counts[1, 3, 0] = 1
            self.counts[1, 3, -1] += 1
        self.outcomes = rng.integers(max(outcomes, 1), size=(*shape, min(outcomes, 1)))

    def data(self, dt=None, gaps=False):
        dt, gaps = dt or self.dt, np.broadcast_to(gaps, (MEMBERS, self.bins))
        parts = zip(self.noise * dt**0.5, self.counts, self.outcomes, gaps, strict=True)
        return [oracles.Data(dt, *each) for each in parts]

    def record(self, dt=None, **options):
        return as_record(oracles.Data(*map(np.stack, zip(*self.data(dt), strict=True))), **options)

    def view(self, states, axes=1):
        """States of qhtjax, behind so many `axes`, in the oracle's form."""
        shape = jax.tree.leaves(states)[0].shape[:axes]
        flat = self.example.view(jax.tree.map(lambda x: x.reshape(-1, *x.shape[axes:]), states))
        return flat.reshape(*shape, *flat.shape[1:])

    @property
    def on_grid(self):
        return isinstance(self.example, oracles.LinearDiffusion)

    @property
    def observables(self):
        if self.on_grid:
            return [self.example.points[:, 1:] @ self.example.observable]
        return None if self.example.observable is None else [self.example.observable]

    @property
    def has_signals(self):
        return self.example.signals is not None and not self.kind.varies

    def tolerance(self, records):
        """Clicks add errors of first order, unless the bin is exact.

        Beside a current `u·√dt`, each errs by about `(u² - 1)·dt`. Two in one bin miss what
        happened between them, by 2·dt/12.
        """

        def clicks(data):
            counts = data.counts.sum(1)
            pairs = counts @ (counts - 1) / 2
            return counts @ (data.increments**2 + data.dt).sum(1) + pairs * data.dt / 6

        return self.kind.tolerance + max(map(clicks, records)) * (not self.kind.exact)

    @property
    def final_effect(self):
        effect = self.example.final_effect
        if self.on_grid:
            points = self.example.points[:, 1:]
            return np.exp(points @ effect[0] - (points @ effect[1] * points).sum(1) / 2)
        if isinstance(self.example, oracles.GaussianModel):
            return qht.GaussianEffect(*effect)
        return effect.ravel() if isinstance(self.example, oracles.MarkovModel) else effect


def as_record(data, **options):
    fields = {name: x for name in data._fields[1:4] if (x := getattr(data, name)).shape[-1]}
    return qht.Record(dt=float(np.ravel(data.dt)[0]), **fields, **options)


class Operation(NamedTuple):
    """`run(case, model)`, and `expect(case, oracle, member)` for each of the records.

    Attributes:
        error: What it adds to the tolerance of a case.
    """

    run: Callable
    expect: Callable
    error: Callable = lambda case: 0.0


def _filter(case, model):
    result = qht.filter(model, case.record(), observables=case.observables, save_every=SAVE_EVERY)
    found = {"running": result.running_log_likelihood, "states": case.view(result.states, 2)}
    found |= {"log_likelihood": result.log_likelihood, "state": case.view(result.final_state)}
    found |= {"expectations": result.expectations[..., 0]} if case.observables else {}
    return found | ({"signals": result.signals} if case.has_signals else {})


def _filtered(case, oracle, member):
    data = case.data()[member]
    logs, states = (x[case.edges] for x in oracle.filter(data))
    found = {"running": logs, "states": states, "log_likelihood": logs[-1], "state": states[-1]}
    found |= {"expectations": oracle.expect(states)} if case.observables else {}
    return found | ({"signals": oracle.signals(data)[case.edges]} if case.has_signals else {})


def _ends(oracle, data, edge=-1):
    logs, states = oracle.filter(data)
    return {"log_likelihood": logs[edge], "state": states[edge]}


def _final(case, oracle, member):
    return _ends(oracle, case.data()[member])


def _results(case, result):
    return {"log_likelihood": result.log_likelihood, "state": case.view(result.final_state)}


def _likelihood(case, model):
    return {"log_likelihood": qht.log_likelihood(model, case.record())}


def _stream(case, model):
    """Two pieces: in a loop for a concrete model, and in a `scan` for a traced one."""
    pieces, record = qht.stream(model, dt=case.dt), case.record()
    state = pieces.init((MEMBERS,))
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(model)):
        halves = jax.tree.map(lambda x: np.stack(np.split(x, 2, 1)), record)
        state = jax.lax.scan(lambda *both: (pieces.update(*both), None), state, halves)[0]
    else:
        for first in 0, case.bins // 2:
            state = pieces.update(state, record.window(first, first + case.bins // 2))
    return {"log_likelihood": state.log_likelihood, "state": case.view(state.state)}


def _holes(case):
    """Gaps, one of which comes first, and a member that ends early."""
    gaps = np.zeros((MEMBERS, case.bins), bool)
    gaps[0, 2 : case.bins // 2 + 1] = gaps[1, 0] = True
    return {"gaps": gaps, "lengths": np.array([case.bins, case.bins - 2])}


def _gaps(case, model):
    return _results(case, qht.filter(model, case.record(**_holes(case)), save_every=None))


def _with_gaps(case, oracle, member):
    holes = _holes(case)
    return _ends(oracle, case.data(gaps=holes["gaps"])[member], holes["lengths"][member])


def _retrofilter(case, model):
    options = {"final_effect": case.final_effect, "save_every": SAVE_EVERY}
    result = qht.retrofilter(model, case.record(), **options)
    effects, logs = result.effects, result.log_scales
    if isinstance(effects, qht.GaussianEffect):
        top = jnp.concatenate([2 * logs[..., None], effects.information], -1)
        rest = jnp.concatenate([effects.information[..., None], -effects.precision], -1)
        return {"effects": jnp.concatenate([top[..., None, :], rest], -2)}
    effects = effects * jnp.exp(logs).reshape(logs.shape + (1,) * (effects.ndim - 2))
    return {"effects": _in_scale(case, effects, 2)}


def _in_scale(case, effects, axes):
    """Divided by their size for the rival, since rare clicks make them tiny."""
    if case.on_grid:  # its edges are not those of the Gaussian model
        return effects[..., abs(case.example.points[:, 1]) < 2]
    if isinstance(case.example, oracles.QuantumModel):  # empty levels are too fast for the step
        visited = case.example.mean(case.dt, case.bins, 0.0).diagonal().real > 1e-6
        effects = effects * np.outer(visited, visited)
    sizes = [abs(x).reshape(len(x), -1).max(1) for x in _rival_effects(case)]
    return effects / np.reshape(sizes, (MEMBERS, -1) + (1,) * (effects.ndim - axes))


@functools.cache
def _rival_effects(case):
    return [case.example.retrofilter(data)[case.edges] for data in case.data()]


def _retrofiltered(case, oracle, member):
    effects = oracle.retrofilter(case.data()[member])[case.edges]
    if case.on_grid:
        effects = np.exp(np.einsum("ci,eij,cj->ec", oracle.points, effects, oracle.points) / 2)
        return {"effects": _in_scale(case, effects, 1)}
    if isinstance(oracle, oracles.GaussianModel):
        return {"effects": effects}
    return {"effects": _in_scale(case, effects[None], 2)[member]}


def _smoother(function):
    def run(case, model):
        options = {"final_effect": case.final_effect, "save_every": SAVE_EVERY}
        return {"states": case.view(function(model, case.record(), **options).states, 2)}

    def expect(case, oracle, member):
        return {"states": oracle.smooth(case.data()[member])[case.edges]}

    return Operation(run, expect)


_TIMES, _DURATION = [[0.1, 0.45, 0.5, 1.2], [0.7, 0.9]], 1.5


def _channels(case):
    return [np.arange(len(times)) % case.example.channels[1] for times in _TIMES]


def _tags(case, model):
    channels = [x.tolist() for x in _channels(case)]
    tags = qht.TimeTags(times=_TIMES, channels=channels, duration=_DURATION)
    return _results(case, qht.filter(model, tags, save_every=None))


def _tagged(case, oracle, member):
    log, state = oracle.filter_tags(_TIMES[member], _channels(case)[member], _DURATION)
    return {"log_likelihood": log, "state": state}


def _diffeqsolve(solver, steps, **form):
    """`vmap` of `diffeqsolve` over the records, which are linear within each bin."""

    def run(case, model):
        def solve(increments):
            path = jnp.cumulative_sum(increments, axis=0, include_initial=True)
            control = diffrax.LinearInterpolation(case.dt * jnp.arange(case.bins + 1), path)
            terms, start = model.terms(control, **form), model.to_coordinates()
            times = case.dt * jnp.arange(steps * case.bins + 1) / steps
            span = 0.0, times[-1], None
            stepping = {"stepsize_controller": diffrax.StepTo(times), "max_steps": len(times)}
            return diffrax.diffeqsolve(terms, solver, *span, start, **stepping).ys[0]

        ends = jax.vmap(model.from_coordinates)(jax.vmap(solve)(case.record().increments))
        if isinstance(model, qht.GaussianModel):
            return {"log_likelihood": ends[1], "state": case.view(ends[0])}
        masses = ends.diagonal(0, -2, -1).real if jnp.iscomplexobj(ends) else ends
        total = masses.reshape(MEMBERS, -1).sum(1)
        return {"log_likelihood": jnp.log(total), "state": case.view((ends.T / total).T)}

    return run


def _first_order(dt, bins):
    """A step of strong order 1 errs by (2√dt)³/6 times He₃ of the noise, whose variance is 6."""
    return bins**0.5 * (2 * dt**0.5) ** 3 / 6**0.5


_FINER = 16


def _stock(case, model):
    """Itô's form for one current, and Stratonovich's for several."""
    solver = diffrax.ItoMilstein() if case.example.channels[0] == 1 else diffrax.Heun()
    record = case.record(case.dt / _FINER)
    return _results(case, qht.filter(model, record, solver=solver, save_every=None))


OPERATIONS = {
    "filter": Operation(_filter, _filtered),
    "log_likelihood": Operation(
        _likelihood, lambda *given: {"log_likelihood": _final(*given)["log_likelihood"]}
    ),
    "stream": Operation(_stream, _final),
    "gaps": Operation(_gaps, _with_gaps),
    "retrofilter": Operation(_retrofilter, _retrofiltered),
    "smooth": _smoother(qht.smooth),
    "weak_values": _smoother(qht.weak_values),
    "tags": Operation(_tags, _tagged),
    "splitting": Operation(_diffeqsolve(qht.Splitting(), 1), _final),
    # A straight path in place of a bridge errs as a splitting does, and Heun's error falls as 1/8².
    "stratonovich": Operation(
        _diffeqsolve(diffrax.Heun(), 8, stratonovich=True),
        _final,
        lambda case: case.bins**0.5 * case.dt**2 + _first_order(case.dt, case.bins) / 64,
    ),
    "stock": Operation(
        _stock,
        lambda case, oracle, member: _ends(oracle, case.data(case.dt / _FINER)[member]),
        lambda case: _first_order(case.dt / _FINER, case.bins),
    ),
}
