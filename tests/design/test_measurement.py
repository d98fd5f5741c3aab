"""The notebooks on the receiver and on force detection also run `design_measurement`."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats

import qhtjax as qht
from qhtjax.operators import ground, sigma_minus, sigma_x, sigma_z
from tests.support import KEY

AMPLITUDE = 0.2**0.5 * np.exp(0.9j)
BEST_DISPLACED = 0.1630227
COUNTS = np.arange(15)


def displaced(oscillator):
    counters = (qht.Counter([[x]], local_oscillator=oscillator) for x in (-AMPLITUDE, AMPLITUDE))
    return [qht.QuantumModel(initial=[1], detectors=[counter]) for counter in counters]


def displaced_error(oscillator):
    means = abs(complex(oscillator) + np.array([[-AMPLITUDE], [AMPLITUDE]])) ** 2
    return scipy.stats.poisson.pmf(COUNTS, means).min(0).sum() / 2


@pytest.mark.slow
def test_a_complex_local_oscillator_turns_to_the_phase_of_the_signal():
    every_record = qht.Record(dt=1, counts=COUNTS[:5, None, None])

    def error(oscillator):  # with all records of more than four clicks as errors
        null, rival = (qht.log_likelihood(x, every_record) for x in displaced(oscillator))
        return 1 - jnp.exp(jnp.maximum(null, rival)).sum() / 2

    found = complex(qht.optimise(error, 0.6 + 0j).parameters)
    assert np.angle(found) == pytest.approx(0.9, abs=1e-3)
    assert displaced_error(found) == pytest.approx(BEST_DISPLACED, rel=1e-2)


@pytest.mark.thorough
def test_the_sampled_error_finds_the_best_complex_local_oscillator():
    run = {"key": KEY, "dt": 1, "duration": 1, "solver": qht.Splitting(max_counts=20)}
    best = qht.design_measurement(displaced, 0.6 + 0j, trajectories=4000, **run)
    assert displaced_error(best.parameters) == pytest.approx(BEST_DISPLACED, rel=1e-3)
    assert abs(best.value.value - displaced_error(best.parameters)) < 4 * best.value.standard_error


def mirror(x):
    position = x["strength"] ** 0.5 * np.array([1.0, 0.0])
    probe = qht.Homodyne(position, efficiency=0.8, phase=x["phase"])
    free = qht.GaussianModel.from_quantum(hamiltonian=np.eye(2), detectors=[probe])
    return free, free.attach(dynamics=-0.5, process_noise=1, force=[[0], [1]])


def spectral_rate(strength, phase):
    """The Chernoff rate of `mirror`, from the spectra of its current under both hypotheses."""
    angles = (np.arange(2000) + 0.5) * np.pi / 4000
    squares, widths = np.tan(angles) ** 2, np.pi / 4000 / np.cos(angles) ** 2
    gain = 2 * (0.8 * strength) ** 0.5 * np.cos(phase) / (1 - squares)
    null = 1 + gain**2 * strength + 2 * gain * (0.8 * strength) ** 0.5 * np.sin(phase)
    ratio = 1 + gain**2 / (0.25 + squares) / null
    s = np.linspace(0.3, 0.8, 101)[:, None]
    return ((np.log(s + (1 - s) * ratio) - (1 - s) * np.log(ratio)) @ widths).max() / (2 * np.pi)


@pytest.mark.thorough
def test_the_rate_survives_a_last_span_that_rounding_spoils():
    point = {"strength": 0.7859923147953153, "phase": -1.000550921337625}
    rate = qht.chernoff(*mirror(point), duration=20).rate
    assert float(rate) == pytest.approx(spectral_rate(*point.values()), rel=1e-4)


@pytest.mark.thorough
def test_the_exact_rate_climbs_to_the_optimum_of_the_spectra():
    start, bounds = {"strength": 2.0, "phase": 0.0}, {"strength": (0.01, 5)}
    best = qht.design_measurement(
        mirror, start, duration=20, objective="chernoff_rate", bounds=bounds
    )
    scan = scipy.optimize.brute(lambda x: -spectral_rate(*x), [(0.1, 3), (-1.5, 1.5)], Ns=9)
    found = best.parameters["strength"], best.parameters["phase"]
    np.testing.assert_allclose(found, scan, atol=0.01)
    assert best.value.value == pytest.approx(spectral_rate(*scan), rel=1e-4)


@pytest.mark.thorough
def test_the_exact_error_is_least_for_the_phase_that_a_displacement_has():
    def cavity(phase):
        detector = qht.Homodyne(np.array([1, 1j]) / 2**0.5, phase=phase)
        parts = {"hamiltonian": np.zeros((2, 2)), "detectors": [detector]}
        means = np.zeros(2), 18 * np.array([np.cos(0.4), np.sin(0.4)])
        return [qht.GaussianModel.from_quantum(initial_mean=x, **parts) for x in means]

    best = qht.design_measurement(cavity, -0.1, duration=3, steps=60)
    assert best.parameters == pytest.approx(-0.4, abs=2e-3)
    exact = scipy.stats.norm.sf(18 * (-np.expm1(-3) / 2) ** 0.5)
    assert best.value.value == pytest.approx(exact, rel=1e-3, abs=0)


@pytest.mark.thorough
def test_ascent_on_a_sampled_exponent_finds_what_a_scan_finds():
    def atoms(phase):
        detectors = [qht.Homodyne(sigma_minus, phase=phase)]
        hamiltonians = (sigma_x / 2 + detuning / 2 * sigma_z for detuning in (0, 2))
        return [
            qht.QuantumModel(hamiltonian=x, initial=ground, detectors=detectors)
            for x in hamiltonians
        ]

    run, phases = {"dt": 0.05, "duration": 4}, np.linspace(0, np.pi, 16, endpoint=False)
    scan = [qht.chernoff(*atoms(x), key=KEY, trajectories=20_000, **run) for x in phases]
    peak = int(np.argmax([each.exponent for each in scan]))
    best = qht.design_measurement(
        atoms,
        1.5,
        objective="chernoff_exponent",
        key=jax.random.key(1),
        trajectories=625,
        steps=100,
        **run,
    )
    assert abs(np.sin(best.parameters - phases[peak])) < np.pi / 16
    error = np.hypot(best.value.standard_error, scan[peak].exponent_error)
    assert best.value.value > scan[peak].exponent - 4 * error > best.history[0] + 8 * error


@pytest.mark.thorough
def test_the_notebook_learns_dolinars_receiver_to_two_percent(float32):
    pytest.importorskip("matplotlib.pyplot").switch_backend("agg")
    path = Path(__file__).parents[2] / "notebooks/adaptive_receiver.ipynb"
    cells, found = json.loads(path.read_text("utf-8"))["cells"], {}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec("\n".join("".join(x["source"]) for x in cells if x["cell_type"] == "code"), found)
    value = found["best"].value
    assert 0.1289639 < found["exact"] < 1.02 * 0.1289639
    assert (
        0.1289639 - 4 * value.standard_error
        < value.value
        < found["exact"] + 4 * value.standard_error
    )


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (displaced, {"objective": "miss"}, "use `qht.optimise`"),
        (displaced, {"objective": "chernoff_rate", "sampler": "tilted"}, "apply only to"),
        (displaced, {}, "needs all of `key`, `dt` and `trajectories`"),
        (displaced, {"key": KEY, "dt": 1, "final_trajectories": 0}, "`final_trajectories`"),
        (lambda x: displaced(x)[0], {}, r"\(h0, h1\)"),
    ],
)
def test_bad_options_are_refused(build, options, message):
    with pytest.raises(ValueError, match=message):
        qht.design_measurement(build, 0.5j, duration=1, **options)
