"""Time one side on the log-likelihood of a hidden Markov chain, and print JSON."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from sides import over_records, report, timed
from workloads import DT, MARKOV_WORKLOADS, Chains

import qhtjax as qht


def draw(workload: Chains) -> tuple[qht.MarkovModel, qht.Record, np.ndarray]:
    """A chain with every rate non-zero, records of it, and their float64 likelihoods."""
    size, rng = workload.states, np.random.default_rng(0)
    model = qht.MarkovModel(
        rates=rng.uniform(0.5, 1.5, (size, size)) / (size - 1),
        initial=np.full(size, 1 / size),
        signals=np.linspace(-2, 2, size),
    )
    options = {"dt": DT, "duration": workload.bins * DT, "progress": False}
    record = qht.simulate(
        model, key=jax.random.key(0), trajectories=workload.records, **options
    ).record
    with jax.enable_x64(True):
        return model, record, np.asarray(qht.log_likelihood(model, record, progress=False))


def time_qhtjax(workload: Chains) -> dict:
    model, record, exact = draw(workload)

    def run() -> jax.Array:
        return qht.log_likelihood(model, record, progress=False)

    jax.clear_caches()
    result = timed(run, workload.records * workload.bins)
    error = float(np.max(abs(np.asarray(run()) - exact)))
    if not error < 1e-3:
        raise SystemExit(f"float32 is off by {error:.1e}.")
    return result | {"how": f"float32 within {error:.0e} of float64"}


def time_dynamax(workload: Chains) -> dict:
    """`hmm_filter` on the chain sampled at the middle of each bin. Only its total is kept."""
    from dynamax.hidden_markov_model import hmm_filter

    model, record, exact = draw(workload)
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
