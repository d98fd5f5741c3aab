"""What can be sampled.

An operation gives a dict of values with their standard errors. Its answer is a dict of independent
samples along a first axis, of which an exact answer has one.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose

import qhtjax as qht
from tests.conformance import oracles
from tests.conformance.operations import NULL, RIVAL, as_record

_THRESHOLD, _OTHER_THRESHOLDS = 0.05, np.array([-0.25, 0.25])


class Sampled(NamedTuple):
    """`run(case, model, options)`, and `expect(case, parameters)`.

    Attributes:
        differentiable: `(case, name)` says whether that entry has a derivative to check.
        step: Of the central differences of `expect`.
        bias: Of such a derivative, beyond the error of the scheme.
    """

    run: Callable
    expect: Callable
    differentiable: Callable
    step: float = 1e-4
    bias: float = 0.0


def trajectories(case):
    return 1024 if np.size(getattr(case.example, "initial", 0)) > 100 else 8192


def _tilt(case):
    """Weights of `exp(tilt·Σ record)` probe the joint law of the record and the state."""
    currents, counters, outcomes = case.example.channels
    if getattr(case.example, "controller", None):  # whose record has no such closed form
        return 0.0
    return (
        0.2
        if outcomes
        else 0.5 / counters
        if counters
        else 0.7 / (case.dt * case.bins * currents) ** 0.5
    )


def _weighted(case, total, states):
    """For a batch of trajectories: the state, and the state with its record's weight."""
    states = case.view(states)
    return {"state": states, "weighted": (states.T * jnp.exp(_tilt(case) * total)).T}


def _total(record):
    parts = [x for x in (record.increments, record.counts, record.outcomes) if x is not None]
    return sum(x.sum((-2, -1)) for x in parts)


def _means(samples):
    return {name: (x.mean(0), x.std(0) / len(x) ** 0.5) for name, x in samples.items()}


def _mean_states(case, parameters):
    oracle, tilts = case.oracle(parameters), {"state": 0.0, "weighted": _tilt(case)}
    return {name: oracle.mean(case.dt, case.bins, x)[None] for name, x in tilts.items()}


def _simulate(case, model, options):
    run = qht.simulate(model, dt=case.dt, save_every=None, **options)
    return _means(_weighted(case, _total(run.record), run.final_state))


def _simulate_tags(case, model, options):
    options = options | {"trajectories": 1024}  # they are slow
    run = qht.simulate(model, max_clicks=24, save_every=None, **options)
    return _means(_weighted(case, (run.record.channels >= 0).sum(-1), run.final_state))


def contract(array):
    """One real number that depends on every entry."""
    phases = np.arange(array.size).reshape(array.shape) ** 2
    return (array.real * np.cos(phases) + array.imag * np.sin(phases)).sum()


def _expectation(case, model, options):
    def function(run):
        batch = jax.tree.map(lambda x: x[None], (_total(run.record), run.final_state))
        return contract(_weighted(case, *batch)["weighted"])

    found = qht.expectation(model, function, dt=case.dt, **options)
    return {"mean": (found.value, found.standard_error)}


def _errors(**sampler):
    def run(case, model, options):
        found = qht.error_probabilities(
            case.kind.model(NULL),
            model,
            dt=case.dt,
            log_threshold=_THRESHOLD,
            roc_thresholds=_OTHER_THRESHOLDS,
            save_every=case.bins,
            **options | sampler,
        )
        estimates = {x: getattr(found, x) for x in ("false_alarm", "miss", "bayes_error")}
        estimates |= {"roc false_alarm": found.roc.false_alarm, "roc miss": found.roc.miss}
        return {name: (x.value, x.standard_error) for name, x in estimates.items()}

    return run


@functools.cache
def _blind_records(case):
    """White noise, clicks at the rate 1 and fair outcomes; and their log-likelihoods."""
    (currents, counters, outcomes), rng = case.example.channels, np.random.default_rng(1)
    shape = 4 * trajectories(case), case.bins
    increments = case.dt**0.5 * rng.normal(size=(*shape, currents))
    counts = rng.poisson(case.dt, (*shape, counters))
    drawn = rng.integers(max(outcomes, 1), size=(*shape, min(outcomes, 1)))
    logs = scipy.stats.poisson.logpmf(counts, case.dt).sum((1, 2))
    data = oracles.Data(case.dt, increments, counts, drawn, np.zeros(shape, bool))
    return data, logs - case.bins * np.log(max(outcomes, 1))


@functools.cache
def _log_weights(case, parameters):
    """A model's likelihoods on those. They are qhtjax's, so the oracle checks the first."""
    data, blind = _blind_records(case)
    logs = np.asarray(qht.log_likelihood(case.kind.model(parameters), as_record(data)), float)
    if parameters in (NULL, RIVAL):
        first = oracles.Data(case.dt, *(x[0] for x in data[1:]))
        expected = case.oracle(parameters).filter(first)[0][-1]
        assert_allclose(logs[0], expected, atol=case.tolerance([first]))
    return logs - blind


def _error_samples(case, parameters):
    """Importance sampling on records that qhtjax did not draw."""
    null, rival = (_log_weights(case, x)[:, None] for x in (NULL, parameters))
    with np.errstate(invalid="ignore"):  # a record that both forbid has no weight
        above = rival - null >= np.r_[_THRESHOLD, _OTHER_THRESHOLDS]
    alarms, misses, prior = (
        np.exp(null) * above,
        np.exp(rival) * ~above,
        scipy.special.expit(_THRESHOLD),
    )
    return {
        "false_alarm": alarms[:, 0],
        "miss": misses[:, 0],
        "bayes_error": prior * alarms[:, 0] + (1 - prior) * misses[:, 0],
        "roc false_alarm": alarms[:, 1:],
        "roc miss": misses[:, 1:],
    }


def _has_error_slope(case, name):
    """With few clicks or outcomes the errors jump, and only their Bayes mean is continuous."""
    return name == "bayes_error" or (name == "miss" and not any(case.example.channels[1:]))


def _from_errors(**options):
    # The bias is that of the wide differences, and of the records that stand for the threshold.
    return Sampled(_errors(**options), _error_samples, _has_error_slope, step=0.1, bias=0.003)


SAMPLED = {
    "simulate": Sampled(_simulate, _mean_states, lambda case, _: "pathwise" in case.kind.has),
    "expectation": Sampled(
        _expectation,
        lambda *given: {"mean": contract(_mean_states(*given)["weighted"])[None]},
        lambda *_: True,
    ),
    "errors": _from_errors(),
    "tilted": _from_errors(sampler="tilted"),
    "simulate_tags": Sampled(_simulate_tags, _mean_states, lambda *_: False),
}
