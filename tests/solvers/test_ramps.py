"""Clicks of an atom whose local oscillator passes through zero, against an integrated ladder."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

import qhtjax as qht
from qhtjax.operators import sigma_minus, sigma_x

DT = 0.05
GROUND = np.diag(sigma_minus @ sigma_minus.T).real
COUNTS = np.array([[1, 0, 0, 0], [2, 0, 0, 0], [0, 2, 0, 0], [1, 0, 0, 1]])
thorough = pytest.mark.thorough


def exact(slope, counts):
    """ln L for the oscillator `slope·t`, from the states that have given 0, 1 and 2 clicks."""
    lower, one = np.asarray(sigma_minus), np.eye(2)

    def change(time, flat):
        states, click = flat.reshape(3, 2, 2), lower + slope * time * one
        half = (-1j * sigma_x - lower.T @ lower / 2) @ states
        clicked = click @ states @ click.conj().T
        rates = half + half.conj().swapaxes(1, 2) + lower @ states @ lower.T - clicked
        rates[1:] += clicked[:-1]
        return rates.ravel()

    state = np.diag(GROUND).astype(complex)
    for bin, count in enumerate(counts):
        start, span = np.append(state / state.trace(), np.zeros(8)), DT * np.array([bin, bin + 1])
        end = scipy.integrate.solve_ivp(change, span, start, rtol=1e-9, atol=1e-18).y[:, -1]
        state = state.trace() * end.reshape(3, 2, 2)[count]
    return np.log(state.trace().real)


def log_likelihood(slope, **options):
    counter = qht.Counter(
        sigma_minus, local_oscillator=lambda t: jnp.asarray(slope, complex) * t.astype(complex)
    )
    atom = qht.QuantumModel(hamiltonian=sigma_x, initial=GROUND, detectors=[counter])
    return qht.log_likelihood(atom, qht.Record(dt=DT, counts=COUNTS[..., None]), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slope", "solver"),
    [
        (1.0, None),
        pytest.param(3j, None, marks=thorough),
        pytest.param(-1j, qht.ExactMap(), marks=thorough),
        pytest.param(1.0, qht.Splitting(substeps=2), marks=thorough),
    ],
)
def test_clicks_where_an_oscillator_starts_from_zero(slope, solver):
    """One step at the middle is 0.18 off for two clicks at the slope 1, and 0.97 at 3i."""
    expected = [exact(slope, counts) for counts in COUNTS]
    np.testing.assert_allclose(log_likelihood(slope, solver=solver), expected, atol=0.01, rtol=0)


@thorough
def test_their_derivative_by_the_slope():
    expected = sum(exact(1.001, x) - exact(0.999, x) for x in COUNTS) / 0.002
    found = eqx.filter_jit(jax.grad(lambda x: log_likelihood(x).sum()))(np.array(1.0))
    np.testing.assert_allclose(found, expected, rtol=2e-3)
