import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from numpy.testing import assert_allclose

import qhtjax as qht
from qhtjax.operators import destroy, fock
from tests.support import KEY, approx, assert_mean, costly

LOWERING = np.array([1, 1j]) / 2**0.5


def random_gaussian(seed, n=3, k=2, **changes):
    rng = np.random.default_rng(seed)
    correlation, root, start = (
        rng.normal(size=(k, n)),
        rng.normal(size=(n, n)),
        rng.normal(size=(n, n)),
    )
    arguments = {
        "dynamics": rng.normal(size=(n, n)) / n**0.5 - np.eye(n),
        "process_noise": correlation.T @ correlation + root @ root.T,
        "observation": rng.normal(size=(k, n)),
        "noise_correlation": correlation,
        "drive": rng.normal(size=n),
        "offset": rng.normal(size=k),
        "initial_mean": rng.normal(size=n),
        "initial_covariance": start @ start.T,
    }
    return qht.GaussianModel(**arguments | changes)


def joint_law(model, dt, bins):
    """The mean and covariance of (final state, all increments), by Van Loan's exponential."""
    (k, n), system = model.observation.shape, model.system
    size = n + k * bins + 1
    mean = np.concatenate([model.initial_mean, np.zeros(k * bins), [1]])
    covariance = scipy.linalg.block_diag(model.initial_covariance, np.zeros((size - n,) * 2))
    for bin in range(bins):
        y, (rates, noise) = slice(n + k * bin, n + k * bin + k), np.zeros((2, size, size))
        rates[:n, :n], rates[y, :n] = system.dynamics, system.observation
        rates[:n, -1], rates[y, -1] = system.drive, system.offset
        noise[:n, :n], noise[y, y] = system.process_noise, np.eye(k)
        noise[y, :n], noise[:n, y] = system.noise_correlation, system.noise_correlation.T
        both = scipy.linalg.expm(dt * np.block([[rates, noise], [0 * rates, -rates.T]]))
        step = both[:size, :size]
        mean, covariance = step @ mean, (step @ covariance + both[:size, size:]) @ step.T
    return mean[:-1], covariance[:-1, :-1]


def oscillator(omega=1.0, quality=1e4, gain=1.0, size=1.0):
    """A thermal oscillator whose position has the spread `size`, and the velocity `size·omega`."""
    position, velocity, up = np.diag([1.0, 0]), np.diag([0, 1.0]), np.eye(2, k=1)
    return qht.GaussianModel(
        dynamics=up - omega**2 * up.T - omega / quality * velocity,
        process_noise=2 * size**2 * omega**3 / quality * velocity,
        observation=gain * omega**0.5 / size * position[:1],
        initial_mean=[0, 0],
        initial_covariance=size**2 * (position + omega**2 * velocity),
    )


@pytest.mark.parametrize("n, k, dt", [(3, 2, 1.0), (1, 1, 0.01), (10, 3, 0.4)])
def test_filter_is_exact_at_any_bin_width(n, k, dt):
    model = random_gaussian(0, n, k)
    increments = np.random.default_rng(1).normal(size=(5, k)) * dt**0.5
    result = qht.filter(model, qht.Record(dt=dt, increments=increments))
    mean, covariance = joint_law(model, dt, 5)
    surprise = increments.ravel() - mean[n:]
    expected = scipy.stats.multivariate_normal.logpdf(surprise, cov=covariance[n:, n:])
    expected -= scipy.stats.norm.logpdf(increments, scale=dt**0.5).sum()
    gain = np.linalg.solve(covariance[n:, n:], covariance[n:, :n]).T
    assert result.log_likelihood == approx(expected, abs=1e-9)
    assert_allclose(result.final_state.mean, mean[:n] + gain @ surprise, atol=1e-9)
    assert_allclose(
        result.states.covariance[-1], covariance[:n, :n] - gain @ covariance[n:, :n], atol=1e-9
    )
    assert_allclose(result.signals[0], model.observation @ model.initial_mean + model.offset)


def test_simulated_records_have_the_exact_law():
    model = random_gaussian(2)
    observables = [np.array([1.0, 0, 2]), np.diag([0.0, 1, 0])]
    result = qht.simulate(
        model, key=KEY, dt=0.7, duration=1.4, trajectories=40_000, observables=observables
    )
    mean, covariance = joint_law(model, 0.7, 2)
    surprises = np.asarray(result.record.increments).reshape(-1, 4) - mean[3:]
    assert_mean(surprises, 0)
    assert_mean(surprises[:, :, None] * surprises[:, None], covariance[3:, 3:])
    assert_mean(
        result.expectations[:, -1], [mean[0] + 2 * mean[2], covariance[1, 1] + mean[1] ** 2]
    )


@pytest.mark.slow
def test_time_dependent_matrices():
    """A still variable seen with the gain g(t) gives the signals x·∫g dt."""
    times, increments = 0.5 * np.arange(5), np.array([0.3, -0.8, 0.5, 1.1])
    areas = np.diff(np.sin(3 * times)) / 3
    law = scipy.stats.multivariate_normal(
        0.4 * areas + np.diff(times**2), 2 * np.outer(areas, areas) + 0.5 * np.eye(4)
    )
    expected = law.logpdf(increments) - scipy.stats.norm.logpdf(increments, scale=0.5**0.5).sum()
    still = {"dynamics": 0, "process_noise": 0, "initial_mean": 0.4, "initial_covariance": 2}
    functions = qht.GaussianModel(
        observation=lambda t: jnp.cos(3 * t), offset=lambda t: 2 * t, **still
    )
    arrays = qht.GaussianModel(
        observation=2 * areas[:, None, None], offset=2 * np.diff(times**2)[:, None], **still
    )
    record = qht.Record(dt=0.5, increments=increments)
    assert qht.log_likelihood(arrays, record) == approx(expected, abs=1e-12)
    assert qht.log_likelihood(functions, record) == approx(expected, abs=1e-4)
    with pytest.raises(ValueError, match="too coarse"):
        qht.log_likelihood(functions, record, solver=qht.Splitting(substeps=1))


def test_a_stiff_mode_and_si_units_in_float32(float32):
    record = qht.Record(dt=1.0, increments=[0.3, -1.2, 0.8, 2.0])
    stiff = qht.GaussianModel(
        dynamics=-1e4, process_noise=1e8, observation=1, initial_mean=0, initial_covariance=0
    )
    expected = (
        np.square(record.increments) / 4 - np.log(2) / 2
    ).sum()  # as white noise of variance 2
    assert qht.log_likelihood(stiff, record) == approx(expected, abs=1e-3)
    seconds = qht.Record(dt=1e-6, increments=record.increments * 1e-3)
    found = qht.log_likelihood(oscillator(1e6, size=1e-25), seconds)
    assert found == approx(qht.log_likelihood(oscillator(), record), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dt, traced", costly([(1.0, False), (0.01, False), (0.1, True)], 1))
def test_a_million_float32_bins_at_a_high_quality_factor(dt, traced):
    model = oscillator(gain=0.3)
    record = jax.device_get(qht.simulate(model, key=KEY, dt=dt, duration=1e6 * dt).record)
    expected = qht.log_likelihood(model, record)
    with jax.enable_x64(False):
        result = (eqx.filter_jit(qht.filter) if traced else qht.filter)(model, record)
    assert result.log_likelihood.dtype == np.float32
    assert np.linalg.eigvalsh(result.states.covariance).min() > 0
    assert float(result.log_likelihood) == approx(expected, rel=1e-4)


@pytest.mark.slow
def test_derivatives_of_the_likelihood():
    record = qht.simulate(oscillator(quality=5), key=KEY, dt=0.5, duration=20).record

    def function(omega):
        return qht.log_likelihood(oscillator(omega, quality=5), record)

    low, middle, high = (function(1 + step) for step in (-1e-4, 0, 1e-4))
    assert jax.grad(function)(1.0) == approx((high - low) / 2e-4, rel=1e-5)
    assert jax.hessian(function)(1.0) == approx((high - 2 * middle + low) / 1e-8, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("solver, stratonovich", [(diffrax.Euler(), False), (diffrax.Heun(), True)])
def test_kalman_bucy_terms_converge_to_the_default(solver, stratonovich):
    model, errors = random_gaussian(4, 2, 1), []
    fine = qht.simulate(model, key=KEY, dt=2**-11, duration=1, trajectories=32).record
    for record in (fine.rebin(16), fine):

        def solve(increments, dt=record.dt):
            path = jnp.cumulative_sum(increments, axis=0, include_initial=True)
            control = diffrax.LinearInterpolation(dt * jnp.arange(float(len(path))), path)
            terms = model.terms(control, stratonovich=stratonovich)
            return diffrax.diffeqsolve(terms, solver, 0.0, 1.0, dt, model.to_coordinates()).ys[0]

        found = model.from_coordinates(jax.vmap(solve)(record.increments))[1]
        errors.append(abs(found - qht.log_likelihood(model, record)).mean())
    assert_allclose(qht.log_likelihood(model, fine, solver=solver), found, atol=1e-9)
    assert errors[0] / errors[1] > (10 if stratonovich else 2.5)  # 16 for order 1, 4 for order ½


@pytest.mark.thorough
def test_a_fock_space_model_and_its_gaussian_twin_agree():
    a = destroy(16)
    q, p = (a + a.T) / 2**0.5, 1j * (a.T - a) / 2**0.5

    def twins(squeezing):
        def detectors(lowering, position):
            return [
                qht.Heterodyne(lowering, efficiency=0.7),
                qht.Homodyne(0.4 * position, efficiency=0.5, phase=0.3),
            ]

        gaussian = qht.GaussianModel.from_quantum(
            hamiltonian=[[1, squeezing], [squeezing, 1]],
            force=[0.5, 0],
            detectors=detectors(LOWERING, np.array([1.0, 0])),
            dissipators=[0.3 * LOWERING.conj()],
        )
        hamiltonian = a.T @ a + squeezing * (q @ p + p @ q) / 2 - 0.5 * q
        return gaussian, qht.QuantumModel(
            hamiltonian=hamiltonian,
            initial=fock(16, 0),
            detectors=detectors(a, q),
            dissipators=[0.3 * a.T],
        )

    (gaussian0, fock0), (gaussian1, fock1) = twins(0.0), twins(0.4)
    record = qht.simulate(gaussian1, key=KEY, dt=0.005, duration=2, trajectories=4).record
    expected = qht.log_likelihood_ratio(gaussian0, gaussian1, record)
    assert abs(expected).max() > 0.1
    assert_allclose(qht.log_likelihood_ratio(fock0, fock1, record), expected, atol=1e-3)
    assert_allclose(qht.log_likelihood_ratio(gaussian1, fock1, record), 0, atol=1e-3)


@pytest.mark.slow
def test_quantum_terms_that_depend_on_time():
    def build(force):
        detectors = [qht.Homodyne(LOWERING, efficiency=0.5)]
        return qht.GaussianModel.from_quantum(
            hamiltonian=np.eye(2), detectors=detectors, force=force
        )

    def function(size):
        return qht.log_likelihood(build(lambda t: size * jnp.array([1.0, 0])), record)

    record = qht.Record(dt=0.3, increments=[0.2, 0.9, -0.3])
    low, middle, high = (qht.log_likelihood(build([size, 0]), record) for size in (1, 2, 3))
    assert function(2.0) == approx(middle, abs=1e-10)
    assert jax.grad(function)(2.0) == approx((high - low) / 2, abs=1e-10)  # it is quadratic


def test_monte_carlo_against_another_kind_of_model():
    quantum = qht.QuantumModel(initial=[1.0], detectors=[qht.Homodyne([[0.25]])])
    gaussian = qht.GaussianModel(
        dynamics=0, process_noise=0, observation=1, initial_mean=1.5, initial_covariance=0
    )
    errors = qht.error_probabilities(
        quantum, gaussian, key=KEY, dt=0.1, duration=4, trajectories=50_000
    )
    for estimate in (errors.false_alarm, errors.miss):
        assert abs(estimate.value - scipy.stats.norm.sf(1)) < 4 * estimate.standard_error


@pytest.mark.parametrize("name", ["omega", "efficiency", "force_decay"])
def test_any_parameter_may_be_traced_in_float32(name, float32):
    def ratio(value):
        models = qht.scenarios.force_detection(**{name: value})
        return qht.log_likelihood_ratio(*models, qht.Record(dt=0.5, increments=[0.1, 0.7]))

    assert jax.eval_shape(jax.grad(ratio), 0.5).dtype == np.float32


def test_attached_processes():
    model = oscillator().attach(dynamics=-2.0, process_noise=8.0, force=[[0], [3]], signal=0.5)
    assert_allclose(model.dynamics[:, 2], [0, 3, -2])
    assert_allclose(model.observation, [[1, 0, 0.5]])
    assert_allclose(model.initial_covariance, np.diag([1, 1, 2]))
    with pytest.raises(ValueError, match="no stationary state"):
        oscillator().attach(dynamics=0.0, process_noise=1.0, signal=1.0)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"observation": np.ones((2, 4))}, "`observation` has the shape"),
        ({"initial_covariance": -np.eye(3)}, "initial_covariance"),
        ({"initial_covariance": np.diag([1e9, 1, -1e-9])}, "initial_covariance"),
        ({"process_noise": 1e-3 * np.eye(3)}, "noise_correlation"),
        ({"dynamics": np.full((3, 3), np.nan)}, "NaN"),
        ({"dynamics": 1j * np.eye(3)}, "real"),
        ({"drive": lambda t: np.cos(t) * np.ones(3)}, "jax.numpy"),
    ],
)
def test_bad_models_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        random_gaussian(0, **change)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"initial_covariance": np.diag([0.2, 1.0])}, "uncertainty principle"),
        ({"hamiltonian": [[1, 1], [0, 1]]}, "not Hermitian"),
        ({"hamiltonian": np.eye(3)}, "each q and p"),
        ({"detectors": [qht.Counter(LOWERING)]}, "no others"),
        ({"dissipators": [np.eye(2)]}, "coefficients"),
    ],
)
def test_bad_quantum_terms_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        qht.GaussianModel.from_quantum(
            **{"hamiltonian": np.eye(2), "detectors": [qht.Homodyne(LOWERING)]} | change
        )


def test_a_state_that_overflows_raises(float32):
    model = qht.GaussianModel(
        dynamics=1, process_noise=1, observation=1, initial_mean=1, initial_covariance=1
    )
    with pytest.raises(ValueError, match="range of a float"):
        qht.simulate(model, key=KEY, dt=1, duration=200)
