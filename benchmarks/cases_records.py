"""The survey's cases that draw records or read them with a model."""

import functools
import itertools

import jax
import numpy as np
import scipy.special
from kinds import NULL, TRUE
from setting import CHECKED, Job, Setting, between, close, near_mean
from timing import require

import qhtjax as qht

QUIET = {"progress": False}
FEW = 256  # records, for work that keeps much for each or takes many passes


def simulate(s: Setting) -> Job:
    run = functools.partial(qht.simulate, s.h1, **s.sampling)
    work = (s.steps, "steps") if s.dt else (int(np.sum(s.record.clicks)), "clicks")
    return Job(run, lambda found: s.check_states(found.final_state), *work)


def filter(s: Setting) -> Job:
    def check(found: qht.Filtered) -> None:
        s.check_likelihoods(found.log_likelihood)
        s.check_states(found.final_state)

    return s.over_records(lambda x: qht.filter(s.h1, x, save_every=10, **QUIET), check)


def log_likelihood(s: Setting) -> Job:
    return s.over_records(lambda x: qht.log_likelihood(s.h1, x, **QUIET), s.check_likelihoods)


def log_likelihood_jit(s: Setting) -> Job:
    return s.over_records(jax.jit(lambda x: qht.log_likelihood(s.h1, x)), s.check_likelihoods)


def log_likelihood_grad(s: Setting) -> Job:
    slope = jax.grad(lambda p, x: qht.log_likelihood(s.build(p), x, **QUIET)[:CHECKED].mean())
    return s.over_records(lambda x: slope(TRUE, x), lambda x: close(x, s.scores().mean(), 1e-2))


def log_likelihood_sweep(s: Setting) -> Job:
    """1,000 parameters on one record, with other values at each call."""
    record, calls = s.record[0], itertools.count()
    sweep = jax.jit(jax.vmap(lambda p: qht.log_likelihood(s.build(p), record)))

    def run() -> jax.Array:
        return sweep(np.linspace(TRUE, NULL - next(calls) / 100, 1000))

    return Job(run, lambda x: s.check_likelihoods(x, 1), 1000 * s.bins, "bins", compilations=1)


def _pieces(s: Setting, pieces: qht.Stream | qht.SequentialStream, record: qht.Record) -> object:
    edges = itertools.pairwise(range(0, s.bins + 1, s.bins // 10))
    return functools.reduce(pieces.update, (record.window(*x) for x in edges), pieces.init())


def stream(s: Setting) -> Job:
    pieces = qht.stream(s.h1, dt=s.dt)
    return s.over_records(lambda x: _pieces(s, pieces, x).log_likelihood, s.check_likelihoods)


def _ratios(s: Setting, run: object, expected: object = np.asarray) -> Job:
    return s.over_records(run, lambda found: close(found[:CHECKED], expected(s.log_ratios())))


def log_likelihood_ratio(s: Setting) -> Job:
    return _ratios(s, lambda x: qht.log_likelihood_ratio(*s.pair, x, **QUIET))


def decide(s: Setting) -> Job:
    return _ratios(s, lambda x: qht.decide(*s.pair, x, **QUIET).log_likelihood_ratio)


def posterior(s: Setting) -> Job:
    return _ratios(s, lambda x: qht.posterior(s.pair, x, **QUIET)[:, 1], scipy.special.expit)


def _stopped(s: Setting, run: object) -> Job:
    def check(found: qht.SequentialDecision) -> None:
        """A test has either passed a threshold, or read the whole record."""
        ratios, decided = (
            np.asarray(x)[:CHECKED] for x in (found.log_likelihood_ratio, found.decided)
        )
        close(
            np.where(decided, abs(ratios).clip(max=1.5), ratios),
            np.where(decided, 1.5, s.log_ratios()),
        )

    return s.over_records(run, check)


def sequential_test(s: Setting) -> Job:
    return _stopped(
        s, lambda x: qht.sequential_test(*s.pair, x, log_thresholds=(-1.5, 1.5), **QUIET)
    )


def sequential_stream(s: Setting) -> Job:
    test = qht.sequential_stream(*s.pair, dt=s.dt, log_thresholds=(-1.5, 1.5))
    return _stopped(s, lambda x: _pieces(s, test, x).decision)


def retrofilter(s: Setting) -> Job:
    run = functools.partial(qht.retrofilter, s.h1, save_every=10, **QUIET)
    return s.over_records(run, lambda found: s.check_likelihoods(found.log_likelihood))


def _smoother(s: Setting, function: object) -> Job:
    """At the last time there is no future, so it must agree with the filter."""

    def check(found: qht.Smoothed) -> None:
        s.check_likelihoods(found.log_likelihood)
        if s.name not in ("hybrid", "ket"):  # whose states are of another kind than the filter's
            s.check_states(jax.tree.map(lambda x: np.asarray(x)[:, -1], found.states))

    return s.over_records(lambda x: function(s.h1, x, save_every=10, **QUIET), check)


def smooth(s: Setting) -> Job:
    if not isinstance(s.h1, qht.QuantumModel):
        return _smoother(s, qht.smooth)
    (detector,), (dissipator,) = s.h1.detectors, s.h1.dissipators
    lost = (1 - detector.efficiency) ** 0.5 * np.asarray(detector.operator), dissipator
    options = {"unobserved": [type(detector)(x) for x in lost], "key": s.key, **QUIET}
    particles = max(s.records, 1024)

    def check(found: qht.SmoothedQuantum) -> None:
        require(found.states[-1], s.exact().final_state[0], 0.01 + 4 / particles**0.5)

    run = functools.partial(qht.smooth, s.h1, s.record[0], particles=particles, **options)
    return Job(run, check, particles * s.bins, "steps")


def weak_values(s: Setting) -> Job:
    return _smoother(s, qht.weak_values)


def past_probabilities(s: Setting) -> Job:
    def check(found: qht.PastProbabilities) -> None:
        close(found.probabilities[:CHECKED, -1], s.exact().final_state.diagonal(0, 1, 2).real)

    levels = [np.diag(row) for row in np.eye(s.drawn.final_state.shape[-1])]
    run = functools.partial(qht.past_probabilities, s.h1, kraus=levels, save_every=10, **QUIET)
    return s.over_records(run, check)


def filter_wavefunctions(s: Setting) -> Job:
    def check(found: qht.FilteredWavefunctions) -> None:
        found = found.log_likelihood
        require(found.value, s.exact().log_likelihood[0], 5 * found.standard_error + 0.02)

    options = {"key": s.key, "particles": 2048 if s.large else 256, **QUIET}
    run = functools.partial(qht.filter_wavefunctions, s.h1, s.record[0], **options)
    return Job(run, check, options["particles"] * s.bins, "steps")


def diagnose(s: Setting) -> Job:
    run = functools.partial(qht.diagnose, s.h1, key=s.key, **QUIET)
    return s.over_records(run, lambda found: between(found.p_value, 1e-4, 1.001), FEW)


def fit(s: Setting) -> Job:
    def check(found: qht.Fit) -> None:
        require(found.parameters, TRUE, np.minimum(5 * found.standard_errors, 0.5))

    return s.over_records(lambda x: qht.fit(s.build, 1.1, x, **QUIET), check, FEW)


def labelled_records(s: Setting) -> Job:
    def check(batch: qht.LabelledBatch) -> None:
        ratios = np.asarray(batch.log_likelihood_ratio)[np.asarray(batch.label) == 1]
        near_mean(ratios.mean(), ratios.std() / len(ratios) ** 0.5, s.log_ratios())

    span = {"dt": s.dt, "duration": s.duration, "batch_size": s.records}
    data = qht.labelled_records(*s.pair, key=s.key, **span)
    return Job(lambda: data[0], check, s.steps, "steps")
