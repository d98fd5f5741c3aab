"""The quantum systems that every side solves, as plain NumPy matrices.

A laboratory system is drawn from a seed: each rate within a factor 1.5 of a typical value, each
size and efficiency within a quarter, and the tensor factors in any order.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.special

DRIVE, RIVAL_DRIVE = 2.0, 1.0  # of the oscillator
X, Z, LOWER = np.array([[0, 1.0], [1, 0]]), np.diag([1.0, -1]), np.array([[0, 0], [1.0, 0]])


class Detector(NamedTuple):
    operator: np.ndarray
    efficiency: float
    kind: str = "homodyne"

    @property
    def channels(self) -> list[np.ndarray]:
        """The operator of each current or counter."""
        phases = np.array([1, -1j]) / 2**0.5 if self.kind == "heterodyne" else [1]
        return [phase * self.operator for phase in phases]


@dataclasses.dataclass(frozen=True, kw_only=True)
class System:
    """H(t) = static + drive · pulse(t) · control."""

    static: np.ndarray
    drive: float
    control: np.ndarray
    pulse: Callable[[Any, Any], Any] | None = None  # of the time, and NumPy or jax.numpy
    ket: np.ndarray
    detectors: list[Detector]
    dissipators: list[np.ndarray]
    observable: np.ndarray

    def hamiltonian(self, drive: Any = None, time: float = 0) -> np.ndarray:
        return self.static + self.coefficient(drive, time) * self.control

    def coefficient(self, drive: Any, time: Any, xp: Any = np) -> Any:
        """Of `control`. A `drive` of `None` is the system's own."""
        drive = self.drive if drive is None else drive
        return drive * self.pulse(time, xp) if self.pulse else drive

    @property
    def jumps(self) -> list[np.ndarray]:
        return [*(each.operator for each in self.detectors), *self.dissipators]

    @property
    def counted(self) -> bool:
        return self.detectors[0].kind == "counting"

    @property
    def lossless(self) -> bool:
        return not self.dissipators and all(each.efficiency == 1 for each in self.detectors)


def lowering(size: int) -> np.ndarray:
    return np.diag(np.sqrt(np.arange(1, size)), 1)


def oscillator(size: int, quanta: float, detection: str, efficiency: float) -> System:
    """Driven, damped and anharmonic, from a coherent state. It is a qubit at size 2."""
    a, levels = lowering(size), np.arange(size)
    logs = scipy.special.xlogy(levels, quanta) - scipy.special.gammaln(levels + 1)
    return System(
        static=np.diag(0.1 * levels * (levels - 1) / size),
        drive=DRIVE,
        control=(a + a.T) / 2,
        ket=np.sqrt(scipy.special.softmax(logs)),
        detectors=[Detector(a, efficiency, detection)],
        dissipators=[],
        observable=np.diag(1.0 * levels),
    )


class Sampler:
    """Parameters around typical values."""

    def __init__(self, kind: str, seed: int) -> None:
        self.rng = np.random.default_rng([seed, *kind.encode()])

    def rate(self, typical: float) -> float:
        return typical * 1.5 ** self.rng.uniform(-1, 1)

    def jump(self, rate: float, operator: np.ndarray) -> np.ndarray:
        return self.rate(rate) ** 0.5 * operator

    def near(self, typical: float) -> float:
        return typical * self.rng.uniform(0.75, 1.25)

    def size(self, typical: int) -> int:
        return int(self.rng.integers(typical - typical // 4, typical + typical // 4, endpoint=True))

    def tensor(self, *sizes: int) -> Callable[..., np.ndarray]:
        """The tensor product of one array for each factor, in an order that is drawn once.

        Given `at`, it is that of one operator on that factor with identities on the others.
        """
        order = self.rng.permutation(len(sizes))

        def product(*parts: Any, at: int | None = None) -> np.ndarray:
            if at is not None:
                parts = tuple(parts[0] if k == at else np.eye(x) for k, x in enumerate(sizes))
            return functools.reduce(np.kron, [parts[k] for k in order])

        return product


def transmon(draw: Sampler) -> System:
    """Pulses on a weakly anharmonic ladder, whose excitation is measured."""
    a, frequency = lowering(draw.size(5)), draw.rate(1)
    number = a.T @ a
    return System(
        static=-draw.rate(1.5) * a.T @ number @ a,
        drive=draw.rate(0.6),
        control=a + a.T,
        pulse=lambda time, xp: xp.sin(frequency * time) ** 2,
        ket=np.eye(len(a))[0],
        detectors=[Detector(draw.jump(0.16, number), draw.near(0.5))],
        dissipators=[draw.jump(0.0225, a)],
        observable=number,
    )


def code(draw: Sampler) -> System:
    """The three-qubit bit-flip code, with a current for each of its two parities."""
    tensor = draw.tensor(2, 2, 2)
    x, z = ([tensor(pauli, at=k) for k in range(3)] for pauli in (X, Z))
    angle = draw.near(0.5)  # equal weights would keep ⟨Z⟩ at 0 whatever the drive
    return System(
        static=draw.rate(0.1) * z[2],
        drive=draw.rate(0.05),
        control=x[0],
        ket=np.array([np.cos(angle), *[0] * 6, np.sin(angle)]),
        detectors=[
            Detector(draw.jump(0.64, z[k] @ z[k + 1]), draw.near(efficiency))
            for k, efficiency in enumerate([0.6, 0.4])
        ],
        dissipators=[draw.jump(0.01, flip) for flip in x],
        observable=z[0],
    )


def readout(draw: Sampler) -> System:
    """A decaying qubit that shifts a resonator, whose drive is ramped up."""
    levels, ramp = draw.size(16), draw.rate(3)
    tensor = draw.tensor(2, levels)
    a = tensor(lowering(levels), at=1)
    return System(
        static=draw.rate(0.4) * tensor(Z, at=0) @ a.T @ a,
        drive=draw.rate(0.7),
        control=a + a.T,
        pulse=lambda time, xp: -xp.expm1(-ramp * time),
        ket=tensor(np.array([0.8, 0.6]), np.eye(levels)[0]),
        detectors=[Detector(draw.jump(1, a), draw.near(0.3))],
        dissipators=[draw.jump(0.0064, tensor(LOWER, at=0))],
        observable=a.T @ a,
    )


def cat(draw: Sampler) -> System:
    """A cat state that grows under two-photon drive and loss. Single photons are detected."""
    a = lowering(draw.size(24))
    pairs = a @ a
    return System(
        static=draw.rate(0.01) * a.T @ a,
        drive=draw.rate(0.25),
        control=1j * (pairs.T - pairs),
        ket=np.eye(len(a))[0],
        detectors=[Detector(draw.jump(0.04, a), draw.near(0.6))],
        dissipators=[draw.jump(0.12, pairs)],
        observable=a.T @ a,
    )


def spin(draw: Sampler) -> System:
    """A large spin with one-axis twisting and collective decay, measured along z."""
    j = draw.size(25)
    m = j - np.arange(2.0 * j + 1)
    down = np.diag(np.sqrt((j + m[:-1]) * (j - m[:-1] + 1)), -1)
    return System(
        static=draw.rate(0.005) * np.diag(m * m),
        drive=draw.rate(0.3),
        control=down + down.T,
        ket=1.0 * (m == j),
        detectors=[Detector(draw.jump(0.0064, np.diag(m)), draw.near(0.7))],
        dissipators=[draw.jump(0.0016, down)],
        observable=np.diag(m / j),
    )


def chain(draw: Sampler) -> System:
    """An XX chain from its Néel state, with a current for each site. Nothing is lost."""
    sites = draw.size(7)
    tensor = draw.tensor(*[2] * sites)
    z, down = ([tensor(operator, at=k) for k in range(sites)] for operator in (Z, LOWER))
    hopping = sum(left.T @ right for left, right in itertools.pairwise(down))
    return System(
        static=draw.rate(0.2) * z[sites // 2],
        drive=draw.rate(0.6),
        control=hopping + hopping.T,
        ket=tensor(*(np.eye(2)[k % 2] for k in range(sites))),
        detectors=[Detector(draw.jump(0.09, each), 1.0) for each in z],
        dissipators=[],
        observable=z[2],
    )


def jaynes_cummings(draw: Sampler) -> System:
    """A decaying atom in a driven cavity, whose photons are counted."""
    levels = draw.size(12)
    tensor = draw.tensor(2, levels)
    a, down = tensor(lowering(levels), at=1), tensor(LOWER, at=0)
    return System(
        static=draw.rate(1) * (a.T @ down + down.T @ a) + draw.rate(0.3) * down.T @ down,
        drive=draw.rate(0.7),
        control=a + a.T,
        ket=tensor(np.eye(2)[1], np.eye(levels)[0]),
        detectors=[Detector(draw.jump(1, a), draw.near(0.6), "counting")],
        dissipators=[draw.jump(0.1, down)],
        observable=a.T @ a,
    )


LABORATORY = {
    build.__name__.replace("_", "-"): build
    for build in (transmon, code, readout, cat, spin, chain, jaynes_cummings)
}


def laboratory(kind: str, seed: int) -> System:
    return LABORATORY[kind](Sampler(kind, seed))
