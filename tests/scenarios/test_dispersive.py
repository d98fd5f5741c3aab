"""Without decay the resonator's field is coherent, so the record is a known signal in noise."""

import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.special

import qhtjax as qht
from qhtjax.cli import main
from tests.support import KEY, approx

KAPPA, CHI, EFFICIENCY, LENGTH, RISE, DT, BINS = 12.6, 5.0, 0.7, 0.3, 0.06, 0.008, 45
PHOTONS, AMPLITUDES = 0.4, [1.5, 0.7, 1.0]


def readout(**changes):
    settings = {"kappa": KAPPA, "chi": CHI, "efficiency": EFFICIENCY, "photons": PHOTONS}
    settings |= {"length": LENGTH, "rise": RISE, "amplitudes": AMPLITUDES, "decay": 0, "levels": 7}
    return qht.scenarios.dispersive_readout(**settings | changes)


def signals():
    """The mean increments, `(hypothesis, bin, current)`."""

    def change(time, state):
        edge = np.clip(min(time, LENGTH - time) / RISE, 0, 1)
        shape = np.interp(time, [0, LENGTH / 2, LENGTH], AMPLITUDES) * np.sin(np.pi / 2 * edge) ** 2
        drive = shape * PHOTONS**0.5 * np.hypot(KAPPA / 2, CHI)
        return [*(-(KAPPA / 2 + 1j * np.array([CHI, -CHI])) * state[:2] - 1j * drive), *state[:2]]

    times = DT * np.arange(BINS + 1)
    path = scipy.integrate.solve_ivp(
        change, times[[0, -1]], np.zeros(4, complex), t_eval=times, rtol=1e-8, atol=1e-10
    )
    means = (2 * EFFICIENCY * KAPPA) ** 0.5 * np.diff(path.y[2:])
    return np.stack([means.real, means.imag], -1)


def test_the_likelihood_ratio_is_the_matched_filter(float32):
    means = signals()
    increments = means + DT**0.5 * np.random.default_rng(0).standard_normal(means.shape)
    expected = ((means[1] - means[0]) * (increments - means.mean(0))).sum((1, 2)) / DT
    found = qht.log_likelihood_ratio(*readout(), qht.Record(dt=DT, increments=increments))
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_the_error_has_its_closed_form(float32):
    distance = np.linalg.norm(np.diff(signals(), axis=0)) / DT**0.5
    run = {"key": KEY, "dt": DT, "duration": BINS * DT, "trajectories": 1024}
    error = qht.error_probabilities(*readout(transmon_levels=2), **run).bayes_error
    expected = scipy.special.ndtr(-distance / 2)
    assert error.value == approx(expected, abs=4 * float(error.standard_error))


def test_the_transmon_relaxes_towards_its_bath(float32):
    _, excited = readout(decay=2.0, occupation=0.3, amplitudes=0, levels=2)
    run = qht.simulate(excited, key=KEY, dt=DT, duration=BINS * DT)
    rates = 2.0 * (1.3 * np.diag([1, 2], 1) + 0.3 * np.diag([1, 2], -1))
    expected = scipy.linalg.expm(BINS * DT * (rates - np.diag(rates.sum(0))))[:, 1]
    np.testing.assert_allclose(np.diagonal(run.final_state).real[::2], expected, atol=1e-4)


def test_every_parameter_but_the_sizes_is_an_array():
    """So a new value does not compile again."""
    other = readout(kappa=9, chi=4, photons=1, length=0.4, rise=0.1, amplitudes=[1, 2, 3], decay=1)
    assert jax.tree.structure(other) == jax.tree.structure(readout())
    assert all(isinstance(leaf, np.ndarray | jax.Array) for leaf in jax.tree.leaves(other))


@pytest.mark.parametrize(
    ("name", "value"),
    [("kappa", 0), ("decay", -1), ("rise", 0.2), ("levels", 1), ("transmon_levels", 2.5)]
    + [("amplitudes", bad) for bad in ([], [[1.0]], [1j])],
)
def test_a_bad_parameter_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        readout(**{name: value})


@pytest.mark.slow
def test_the_command_accepts_its_defaults(defaults, capsys):
    assert main(["errors", "dispersive-readout", "--trajectories", "8", "--no-bounds"]) == 0
    assert "Bayes error" in capsys.readouterr().out
