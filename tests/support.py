"""Models that the tests share, and answers for them that use none of qhtjax's numerics."""

import itertools
import math
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.linalg

import qhtjax as qht
from qhtjax.operators import ground, sigma_minus, sigma_x

KEY = jax.random.key(20)
PLUS = np.array([1, 1]) / np.sqrt(2)

EMITTER = Path(__file__).parents[2] / "shared" / "data" / "emitter" / "counts_1us.csv"
needs_emitter = pytest.mark.skipif(not EMITTER.exists(), reason="the measured record is absent")


def costly(cases, *chosen):
    """`cases` for `parametrize`, of which those `chosen`, by name or place, are `thorough`."""

    def marked(case):
        values = case.values if hasattr(case, "marks") else case
        return pytest.param(
            *(values if type(values) is tuple else [values]), marks=pytest.mark.thorough
        )

    named = [x for x in chosen if isinstance(x, str)]
    return [
        marked(x) if k in chosen or (isinstance(x, str) and x in named) else x
        for k, x in enumerate(cases)
    ]


def atom(omega, efficiency=1.0, detector=qht.Homodyne, **settings):
    """H = Ωσx/2 and L = σ₋, from the ground state."""
    return qht.QuantumModel(
        hamiltonian=omega / 2 * sigma_x,
        initial=ground,
        detectors=[detector(sigma_minus, efficiency=efficiency, **settings)],
    )


def random_matrix(rng, dimension, size=1.0):
    matrix = rng.normal(size=(dimension, dimension, 2)) @ [1, 1j]
    return size * matrix / np.linalg.norm(matrix, 2)


def random_model(seed, dimension, detectors):
    """A model with no structure. `detectors` is a string of h (homodyne), H (heterodyne), c."""
    rng = np.random.default_rng(seed)
    hamiltonian, root = random_matrix(rng, dimension), random_matrix(rng, dimension)
    make = {
        "h": lambda x, eta: qht.Homodyne(x, efficiency=eta, phase=rng.uniform(0, 6)),
        "H": lambda x, eta: qht.Heterodyne(x, efficiency=eta),
        "c": lambda x, eta: qht.Counter(x, efficiency=eta, dark_rate=0.1, local_oscillator=0.3j),
    }
    return qht.QuantumModel(
        hamiltonian=(hamiltonian + hamiltonian.conj().T) / 2,
        initial=root @ root.conj().T / np.sum(abs(root) ** 2),
        detectors=[make[x](random_matrix(rng, dimension), rng.uniform(0.4, 1)) for x in detectors],
        dissipators=[random_matrix(rng, dimension, 0.5)],
    )


def sandwich(left, right):
    """ρ ↦ left·ρ·right, on row-major vectors."""
    return np.kron(left, right.T)


def superoperators(model):
    """The Lindbladian, each current's back-action and each counter's click."""
    one = np.eye(model.dimension)
    hamiltonian = 0 * one if model.hamiltonian is None else model.hamiltonian
    lindbladian = -1j * (sandwich(hamiltonian, one) - sandwich(one, hamiltonian))
    for jump in [*model.dissipators, *(detector.operator for detector in model.detectors)]:
        rate = jump.conj().T @ jump
        lindbladian += (
            sandwich(jump, jump.conj().T) - (sandwich(rate, one) + sandwich(one, rate)) / 2
        )
    kicks, clicks = [], []
    for detector in model.detectors:
        jump = np.sqrt(detector.efficiency) * detector.operator
        if isinstance(detector, qht.Counter):
            jump = jump + np.sqrt(detector.efficiency) * detector.local_oscillator * one
            clicks.append(sandwich(jump, jump.conj().T) + detector.dark_rate * np.kron(one, one))
            continue
        homodyne = isinstance(detector, qht.Homodyne)
        for factor in [np.exp(1j * detector.phase)] if homodyne else np.array([1, -1j]) / 2**0.5:
            kicks.append(sandwich(factor * jump, one) + sandwich(one, (factor * jump).conj().T))
    return lindbladian, kicks, clicks


def density_matrix(state):
    state = np.asarray(state, complex)
    return np.outer(state, state.conj()) if state.ndim == 1 else state


def mean_state(model, time):
    propagator = scipy.linalg.expm(time * superoperators(model)[0])
    return (propagator @ density_matrix(model.initial).ravel()).reshape(model.dimension, -1)


def exact_filter(model, record, nodes=12):
    """The log-likelihood and final state by brute force.

    Currents take a Gauss-Hermite average of `exp[Δ𝓛 + √Δ(u - iq)𝒞]` over q. Counts take one
    block of the exponential of a matrix in which each click moves up a block.
    """
    lindbladian, kicks, clicks = superoperators(model)
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    grid = list(itertools.product(range(nodes), repeat=len(kicks)))
    dt, size, total = record.dt, len(lindbladian), 0.0
    state = density_matrix(model.initial).ravel()
    for bin in range(record.bins):
        currents = np.asarray(record.increments[bin]) if kicks else []
        blocks = [int(n) + 1 for n in np.asarray(record.counts[bin])] if clicks else []
        ladder = np.zeros((math.prod(blocks) * size,) * 2, complex)
        for k, click in enumerate(clicks):
            up = np.ones((1, 1))
            for j, n in enumerate(blocks):
                up = np.kron(up, np.eye(n, k=-(j == k)))
            ladder += np.kron(up, dt * click)
        step = 0
        for node in grid:
            generator = dt * (lindbladian - sum(clicks))
            for y, kick, q in zip(currents, kicks, points[list(node)], strict=True):
                generator = generator + (y - 1j * q * dt**0.5) * kick
            whole = scipy.linalg.expm(np.kron(np.eye(math.prod(blocks)), generator) + ladder)
            step = step + np.prod(weights[list(node)] / weights.sum()) * whole[-size:, :size]
        state = step @ state
        trace = state[:: model.dimension + 1].sum().real
        state, total = state / trace, total + np.log(trace)
    return total, state.reshape(model.dimension, -1)


def approx(expected, **tolerance):
    """`pytest.approx` for a JAX or NumPy scalar."""
    return pytest.approx(np.asarray(expected).item(), **tolerance)


def assert_mean(samples, expected, sigmas=4.0, bias=1e-12):
    """The mean over the first axis agrees within `sigmas` standard errors, plus a stated bias."""
    samples = np.asarray(samples)
    assert np.isfinite(samples).all()  # NumPy's comparison lets NaN pass
    error = samples.std(0) / np.sqrt(len(samples))
    np.testing.assert_array_less(abs(samples.mean(0) - expected), sigmas * error + bias)


def assert_states(states, tolerance):
    states = np.asarray(states)
    np.testing.assert_allclose(np.trace(states, axis1=-2, axis2=-1), 1, atol=tolerance)
    np.testing.assert_allclose(states, states.conj().swapaxes(-1, -2), atol=tolerance)
    assert np.linalg.eigvalsh(states).min() >= -tolerance
