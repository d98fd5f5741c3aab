import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
import scipy.stats

import qhtjax as qht
from tests.support import EMITTER

DT, NOISE = 0.01, np.array([[2.0, 0.6], [0.6, 0.5]])


def iq(signal, bins, seed, unit=1.0):
    """Raw values behind a gain of 3 units, an offset of 5 - 2i units and a rotation of 0.7."""
    noise = np.random.default_rng(seed).multivariate_normal([0, 0], NOISE / DT, bins) @ [1, 1j]
    return unit * (5 - 2j + 3 * np.exp(0.7j) * (signal + noise))


@pytest.mark.parametrize("unit", [1e-30, 1.0, 1e30])
def test_two_references_give_gain_offset_rotation_and_noise(unit):
    references = iq(-40, 40_000, 0, unit), iq(60j, 40_000, 1, unit)
    found = qht.Calibration.estimate(*references, dt=DT, signals=(-40, 60j))
    # Four standard errors: a mean is known to 0.07, and a variance to 0.5%.
    np.testing.assert_allclose(found.gain / unit, 3, rtol=6e-3)
    np.testing.assert_allclose(found.offset / unit, [5, -2], atol=0.8)
    np.testing.assert_allclose(found.rotation, 0.7, atol=6e-3)
    np.testing.assert_allclose(found.noise, NOISE, rtol=0.04)
    record = found.record(dt=DT, samples=iq(0, 40_000, 2, unit))
    np.testing.assert_allclose(np.cov(record.increments.T) / DT, np.eye(2), atol=0.04)


def test_complex_values_pairs_and_increments_agree():
    raw = iq(4, 50, 0)
    scope = qht.Calibration(gain=3, offset=5 - 2j, rotation=0.7, noise=NOISE)
    plain = (raw - 5 + 2j) / 3 * np.exp(-0.7j)
    expected = np.linalg.solve(np.linalg.cholesky(NOISE), [plain.real, plain.imag]).T
    for given in {"samples": np.c_[raw.real, raw.imag]}, {"increments": raw * DT}:
        np.testing.assert_allclose(scope.record(dt=DT, **given).increments, expected * DT)
    np.testing.assert_allclose(scope.signals(raw), expected)


def test_the_log_density_is_that_of_the_raw_samples():
    raw = iq(0, 50, 0)
    scope = qht.Calibration(gain=[3, -2], offset=[5, -2], rotation=0.7, noise=NOISE)
    forward = np.diag([3, -2]) @ [[np.cos(0.7), -np.sin(0.7)], [np.sin(0.7), np.cos(0.7)]]
    density = scipy.stats.multivariate_normal([5, -2], forward @ NOISE @ forward.T / DT)
    expected = density.logpdf(np.c_[raw.real, raw.imag]).sum()
    for run in (lambda function: function), jax.jit:
        found = run(lambda x: x.log_density(x.record(dt=DT, samples=raw)))(scope)
        np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_float32_keeps_large_offsets_and_tiny_units(float32):
    codes = np.random.default_rng(0).integers(-9, 10, 100)
    raw, dt = 2**40 + codes, 1e-9

    def log_density(logs):
        gain, noise = 1e20 * jnp.exp(logs[0]), 1e-35 * jnp.exp(logs[1])
        scope = qht.Calibration(gain=gain, offset=2.0**40 * jnp.exp(0 * logs[0]), noise=noise)
        return scope.log_density(scope.record(dt=dt, samples=2**40 + 1e7 * codes))

    record = qht.Calibration(offset=2**40, noise=dt).record(dt=dt, samples=raw)
    np.testing.assert_allclose(record.increments[:, 0], codes * dt**0.5)
    slope = (codes**2).sum() - len(codes)
    np.testing.assert_allclose(
        jax.jit(jax.grad(log_density))(jnp.zeros(2)), [slope, slope / 2], 1e-4
    )


def test_the_floor_lies_below_peaks_and_drift():
    rng, bins = np.random.default_rng(0), 100_000
    white, kicks = rng.normal(size=(2, bins))
    peak = scipy.signal.lfilter([0.05], [1, -2 * 0.999 * np.cos(0.5), 0.999**2], kicks)
    reference = white + peak + 30 * np.sin(np.arange(bins)) + np.linspace(0, 50, bins)
    assert qht.Calibration.estimate(reference, dt=1).noise[0, 0] == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("bins", [2000, 20_000, 200_000])
@pytest.mark.parametrize("response", [([1], [1, -0.9]), scipy.signal.butter(4, 0.8)])
def test_filtered_noise_has_no_floor(bins, response):
    reference = scipy.signal.lfilter(*response, np.random.default_rng(0).normal(size=bins))
    with pytest.raises(ValueError, match="white floor"):
        qht.Calibration.estimate(reference, dt=1)


def test_a_band_or_rebinning_finds_the_level_behind_a_filter():
    white = np.random.default_rng(0).normal(size=200_003)
    reference = scipy.signal.lfilter(*scipy.signal.butter(4, 0.8), white)
    coarse = qht.rebin(reference, 10, drop_remainder=True)
    for found in (
        qht.Calibration.estimate(reference, dt=1, band=(0, 0.2)),
        qht.Calibration.estimate(coarse, dt=10),
    ):
        assert found.noise[0, 0] == pytest.approx(1, abs=0.06)


@pytest.mark.skipif(not EMITTER.exists(), reason="the measured record is absent")
def test_the_floor_of_the_levitated_particle():
    volts = 0.00125 * np.load(EMITTER.parents[1] / "particle" / "codes.npy") - 0.02
    assert qht.Calibration.estimate(volts, dt=400e-9).noise[0, 0] == pytest.approx(0.7e-9, rel=0.1)


WHITE = np.random.default_rng(0).normal(size=(2, 300))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: qht.Calibration(gain=0), "not be 0"),
        (lambda: qht.Calibration(gain=1j), "real"),
        (lambda: qht.Calibration(offset=np.nan), "finite"),
        (lambda: qht.Calibration(noise=-1), "positive"),
        (lambda: qht.Calibration(noise=[[1, 1], [1, 1]]), "positive definite"),
        (lambda: qht.Calibration(rotation=1).record(dt=1, samples=[1]), "pairs"),
        (lambda: qht.Calibration(gain=[1, 2]).record(dt=1, samples=[1]), "hold 1"),
        (lambda: qht.Calibration().record(dt=1), "either"),
        (lambda: qht.Calibration().record(dt=1, samples=[np.nan]), "NaN"),
        (lambda: qht.Calibration.estimate(WHITE[0, :50], dt=1), "too short"),
        (lambda: qht.Calibration.estimate(WHITE, dt=1), "more channels"),
        (lambda: qht.Calibration.estimate(np.ones(300), dt=1), "constant"),
        (lambda: qht.Calibration.estimate(*WHITE, dt=1), "their `signals`"),
        (lambda: qht.Calibration.estimate(*WHITE, dt=1, signals=(0, 1)), "standard errors"),
        (lambda: qht.rebin([1, 2, 3], 2), "drop_remainder"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_gaps_add_nothing_to_the_density_or_its_gradient():
    raw = WHITE[0, :10].copy()

    def log_density(gain, samples):
        scope = qht.Calibration(gain=gain, offset=0.1 * gain)
        return scope.log_density(scope.record(dt=DT, samples=samples, gaps="nan"))

    holed = np.ma.masked_array(raw, np.arange(10) == 4)
    found = jax.jit(jax.value_and_grad(lambda gain: log_density(gain, holed)))(2.0)
    values = [log_density(gain, np.delete(raw, 4)) for gain in (2.0, 2.0001, 1.9999)]
    np.testing.assert_allclose(found, [values[0], (values[1] - values[2]) / 2e-4], 1e-6)
