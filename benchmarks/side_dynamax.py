"""Each task in dynamax at its best: under `jit` and `vmap`, on one thread or on all."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from dynamax.hidden_markov_model import hmm_filter
from dynamax.linear_gaussian_ssm import lgssm_filter, parallel_lgssm_filter
from dynamax.linear_gaussian_ssm.inference import make_lgssm_params
from side_qhtjax import CHECKED_RECORDS, chain, mirror
from timing import CORES, Timing, fastest, on_gpu, on_threads, require, tuned
from workloads import Workload


def _over_records(one: Callable, records: jax.Array, check: Callable, name: str) -> Timing:
    run, timings = tuned(jax.vmap(one) if len(records) > 1 else lambda x: one(x[0])[None]), []
    for parts in {1, 1 if on_gpu() else min(CORES, len(records))}:
        timing, found = on_threads(run, jnp.array_split(records, parts), records.size, name)
        check(np.concatenate(found)[:CHECKED_RECORDS])
        timings.append(timing)
    return fastest(timings)


def kalman(work: Workload) -> Timing:
    """It gets the usual model, which samples the state once a bin.

    That is less work than the exact model of a bin's integral, and close enough to be checked.
    """
    model, record, exact = mirror(work)
    rates, noise = model.dynamics, model.process_noise
    both = scipy.linalg.expm(work.dt * np.block([[rates, noise], [0 * rates, -rates.T]]))
    motion = both[:3, :3], both[:3, 3:] @ both[:3, :3].T
    seen = model.observation * work.dt**0.5, np.eye(1)
    parts = model.initial_mean, model.initial_covariance, *motion, *seen
    parameters = make_lgssm_params(*map(jnp.asarray, parts))
    currents = record.increments / work.dt**0.5
    white = jax.scipy.stats.norm.logpdf(currents[:CHECKED_RECORDS]).sum((1, 2))

    def trial(method: Callable, name: str) -> Timing:
        return _over_records(
            lambda values: method(parameters, values).marginal_loglik,
            currents,
            lambda found: require((found - white).sum() / exact.sum(), 1, 0.02),
            name,
        )

    timings = [trial(lgssm_filter, "lgssm_filter")]
    if len(currents) == 1 and on_gpu():  # on a CPU it does not finish in minutes
        timings.append(trial(parallel_lgssm_filter, "parallel_lgssm_filter"))
    return fastest(timings)


def markov(work: Workload) -> Timing:
    """It gets the chain sampled at the middle of each bin, and keeps only the total."""
    model, record, exact = chain(work)
    half = scipy.linalg.expm(work.dt / 2 * (model.rates - np.diag(model.rates.sum(1))))
    initial, transitions = jnp.asarray(model.initial @ half), jnp.asarray(half @ half)
    means = jnp.asarray(model.signals.T * work.dt**0.5)

    def one(currents: jax.Array) -> jax.Array:
        return hmm_filter(initial, transitions, means * (currents - means / 2)).marginal_loglik

    currents = record.increments / work.dt**0.5
    return _over_records(one, currents, lambda found: require(found, exact, 1e-2), "hmm_filter")
