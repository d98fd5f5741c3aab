import tracemalloc

import numpy as np
import pytest
from scipy import linalg, signal, special, stats

import qhtjax as qht

METHODS = "likelihood_ratio", "matched_filter", "boxcar"
MIXING = np.array([[1.0, 0.0], [0.6, 0.5]])  # I and Q differ in size, and correlate


def noise(rng, shots, samples, colour=0.0):
    """Complex, with the covariance `colour^|t - s|·MIXING·MIXINGᵀ`."""
    kicks = rng.normal(size=(shots, samples, 2)) @ (MIXING.T @ [1, 1j])
    kicks[:, 1:] *= np.sqrt(1 - colour**2)
    return signal.lfilter([1], [1, -colour], kicks, axis=1)


def cavity(rng, labels, samples, rates, shifts, misprepared=0.0):
    """The field of a driven cavity whose frequency follows a jumping state, over a unit of time."""
    state = np.where(rng.random(len(labels)) < misprepared, 0, labels)
    poles, chances = 15 + 1j * np.array(shifts), np.cumsum(rates, 1) / samples
    field, fields = np.zeros(len(labels), complex), []
    for _ in range(samples):
        target = (rng.random((len(labels), 1)) > chances[state]).sum(1)
        state = np.where(target < len(poles), target, state)
        steady = (15 / poles)[state]
        field = steady + (field - steady) * np.exp(-poles / samples)[state]
        fields.append(field)
    return np.stack(fields, 1)


def assert_near(estimate, expected, sigmas=4):
    np.testing.assert_array_less(abs(estimate.value - expected), sigmas * estimate.standard_error)


def test_errors_and_scores_match_the_closed_forms_in_coloured_noise():
    rng, labels, colour, samples = np.random.default_rng(0), np.arange(20_000) % 2, 0.7, 24
    times = np.arange(samples)
    response = 1.2 * np.exp(-times / 20 + 0.25j * times)
    shots = 1e-6 * (labels[:, None] * response + noise(rng, len(labels), samples, colour)) + 0.4j
    readout = qht.learn_readout(shots, labels, jumps=False)

    covariance = np.kron(linalg.toeplitz(colour**times), MIXING @ MIXING.T)
    difference = response.view(float)
    best = np.linalg.solve(covariance, difference)
    for method in METHODS[:2]:
        error = special.ndtr(-np.sqrt(best @ difference) / 2)
        assert_near(getattr(readout.held_out, method).bayes_error, error)
    windows = [np.kron(times < stop, np.eye(2)) for stop in range(1, samples + 1)]
    windows += [a - b for k, a in enumerate(windows) for b in windows[:k]]
    sums = [(w @ difference, w @ covariance @ w.T) for w in windows]
    snr = max(step @ np.linalg.solve(spread, step) for step, spread in sums)
    boxcar = readout.held_out.boxcar.bayes_error  # whose windows are a few of all those
    assert -4 * boxcar.standard_error < boxcar.value - special.ndtr(-np.sqrt(snr) / 2) < 0.02

    exact = ((shots[:500] - 0.4j).view(float) * 1e6 - difference / 2) @ best
    assert np.std(readout.log_likelihoods(shots[:500])[:, 1] - exact) < 0.05 * np.std(exact)
    assert readout.noise_memory == 1 and not readout.rates.any()
    np.testing.assert_allclose(readout.noise_covariance * 1e12, MIXING @ MIXING.T, atol=0.03)
    np.testing.assert_allclose((readout.responses[1] - 0.4j) * 1e6, response, atol=0.07)


@pytest.fixture(scope="module")
def relaxing():
    rng, labels = np.random.default_rng(1), np.arange(16_000) % 2
    fields = cavity(rng, labels, 48, [[0, 0], [0.3, 0]], [15, -15], misprepared=0.03)
    shots = 1.6 * fields + noise(rng, len(labels), 48, 0.3)
    return shots, labels, qht.learn_readout(shots, labels, dt=1e-6 / 48)


def test_relaxation_and_preparation_errors_are_learnt(relaxing):
    readout = relaxing[2]
    # 1000 decays and 120 wrong labels give standard errors of 3% and 0.003.
    assert readout.rates[1, 0] == pytest.approx(0.3e6, rel=0.12) and readout.rates[0, 1] < 3e3
    assert readout.preparation[1, 0] == pytest.approx(0.03, abs=0.012)
    for gain in readout.held_out.gains.values():
        assert gain.value > 3 * gain.standard_error
    assert "matched filter: error 0.0" in str(readout.held_out)


def test_posteriors_match_a_sum_over_the_true_decay_times():
    rng, labels = np.random.default_rng(2), np.arange(12_000) % 2

    def means(decays):
        return 1.1 * np.clip(decays[:, None] - np.arange(40), 0, 1)

    shots = means(labels * rng.exponential(100, len(labels))) + rng.normal(size=(len(labels), 40))
    readout = qht.learn_readout(5000 * shots + 700, labels, held_out=0)
    edges = np.linspace(0, 40, 401)
    paths, chances = means(edges + 0.05), -np.diff(np.exp(-edges / 100), append=0)
    ratios = np.exp(shots[:2000] @ paths.T - np.sum(paths**2, 1) / 2) @ chances
    errors = readout.posterior(5000 * shots[:2000] + 700)[:, 1] - ratios / (1 + ratios)
    assert readout.held_out is None and np.sqrt(np.mean(errors**2)) < 0.02


def test_three_named_classes_of_unequal_size_and_calibrated_posteriors():
    rng, names = np.random.default_rng(3), np.array(["g", "e", "f"])
    numbers = rng.choice(3, 12_000, p=[0.5, 0.3, 0.2])
    rates = [[0, 0, 0], [0.15, 0, 0], [0, 0.25, 0]]
    shots = 2 * cavity(rng, numbers, 16, rates, [15, 0, -15]) + noise(rng, len(numbers), 16)
    pairs = np.rint(100 * np.stack([shots.real, shots.imag], -1)).astype(np.int16)
    readout = qht.learn_readout(pairs[:6000], names[numbers[:6000]], held_out=0)
    assert readout.classes.tolist() == ["e", "f", "g"] and readout.responses.shape == (3, 16, 2)

    labels, fresh = names[numbers[6000:]], pairs[6000:]
    chances = readout.posterior(fresh, priors=[0.3, 0.2, 0.5])
    misses = (labels[:, None] == readout.classes[None]) - chances
    spread = np.sqrt(
        2 * np.sum(chances * (1 - chances), 0)
    )  # twice: as many shots were learnt from
    np.testing.assert_array_less(abs(misses.sum(0)), 4 * spread)
    wrong, doubt = readout.classes[chances.argmax(1)] != labels, 1 - chances.max(1)
    assert abs(wrong.sum() - doubt.sum()) < 4 * np.sqrt(2 * doubt.sum())

    errors = readout.errors(fresh, labels, confidence=0.9)
    for method in METHODS:
        decided = readout.classify(fresh[labels == "f"], method=method) == "e"
        matrix = getattr(errors, method).matrix
        wilson = stats.binomtest(decided.sum(), len(decided)).proportion_ci(0.9, "wilson")
        found = matrix.value[1, 0], matrix.low[1, 0], matrix.high[1, 0]
        assert found == pytest.approx((decided.mean(), *wilson))


def test_few_long_shots_are_not_overfitted():
    """Plain means of 100 shots would be noisier than their difference, and err 15% of the time."""
    rng, labels = np.random.default_rng(4), np.arange(2200) % 2
    shots = rng.normal(size=(2200, 400)) + 0.15 * labels[:, None]
    readout = qht.learn_readout(shots[:200], labels[:200], held_out=0)
    error = readout.errors(shots[200:], labels[200:]).likelihood_ratio.bayes_error
    assert error.value < special.ndtr(-1.5) + 4 * error.standard_error


def test_integrated_points_a_dead_channel_and_averaging():
    rng, labels = np.random.default_rng(5), np.arange(4000) % 2
    shots = rng.normal(size=(4000, 9)) + labels[:, None]
    points = qht.learn_readout(shots[:, :8].sum(1) + 0j, labels, jumps=False)
    averaged = qht.learn_readout(shots, labels, average=4, jumps=False)
    assert points.responses.shape == (2,) and averaged.responses.shape == (2, 2)
    for readout in (points, averaged):
        for method in METHODS:
            assert_near(getattr(readout.held_out, method).bayes_error, special.ndtr(-(2**0.5)))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"shots": np.ones((60, 4))}, "all equal"),
        ({"shots": np.where(np.arange(60)[:, None] == 7, np.nan, np.eye(60, 4))}, "Shot 7"),
        ({"shots": np.ones((60, 2, 100))}, "Put time second"),
        ({"shots": np.ones((60, 5000))}, "average=2"),
        ({"shots": [[1, 2], [3]]}, "same number"),
        ({"shots": np.ones((0, 4))}, "one or more"),
        ({"labels": np.zeros(60)}, "2 to 16"),
        ({"labels": np.arange(4)}, "each of the 60"),
        ({"labels": np.arange(60) < 5}, "Class True has 2"),
        ({"held_out": 1}, "between 0 and 1"),
    ],
)
def test_bad_input_is_refused(change, message):
    given = {"shots": np.random.default_rng(6).normal(size=(60, 4)), "labels": np.arange(60) % 2}
    with pytest.raises(ValueError, match=message):
        qht.learn_readout(**given | change)


def test_new_shots_must_be_like_the_old(relaxing):
    shots, labels, readout = relaxing
    for wrong in (shots[0], shots[:5].real, shots[:5, 1:]):
        with pytest.raises(ValueError, match=r"complex with the shape \(shots, 48\)"):
            readout.classify(wrong)
    with pytest.raises(ValueError, match="label 2 is not among"):
        readout.errors(shots, labels + 1)


@pytest.mark.thorough
def test_a_hundred_thousand_long_shots_are_scored_in_bounded_memory(tmp_path):
    rng, labels = np.random.default_rng(7), np.arange(100_000) % 2
    shots = np.lib.format.open_memmap(tmp_path / "shots.npy", "w+", np.complex64, (100_000, 770))
    for first in range(0, 100_000, 5000):
        fields = cavity(rng, labels[:5000], 770, [[0, 0], [0.2, 0]], [15, -15], 0.01)
        shots[first : first + 5000] = 0.8 * fields + noise(rng, 5000, 770, 0.6)
    readout = qht.learn_readout(shots[:30_000], labels[:30_000], dt=1 / 770, held_out=0)
    tracemalloc.start()
    errors = readout.errors(shots, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < shots.nbytes / 5 and readout.rates[1, 0] == pytest.approx(0.2, rel=0.08)
    assert all(gain.low > 0 for gain in errors.gains.values())
