import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import qhtjax as qht
from qhtjax.operators import ground, sigma_minus, sigma_x, sigma_z
from tests.support import KEY, PLUS, approx, atom, exact_filter

CURRENT = qht.Record(dt=0.1, increments=[0.5, -0.2, 0.4, 0.1, -0.6])
CLICKS = qht.Record(dt=0.3, counts=[0, 1, 0, 2, 0])


def differences(function, point, step=1e-5):
    """One-sided and of second order, so that they work at the edge of a parameter's range."""
    shifts = -step * np.diag(np.where(point > 0, 1, -1))
    return np.array(
        [
            (4 * function(point + h) - function(point + 2 * h) - 3 * function(point))
            / (2 * h.sum())
            for h in shifts
        ]
    )


def homodyne(parameters):
    omega, root, efficiency, phase = parameters
    detector = qht.Homodyne(root * sigma_minus, efficiency=efficiency, phase=phase)
    return qht.QuantumModel(hamiltonian=omega * sigma_x, initial=ground, detectors=[detector])


def counting(parameters):
    omega, efficiency, dark_rate, amplitude = parameters
    detector = qht.Counter(
        sigma_minus, efficiency=efficiency, dark_rate=dark_rate, local_oscillator=amplitude
    )
    return qht.QuantumModel(hamiltonian=omega * sigma_x, initial=ground, detectors=[detector])


@pytest.mark.parametrize(
    "build, record, points",
    [
        pytest.param(homodyne, CURRENT, [[1, 0.9, 0.6, 0.5], [0, 1, 1, 1]], marks=pytest.mark.slow),
        (counting, CLICKS, [[1, 1, 0, 0], [0, 0.5, 0.2, 0.3], [1, 0, 0.2, 0]]),
    ],
)
def test_both_modes_match_finite_differences_also_at_the_edges(build, record, points):
    def function(parameters):
        return qht.log_likelihood(build(parameters), record)

    modes = jax.jit(jax.grad(function)), jax.jit(jax.jacfwd(function))
    for point in np.array(points, float):
        expected = differences(jax.jit(function), point)
        assert abs(expected).max() > 0.05
        for mode in modes:
            assert_allclose(mode(point), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_hessian_matches_brute_force():
    def exact(omega):
        return exact_filter(atom(omega, 0.8, qht.Counter), CLICKS)[0]

    found = jax.hessian(lambda omega: qht.log_likelihood(atom(omega, 0.8, qht.Counter), CLICKS))(
        2.0
    )
    assert found == approx((exact(2.001) - 2 * exact(2.0) + exact(1.999)) / 1e-6, rel=1e-5)


@pytest.mark.slow
@pytest.mark.thorough
def test_derivative_of_a_strong_measurement_and_of_the_record():
    def function(root, increments):
        model = qht.QuantumModel(initial=PLUS, detectors=[qht.Homodyne(root * sigma_z)])
        return qht.log_likelihood(model, qht.Record(dt=0.5, increments=increments))

    by_root, by_record = jax.grad(function, (0, 1))(3.0, jnp.array([0.3, -0.2]))
    assert by_root == approx(-4 * 3 + 0.2 * np.tanh(0.6))  # of -2k + ln cosh(2√k Y)
    assert_allclose(by_record, 6 * np.tanh(0.6))


@pytest.mark.slow
@pytest.mark.thorough
def test_a_coefficient_may_close_over_a_parameter():
    def function(omega):
        drive = qht.Modulated(lambda t: omega * jnp.cos(t), sigma_x)
        model = qht.QuantumModel(
            hamiltonian=drive, initial=ground, detectors=[qht.Homodyne(sigma_minus, phase=1.0)]
        )
        return qht.log_likelihood(model, CURRENT)

    assert jax.grad(function)(1.0) == approx((function(1.0001) - function(0.9999)) / 2e-4, rel=1e-6)


def test_derivative_through_simulated_currents():
    def excitation(omega):
        result = qht.simulate(atom(omega, 0.7), key=KEY, dt=0.1, duration=1, trajectories=16)
        return result.final_state[:, 0, 0].real.mean()

    assert jax.grad(excitation)(2.0) == approx(
        (excitation(2.0001) - excitation(1.9999)) / 2e-4, rel=1e-6
    )


WRONG = {
    "sampled clicks": lambda omega: qht.simulate(
        atom(omega, 1.0, qht.Counter), key=KEY, dt=0.1, duration=1
    ).record.counts.mean(),
    "threshold": lambda omega: (
        qht.error_probabilities(
            atom(1.0), atom(omega), key=KEY, dt=0.1, duration=1, trajectories=8
        ).miss.value
    ),
    "threshold on": lambda level: (
        qht.error_probabilities(
            atom(1.0), atom(2.0), key=KEY, dt=0.1, duration=1, trajectories=8, log_threshold=level
        ).false_alarm.value
    ),
    "wrong zero": lambda omega: qht.decide(atom(1.0), atom(omega), CURRENT).hypothesis.astype(
        float
    ),
}


@pytest.mark.parametrize("message", WRONG)
@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
def test_wrong_derivatives_raise(message, mode):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(mode(WRONG[message]), 2.0)


@pytest.mark.slow
@pytest.mark.thorough
def test_derivative_through_a_discrete_current_raises():
    def spin(angle, root):
        start = jnp.stack([jnp.cos(angle), jnp.sin(angle)])
        model = qht.QuantumModel(initial=start, detectors=[qht.Homodyne(root * sigma_z)])
        result = qht.simulate(model, key=KEY, dt=1, duration=1, trajectories=8)
        return result.record.increments.mean()

    traced = jnp.array(0.5), jnp.array(3.0)
    assert np.isfinite(eqx.filter_jit(spin)(*traced))
    for mode in (jax.grad, jax.jacfwd):
        with pytest.raises(ValueError, match="discrete choice"):
            mode(spin)(0.5, 3.0)
        with pytest.raises(eqx.EquinoxRuntimeError, match="discrete choice"):
            eqx.filter_jit(mode(spin))(*traced)
