"""Readout errors with known answers. Each estimate must lie within 4 of its standard errors."""

import math

import pytest

import qhtjax as qht
from tests.support import KEY, approx


def bayes_error(hypotheses, **settings):
    return qht.error_probabilities(*hypotheses, key=KEY, **settings).bayes_error


def test_a_decaying_qubit(float32):
    b = 1 / 36
    fidelity = b**b * math.exp(-b) / math.gamma(1 + b)
    error = bayes_error(qht.scenarios.qubit_readout(), dt=0.002, duration=1, trajectories=400_000)
    assert fidelity == approx(0.8941226, abs=1e-7)
    assert error.value == approx((1 - fidelity) / 2, abs=4 * float(error.standard_error))


@pytest.mark.thorough
def test_the_ion(float32):
    """The reference, 0.896(4)e-4, agrees with the published 0.9(1)e-4."""
    error = bayes_error(qht.scenarios.ion_readout(), dt=1e-5, duration=1e-3, trajectories=4e6)
    assert error.standard_error < 4e-6
    assert error.value == approx(0.896e-4, abs=4 * math.hypot(error.standard_error, 4e-7))
