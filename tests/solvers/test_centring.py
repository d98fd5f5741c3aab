"""Measured operators with a large multiple of the identity, in float32."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import qhtjax as qht
from qhtjax.operators import sigma_minus, sigma_x, sigma_y, sigma_z
from tests.support import KEY, PLUS

pytestmark = pytest.mark.usefixtures("float32")
thorough = pytest.mark.thorough

DT, BINS, OFFSET = 2.0**-6, 256, 1203.0  # the currents lie 300 times their noise from zero
ONE = np.eye(2)
FADING = qht.Modulated(lambda t: 1 - t / 8, sigma_z)  # whose sum with the offset has no rounding
NOISE = np.round(np.random.default_rng(0).normal(size=(8, BINS, 2)) * 1024) / 1024 * DT**0.5


def record(*signals, **options):
    """The same noise for any `signals`, which float32 holds exactly if they have few bits."""
    return qht.Record(
        dt=DT, increments=NOISE[..., : len(signals)] + DT * np.array(signals), **options
    )


def rabi(omega, offset, operator=sigma_z, detector=qht.Homodyne):
    measured = detector(operator + offset * ONE)
    return qht.QuantumModel(hamiltonian=omega * sigma_y, initial=[1, 0], detectors=[measured])


def hybrid(omega, offset):
    hidden = qht.MarkovModel(rates=[[0, 0.5], [0.3, 0]], initial=[0.5, 0.5])
    return qht.HybridModel(hidden=hidden, system=[rabi(omega, offset + x) for x in (0, 0.5)])


def two_gaussians(size):
    """ln L of `NOISE`, up to a constant, for the signals ±2·`size` with equal chances."""
    signals = np.array([-2, 2]) * size
    logs = NOISE[..., :1].sum(1) * signals[None] - signals[None] ** 2 * DT * BINS / 2
    return scipy.special.logsumexp(logs, 1)


def test_a_still_qubit_has_the_likelihood_ratio_of_its_gaussians():
    def still(size):
        return qht.QuantumModel(
            initial=PLUS, detectors=[qht.Homodyne(size * sigma_z + OFFSET * ONE)]
        )

    found = qht.log_likelihood_ratio(still(0.5), still(1.0), record(2 * OFFSET))
    np.testing.assert_allclose(found, two_gaussians(1.0) - two_gaussians(0.5), atol=1e-3)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        pytest.param(hybrid, {}, marks=thorough),
        pytest.param(hybrid, {"solver": qht.Splitting(substeps=2)}, marks=thorough),
        pytest.param(hybrid, {"gaps": np.arange(BINS) % 7 == 3}, marks=thorough),
        pytest.param(rabi, {"gaps": np.arange(BINS) % 7 == 3}, marks=thorough),
        pytest.param(rabi, {"solver": qht.Splitting(substeps=2)}, marks=thorough),
        pytest.param(rabi, {"solver": qht.ExactMap()}, marks=thorough),
        pytest.param(rabi, {"traced": True}, marks=thorough),
        pytest.param(lambda *x: rabi(*x, sigma_x), {}, marks=thorough),
        pytest.param(lambda w, x: rabi(w, x, FADING), {}, marks=thorough),
    ],
)
def test_a_common_offset_changes_no_likelihood_ratio(build, options):
    def ratio(offset):
        run = qht.log_likelihood_ratio
        run = eqx.filter_jit(run) if options.get("traced") else run
        seen = record(2 * offset, gaps=options.get("gaps"))
        return run(build(1.0, offset), build(2.0, offset), seen, solver=options.get("solver"))

    np.testing.assert_allclose(ratio(OFFSET), ratio(0.0), atol=2e-3)


@thorough
def test_the_offset_of_a_lowering_operator_is_a_drive():
    """Heterodyne detection of `σ₋ + c` drives the atom by `i(c*σ₋ - cσ₊)/2`."""
    c = 100 + 60j
    push = 0.5j * (np.conj(c) * sigma_minus - c * sigma_minus.T)

    def atom(omega, c, push):
        detectors = [qht.Heterodyne(sigma_minus + c * ONE, efficiency=0.5)]
        return qht.QuantumModel(
            hamiltonian=omega * sigma_y - push, initial=PLUS, detectors=detectors
        )

    found = qht.log_likelihood_ratio(atom(1, c, push), atom(2, c, push), record(100, 60))
    expected = qht.log_likelihood_ratio(atom(1, 0, 0), atom(2, 0, 0), record(0, 0))
    np.testing.assert_allclose(found, expected, atol=2e-3)


@thorough
@pytest.mark.parametrize("build", [rabi, hybrid])
def test_drawn_currents_keep_the_offset(build):
    options = {"key": KEY, "dt": DT, "duration": 32 * DT, "trajectories": 8}
    far, near = (qht.simulate(build(1.0, x), **options).record.increments for x in (OFFSET, 0.0))
    np.testing.assert_allclose(far - 2 * OFFSET * DT, near, atol=1e-4)


@thorough
def test_the_derivative_by_the_offset_is_that_without_it():
    def slope(offset):
        def ratio(x):
            with jax.numpy_dtype_promotion("standard"):
                pair = rabi(1.0, offset), rabi(x[0], offset + x[1])
            return qht.log_likelihood_ratio(*pair, record(2 * offset)).sum()

        return jax.grad(ratio)(jnp.array([2.0, 0.25]))

    np.testing.assert_allclose(slope(OFFSET), slope(0.0), rtol=2e-3)


def many_levels(levels, size, offset):
    operator = qht.Modulated(offset, np.eye(levels)) + np.diag(size * (-1.0) ** np.arange(levels))
    initial = np.full(levels, levels**-0.5)
    return qht.QuantumModel(initial=initial, detectors=[qht.Homodyne(operator)], truncated=False)


@pytest.mark.parametrize("levels, traced", [(8, True), (80, False)])
def test_sparse_density_matrices_and_kets_keep_their_digits(levels, traced):
    def ratio(offset):
        pair = (many_levels(levels, size, offset) for size in (0.5, 1.0))
        return qht.log_likelihood_ratio(*pair, record(2 * OFFSET))

    found = (jax.jit(ratio) if traced else ratio)(OFFSET)
    np.testing.assert_allclose(found, two_gaussians(1.0) - two_gaussians(0.5), atol=1e-3)


def telegraph(rate, offset):
    signals = 2 * offset + np.array([-1, 1])
    return qht.MarkovModel(rates=[[0, rate], [rate, 0]], initial=[0.5, 0.5], signals=signals)


def relaxing(rate, offset):
    one = np.ones((1, 1))
    fields = {"process_noise": one, "observation": one, "initial_covariance": one}
    return qht.GaussianModel(dynamics=-rate * one, initial_mean=[0], offset=[2 * offset], **fields)


def slow(model):
    return qht.DetectedModel(model, bandwidths=1, white_noise=0.25, settled=True)


@pytest.mark.parametrize("build", [telegraph, pytest.param(relaxing, marks=thorough)])
def test_an_offset_changes_no_likelihood_ratio_behind_a_detector(build):
    far, near = (
        qht.log_likelihood_ratio(slow(build(1, x)), slow(build(2, x)), record(2 * x))
        for x in (8 * OFFSET, 0.0)
    )
    np.testing.assert_allclose(far, near, atol=1e-3)


@thorough
@pytest.mark.parametrize("build", [telegraph, relaxing])
def test_a_detector_rises_to_an_offset(build):
    """Its output is that for no offset, plus the response to a step."""
    options = {"key": KEY, "dt": DT, "duration": 1, "trajectories": 4}
    models = [qht.DetectedModel(build(1, x), bandwidths=2, white_noise=0.25) for x in (50.0, 0.0)]
    far, near = (qht.simulate(x, **options).record for x in models)
    rise = 100 * (DT + np.diff(np.exp(-2 * DT * np.arange(65))) / 2)
    np.testing.assert_allclose((far.increments - near.increments)[..., 0], [rise] * 4, atol=1e-4)

    pieces = qht.stream(models[0], dt=DT)
    state = pieces.update(pieces.init(), far.window(0, 32))
    found = pieces.filter(state, far.window(32, 64))[1].signals[..., 0]
    expected = qht.filter(models[1], near).signals[:, 32:, 0]
    expected += 100 * (1 - np.exp(-2 * DT * np.arange(32, 65)))[None]
    np.testing.assert_allclose(found, expected, atol=2e-3)


@thorough
def test_a_quantum_model_behind_a_detector_refuses_an_offset():
    with pytest.raises(ValueError, match="multiple of the identity"):
        qht.log_likelihood(slow(rabi(1.0, OFFSET)), record(2 * OFFSET))


def test_an_adaptive_detector_refuses_an_offset():
    turning = qht.FiniteStateController(settings=[[0.0], [0.0]], transitions=[[1], [0]])
    detectors = [
        qht.Homodyne(sigma_z + OFFSET * ONE),
        qht.Adaptive(qht.Counter(sigma_minus), turning),
    ]
    model = qht.QuantumModel(initial=PLUS, detectors=detectors)
    with pytest.raises(ValueError, match="multiple of the identity"):
        qht.simulate(model, key=KEY, dt=DT, duration=1)
