"""Levels that only pulses link, on records that bury one of them in between."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import qhtjax as qht
from qhtjax.operators import sigma_y, sigma_z
from tests.support import approx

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


def exact(drives):
    """ln L by the unnormalised ket, whose amplitudes float64 holds."""
    ket, levels = np.array([1.0, 0]), SIGNAL / 2 * np.diag(sigma_z).real
    for drive, current in zip(drives, CURRENTS, strict=True):
        half = scipy.linalg.expm((-0.5j * DT * drive * sigma_y).real)
        ket = half @ (np.exp(levels * (current - levels) * DT) * (half @ ket))
    return np.log(ket @ ket)


def plain(model):
    return qht.log_likelihood(model, RECORD)


def in_pieces(model):
    pieces = qht.stream(model, dt=DT)
    state = pieces.init()
    for first in range(0, RECORD.bins, 320):
        state = pieces.update(state, RECORD.window(first, first + 320))
    return state.log_likelihood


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


@thorough
def test_a_level_that_a_faint_tail_has_fed_is_refused():
    with pytest.raises(ValueError, match="range of a float"):
        plain(qubit(np.where(TIMES < 0.2, 2.0, 1e-20)))
