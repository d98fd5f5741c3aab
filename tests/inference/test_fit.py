import itertools
import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import qhtjax as qht
from qhtjax.inference.fitting.box import Box
from qhtjax.operators import ground, sigma_minus, sigma_x
from tests.support import EMITTER, KEY, atom, needs_emitter

CLICKS = qht.Record(dt=1e-6, counts=[3, 5, 4, 4])  # 4 ± 1 a microsecond
SAMPLES = np.random.default_rng(0).normal(size=(64, 2))


def source(rate):
    return qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[rate])


def steady(signals):
    return qht.MarkovModel(rates=[[0]], initial=[1], signals=[signals])


def fit(*arguments, **options):
    return qht.fit(*arguments, progress=False, **options)


def assert_fit(result, values, errors):
    """Within 1% of a standard error, and errors within 1%."""
    assert result.converged
    np.testing.assert_array_less(abs(result.values - values), 0.01 * np.array(errors))
    np.testing.assert_allclose(np.sqrt(result.covariance.diagonal()), errors, rtol=0.01)


@pytest.mark.parametrize(("unit", "start"), [(1, 1000), (1, 1e8), (1e-15, 1e-9), (1e6, 1e12)])
def test_a_rate_needs_no_scaling_under_the_default_precision(unit, start, float32):
    result = fit(source, start, qht.Record(dt=CLICKS.dt / unit, counts=CLICKS.counts))
    assert_fit(result, 4e6 * unit, [1e6 * unit])
    assert result.log_likelihood == pytest.approx(scipy.stats.poisson(4).logpmf([3, 5, 4, 4]).sum())
    assert not result.notes and not jax.enable_x64.value


def test_a_model_of_float32_arrays_is_fitted_in_float64(float32):
    operator, state = jnp.ones((1, 1)) * 4e3, jnp.ones(1)

    def build(efficiency):
        counter = qht.Counter(operator, efficiency=efficiency)
        return qht.QuantumModel(initial=state, detectors=[counter])

    result = fit(build, jnp.array(1.0), CLICKS)  # which starts on the bound that it is not told of
    assert_fit(result, 0.25, [1 / 16])
    assert isinstance(result.parameters, jax.Array) and result.model.dtype == np.float32


def test_a_complex_parameter_in_a_module_starts_at_zero():
    class Field(eqx.Module):
        amplitude: complex
        label: int

    record = qht.Record(dt=1e-9, increments=SAMPLES * 1e-9**0.5)
    result = fit(lambda p: steady([p.amplitude.real, p.amplitude.imag]), Field(0j, 7), record)
    error = record.duration**-0.5
    assert_fit(result, record.increments.sum(0) / record.duration, [error] * 2)
    assert result.names == ("amplitude.real", "amplitude.imag") and result.parameters.label == 7
    assert result.standard_errors.amplitude == pytest.approx(error * (1 + 1j), rel=0.01)


def test_a_calibration_is_fitted_with_its_jacobian():
    volts = 3 + [1e-3, 2e-3] * SAMPLES
    start = {"noise": np.full(2, 1e-9), "offset": np.array([3, 3])}
    result = fit(
        lambda p: (steady([0, 0]), qht.Calibration(**p)), start, {"dt": 1e-6, "samples": volts}
    )
    noise, bins = volts.var(0) * 1e-6, len(volts)
    errors = [*noise * (2 / bins) ** 0.5, *volts.std(0) / bins**0.5]
    assert_fit(result, [*noise, *volts.mean(0)], errors)
    exact = scipy.stats.norm(volts.mean(0), volts.std(0)).logpdf(volts).sum()
    assert result.log_likelihood == pytest.approx(exact)


def test_strong_correlation_is_measured_and_not_taken_for_a_ridge():
    record, mixing = qht.Record(dt=1, increments=SAMPLES), np.array([[1, 1], [1, 1.01]])
    result = fit(lambda p: steady(mixing @ p), np.zeros(2), record)
    exact = np.linalg.inv(mixing.T @ mixing) / len(SAMPLES)
    assert_fit(result, np.linalg.solve(mixing, SAMPLES.mean(0)), np.sqrt(exact.diagonal()))
    np.testing.assert_allclose(result.covariance, exact, rtol=0.01)


@pytest.mark.slow
def test_a_list_holds_any_lengths_bin_widths_and_time_tags():
    short = [qht.Record(dt=1e-6, counts=[2] * bins) for bins in (2, 3, 4)]
    tags = qht.TimeTags(times=[1e-6, 2e-6], channels=0, duration=3e-6)
    result = fit(source, 1e6, [*short, qht.Record(dt=2e-6, counts=CLICKS.counts), tags])
    assert_fit(result, 36 / 20e-6, [6 / 20e-6])


def test_each_record_may_have_a_model_of_its_own():
    result = fit(lambda rate: [source(rate), source(3 * rate)], 1e6, [CLICKS, CLICKS])
    assert_fit(result, 2e6, [32**0.5 / 16e-6])


def test_a_bound_is_reached_exactly_and_reported():
    result = fit(lambda p: source(p["rate"]), {"rate": 1e6}, CLICKS, bounds={"rate": (0, 3e6)})
    assert result.parameters["rate"] == 3e6 and result.on_bound == ("rate",)
    error = result.standard_errors["rate"]
    assert 16 * np.log(1 - error / 3e6) + 4e-6 * error == pytest.approx(-0.5, rel=1e-3)
    assert "`rate` lies on its bound of 3e+06" in str(result)


def test_equal_bounds_hold_one_entry_of_an_array():
    bounds = {"rates": "positive", "rates[1]": (1e6, 1e6)}
    result = fit(
        lambda p: source(p["rates"].sum()), {"rates": np.array([0, 1e6])}, CLICKS, bounds=bounds
    )
    np.testing.assert_allclose(result.values, [3e6, 1e6], rtol=1e-3)
    np.testing.assert_allclose(result.standard_errors["rates"], [1e6, 0], rtol=0.01)


TWO = qht.Record(dt=1, increments=[1.0, 2, 3, 2])  # a signal of 2 ± ½


def test_a_part_lifts_the_bound_of_its_whole():
    bounds = {"x": "unit", "x[0]": "positive", "x[1]": (0, 0)}
    result = fit(lambda p: steady([p["x"].sum()]), {"x": np.array([0.5, 0])}, TWO, bounds=bounds)
    assert result.parameters["x"][0] == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize("bounds", [(-1e20, 1e20), (None, 1e20), (-1e20, 3), (-1e20, None)])
def test_a_distant_bound_costs_no_precision(bounds):
    assert_fit(fit(lambda x: steady([x]), 1.0, TWO, bounds=bounds), 2, [0.5])


def test_a_box_s_coordinates_give_back_its_values_and_their_slopes():
    rng, ends = np.random.default_rng(0), [-np.inf, -7.0, -0.3, 0.0, 0.1, 5.0, np.inf]
    low, high = np.array(list(itertools.combinations(ends, 2))).T
    box, (first, last) = Box(low, high), np.clip([low, high], -9, 9)
    for values in first, last, rng.uniform(first, last):
        point, on_bound = box.point(values), (values == low) | (values == high)
        np.testing.assert_allclose(box.values(point), values, rtol=1e-12)
        assert (box.values(point) == values)[on_bound].all()
        np.testing.assert_array_equal(point == box.nearest_bound(point), on_bound)
        slopes = (box.values(point + 1e-6) - box.values(point - 1e-6)) / 2e-6
        np.testing.assert_allclose(box.slopes(point), slopes, atol=1e-7)


@pytest.mark.parametrize("beyond", [0, 1])
def test_the_error_on_a_bound_is_where_the_profile_falls_by_a_half(beyond):
    """With the second free, ln L is -2(a - 2)², whatever the slope at the bound."""
    record = qht.Record(dt=1, increments=np.repeat(TWO.increments, 2, 1))
    bounds = {"0": (2 + beyond, None)}
    result = fit(lambda p: steady([p[0], 3 * p[0] + p[1]]), [4.0, 0.0], record, bounds=bounds)
    assert result.on_bound == ("0",)
    assert result.standard_errors[0] == pytest.approx(np.hypot(beyond, 0.5) - beyond, rel=0.01)


def test_a_part_overrules_its_whole_and_float32_may_start_on_a_bound():
    start, bounds = {"x": np.float32([0.1, 1])}, {"x[0]": (0.1, 0.1), "x": (-9, 9)}
    result = fit(lambda p: steady([p["x"].sum()]), start, TWO, bounds=bounds)
    assert result.values == pytest.approx([0.1, 1.9], abs=5e-3) and result.covariance[0, 0] == 0


def test_a_pair_for_each_entry_is_not_taken_for_lows_and_highs():
    with pytest.raises(ValueError, match="list of pairs"):
        fit(steady, np.array([0.5, 3]), TWO, bounds=[(0, 1), (2, 5)])


def test_information_in_clicks_that_no_record_shows_is_refused():
    with pytest.raises(ValueError, match="more `trajectories`"):
        qht.fisher_information(source, 1e-5, key=KEY, dt=0.25, duration=1, trajectories=100)


def test_the_search_leaves_a_start_that_symmetry_makes_flat():
    result = fit(lambda field: source(1e6 + field**2), 0, CLICKS)
    assert abs(result.parameters) == pytest.approx(3e6**0.5, rel=1e-3)


@pytest.mark.parametrize("combine", [np.multiply, np.add])
def test_parameters_that_cannot_be_told_apart_are_named(combine):
    start = {"a": 2.0, "b": 1e-3, "c": 0.5, "unused": 1.0}
    record = qht.Record(dt=1, increments=SAMPLES + 1)
    result = fit(lambda p: steady([combine(p["a"], p["b"]), p["c"]]), start, record)
    assert result.converged and result.undetermined == (("a", "b"), ("unused",))
    errors = dict.fromkeys(start, np.inf) | {"c": pytest.approx(1 / 8, rel=0.01)}
    assert result.standard_errors == errors
    assert "moving `a` by" in result.notes[0] and "not depend on `unused`" in result.notes[1]


def test_a_fit_that_has_not_converged_raises_or_says_so():
    with pytest.raises(ValueError, match="not converged.*`max_iterations`"):
        fit(source, 1.0, CLICKS, max_iterations=1)
    result = fit(lambda rate: source(rate if rate < 3e6 else -1), 2e6, CLICKS, throw=False)
    assert not result.converged and np.isnan(result.standard_errors)
    assert "reached refused values" in result.notes[0] and "at least 0" in result.notes[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": {}}, "one or more numbers"),
        ({"start": np.nan}, "finite"),
        ({"start": np.ones(1001)}, "limit"),
        ({"start": 0.0}, "forbids the record"),
        ({"start": -1.0}, "at least 0"),
        ({"record": []}, "`record` must be"),
        ({"record": np.ones(3)}, "`record` must be"),
        ({"record": {"dt": 1, "samples": [1.0]}}, "calibration"),
        ({"build": lambda rate: (source(rate), source(rate))}, "choose one"),
        ({"build": lambda rate: [source(rate)] * 2}, "list of 2"),
        ({"build": lambda rate: source(float(rate)), "autodiff": True}, "can trace"),
        ({"bounds": {"other": "unit"}}, "names `other`"),
        ({"bounds": "unit"}, "outside its bounds"),
        ({"bounds": "negative"}, "must be"),
        ({"bounds": (1e6, 1e6)}, "nothing to fit"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"build": source, "start": 1e6, "record": CLICKS} | change)


def test_reverse_mode_takes_many_counts_in_a_bin():
    result = fit(source, 1.0, qht.Record(dt=1, counts=[40, 60]), autodiff=True)
    assert_fit(result, 50, [5])


def pulsed(omega):
    drive = qht.Modulated(lambda time: omega * (1 + 0.1 * jnp.sin(time)), sigma_x / 2)
    detector = qht.Homodyne(sigma_minus, phase=np.pi / 2)
    return qht.QuantumModel(hamiltonian=drive, initial=ground, detectors=[detector])


@pytest.mark.thorough
@pytest.mark.parametrize("build", [lambda omega: atom(omega, phase=np.pi / 2), pulsed])
def test_the_solver_grows_when_the_search_needs_sub_steps(build, float32):
    sampling = {"key": KEY, "dt": 0.25, "duration": 1, "trajectories": 256}
    record = qht.simulate(build(4.0), **sampling).record
    with pytest.raises(ValueError, match="too coarse"):
        qht.log_likelihood(build(4.0), record, solver=qht.Splitting(substeps=1))
    qht.log_likelihood(build(1.8), record, solver=qht.Splitting(substeps=1))
    exact = fit(build, 4.0, record, solver=qht.ExactMap())
    result = fit(build, 1.8, record)
    assert abs(result.parameters - exact.parameters) < 0.5 * exact.standard_errors
    assert abs(exact.parameters - 4) < 3 * exact.standard_errors


@pytest.mark.thorough
def test_the_solver_is_refined_where_its_bias_would_exceed_the_error_bar():
    def build(omega):
        return atom(omega, phase=np.pi / 2)

    sampling = {"key": KEY, "dt": 0.25, "duration": 8, "trajectories": 16_384}
    record = qht.simulate(build(2.0), solver=qht.ExactMap(), **sampling).record
    exact, coarse, default = (
        fit(build, 2.0, record, solver=solver)
        for solver in (qht.ExactMap(), qht.Splitting(substeps=1), None)
    )
    print(exact, coarse, default, sep="\n")
    assert abs(coarse.parameters - exact.parameters) > 0.5 * exact.standard_errors
    assert abs(default.parameters - exact.parameters) < 0.3 * exact.standard_errors


@pytest.mark.slow
@needs_emitter
def test_the_measured_emitter_has_the_published_rates(float32):
    def build(rates):
        return qht.scenarios.blinking_emitter(dark_clicks=0, **rates)[1]

    record = qht.Record(dt=1e-6, counts=np.loadtxt(EMITTER, skiprows=1))
    result = fit(build, {"to_dark": 1e5, "to_bright": 1e5, "bright_clicks": 1e6}, record)
    published = {"to_dark": 0.2164e6, "to_bright": 0.0735e6, "bright_clicks": 1.521e6}
    assert result.parameters == pytest.approx(published, rel=7e-4)


@pytest.mark.thorough
@needs_emitter
def test_the_particle_notebook_finds_the_published_values(float32, monkeypatch):
    pytest.importorskip("matplotlib.pyplot").switch_backend("agg")
    notebook = json.loads((Path(__file__).parents[2] / "notebooks/particle.ipynb").read_bytes())
    monkeypatch.chdir(EMITTER.parents[1] / "particle")
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec("\n".join(cells), found := {})
    parameters = found["full"].parameters
    np.testing.assert_allclose(parameters["frequency"], [61_802, 149_831, 166_070], atol=150)
    assert parameters["linewidth"][0] == pytest.approx(1126, rel=0.2)
    assert found["decision"].log_likelihood_ratio > 100


@pytest.mark.parametrize("fits", [8, pytest.param(100, marks=pytest.mark.thorough)])
@pytest.mark.slow
def test_error_bars_cover_the_truth_at_their_stated_rate(fits):
    """Each count and the χ² lie within their 99.9% intervals."""

    def build(values):
        return atom(*values, phase=np.pi / 2)

    truth, scores = np.array([2.0, 0.6]), []
    sampling = {"key": KEY, "dt": 0.1, "duration": 6.4, "trajectories": 128}
    for k in range(fits):
        record = qht.simulate(build(truth), first_trajectory=128 * k, **sampling).record
        result = fit(build, truth, record)
        scores.append((result.parameters - truth) / result.standard_errors)
    for sigmas, rate in (1, 0.6827), (2, 0.9545):
        low, high = scipy.stats.binom(fits, rate).interval(0.999)
        covered = (np.abs(scores) < sigmas).sum(0)
        print(f"within {sigmas}σ: {covered / fits}")
        assert (low <= covered).all() and (covered <= high).all()
    low, high = scipy.stats.chi2(fits).interval(0.999)
    assert all(low < total < high for total in np.square(scores).sum(0))


SAMPLING = {"key": KEY, "dt": 0.25, "duration": 1, "trajectories": 5000, "progress": False}


def test_the_fisher_information_of_counts_and_its_error_bar():
    """At an efficiency of 1, where only one side exists, and in two chunks."""

    def build(p):
        if p["efficiency"] > 1:
            raise ValueError
        return source(1e-9 * p["flux"] * p["efficiency"])

    result = qht.fisher_information(build, {"efficiency": 1, "flux": 4e9}, **SAMPLING)
    exact = np.outer([4, 1e-9], [4, 1e-9]) / 4
    np.testing.assert_array_less(abs(result.value - exact), 4 * result.standard_error)
    np.testing.assert_allclose(result.standard_error, exact * (2.25 / 5000) ** 0.5, rtol=0.15)
    assert result.least_errors == {"efficiency": np.inf, "flux": np.inf}


def test_the_exact_fisher_information_of_a_gaussian_model():
    """A constant of variance v, seen with an offset c. The record's sum says all."""

    def build(p):
        given = {"offset": p["c"], "initial_mean": 0, "initial_covariance": p["v"]}
        return qht.GaussianModel(dynamics=0, process_noise=0, observation=1, **given)

    result = qht.fisher_information(build, {"c": 0, "v": 2e6}, duration=1e-6)
    variance = 2e6 + 1 / 1e-6
    assert result.least_errors == pytest.approx({"c": variance**0.5, "v": 2**0.5 * variance}, 1e-4)
    assert not result.standard_error.any()
    with pytest.raises(ValueError, match="`key` and `trajectories`"):
        qht.fisher_information(source, 1.0, duration=1)


def test_a_ripple_on_the_likelihood_is_not_taken_for_its_top():
    """Alone, the climb from 0.5 ends at 0.4987 ± 0.0017, which is 45 nats too low."""

    def weak(angle):
        turn, sizes = np.array([[0.8, 0.6], [-0.6, 0.8]]), np.array([np.cos(angle), np.sin(angle)])
        return qht.DiscreteModel(kraus=[turn * sizes, turn * sizes[::-1]], initial=[1, 0])

    record = qht.simulate(weak(0.4), key=jax.random.key(0), dt=1, duration=3000).record
    found = qht.fit(weak, 0.5, record)
    assert found.log_likelihood >= qht.log_likelihood(weak(0.4), record)
    assert abs(found.parameters - 0.4) < 0.04  # the width of the hill under the ripples


@pytest.mark.slow
def test_a_fit_leaves_the_users_arrays_usable_in_float32(float32):
    shares = np.array([1.0, 2.0])

    def source(rate):
        return qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[(rate * shares).sum()])

    qht.fit(source, 1.0, qht.Record(dt=1.0, counts=[3, 5, 4, 4]), autodiff=True, progress=False)
    for _ in range(2):
        assert (jax.numpy.float32(2) * shares).tolist() == [2, 4]
