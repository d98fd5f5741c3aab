import numpy as np
import pytest

import qhtjax as qht
from qhtjax.operators import sigma_x, sigma_y, sigma_z
from tests.models.test_discrete import evolve, random_kraus, random_state
from tests.support import PLUS, density_matrix

OUTCOMES, FINAL = [1, 0, 0], np.array([[1, 0.5j], [-0.5j, 0.4]])
MODEL = qht.DiscreteModel(kraus=random_kraus(3, 3, 2, 2, 2), initial=random_state(2))
RECORD = qht.Record(outcomes=OUTCOMES)


def joint(edge, action):
    """The weight of the record and the final effect, with `action` on the state at `edge`."""
    state = action(evolve(MODEL.kraus, MODEL.initial, OUTCOMES[:edge]))
    return np.trace(FINAL @ evolve(MODEL.kraus, state, OUTCOMES[edge:], edge)).real


def test_past_probabilities_are_those_of_a_sequence_with_that_measurement_in_it():
    kraus = random_kraus(4, 1, 3, 2, 2)
    found = qht.past_probabilities(MODEL, RECORD, kraus=kraus[0], final_effect=FINAL).probabilities
    weights = np.array(
        [[joint(k, lambda x, y=y: evolve(kraus, x, [y])) for y in range(3)] for k in range(4)]
    )
    np.testing.assert_allclose(found, weights / weights.sum(1, keepdims=True), atol=1e-13)
    with pytest.raises(ValueError, match="not complete"):
        qht.past_probabilities(MODEL, RECORD, kraus=kraus[0, :2])


def test_a_past_measurement_can_make_a_post_selection_possible():
    idle = qht.DiscreteModel(kraus=[np.eye(2)], initial=[0.6, 0.8])
    options = {"record": qht.Record(outcomes=[0]), "final_effect": [0.8, -0.6]}
    found = qht.past_probabilities(idle, kraus=[np.diag([1, 0]), np.diag([0, 1])], **options)
    np.testing.assert_allclose(found.probabilities, 0.5)
    with pytest.raises(ValueError, match="forbid"):
        qht.past_probabilities(idle, kraus=[np.eye(2), np.zeros((2, 2))], **options)


def test_the_weak_value_state_gives_the_mean_of_a_weak_probe():
    paulis = [sigma_x, sigma_y, sigma_z]
    result = qht.weak_values(MODEL, RECORD, final_effect=FINAL, observables=paulis)
    total = joint(0, lambda x: x)
    means = [[joint(k, lambda x, p=p: (p @ x + x @ p) / 2) for p in paulis] for k in range(4)]
    np.testing.assert_allclose(result.expectations, np.array(means) / total, atol=1e-13)
    states = (np.eye(2) + np.tensordot(np.array(means) / total, paulis, 1)) / 2
    np.testing.assert_allclose(result.states, states, atol=1e-13)
    assert float(result.log_likelihood) == pytest.approx(np.log(total))


def test_effects_have_coherences_where_the_states_have_none():
    probe = np.sqrt([np.diag([0.9, 0.2]), np.diag([0.1, 0.8])])
    model = qht.DiscreteModel(kraus=probe, initial=np.eye(2) / 2)
    result = qht.retrofilter(model, RECORD, final_effect=PLUS)
    whole = probe[1] @ probe[0] @ probe[0]
    expected = whole @ density_matrix(PLUS) @ whole
    np.testing.assert_allclose(
        np.exp(result.log_scales[0]) * np.asarray(result.effects[0]), expected
    )


def test_a_past_and_a_future_that_disagree_by_800_nats_meet_in_float32(float32):
    spin = qht.QuantumModel(initial=np.eye(2) / 2, detectors=[qht.Homodyne(sigma_x)])
    record = qht.Record(dt=0.5, increments=np.repeat([1, -1, 0.25], [200, 200, 1]))
    kraus = [(np.eye(2) + sign * sigma_x) / 2 for sign in (1, -1)]
    past = qht.past_probabilities(spin, record, kraus=kraus, save_every=200)
    np.testing.assert_allclose(past.probabilities[:, 0], 1 / (1 + np.exp(-1)), atol=1e-3)
    weak = qht.weak_values(spin, record, observables=[sigma_x], save_every=200)
    np.testing.assert_allclose(weak.expectations[:, 0], np.tanh(0.5), atol=2e-3)


def test_a_forbidden_member_spares_the_others():
    model = qht.DiscreteModel(kraus=[np.diag([1, 0]), np.diag([0, 1])], initial=PLUS)
    record = qht.Record(outcomes=[[[0], [0]], [[0], [1]]])
    result = qht.weak_values(model, record, observables=[sigma_z], throw=False)
    assert result.status.tolist() == [qht.Status.OK, qht.Status.IMPOSSIBLE_RECORD]
    np.testing.assert_allclose(result.expectations[..., 0], [[1] * 3, [np.nan] * 3])
    with pytest.raises(ValueError, match="past_probabilities"):
        qht.smooth(model, record)
