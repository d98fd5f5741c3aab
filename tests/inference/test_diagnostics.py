import jax
import numpy as np
import pytest
from scipy import signal, stats

import qhtjax as qht
from qhtjax.inference.diagnostics import binned, statistics
from qhtjax.operators import ground, sigma_minus, sigma_x, sigma_z
from tests.support import EMITTER, KEY, atom, needs_emitter, random_model

BINS = 2048  # the same throughout, so that the tests share their compilations
LEVELS, CLICKS = np.array([[-20.0, 5.0], [20.0, 5.0]]), np.array([[3.0], [0.05]])
TWO_LEVELS = qht.MarkovModel(
    rates=np.zeros((2, 2)), initial=[0.5, 0.5], signals=LEVELS, click_rates=CLICKS
)


def from_level(rng, level):
    """The parts of a record of `TWO_LEVELS` in bins of 1, drawn without qhtjax."""
    return {
        "increments": LEVELS[level] + rng.normal(size=(BINS, 2)),
        "counts": rng.poisson(CLICKS[level], (BINS, 1)),
    }


def assert_calibrated(p_values, levels=(0.01, 0.05, 0.2), sigmas=3.3):
    """Checks that overlap may cost a fifth of the level. Beyond that, the error is binomial."""
    for level in levels:
        rate, error = np.mean(np.less(p_values, level)), np.sqrt(level / len(p_values))
        assert 0.8 * level - sigmas * error < rate < level + sigmas * error


def failed(diagnosis):
    return {(check.channel, check.name) for check in diagnosis.failures}


@pytest.mark.slow
def test_a_true_model_is_rejected_at_the_stated_rate():
    rng = np.random.default_rng(0)
    records = [qht.Record(dt=1, **from_level(rng, k % 2)) for k in range(50)]
    found = [qht.diagnose(TWO_LEVELS, record) for record in records]
    assert_calibrated([x.p_value for x in found], (0.05, 0.3))
    for checks in list(zip(*(x.checks for x in found), strict=True))[:-1]:
        assert stats.kstest([x.p_value for x in checks], "uniform").pvalue > 1e-4, checks[0]
    waits = np.concatenate([x.intervals["counter 0"] for x in found[::2]])
    assert stats.kstest(waits, "expon").pvalue > 1e-3
    assert qht.diagnose(TWO_LEVELS, records[0]).p_value == found[0].p_value
    assert qht.diagnose(TWO_LEVELS, records[0], key=KEY).p_value != found[0].p_value


def test_each_fault_is_found_named_and_sized():
    rng, times = np.random.default_rng(1), np.arange(BINS)

    def spoilt(current=None, counts=None, level=1):
        parts = from_level(rng, level)
        if current:
            parts["increments"][:, 1] = 5 + current(
                rng.normal(size=BINS), parts["increments"][:, 0]
            )
        parts["counts"] = parts["counts"] if counts is None else counts
        return qht.diagnose(TWO_LEVELS, qht.Record(dt=1, **parts))

    def coloured(x, _):
        return signal.lfilter([0.6], [1, -0.8], x)

    sized = [  # with four standard errors
        (lambda x, _: x + 0.2, ("current 1", "mean"), 0.2, 0.09),
        (lambda x, _: x * 1.2, ("current 1", "variance"), 1.44, 0.18),
        (lambda x, _: x * 0.1, ("current 1", "variance"), 0.01, 0.006),
        (coloured, ("current 1", "whiteness"), 0.8, 0.06),
        (lambda x, y: 0.8 * x + 0.6 * (y - 20), ("currents 0 and 1", "correlation"), 0.6, 0.12),
    ]
    for current, (channel, name), size, error in sized:
        result = spoilt(current)
        assert (channel, name) in failed(result) and not result.fits
        assert result.check(name, channel).value == pytest.approx(size, abs=error)

    line = spoilt(lambda x, _: x + 0.3 * np.sin(2 * np.pi * times / 8))
    assert failed(line) == {("current 1", "whiteness")} and "frequency 0.125" in str(line)
    assert ("current 1", "shape") in failed(spoilt(lambda x, _: np.sign(x)))
    bursts = spoilt(lambda x, _: x * np.where(times % 512 < 256, 0.8, 1.17))
    assert ("current 1", "steadiness") in failed(bursts)
    glitch = spoilt(lambda x, _: x + 12 * (times == 700))
    assert failed(glitch) == {("record", "outlier")} and "bin 700" in str(glitch)

    bright = spoilt(counts=rng.poisson(0.1, BINS))
    assert ("counter 0", "rate") in failed(bright)
    assert bright.check("rate").value == pytest.approx(2, abs=0.56)
    assert ("counter 0", "intervals") in failed(spoilt(counts=times % 20 == 0))
    regular = spoilt(counts=rng.binomial(6, 0.5, BINS), level=0)
    assert regular.check("variance", "counter 0").value == pytest.approx(0.5, abs=0.07)
    assert ("counter 0", "variance") in failed(regular)


@pytest.mark.parametrize("length", [9, 100, 3001])
def test_the_whiteness_test_has_its_size(length):
    rng = np.random.default_rng(length)
    noises = 3 + 2 * rng.normal(size=(1000, length))
    assert_calibrated([statistics.whiteness_test(noise).p_value for noise in noises])


def test_bins_of_any_distribution_rescale_to_a_poisson_process():
    rng = np.random.default_rng(2)
    quiet = rng.uniform(0.04, 1, 100_000)
    intervals = statistics.rescale_bins(rng.random(len(quiet)), quiet, rng)
    assert intervals.sum() == pytest.approx(-np.log(quiet).sum())
    assert stats.kstest(intervals, "expon").pvalue > 1e-3
    few = [statistics.total_test(count, 1.5, rng) for count in rng.poisson(1.5, 3000)]
    assert stats.kstest(few, "uniform").pvalue > 1e-3


def poisson_tags(rng, rates, dead, trials=None, clicks=1500):
    """Two detectors with a dead time, in ticks of 0.01, drawn without qhtjax."""
    waits = dead + rng.exponential(1 / np.array(rates)[:, None], (trials or 1, 2, 2 * clicks))
    times = ((waits.cumsum(-1) - dead) * 100).astype(int).reshape(trials or 1, -1)
    duration = clicks // 4
    channels = np.where(times < 100 * duration, np.arange(4 * clicks) // (2 * clicks), -1)
    place = slice(None) if trials else 0
    given = {"times": times[place], "channels": channels[place], "duration": duration}
    return qht.TimeTags(**given, resolution=0.01, dead_time=dead)


@pytest.mark.slow
def test_time_tags_are_rescaled_with_their_dead_time():
    rng = np.random.default_rng(3)
    source = qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[[3, 2]])
    pooled = qht.diagnose(source, poisson_tags(rng, [3, 2], 0.2, trials=20))
    assert pooled.fits and stats.kstest(pooled.intervals["all counters"], "expon").pvalue > 1e-3
    tags = poisson_tags(rng, [3, 2], 0.2)
    blind = failed(qht.diagnose(source, tags.with_dead_time(0)))
    assert {("all counters", "rate"), ("all counters", "intervals")} <= blind
    assert ("counter 1", "share") in failed(qht.diagnose(source, tags.select([1, 0])))

    lost = np.where(abs(tags.times - 100) < 4, -1, tags.channels)
    given = {"duration": tags.duration, "resolution": 0.01, "dead_time": 0.2}
    dropout = qht.diagnose(source, qht.TimeTags(times=tags.ticks, channels=lost, **given))
    assert failed(dropout) == {("record", "outlier")}


def test_bad_input_is_refused(monkeypatch):
    parts = from_level(np.random.default_rng(4), 0)
    record = qht.Record(dt=1, **parts)
    with pytest.raises(ValueError, match="Expected a `qht.Record`"):
        qht.diagnose(TWO_LEVELS, parts)
    with pytest.raises(ValueError, match="between 0 and 1"):
        qht.diagnose(TWO_LEVELS, record, level=5)
    with pytest.raises(ValueError, match="outside `jit`"):
        jax.jit(lambda: qht.diagnose(TWO_LEVELS, record))()
    with pytest.raises(ValueError, match="nothing but gaps"):
        qht.diagnose(TWO_LEVELS, qht.Record(dt=1, gaps=np.ones(BINS, bool), **parts))
    monkeypatch.setattr(binned, "MOST_VALUES", 4000)
    with pytest.raises(ValueError, match="limit for this model is 1,000"):
        qht.diagnose(TWO_LEVELS, record)


def telegraph(rate, **channels):
    return qht.MarkovModel(rates=[[0, rate], [2 * rate, 0]], initial=[0.5, 0.5], **channels)


def oscillator(damping):
    return qht.GaussianModel(
        dynamics=[[0, 2], [-2, -damping]],
        process_noise=np.diag([0, 400]),
        observation=[[1, 0], [2, 1]],
        initial_mean=[0, 0],
        initial_covariance=np.eye(2),
    )


def probed(angle):
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    kraus = [np.diag(x) ** 0.5 @ turn for x in ([0.9, 0.2], [0.09, 0.5], [0.01, 0.3])]
    return qht.DiscreteModel(kraus=kraus, initial=[1, 0])


def diffusing(gain):
    return qht.DiffusionModel(
        drift=lambda x: -x,
        diffusion=2.0,
        initial=lambda x: jax.numpy.exp(-(x**2) / 2),
        observation=lambda x: gain * x,
        grid=qht.Axis(-8, 8, 80),
    )


def driven(omega):
    def spin(x):
        detectors = [qht.Homodyne(sigma_z)]
        return qht.QuantumModel(
            hamiltonian=omega * x * sigma_x, initial=ground, detectors=detectors
        )

    return qht.HybridModel(hidden=telegraph(0.2), system=[spin(0.1), spin(1)])


def adapted(omega):
    switch = qht.FiniteStateController(settings=[[0.1], [-0.2]], transitions=[[1], [0]])
    detectors = [qht.Adaptive(qht.Counter(sigma_minus), switch)]
    return qht.QuantumModel(hamiltonian=omega * sigma_x, initial=ground, detectors=detectors)


def detected(bandwidth):
    noise = {"white_noise": 0.02, "coloured_noise": 3.0, "noise_bandwidths": 0.5}
    return qht.DetectedModel(telegraph(0.1, signals=[-1, 1]), bandwidths=bandwidth, **noise)


KINDS = {  # the true model, a wrong one, and the bin width
    "coarse atom": lambda: (atom(2.0), atom(1.0), 0.4),
    "sparse clicks": lambda: (*(atom(x, detector=qht.Counter) for x in (2.0, 4.0)), 0.05),
    "qutrit": lambda: (random_model(1, 3, "Hc"), random_model(2, 3, "Hc"), 0.1),
    "rare strong jumps": lambda: (*(telegraph(x, signals=[-30, 30]) for x in (0.01, 1.0)), 0.01),
    "dense counts": lambda: (
        *(telegraph(x, click_rates=[[10, 300], [200, 3]]) for x in (1, 0.1)),
        0.02,
    ),
    "gaussian": lambda: (oscillator(1.0), oscillator(2.0), 1.0),
    "discrete": lambda: (probed(0.6), probed(0.3), 1.0),
    "diffusion": lambda: (diffusing(1.0), diffusing(0.4), 0.05),
    "hybrid": lambda: (driven(2.0), driven(0.3), 0.05),
    "adaptive": lambda: (adapted(1.0), adapted(0.4), 0.05),
    "slow detector": lambda: (*(detected(x) for x in (2.0, 3.0)), 0.1),
    "mixture": lambda: (qht.MixtureModel([atom(0.5), atom(3.0)]), atom(0.1), 0.1),
}


@pytest.mark.slow
def test_a_chain_behind_a_detector_fits_its_own_record(float32):
    """Its rivals fill wide arrays, which XLA summed wrongly while they had 8 axes."""
    record = qht.simulate(detected(2.0), key=KEY, dt=0.1, duration=50).record
    assert qht.diagnose(detected(2.0), record).p_value > 1e-3


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
def test_size_and_power_on_every_kind_of_model(kind, float32):
    true, wrong, dt = KINDS[kind]()
    drawn = qht.simulate(true, key=KEY, dt=dt, duration=500 * dt, trajectories=128).record
    record = jax.device_get(drawn)
    assert_calibrated([qht.diagnose(true, record[k]).p_value for k in range(128)])
    assert qht.diagnose(true, record).p_value > 1e-3
    assert qht.diagnose(wrong, record).p_value < 1e-8


@pytest.mark.thorough
def test_a_million_coarse_bins_fit(float32):
    record = qht.simulate(atom(2.0), key=KEY, dt=0.25, duration=0.25e6).record
    result = qht.diagnose(atom(2.0), record)
    assert result.fits and result.check("variance").value == pytest.approx(1, abs=0.006)
    signals = qht.filter(atom(2.0), record, save_states=False).signals[:-1]
    naive = np.asarray(record.increments - 0.25 * signals, float).ravel() / 0.5
    assert statistics.variance_test(naive) < 1e-12
    assert not qht.diagnose(atom(2.0, efficiency=0.9), record).fits


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["coarse atom", "gaussian", "discrete", "sparse clicks"])
def test_gaps_and_unequal_lengths_are_left_out(kind):
    true, wrong, dt = KINDS[kind]()
    whole = qht.simulate(true, key=KEY, dt=dt, duration=400 * dt, trajectories=200).record
    rng, names = np.random.default_rng(5), ("increments", "counts", "outcomes")
    missing = {"gaps": rng.random((200, 400)) < 0.3, "lengths": rng.integers(0, 401, 200)}
    record = qht.Record(dt=dt, **{name: getattr(whole, name) for name in names}, **missing)
    result = qht.diagnose(true, record)
    assert result.p_value > 1e-3 and result.size == record.observed.sum()
    for residuals in result.residuals.values():
        np.testing.assert_array_equal(np.isnan(residuals), ~record.observed)
    assert not qht.diagnose(wrong, record).fits


@pytest.mark.thorough
def test_time_tags_have_the_stated_size_and_rule_out_clicks():
    source = qht.scenarios.blinking_emitter(split=0.6)[1]
    tags = qht.simulate(source, key=KEY, duration=1e-3, dead_time=78e-9, trajectories=200).record
    assert_calibrated([qht.diagnose(source, tags[k]).p_value for k in range(200)])
    once = qht.QuantumModel(initial=[1, 0], detectors=[qht.Counter(sigma_minus)])
    twice = qht.TimeTags(times=[0.5, 1, 2], channels=0, duration=3)
    for record, where in (twice, "the click at 1"), (twice.bin(0.25), "bin 4"):
        result = qht.diagnose(once, record)
        assert result.p_value == 0 and f"rules out {where}" in str(result)
    assert qht.diagnose(once, twice.window(0, 0.25)).fits  # with no click at all
    dark = qht.QuantumModel(initial=[0, 1], detectors=[qht.Counter(sigma_minus)])
    assert qht.diagnose(dark, qht.Record(dt=0.25, counts=[0] * 12)).p_value == 1


@needs_emitter
@pytest.mark.thorough
def test_two_states_do_not_explain_the_measured_emitter():
    record = qht.read_record(EMITTER, dt=1e-6, kinds="counts")
    steady, blinking = (qht.diagnose(x, record) for x in qht.scenarios.blinking_emitter())
    assert not steady.fits and not blinking.fits
    assert steady.check("intervals").value > 5 * blinking.check("intervals").value
