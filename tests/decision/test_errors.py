import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import qhtjax as qht
from qhtjax.decision.estimates import proportion
from tests.support import KEY, approx, atom


def constant(signal):
    return qht.QuantumModel(initial=[1.0], detectors=[qht.Homodyne([[signal / 2]])])


def assert_covers(estimate, expected, sigmas=4):
    np.testing.assert_array_less(abs(estimate.value - expected), sigmas * estimate.standard_error)


OPTIONS = {"key": KEY, "dt": 0.1, "duration": 4, "trajectories": 100_000}


@pytest.fixture(scope="module")
def errors():
    """With constant signals, ln Λ is normal with mean ∓T/2 and variance T."""
    return qht.error_probabilities(constant(0.5), constant(1.5), log_threshold=0.5, **OPTIONS)


def test_constant_signals_over_time(errors):
    history = jax.tree.map(lambda x: x[1:], errors.over_time)
    times, normal = history.times, scipy.stats.norm
    false_alarm, miss = (
        normal.sf((0.5 + times / 2) / times**0.5),
        normal.cdf((0.5 - times / 2) / times**0.5),
    )
    assert times[-1] == approx(4)
    assert_covers(history.false_alarm, false_alarm)
    assert_covers(history.miss, miss)
    assert_covers(history.bayes_error, (np.exp(0.5) * false_alarm + miss) / (1 + np.exp(0.5)))
    assert errors.miss.value == history.miss.value[-1]


def test_roc_curve_and_neyman_pearson(errors):
    roc = jax.tree.map(lambda x: x[abs(errors.roc.log_thresholds) < 4], errors.roc)
    assert_covers(roc.false_alarm, scipy.stats.norm.sf(roc.log_thresholds, -2, 2))
    assert_covers(roc.miss, scipy.stats.norm.cdf(roc.log_thresholds, 2, 2))
    threshold = qht.neyman_pearson_threshold(errors, false_alarm=0.01)
    assert 0.0085 < scipy.stats.norm.sf(threshold, -2, 2) < 0.01
    with pytest.raises(ValueError, match="trajectories"):
        qht.neyman_pearson_threshold(errors, false_alarm=1e-7)


def test_no_errors_seen_gives_an_upper_bound():
    errors = qht.error_probabilities(
        constant(0.0), constant(6.0), **OPTIONS
    )  # the truth is 9.9e-10
    for estimate in (errors.false_alarm, errors.miss, errors.bayes_error):
        assert estimate.value == estimate.low == 0
        assert 2e-5 < estimate.high < 4e-5 and estimate.standard_error > 0


@pytest.mark.parametrize("chance", [0.004, 0.3, 0.999])
def test_intervals_cover_at_their_level(chance):
    events = np.arange(2001.0)
    estimate = proportion(jnp.asarray(events), jnp.array(2000.0), 0.95)
    covered = (estimate.low <= chance) & (chance <= estimate.high)
    assert scipy.stats.binom.pmf(events, 2000, chance) @ np.asarray(covered) == approx(
        0.95, abs=0.015
    )


def test_counting_a_dark_atom_against_a_driven_one(float32):
    models = atom(0.0, 1.0, qht.Counter), atom(4.0, 1.0, qht.Counter)
    errors = qht.error_probabilities(*models, key=KEY, dt=0.25, duration=1, trajectories=400_000)
    assert errors.false_alarm.value == 0
    assert_covers(errors.bayes_error, 0.2832201)
    assert errors.bayes_error.low > 0.01260199  # the quantum limit


@pytest.mark.parametrize(
    "detector, expected",
    [
        (qht.Homodyne([[0.0]]), 0.1855467),
        (qht.Counter([[0.0]], local_oscillator=0.2**0.5), 0.2246645),
    ],
)
def test_coherent_states_with_homodyne_and_kennedy_receivers(detector, expected):
    def state(sign):
        shifted = jax.tree.map(lambda x: x + sign * 0.2**0.5 * (x.ndim == 2), detector)
        return qht.QuantumModel(initial=[1.0], detectors=[shifted])

    errors = qht.error_probabilities(state(-1), state(1), **OPTIONS | {"duration": 1})
    assert_covers(errors.bayes_error, expected)


def test_one_pass_equals_simulating_and_then_filtering():
    h0, h1, options = (
        atom(1.0, 0.6),
        atom(2.0, 0.6),
        OPTIONS | {"trajectories": 3001, "duration": 4.7},
    )
    errors = qht.error_probabilities(h0, h1, save_every=5, roc_thresholds=[0.3, -0.1], **options)
    ratios = qht.log_likelihood_ratio(
        h0, h1, qht.simulate(h0, **options).record, running=True, save_every=5
    )
    ratios = np.asarray(ratios)
    assert_allclose(errors.over_time.false_alarm.value, (ratios >= 0).mean(0))
    assert_allclose(errors.roc.false_alarm.value, (ratios[:, -1:] >= [-0.1, 0.3]).mean(0))


def test_chunks_and_tracing_change_nothing():
    def run(omega=2.0, **options):
        settings = OPTIONS | {"trajectories": 3001} | options
        return qht.error_probabilities(atom(1.0, 0.6), atom(omega, 0.6), **settings)

    expected = run()
    swept = jax.tree.map(lambda x: x[1], jax.vmap(run)(jnp.array([1.5, 2.0])))
    for found in (run(chunk_size=100), run(chunk_size=1024), swept):
        assert_array_equal(found.over_time.miss.value, expected.over_time.miss.value)
        assert_array_equal(found.roc.false_alarm.value, expected.roc.false_alarm.value)


@pytest.mark.slow
@pytest.mark.thorough
def test_coarser_bins_never_lower_the_error():
    models = atom(1.0, phase=np.pi / 2), atom(3.0, phase=np.pi / 2)
    fine, medium, coarse = (
        qht.error_probabilities(
            *models, **OPTIONS | {"dt": dt, "solver": qht.ExactMap() if dt > 1 else None}
        ).bayes_error
        for dt in (0.02, 0.25, 2.0)
    )
    assert fine.low < medium.high and medium.high < coarse.low


@pytest.mark.slow
def test_a_bad_member_does_not_end_a_sweep():
    def run(efficiency):
        options = OPTIONS | {"trajectories": 100, "throw": False}
        return qht.error_probabilities(atom(1.0, efficiency), atom(2.0, efficiency), **options)

    errors = jax.vmap(run)(jnp.array([0.5, 1.5]))
    assert errors.status.tolist() == [qht.Status.OK, qht.Status.BAD_EFFICIENCY]
    assert np.isnan(errors.miss.value).tolist() == [False, True]


@pytest.mark.parametrize(
    "change",
    [
        {"sampler": "other"},
        {"confidence": 95},
        {"trajectories": 1e15},
        {"log_threshold": np.nan},
        {"backend": "gpu"},
    ],
)
def test_bad_options_are_refused(change):
    with pytest.raises(ValueError, match=next(iter(change)).replace("log_", "")):
        qht.error_probabilities(constant(0.5), constant(1.5), **OPTIONS | change)
