import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import qhtjax as qht
from qhtjax.operators import destroy, excited, fock, ground, sigma_minus, sigma_x, sigma_y, sigma_z
from tests.support import KEY, approx, assert_mean, atom, mean_state

MIXED = qht.QuantumModel(
    hamiltonian=sigma_x,
    initial=ground,
    detectors=[qht.Homodyne(0.5 * sigma_y), qht.Counter(sigma_minus, efficiency=0.8)],
)


@pytest.fixture(scope="module")
def simulated():
    return qht.simulate(MIXED, key=KEY, dt=0.05, duration=3.5, trajectories=6, save_states=True)


def test_filter_finds_the_simulated_states(simulated):
    assert simulated.record.counts.sum() > 0
    result = qht.filter(MIXED, simulated.record, observables=[sigma_z, sigma_minus])
    assert result.states.shape == (6, 71, 2, 2)
    assert_allclose(result.states, simulated.states, atol=1e-12)
    expected = np.einsum("kij,...ji->...k", [sigma_z, sigma_minus], result.states)
    assert_allclose(result.expectations, expected, atol=1e-12)


def test_saving_less_and_reshaping_the_batch(simulated):
    whole = qht.filter(MIXED, simulated.record)
    record = jax.tree.map(lambda x: x.reshape(2, 3, 70, 1), simulated.record)
    result = qht.filter(MIXED, record, save_every=33, save_states=False)
    edges = np.array([0, 33, 66, 70])
    assert result.states is None
    assert_allclose(result.times, 0.05 * edges)
    assert_allclose(
        result.running_log_likelihood.reshape(6, 4), whole.running_log_likelihood[:, edges]
    )
    assert_allclose(result.signals.reshape(6, 4, 2), whole.signals[:, edges], atol=1e-12)


def test_stream_equals_the_whole(simulated):
    whole, pieces = qht.filter(MIXED, simulated.record), qht.stream(MIXED, dt=0.05)
    state = pieces.update(pieces.init(), simulated.record.window(0, 35))
    with pytest.raises(ValueError, match="in order"):
        pieces.update(state, simulated.record.window(40))
    state, saved = pieces.filter(state, simulated.record.window(35))
    assert_allclose(state.log_likelihood, whole.log_likelihood, atol=1e-12)
    assert_allclose(saved.states, whole.states[:, 35:], atol=1e-12)
    assert_allclose(saved.times, whole.times[35:])


@pytest.mark.slow
@pytest.mark.thorough
def test_time_dependent_stream_inside_scan():
    drive = qht.Modulated(jnp.cos, sigma_x) + qht.Modulated(np.linspace(0, 1, 40), sigma_z)
    model = qht.QuantumModel(
        hamiltonian=drive, initial=ground, detectors=[qht.Homodyne(sigma_minus)]
    )
    record = qht.simulate(model, key=KEY, dt=0.05, duration=2, start=1.0).record
    pieces = qht.stream(model, dt=0.05, start=1.0)

    def update(state, increments):
        return pieces.update(state, qht.Record(dt=0.05, increments=increments)), None

    state = jax.lax.scan(update, pieces.init(), record.increments.reshape(4, 10, 1))[0]
    assert state.log_likelihood == approx(qht.log_likelihood(model, record), abs=1e-12)
    with pytest.raises(ValueError, match="past the end"):
        pieces.update(state, qht.Record(dt=0.05, increments=[0.0]))


@pytest.mark.slow
@pytest.mark.thorough
def test_stream_remembers_that_earlier_bins_mixed_the_state():
    model = atom(2.0, np.repeat([0.2, 1.0], 20))
    record, pieces = (
        qht.simulate(model, key=KEY, dt=0.05, duration=2).record,
        qht.stream(model, dt=0.05),
    )
    state = pieces.update(pieces.update(pieces.init(), record.window(0, 20)), record.window(20))
    assert_allclose(state.state, qht.filter(model, record).final_state, atol=1e-12)


def test_record_noise_is_that_of_the_bin_whatever_the_substeps():
    result = qht.simulate(
        atom(0.0),
        key=KEY,
        dt=0.3,
        duration=0.3,
        trajectories=20_000,
        solver=qht.Splitting(substeps=2),
    )
    assert_mean(result.record.increments**2, 0.3)


def test_no_click_is_lost_in_a_bright_bin():
    model = qht.QuantumModel(
        initial=[1.0], detectors=[qht.Counter([[5.0]], efficiency=0.8, dark_rate=4)]
    )
    counts = np.asarray(
        qht.simulate(model, key=KEY, dt=1, duration=20, trajectories=1000).record.counts
    )
    assert_mean(counts.ravel(), 24)
    assert_mean((counts.ravel() - 24) ** 2, 24)


def test_click_times_are_not_distorted(float32):
    model = qht.QuantumModel(initial=excited, detectors=[qht.Counter(sigma_minus)])
    counts = qht.simulate(model, key=KEY, dt=0.5, duration=2, trajectories=50_000).record.counts
    assert counts.sum((1, 2)).max() == 1
    assert_mean(counts[..., 0], -np.diff(np.exp(-0.5 * np.arange(5))))


@pytest.mark.slow
def test_a_large_cavity_keeps_its_coherent_state(float32):
    a = destroy(30)
    model = qht.QuantumModel(
        hamiltonian=2j * (a.T - a), initial=fock(30, 0), detectors=[qht.Heterodyne(a)]
    )
    result = qht.simulate(model, key=KEY, dt=0.02, duration=1, observables=[a], save_every=None)
    assert result.expectations[-1, 0] == approx(4 * (1 - np.exp(-0.5)), abs=5e-4)


def test_a_stiff_model_stays_right():
    model = qht.QuantumModel(
        hamiltonian=300 * sigma_x,
        initial=excited,
        detectors=[qht.Counter(sigma_z, efficiency=0)],
        dissipators=[100 * sigma_minus],
    )
    final = qht.simulate(model, key=KEY, dt=0.5, duration=1).final_state
    assert_allclose(final, mean_state(model, 1.0), atol=1e-10)


def test_traced_records_are_checked():
    @jax.jit
    def run(increments, counts):
        record = qht.Record(dt=0.05, increments=increments, counts=counts)
        return qht.filter(MIXED, record, throw=False, solver=qht.Splitting(max_counts=2))

    result = run(jnp.array([0.1, np.nan, 0.1])[:, None, None], jnp.array([0, 0, 3])[:, None, None])
    assert result.status.tolist() == [
        qht.Status.OK,
        qht.Status.BAD_RECORD,
        qht.Status.TOO_MANY_COUNTS,
    ]
    assert np.isnan(result.log_likelihood).tolist() == [False, True, True]


def test_bad_calls_are_refused():
    options = {"key": KEY, "dt": 0.1, "duration": 1}
    for change, message in [
        ({"duration": 1.05}, "whole number of bins"),
        ({"dt": -0.1}, "positive"),
        ({"trajectories": 0}, "whole number from 1"),
        ({"key": 0}, "JAX key"),
        ({"observables": [np.eye(3)]}, "observables"),
        ({"save_every": 0.5}, "save_every"),
    ]:
        with pytest.raises(ValueError, match=message):
            qht.simulate(atom(1.0), **options | change)
    with pytest.raises(ValueError, match=r"\(..., bins, channels\)"):
        qht.filter(atom(1.0), qht.Record(dt=0.1, increments=np.zeros((1, 5))))
    with pytest.raises(ValueError, match="qht.Record"):
        qht.filter(atom(1.0), np.zeros(5))
