"""Physically realizable ensembles, against the paper's scheme and against algebra."""

import decimal
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.polynomial import polynomial as poly
from numpy.testing import assert_allclose

import qhtjax as qht
from qhtjax.operators import excited, ground, sigma_minus, sigma_plus, sigma_x, sigma_z
from tests.support import KEY, assert_mean, atom, density_matrix, random_matrix, superoperators

ANGLES = np.array([2.9744013181368825, -1.4268573555876016, -2.596850768331008])
OTHER_ANGLES = np.array([2.881306671997126, -1.9889356488229755, -2.6360727442381675])
EQ_68 = np.array([[-0.07812, -0.1804], [-0.3684, 0.2552], [0.06446, 0.6158]])
OCCUPATIONS = [0.7944394142212748, 0.054478487337856894, 0.15108209844086834]


def qubit(gamma=1.0, ratio=0.05, **more):
    losses = [gamma**0.5 * sigma_minus, (ratio * gamma) ** 0.5 * sigma_plus]
    return qht.QuantumModel(initial=ground, dissipators=losses, **more)


def kets(angles):
    return jnp.stack([jnp.cos(angles / 2), jnp.sin(angles / 2)], 1)


def bloch_angles(ensemble):
    return np.angle((ensemble.states @ np.array([1, 1j])) ** 2)


def find(model, starts=128, **options):
    return qht.find_ensembles(model, key=KEY, starts=starts, **options)


def assert_realizable(model, ensemble, tolerance=1e-10):
    """The defining equation, and that of each setting of the detectors, from superoperators."""
    lindbladian = superoperators(model)[0]
    tolerance *= abs(lindbladian).max()
    states = np.array([density_matrix(ket).ravel() for ket in ensemble.states])
    flows = ensemble.rates - np.diag(ensemble.rates.sum(1))
    assert_allclose(states @ lindbladian.T, flows @ states, atol=tolerance)
    assert_allclose(ensemble.occupations @ flows, 0, atol=tolerance)
    assert ensemble.rates.min() >= 0 and ensemble.occupations.min() > 0
    (scheme,) = ensemble.detectors
    for j, targets in enumerate(scheme.controller.transitions):
        watched = qht.QuantumModel(
            hamiltonian=model.hamiltonian, initial=model.initial, detectors=scheme.in_state(j)
        )
        same, _, clicks = superoperators(watched)
        assert_allclose(same, lindbladian, atol=tolerance)
        rates = np.zeros(len(states))
        for click, target in zip(clicks, targets, strict=True):
            rate = (click @ states[j])[:: model.dimension + 1].sum().real
            assert_allclose(click @ states[j], rate * states[target], atol=tolerance)
            rates[target] += rate
        assert_allclose(rates, ensemble.rates[j], atol=tolerance)


@pytest.mark.parametrize("gamma", [1.0, 4e9])
def test_random_starts_reach_equation_68(gamma):
    for key in jax.random.split(KEY, 3):
        fit = qht.fit_oscillators(qubit(gamma), kets(ANGLES), key=key)
        assert_allclose(fit.oscillators, EQ_68 * gamma**0.5, atol=1e-4 * gamma**0.5)
        assert fit.residual < 1e-10
        assert_allclose(fit.detectors[0].controller.settings, fit.oscillators)


@pytest.mark.slow
def test_the_fitted_scheme_keeps_the_state_on_the_ensemble():
    states = np.asarray(kets(ANGLES))
    detectors = qht.fit_oscillators(qubit(), states).detectors
    model = qht.QuantumModel(initial=states[0], detectors=detectors)
    run = qht.simulate(
        model, key=KEY, dt=0.25, duration=30, trajectories=2000, save_states=True, save_every=20
    )
    # Each click leads on, so their number says where the state must be.
    where = np.cumsum(np.asarray(run.record.counts).sum(-1), 1)[:, 19::20] % 3
    assert_allclose(run.states[:, 1:], (states[:, :, None] * states[:, None])[where], atol=1e-7)
    assert_mean(np.eye(3)[where[:, -1]], OCCUPATIONS)


def test_the_residual_is_that_of_equations_59_to_67():
    rng = np.random.default_rng(0)
    states, amplitudes = np.asarray(kets(rng.normal(size=3))), rng.normal(size=(3, 2))
    down, up, one = 3**0.5 * sigma_minus, 0.15**0.5 * sigma_plus, np.eye(2)
    found = qht.ensemble_residual(qubit(3.0), states, amplitudes)
    for j, (a, b) in enumerate(amplitudes):
        wait = (down.T @ down + up.T @ up + 2 * a * down + 2 * b * up + (a * a + b * b) * one) / 2
        maps = [wait / 3.15, (down + a * one) / 3.15**0.5, (up + b * one) / 3.15**0.5]
        targets = states[[j, (j + 1) % 3, (j + 1) % 3]]
        crossed = [np.linalg.det([x @ states[j], y]) for x, y in zip(maps, targets, strict=True)]
        assert_allclose(np.linalg.norm(found[j], axis=(1, 2)), np.abs(crossed), atol=1e-14)


def test_derivatives_of_the_residual_and_of_the_fit():
    def missed(x):
        model = qubit(ratio=0.05 + x, hamiltonian=x * sigma_x)
        return (qht.ensemble_residual(model, kets(ANGLES + x), EQ_68 + x) ** 2).sum()

    def amplitude(gamma):
        fit = qht.fit_oscillators(qubit(gamma), kets(ANGLES), optimizer=optax.sgd(0.1))
        return fit.oscillators[1, 0].real

    missed = jax.jit(jax.value_and_grad(missed))
    slope = (missed(0.1 + 1e-6)[0] - missed(0.1 - 1e-6)[0]) / 2e-6
    assert_allclose(missed(0.1)[1], slope, rtol=1e-7)
    assert_allclose(jax.jit(jax.grad(amplitude))(4.0), -0.3683630644841175 / 4, rtol=1e-9)


def test_states_that_are_no_ensemble_are_refused():
    with pytest.raises(ValueError, match="No local oscillators"):
        qht.fit_oscillators(qubit(), kets(ANGLES[::-1]))
    fit = qht.fit_oscillators(qubit(), kets(ANGLES[::-1]), throw=False)
    assert fit.status == qht.Status.NOT_AN_ENSEMBLE and np.isnan(fit.oscillators).all()
    assert qht.fit_oscillators(qubit(), kets(ANGLES.round(3))).residual > 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [1.0, 0.3, 2e9])
def test_the_four_real_three_cycles(gamma, float32):
    found = find(qubit(gamma), size=3, real=True)
    angles = sorted(bloch_angles(each).tolist() for each in found)
    assert_allclose(angles, [-ANGLES, -OTHER_ANGLES, OTHER_ANGLES, ANGLES], atol=1e-10)
    paper = max(found, key=lambda each: bloch_angles(each)[0])
    assert_allclose(paper.occupations, OCCUPATIONS, atol=1e-10)
    assert_allclose(paper.oscillators / gamma**0.5, EQ_68, atol=1e-4)
    for each in found:
        assert each.isolated
        assert_realizable(qubit(gamma), each)


@pytest.mark.slow
@pytest.mark.parametrize(("ratio", "count"), [(0.0557, 4), (0.0558, 0), (0.06, 0), (18, 4)])
def test_cycles_end_at_the_known_threshold(ratio, count):
    assert len(find(qubit(ratio=ratio), size=3, real=True)) == count  # 9 ± 4√5


@pytest.mark.slow
def test_a_kept_counter_leaves_the_loss_to_the_scheme():
    """Between its clicks, the mean of the ensemble is the filter's steady state."""
    model = qubit(detectors=[qht.Counter(0.5**0.5 * sigma_minus)])
    found = find(model, size=3, real=True)
    assert len(found) == 4
    lindbladian, _, (click,) = superoperators(model)
    values, vectors = np.linalg.eig(lindbladian - click)
    steady = vectors[:, values.real.argmax()].reshape(2, 2)
    for each in found:
        mean = each.states.T @ (each.occupations[:, None] * each.states)
        assert_allclose(mean, steady / steady.trace(), atol=1e-10)
        assert_allclose([x.operator for x in each.detectors[0].detectors], model.dissipators)
    whole = find(model, size=3, real=True, keep_detectors=False)
    assert len(whole) == 4
    assert_realizable(model, whole[0])


def real_roots(polynomial):
    """Their number, by Sturm's theorem."""
    chain = [polynomial, poly.polyder(polynomial)]
    while len(chain[-1]) > 1:
        chain.append(-poly.polydiv(*chain[-2:])[1])
    left, right = (np.array([p[-1] * x ** len(p) > 0 for p in chain]) for x in (-1, 1))
    return np.diff(left).sum() - np.diff(right).sum()


def three_cycles_of_the_atom(omega):
    """Counted as the real roots of polynomials, with no search.

    A three-cycle spans a plane through the steady state that the Bloch equation leaves invariant.
    On that plane's circle, each state fixes the next: where its velocity meets the circle again.
    """
    bloch = np.array([[-0.5, 0, 0], [0, -0.5, -omega], [0, omega, -1]])
    steady, points = np.linalg.solve(bloch, [0, 0, 1]), 0
    values, normals = np.linalg.eig(bloch.T)
    for normal in normals.T[values.imag == 0].real:
        centre = normal * (normal @ steady)
        axes = [[0.6, 0.8], [-0.8, 0.6]] @ np.linalg.svd(normal[None])[2][1:]
        axes *= np.sqrt(1 - centre @ centre)
        # At the point (2t, 1 - t²)/(1 + t²), a chord along (a, b) ends at -(b + at)/(a - bt).
        position = np.column_stack([*axes, centre - steady]) @ [[0, 2, 0], [1, 0, -1], [1, 0, 1]]
        a, b = np.vectorize(decimal.Decimal)(axes @ bloch @ position)
        with decimal.localcontext(prec=400):
            step = -poly.polyadd(b, poly.polymulx(a)), poly.polysub(a, poly.polymulx(b))
            top, bottom = step
            for sign in -1, 0, 1:  # the fixed points of the third power, less those of the first
                points += sign and sign * real_roots(poly.polysub(top, poly.polymulx(bottom)))
                terms = [reduce(np.convolve, [top] * k + [bottom] * (3 - k)) for k in range(4)]
                top, bottom = (coefficients @ np.array(terms) for coefficients in step)
    return points / 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("omega", "count"),
    [(0.2818, 0), (0.2816, 2), (0.2476, 2), (0.2474, 6), (0.1839, 6), (0.1837, 8)],
)
def test_the_driven_atoms_three_cycles(omega, count):
    found = find(atom(omega), size=3, starts=384)
    assert len(found) == three_cycles_of_the_atom(omega) == count
    for each in found:
        assert_realizable(atom(omega), each)


@pytest.mark.slow
def test_a_weak_drive_and_a_change_of_basis_and_precision():
    assert len(find(atom(0.01), size=3, starts=384)) == 8
    turn = np.linalg.qr(random_matrix(np.random.default_rng(1), 2))[0]
    drive, decay = ((turn @ x @ turn.conj().T).astype(np.complex64) for x in (sigma_x, sigma_minus))
    model = qht.QuantumModel(
        hamiltonian=1e8 * drive, initial=ground, dissipators=[1e9**0.5 * decay]
    )
    assert len(find(model, size=3, starts=384)) == 6


@pytest.mark.slow
def test_ensembles_with_every_transition_form_a_continuum():
    for model in atom(0.2), qubit(ratio=0.02, hamiltonian=0.02 * sigma_x):
        found = find(model, size=3, cyclic=False, samples=5)
        assert len(found) == 5 and not any(each.isolated for each in found)
        for each in found:
            assert_realizable(model, each)
    controller = each.detectors[0].controller
    options = {"transitions": controller.transitions, "mixing": controller.mixing}
    fit = qht.fit_oscillators(model, each.states, **options)
    assert_allclose(fit.oscillators, each.oscillators, atol=1e-9)


@pytest.mark.slow
def test_a_classical_qutrit_in_a_hidden_basis():
    rates = np.array([[0, 1, 0.2], [0.5, 0, 0.7], [0.3, 0.9, 0]])
    turn = np.linalg.qr(random_matrix(np.random.default_rng(2), 3))[0].T
    jumps = [rates[j, k] ** 0.5 * np.outer(turn[k], turn[j].conj()) for j, k in np.argwhere(rates)]
    energies = turn.T @ np.diag([0, 1, 2.5]) @ turn.conj()
    model = qht.QuantumModel(hamiltonian=energies, initial=turn[0], dissipators=jumps)
    (found,) = find(model, size=3, cyclic=False)
    order = abs(found.states @ turn.conj().T).argmax(1)
    assert_allclose(found.rates, rates[np.ix_(order, order)], atol=1e-10)
    assert_realizable(model, found)
    assert find(model, size=2) == []


def test_bad_input_names_its_fix():
    varying = qubit(hamiltonian=qht.Modulated(jnp.cos, sigma_z))
    for call, message in [
        (lambda: find(varying, size=2), "depend on time"),
        (lambda: find(qht.QuantumModel(initial=ground), size=2), "no channel"),
        (lambda: find(qubit(), size=0), "`size`"),
        (lambda: find(qubit(), size=1000), "limited"),
        (lambda: find(atom(1.0), size=2, keep_detectors=True), "plain counters"),
        (lambda: jax.jit(lambda x: find(qubit(x), size=2))(1.0), "cannot be traced"),
        (lambda: qht.ensemble_residual(qubit(), [ground, excited], EQ_68), r"\(2, 2\)"),
        (lambda: qht.ensemble_residual(qubit(), np.eye(3), EQ_68), "must be kets"),
        (lambda: qht.fit_oscillators(qubit(), [ground, 0 * ground]), "not zero"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
