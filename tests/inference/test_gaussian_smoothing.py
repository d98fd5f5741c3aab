import numpy as np
import pytest
import scipy.linalg
from scipy.stats import multivariate_normal

import qhtjax as qht
from tests.support import KEY, assert_mean

DT, BINS, EDGES = 0.3, 5, [0, 2, 4, 5]
INCREMENTS = np.random.default_rng(0).normal(size=(BINS, 1))
RECORD = qht.Record(dt=DT, increments=INCREMENTS)
LOSS = np.array([1, 1j]) / 2**0.5

CLASSICAL = {
    "dynamics": np.array([[-0.3, 1.0], [-2.0, -0.1]]),
    "process_noise": np.array([[0.5, 0.1], [0.1, 1.0]]),
    "observation": np.array([[1.5, 0.2]]),
    "noise_correlation": np.array([[0.3, -0.4]]),
    "drive": np.array([0.2, -0.5]),
    "offset": np.array([0.7]),
    "initial_mean": np.array([1.0, -1.0]),
    "initial_covariance": np.array([[1.0, 0.3], [0.3, 0.5]]),
}


class Joint:
    """All states at the edges and all increments, as affine functions of one standard normal."""

    def __init__(self, model):
        n, k = model.dimension, model.channels[0]
        sources = np.eye(1 + n + BINS * (n + k))  # the first is the constant 1
        state = np.outer(model.initial_mean, sources[0])
        state += np.linalg.cholesky(model.initial_covariance) @ sources[1 : 1 + n]
        self.states, self.increments = [state], []
        for bin, noise in enumerate(sources[1 + n :].reshape(BINS, n + k, -1)):
            A, D, C, G, b, c = map(np.asarray, model.system.at(0.0, float, bin))
            rates = np.zeros((n + k + 1,) * 2)
            rates[:-1, :n], rates[:-1, -1] = np.vstack([A, C]), np.hstack([b, c])
            spread = np.pad(np.block([[D, G.T], [G, np.eye(k)]]), (0, 1))
            both = scipy.linalg.expm(DT * np.block([[rates, spread], [0 * rates, -rates.T]]))
            mean = both[: len(rates), : len(rates)]
            root = np.linalg.cholesky((both[: len(rates), len(rates) :] @ mean.T)[:-1, :-1])
            after = mean[:-1, :n] @ state + np.outer(mean[:-1, -1], sources[0]) + root @ noise
            state = after[:n]
            self.states.append(state)
            self.increments.append(after[n:])
        self.increments = np.array(self.increments)


def regress(target, seen):
    """The best estimate of `target` from `seen`, in the same form, and its gain."""
    gain = target[:, 1:] @ np.linalg.pinv(seen[:, 1:])
    return np.hstack([target[:, :1], gain @ seen[:, 1:]]), gain


def posterior(target, seen, values):
    estimate, gain = regress(target, seen)
    rest = target - estimate
    return target[:, 0] + gain @ (values - seen[:, 0]), rest @ rest.T


def density(variables, values):
    return multivariate_normal(variables[:, 0], variables[:, 1:] @ variables[:, 1:].T).logpdf(
        values
    )


def test_classical_smoothing_is_the_conditional_of_the_joint_law():
    over_bins = {"dynamics": CLASSICAL["dynamics"] * np.linspace(0.5, 2, BINS)[:, None, None]}
    model = qht.GaussianModel(**CLASSICAL | over_bins)
    joint = Joint(model)
    # At the end, the first variable is found to be 0.4 ± 0.5.
    last = np.append(joint.states[-1][0], 0.5)
    seen = np.vstack([np.pad(joint.increments[:, 0], ((0, 0), (0, 1))), last])
    values = np.append(INCREMENTS, 0.4)
    final = qht.GaussianEffect(np.array([1.6, 0]), np.diag([4.0, 0]))
    result = qht.smooth(model, RECORD, final_effect=final, save_every=2, observables=[np.eye(2)])
    for index, edge in enumerate(EDGES):
        mean, covariance = posterior(np.pad(joint.states[edge], ((0, 0), (0, 1))), seen, values)
        np.testing.assert_allclose(result.states.mean[index], mean, atol=1e-12)
        np.testing.assert_allclose(result.states.covariance[index], covariance, atol=1e-12)
        np.testing.assert_allclose(result.expectations[index], mean @ mean + covariance.trace())
    reference = multivariate_normal(np.zeros(BINS + 1), np.diag([DT] * BINS + [0.25]))
    expected = density(seen, values) - reference.logpdf(values)
    assert float(result.log_likelihood) == pytest.approx(expected, abs=1e-12)


def test_the_state_times_the_effect_is_constant():
    model = qht.GaussianModel(**CLASSICAL)
    filtered, future = (run(model, RECORD, save_every=2) for run in (qht.filter, qht.retrofilter))
    totals = np.asarray(filtered.running_log_likelihood + future.log_scales)
    for total, mean, covariance, z, J in zip(
        totals, *filtered.states, *future.effects, strict=True
    ):
        prior = np.linalg.inv(covariance)
        pull = prior @ mean + z
        overlap = pull @ np.linalg.solve(prior + J, pull) - mean @ prior @ mean
        overlap -= np.linalg.slogdet(covariance @ (prior + J))[1]
        assert total + overlap / 2 == pytest.approx(float(future.log_likelihood), abs=1e-12)


def cavity(*detectors, dissipators=()):
    return qht.GaussianModel.from_quantum(
        hamiltonian=[[1, 0.4], [0.4, 0.5]],
        detectors=detectors,
        dissipators=dissipators,
        force=[0.3, 0.1],
        initial_mean=[1, -2],
    )


SEEN = qht.Homodyne(LOSS, efficiency=0.6, phase=0.4)
UNSEEN = [qht.Homodyne(0.4**0.5 * LOSS, phase=2.0), qht.Heterodyne(0.5 * LOSS.conj())]
LOSSY = cavity(SEEN, dissipators=[0.5 * LOSS.conj()])


def test_the_smoothed_quantum_state_is_the_mean_of_the_true_state():
    joint = Joint(cavity(qht.Homodyne(0.6**0.5 * LOSS, phase=0.4), *UNSEEN))
    result = qht.smooth(LOSSY, RECORD, unobserved=UNSEEN, save_every=2)
    for index, edge in enumerate(EDGES):
        state = joint.states[edge]
        true = regress(state, joint.increments[:edge].reshape(-1, state.shape[1]))[0]
        mean, spread = posterior(true, joint.increments[:, 0], INCREMENTS[:, 0])
        covariance = spread + (state - true) @ (state - true).T
        np.testing.assert_allclose(result.states.mean[index], mean, atol=1e-12)
        np.testing.assert_allclose(result.states.covariance[index], covariance, atol=1e-12)


@pytest.mark.parametrize("rate", [1.0, 1e9])
def test_the_oscillator_at_threshold_has_the_reference_purities(rate, float32):
    loss = (2 * rate) ** 0.5 * LOSS
    model = qht.GaussianModel.from_quantum(
        hamiltonian=rate * np.array([[0, 1], [1, 0]]),
        detectors=[qht.Homodyne(loss, efficiency=0.5, phase=-np.pi / 3)],
    )
    record = qht.Record(dt=0.004 / rate, increments=np.zeros(10_000))
    unobserved = [qht.Homodyne(loss / 2**0.5, phase=-0.2)]
    smoothed = qht.smooth(model, record, unobserved=unobserved, save_every=5000).states.covariance
    purities = 0.5 / np.sqrt(np.linalg.det(smoothed[1:]))  # at the end, it is the filtered state
    np.testing.assert_allclose(purities, [0.841914, 0.802628], atol=1e-5)


@pytest.mark.slow
def test_an_attached_process_is_smoothed_classically_whatever_is_unobserved():
    pushed = LOSSY.attach(dynamics=-0.5, process_noise=1.0, force=[[0], [1]])
    quantum = qht.smooth(pushed, RECORD, unobserved=UNSEEN).states
    joint = Joint(pushed)
    mean, covariance = posterior(joint.states[2], joint.increments[:, 0], INCREMENTS[:, 0])
    np.testing.assert_allclose(quantum.mean[2, 2], mean[2], atol=1e-12)
    np.testing.assert_allclose(quantum.covariance[2, 2, 2], covariance[2, 2])
    assert np.linalg.det(quantum.covariance[:, :2, :2]).min() >= 0.25 - 1e-12


def test_the_unobserved_detectors_must_make_up_the_loss():
    with pytest.raises(ValueError, match="depends on how that is measured"):
        qht.smooth(LOSSY, RECORD)
    heated = [UNSEEN[0], qht.Heterodyne(0.5 * LOSS)]  # the same noise, with the opposite damping
    for wrong in (UNSEEN[:1], heated, [*UNSEEN, qht.Homodyne([0.01, 0])]):
        with pytest.raises(ValueError, match="make up exactly"):
            qht.smooth(LOSSY, RECORD, unobserved=wrong)
    with pytest.raises(ValueError, match="from_quantum"):
        qht.smooth(LOSSY.as_classical(), RECORD, unobserved=UNSEEN)
    lossless = cavity(qht.Homodyne(LOSS))
    found, expected = (run(lossless, RECORD, save_every=2) for run in (qht.smooth, qht.filter))
    np.testing.assert_allclose(found.states.mean, expected.states.mean, atol=1e-12)


@pytest.mark.slow
def test_the_hidden_path_and_the_record_have_their_joint_law():
    model, options = qht.GaussianModel(**CLASSICAL), {"key": KEY, "dt": DT, "duration": BINS * DT}
    drawn = qht.simulate(model, trajectories=4000, save_hidden=True, save_every=2, **options)
    joint = Joint(model)
    law = np.vstack([*(joint.states[edge] for edge in EDGES), joint.increments[:, 0]])
    samples = np.hstack([drawn.hidden.reshape(4000, -1), drawn.record.increments[..., 0]])
    samples -= law[:, 0]
    assert_mean(samples, 0)
    assert_mean(samples[:, :, None] * samples[:, None], law[:, 1:] @ law[:, 1:].T)
    with pytest.raises(ValueError, match="has no path"):
        qht.simulate(LOSSY, save_hidden=True, **options)
