"""Strong signals and long records behind a slow detector, against filters that drop nothing."""

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import qhtjax as qht
from qhtjax.operators import sigma_x, sigma_z
from tests.support import KEY

DETECTOR = {"bandwidths": 1.0, "white_noise": 0.3}
DT, RATE = 0.02, 0.3
thorough = pytest.mark.thorough


def exact(size, increments, rate=RATE, points=2001):
    """ln L of levels ±`size` behind `DETECTOR`, for `(records, bins)` increments.

    Given a path, Kalman's filter is exact, and its mean is that for no signal plus a shift that
    ignores the record. That shift is put on a grid. A jump comes at one of 4 times in its bin.
    """
    dynamics, noise = np.array([[0, 1, 0], [0, -1, 1], [0, 0, 0]]), np.diag([0.3, 1, 0])  # Y, z, s
    both = scipy.linalg.expm(np.block([[-dynamics, noise], [0 * noise, dynamics.T]]) * DT)
    step = both[3:, 3:].T
    (_, carry, pulse), noise = step[:2].T, (step @ both[:3, 3:])[:2, :2]
    late = [scipy.linalg.expm(dynamics * DT * x)[:2, 2] for x in np.arange(0.5, 4) / 4]
    flip = -np.expm1(-2 * rate * DT) / 2
    ways = [(pulse, 1 - flip, 0)] + [(pulse - 2 * x, flip / 4, 1) for x in late]

    grid, spacing = np.linspace(-size, size, points, retstep=True)
    weights = np.zeros((2, points, len(increments)))
    weights[:, points // 2], mean, variance, total = 0.5, 0 * increments[:, 0], 0.5, 0
    for increment in increments.T:
        (spread, cross), (_, own) = np.outer(carry, carry) * variance + noise
        gain, surprise, after = cross / spread, increment - carry[0] * mean, 0 * weights
        mean, variance = carry[1] * mean + gain * surprise, own - gain * cross
        for state, signal in enumerate((-size, size)):
            for added, chance, flips in ways:
                seen, shift = np.outer(carry, grid) + added[:, None] * signal
                low, part = np.divmod((shift - gain * seen + size) / spacing, 1)
                rows = np.clip(np.c_[low, low + 1], 0, points - 1).astype(int).ravel()
                entries = np.c_[1 - part, part].ravel(), rows, 2 * np.arange(points + 1)
                density = np.exp(-((surprise - seen[:, None]) ** 2) / 2 / spread)
                moved = scipy.sparse.csc_array(entries, (points,) * 2) @ (weights[state] * density)
                after[state ^ flips] += chance * moved
        weights = after / after.sum((0, 1))
        total += np.log(after.sum((0, 1)) * (DT / spread) ** 0.5) + increment**2 / 2 / DT
    return total


def telegraph(size, rate=RATE, **options):
    chain = qht.MarkovModel(rates=[[0, rate], [rate, 0]], initial=[0.5] * 2, signals=[-size, size])
    return qht.DetectedModel(chain, **DETECTOR, **options)


def in_pieces(model, record, length):
    pieces = qht.stream(model, dt=record.dt)
    state = pieces.init()
    for first in range(0, record.bins, length):
        state = pieces.update(state, record.window(first, first + length))
    return state.log_likelihood


def test_a_strong_chain_agrees_with_a_filter_on_a_grid():
    """One Gaussian for each state is 0.3 off here."""
    rng, times = np.random.default_rng(0), DT * np.arange(0.5, 128)
    since = np.maximum(times - rng.uniform(0.5, 2.5, (8, 1)), 0)
    outputs = 8 * (np.expm1(-times) - 2 * np.expm1(-since))
    increments = outputs * DT + rng.normal(size=outputs.shape) * (0.3 * DT) ** 0.5
    found = qht.log_likelihood(telegraph(8.0), qht.Record(dt=DT, increments=increments[..., None]))
    np.testing.assert_allclose(found, exact(8.0, increments), atol=0.02, rtol=0)


@thorough
@pytest.mark.parametrize(
    ("size", "bound"), [(0.7, 0.01), (2.0, 0.01), (8.0, 0.04), (30.0, 0.04), (80.0, 0.04)]
)
def test_the_errors_of_the_manual(size, bound):
    model = telegraph(size)
    record = qht.simulate(model, key=KEY, dt=DT, duration=8, trajectories=24).record
    expected = exact(size, np.asarray(record.increments[..., 0]), points=4001)
    found = [qht.log_likelihood(x, record) for x in (model, telegraph(size, order=3))]
    if size < 10:  # a traced chain refuses stronger jumps in these bins
        found.append(eqx.filter_jit(qht.log_likelihood)(model, record))
    errors = np.sqrt(np.mean((np.array(found) - expected) ** 2, 1))
    assert errors.max() < bound


@thorough
def test_a_stream_of_a_strong_chain_equals_the_whole():
    model = telegraph(8.0)
    record = qht.simulate(model, key=KEY, dt=DT, duration=2, trajectories=8).record
    np.testing.assert_allclose(in_pieces(model, record, 50), qht.log_likelihood(model, record))


def burial(operator, size):
    """A qubit, and increments that bury one of its levels by 120 nats and then favour it by 240."""
    bins = 40 * round(100 / size**2)
    outputs = size * (2 * np.exp(-DT * np.maximum(np.arange(3 * bins) - bins, 0)) - 1)
    qubit = qht.QuantumModel(initial=np.eye(2) / 2, detectors=[qht.Homodyne(size / 2 * operator)])
    return qht.DetectedModel(qubit, **DETECTOR), qht.Record(dt=DT, increments=DT * outputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "pieces"), [(sigma_z, 1), pytest.param(sigma_x, 8, marks=thorough)]
)
def test_a_level_comes_back_from_below_the_range_of_a_float(float32, operator, pieces):
    model, record = burial(operator, 0.5)
    with jax.enable_x64(True):  # a chain that stands still is exact
        expected = float(qht.log_likelihood(telegraph(0.5, 0.0), burial(operator, 0.5)[1]))
    found = in_pieces(model, record, record.bins // pieces)
    np.testing.assert_allclose(found, expected, atol=0.05, rtol=0)


@thorough
@pytest.mark.parametrize("size", [1.0, 1.5, 3.0])
def test_a_level_that_the_series_could_not_follow_is_refused_only_if_it_comes_back(float32, size):
    model, record = burial(sigma_z, size)
    before = qht.simulate(telegraph(size, 0.0), key=KEY, dt=DT, duration=100).record
    expected = qht.log_likelihood(telegraph(size, 0.0), before)
    np.testing.assert_allclose(qht.log_likelihood(model, before), expected, atol=0.02, rtol=0)
    with pytest.raises(ValueError, match="remembers more"):
        qht.log_likelihood(model, record)
