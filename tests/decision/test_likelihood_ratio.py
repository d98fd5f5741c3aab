import itertools

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import qhtjax as qht
from qhtjax.operators import excited, ground, sigma_minus, sigma_x, sigma_z
from tests.support import (
    EMITTER,
    KEY,
    approx,
    assert_mean,
    atom,
    costly,
    needs_emitter,
    random_model,
)


def source(rate):
    return qht.QuantumModel(initial=[1.0], detectors=[qht.Counter([[rate**0.5]])])


COUNTS = qht.Record(dt=0.5, counts=np.array([[0, 2, 1], [1, 0, 0]])[..., None])


def test_poisson_ratio_running_and_combined():
    steps = np.asarray(COUNTS.counts[..., 0]) * np.log(3) - 2 * 0.5  # Eq. 10
    h0, h1 = source(1.0), source(3.0)
    running = qht.log_likelihood_ratio(h0, h1, COUNTS, running=True)
    assert_allclose(running, np.pad(steps.cumsum(1), ((0, 0), (1, 0))), atol=1e-12)
    assert_allclose(qht.log_likelihood_ratio(h0, h1, COUNTS), steps.sum(1))
    trials = [COUNTS, COUNTS[0].window(0, 2)]
    assert qht.log_likelihood_ratio(h0, h1, trials, combine=True) == approx(
        steps.sum() + steps[0, :2].sum()
    )


def test_posterior_over_three_hypotheses():
    rates, priors = np.array([1.0, 2.0, 4.0]), np.array([0.2, 0.5, 0.3])
    logs = np.array([[3], [1]]) * np.log(rates) - 1.5 * rates
    models = [source(rate) for rate in rates]
    assert_allclose(
        qht.posterior(models, COUNTS, priors=priors),
        scipy.special.softmax(logs + np.log(priors), 1),
    )
    assert_allclose(qht.posterior(models, COUNTS, combine=True), scipy.special.softmax(logs.sum(0)))
    with pytest.raises(ValueError, match="sum to 1"):
        qht.posterior(models, COUNTS, priors=[0.5, 0.5, 0.5])


def test_bayes_rule_with_priors_and_costs():
    h0, h1, ratio = source(1.0), source(3.0), 3 * np.log(3) - 3
    result = qht.decide(h0, h1, COUNTS)
    assert result.hypothesis.tolist() == [1, 0]
    assert result.posterior[0, 1] == approx(scipy.special.expit(ratio))
    wary = qht.decide(h0, h1, COUNTS, priors=(0.8, 0.2))
    assert (wary.hypothesis.tolist(), wary.log_threshold) == ([0, 0], approx(np.log(4)))
    assert qht.decide(h0, h1, COUNTS, costs=(1, 10)).hypothesis.tolist() == [1, 1]
    assert (
        qht.decide(h0, h1, COUNTS, log_threshold=result.log_likelihood_ratio[1]).hypothesis[1] == 1
    )


@pytest.mark.parametrize("x64", [False, True])
def test_forbidden_records(x64):
    dark, driven = atom(0.0, 1.0, qht.Counter), atom(4.0, 1.0, qht.Counter)
    record = qht.Record(dt=0.1, counts=[0, 1] + [0] * 50)
    with jax.enable_x64(x64):
        running = qht.log_likelihood_ratio(dark, driven, record, running=True)
        assert np.isfinite(running[:2]).all() and (running[2:] == np.inf).all()
        assert qht.log_likelihood_ratio(driven, dark, record) == -np.inf
        assert qht.decide(dark, driven, record).posterior.tolist() == [0, 1]
        assert qht.posterior([dark, driven], record).tolist() == [0, 1]
        with pytest.raises(ValueError, match="forbidden by every hypothesis"):
            qht.log_likelihood_ratio(dark, dark, record)


def test_one_excitation_cannot_give_two_clicks(float32):
    model = qht.QuantumModel(
        hamiltonian=sigma_z, initial=excited, detectors=[qht.Counter(sigma_minus)]
    )
    record = qht.Record(dt=0.3, counts=np.array([[1, 0, 1], [2, 0, 0]])[..., None])
    assert qht.log_likelihood(model, record).tolist() == [-np.inf] * 2


@pytest.mark.parametrize("x64", [False, True])
def test_a_nulled_signal_forbids_clicks(x64):
    detector = qht.Counter([[-(0.2**0.5)]], local_oscillator=0.2**0.5)
    model = qht.QuantumModel(initial=[1.0], detectors=[detector])
    with jax.enable_x64(x64):
        found = qht.log_likelihood(model, qht.Record(dt=0.1, counts=[[[0]], [[1]]]))
    assert_allclose(found, [0, -np.inf], atol=1e-7)


@pytest.mark.parametrize("x64", [False, True])
def test_rates_on_the_edge_of_a_binary_exponent(x64):
    for rate, dt in itertools.product([0.1, 0.3, 5.0, 10.0, 1e6 / 3], [0.25, 0.5, 1, 2, 4]):
        with jax.enable_x64(x64):
            found = qht.log_likelihood(source(rate), qht.Record(dt=dt / rate, counts=[0, 3]))
        assert found == approx(3 * np.log(dt) - 2 * dt - np.log(6), abs=1e-5)


def test_hypotheses_must_share_their_channels():
    with pytest.raises(ValueError, match="same detectors"):
        qht.log_likelihood_ratio(atom(1.0), source(1.0), COUNTS)


def test_ratio_tends_to_the_papers_formula():
    h0, h1 = atom(0.0, phase=1.0), atom(2.0, phase=1.0)
    record = qht.simulate(h1, key=KEY, dt=1e-5, duration=3).record
    mu0, mu1 = (np.asarray(qht.filter(h, record, save_states=False).signals)[:-1] for h in (h0, h1))
    equation_9 = np.sum(record.increments * (mu1 - mu0) - record.dt * (mu1**2 - mu0**2) / 2)
    assert abs(equation_9) > 0.1
    assert qht.log_likelihood_ratio(h0, h1, record) == approx(equation_9, abs=0.015)  # ~√dt


@needs_emitter
@pytest.mark.parametrize("x64, tolerance", [(True, 1e-3), (False, 0.05)])
def test_measured_emitter(x64, tolerance):
    record = qht.read_record(EMITTER, dt=1e-6, kinds="counts")
    with jax.enable_x64(x64):
        found = qht.log_likelihood_ratio(*qht.scenarios.blinking_emitter(), record)
    assert found == approx(28266.226, abs=tolerance)


@pytest.mark.slow
def test_fine_records_in_coarse_bins_give_an_unbiased_likelihood():
    def model(omega):
        return atom(omega, 0.8, phase=np.pi / 2)

    record = qht.simulate(
        model(2.0), key=KEY, dt=0.005, duration=5, trajectories=40_000
    ).record.rebin(50)
    assert_mean(np.exp(qht.log_likelihood_ratio(model(2.0), model(1.7), record)), 1)
    low, middle, high = (np.asarray(qht.log_likelihood(model(x), record)) for x in (1.98, 2, 2.02))
    curvature = (2 * middle - low - high).mean() / 0.02**2
    peaks = 2 + (high - low) / 0.04 / curvature  # whose mean is where the total likelihood peaks
    assert peaks.std() / 200 < 0.005
    assert_mean(peaks, 2.0, sigmas=3)


@pytest.mark.slow
@pytest.mark.parametrize("detectors", costly(["h", "Hc"], "Hc"))
def test_mean_ratio_is_one_between_dimensions(detectors):
    h0, h1 = random_model(0, 2, detectors), random_model(1, 4, detectors)
    record = qht.simulate(h0, key=KEY, dt=0.1, duration=0.6, trajectories=4000).record
    assert_mean(np.exp(qht.log_likelihood_ratio(h0, h1, record)), 1)


def dephased(omega):
    return qht.QuantumModel(
        hamiltonian=omega / 2 * sigma_x, initial=ground, detectors=[qht.Homodyne(sigma_z)]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "build, dt, traced",
    costly(
        [
            (lambda omega: atom(omega, 0.6), 1e-2, False),
            (lambda omega: atom(omega, phase=1.0), 1e-4, False),
            (lambda omega: atom(omega, phase=1.0), 1e-3, True),
            (lambda omega: atom(omega, 0.99, qht.Counter), 1e-3, False),
            (dephased, 1e-3, False),
        ],
        2,
    ),
)
def test_float32_lasts_a_million_bins(build, dt, traced):
    h0, h1 = build(1.0), build(2.0)
    record = jax.device_get(qht.simulate(h1, key=KEY, dt=dt, duration=1e6 * dt).record)
    expected = float(qht.log_likelihood_ratio(h0, h1, record))
    with jax.enable_x64(False):
        found = (eqx.filter_jit(qht.log_likelihood_ratio) if traced else qht.log_likelihood_ratio)(
            h0, h1, record
        )
    assert found.dtype == np.float32
    assert float(found) == approx(expected, rel=1e-4)
