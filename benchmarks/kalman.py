"""Time one side on the log-likelihood of a linear Gaussian model, and print JSON."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from likelihoods import Drawn, draw, time_likelihood
from sides import ON_GPU, over_records, report
from workloads import KALMAN_WORKLOADS, Records

import qhtjax as qht

DT = 0.1


def mirror(workload: Records) -> Drawn:
    """The mirror with its random force, which has 3 states."""
    return draw(qht.scenarios.force_detection()[1], workload, DT)


def time_qhtjax(workload: Records) -> dict:
    return time_likelihood(mirror(workload), lambda exact: 1e-4 * abs(exact))


def time_dynamax(workload: Records) -> dict:
    """Its sequential and its parallel filter, under `jit` and `vmap`, which shares the covariances.

    It gets the usual 3-state model, which samples the state once a bin. That is less work
    than the exact model of a bin's integral, and close enough to check the result.
    """
    from dynamax.linear_gaussian_ssm import lgssm_filter, parallel_lgssm_filter
    from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

    model, record, exact = mirror(workload)
    rates, noise = model.dynamics, model.process_noise
    both = scipy.linalg.expm(DT * np.block([[rates, noise], [0 * rates, -rates.T]]))
    parts = (
        model.initial_mean,
        model.initial_covariance,
        both[:3, :3],
        both[:3, 3:] @ both[:3, :3].T,
    )
    parameters = make_lgssm_params(
        *map(jnp.asarray, (*parts, model.observation * DT**0.5, np.eye(1)))
    )
    currents = record.increments / DT**0.5
    white = jax.scipy.stats.norm.logpdf(currents).sum((1, 2))

    results = []
    filters = {"lgssm_filter": lgssm_filter}
    if workload.records == 1 and ON_GPU:  # on a CPU it does not finish in minutes
        filters["parallel_lgssm_filter"] = parallel_lgssm_filter
    for name, method in filters.items():

        def one(values: jax.Array, method=method) -> jax.Array:
            return method(parameters, values).marginal_loglik

        for result, found in over_records(one, currents, f"dynamax {name}"):
            if abs((found - white).sum() / exact.sum() - 1) < 0.02:
                results.append(result)
    return max(results, key=lambda result: result["rate"])


if __name__ == "__main__":
    side, name, _ = sys.argv[1:]
    report((time_qhtjax if side == "qhtjax" else time_dynamax)(KALMAN_WORKLOADS[name]))
