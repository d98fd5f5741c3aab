import jax
import numpy as np
import pytest
import scipy.stats

import qhtjax as qht
from tests.support import KEY, approx

normal = scipy.stats.norm


def level(signal):
    return qht.MarkovModel(rates=[[0]], initial=[1], signals=[signal])


def test_three_levels_are_confused_as_their_normal_laws_say(on_levels):
    means, priors = np.array([-1.0, 0.0, 2.0]), np.array([0.2, 0.5, 0.3])
    result = qht.confusion_matrix(
        [level(x) for x in means], key=KEY, dt=1, duration=1, trajectories=4000, priors=priors
    )
    borders = (means[1:] + means[:-1]) / 2 - np.diff(np.log(priors)) / np.diff(means)
    expected = np.diff(normal.cdf(np.r_[-np.inf, borders, np.inf][None] - means[:, None]))
    estimates = result.matrix, result.errors, result.bayes_error
    answers = expected, 1 - expected.diagonal(), 1 - priors @ expected.diagonal()
    for estimate, answer in zip(estimates, answers, strict=True):
        assert np.all(abs(estimate.value - answer) < 4 * estimate.standard_error)
    spread = np.linalg.norm(priors * np.sqrt(answers[1] * (1 - answers[1]) / 4000))
    assert result.bayes_error.standard_error == approx(spread, rel=0.05)
    options = "--vary signal 0 2 --dt 1 --duration 1 --trajectories 4000 --priors 0.2 0.5 0.3"
    table, fields = on_levels("confusion", options)
    np.testing.assert_allclose(fields["matrix"]["value"], result.matrix.value)
    assert table.splitlines()[3].split()[:2] == ["h1(signal=0)", f"{result.matrix.value[1, 0]:.4g}"]


def test_a_confusion_matrix_refuses_bad_input_and_derivatives():
    def error(priors, count=2):
        run = {"key": KEY, "dt": 1, "duration": 1, "trajectories": 10, "priors": priors}
        return qht.confusion_matrix([level(0)] * count, **run).bayes_error.value

    with pytest.raises(ValueError, match="2 to 64"):
        error(None, 1)
    with pytest.raises(ValueError, match="sum to 1"):
        error([0.5, 0.6])
    with pytest.raises(ValueError, match="wrong zero"):
        jax.grad(error)(np.array([0.5, 0.5]))


def test_the_time_for_an_error_on_constant_signals(on_levels):
    def time(error):
        run = {"key": KEY, "dt": 0.02, "duration": 10.24, "trajectories": 8000}
        return qht.measuring_time(level(-1), level(1), error=error, confidence=0.999, **run)

    found = time(0.05)
    assert 2.3 < found.low < normal.isf(0.05) ** 2 < found.high < 3.1
    assert found.low < found.value < found.high
    table, fields = on_levels("time", "--error 0.05 --dt 0.02 --duration 10.24 --trajectories 8000")
    assert fields["time"]["value"] == approx(found.value) and f"{found.value:.4g}" in table
    with pytest.raises(ValueError, match="longer one"):
        time(1e-5)
    with pytest.raises(ValueError, match="more `trajectories`"):
        time(1e-3)
    with pytest.raises(ValueError, match="a guess"):
        time(0.5)
