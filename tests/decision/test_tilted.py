"""The tilted sampler. Most tests share the shapes of `OPTIONS`, and so one compilation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_less

import qhtjax as qht
from qhtjax.decision.step_error import exponent_error
from qhtjax.inference.preparation import plan_all
from qhtjax.models.interface import Clock
from qhtjax.operators import sigma_minus
from tests.support import KEY, approx, atom, random_matrix

OPTIONS = {"key": KEY, "dt": 0.04, "duration": 4, "trajectories": 8192}
TILTED = OPTIONS | {"sampler": "tilted"}
normal = scipy.stats.norm


def constant(signal):
    """Against a signal of 0, ln Λ is normal with the variance `signal²·T`, and half that mean."""
    return qht.MarkovModel(rates=[[0.0]], initial=[1.0], signals=jnp.full(1, signal))


STRONG, WEAK = (constant(1.0), constant(7.0)), (constant(1.0), constant(1.5))


def assert_covers(estimate, expected, precision=np.inf):
    """Within 4.5 standard errors, which must be below a relative `precision`."""
    assert_array_less(abs(estimate.value - expected), 4.5 * estimate.standard_error)
    assert_array_less(estimate.standard_error, precision * np.abs(expected))


def part(estimate, chosen):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[chosen], estimate)


@pytest.mark.slow
class TestConstantSignals:
    def test_errors_at_all_times_and_thresholds(self):
        errors = qht.error_probabilities(*STRONG, **TILTED)
        for estimate in (errors.false_alarm, errors.miss, errors.bayes_error):
            assert_covers(estimate, 9.865876e-10, 0.06)
        history = part(errors.over_time, slice(1, None))
        assert_covers(history.bayes_error, normal.sf(3 * history.times**0.5), 0.06)
        levels, alarms = np.asarray(errors.roc.log_thresholds), errors.roc.false_alarm
        near = abs(levels) < 10
        assert_covers(part(alarms, near), normal.sf(levels[near], -72, 12), 0.12)
        assert_covers(part(errors.roc.miss, near), normal.cdf(levels[near], 72, 12), 0.12)
        assert (normal.sf(levels, -72, 12) <= 2 * alarms.high).all()  # also where none was seen
        threshold = qht.neyman_pearson_threshold(errors, false_alarm=1e-12)
        assert 0.6e-12 < normal.sf(threshold, -72, 12) < 1.1e-12

    def test_a_threshold_that_neither_hypothesis_reaches(self):
        errors = qht.error_probabilities(*WEAK, **TILTED, log_threshold=-5.0)
        assert_covers(errors.miss, normal.cdf(-5.5), 0.12)
        assert_covers(errors.false_alarm, normal.sf(-4.5), 1e-4)

    def test_neyman_pearson_threshold_of_weak_evidence(self):
        errors = qht.error_probabilities(*WEAK, **TILTED, false_alarm=1e-9)
        true = normal.sf(errors.log_threshold, -0.5, 1)
        assert 0.6e-9 < true < 1.1e-9
        assert_covers(errors.false_alarm, true, 0.12)

    @pytest.mark.parametrize("threshold, alarm", [(0.0, 1), (1.0, 0), (-np.inf, 1), (np.inf, 0)])
    def test_identical_hypotheses(self, threshold, alarm):
        errors = qht.error_probabilities(WEAK[0], WEAK[0], **TILTED, log_threshold=threshold)
        assert (errors.false_alarm.value, errors.miss.value) == (alarm, 1 - alarm)

    def test_moments_bounds_and_entropies(self):
        s = np.array([[-0.1, 0.3], [0.5, 1.1]])
        assert_covers(qht.log_moment(*STRONG, s, **OPTIONS), -72 * s * (1 - s), 0.01)
        bounds = qht.chernoff(*STRONG, **OPTIONS, log_threshold=36.0)
        assert bounds.s == approx(0.5, abs=0.01) and bounds.exponent_error < 0.05
        assert abs(bounds.exponent - 18) < 4.5 * bounds.exponent_error
        assert abs(bounds.rate - 4.5) < 4.5 * bounds.rate_error
        assert_allclose(np.log([bounds.false_alarm, bounds.miss]), [-40.5, -4.5], 0, 0.15)
        entropy = qht.relative_entropy(*STRONG, **OPTIONS)
        for found, expected in zip(vars(entropy).values(), (72, 72, 18, 18), strict=True):
            assert_covers(found, expected, 0.02)

    def test_degenerate_weights_are_refused(self):
        leap = constant(1.0), constant(61.0)  # one bin gives an ln Λ of ±72
        with pytest.raises(ValueError, match="smaller `dt`"):
            qht.error_probabilities(*leap, **TILTED)
        errors = qht.error_probabilities(*leap, **TILTED, throw=False)
        assert errors.status == qht.Status.DEGENERATE_WEIGHTS and np.isnan(errors.miss.value)
        moments = qht.log_moment(*STRONG, [0.5, 6.0], **OPTIONS, throw=False)
        assert np.isnan(moments.value).tolist() == [False, True]


@pytest.mark.thorough
@pytest.mark.parametrize("sampler, signal", [("direct", 3.0), ("tilted", 5.5)])
def test_intervals_cover_over_200_keys(sampler, signal, float32):
    def run(key):
        options = OPTIONS | {"key": key, "dt": 0.25, "trajectories": 2048, "save_every": 16}
        options |= {"roc_thresholds": [0.0]}
        models = constant(1.0), constant(signal)
        found = qht.error_probabilities(*models, **options, sampler=sampler, throw=False)
        return found.false_alarm, found.miss, found.bayes_error

    expected = normal.sf(signal - 1)
    for estimate in jax.lax.map(run, jax.random.split(KEY, 200)):
        covered = ((estimate.low < expected) & (expected < estimate.high)).sum()
        assert 180 <= covered <= 198  # binomial: 190 ± 3.1
        values = np.asarray(estimate.value)
        assert abs(np.nanmean(values) - expected) < 4 * np.nanstd(values) / 200**0.5


@pytest.mark.thorough
def test_a_moment_with_a_heavy_tail_is_refused(float32):
    """μ(1.3) is 2.17. Every population misses the tail, and they would agree on about 1.8."""
    options = {"key": KEY, "dt": 0.1, "duration": 20, "trajectories": 4096, "throw": False}
    found = qht.log_moment(*qht.scenarios.force_detection(), [0.5, 1.3], **options)
    assert_covers(part(found, 0), -0.435, 0.03)
    assert np.isnan(found.value[1])


def ion_errors(lifetime, dt, bins):
    """The law of Λ, by recursion: `Λ = g(n) + f(n)·Λ'` for a first count n and the rest's Λ'."""
    counts, decays = np.arange(20), (np.arange(100) + 0.5) / 100 * dt
    poisson = scipy.stats.poisson.pmf
    bright = poisson(counts, 55_800 * dt)
    f = poisson(counts, 442 * dt) * np.exp(-dt / lifetime) / bright
    g = poisson(counts[:, None], 442 * decays + 55_800 * (dt - decays)).mean(1) * dt / lifetime
    grid = np.arange(-4500, 2501) / 100
    following = np.logaddexp(np.log(g / bright)[:, None], np.log(f)[:, None] + grid)
    cell, share = np.divmod(np.clip(100 * following + 4500, 0, len(grid) - 1.001).ravel(), 1)
    law = 1.0 * (grid == 0)
    for _ in range(bins):
        moved = np.outer(bright, law).ravel()
        parts = (cell, moved * (1 - share)), (cell + 1, moved * share)
        law = sum(np.bincount(i.astype(int), weights, len(grid)) for i, weights in parts)
    return law[grid >= 0].sum(), (law * np.exp(grid))[grid < 0].sum()


@pytest.mark.thorough
@pytest.mark.parametrize("lifetime, bins", [(1.168, 100), (1e5, 60)])
def test_errors_that_come_from_a_rare_hidden_decay(lifetime, bins):
    options = TILTED | {"dt": 1e-5, "duration": bins * 1e-5, "trajectories": 16384}
    models = qht.scenarios.ion_readout(lifetime=lifetime)
    errors = qht.error_probabilities(*models, **options, save_every=bins)
    false_alarm, miss = ion_errors(lifetime, 1e-5, bins)
    assert_covers(errors.false_alarm, false_alarm, 0.12)
    assert_covers(errors.miss, miss, 0.1)


@pytest.mark.slow
def test_outcomes_that_one_hypothesis_forbids():
    """Only h1 gives the outcome 2. On other records ln Λ counts the ones."""
    chances = np.array([[0.8, 0.2, 0.0], [0.15, 0.55, 0.3]])
    models = [qht.DiscreteModel(kraus=np.sqrt(p)[:, None, None], initial=[1.0]) for p in chances]
    options, ones = OPTIONS | {"dt": 1, "duration": 50}, np.arange(51)
    null = scipy.stats.binom.pmf(ones, 50, 0.2)
    ratios = (0.55 / 0.2) ** ones * (0.15 / 0.8) ** (50 - ones)
    errors = qht.error_probabilities(*models, **options, sampler="tilted")
    assert_covers(errors.false_alarm, null[ratios >= 1].sum(), 0.08)
    assert_covers(errors.miss, (null * ratios)[ratios < 1].sum(), 0.08)
    assert errors.roc.miss.value[-1] == approx(0.7**50, rel=0.3)

    moments = qht.log_moment(*models, [0.4, 1.0], **options)
    assert_covers(moments, np.log([null @ ratios**0.4, 0.7**50]), 0.01)
    entropy = qht.relative_entropy(*models, **options)
    assert_covers(entropy.under_h0, -null @ np.log(ratios), 0.01)
    assert entropy.under_h1.value == entropy.rate_under_h1.value == np.inf


@pytest.mark.thorough
def test_chernoff_rate_of_the_counting_atom():
    models = atom(2.0, detector=qht.Counter), atom(4.0, detector=qht.Counter)
    bounds = qht.chernoff(*models, **OPTIONS | {"dt": 0.032, "duration": 40})
    assert bounds.rate_error < 1e-3
    assert abs(bounds.rate - 0.072660) < 4.5 * bounds.rate_error


@pytest.mark.thorough
def test_no_error_of_random_models_exceeds_its_bound():
    """A random qubit against a random Markov chain."""
    for seed in range(2):
        rng = np.random.default_rng(seed)
        root, rates = random_matrix(rng, 2), rng.uniform(0.2, 1, (3, 2))
        qubit = qht.QuantumModel(
            hamiltonian=root + root.conj().T,
            initial=root @ root.conj().T / np.sum(abs(root) ** 2),
            detectors=[qht.Homodyne(0.7 * sigma_minus)],
        )
        chain = qht.MarkovModel(rates=rates[:2], initial=[0.5, 0.5], signals=2 * rates[2])
        settings = OPTIONS | {"log_threshold": rng.normal()}
        errors = qht.error_probabilities(qubit, chain, **settings, sampler="tilted")
        bounds = qht.chernoff(qubit, chain, **settings)
        for name in ("false_alarm", "miss", "bayes_error"):
            assert 0.05 * getattr(bounds, name) < getattr(errors, name).high < getattr(bounds, name)


@pytest.mark.slow
@pytest.mark.thorough
def test_error_bars_cover_the_error_of_the_time_step(float32):
    """Bins of 0.3 need no sub-steps, and yet their error halves the result."""
    models = atom(0.0), atom(2.0)
    options = TILTED | {"dt": 0.3, "duration": 420, "trajectories": 2048}
    exact = qht.error_probabilities(*models, **options, solver=qht.ExactMap())
    found = qht.error_probabilities(*models, **options)
    for name in "false_alarm", "miss", "bayes_error":
        truth, estimate = getattr(exact, name), getattr(found, name)
        assert truth.standard_error < 0.12 * truth.value < 1e-12
        assert estimate.value < 0.75 * truth.value
        assert estimate.low < truth.low < truth.high < estimate.high


@pytest.mark.thorough
def test_a_coarse_step_widens_the_bars_of_errors_and_exponents():
    """`ExactMap` gives the false alarms 0.0388 ± 0.0012, and the default solver a third less."""
    models, options = (atom(1.0), atom(2.0)), OPTIONS | {"dt": 0.3, "duration": 150}
    alarms = qht.error_probabilities(*models, **options, sampler="tilted").false_alarm
    assert alarms.value < 0.03 and 0.0388 - 0.0024 < alarms.high < 0.05
    bounds = qht.chernoff(*models, **options)
    assert 0.05 < bounds.exponent_error / bounds.exponent < 0.07


def levels(size):
    lower = np.diag(np.arange(1, size) ** 0.5, 1)
    return qht.QuantumModel(
        hamiltonian=lower.T @ lower, initial=np.eye(size)[0], detectors=[qht.Homodyne(lower / 4)]
    )


def switching(omega):
    hidden = qht.MarkovModel(rates=[[0, 0.01], [0.01, 0]], initial=[0.5, 0.5])
    return qht.HybridModel(hidden=hidden, system=[atom(omega), atom(0.99 * omega)])


def costly(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    "model, rate",
    [
        (lambda: atom(2.0), 2.2),
        (lambda: constant(1.0), 0),
        costly(lambda: atom(2.0, detector=qht.Counter), 0),
        costly(lambda: qht.MixtureModel([atom(1.0), atom(2.0), constant(1.0)]), 2.2),
        costly(lambda: switching(2.0), 2.2),
        costly(lambda: levels(20), 1),
    ],
)
def test_each_kind_of_model_tells_the_error_of_its_step(model, rate):
    """The midpoint rule misses (rate·dt)²/24 of a signal that turns at that rate."""
    clock = Clock.covering(4, 0.04)
    steppers = plan_all([model()], clock, solver=None, throw=True, draws=True)[0]
    assert float(exponent_error(steppers)) == approx(4 * (rate * 0.04) ** 2 / 24, rel=0.3)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"chunk_size": 64}, "chunk_size"),
        ({"false_alarm": 2}, "between 0 and 1"),
        ({"false_alarm": 0.1, "log_threshold": 1}, "either"),
        ({"false_alarm": 0.1, "sampler": "direct"}, "tilted"),
        ({"trajectories": 1e9}, "fewer `trajectories`"),
    ],
)
def test_bad_options_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        qht.error_probabilities(*WEAK, **TILTED | change)
