"""Models behind a real detector, against spectra, sums over paths and exact Gaussian twins."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats

import qhtjax as qht
from qhtjax.operators import sigma_minus, sigma_plus, sigma_x, sigma_z
from tests.support import KEY, PLUS, approx, assert_mean, assert_states, atom

DETECTOR = {"bandwidths": 2.0, "white_noise": 0.1, "coloured_noise": 1.0, "noise_bandwidths": 0.3}
TWO_POLES = DETECTOR | {"bandwidths": [2.0, 5.0], "gain": -1.5}
NO_POLES = {"gain": 0.7, "white_noise": 0.2, "coloured_noise": 3.0, "noise_bandwidths": 0.5}
DT, BINS = 0.05, 128
thorough = pytest.mark.thorough


def telegraph(size=2.0, up=0.5, down=0.3, initial=(0.5, 0.5)):
    rates = jnp.array([[0.0, up], [down, 0.0]])
    return qht.MarkovModel(rates=rates, initial=initial, signals=jnp.array([-size, size]))


def quantum_telegraph(size):
    jumps = [0.5**0.5 * sigma_minus, 0.3**0.5 * sigma_plus]
    detectors = [qht.Homodyne(-size / 2 * sigma_z)]
    return qht.QuantumModel(initial=np.eye(2) / 2, detectors=detectors, dissipators=jumps)


def wandering(unit=1.0):
    """A signal of mean 1 and covariance `exp(-|t|/2)`, in a `unit` of time."""
    return qht.GaussianModel(
        dynamics=-0.5 / unit,
        process_noise=1 / unit,
        observation=unit**-0.5,
        offset=unit**-0.5,
        initial_mean=0.0,
        initial_covariance=1.0,
    )


def cavities(levels, detector=qht.Homodyne, force=0.2):
    """A driven, squeezed mode: exactly, and on so many levels."""
    a = np.diag(np.sqrt(np.arange(1, levels)), 1)
    q, p = (a + a.T) / 2**0.5, (a - a.T) / 2**0.5 / 1j
    hamiltonian = 0.15 * (q @ q + p @ p) + 0.05 * (q @ p + p @ q)
    exact = qht.GaussianModel.from_quantum(
        hamiltonian=np.array([[0.3, 0.1], [0.1, 0.3]]),
        force=(lambda t: force(t) * jnp.array([0.0, 1])) if callable(force) else [0, force],
        detectors=[detector(np.array([1, 1j]) / 2**0.5)],
    )
    pushed = qht.Modulated(force, -p) if callable(force) else -force * p
    ladder = qht.QuantumModel(
        hamiltonian=pushed + hamiltonian, initial=np.eye(levels)[0], detectors=[detector(a)]
    )
    return exact, ladder, q


def draw(model, trajectories=8, dt=DT, bins=BINS):
    return qht.simulate(model, key=KEY, dt=dt, duration=bins * dt, trajectories=trajectories).record


def response(detector, frequencies):
    poles = np.atleast_1d(detector.get("bandwidths", ()))[:, None]
    return detector.get("gain", 1) * np.prod(1 / (1 + 1j * frequencies[None] / poles), 0)


def bin_covariance(detector, dt, bins, signal=lambda frequencies: 0):
    """Of the increments, from the spectrum that the docstring states."""
    frequencies = 2 * np.pi * np.fft.fftfreq(2**17, dt / 128)
    spectrum = abs(response(detector, frequencies)) ** 2 * (1 + signal(frequencies))
    spectrum += detector["coloured_noise"] / (1 + (frequencies / detector["noise_bandwidths"]) ** 2)
    floor = 0 if "bandwidths" in detector else detector["gain"] ** 2
    binned = (spectrum - floor) * np.sinc(frequencies * dt / 2 / np.pi) ** 2
    lags = np.fft.ifft(binned).real[: 128 * bins : 128] * 128 * dt
    return scipy.linalg.toeplitz(lags) + (floor + detector["white_noise"]) * dt * np.eye(bins)


def gaussian_log_likelihood(increments, mean, covariance, dt):
    white = scipy.stats.norm(0, dt**0.5).logpdf(increments).sum(-1)
    return scipy.stats.multivariate_normal(cov=covariance).logpdf(increments - mean) - white


@pytest.mark.parametrize("detector", [TWO_POLES, pytest.param(NO_POLES, marks=thorough)])
def test_gaussian_and_steady_signals_have_the_stated_spectrum_on_coarse_bins(detector):
    dt, bins, gain = 0.5, 5, detector["gain"]
    increments = np.random.default_rng(0).normal(size=(8, bins))
    record = qht.Record(dt=dt, increments=increments[..., None])

    level = qht.MarkovModel(rates=[[0]], initial=[1], signals=[3.0])
    found = qht.log_likelihood(qht.DetectedModel(level, settled=True, **detector), record)
    covariance = bin_covariance(detector, dt, bins)
    expected = gaussian_log_likelihood(increments, 3 * gain * dt, covariance, dt)
    np.testing.assert_allclose(found, expected, rtol=1e-5)

    # A long gap makes the signal steady, as its spectrum has it.
    padded = np.pad(increments, ((0, 0), (59, 0)), constant_values=np.nan)[..., None]
    record = qht.Record(dt=dt, increments=padded, gaps="nan")
    found = qht.log_likelihood(qht.DetectedModel(wandering(), **detector), record)
    covariance = bin_covariance(detector, dt, bins, lambda w: 1 / (w**2 + 0.25))
    expected = gaussian_log_likelihood(increments, gain * dt, covariance, dt)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def sum_over_paths(size, increments, dt, parts, up=0.5, down=0.3):
    """ln L of `telegraph` behind `DETECTOR`, over every path on `parts` slices of each bin."""
    bins, pole, step = increments.shape[-1], DETECTOR["bandwidths"], dt / parts
    paths = np.array(list(itertools.product((0, 1), repeat=bins * parts + 1)))
    chances = scipy.linalg.expm(step * np.array([[-up, up], [down, -down]]))
    logs = np.log(chances[paths[:, :-1], paths[:, 1:]]).sum(1) + np.log(0.5)
    since = np.maximum(dt * np.arange(bins + 1) - step * np.arange(bins * parts + 1)[:, None], 0)
    pulses = -np.diff(np.diff(since + np.expm1(-pole * since) / pole, axis=1), axis=0)
    means = size * (paths[:, :-1] + paths[:, 1:] - 1) @ pulses
    covariance = bin_covariance(DETECTOR, dt, bins)
    each = [gaussian_log_likelihood(x, means, covariance, dt) + logs for x in increments]
    return scipy.special.logsumexp(each, 1)


@pytest.mark.parametrize("order", [1, pytest.param(12, marks=thorough)])
def test_a_chain_converges_to_the_sum_over_its_paths(order):
    """What a high order leaves comes from jumps inside a bin, so it falls with `dt`."""
    model = qht.DetectedModel(telegraph(3.0), order=order, **DETECTOR)
    for dt, bound in [(0.15, 0.03 if order == 1 else 0.005), (0.05, 3e-3 if order == 1 else 2e-5)]:
        noise = np.random.default_rng(1).multivariate_normal(
            np.zeros(5), bin_covariance(DETECTOR, dt, 5), 8
        )
        increments = noise + 3 * dt * -np.expm1(-2 * dt * np.arange(0.5, 5))[None]
        found = qht.log_likelihood(model, qht.Record(dt=dt, increments=increments[..., None]))
        two, three = (sum_over_paths(3.0, increments, dt, parts) for parts in (2, 3))
        np.testing.assert_allclose(found, (9 * three - 4 * two) / 5, atol=bound, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("levels", "bins"), [(6, 48), pytest.param(8, BINS, marks=thorough)])
def test_a_squeezed_cavity_agrees_with_its_exact_gaussian_twin(levels, bins):
    exact, ladder, q = cavities(levels)
    root = np.linalg.cholesky(bin_covariance(DETECTOR, DT, bins))
    record = qht.Record(dt=DT, increments=root @ np.random.default_rng(4).normal(size=(8, bins, 1)))
    expected = qht.filter(qht.DetectedModel(exact, **DETECTOR), record, observables=[[1.0, 0]])
    found = qht.filter(qht.DetectedModel(ladder, order=5, **DETECTOR), record, observables=[q])
    assert expected.states.covariance.shape == (8, bins + 1, 2, 2)
    assert_states(found.states, 1e-6)
    for name in ("running_log_likelihood", "expectations", "signals"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=2e-3)


@thorough
@pytest.mark.parametrize(
    "options", [{"detector": qht.Heterodyne}, {"force": lambda t: 0.3 * jnp.sin(t)}]
)
def test_twins_agree_for_two_currents_and_in_time(options):
    exact, ladder, _ = cavities(7, **options)
    poles = [[2.0], [0.7]][: exact.channels[0]]
    pair = [qht.DetectedModel(x, bandwidths=poles, white_noise=0.2) for x in (exact, ladder)]
    np.testing.assert_allclose(qht.log_likelihood_ratio(*pair, draw(pair[0])), 0, atol=2e-3)


@thorough
def test_twins_agree_for_a_diffusion_and_a_hybrid():
    def diffusion(**channels):
        return qht.DiffusionModel(
            drift=lambda x: -x / 2,
            diffusion=1.0,
            initial=lambda x: jnp.exp(-(x**2) / 2),
            grid=qht.Axis(-7, 7, 64),
            **channels,
        )

    detector = {"bandwidths": 2.0, "white_noise": 0.2}
    exact = qht.DetectedModel(wandering(), **detector)
    record, grid = (
        draw(exact),
        qht.DetectedModel(diffusion(observation=lambda x: x + 1), **detector),
    )
    np.testing.assert_allclose(qht.log_likelihood_ratio(exact, grid, record), 0, atol=0.01)

    hidden = qht.MarkovModel(rates=[[0, 0.5], [0.3, 0]], initial=[0.5, 0.5])
    systems = [
        qht.QuantumModel(initial=[1, 0], detectors=[qht.Homodyne(x * sigma_z)]) for x in (-0.5, 0.5)
    ]
    hybrid = qht.DetectedModel(qht.HybridModel(hidden=hidden, system=systems), **detector)
    chain = qht.DetectedModel(telegraph(1.0), order=8, **detector)
    np.testing.assert_allclose(qht.log_likelihood_ratio(chain, hybrid, record), 0, atol=3e-3)


@thorough
def test_the_two_filters_converge_to_each_other():
    def error(model, order):
        found = qht.log_likelihood(qht.DetectedModel(model, order=order, **DETECTOR), record)
        return np.sqrt(np.mean((found - expected) ** 2))

    finest = qht.DetectedModel(telegraph(1.5), order=11, **DETECTOR)
    record = draw(finest)
    expected = qht.log_likelihood(finest, record)
    assert 10 * error(telegraph(1.5), 9) < error(telegraph(1.5), 1) < 1e-3
    assert 3 * error(quantum_telegraph(1.5), 12) < error(quantum_telegraph(1.5), 4) < 0.02


@thorough
def test_white_noise_is_a_loss_of_efficiency():
    record, scale = draw(atom(2.0, 0.5)), 0.5**0.5
    for ideal, lossy in [
        (atom(2.0), atom(2.0, 0.5)),
        (telegraph(), telegraph(2 * scale)),
        (cavities(2)[0], cavities(2, lambda x: qht.Homodyne(x, efficiency=0.5))[0]),
    ]:
        noisy = qht.stream(qht.DetectedModel(ideal, gain=scale, white_noise=0.5), dt=DT)
        found = noisy.update(noisy.init(), record).log_likelihood
        np.testing.assert_allclose(found, qht.log_likelihood(lossy, record), atol=0.01)


@thorough
@pytest.mark.parametrize("model", [telegraph(), atom(2.0), quantum_telegraph(1.5), wandering()])
def test_likelihoods_are_normalised_and_draws_follow_them(model):
    options = {"bandwidths": 3.0, "white_noise": 0.2}
    own, rival = qht.DetectedModel(model, **options), qht.DetectedModel(model, gain=1.1, **options)
    record = draw(own, 20000, 0.2, 8)
    assert_mean(np.exp(qht.log_likelihood_ratio(own, rival, record)), 1)

    grid = np.linspace(-6, 6, 20000)
    last = np.asarray(record.increments[:1]).repeat(len(grid), 0)
    last[:, -1, 0] = grid * 0.2**0.5
    logs = qht.log_likelihood(own, qht.Record(dt=0.2, increments=last), throw=False)
    before = qht.log_likelihood(own, qht.Record(dt=0.2, increments=last[0, :-1]))
    density = np.nan_to_num(np.exp(logs - before)) * scipy.stats.norm.pdf(grid)
    assert np.trapezoid(density, grid) == approx(1, abs=1e-6)


@thorough
@pytest.mark.parametrize("model", [telegraph(), atom(2.0), wandering()])
def test_a_stream_equals_the_whole_and_a_gap_the_mean(model):
    detected = qht.DetectedModel(model, settled=True, order=3, **DETECTOR)
    record = draw(detected, bins=42)
    pieces = qht.stream(detected, dt=DT)
    state = pieces.init()
    for first in (0, 21):
        state = pieces.update(state, record.window(first, first + 21))
    whole = qht.filter(detected, record)
    np.testing.assert_allclose(state.log_likelihood, whole.log_likelihood, rtol=1e-10)
    jax.tree.map(
        lambda *x: np.testing.assert_allclose(*x, atol=1e-10), state.state, whole.final_state
    )

    grid = np.linspace(-4, 4, 200)
    filled = np.asarray(record.increments[:1]).repeat(len(grid), 0)
    filled[:, 20, 0] = grid * DT**0.5
    logs = qht.log_likelihood(detected, qht.Record(dt=DT, increments=filled), throw=False)
    mean = np.trapezoid(np.nan_to_num(np.exp(logs)) * scipy.stats.norm.pdf(grid), grid)
    holed = qht.Record(dt=DT, increments=filled[0], gaps=np.arange(42) == 20)
    assert qht.log_likelihood(detected, holed) == approx(np.log(mean), abs=1e-3)


@thorough
@pytest.mark.parametrize("kind", ["chain", "atom", "gaussian"])
def test_derivatives_match_differences(kind):
    def log_likelihood(x):
        gaussian = qht.GaussianModel(
            dynamics=-x[0], process_noise=1, observation=1, initial_mean=0, initial_covariance=1
        )
        ideal = {"chain": telegraph(up=x[0]), "atom": atom(x[0]), "gaussian": gaussian}[kind]
        names = "bandwidths", "gain", "white_noise", "coloured_noise", "noise_bandwidths"
        model = qht.DetectedModel(ideal, order=3, **dict(zip(names, x[1:], strict=True)))
        return qht.log_likelihood(model, record, solver=solver).sum()

    solver, point = qht.Splitting(substeps=1), np.array([0.5, 2.0, 1.1, 0.0, 1.0, 0.3])
    record = draw(qht.DetectedModel(telegraph(1.0), **DETECTOR | {"white_noise": 0}), bins=32)
    steps = 1e-8 * np.eye(6)
    expected = [(log_likelihood(point + x) - log_likelihood(point)) / 1e-8 for x in steps]
    np.testing.assert_allclose(jax.jit(jax.grad(log_likelihood))(point), expected, rtol=2e-3)


@thorough
def test_a_rate_of_zero_has_its_derivative():
    def log_likelihood(up):
        model = qht.DetectedModel(telegraph(1.0, up, 0.0, (1.0, 0.0)), **DETECTOR)
        return qht.log_likelihood(model, record).sum()

    record = draw(qht.DetectedModel(telegraph(1.0, 0.0, 0.0, (1.0, 0.0)), **DETECTOR))
    expected = (log_likelihood(1e-7) - log_likelihood(0.0)) / 1e-7
    assert jax.grad(log_likelihood)(0.0) == approx(expected, rel=1e-3)


@thorough
@pytest.mark.parametrize("kind", ["chain", "atom", "gaussian"])
@pytest.mark.parametrize("detector", [DETECTOR, {"bandwidths": [1.0, 2.0]}])
def test_float32_at_rates_of_1e9_agrees_with_float64(kind, detector):
    def build(unit):
        spin = qht.QuantumModel(
            hamiltonian=sigma_x / unit,
            initial=PLUS,
            detectors=[qht.Homodyne(sigma_z / unit**0.5 / 2)],
        )
        chain = telegraph(2 / unit**0.5, 0.5 / unit, 0.3 / unit)
        ideal = {"chain": chain, "atom": spin, "gaussian": wandering(unit)}[kind]
        scaled = {k: np.divide(x, unit) if "bandwidths" in k else x for k, x in detector.items()}
        return qht.DetectedModel(ideal, settled=True, **scaled)

    record = draw(build(1.0), dt=0.02, bins=1024)
    expected, increments = qht.log_likelihood(build(1.0), record), np.asarray(record.increments)
    with jax.enable_x64(False):
        found = qht.log_likelihood(
            build(1e-9), qht.Record(dt=2e-11, increments=increments * 1e-9**0.5)
        )
    np.testing.assert_allclose(np.asarray(found), expected, atol=0.05)


@thorough
def test_a_strong_qubit_keeps_its_accuracy_in_float32(float32):
    detector = {"bandwidths": 1.0, "white_noise": 0.3}
    chain = qht.DetectedModel(telegraph(2.5), order=9, **detector)
    qubit = qht.DetectedModel(quantum_telegraph(2.5), **detector)
    ratios = qht.log_likelihood_ratio(chain, qubit, draw(chain, dt=0.02, bins=400))
    np.testing.assert_allclose(ratios, 0, atol=0.02)


@thorough
def test_errors_of_two_levels_are_those_of_the_matched_filter():
    pair = [
        qht.DetectedModel(
            qht.MarkovModel(rates=[[0]], initial=[1], signals=[x]), settled=True, **DETECTOR
        )
        for x in (0.0, 2.0)
    ]
    apart = np.full(16, 2 * 0.25)
    distance = np.sqrt(apart @ np.linalg.solve(bin_covariance(DETECTOR, 0.25, 16), apart))
    for sampler in ("direct", "tilted"):
        options = {"dt": 0.25, "duration": 4, "trajectories": 20000, "sampler": sampler}
        error = qht.error_probabilities(*pair, key=KEY, **options).bayes_error
        assert abs(error.value - scipy.stats.norm.sf(distance / 2)) < 4 * error.standard_error


@thorough
def test_detectors_mix_and_map():
    def build(bandwidth):
        return qht.DetectedModel(telegraph(), **DETECTOR | {"bandwidths": bandwidth})

    record, bandwidths = draw(build(2.0), bins=32), np.array([1.8, 2.0])

    def likelihood(bandwidth):
        return qht.log_likelihood(build(bandwidth), record)

    # A traced model has more spans than a concrete one, so each is compared with its like.
    traced = [jax.jit(likelihood)(x) for x in bandwidths]
    np.testing.assert_allclose(jax.vmap(likelihood)(bandwidths), traced)
    each = list(map(likelihood, bandwidths))
    mixed = qht.log_likelihood(qht.MixtureModel.over(build, bandwidths), record)
    np.testing.assert_allclose(mixed, scipy.special.logsumexp(each, 0) - np.log(2))
    with pytest.raises(ValueError, match="only runs forwards"):
        qht.smooth(build(2.0), record)


@thorough
def test_the_error_has_the_derivative_of_the_matched_filter():
    def exact(bandwidth):
        covariance = bin_covariance(DETECTOR | {"bandwidths": bandwidth}, 0.25, 8)
        edges = 0.25 * np.arange(9)
        apart = 2 * np.diff(edges + np.expm1(-bandwidth * edges) / bandwidth)
        return scipy.stats.norm.sf(np.sqrt(apart @ np.linalg.solve(covariance, apart)) / 2)

    def sampled(bandwidth):
        levels = (qht.MarkovModel(rates=[[0]], initial=[1], signals=[x]) for x in (0.0, 2.0))
        pair = (qht.DetectedModel(x, **DETECTOR | {"bandwidths": bandwidth}) for x in levels)
        found = qht.error_probabilities(*pair, key=KEY, dt=0.25, duration=2, trajectories=100_000)
        return found.bayes_error.value

    # The sampled derivative has a standard error of about 0.002.
    assert jax.grad(sampled)(1.0) == approx((exact(1.01) - exact(0.99)) / 0.02, abs=0.008)


@thorough
def test_a_reference_record_gives_the_detector():
    silent = qht.MarkovModel(rates=[[0]], initial=[1], signals=[0])
    root = np.linalg.cholesky(bin_covariance(DETECTOR, 0.1, 256))
    noise = np.random.default_rng(2).normal(size=(800, 256)) @ root.T
    reference = qht.Record(dt=0.1, increments=noise[..., None])
    start = {name: 1.5 * value for name, value in DETECTOR.items()}
    found = qht.fit(lambda p: qht.DetectedModel(silent, **p), start, reference, bounds="positive")
    for name, value in DETECTOR.items():
        assert abs(found.parameters[name] - value) < 4 * found.standard_errors[name] < value


@thorough
def test_what_the_filters_cannot_follow_is_refused():
    strong = draw(qht.DetectedModel(telegraph(6.0), **DETECTOR), dt=0.01, bins=1024)
    coarse = qht.Record(dt=1.0, increments=np.zeros((8, BINS, 1)))
    pinned = qht.QuantumModel(initial=PLUS, detectors=[qht.Homodyne(sigma_z)])
    cut = qht.MarkovModel(rates=[[0, 1], [1, 0]], initial=[1, 0], signals=[0, 1], cutoff=[1])
    for model, record, message in [
        (quantum_telegraph(6.0), strong, "remembers more"),
        (pinned, coarse, "within one bin"),
        (telegraph(20.0), coarse, "within one bin"),
        (cavities(6, force=2.0)[1], strong, "truncated oscillator"),
        (cut, strong, "cutoff"),
    ]:
        with pytest.raises(ValueError, match=message):
            qht.log_likelihood(qht.DetectedModel(model, **DETECTOR), record)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bandwidths": 0}, "must be positive"),
        ({"bandwidths": np.inf}, "all finite"),
        ({"bandwidths": 1j}, "must be real"),
        ({"bandwidths": [[1], [2]]}, "each of the 1 current"),
        ({"bandwidths": np.ones(33)}, "at most 32 poles"),
        ({"white_noise": -1}, "at least 0"),
        ({"gain": 0}, "needs some noise"),
        ({"coloured_noise": 1}, "one of `noise_bandwidths` for each"),
        ({"order": 14}, "lower `order`"),
        ({"model": atom(1.0), "bandwidths": [1, 2, 3], "order": 20}, "512 moments"),
        ({"model": atom(1.0, detector=qht.Counter)}, "currents and nothing else"),
        ({"model": qht.MixtureModel([atom(1.0)])}, "Wrap each"),
        ({"model": cavities(40)[1]}, "32 levels"),
        ({"model": "atom"}, "Expected a model"),
    ],
)
def test_bad_input_names_its_fix(options, message):
    with pytest.raises(ValueError, match=message):
        qht.DetectedModel(**{"model": telegraph()} | options)
