"""The work that both sides do."""

from typing import NamedTuple

import numpy as np
import scipy.integrate

DT, EFFICIENCY, DRIVE, RIVAL_DRIVE = 0.01, 0.6, 2.0, 1.0


class Workload(NamedTuple):
    """A driven, damped system.

    With `test`, qhtjax also runs a second filter and counts errors. The peer only simulates.
    """

    dimension: int
    detection: str
    test: bool
    bins: int
    trajectories: tuple[int, int]  # on a CPU and on a GPU
    targets: tuple[float, float] | None = None


WORKLOADS = {
    "qubit": Workload(2, "homodyne", True, 400, (2**16, 2**22), targets=(3, 10)),
    "qubit-heterodyne": Workload(2, "heterodyne", True, 400, (2**15, 2**21)),
    "qubit-counting": Workload(2, "counting", True, 400, (2**16, 2**22)),
    "levels-4": Workload(4, "homodyne", False, 200, (2**13, 2**18)),
    "levels-8": Workload(8, "homodyne", False, 200, (2**11, 2**16)),
    "levels-16": Workload(16, "homodyne", False, 100, (2**9, 2**14)),
    "levels-64": Workload(64, "homodyne", False, 100, (2**3, 2**9)),
}


GRADIENT_WORKLOADS = {
    "qubit-gradient": Workload(2, "homodyne", False, 400, (2**17, 2**20), targets=(2, 2)),
}


class Records(NamedTuple):
    """Log-likelihoods of records of a linear Gaussian model."""

    records: int
    bins: int
    targets: tuple[float, float]


KALMAN_WORKLOADS = {
    "kalman-batch": Records(10_000, 1000, targets=(10, 10)),
    "kalman-long": Records(1, 1_000_000, targets=(15, 15)),
}


class Chains(NamedTuple):
    """Log-likelihoods of records of a hidden Markov chain."""

    states: int
    records: int
    bins: int
    targets: tuple[float, float]


MARKOV_WORKLOADS = {
    "markov-2": Chains(2, 10_000, 1000, targets=(4, 4)),
    "markov-16": Chains(16, 4000, 1000, targets=(4, 4)),
    "markov-128": Chains(128, 1000, 500, targets=(2, 2)),
}


def operators(dimension: int, drive: float) -> tuple[np.ndarray, np.ndarray]:
    """H and L of a weakly anharmonic oscillator, which is a qubit at dimension 2."""
    levels = np.arange(dimension)
    lowering = np.diag(np.sqrt(levels[1:]), 1)
    kerr = np.diag(0.1 * levels * (levels - 1) / dimension)
    return drive / 2 * (lowering + lowering.T) + kerr, lowering


def mean_quanta(workload: Workload, drive: float = DRIVE) -> float:
    """⟨L†L⟩ at the end, from the master equation, against which both sides are checked."""
    hamiltonian, jump = operators(workload.dimension, drive)
    drift = -1j * hamiltonian - jump.T @ jump / 2

    def change(_: float, flat: np.ndarray) -> np.ndarray:
        state = flat.reshape(jump.shape)
        return (drift @ state + state @ drift.conj().T + jump @ state @ jump.T).ravel()

    vacuum = np.eye(1, jump.size, dtype=complex)[0]
    final = scipy.integrate.solve_ivp(change, (0, workload.bins * DT), vacuum, rtol=1e-8).y[:, -1]
    return float(np.trace(jump.T @ jump @ final.reshape(jump.shape)).real)
