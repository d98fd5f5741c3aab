import jax
import numpy as np
import pytest
import scipy.sparse

import qhtjax as qht
from qhtjax.engine.loop import LogSum
from qhtjax.inference.unobserved.wavefunctions import _log_of_mean
from tests.support import KEY, assert_mean, atom, exact_filter, random_matrix, random_model


@pytest.mark.slow
def test_error_bars_cover_the_exact_filter():
    """A mixed start, a dissipator, and imperfect detectors with dark counts and an oscillator."""
    model, rng = random_model(4, 3, "ch"), np.random.default_rng(0)
    counts = np.zeros((60, 1), int)
    counts[[9, 30, 31, 52], 0] = 1, 1, 1, 2
    increments, operator = rng.normal(size=(60, 1)) * np.sqrt(0.02), random_matrix(rng, 3)
    log_likelihood, state = exact_filter(
        model, qht.Record(dt=0.02, increments=increments, counts=counts)
    )
    copies = qht.Record(
        dt=0.02, increments=[40 * increments] + [increments] * 23, counts=[counts] * 24
    )
    options = {"particles": 256, "observables": [operator], "throw": False}
    found = qht.filter_wavefunctions(model, copies, key=KEY, **options)
    assert found.status[0] == qht.Status.TOO_FEW_PARTICLES and np.isnan(
        found.log_likelihood.value[0]
    )
    found = jax.tree.map(lambda x: np.asarray(x)[1:], found)

    last = jax.tree.map(lambda x: x[:, -1, 0], found.expectations)
    for estimate, exact in (
        (found.log_likelihood, log_likelihood),
        (last, np.trace(operator @ state)),
    ):
        assert_mean(estimate.value, exact)
        assert 0.6 < np.std(estimate.value, ddof=1) / estimate.standard_error.mean() < 1.5  # 3σ
    inside = (found.log_likelihood.low < log_likelihood) & (
        log_likelihood < found.log_likelihood.high
    )
    assert inside.sum() >= 18 and found.log_likelihood.standard_error.max() < 0.08


def cavity(levels, occupation, efficiency=0.6):
    """A thermal cavity from a thermal state of half a photon, and its Gaussian twin."""
    lower = scipy.sparse.diags(np.sqrt(np.arange(1, levels)), 1)
    rates = np.sqrt([occupation + 1, occupation]) * 0.5
    quantum = qht.QuantumModel(
        initial=np.diag(2 * 3.0 ** -np.arange(1, levels + 1)),
        detectors=[qht.Homodyne(lower, efficiency=efficiency)],
        dissipators=[rates[0] * lower, rates[1] * lower.T],
    )
    gain = np.sqrt(2 * efficiency)
    return quantum, qht.GaussianModel(
        dynamics=-1.25 / 2,
        process_noise=(1 + (rates**2).sum()) / 2,
        observation=gain,
        noise_correlation=-gain / 2,
        initial_mean=0,
        initial_covariance=1,
    )


@pytest.fixture
def current():
    drift = 1.5 * np.sin(np.arange(100) / 20) * 0.02
    return drift + np.random.default_rng(2).normal(size=100) * np.sqrt(0.02)


def run(model, increments):
    record = qht.Record(dt=0.02, increments=increments)
    return qht.filter_wavefunctions(model, record, key=KEY, particles=512, throw=False)


@pytest.mark.slow
def test_a_sparse_cavity_against_its_kalman_filter(float32, current):
    quantum, gaussian = cavity(40, 1.0)
    found = run(quantum, current).log_likelihood
    exact = qht.log_likelihood(gaussian, qht.Record(dt=0.02, increments=current))
    assert abs(found.value - exact) < 4 * found.standard_error < 0.2

    assert run(cavity(40, 30.0)[0], current).status == qht.Status.TRUNCATED_OSCILLATOR


def test_the_likelihood_of_a_long_record_is_not_biased():
    """With logs of variance 8, the log of the mean of 32 would fall short by about 1.3."""
    logs = np.random.default_rng(0).normal(-4, np.sqrt(8), (32, 2000))
    value, error, _ = jax.jit(_log_of_mean)(LogSum(logs, 0 * logs))
    assert_mean(value, 0)
    np.testing.assert_allclose(error.mean(), value.std(), rtol=0.1)


@pytest.mark.parametrize(
    "model, options, message",
    [
        (cavity(20, 1.0)[1], {}, "takes a `qht.QuantumModel`"),
        (atom(1.0), {"particles": 100}, "from 256 up"),
        (atom(1.0), {"confidence": 95}, "between 0 and 1"),
        (atom(1.0, detector=qht.Counter), {}, "but the record has"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(ValueError, match=message):
        qht.filter_wavefunctions(model, qht.Record(dt=0.1, increments=[0.1]), key=KEY, **options)
