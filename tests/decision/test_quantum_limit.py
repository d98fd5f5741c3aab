import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.sparse

import qhtjax as qht
from qhtjax.operators import excited, ground, sigma_minus, sigma_x, sigma_z
from tests.support import PLUS, approx, atom, density_matrix, exact_filter, random_model, sandwich

LOWERING = np.array([1, 1j]) / 2**0.5


def exponent(h0, h1, duration=1.0, **options):
    return float(qht.quantum_limit(h0, h1, duration=duration, **options).exponent)


def two_sided(h0, h1):
    one = np.eye(h0.dimension)
    generator = -1j * (sandwich(h0.hamiltonian, one) - sandwich(one, h1.hamiltonian))
    jumps = ([*(x.operator for x in h.detectors), *h.dissipators] for h in (h0, h1))
    for a, b in zip(*jumps, strict=True):
        generator += sandwich(a, b.conj().T)
        generator -= (sandwich(a.conj().T @ a, one) + sandwich(one, b.conj().T @ b)) / 2
    return generator


def uhlmann(propagator, h0, h1):
    """-ln F, with the best purifications as a trace norm."""
    size = h0.dimension
    effect = (np.eye(size).ravel() @ propagator).reshape(size, size).T
    spectra = (np.linalg.eigh(density_matrix(h.initial)) for h in (h0, h1))
    a, b = (vectors * np.sqrt(values * (values > 1e-14)) for values, vectors in spectra)
    return -2 * np.log(np.linalg.norm(b.conj().T @ effect @ a, "nuc"))


def rivals(seed, detectors):
    """Two random qubits under the same detector settings."""
    h0, h1 = (random_model(seed + k, 2, detectors) for k in (0, 100))
    pairs = zip(h0.detectors, h1.detectors, strict=True)
    shared = [dataclasses.replace(a, operator=b.operator) for a, b in pairs]
    return h0, dataclasses.replace(h1, detectors=shared)


def source(amplitude, **settings):
    return qht.QuantumModel(initial=[1.0], detectors=[qht.Counter([[amplitude]], **settings)])


def test_the_driven_atom_and_what_counting_reaches():
    pair = atom(0.0, detector=qht.Counter), atom(4.0, detector=qht.Counter)
    assert qht.quantum_limit(*pair, duration=1).bayes_error == approx(0.01260199, abs=5e-9)
    fidelity = np.exp(-exponent(*pair))
    uneven = qht.quantum_limit(*pair, duration=1, priors=(0.9, 0.1)).bayes_error
    assert uneven == approx((1 - np.sqrt(1 - 0.36 * fidelity)) / 2)
    silence = exact_filter(pair[1], qht.Record(dt=1, counts=[0]))[0]
    assert np.exp(silence) / 2 == approx(0.2832201, abs=5e-8)


def test_coherent_states_over_any_time_and_in_any_unit():
    limit = qht.quantum_limit(source(0.2**0.5), source(-(0.2**0.5)), duration=1)
    assert limit.bayes_error == approx(0.1289639, abs=5e-8)
    assert exponent(source(3e4), source(-3e4), 1e-3) == approx(3.6e6, rel=1e-12)
    assert exponent(source(1.0), source(1.0)) == 0


def test_the_time_that_the_best_measurement_needs():
    options = {"method": "quantum_limit", "error": 1e-10}
    found = qht.measuring_time(source(3e4), source(-3e4), duration=1e-3, **options)
    assert found.value * 3.6e9 == approx(-np.log(4e-10 * (1 - 1e-10)), rel=1e-8)
    # A closed qubit is orthogonal to its start at t = π/2, and again and again after that.
    closed = {"initial": ground, "detectors": [qht.Counter(0 * sigma_minus)]}
    pair = [qht.QuantumModel(hamiltonian=x * sigma_x, **closed) for x in (0.0, 1.0)]
    found = qht.measuring_time(*pair, duration=1000, **options)
    assert found.value == approx(np.pi / 2 - 2e-5, abs=1e-8)


def test_a_sector_that_is_never_reached_hides_no_fast_decay():
    pair = [
        qht.QuantumModel(initial=excited, detectors=[qht.Counter(size * np.diag([1.0, 0.0]))])
        for size in (1, 2)
    ]
    assert exponent(*pair, 1e5) == approx(1e5, rel=1e-10)
    ket = np.array([0.6, 0.8])  # where rounding reaches that sector
    pair = [
        qht.QuantumModel(initial=ket, detectors=[qht.Counter(size * np.outer(ket, ket))])
        for size in (1, 2)
    ]
    assert exponent(*pair, 30) == approx(30)
    with pytest.raises(ValueError, match="Rounding"):
        exponent(*pair, 200)


def test_orthogonal_states_are_told_apart_for_certain():
    pair = [dataclasses.replace(atom(0.0), initial=ket) for ket in (PLUS, sigma_z @ PLUS)]
    limit = qht.quantum_limit(*pair, duration=1)
    assert (limit.bayes_error, limit.exponent) == (0, np.inf)


@pytest.mark.parametrize("seed", range(4))
def test_mixed_states_get_the_best_purification(seed):
    h0, h1 = rivals(seed, "c")
    expected = uhlmann(scipy.linalg.expm(3 * two_sided(h0, h1)), h0, h1)
    assert exponent(h0, h1, 3) == approx(expected, rel=1e-10)
    assert exponent(h0, h0, 3) < 1e-12


@pytest.mark.parametrize("seed", range(4))
def test_no_error_beats_the_limit_on_random_models(seed):
    pair = rivals(seed, "c")
    records = [qht.Record(dt=1, counts=x) for x in itertools.product(range(4), repeat=2)]
    error = sum(np.exp(min(exact_filter(h, record)[0] for h in pair)) for record in records) / 2
    assert 0 < qht.quantum_limit(*pair, duration=2).bayes_error < error


@pytest.mark.slow
def test_arrays_over_bins_against_a_product_of_exponentials():
    h0, h1 = rivals(0, "h")
    drive, propagator = np.array([2.0, -1.0, 0.5]), np.eye(4)
    for value in drive:
        piece = dataclasses.replace(h1, hamiltonian=h1.hamiltonian + value * sigma_x)
        propagator = scipy.linalg.expm(two_sided(h0, piece)) @ propagator
    driven = dataclasses.replace(h1, hamiltonian=h1.hamiltonian + qht.Modulated(drive, sigma_x))
    assert exponent(h0, driven, 3) == approx(uhlmann(propagator, h0, h1), rel=1e-8)


@pytest.mark.slow
def test_a_sparse_cavity_agrees_with_its_gaussian_model_and_the_closed_form():
    def force(time):
        return jnp.cos(2 * time)

    def cavity(levels, size, start):
        a = scipy.sparse.diags(np.sqrt(np.arange(1, levels)), 1)
        ket = scipy.linalg.expm(start * (a.T - a).toarray())[:, 0]
        push = qht.Modulated(force, -size * (a + a.T) / 2**0.5)
        return qht.QuantumModel(
            hamiltonian=push + a.T @ a, initial=ket, detectors=[qht.Homodyne(a)], truncated=False
        )

    def mode(size, start):
        return qht.GaussianModel.from_quantum(
            hamiltonian=np.eye(2),
            detectors=[qht.Homodyne(LOWERING)],
            force=lambda time: jnp.stack([size * force(time), 0 * time]),
            initial_mean=[2**0.5 * start, 0.0],
        )

    def change(time, y):
        return [-(0.5 + 1j) * y[0] + 1j * np.cos(2 * time) / 2**0.5, abs(y[0]) ** 2]

    solution = scipy.integrate.solve_ivp(change, (0, 4), [0.3 + 0j, 0], rtol=1e-11, atol=1e-13)
    expected = abs(solution.y[0, -1]) ** 2 + solution.y[1, -1].real  # photons inside and outside
    assert exponent(cavity(20, 0.0, 0.0), cavity(20, 1.0, 0.3), 4) == approx(expected, rel=1e-7)
    assert exponent(mode(0.0, 0.0), mode(1.0, 0.3), 4) == approx(expected, rel=1e-7)


def test_a_truncated_oscillator_is_refused():
    a = np.diag(np.sqrt(np.arange(1, 6)), 1)
    pair = [
        qht.QuantumModel(hamiltonian=x * (a + a.T), initial=np.eye(6)[0], dissipators=[a])
        for x in (0.0, 3.0)
    ]
    with pytest.raises(ValueError, match="truncated oscillator"):
        exponent(*pair)


def test_discrete_steps_against_the_whole_entangled_state():
    rng = np.random.default_rng(0)
    isometries = np.linalg.qr(rng.normal(size=(2, 3, 4, 2, 2)) @ [1, 1j])[0].reshape(2, 3, 2, 2, 2)
    pair = [qht.DiscreteModel.sequence(x, initial=np.diag([0.7, 0.3])) for x in isometries]
    whole = [np.einsum("aij,bjk,ckl->abcil", *x[::-1]).reshape(16, 2) for x in isometries]
    a, b = (x * np.sqrt([0.7, 0.3]) for x in whole)
    assert exponent(*pair, 3) == approx(-2 * np.log(np.linalg.norm(b.conj().T @ a, "nuc")))
    with pytest.raises(ValueError, match="counts steps"):
        exponent(*pair, 4)


def test_a_mixture_has_the_mean_overlap():
    mixture = qht.MixtureModel([source(1.0), source(2.0)], weights=[0.3, 0.7])
    expected = -2 * np.log(0.3 * np.exp(-0.5) + 0.7 * np.exp(-2))
    assert exponent(source(0.0), mixture) == approx(expected)


@pytest.mark.slow
def test_derivatives_in_float32_and_si_units(float32):
    def pair(x, unit):
        detectors = [qht.Counter(unit**0.5 * sigma_minus)]
        starts = np.eye(2) / 2, np.eye(2) / 2 + (x - 2) * sigma_z / 4
        return [
            qht.QuantumModel(hamiltonian=unit * omega * sigma_x, initial=start, detectors=detectors)
            for omega, start in zip((1.0, x), starts, strict=True)
        ]

    def reference(x):
        return uhlmann(scipy.linalg.expm(2 * two_sided(*pair(x, 1))), *pair(x, 1))

    def function(x):
        return qht.quantum_limit(*pair(x, 1e9), duration=2e-9).exponent

    value, slope = jax.jit(jax.value_and_grad(function))(2.0)
    assert value == approx(reference(2.0), rel=1e-5)
    assert slope == approx((reference(2.001) - reference(1.999)) / 0.002, rel=1e-4)


@pytest.mark.parametrize(
    "h0, h1, message",
    [
        (atom(1.0), atom(1.0, efficiency=0.5), "same settings"),
        (atom(1.0), atom(1.0, phase=1.0), "same settings"),
        (source(1.0), source(1.0, dark_rate=1e-9), "same settings"),
        (source(1.0), source(1.0, local_oscillator=jnp.sin), "same settings"),
        (source(1.0), atom(1.0, detector=qht.Counter), "larger space"),
        (atom(1.0), qht.scenarios.force_detection()[0], "one kind"),
        (*qht.scenarios.qubit_readout(), "no quantum limit"),
        (*(qht.scenarios.force_detection(omega=x)[1] for x in (1.0, 2.0)), "same modes"),
        (atom(1e14), atom(1e14), "one unit of time"),
    ],
)
def test_what_has_no_limit_is_refused(h0, h1, message):
    with pytest.raises(ValueError, match=message):
        exponent(h0, h1)


def test_a_refusal_can_be_a_status():
    limit = qht.quantum_limit(atom(1.0), atom(2.0, efficiency=0.5), duration=1, throw=False)
    assert limit.status == qht.Status.DIFFERENT_DETECTORS and np.isnan(limit.bayes_error)
