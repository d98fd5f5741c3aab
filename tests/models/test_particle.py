"""A levitated nanoparticle, from the Ulbricht group (github.com/AshleySetter/optoanalysis)."""

import itertools

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize

import qhtjax as qht
from tests.support import EMITTER

CODES = EMITTER.parents[1] / "particle" / "codes.npy"
PUBLISHED = 61_802, 149_831, 166_070  # Hz
DT, NOISE = 400e-9, 0.7e-9  # seconds, and V² seconds

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CODES.exists(), reason="the record is absent"),
]


def particle(parameters):
    """For each mode: a frequency in kHz, the log of a linewidth in kHz, and of a spread in mV."""
    frequencies, widths, spreads = np.reshape(parameters, (3, -1))
    omegas, dampings = 2e3 * np.pi * frequencies, 2e3 * np.pi * np.exp(widths)
    variances = (1e-3 * np.exp(spreads)) ** 2
    blocks = [
        [[0, omega], [-omega, -damping]] for omega, damping in zip(omegas, dampings, strict=True)
    ]
    return qht.GaussianModel(
        dynamics=scipy.linalg.block_diag(*blocks),
        process_noise=np.diag(np.kron(2 * dampings * variances, [0, 1])),
        observation=np.tile([1, 0], len(omegas)) / NOISE**0.5,
        initial_mean=np.zeros(2 * len(omegas)),
        initial_covariance=np.diag(np.repeat(variances, 2)),
    )


@pytest.mark.thorough
def test_three_modes_beat_two_and_peak_at_the_published_frequencies():
    volts = 0.00125 * np.load(CODES)
    record = qht.Calibration(noise=NOISE).record(dt=DT, increments=(volts - volts.mean()) * DT)

    def fit(kilohertz):
        start = np.concatenate([kilohertz, np.zeros(len(kilohertz)), np.full(len(kilohertz), 2.5)])
        result = scipy.optimize.minimize(
            lambda x: -float(qht.log_likelihood(particle(x), record)),
            start,
            method="L-BFGS-B",
            bounds=[(1, 1000)] * len(kilohertz) + [(-3, 6)] * (2 * len(kilohertz)),
            options={"eps": 1e-5, "ftol": 1e-6},
        )
        return -result.fun, result.x

    guesses = 62.5, 149.0, 167.0
    best, parameters = fit(guesses)
    rivals = [fit(pair) for pair in itertools.combinations(guesses, 2)]
    np.testing.assert_allclose(1e3 * parameters[:3], PUBLISHED, atol=150)
    assert best > max(likelihood for likelihood, _ in rivals) + 100
