import numpy as np
import pytest
import scipy.linalg

import qhtjax as qht
from qhtjax.operators import sigma_minus, sigma_z
from tests.support import atom, random_model, superoperators


def count_maps(model, dt):
    """A qubit's maps for 0, 1 and 2 counts in a bin."""
    lindbladian, _, (click,) = superoperators(model)
    ladder = np.kron(np.eye(3), lindbladian - click) + np.kron(np.eye(3, k=-1), click)
    return scipy.linalg.expm(dt * ladder)[:, :4].reshape(3, 4, 4)


def test_effects_of_counts_are_the_products_of_the_exact_maps():
    model, dt, counts = random_model(1, 2, "c"), 0.4, [0, 2, 0, 1, 0]
    maps = count_maps(model, dt)
    final = np.array([[2, 1j], [-1j, 1]])
    expected = [final]
    for count in counts[::-1]:
        expected.insert(0, (expected[0].T.ravel() @ maps[count]).reshape(2, 2).T)
    record = qht.Record(dt=dt, counts=counts)
    result = qht.retrofilter(model, record, final_effect=final, save_every=2)
    found = np.asarray(result.effects) * np.exp(result.log_scales)[:, None, None]
    np.testing.assert_allclose(result.times, [0, 0.8, 1.6, 2])
    np.testing.assert_allclose(found, np.array(expected)[[0, 2, 4, 5]], rtol=1e-10)
    assert float(result.log_likelihood) == pytest.approx(
        np.log(np.trace(expected[0] @ model.initial).real)
    )


def test_a_long_record_is_stable_in_float32(float32):
    model, counts = atom(2.0, 0.9, qht.Counter), np.random.default_rng(0).random(100_000) < 0.02
    maps, effect, log_scale = count_maps(model, 0.05), np.eye(2).ravel(), 0.0
    for count in counts[::-1]:
        effect = effect @ maps[int(count)]
        trace = (effect[0] + effect[3]).real
        effect, log_scale = effect / trace, log_scale + np.log(trace)
    record = qht.Record(dt=0.05, counts=counts)
    result = qht.retrofilter(model, record, save_every=30_000, observables=[sigma_z])
    assert result.effects.dtype == np.complex64
    np.testing.assert_allclose(result.effects[0], effect.reshape(2, 2).T, atol=1e-5)
    np.testing.assert_allclose(result.expectations[0], (effect[0] - effect[3]).real, atol=1e-5)
    assert float(result.log_scales[0]) == pytest.approx(log_scale, abs=0.01)


@pytest.mark.parametrize("effect", [np.zeros((2, 2)), sigma_z, sigma_minus, [np.nan, 1], np.eye(3)])
def test_a_bad_final_effect_is_refused(effect):
    with pytest.raises(ValueError, match="final_effect"):
        qht.retrofilter(atom(2.0, 0.9), qht.Record(dt=0.05, increments=[0.1]), final_effect=effect)
