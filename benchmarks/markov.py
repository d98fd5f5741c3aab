"""Time one side on the log-likelihood of a hidden Markov chain, and print JSON."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from likelihoods import Drawn, draw, time_likelihood
from sides import over_records, report
from workloads import DT, MARKOV_WORKLOADS, Chains

import qhtjax as qht


def chain(workload: Chains) -> Drawn:
    """A chain with every rate non-zero."""
    size, rng = workload.states, np.random.default_rng(0)
    model = qht.MarkovModel(
        rates=rng.uniform(0.5, 1.5, (size, size)) / (size - 1),
        initial=np.full(size, 1 / size),
        signals=np.linspace(-2, 2, size),
    )
    return draw(model, workload, DT)


def time_qhtjax(workload: Chains) -> dict:
    return time_likelihood(chain(workload), lambda _: 1e-3)


def time_dynamax(workload: Chains) -> dict:
    """`hmm_filter` on the chain sampled at the middle of each bin. Only its total is kept."""
    from dynamax.hidden_markov_model import hmm_filter

    model, record, exact = chain(workload)
    half = scipy.linalg.expm(DT / 2 * (model.rates - np.diag(model.rates.sum(1))))
    initial, transitions = jnp.asarray(model.initial @ half), jnp.asarray(half @ half)
    means = jnp.asarray(model.signals.T * DT**0.5)

    def one(currents: jax.Array) -> jax.Array:
        return hmm_filter(initial, transitions, means * (currents - means / 2)).marginal_loglik

    runs = over_records(one, record.increments / DT**0.5, "dynamax hmm_filter")
    right = [result for result, found in runs if abs(found - exact).max() < 1e-2]
    return max(right, key=lambda result: result["rate"])


if __name__ == "__main__":
    side, name, _ = sys.argv[1:]
    report((time_qhtjax if side == "qhtjax" else time_dynamax)(MARKOV_WORKLOADS[name]))
