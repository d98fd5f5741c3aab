"""The work that qhtjax and its peers both do, and the ratios of speed to reach."""

import dataclasses

import numpy as np
import scipy.special

DRIVE, RIVAL_DRIVE = 2.0, 1.0
BOTH = ("dynamiqs", "qutip")


@dataclasses.dataclass(frozen=True)
class Workload:
    """A driven, damped oscillator, which is a qubit at size 2, or a classical model.

    Pairs are for a CPU and for an H100.
    """

    task: str  # the function that each side has for it
    size: int  # levels, or states
    bins: int
    trajectories: tuple[int, int]  # for qhtjax: about half a second at the target rate
    targets: tuple[float, float] | None
    batches: tuple[int, ...] = ()  # what dynamiqs tries on each thread of a CPU, the best first
    peers: tuple[str, ...] = BOTH
    detection: str = "homodyne"
    efficiency: float = 0.6
    dt: float = 0.01
    quanta: float = 0  # of the coherent state at the start
    first_call: float = np.inf  # the most seconds
    jit: bool = False
    backend: str = "auto"

    @property
    def duration(self) -> float:
        return self.bins * self.dt

    @property
    def lowering(self) -> np.ndarray:
        return np.diag(np.sqrt(np.arange(1, self.size)), 1)

    def hamiltonian(self, drive: float = DRIVE) -> np.ndarray:
        levels = np.arange(self.size)
        kerr = np.diag(0.1 * levels * (levels - 1) / self.size)
        return drive / 2 * (self.lowering + self.lowering.T) + kerr

    @property
    def ket(self) -> np.ndarray:
        levels = np.arange(self.size)
        logs = scipy.special.xlogy(levels, self.quanta) - scipy.special.gammaln(levels + 1)
        return np.sqrt(scipy.special.softmax(logs))

    def noise(self) -> np.ndarray:
        """One record of a current that every side can make for itself."""
        return np.random.default_rng(0).standard_normal(self.bins, np.float32) * self.dt**0.5

    def tiny(self) -> "Workload":
        few = min(max(self.trajectories[0] >> 6, 4), self.trajectories[0], 4096)
        return dataclasses.replace(
            self, bins=min(self.bins, 30_000), trajectories=(few, few), batches=self.batches[:1]
        )


def _errors(detection: str, power: int, targets: tuple | None, **rest: object) -> Workload:
    """qhtjax also runs a second filter and counts errors. The peers only simulate."""
    counts = 2**power, 2 ** (power + 6)
    return Workload("errors", 2, 400, counts, targets, (1024, 8192), detection=detection, **rest)


def _levels(size: int, power: int, batches: tuple, **rest: object) -> Workload:
    bins, targets = (200, (3, 5)) if size <= 8 else (100, (2, 3))
    return Workload("simulate", size, bins, (2**power, 2 ** (power + 5)), targets, batches, **rest)


def _kets(size: int, power: int, batches: tuple, **rest: object) -> Workload:
    counts = 2**power, 2 ** (power + 4)
    return Workload("simulate", size, 400, counts, (2, 3), batches, efficiency=1, **rest)


def _filled(size: int) -> dict:
    """A state high on the ladder, so that no side can leave out empty levels."""
    return {"quanta": size / 2, "dt": 0.08 / size}


def _gradient(jit: bool) -> Workload:
    return Workload("gradient", 2, 400, (2**17, 2**20), (3, 3), (512, 4096), ("dynamiqs",), jit=jit)


def _records(task: str, size: int, count: int, bins: int, target: int, dt: float) -> Workload:
    rest = {"peers": ("dynamax",), "dt": dt, "first_call": 5}
    return Workload(task, size, bins, (count, count), (target, target), **rest)


GROUPS = {
    "qubits": {
        "qubit": _errors("homodyne", 18, (6, 20), peers=("dynamiqs",), first_call=5),
        "qubit-heterodyne": _errors("heterodyne", 17, None, peers=("dynamiqs",)),
        "qubit-counting": _errors("counting", 18, (6, 20)),
        # Each side takes as many steps between these 30 times as `bias.py` finds that it needs.
        "mean-state": Workload(
            "mean_state", 2, 30, (2**21, 2**27), (300, 300), (512, 2048), dt=0.1
        ),
        "long-record": Workload(
            "long_record", 2, 10**7, (1, 1), (50, 500), (), ("qutip",), dt=1e-3
        ),
    },
    "gradients": {"qubit-gradient": _gradient(False), "qubit-gradient-jit": _gradient(True)},
    "levels": {
        "levels-4": _levels(4, 17, (512, 2048)),
        "levels-8": _levels(8, 15, (128, 512)),
        "levels-16": _levels(16, 14, (32, 8)),
        "levels-64": _levels(64, 11, (2, 4)),
        "levels-256": _levels(256, 7, (1, 2)),
        "levels-64-filled": _levels(64, 11, (2, 4), **_filled(64)),
        "levels-256-filled": _levels(256, 7, (1, 2), **_filled(256)),
    },
    "kets": {
        "kets-16": _kets(16, 15, (256, 1024)),
        "kets-64": _kets(64, 13, (64, 256)),
        "kets-256": _kets(256, 11, (16, 64)),
        "kets-64-filled": _kets(64, 13, (64, 256), **_filled(64)),
        "kets-256-filled": _kets(256, 11, (16, 64), **_filled(256)),
    },
    "kalman": {
        "kalman-batch": _records("kalman", 3, 10_000, 1000, target=10, dt=0.1),
        "kalman-long": _records("kalman", 3, 1, 10**6, target=15, dt=0.1),
    },
    "markov": {
        "markov-2": _records("markov", 2, 10_000, 1000, target=4, dt=0.01),
        "markov-16": _records("markov", 16, 4000, 1000, target=4, dt=0.01),
        "markov-128": _records("markov", 128, 1000, 500, target=2, dt=0.01),
    },
}
WORKLOADS = {name: work for group in GROUPS.values() for name, work in group.items()}
