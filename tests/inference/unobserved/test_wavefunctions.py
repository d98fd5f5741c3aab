from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.sparse

import qhtjax as qht
from qhtjax.engine.loop import LogSum
from qhtjax.inference.unobserved import populations
from qhtjax.inference.unobserved.particles import History
from qhtjax.inference.unobserved.wavefunctions import _log_of_mean, _summarise
from tests.support import KEY, assert_mean, atom, exact_filter, random_matrix, random_model


@pytest.mark.thorough
def test_error_bars_cover_the_exact_filter():
    """A mixed start, a dissipator, and imperfect detectors with dark counts and an oscillator."""
    model, rng = random_model(4, 2, "ch"), np.random.default_rng(0)
    counts = np.zeros((30, 1), int)
    counts[[5, 14, 15, 24], 0] = 1, 1, 1, 2
    increments, operator = rng.normal(size=(30, 1)) * np.sqrt(0.02), random_matrix(rng, 2)
    log_likelihood, state = exact_filter(
        model, qht.Record(dt=0.02, increments=increments, counts=counts)
    )
    copies = qht.Record(dt=0.02, increments=[increments] * 16, counts=[counts] * 16)
    found = qht.filter_wavefunctions(model, copies, key=KEY, particles=256, observables=[operator])

    last = jax.tree.map(lambda x: x[:, -1, 0], found.expectations)
    for estimate, exact in (
        (found.log_likelihood, log_likelihood),
        (last, np.trace(operator @ state)),
    ):
        assert_mean(estimate.value, exact)
        assert 0.5 < np.std(estimate.value, ddof=1) / estimate.standard_error.mean() < 1.6  # 3σ
    inside = (found.log_likelihood.low < log_likelihood) & (
        log_likelihood < found.log_likelihood.high
    )
    assert inside.sum() >= 12 and found.log_likelihood.standard_error.max() < 0.08


def cavity(levels, photons):
    """A damped cavity from a thermal state, and its Gaussian twin."""
    lower = scipy.sparse.diags(np.sqrt(np.arange(1, levels)), 1)
    thermal = (photons / (1 + photons)) ** np.arange(levels)
    quantum = qht.QuantumModel(
        hamiltonian=0.3 * (lower + lower.T),  # moves only the quadrature that is not seen
        initial=np.diag(thermal / thermal.sum()),
        detectors=[qht.Homodyne(lower, efficiency=0.72)],
    )
    return quantum, qht.GaussianModel(
        dynamics=-0.5,
        process_noise=0.5,
        observation=1.2,
        noise_correlation=-0.6,
        initial_mean=0,
        initial_covariance=photons + 0.5,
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
    quantum, gaussian = cavity(20, 0.5)
    found = run(quantum, current).log_likelihood
    exact = qht.log_likelihood(gaussian, qht.Record(dt=0.02, increments=current))
    assert abs(found.value - exact) < 4 * found.standard_error < 0.2

    assert run(cavity(20, 30.0)[0], current).status == qht.Status.TRUNCATED_OSCILLATOR


def test_the_likelihood_of_a_long_record_is_not_biased():
    """With logs of variance 8, the log of the mean of 32 would fall short by about 1.3."""
    logs = np.random.default_rng(0).normal(-4, np.sqrt(8), (32, 2000))
    value, error, _ = jax.jit(_log_of_mean)(LogSum(logs, 0 * logs))
    assert_mean(value, 0)
    np.testing.assert_allclose(error.mean(), value.std(), rtol=0.1)


@pytest.mark.parametrize(
    "variance, effective, refused", [(4, 10, False), (16, 10, True), (0.1, 6, True)]
)
def test_uneven_weights_are_refused(variance, effective, refused):
    logs = np.sqrt(variance) * np.tile([[1.0], [-1.0]], (8, 3))
    history = History(None, LogSum(logs, 0 * logs), np.full(logs.shape, 1 / effective))
    plan = populations._Plan(None, _summarise, None, populations.Census(16, 16))
    parts = [(history, np.zeros(16, np.int32))]
    status = jax.jit(
        lambda: populations._summarise(plan, SimpleNamespace(confidence=0.95), parts)
    )()[1]
    assert status == qht.Status.TOO_FEW_PARTICLES * refused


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
