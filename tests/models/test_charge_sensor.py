"""A quantum dot's charge sensor, whose noise is far from white: measured, and simulated."""

from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import scipy.special

import qhtjax as qht
from tests.support import approx

TRACE = Path(__file__).parents[3] / "shared" / "data" / "charge-sensor" / "trace.npy"
needs_trace = pytest.mark.skipif(not TRACE.exists(), reason="the measured record is absent")

DT = 2e-7
CALIBRATION = qht.Calibration(offset=1.3, noise=0.15**2 * DT)
WHITE = {"up": 3.0e4, "down": 3.184e4, "low": 1.1064, "high": 1.4728, "gain": 0.799}
COLOURED = {"up": 2405.0, "down": 2974.0, "low": 1.1167, "high": 1.4695, "gain": 9.233}
COLOURED |= {"bandwidths": 95970.0}


def sensor(up, down, low, high, gain, bandwidths=(), initial=(0.5, 0.5)):
    signals = CALIBRATION.signals([low, high]) / gain
    dot = qht.MarkovModel(rates=[[0, up], [down, 0]], initial=initial, signals=signals)
    return qht.DetectedModel(dot, gain=gain, bandwidths=bandwidths, settled=True)


@needs_trace
@pytest.mark.slow
def test_the_trace_fits_a_slow_detector():
    record = CALIBRATION.record(dt=DT, samples=np.load(TRACE))
    diagnosis = qht.diagnose(sensor(**COLOURED), record)
    assert diagnosis.fits and abs(diagnosis.check("whiteness").value) < 0.02


@needs_trace
@pytest.mark.thorough
def test_fits_to_the_trace_reject_white_noise():
    record = CALIBRATION.record(dt=DT, samples=np.load(TRACE))
    start = {"up": 1e3, "down": 1e3, "low": 1.09, "high": 1.5, "gain": 1.0}
    white, coloured = (
        qht.fit(lambda p: sensor(**p), start | more, record, bounds="positive")
        for more in ({}, {"gain": 10.0, "bandwidths": 1e5})
    )
    assert white.parameters == pytest.approx(WHITE, rel=0.01)
    assert coloured.parameters == pytest.approx(COLOURED, rel=0.01)
    assert coloured.log_likelihood - white.log_likelihood == approx(53269.6, abs=0.1)
    diagnosis = qht.diagnose(white.model, record)
    assert diagnosis.p_value < 1e-10 and diagnosis.check("whiteness").value > 0.95


def simulate_sensor(count, bins, up, down, low, high, gain, bandwidths, parts=8):
    """Volts, and whether the dot is high at the two ends, by small steps of the circuit."""
    rng, step, states = np.random.default_rng(3), DT / parts, [np.arange(count) % 2 == 1]
    for _ in range(bins * parts):
        states.append(states[-1] ^ (rng.random(count) < step * np.where(states[-1], down, up)))
    levels, keep = np.where(states, high, low), np.exp(-bandwidths * step)
    spread = gain * 0.15 * np.sqrt(DT * bandwidths / 2)
    inputs = (1 - keep) * levels + spread * np.sqrt(1 - keep**2) * rng.normal(size=levels.shape)
    inputs[0] = levels[0] + spread * rng.normal(size=count)
    volts = scipy.signal.lfilter([1], [1, -keep], inputs, axis=0)
    samples = ((volts[1:] + volts[:-1]) / 2).reshape(bins, parts, count).mean(1)
    return samples.T[..., None], states[0], states[-1]


def miscalibration(posteriors, truths):
    """For five bands of the posterior: the events less those predicted, in standard errors."""
    bands = np.digitize(posteriors, [0.05, 0.3, 0.7, 0.95])
    excess = np.bincount(bands, truths - posteriors)
    return excess / np.sqrt(np.bincount(bands, posteriors * (1 - posteriors)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "bins"), [(4000, 64), pytest.param(20000, 256, marks=pytest.mark.thorough)]
)
def test_posteriors_are_calibrated_only_with_the_right_noise(count, bins):
    samples, first, last = simulate_sensor(count, bins, **COLOURED)
    record = CALIBRATION.record(dt=DT, samples=samples)
    for settings in (COLOURED, WHITE):
        low, high = (
            qht.filter(sensor(**settings, initial=x), record, save_every=None) for x in np.eye(2)
        )
        began = scipy.special.expit(np.asarray(high.log_likelihood - low.log_likelihood))
        ended = began * high.final_state[:, 1] + (1 - began) * low.final_state[:, 1]
        for posteriors, truths in [(began, first), (np.asarray(ended), last)]:
            worst = abs(miscalibration(posteriors, truths)).max()
            assert worst < 3.5 if settings is COLOURED else worst > 20
