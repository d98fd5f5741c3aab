"""Hybrid models, against the same system with its hidden state as a quantum register."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qhtjax as qht
from qhtjax.models.interface import Clock
from qhtjax.operators import destroy, fock, ground, sigma_minus, sigma_x, sigma_z
from tests.support import KEY, PLUS, approx, assert_mean, costly, exact_filter, mean_state

RATES, START = np.array([[0, 0.7], [1.1, 0]]), np.array([0.4, 0.6])
RNG = np.random.default_rng(0)


def atom(drive, brightness=1.0):
    return qht.QuantumModel(
        hamiltonian=drive * sigma_x,
        initial=ground,
        detectors=[
            qht.Homodyne(0.7 * sigma_minus, efficiency=0.8, phase=1.2),
            qht.Counter(brightness * sigma_minus, dark_rate=0.2),
        ],
    )


def switched(*atoms, rates=RATES):
    return qht.HybridModel(hidden=qht.MarkovModel(rates=rates, initial=START), system=atoms)


def register(atoms, rates=RATES):
    """One quantum model, whose first factor is the hidden state."""

    def blocks(operator):
        return sum(
            np.kron(np.diag(x), operator(each)) for x, each in zip(np.eye(2), atoms, strict=True)
        )

    homodyne, counter = (blocks(lambda each, k=k: each.detectors[k].operator) for k in (0, 1))
    jumps = [np.kron(rates[0, 1] ** 0.5 * sigma_minus, np.eye(2))]
    return qht.QuantumModel(
        hamiltonian=blocks(lambda each: each.hamiltonian),
        initial=np.kron(np.diag(START), np.outer(ground, ground)),
        detectors=[
            qht.Homodyne(homodyne, efficiency=0.8, phase=1.2),
            qht.Counter(counter, dark_rate=0.2),
        ],
        dissipators=[*jumps, np.kron(rates[1, 0] ** 0.5 * sigma_minus.T, np.eye(2))],
    )


ATOMS = atom(0.3, 0.6), atom(1.2)
RECORD = qht.Record(dt=0.05, increments=RNG.normal(0, 0.22, 20), counts=np.arange(20) % 8 == 7)


def test_a_switched_atom():
    observables = [sigma_minus, lambda x: x, lambda x: jnp.where(x == 1, sigma_z, 0.0)]
    result = qht.filter(switched(*ATOMS), RECORD, observables=observables)
    total, state = exact_filter(register(ATOMS), RECORD, 8)
    blocks = np.stack([state[:2, :2], state[2:, 2:]])
    assert result.log_likelihood == approx(total, abs=2e-3)
    np.testing.assert_allclose(result.final_state, blocks, atol=5e-4)
    expected = [blocks.sum(0)[0, 1], blocks[1].trace(), blocks[1, 0, 0] - blocks[1, 1, 1]]
    np.testing.assert_allclose(result.expectations[-1], expected, atol=1e-3)
    clicks = 0.2 + 0.36 * blocks[0, 0, 0].real + blocks[1, 0, 0].real
    assert result.signals[-1, 1] == approx(clicks, abs=1e-3)


@pytest.mark.thorough
def test_draws_follow_the_likelihood():
    """E₀[Λ] = 1, and the mean state solves the master equation, within 4 standard errors."""
    h0, h1 = switched(*ATOMS), switched(atom(0.5, 0.7), atom(1.0))
    result = qht.simulate(h0, key=KEY, dt=0.05, duration=1, trajectories=8192)
    assert_mean(np.exp(qht.log_likelihood_ratio(h0, h1, result.record)), 1)
    assert_mean(result.final_state[:, 1], mean_state(register(ATOMS), 1)[2:, 2:], bias=3e-4)


@pytest.mark.thorough
def test_fast_switching_takes_substeps():
    rates, record = 12 * RATES, RECORD.window(0, 8)
    total = exact_filter(register(ATOMS, rates), record, 8)[0]
    assert qht.log_likelihood(switched(*ATOMS, rates=rates), record) == approx(total, abs=2e-3)
    with pytest.raises(ValueError, match="too coarse"):
        qht.log_likelihood(switched(*ATOMS, rates=rates), record, solver=qht.Splitting(substeps=1))


@pytest.mark.slow
@pytest.mark.thorough
def test_time_dependence_streams_and_gradients():
    """A hidden state that does nothing leaves the quantum model's likelihood."""

    def spin(drive):
        hamiltonian = qht.Modulated(lambda t: drive * jnp.cos(t), sigma_x)
        return qht.QuantumModel(
            hamiltonian=hamiltonian, initial=PLUS * [1, 1j], detectors=[qht.Homodyne(sigma_z)]
        )

    def hybrid(drive):
        hidden = qht.MarkovModel(rates=RATES, initial=START)
        return qht.HybridModel(hidden=hidden, system=lambda x: spin(drive + 0.0 * x.astype(float)))

    record = qht.Record(dt=0.05, increments=RECORD.increments)
    found, expected = (
        jax.jit(jax.value_and_grad(lambda x, build=build: qht.log_likelihood(build(x), record)))(
            0.8
        )
        for build in (hybrid, spin)
    )
    np.testing.assert_allclose(found, expected, atol=1e-10)
    pieces = qht.stream(hybrid(0.8), dt=0.05)
    state = pieces.update(pieces.update(pieces.init(), record.window(0, 10)), record.window(10))
    assert state.log_likelihood == approx(expected[0], abs=1e-10)


@pytest.mark.slow
@pytest.mark.thorough
def test_terms_in_a_plain_diffeqsolve():
    model, dt = qht.scenarios.magnetometer()[1], 1 / 2048
    increments = np.random.default_rng(1).normal(0, dt**0.5, (256, 1))
    path = jnp.cumulative_sum(increments, axis=0, include_initial=True)
    control = diffrax.LinearInterpolation(dt * jnp.arange(257.0), path)
    terms = model.terms(control, stratonovich=True)
    end = diffrax.diffeqsolve(terms, diffrax.Heun(), 0, 256 * dt, dt, model.to_coordinates()).ys[0]
    weights, _ = model.marginals(model.from_coordinates(end))
    expected = qht.log_likelihood(model, qht.Record(dt=dt, increments=increments))
    assert np.log(weights.sum()) == approx(expected, abs=1e-3)  # Heun drops about 4e-4


def spin_in(hidden, hamiltonian, detector=None):
    detectors = [detector or (lambda x: qht.Homodyne(0.1 * sigma_z))]

    def spin(x):
        x = x.astype(float)
        return qht.QuantumModel(
            hamiltonian=hamiltonian(x), initial=ground, detectors=[detectors[0](x)]
        )

    return qht.HybridModel(hidden=hidden, system=spin)


@pytest.mark.thorough
def test_what_the_cells_cannot_follow_is_refused():
    """A fast switch during an early pulse, a switched dark rate, and a slow field's dephasing."""
    fast = qht.MarkovModel(rates=100 * RATES, initial=START)
    pulsed = spin_in(
        fast, lambda x: qht.Modulated(lambda t: 4 * x * (t < 0.2).astype(float), sigma_x)
    )
    slow = qht.MarkovModel(rates=RATES, initial=START)
    blinking = spin_in(slow, lambda x: None, lambda x: qht.Counter(sigma_minus, dark_rate=59 * x))
    clock = Clock(0.1, 10)
    for model in (pulsed, blinking):
        stepper = model.plan(
            clock, solver=qht.Splitting(substeps=1), dtype=float, max_counts=4, draws=False
        )
        assert stepper.status == qht.Status.TOO_COARSE

    field = qht.DiffusionModel(
        drift=0, diffusion=0, initial=lambda x: jnp.exp(-(x**2) / 2), grid=qht.Axis(-6, 6, 36)
    )
    with pytest.raises(ValueError, match="more `points`"):
        qht.log_likelihood(
            spin_in(field, lambda x: x * sigma_x), qht.Record(dt=0.04, increments=np.zeros(256))
        )


def pushed_mirror(levels, points, truncated=None):
    """`scenarios.force_detection` in the Fock basis: Eqs. 36 to 39."""
    a = destroy(levels)
    q = (a + a.T) / 2**0.5
    force = qht.DiffusionModel(
        drift=lambda x: -x / 2,
        diffusion=1.0,
        initial=lambda x: jnp.exp(-(x**2) / 2),
        grid=qht.Axis(-5.5, 5.5, points),
    )
    return qht.HybridModel(
        hidden=force,
        system=lambda x: qht.QuantumModel.from_variances(
            c=q,
            Q=0.25,
            R=0.25,
            hamiltonian=a.T @ a - x * q,
            initial=fock(levels, 0),
            truncated=truncated,
        ),
    )


def pushed_particle(points):
    """The same as a classical diffusion of (q, p, x), in which q has no noise."""
    return qht.DiffusionModel(
        drift=lambda z: jnp.stack([z[1], z[2] - z[0], -z[2] / 2]),
        diffusion=[0.0, 1.0, 1.0],
        observation=lambda z: 2 * z[0],
        initial=lambda z: jnp.exp(-(z[0] ** 2) - z[1] ** 2 - z[2] ** 2 / 2),
        grid=[
            qht.Axis(-4.6, 4.6, points),
            qht.Axis(-8, 8, points),
            qht.Axis(-5.5, 5.5, points // 2),
        ],
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    "models",
    costly(
        [
            lambda: map(pushed_mirror, (6, 18), (12, 14), (False, None)),
            lambda: map(pushed_particle, (26, 48)),
        ],
        1,
    ),
    ids=["hybrid", "zakai"],
)
def test_force_detection_converges_to_kalman_bucy(models):
    """Bins, cut-off and grid are refined together."""
    mirror, pushed = qht.scenarios.force_detection()
    record = qht.simulate(pushed, key=KEY, dt=0.025, duration=1).record

    def error(model, record):
        exact = qht.log_likelihood_ratio(mirror, pushed, record)
        return abs(qht.log_likelihood_ratio(mirror, model, record) - exact)

    coarse, fine = map(error, models(), (record.rebin(4), record))
    assert fine < coarse / 4 and fine < 1e-3


@pytest.mark.slow
def test_too_few_levels_are_refused():
    with pytest.raises(ValueError, match="top of a truncated oscillator"):
        qht.log_likelihood(pushed_mirror(6, 12), qht.Record(dt=0.1, increments=np.zeros(10)))


@pytest.mark.parametrize(
    ("hidden", "system", "message"),
    [
        ({"signals": [0, 1]}, ATOMS, "no signals"),
        ({}, ATOMS[:1], "a model for each state"),
        ({}, lambda x: ATOMS[x], "JAX can trace"),
        ({}, lambda x: sigma_x, "must give a `qht.QuantumModel`"),
    ],
)
def test_bad_input(hidden, system, message):
    with pytest.raises(ValueError, match=message):
        qht.HybridModel(hidden=qht.MarkovModel(rates=RATES, initial=START, **hidden), system=system)
