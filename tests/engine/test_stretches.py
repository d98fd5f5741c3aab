"""A long record in stretches side by side gives what it gives from end to end."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import qhtjax as qht
from qhtjax.engine import stretches
from qhtjax.operators import fock, sigma_minus, sigma_x, sigma_z

BINS = 32 * 600 + 7


def qubit(drive, operator=sigma_minus):
    detectors = [qht.Homodyne(operator, efficiency=0.7)]
    return qht.QuantumModel(hamiltonian=drive * sigma_x, initial=fock(2, 1), detectors=detectors)


@pytest.fixture
def record():
    return qht.Record(dt=0.1, increments=np.random.default_rng(0).normal(0.05, 0.3, (2, BINS, 1)))


@pytest.fixture
def stitched(monkeypatch):
    """Lets short records run in stretches, and lists those that did."""
    runs, stitch = [], stretches._stitch
    monkeypatch.setattr(stretches, "_SHORTEST", 600)
    monkeypatch.setattr(stretches, "_QUICK_BINS", 0)
    monkeypatch.setattr(stretches, "_stitch", lambda *x, **y: runs.append(x) or stitch(*x, **y))
    return runs


def in_one_go(run, monkeypatch):
    monkeypatch.setattr(stretches, "_SHORTEST", BINS)
    return run()


@pytest.mark.slow
def test_every_saved_edge_agrees(record, stitched, monkeypatch):
    def run():
        return qht.filter(qubit(1), record, save_every=100, observables=[sigma_z])

    found = run()
    assert len(stitched) == 1
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-10), found, in_one_go(run, monkeypatch))


@pytest.mark.slow
@pytest.mark.parametrize("running", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_likelihood_ratio_agrees(record, running, stitched, monkeypatch):
    def run():
        return qht.log_likelihood_ratio(
            qubit(1), qubit(1.2), record, running=running, save_every=50
        )

    found = run()
    assert len(stitched) == 2
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-10), found, in_one_go(run, monkeypatch))


@pytest.mark.slow
def test_a_filter_that_remembers_its_start_runs_from_end_to_end(record, stitched, monkeypatch):
    def run():
        return qht.log_likelihood(qubit(1, 1e-3 * sigma_minus), record)

    found = run()
    assert not stitched
    assert_allclose(found, in_one_go(run, monkeypatch), rtol=1e-13)


@pytest.mark.slow
def test_a_filter_that_only_drifts_loses_nothing(stitched, float32):
    """Each stretch moves the state by less than 200 ε, and all of them by far more."""
    initial, clicks = np.array([0.9, 0.025, 0.025, 0.025, 0.025]), 3e-6 * fock(5, 0).real
    chain = qht.MarkovModel(rates=np.full((5, 5), 1e-12), initial=initial, click_rates=clicks)
    record = qht.Record(dt=0.1, counts=np.zeros((BINS, 1), int))
    exact = initial * np.exp(-clicks * 0.1 * BINS)
    found = qht.filter(chain, record, save_every=None).final_state
    assert_allclose(found, exact / exact.sum(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 300])
def test_a_chain_agrees(offset, record, stitched, monkeypatch):
    rates, signals = 1 - np.eye(5), np.arange(5.0) + offset
    chain = qht.MarkovModel(rates=rates, initial=fock(5, 0), signals=signals)
    record = qht.Record(dt=record.dt, increments=record.increments + offset * record.dt)

    def run():
        return qht.filter(chain, record, save_every=100)

    found = run()
    assert len(stitched) == 1
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-10), found, in_one_go(run, monkeypatch))
