"""Files as each version of a format wrote them, which every later release must open whole."""

from pathlib import Path

import equinox as eqx
import numpy as np

import qhtjax as qht
from qhtjax.operators import ground, sigma_minus, sigma_x

HERE = Path(__file__).parent


def models():
    flip = qht.FiniteStateController(settings=[[0.5], [-0.5]], transitions=[[1], [0]])
    atom = qht.QuantumModel(
        hamiltonian=qht.Modulated(2.0, sigma_x),
        initial=ground,
        detectors=[qht.Homodyne(sigma_minus, phase=1.0), qht.Heterodyne(sigma_minus)],
    )
    steered = qht.QuantumModel(
        initial=ground, detectors=[qht.Adaptive([qht.Counter(sigma_minus)], flip)]
    )
    switch = qht.MarkovModel(rates=[[0, 1], [2, 0]], initial=[0.5, 0.5])
    telegraph = qht.MarkovModel(rates=[[0, 1], [2, 0]], initial=[1, 0], signals=[0, 3])
    return {
        "quantum": [atom, steered],
        "gaussian": qht.GaussianModel(
            dynamics=-1.0,
            process_noise=1.0,
            observation=2.0,
            initial_mean=[0.0],
            initial_covariance=0.5,
        ),
        "hybrid": qht.HybridModel(hidden=switch, system=[atom, atom]),
        "discrete": qht.DiscreteModel(kraus=[np.diag([1, 0]), np.diag([0, 1])], initial=[0.6, 0.8]),
        "mixture": qht.MixtureModel([telegraph, telegraph], weights=[0.25, 0.75]),
        "detected": qht.DetectedModel(telegraph, bandwidths=3.0, white_noise=0.1),
        "calibration": qht.Calibration(gain=2.0, offset=0.5),
    }


def test_models_of_version_1():
    assert eqx.tree_equal(qht.load(HERE / "models-1.qht"), models())


def test_records_of_version_1():
    record = qht.read_record(HERE / "record-1.npz")
    assert (record.dt, record.start) == (0.5, 2.0)
    assert np.ravel(record.increments).tolist() == [0.25, 0, -0.5]
    assert np.ravel(record.counts).tolist() == [1, 0, 2]
    assert np.ravel(record.observed).tolist() == [True, False, True]

    tags = qht.read_record(HERE / "tags-1.npz")
    assert (tags.ticks.tolist(), tags.channels.tolist()) == ([7, 2**53 + 1], [1, 0])
    assert (tags.resolution, tags.duration, tags.dead_time) == (1e-12, 1e4, (78e-9, 78e-9))
