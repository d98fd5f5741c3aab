import jax
import numpy as np
import pytest
import scipy.special

import qhtjax as qht
from tests.support import KEY, approx

OVERSHOOT = -scipy.special.zeta(0.5) / np.sqrt(2 * np.pi)  # of a Gaussian walk, in its steps
RUN = {"key": KEY, "trajectories": 33_000}  # more than one cohort


def level(signal):
    return qht.MarkovModel(rates=[[0]], initial=[1], signals=[signal])


PAIR = level(-1), level(1)  # ln Λ = 2Y


def within(estimate, expected, sigmas=4, bias=0.0):
    return np.all(abs(estimate.value - expected) < sigmas * estimate.standard_error + bias)


@pytest.mark.thorough
def test_constant_signals_meet_walds_formulas_at_rates_of_1e9():
    unit, dt = 1e9, 0.01
    threshold = np.log(9999) - OVERSHOOT * 2 * dt**0.5
    result = qht.sequential_errors(
        *(level(x * unit**0.5) for x in (-1, 1)),
        **RUN,
        dt=dt / unit,
        duration=1e4 / unit,
        log_thresholds=(-threshold, threshold),
        sampler="tilted",
    )
    assert within(result.false_alarm, 1e-4) and within(result.miss, 1e-4)
    assert result.miss.standard_error < 3e-7 and not result.undecided.value.any()
    assert within(result.stopping_time, 9.208398 / 2 / unit)


def test_packing_the_survivors_changes_no_trajectory(on_levels):
    rule, run = {"false_alarm": 0.1, "miss": 0.02}, {"dt": 0.02, "duration": 1.5}
    record = qht.simulate(PAIR[0], **RUN, **run).record
    ratios = 2 * np.cumsum(record.increments[..., 0], 1)
    ends = (ratios >= np.log(0.98 / 0.1)) | (ratios <= np.log(0.02 / 0.9))
    bins = np.where(ends.any(1), ends.argmax(1) + 1, 75)
    decisions = np.where(ends.any(1), ratios[np.arange(33_000), bins - 1] > 0, -1)

    found = qht.sequential_test(*PAIR, record, **rule)
    np.testing.assert_array_equal(found.hypothesis, decisions)
    np.testing.assert_allclose(found.time, 0.02 * bins)
    result = qht.sequential_errors(*PAIR, **RUN, **run, **rule)
    assert result.false_alarm.value == approx(np.mean(decisions == 1))
    assert result.undecided.value[0] == approx(np.mean(decisions == -1))
    assert result.stopping_time.value[0] == approx(0.02 * bins.mean())
    error = 0.02 * bins.std(ddof=1) / 33_000**0.5
    assert result.stopping_time.standard_error[0] == approx(error)
    running = [np.mean((0.02 * bins > t + 1e-9) | (decisions < 0)) for t in result.times]
    np.testing.assert_allclose(result.running.value[0], running)
    options = "--dt 0.02 --duration 1.5 --trajectories 33_000 --false-alarm 0.1 --miss 0.02"
    table, fields = on_levels("sequential", options)
    np.testing.assert_allclose(fields["stopping_time"]["value"], result.stopping_time.value)
    assert f"undecided under h0  {np.mean(decisions == -1):.4g}" in table


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "Give either"),
        ({"miss": 0.1, "log_thresholds": (-1, 1)}, "Give either"),
        ({"false_alarm": 0.6}, "sum below 1"),
        ({"false_alarm": 0}, "above 0"),
        ({"log_thresholds": (1, 2)}, "first is negative"),
        ({"log_thresholds": 3}, "two numbers"),
        ({"false_alarm": 0.1, "sampler": "fast"}, "`sampler`"),
    ],
)
def test_bad_rules_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        qht.sequential_errors(*PAIR, **RUN, dt=0.1, duration=1, **options)


def test_a_derivative_is_refused():
    def time(upper):
        options = {"dt": 0.1, "duration": 1, "log_thresholds": (-1.0, upper)}
        return qht.sequential_errors(*PAIR, **RUN, **options).stopping_time.value[0]

    with pytest.raises(ValueError, match="wrong zero"):
        jax.grad(time)(1.0)
