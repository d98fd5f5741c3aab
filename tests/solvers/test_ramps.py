"""Clicks in bins where a local oscillator passes through zero, against fine Runge-Kutta steps."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import qhtjax as qht
from qhtjax.operators import sigma_minus, sigma_x
from tests.support import KEY, costly

pytestmark = pytest.mark.usefixtures("defaults")

DT = 0.05
COUNTS = np.array([[1, 0, 0, 0], [2, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0]])
RECORD = qht.Record(dt=DT, counts=COUNTS[..., None])


def ramp(time, slope=1.5):
    """It nearly cancels the atom's field, which also starts from zero."""
    return 1j * jnp.asarray(slope * time, complex)


def exact(counts, slope=1.5, steps=20):
    def change(time, states):
        alpha = 1j * slope * time
        drift = -1j * sigma_x - sigma_minus.T @ sigma_minus / 2 - np.conj(alpha) * sigma_minus
        jump = sigma_minus + alpha * np.eye(2)
        result = drift @ states + states @ drift.conj().T - abs(alpha) ** 2 * states
        result[1:] += jump @ states[:-1] @ jump.conj().T
        return result

    state, h = np.diag([0j, 1]), DT / steps
    for bin, count in enumerate(counts):
        states = np.pad(state[None], ((0, count), (0, 0), (0, 0)))
        for time in bin * DT + h * np.arange(steps):
            a = change(time, states)
            b = change(time + h / 2, states + h / 2 * a)
            c = change(time + h / 2, states + h / 2 * b)
            states = states + h / 6 * (a + 2 * b + 2 * c + change(time + h, states + h * c))
        state = states[count]
    return np.log(np.trace(state).real)


class Constant(eqx.Module):
    def init(self):
        return jnp.zeros(())

    def settings(self, state, time):
        return 0.25

    def update(self, state, seen):
        return state


def counter(operator, slope=1.5):
    return qht.Counter(operator, local_oscillator=lambda time: ramp(time, slope))


def switched(operator):
    def settings(time):
        return jnp.full((2, 1), ramp(time))

    same = qht.FiniteStateController(settings=settings, transitions=[[1], [0]])
    return qht.Adaptive(qht.Counter(operator), same)


def steered(operator):
    """Only the sum of the two oscillators is near zero."""
    own = qht.Counter(operator, local_oscillator=lambda time: ramp(time) - 0.25)
    return qht.Adaptive(own, Constant())


def atom(spectators, detector=counter):
    def lifted(operator):
        return scipy.sparse.kron(operator, scipy.sparse.eye_array(spectators))

    return qht.QuantumModel(
        hamiltonian=lifted(sigma_x),
        initial=np.kron([0, 1], np.eye(spectators)[0]),
        detectors=[detector(lifted(sigma_minus))],
        truncated=False,
    )


@pytest.mark.parametrize(
    ("spectators", "detector"),
    costly([(4, counter), (1, counter), (1, switched), (4, switched), (1, steered)], 1, 2, 3, 4),
)
def test_clicks_near_the_zero_have_their_chances(spectators, detector):
    found = qht.log_likelihood(atom(spectators, detector), RECORD)
    np.testing.assert_allclose(found, list(map(exact, COUNTS)), atol=0.03)


@pytest.mark.thorough
@pytest.mark.parametrize("detector", [counter, switched, steered])
def test_slices_can_be_drawn_from_and_run_backwards(detector):
    model = atom(4 if detector is counter else 1, detector)
    options = {"solver": qht.Splitting(substeps=2)}
    record = qht.simulate(model, key=KEY, dt=DT, duration=2, trajectories=4, **options).record
    found = qht.retrofilter(model, record, **options).log_likelihood
    np.testing.assert_allclose(found, qht.log_likelihood(model, record, **options), atol=1e-4)


@pytest.mark.thorough
def test_the_derivative_through_slices():
    def log_likelihood(slope):
        model = atom(4, lambda operator: counter(operator, slope))
        return qht.log_likelihood(model, RECORD[0], solver=qht.Splitting(substeps=2))

    expected = (exact(COUNTS[0], 1.501) - exact(COUNTS[0], 1.499)) / 0.002
    np.testing.assert_allclose(jax.grad(log_likelihood)(1.5), expected, rtol=0.01)


@pytest.mark.thorough
def test_kets_refuse_only_such_clicks():
    counts = np.pad(COUNTS[[0, 1, 3, 3]], ((0, 0), (0, 8)))
    counts[3, -1] = 1
    found = qht.filter(atom(40), qht.Record(dt=DT, counts=counts[..., None]), throw=False)
    assert found.status.tolist() == [qht.Status.STEEP_OSCILLATOR] * 2 + [qht.Status.OK] * 2
    np.testing.assert_allclose(found.log_likelihood[2:], list(map(exact, counts[2:])), atol=0.01)
