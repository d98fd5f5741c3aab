"""Drawn time tags have the law that their likelihood states, with and without dead time."""

import jax
import numpy as np
import pytest
import scipy.stats

import qhtjax as qht
from qhtjax.inference.clicks.rescaling import rescale
from qhtjax.operators import ground, sigma_minus, sigma_x, sigma_z
from tests.support import EMITTER, KEY, approx, assert_mean, atom, mean_state, needs_emitter

DEAD_TIME = 78e-9


def source(rate):
    return qht.MarkovModel(rates=[[0.0]], initial=[1.0], click_rates=[rate])


@pytest.mark.slow
def test_fluorescence_has_the_mean_state_and_the_mean_count():
    model = atom(2.0, 0.7, qht.Counter, dark_rate=0.1, local_oscillator=0.4j)
    times = np.linspace(0, 4, 41)
    run = qht.simulate(model, key=KEY, duration=4, trajectories=2000, save_states=True, times=times)
    means = np.array([mean_state(model, time) for time in times])
    for part in np.real, np.imag:
        assert_mean(part(run.states[:, ::10]), part(means[::10]))
    click = sigma_minus + 0.4j * np.eye(2)
    rates = 0.7 * np.einsum("ij,tji->t", click.conj().T @ click, means).real + 0.1
    assert_mean(run.record.clicks, np.trapezoid(rates, times), bias=2e-3)


@pytest.mark.thorough
def test_dead_time_is_not_mistaken_for_antibunching(float32):
    """138 clicks follow one of the other counter within 20 ns. Each costs π²/6 - 1, with σ = 18."""
    poisson, single = qht.scenarios.antibunching(split=0.585)
    run = {"key": KEY, "duration": 0.1, "dead_time": DEAD_TIME, "progress": False}
    tags = qht.simulate(poisson, **run).record
    rates = 0.38e6 * np.array([0.415, 0.585])
    expected = 0.1 * rates / (1 + rates * DEAD_TIME)
    assert np.all(abs(np.bincount(tags.channels) - expected) < 4 * expected**0.5)
    assert np.all(abs(tags.shortest_gaps() / DEAD_TIME - 1.02) <= 0.02)
    assert float(qht.log_likelihood_ratio(poisson, single, tags)) == approx(-89, abs=4 * 18)
    assert qht.log_likelihood_ratio(poisson, single, tags.with_dead_time(0)) > 10

    # The closed form counts each counter's live time. The last dead times end within the record.
    counts = np.bincount(tags.channels)
    exact = counts @ np.log(rates) - rates @ (0.1 - counts * DEAD_TIME)
    assert float(qht.log_likelihood(poisson, tags)) == approx(exact, abs=0.05)


@pytest.mark.thorough
def test_an_antibunched_source_is_found_and_rescales_to_poisson(float32):
    poisson, single = qht.scenarios.antibunching(split=0.585)
    tags = qht.simulate(single, key=KEY, duration=0.1, dead_time=DEAD_TIME).record
    ratio = float(qht.log_likelihood_ratio(poisson, single, tags))
    assert ratio == approx(138 * (2 - np.pi**2 / 6), abs=4 * 8)
    for channel in None, 0:
        intervals = rescale(single, tags, channel=channel).intervals[:-1]
        assert scipy.stats.kstest(intervals, "expon").pvalue > 1e-3


@pytest.mark.thorough
def test_each_trajectory_of_a_mixture_draws_its_own_model():
    mixture = qht.MixtureModel([source(0.0), source(5.0)], weights=[0.3, 0.7])
    clicks = qht.simulate(mixture, key=KEY, duration=4, trajectories=2000).record.clicks
    assert_mean(clicks == 0, 0.3)
    assert_mean(clicks[clicks > 0], 20)
    assert_mean((clicks[clicks > 0] - 20) ** 2, 20)


@pytest.mark.thorough
def test_a_trajectory_is_the_same_alone_in_a_batch_and_under_jit():
    def draw(rate, **options):
        return qht.simulate(source(rate), key=KEY, duration=4, dead_time=0.1, start=1, **options)

    batch = draw(5.0, trajectories=3).record
    np.testing.assert_allclose(draw(5.0, first_trajectory=2).record.times, batch[2].times)
    traced = jax.jit(lambda rate: draw(rate, trajectories=3, max_clicks=40, throw=False))
    np.testing.assert_allclose(traced(5.0).record[2].times, batch[2].times)
    crowded = traced(50.0)
    assert np.all(crowded.status == qht.Status.TOO_MANY_CLICKS)
    assert np.isnan(crowded.final_state).all()
    with pytest.raises(ValueError, match="more clicks than `max_clicks`"):
        draw(50.0, trajectories=3, max_clicks=40)


@pytest.mark.thorough
def test_clicks_have_the_statistics_of_qutips():
    qutip = pytest.importorskip("qutip")
    jumps = [0.8 * sigma_minus, 0.5 * sigma_z + 0.3 * sigma_minus]
    model = qht.QuantumModel(
        hamiltonian=sigma_x, initial=ground, detectors=list(map(qht.Counter, jumps))
    )
    operators = qutip.Qobj(sigma_x), qutip.Qobj(ground), [0, 6], list(map(qutip.Qobj, jumps))
    options = {
        "progress_bar": False,
        "keep_runs_results": True,
        "norm_tol": 1e-6,
        "norm_t_tol": 1e-9,
    }
    run = qutip.mcsolve(*operators, ntraj=2000, seeds=1, options=options | {"norm_steps": 500})
    theirs = qht.TimeTags(times=run.col_times, channels=run.col_which, duration=6)
    ours = qht.simulate(model, key=KEY, duration=6, trajectories=2000).record
    results = [qht.filter(model, tags, save_every=None) for tags in (theirs, ours)]
    states = [each[-1].proj().full() for each in run.runs_states]
    np.testing.assert_allclose(results[0].final_state, states, atol=2e-3)
    samples = [[x.log_likelihood for x in results]]
    samples += [[x.select(k).times[:, 0] for x in (theirs, ours)] for k in (0, 1)]
    assert min(scipy.stats.ks_2samp(*pair).pvalue for pair in samples) > 1e-3


@pytest.mark.thorough
def test_a_truncated_oscillator_is_watched():
    lower = np.diag(np.sqrt(np.arange(1, 6)), 1)

    def cavity(drive):
        detectors, hamiltonian = [qht.Counter(lower)], drive * (lower + lower.T)
        return qht.QuantumModel(hamiltonian=hamiltonian, initial=np.eye(6)[0], detectors=detectors)

    assert qht.simulate(cavity(0.1), key=KEY, duration=10).status == qht.Status.OK
    with pytest.raises(ValueError, match="top of a truncated oscillator"):
        qht.simulate(cavity(1.0), key=KEY, duration=10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda draw: draw(atom(1.0)), "has currents. Give `dt`"),
        (lambda draw: draw(source(1e12)), "one unit of time"),
        (lambda draw: draw(source(1.0), dt=0.5, dead_time=0.1), "Leave out `dt`"),
        (lambda draw: draw(source(1.0), save_hidden=True), "for bins"),
        (lambda draw: jax.jit(lambda x: draw(source(x)))(1.0), "give `max_clicks`"),
        (lambda draw: jax.grad(lambda x: draw(source(x)))(1.0), "through sampled clicks"),
        (lambda draw: jax.grad(lambda x: draw(source(x), max_clicks=9))(1.0), "sampled clicks"),
    ],
)
def test_what_cannot_be_drawn_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(lambda model, **options: qht.simulate(model, key=KEY, duration=4, **options))


@needs_emitter
@pytest.mark.thorough
def test_all_measured_photons_give_one_answer_in_both_precisions():
    pytest.importorskip("ptufile")
    raw = qht.read_record(EMITTER.with_name("photons_t2.ptu"))
    assert raw.clicks == 384_019
    with pytest.raises(ValueError, match="shortest gap seen is 7.7959e-08"):
        raw.with_dead_time(80e-9)
    tags = raw.correct_delays([0, 23.9e-9]).with_dead_time(DEAD_TIME)

    def ratios(tags):
        hypotheses = qht.scenarios.blinking_emitter(split=0.585)
        close = qht.scenarios.blinking_emitter(split=0.585, to_dark=0.1501e6)[1]
        return [
            float(qht.log_likelihood_ratio(x, hypotheses[1], tags)) for x in (hypotheses[0], close)
        ]

    wide = ratios(tags)
    with jax.enable_x64(False):
        np.testing.assert_allclose(ratios(tags), wide, rtol=1e-6)
    assert wide[0] > 2e5
