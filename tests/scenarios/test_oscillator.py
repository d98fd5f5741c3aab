"""The two oscillator examples of Tsang's paper."""

import jax.numpy as jnp
import numpy as np
import pytest

import qhtjax as qht
from qhtjax.operators import destroy, number
from tests.support import KEY, approx

NOISE = 0.05


def smooth_record(bins, duration=5.0):
    """dy/dt = 1.5 + sin 2t."""
    times = np.linspace(0, duration, bins + 1)
    increments = np.diff(1.5 * times - np.cos(2 * times) / 2)
    return qht.Calibration(noise=NOISE).record(dt=duration / bins, increments=increments)


@pytest.mark.thorough
def test_the_smooth_record():
    """Errors of second and fourth order, in dt and in the grid, are extrapolated away."""

    def run(bins, points):
        models = qht.scenarios.energy_quantization(levels=18, points=points)
        results = [qht.filter(x, smooth_record(bins), save_every=None) for x in models]
        return np.array([[x.log_likelihood, x.signals[-1, 0] * NOISE**0.5] for x in results])

    found = (run(1000, 100) - 20 * run(2000, 200) + 64 * run(4000, 400)) / 45
    expected = [[142.7560318585498, 1.0701595131385642], [144.50313176999143, 1.236069382993616]]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)


def test_the_scenarios_own_size_is_enough():
    ratio = qht.log_likelihood_ratio(*qht.scenarios.energy_quantization(), smooth_record(1000))
    assert ratio == approx(1.7470999, abs=1e-3)


@pytest.mark.slow
def test_error_probabilities(float32):
    """Within 4 standard errors, about 0.013, at the command's dt."""
    errors = qht.error_probabilities(
        *qht.scenarios.energy_quantization(), key=KEY, dt=0.025, duration=5, trajectories=20_000
    )
    for found, expected in ((errors.false_alarm, 0.3164), (errors.miss, 0.2652)):
        assert found.value == approx(expected, abs=4 * float(found.standard_error))


@pytest.mark.thorough
def test_the_reduced_forms_equal_the_full_ones():
    levels, record = 14, smooth_record(100, duration=0.5)
    reduced = qht.scenarios.energy_quantization(levels=levels)
    a = destroy(levels)
    quantum = qht.QuantumModel.from_variances(
        c=number(levels) + np.eye(levels) / 2,
        Q=NOISE / 2,
        R=NOISE,
        initial=np.diag(reduced[1].initial),
        dissipators=[1.5**0.5 * a, 0.5**0.5 * a.T],
    )
    classical = qht.DiffusionModel(
        drift=lambda x: -x / 2,
        diffusion=1.0,
        observation=lambda x: x @ x / 2 / NOISE**0.5,
        initial=lambda x: jnp.exp(-x @ x / 2),
        grid=[qht.Axis(-5.5, 5.5, 100)] * 2,
    )
    for short, full in zip(reduced, (classical, quantum), strict=True):
        assert abs(qht.log_likelihood_ratio(short, full, record)) < 1e-3


def test_too_small_a_model_is_refused():
    classical, quantum = qht.scenarios.energy_quantization(levels=6)
    for model, message in ((classical, "Widen the range"), (quantum, "raise `levels`")):
        with pytest.raises(ValueError, match=message):
            qht.log_likelihood(model, smooth_record(100))


@pytest.mark.slow
@pytest.mark.thorough
def test_quadratures_cannot_tell():
    twin = qht.GaussianModel(
        dynamics=[[-0.5]],
        process_noise=[[1.0]],
        observation=[[NOISE**-0.5]],
        initial_mean=[0.0],
        initial_covariance=[[1.0]],
    )
    record = qht.simulate(twin, key=KEY, dt=0.05, duration=5).record
    coarse, fine = (
        abs(
            qht.log_likelihood_ratio(
                *qht.scenarios.quadrature_equivalence(noise=NOISE, **size), record
            )
        )
        for size in ({"levels": 60, "points": 48}, {})
    )
    assert fine < 1e-3 and fine < coarse / 4
    with pytest.raises(ValueError, match="top of a truncated oscillator"):
        qht.log_likelihood(qht.scenarios.quadrature_equivalence(noise=NOISE, levels=20)[1], record)
