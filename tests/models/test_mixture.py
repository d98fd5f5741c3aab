import numpy as np
import pytest
import scipy.special
import scipy.stats

import qhtjax as qht
from tests.support import KEY, approx, assert_mean, atom, exact_filter


def level(signal):
    return qht.MarkovModel(rates=[[0]], initial=[1], signals=[signal])


def test_a_normal_prior_on_a_signal_has_the_conjugate_posterior():
    model = qht.MixtureModel.from_prior(level, scipy.stats.norm(0, 1), points=40)
    result = qht.filter(model, qht.Record(dt=0.5, increments=[0.3, 0.4]))
    assert result.log_likelihood == approx(0.7**2 / 4 - np.log(2) / 2, abs=1e-5)
    mean, deviation = model.parameter_moments(result.states)
    assert (mean[-1], deviation[-1]) == (approx(0.35, abs=1e-4), approx(0.5**0.5, abs=1e-4))
    np.testing.assert_allclose(result.signals[:, 0], mean, atol=1e-12)


def test_an_offset_costs_the_posterior_no_digits(float32):
    signals = 1000 + np.array([-1, 0, 1, 2]) / 32
    current = np.float32(1000.02 + np.random.default_rng(0).normal(size=2000))
    logs = -((current - signals[:, None]) ** 2).sum(1) / 2
    mixture, record = qht.MixtureModel.over(level, signals), qht.Record(dt=1, increments=current)
    found = qht.filter(mixture, record, save_every=None).final_state
    np.testing.assert_allclose(found, scipy.special.softmax(logs), atol=5e-3)
    expected = scipy.special.logsumexp(logs, b=0.25) - logs[1]
    assert qht.log_likelihood_ratio(level(1000.0), mixture, record) == approx(expected, abs=0.01)


def test_each_simulated_record_follows_one_model():
    model = qht.MixtureModel.over(level, [-1.0, 2.0], weights=[0.25, 0.75])
    result = qht.simulate(
        model, key=KEY, dt=0.5, duration=4, trajectories=4000, observables=[[3.0]], save_every=None
    )
    totals = np.asarray(result.record.increments.sum((1, 2)))
    laws = scipy.stats.norm(-4, 2), scipy.stats.norm(8, 2)
    fit = scipy.stats.kstest(totals, lambda y: 0.25 * laws[0].cdf(y) + 0.75 * laws[1].cdf(y))
    assert fit.pvalue > 1e-3
    np.testing.assert_allclose(result.expectations, 3)
    assert_mean(result.final_state, [0.25, 0.75])


@pytest.mark.slow
def test_a_stream_of_unlike_models_against_brute_force():
    silent = qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[0])
    parts = [atom(1.0, detector=qht.Counter), silent, atom(3.0, detector=qht.Counter)]
    record = qht.Record(dt=0.02, counts=[0] * 20 + [1] + [0] * 19)
    stream = qht.stream(qht.MixtureModel(parts, weights=[0.2, 0.5, 0.3]), dt=0.02)
    state = stream.init()
    for first in (0, 20):
        state, saved = stream.filter(state, record.window(first, first + 20))
    logs, states = zip(*(exact_filter(part, record) for part in parts[::2]), strict=True)
    posterior = scipy.special.softmax(logs + np.log([0.2, 0.3]))
    assert state.log_likelihood == approx(scipy.special.logsumexp(logs, b=[0.2, 0.3]), abs=1e-3)
    np.testing.assert_allclose(state.state, np.insert(posterior, 1, 0), atol=1e-3)
    assert saved.signals[-1, 0] == approx(posterior @ [x[0, 0].real for x in states], abs=1e-3)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: qht.MixtureModel([]), "1 to 4,096"),
        (lambda: qht.MixtureModel([level(0), level(1)], weights=[1, 1]), "sum to 1"),
        (lambda: qht.MixtureModel([level(0), level(1)], weights=[1]), "one for each"),
        (lambda: qht.MixtureModel([level(0), atom(1, detector=qht.Counter)]), "channels"),
        (lambda: qht.MixtureModel.from_prior(level, (0, 1)), "ppf"),
        (lambda: qht.MixtureModel([level(0)]).parameter_moments([1.0]), "no `parameters`"),
    ],
)
def test_bad_mixtures_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
