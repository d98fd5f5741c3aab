import itertools

import numpy as np
import pytest
import scipy.linalg

import qhtjax as qht
from qhtjax.operators import ground, sigma_minus, sigma_x
from tests.support import KEY, assert_mean, density_matrix, superoperators

DT = 0.5
RATES = np.array([[0, 0.8, 0.2], [0.5, 0, 1.0], [0, 0, 0]])  # the last state is never left
CHAIN = qht.MarkovModel(rates=RATES, initial=[0.6, 0.4, 0], click_rates=[0.3, 2.0, 1.0])


def path_weights(counts):
    """The probability of `counts` together with each path through the edges."""
    clicks = np.diag(CHAIN.click_rates[:, 0])
    quiet = RATES - np.diag(RATES.sum(1)) - clicks
    ladder = np.kron(np.eye(4), quiet) + np.kron(np.eye(4, k=1), clicks)
    steps = scipy.linalg.expm(DT * ladder)[:3].reshape(3, 4, 3)  # [from, count, to]
    weights = np.zeros((3,) * (len(counts) + 1))
    for path in np.ndindex(weights.shape):
        factors = [steps[a, n, b] for a, n, b in zip(path, counts, path[1:], strict=False)]
        weights[path] = CHAIN.initial[path[0]] * np.prod(factors)
    return weights


def test_a_chain_is_smoothed_as_by_summing_over_its_paths():
    counts, final = [0, 3, 1, 0], np.array([1.0, 0.2, 0.5])
    weights = path_weights(counts) * final
    expected = np.array([np.einsum(weights, range(5), [k]) for k in (0, 3, 4)]) / weights.sum()
    options = {"final_effect": final, "save_every": 3, "observables": [lambda state: state**2]}
    result = qht.smooth(CHAIN, qht.Record(dt=DT, counts=counts), **options)
    np.testing.assert_allclose(result.states, expected, atol=1e-12)
    np.testing.assert_allclose(result.expectations[:, 0], expected @ [0, 1, 4], atol=1e-12)
    assert float(result.log_likelihood) == pytest.approx(np.log(weights.sum()))
    with pytest.raises(ValueError, match="Leave out `unobserved`"):
        qht.smooth(CHAIN, qht.Record(dt=DT, counts=counts), unobserved=[])


def test_the_hidden_path_and_the_record_have_their_joint_law():
    options = {"key": KEY, "dt": DT, "duration": 3 * DT, "save_every": 2, "save_hidden": True}
    drawn = qht.simulate(CHAIN, trajectories=40_000, **options)
    paths, counts = np.asarray(drawn.hidden), np.asarray(drawn.record.counts[..., 0])
    for record in itertools.product(range(2), repeat=3):
        expected = path_weights(record).sum(1)
        found = np.zeros((3, 3, 3))
        np.add.at(found, tuple(paths[(counts == record).all(1)].T), 1)
        # Poisson errors, for 8 × 27 cells; a forbidden path never occurs.
        assert (abs(found - 40_000 * expected) <= 4.5 * np.sqrt(40_000 * expected)).all()


@pytest.mark.slow
@pytest.mark.thorough
def test_the_hidden_process_of_a_hybrid_is_smoothed_and_drawn_as_by_summing_over_paths():
    def atom(on):
        detectors = [qht.Counter(sigma_minus, efficiency=0.9)]
        drive = (0.5 + on) * sigma_x
        return qht.QuantumModel(hamiltonian=drive, initial=ground, detectors=detectors)

    rates, dt = np.array([[-0.3, 0.3], [0.2, -0.2]]), 0.1
    model = qht.HybridModel(
        hidden=qht.MarkovModel(rates=rates, initial=[0.5, 0.5]), system=[atom(0), atom(1)]
    )
    parts = [superoperators(atom(on)) for on in (0, 1)]
    clicks = scipy.linalg.block_diag(*(part[2][0] for part in parts))
    quiet = scipy.linalg.block_diag(*(x[0] for x in parts)) + np.kron(rates.T, np.eye(4)) - clicks
    ladder = np.kron(np.eye(5), quiet) + np.kron(np.eye(5, k=-1), clicks)
    steps = scipy.linalg.expm(dt * ladder)[:, :8].reshape(5, 8, 8)

    def path_chances(counts):
        first, second = (np.linalg.multi_dot(steps[half[::-1]]) for half in np.split(counts, 2))
        factors = first.reshape(2, 4, 2, 4), second.reshape(2, 4, 2, 4)
        ends = density_matrix(ground).ravel(), np.eye(2).ravel()
        weights = np.einsum("bjai,ckbj,i,k->abc", *factors, *ends).real
        return weights / weights.sum()

    options = {"key": KEY, "dt": dt, "duration": 3, "trajectories": 4000, "save_every": 15}
    drawn = qht.simulate(model, save_hidden=True, **options)
    expected = np.array([path_chances(x) for x in np.asarray(drawn.record.counts[..., 0])])
    marginals = np.stack([np.einsum(expected, range(4), [0, k]) for k in (1, 2, 3)], 1)
    found = qht.smooth(model, drawn.record, save_every=15)
    assert np.abs(found.states - marginals).mean() < 2e-4  # the scheme is of second order in dt
    paths = np.eye(8)[np.asarray(drawn.hidden) @ [4, 2, 1]] - expected.reshape(-1, 8)
    assert_mean(paths, 0)
    assert_mean(paths * np.asarray(drawn.record.counts).sum(1), 0)
