import jax
import numpy as np
import pytest
import scipy.sparse

import qhtjax as qht
from qhtjax.models.interface import Clock
from qhtjax.models.quantum.truncation import leak_rates
from qhtjax.operators import destroy, fock, number, sigma_minus, sigma_x
from tests.support import KEY

A = destroy(8)


def both_ways(operator):
    return operator + operator.conj().T


def spin(levels):
    return np.diag(np.sqrt(np.arange(1, levels) * np.arange(levels - 1, 0, -1)), 1)


def transmon(levels):
    return both_ways(destroy(levels)) - 0.1 * number(levels) @ number(levels)


def top_of(hamiltonian=None, dissipators=(), truncated=None):
    """The levels from which weight would leak."""
    size = (dissipators[0] if hamiltonian is None else hamiltonian).shape[0]
    model = qht.QuantumModel(
        hamiltonian=hamiltonian,
        initial=np.eye(1, size)[0],
        dissipators=dissipators,
        truncated=truncated,
    )
    rates = leak_rates(model._equation, Clock(0.1, 1), np.float64, model.truncated)
    return np.zeros(size, bool) if rates is None else rates > 0


ONE = np.eye
SYSTEMS = {
    "driven": (both_ways(A), [], [7]),
    "in gigahertz": (1e9 * (number(8) + 1e-4 * both_ways(A)), [], [7]),
    "heated": (None, [A, 0.1 * A.T], [7]),
    "squeezed": (both_ways(A @ A), [], [6, 7]),
    "four harmonic levels": (both_ways(destroy(4)) + number(4), [], [3]),
    "nonlinear drive": (number(8) + both_ways(number(8) @ A.T), [], [7]),
    "atom in a cavity": (both_ways(np.kron(sigma_minus, A.T)), [], [7]),
    "cavity beside a qubit": (
        both_ways(np.kron(A, ONE(2))) + np.kron(ONE(8), sigma_x),
        [],
        [14, 15],
    ),
    "transmon and cavity": (
        np.kron(transmon(5), ONE(6)) + np.kron(ONE(5), both_ways(destroy(6))),
        [],
        [5, 11, 17, 23, 29],
    ),
    "decaying": (number(8), [A], []),
    "dephased": (None, [number(8)], []),
    "qutrit": (both_ways(destroy(3)), [], []),
    "transmon": (transmon(5), [destroy(5)], []),
    "spin": (number(12) + both_ways(spin(12)), [spin(12).T], []),
    "chain of sites": (number(12) + both_ways(np.eye(12, k=1)), [], []),
    "two qutrits and a qubit": (
        both_ways(np.kron(np.kron(destroy(3), destroy(3).T), sigma_x)),
        [np.kron(destroy(3).T, ONE(6))],
        [],
    ),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_oscillators_are_recognised(name):
    hamiltonian, dissipators, top = SYSTEMS[name]
    assert np.flatnonzero(top_of(hamiltonian, dissipators)).tolist() == top


@pytest.mark.parametrize("name", ["atom in a cavity", "spin"])
def test_oscillators_are_recognised_under_tracing(name):
    hamiltonian, dissipators, top = SYSTEMS[name]
    found = jax.jit(lambda rate: top_of(rate * hamiltonian, dissipators))(2.0)
    assert np.flatnonzero(found).tolist() == top


def test_oscillators_are_recognised_in_a_large_sparse_product():
    mode = scipy.sparse.csr_array(destroy(128))
    exchange = both_ways(scipy.sparse.kron(mode, mode.T))
    first, second = np.divmod(np.flatnonzero(top_of(exchange)), 128)
    assert len(first) == 2 * 126 + 1 and (np.maximum(first, second) == 127).all()


def test_users_name_the_top():
    chain = both_ways(np.eye(6, k=1))
    for truncated, top in [(True, [5]), ([0, -1], [0, 5]), (np.arange(6) > 4, [5]), (False, [])]:
        assert np.flatnonzero(top_of(chain, truncated=truncated)).tolist() == top
    assert not top_of(both_ways(A), truncated=False).any()
    for bad in ([6], "top", 0.5, np.ones(3, bool)):
        with pytest.raises(ValueError, match="`truncated` must be"):
            top_of(chain, truncated=bad)


def test_a_visit_to_the_top_counts_after_it_has_ended():
    """A pulse and its reverse bring the state back to the vacuum within one block of bins."""
    pulse = qht.Modulated(np.repeat([1.2, -1.2], 10), both_ways(destroy(6)))
    model = qht.QuantumModel(hamiltonian=pulse, initial=fock(6, 0))
    with pytest.raises(ValueError, match="top of a truncated oscillator"):
        qht.simulate(model, key=KEY, dt=0.1, duration=2)


def quadrature(levels):
    a, thermal = destroy(levels), 3.0 ** -np.arange(levels)
    return qht.QuantumModel.from_variances(
        c=both_ways(a * np.exp(-0.7j)) / 2**0.5,
        Q=0.05,
        R=0.05,
        initial=np.diag(thermal / thermal.sum()),
        dissipators=[1.5**0.5 * a, 0.5**0.5 * a.T],
    )


def classical_log_likelihood(outcomes):
    """A Kalman filter for the quadrature, which it samples in the middle of each bin."""
    mean, total, variance, decay = 0.0, 0.0, 1.0, np.exp(-0.05 / 2)
    for outcome in outcomes:
        spread = 1 + variance
        total += (outcome**2 - (outcome - mean) ** 2 / spread - np.log(spread)) / 2
        mean = decay * (mean + variance * (outcome - mean) / spread)
        variance = decay**2 * variance / spread + 1 - decay**2
    return total


@pytest.mark.slow
def test_truncation_fakes_no_evidence_in_the_quadrature_test():
    outcomes = 1.1 * np.random.default_rng(3).normal(size=100) + np.sin(np.arange(100) / 15)
    record = qht.Record(dt=0.05, increments=0.05**0.5 * outcomes)
    found = qht.log_likelihood(quadrature(80), record)
    assert abs(found - classical_log_likelihood(outcomes)) < 3e-5
    pieces = qht.stream(quadrature(40), dt=0.05)  # would be off by 4e-3
    with pytest.raises(ValueError, match="top of a truncated oscillator"):
        state = pieces.init()
        for first in range(0, 100, 5):
            state = pieces.update(state, record.window(first, first + 5))
