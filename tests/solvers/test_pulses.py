"""Levels that only pulses link, on records that bury one of them in between."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.special

import qhtjax as qht
from qhtjax.operators import sigma_x, sigma_y, sigma_z
from tests.support import approx, costly

pytestmark = pytest.mark.usefixtures("float32")
thorough = pytest.mark.thorough

DT, SIGNAL = 0.01, 5.0
TIMES = DT * np.arange(0.5, 1600)
# Level 1 sinks by 200 nats and returns. Level 0 is then 200 nats down, until the second pulse.
CURRENTS = SIGNAL * np.where((TIMES < 4) | (TIMES > 12), 1, -1)
RECORD = qht.Record(dt=DT, increments=DT * CURRENTS)
SQUARE = np.where((TIMES < 0.2) | (abs(TIMES - 12) < 0.1), 2.0, 0)


def smooth(time, xp=jnp):
    return 2 * (xp.exp(-(((time - 0.2) / 0.1) ** 2)) + xp.exp(-(((time - 12) / 0.1) ** 2)))


def qubit(drive):
    detectors = [qht.Homodyne(SIGNAL / 2 * sigma_z)]
    return qht.QuantumModel(
        hamiltonian=qht.Modulated(drive, sigma_y), initial=[1, 0], detectors=detectors
    )


def exact(drives, currents=CURRENTS):
    """ln L by the unnormalised ket, whose amplitudes float64 holds."""
    ket, levels = np.array([1.0, 0]), SIGNAL / 2 * np.diag(sigma_z).real
    for drive, current in zip(drives, currents, strict=True):
        half = scipy.linalg.expm((-0.5j * DT * drive * sigma_y).real)
        ket = half @ (np.exp(levels * (current - levels) * DT) * (half @ ket))
    return np.log(ket @ ket)


def plain(model):
    return qht.log_likelihood(model, RECORD)


def in_pieces(model, record=RECORD, length=320):
    pieces = qht.stream(model, dt=record.dt)
    state = pieces.init()
    for first in range(0, record.bins, length):
        state = pieces.update(state, record.window(first, min(first + length, record.bins)))
    return state.log_likelihood


def up_to_the_pulse(model):
    """The third piece starts with it."""
    return in_pieces(model, length=595)


def with_spectator(drive, levels, measured=sigma_z, initial=(1, 0), **options):
    """The qubit beside a system whose levels stay linked, and which shows in no record."""
    one = scipy.sparse.eye_array(levels)
    hops = scipy.sparse.kron(np.eye(2), scipy.sparse.eye_array(levels, k=1))
    return qht.QuantumModel(
        hamiltonian=qht.Modulated(drive, scipy.sparse.kron(sigma_y, one)) + (hops + hops.T),
        initial=np.kron(initial, np.eye(levels)[0]),
        detectors=[qht.Homodyne(scipy.sparse.kron(SIGNAL / 2 * measured, one))],
        truncated=False,
        **options,
    )


def sparse(drive):
    return with_spectator(drive, 4)


def turned(drive):
    return with_spectator(drive, 4, sigma_x, np.ones(2) / 2**0.5)


def kets(drive):
    return with_spectator(drive, 40)


def hybrid(drive, rates=((0, 1), (2, 0))):
    hidden = qht.MarkovModel(rates=rates, initial=[0.5, 0.5])
    return qht.HybridModel(hidden=hidden, system=[qubit(drive), qubit(drive)])


def one_way_hybrid(drive):
    return hybrid(drive, [[0, 1], [0, 0]])


class Idle(eqx.Module):
    def init(self):
        return jnp.zeros(())

    def settings(self, state, time):
        return state

    def update(self, state, seen):
        return state


def adaptive(drive):
    detectors = [qht.Adaptive(qht.Homodyne(SIGNAL / 2 * sigma_z), Idle())]
    return qht.QuantumModel(
        hamiltonian=qht.Modulated(drive, sigma_y), initial=[1, 0], detectors=detectors
    )


@pytest.mark.parametrize(
    ("drive", "run"),
    [
        (SQUARE, plain),
        pytest.param(smooth, plain, marks=thorough),
        pytest.param(SQUARE, in_pieces, marks=thorough),
        pytest.param(SQUARE, eqx.filter_jit(plain), marks=thorough),
    ],
)
def test_a_level_comes_back_between_two_pulses(drive, run):
    expected = exact(drive(TIMES, np) if callable(drive) else drive)
    assert run(qubit(drive)) == approx(expected, abs=3e-3)


@pytest.mark.parametrize(
    ("build", "run"),
    costly(
        [
            (sparse, plain),
            (sparse, up_to_the_pulse),
            (sparse, eqx.filter_jit(plain)),
            (turned, plain),
            (kets, plain),
            (kets, eqx.filter_jit(plain)),
            (hybrid, plain),
            (hybrid, up_to_the_pulse),
            (hybrid, eqx.filter_jit(plain)),
            (one_way_hybrid, plain),
            (adaptive, plain),
        ],
        *range(1, 11),
    ),
)
def test_other_filters_bring_it_back_too(build, run):
    assert run(build(SQUARE)) == approx(exact(SQUARE), abs=3e-3)


@pytest.mark.parametrize(
    ("build", "run"),
    costly(
        [(x, qht.retrofilter) for x in (qubit, sparse, hybrid, adaptive)]
        + [(qubit, qht.weak_values)],
        *range(1, 5),
    ),
)
def test_an_effect_comes_back_between_two_pulses(build, run):
    """Back from the second pulse, level 0 of the effect sinks by 200 nats and returns."""
    currents = SIGNAL * np.where(abs(TIMES - 10) < 2, -1, 1)
    found = run(build(SQUARE), qht.Record(dt=DT, increments=DT * currents), save_every=700)
    assert found.log_likelihood == approx(exact(SQUARE, currents), abs=3e-3)


@thorough
@pytest.mark.parametrize("build", [qubit, sparse, hybrid])
def test_the_derivative_by_a_pulse(build):
    found = jax.grad(lambda size: plain(build(size * SQUARE.astype(np.float32))))(1.0)
    assert found == approx((exact(1.001 * SQUARE) - exact(0.999 * SQUARE)) / 0.002, rel=3e-3)


@pytest.mark.parametrize(
    "run",
    costly(
        [
            qht.log_likelihood,
            eqx.filter_jit(qht.log_likelihood),
            lambda *both: qht.retrofilter(*both).log_likelihood,
            lambda *both: in_pieces(*both, length=150),
        ],
        *range(1, 4),
    ),
)
def test_a_discrete_level_comes_back_between_two_turns(run):
    probe = np.array([np.diag([0.9, 0.1]), np.diag([0.1, 0.9])]) ** 0.5
    steps = np.array([probe @ [[0.8, -0.6], [0.6, 0.8]]] + [probe] * 299)
    outcomes = np.repeat([0, 1, 0], [100, 200, 100])
    ket = np.array([1.0, 0])
    for step, outcome in enumerate(outcomes):
        ket = steps[step % 300, outcome] @ ket
    model = qht.DiscreteModel.sequence(steps, initial=[1, 0], cycle=True)
    assert run(model, qht.Record(outcomes=outcomes)) == approx(np.log(ket @ ket), abs=1e-3)


@thorough
def test_a_level_comes_back_behind_a_detector():
    fast = qht.DetectedModel(qubit(SQUARE), bandwidths=100, white_noise=0.1)
    assert plain(fast) == approx(787.3406, abs=3e-3)  # by float64, which needs to hold nothing up
    with pytest.raises(ValueError, match="remembers more"):
        plain(qht.DetectedModel(qubit(SQUARE), bandwidths=5, white_noise=0.1))


@pytest.mark.parametrize("pulsed", costly([False, True], 1))
def test_a_coherent_state_decays_unrefused(pulsed):
    """Its upper levels sink into doubt, and the record sees only its amplitude."""
    levels, times = 8, TIMES * 2
    lowering, numbers = np.diag(np.arange(1, levels) ** 0.5, 1), np.arange(levels)
    ket = 0.3**numbers / scipy.special.factorial(numbers) ** 0.5
    drive = np.where(abs(times - 25) < 0.5, 0.3, 0) * pulsed
    cavity = qht.QuantumModel(
        hamiltonian=qht.Modulated(drive, 1j * (lowering.T - lowering)) if pulsed else None,
        initial=ket / np.linalg.norm(ket),
        detectors=[qht.Homodyne(lowering, efficiency=0.5)],
    )
    amplitude, expected = 0.3, 0.0
    for each in drive:
        middle = amplitude + DT * (each - amplitude / 2)
        amplitude += 2 * DT * (each - middle / 2)
        expected -= middle**2 * 2 * DT
    record = qht.Record(dt=2 * DT, increments=0 * times)
    assert qht.log_likelihood(cavity, record) == approx(expected, abs=1e-3)


@thorough
def test_a_level_that_a_faint_tail_has_fed_is_refused():
    with pytest.raises(ValueError, match="range of a float"):
        plain(qubit(np.where(TIMES < 0.2, 2.0, 1e-20)))
