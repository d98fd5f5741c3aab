import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import qhtjax as qht
from qhtjax.operators import excited, sigma_minus, sigma_z
from tests.support import (
    KEY,
    PLUS,
    approx,
    assert_mean,
    atom,
    costly,
    exact_filter,
    mean_state,
    random_model,
)

EXACT = qht.ExactMap()
DECAYING = qht.QuantumModel(initial=excited, detectors=[qht.Homodyne(sigma_minus)])


def test_density_of_one_bin_of_a_decaying_atom():
    outcomes = np.linspace(-4, 4, 9)
    found = qht.log_likelihood(
        DECAYING, qht.Record(dt=1, increments=outcomes[:, None, None]), solver=EXACT
    )
    assert_allclose(np.exp(found), 1 + 0.6192725 * (outcomes**2 - 1), rtol=2e-7)


def test_draws_follow_that_density():
    result = qht.simulate(DECAYING, key=KEY, dt=1, duration=1, trajectories=40_000, solver=EXACT)
    drawn = np.asarray(result.record.increments).ravel()
    assert_mean(drawn**2, 1 + 2 * 0.6192725)
    assert_mean(drawn**4, 3 + 12 * 0.6192725)  # a Gaussian of that variance would give 15.0


@pytest.mark.slow
@pytest.mark.parametrize("detectors", costly(["h", "H", "hc"], "H"))
def test_matches_brute_force_and_the_master_equation(detectors):
    model = random_model(1, 2, detectors)
    result = qht.simulate(model, key=KEY, dt=0.5, duration=1.5, trajectories=2000, solver=EXACT)
    assert_mean(result.final_state, mean_state(model, 1.5))
    expected, state = exact_filter(model, result.record[0], nodes=16)
    found = qht.filter(model, result.record[0], solver=EXACT)
    assert found.log_likelihood == approx(expected, abs=1e-9)
    assert_allclose(found.final_state, state, atol=1e-9)


@pytest.mark.slow
@pytest.mark.thorough
def test_derivative_through_its_draws():
    def mean_square(omega):
        model = atom(omega, phase=1.0)
        result = qht.simulate(model, key=KEY, dt=0.5, duration=1, trajectories=8, solver=EXACT)
        return (result.record.increments**2).mean()

    difference = (mean_square(2.0001) - mean_square(1.9999)) / 2e-4
    assert jax.grad(mean_square)(2.0) == approx(difference, rel=1e-5)


def test_raises_where_its_series_fails():
    model = qht.QuantumModel(initial=PLUS, detectors=[qht.Homodyne(10 * sigma_z)])
    with pytest.raises(ValueError, match="broke down.*default solver"):
        qht.log_likelihood(model, qht.Record(dt=1, increments=[20.0]), solver=EXACT)
