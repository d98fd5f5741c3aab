import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import qhtjax as qht
from tests.support import approx, atom


def scalar(dynamics=-1.0, process_noise=1.0, observation=1.0, initial_covariance=0.0, **others):
    return qht.GaussianModel(
        dynamics=dynamics,
        process_noise=process_noise,
        observation=observation,
        initial_mean=0.0,
        initial_covariance=initial_covariance,
        **others,
    )


def test_steady_covariances_of_force_detection():
    h0, h1 = qht.scenarios.force_detection()
    mirror = [[0.3930756888787113, 0.30901699437494723], [0.30901699437494723, 0.8789439606353574]]
    pushed = [
        [0.4992923130402386, 0.4985856277221425, 0.1985291480084086],
        [0.4985856277221425, 1.2965230502878604, 0.4957608840643089],
        [0.1985291480084086, 0.4957608840643089, 0.8423447095642218],
    ]
    np.testing.assert_allclose(qht.steady_covariance(h0), mirror, atol=1e-11)
    np.testing.assert_allclose(qht.steady_covariance(h1), pushed, atol=1e-11)
    late, start = qht.riccati(h1, [60, 0])
    np.testing.assert_allclose(late, pushed, atol=1e-9)
    np.testing.assert_allclose(start, h1.initial_covariance, atol=1e-14)


def test_the_composite_filter_of_the_undamped_mirror_heats_for_ever():
    pair = qht.scenarios.force_detection()
    stacked = {
        name: scipy.linalg.block_diag(*(getattr(model, name) for model in pair))
        for name in ("dynamics", "process_noise", "initial_covariance")
    }
    observation = np.hstack([model.observation for model in pair]) / 2**0.5
    composite = qht.GaussianModel(**stacked, observation=observation, initial_mean=np.zeros(5))
    values = np.asarray(qht.riccati(composite, [100, 200]))
    traces = np.trace(values, axis1=1, axis2=2)
    np.testing.assert_allclose(traces, [132.37324018161075, 260.9446687530394], rtol=1e-8)
    seen = 0.25 * observation @ values @ observation.T
    np.testing.assert_allclose(seen.ravel(), [0.45781948919276655, 0.4578194891927797], rtol=1e-8)
    with pytest.raises(ValueError, match="no steady covariance"):
        qht.steady_covariance(composite)


def test_known_steady_states():
    assert qht.steady_covariance(scalar()).item() == approx(2**0.5 - 1, rel=1e-13)
    assert qht.steady_covariance(scalar(process_noise=0.0)).item() == 0
    assert qht.steady_covariance(scalar(1.0, 0.0)).item() == approx(2, rel=1e-13)
    for damping, variance in ((100, 1.130174), (429, 1.364694)):
        model = scalar(-damping / 2, 1.5 * damping + 9, 6.0)
        assert qht.steady_covariance(model).item() == approx(variance, abs=5e-7)
    observation = 2 * 0.5**0.5 * np.array([[np.cos(np.pi / 3), np.sin(np.pi / 3)]])
    threshold = qht.GaussianModel(
        dynamics=np.diag([0.0, -2]),
        process_noise=np.eye(2),
        observation=observation,
        noise_correlation=-observation / 2,
        initial_mean=np.zeros(2),
        initial_covariance=np.eye(2) / 2,
    )
    purity = 0.5 / np.linalg.det(qht.steady_covariance(threshold)) ** 0.5
    assert purity == approx(0.802628, abs=5e-7)


def test_si_units_in_float32(float32):
    rate, size = 1e9, 1e-15
    model = scalar(-rate, rate * size**2, rate**0.5 / size)
    steady = qht.steady_covariance(model)
    assert steady.dtype == np.float32
    assert steady.item() / size**2 == approx(2**0.5 - 1, rel=1e-6)
    assert qht.riccati(model, [20 / rate]).item() / size**2 == approx(2**0.5 - 1, rel=1e-6)


def test_time_dependent_observations():
    """With no dynamics, 1/Σ grows by the integral of C²."""
    times = np.array([0.5, 1, 3])
    ramp = scalar(0.0, 0.0, lambda t: t, 1.0)
    np.testing.assert_allclose(qht.riccati(ramp, times).ravel(), 1 / (1 + times**3 / 3), rtol=1e-9)
    steps = scalar(0.0, 0.0, np.array([1.0, 0, 2]).reshape(3, 1, 1), 1.0)
    np.testing.assert_allclose(
        qht.riccati(steps, times).ravel(), [1 / 1.5, 1 / 2, 1 / 6], rtol=1e-9
    )


def test_implicit_derivatives():
    def variance(decay):  # √(decay² + 1) - decay
        return qht.steady_covariance(scalar(-decay))[0, 0]

    decays = np.array([0.0, 2.0])
    slopes = jax.jit(jax.vmap(jax.grad(variance)))(decays)
    np.testing.assert_allclose(slopes, decays / np.hypot(decays, 1) - 1, rtol=1e-12)
    assert jax.jit(jax.hessian(variance))(1.0) == approx(2**-1.5, rel=1e-12)


@pytest.mark.slow
def test_derivatives_of_the_solution():
    def variance(gain):  # 1/(1 + gain²·8/3)
        return qht.riccati(scalar(0.0, 0.0, lambda t: gain * t, 1.0), [2.0])[0, 0, 0]

    expected = -16 / 3 / (1 + 8 / 3) ** 2
    assert jax.jit(jax.grad(variance))(1.0) == approx(expected, rel=1e-8)
    assert jax.jit(jax.jacfwd(variance))(1.0) == approx(expected, rel=1e-8)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: qht.riccati(atom(1.0), [1]), "needs a `qht.GaussianModel`"),
        (lambda: qht.riccati(scalar(), []), "at least one"),
        (lambda: qht.riccati(scalar(), [-1]), "at least 0"),
        (lambda: qht.riccati(scalar(process_noise=lambda t: 1 - t), [1.01]), "No noise has"),
        (lambda: qht.steady_covariance(scalar(jnp.cos)), "constant matrices"),
        (lambda: qht.steady_covariance(scalar(1.0, observation=0.0)), "no steady covariance"),
        (lambda: qht.steady_covariance(scalar(0.0, observation=0.0)), "no steady covariance"),
        (lambda: qht.steady_covariance(scalar(0.0, 0.0)), "no steady covariance"),
    ],
)
def test_errors_name_the_problem(call, message):
    with pytest.raises(ValueError, match=message):
        call()
