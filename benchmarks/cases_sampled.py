"""The survey's cases that need no record: errors, bounds and designs."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from kinds import NULL, TRUE
from setting import Job, Setting, between, close, near_mean
from timing import require

import qhtjax as qht
from qhtjax.operators import ground, sigma_minus, sigma_plus


def _sampled(s: Setting, run: Callable, check: Callable, runs: int = 2) -> Job:
    return Job(run, check, runs * s.steps, "steps")


def _theory(s: Setting, function: Callable, check: Callable, *arguments: object) -> Job:
    """Exact for Gaussian models, and sampled for others."""
    run = functools.partial(function, *arguments, **s.theory)
    return _sampled(s, run, check, 1) if "key" in s.theory else Job(run, check, 1, "calls")


def _errors(s: Setting, run: Callable) -> Job:
    return _sampled(s, run, lambda x: s.check_miss(x.miss.value, x.miss.standard_error))


def error_probabilities(s: Setting) -> Job:
    return _errors(s, lambda: qht.error_probabilities(*s.pair, **s.sampling))


def error_probabilities_jit(s: Setting) -> Job:
    run = jax.jit(lambda key: qht.error_probabilities(*s.pair, **s.sampling | {"key": key}))
    return _errors(s, lambda: run(s.key))


def error_probabilities_tilted(s: Setting) -> Job:
    options = s.sampling | {"sampler": "tilted", "trajectories": max(s.records, 512)}
    job = _errors(s, lambda: qht.error_probabilities(*s.pair, **options))
    return job._replace(work=2 * options["trajectories"] * s.bins)


def error_probabilities_sweep(s: Setting) -> Job:
    """1,000 parameters by `vmap` alone, with other values at each call. One loop would be 1,000."""
    options, calls = s.sampling | {"trajectories": 32}, itertools.count()
    sweep = jax.vmap(lambda p: qht.error_probabilities(s.h0, s.build(p), **options).miss)

    def run() -> qht.Estimate:
        return sweep(np.linspace(TRUE, 2 + next(calls) / 100, 1000))

    def check(miss: qht.Estimate) -> None:
        s.check_miss(miss.value[0], miss.standard_error[0])

    return Job(run, check, 2 * 32 * 1000 * s.bins, "steps")


def resumable_errors(s: Setting) -> Job:
    files = (s.folder / f"run-{n}.qht" for n in itertools.count())
    return _errors(s, lambda: qht.resumable_errors(*s.pair, checkpoint=next(files), **s.sampling))


def exact_error_probabilities(s: Setting) -> Job:
    return _theory(
        s, qht.exact_error_probabilities, lambda x: s.check_miss(x.miss.value, 0), *s.pair
    )


def confusion_matrix(s: Setting) -> Job:
    def check(found: qht.Confusion) -> None:
        s.check_miss(found.matrix.value[1, 0], found.matrix.standard_error[1, 0])

    return _sampled(s, lambda: qht.confusion_matrix(s.pair, **s.sampling), check)


def sequential_errors(s: Setting) -> Job:
    def check(found: qht.SequentialErrors) -> None:
        """Wald's bound."""
        between(found.miss.value, 0, np.exp(-0.2) + 2 / s.records**0.5)
        between(found.undecided.value, 0, 1 - 0.5 / s.records)

    run = functools.partial(
        qht.sequential_errors, *s.pair, log_thresholds=(-0.2, 0.2), **s.sampling
    )
    return _sampled(s, run, check)


def expectation(s: Setting) -> Job:
    def read(run: qht.Simulation) -> jax.Array:
        return abs(jax.tree.leaves(run.final_state)[0])

    def check(found: qht.Estimate) -> None:
        close(found.value, read(s.drawn).mean(0))

    return _sampled(s, lambda: qht.expectation(s.h1, read, **s.sampling), check, 1)


def _estimate(samples: Callable[[], np.ndarray]) -> Callable:
    return lambda found: near_mean(np.ravel(found.value), np.ravel(found.standard_error), samples())


def log_moment(s: Setting) -> Job:
    def check(found: qht.Estimate) -> None:
        near_mean(np.exp(found.value), found.standard_error, np.exp(-0.25 * s.log_ratios()))

    return _theory(s, qht.log_moment, check, *s.pair, 0.75)


def chernoff(s: Setting) -> Job:
    def check(found: qht.Chernoff) -> None:
        moments = np.exp((float(found.s) - 1) * s.log_ratios())
        near_mean(np.exp(-found.exponent), found.exponent_error, moments)

    return _theory(s, qht.chernoff, check, *s.pair)


def relative_entropy(s: Setting) -> Job:
    return _theory(s, qht.relative_entropy, lambda x: _estimate(s.log_ratios)(x.under_h1), *s.pair)


def fisher_information(s: Setting) -> Job:
    return _theory(s, qht.fisher_information, _estimate(lambda: s.scores() ** 2), s.build, TRUE)


def measuring_time(s: Setting) -> Job:
    """The time at which the error is that of the records, which should be about their duration."""
    error, options = s.bayes_errors().mean(), s.sampling | {"duration": 4 * s.duration}
    options["trajectories"] = max(s.records // 4, 1000)
    run = functools.partial(qht.measuring_time, *s.pair, error=error, **options)
    return Job(run, lambda found: between(found.value / s.duration, 0.3, 3), 1, "calls")


def quantum_limit(s: Setting) -> Job:
    run = functools.partial(qht.quantum_limit, *s.pair, duration=s.duration)
    return Job(run, lambda x: between(x.bayes_error, 0, s.bayes_errors().mean()), 1, "calls")


def _steady(model: qht.GaussianModel) -> np.ndarray:
    parts = model.dynamics.T, model.observation.T, model.process_noise, np.eye(2)
    return scipy.linalg.solve_continuous_are(*(np.asarray(x, float) for x in parts))


def riccati(s: Setting) -> Job:
    times = np.linspace(0, 30, 8 * s.bins)
    run = functools.partial(qht.riccati, s.h1, times)
    return Job(run, lambda found: close(found[-1], _steady(s.h1)), len(times), "times")


def steady_covariance(s: Setting) -> Job:
    return Job(lambda: qht.steady_covariance(s.h1), lambda x: close(x, _steady(s.h1)), 1, "calls")


def design_measurement(s: Setting) -> Job:
    """The further the parameter is from h0's the better, so it must leave its start."""
    options = s.sampling | {"trajectories": max(s.records // 64, 256), "steps": 20}
    run = functools.partial(qht.design_measurement, lambda p: (s.h0, s.build(p)), TRUE, **options)
    return Job(run, lambda found: between(found.parameters, TRUE + 0.01, 3 * NULL), 20, "updates")


def optimise(s: Setting) -> Job:
    target = np.linspace(0.5, 1.5, s.records)

    def distance(x: jax.Array) -> jax.Array:
        return jnp.log(jnp.cosh(x - target)).sum()

    run = functools.partial(qht.optimise, distance, np.ones(s.records), progress=False)
    return Job(run, lambda found: close(found.parameters, target, 0.02), 200, "updates")


def _ensembles(s: Setting) -> tuple[qht.QuantumModel, Callable]:
    model = qht.QuantumModel(initial=ground, dissipators=[sigma_minus, 0.19 * sigma_plus])
    options = {"size": 3, "real": True, "starts": 512 if s.large else 64, "progress": False}
    return model, functools.partial(qht.find_ensembles, model, key=s.key, **options)


def find_ensembles(s: Setting) -> Job:
    model, run = _ensembles(s)

    def check(found: list[qht.Ensemble]) -> None:
        require(qht.ensemble_residual(model, found[0].states, found[0].oscillators), 0, 1e-4)

    return Job(run, check, run.keywords["starts"], "starts")


def fit_oscillators(s: Setting) -> Job:
    model, search = _ensembles(s)
    run = functools.partial(qht.fit_oscillators, model, search()[0].states)
    return Job(run, lambda found: require(found.residual, 0, 1e-4), 1, "calls")
