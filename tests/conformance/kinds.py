"""The kinds of model. Each is written once, and built both by qhtjax and by the oracles.

A builder gets `q`, which is either of those, its `xp`, a seeded `rng`, and two parameters near 1
that may be traced: `x` scales the dynamics and `y` the measurement. Rates are at most about 1.
"""

import dataclasses
import functools
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import qhtjax as qht
from tests.conformance import oracles

ROUNDING = 6e-6  # ε^¾ in float32, which the manual allows each half step
X, Z, LOWER = np.array([[0, 1.0], [1, 0]]), np.diag([1.0, -1]), np.array([[0, 0], [1.0, 0]])


@dataclasses.dataclass(frozen=True)
class Kind:
    """A kind of model, and what is known of it.

    Attributes:
        has: The operations that it takes, besides those that every model does. "pathwise" says that
            `simulate` has a derivative, and "slow_gradient" leaves out that of the errors.
        only: Whether it is a special case, which runs only the operations in `has`.
        signal: What the fixed records hold beside their noise, in its units, for each bin or all.
        exact: Whether the manual says that a bin has no error but rounding.
        extra: An error that does not depend on `dt`, as that of a grid.
        varies: Whether its signals depend on the time itself, which the oracles do not follow.
        twin: Builds its oracle, if that is another model with the same law.
    """

    build: Callable
    has: str
    only: bool = False
    signal: Any = 0.0
    exact: bool = False
    dt: float = 0.02
    bins: int = 36
    extra: float = 0.0
    varies: bool = False
    twin: Callable | None = None

    def _call(self, function, q, xp, parameters):
        rng = np.random.default_rng(zlib.crc32(self.build.__name__.encode()))
        return function(q, xp, rng, parameters[0], parameters[1])

    def model(self, parameters):
        return self._call(self.build, qht, jnp, parameters)

    def oracle(self, parameters):
        return self._call(self.twin or self.build, oracles, np, parameters)

    @property
    def tolerance(self):
        """The errors of the bins add at random.

        Strang splitting errs by `dt²·(u² - 1)·[𝒞, [𝒞, 𝓛]]/12`. With both maps of size 2, and √2
        for the noise u, that is dt². A first-order scheme would be 7 times worse at dt = 0.02.
        """
        step = 0 if self.exact else self.dt**2
        return self.bins**0.5 * (step + 2 * ROUNDING) + self.extra


KINDS: dict[str, Kind] = {}
QUANTUM = "gaps retrofilter weak_values"
CLASSICAL = "gaps retrofilter smooth"
STOCK = " stratonovich stock"
DIFFRAX = STOCK + " splitting"


def kind(has, **options):
    def add(build):
        KINDS[build.__name__] = Kind(build, has, **options)
        return build

    return add


def operator(rng, levels, norm=1.0):
    matrix = rng.normal(size=(levels, levels, 2)) @ [1, 1j]
    return norm * matrix / np.linalg.norm(matrix, 2)


def hermitian(rng, levels):
    matrix = operator(rng, levels)
    return (matrix + matrix.conj().T) / 2


def ket(rng, levels, filled=None):
    amplitudes = rng.normal(size=(levels, 2)) @ [1, 1j] * (np.arange(levels) < (filled or levels))
    return amplitudes / np.linalg.norm(amplitudes)


def mixed(rng, levels):
    root = operator(rng, levels)
    return root @ root.conj().T / np.sum(abs(root) ** 2)


def lowering(levels):
    return scipy.sparse.diags_array(np.arange(1.0, levels) ** 0.5, offsets=1, format="csr")


def kron(*factors):
    return functools.reduce(scipy.sparse.kron, map(scipy.sparse.csr_array, factors)).tocsr()


def homodyne(q, rng, measured):
    return q.Homodyne(measured, efficiency=rng.uniform(0.5, 0.9), phase=rng.uniform(0, 6))


def counter(q, rng, measured):
    efficiency, dark_rate, phase = rng.uniform([0.5, 0.2, 0], [0.9, 0.4, 6])
    oscillator = 0.3 * np.exp(1j * phase)
    return q.Counter(
        measured, efficiency=efficiency, dark_rate=dark_rate, local_oscillator=oscillator
    )


def heterodyne(q, rng, measured):
    return q.Heterodyne(measured, efficiency=rng.uniform(0.5, 0.9))


def dense(q, rng, x, y, levels, *detectors):
    """Operators with no structure, which are traced as whole matrices."""
    return q.QuantumModel(
        hamiltonian=hermitian(rng, levels) / 2 + x * hermitian(rng, levels),
        initial=mixed(rng, levels),
        detectors=[make(q, rng, y * operator(rng, levels)) for make in detectors],
        dissipators=[operator(rng, levels, 0.5)],
    )


# Small quantum systems.


@kind(QUANTUM + DIFFRAX + " pathwise tilted")
def qubit(q, xp, rng, x, y):
    detector = homodyne(q, rng, q.Modulated(y, LOWER))
    return q.QuantumModel(hamiltonian=x * X, initial=ket(rng, 2), detectors=[detector])


@kind(QUANTUM + DIFFRAX)
def pure_qubit(q, xp, rng, x, y):
    detector = q.Homodyne(q.Modulated(y, 0.7 * Z))
    return q.QuantumModel(hamiltonian=q.Modulated(x, X), initial=[0.6, 0.8], detectors=[detector])


@kind(QUANTUM + " tags tilted", exact=True, dt=0.1, bins=12)
def counted_qubit(q, xp, rng, x, y):
    detector = counter(q, rng, q.Modulated(y, LOWER))
    return q.QuantumModel(hamiltonian=x * X, initial=ket(rng, 2), detectors=[detector])


@kind(QUANTUM + DIFFRAX + " pathwise")
def heterodyne_4(q, xp, rng, x, y):
    return dense(q, rng, x, y, 4, heterodyne)


@kind(QUANTUM + DIFFRAX, bins=12)
def three_currents_3(q, xp, rng, x, y):
    return dense(q, rng, x, y, 3, homodyne, homodyne, homodyne)


@kind(QUANTUM + " tags", exact=True, dt=0.1, bins=12)
def two_counters_5(q, xp, rng, x, y):
    return dense(q, rng, x, y, 5, counter, counter)


@kind(QUANTUM + " slow_gradient", dt=0.005)
def current_and_counter_3(q, xp, rng, x, y):
    return dense(q, rng, x, y, 3, homodyne, counter)


@kind(QUANTUM + DIFFRAX + " pathwise", varies=True)
def pulsed_transmon_5(q, xp, rng, x, y):
    a, centre = lowering(5).toarray(), rng.uniform(0.3, 0.4)
    pulse = q.Modulated(lambda t: x * xp.exp(-8 * (t - centre) ** 2), (a + a.T) / 2)
    detector = q.Homodyne(q.Modulated(y, 0.6 * a), efficiency=0.7, phase=lambda t: 1 + t)
    return q.QuantumModel(
        hamiltonian=pulse + -0.3 * a.T @ a.T @ a @ a,
        initial=ket(rng, 5, filled=2),
        detectors=[detector],
        dissipators=[0.2 * a.T @ a],
    )


@kind(QUANTUM, exact=True, dt=0.1, bins=12, varies=True)
def stepwise_pulse_6(q, xp, rng, x, y):
    """Coefficients with one value for each bin."""
    steps, counted = rng.uniform(-1, 1, 12), q.Modulated(y, operator(rng, 6))
    return q.QuantumModel(
        hamiltonian=q.Modulated(x * steps, hermitian(rng, 6)) + hermitian(rng, 6),
        initial=mixed(rng, 6),
        detectors=[q.Counter(counted, efficiency=rng.uniform(0.5, 1, 12), dark_rate=0.3)],
    )


# Larger ones.


@kind(QUANTUM + DIFFRAX + " pathwise", bins=12)
def dense_9(q, xp, rng, x, y):
    return dense(q, rng, x, y, 9, homodyne)


def cavity(q, rng, x, y, levels, make, **options):
    a = lowering(levels)
    options = {"dissipators": [0.3 * a], "initial": ket(rng, levels, filled=2)} | options
    return q.QuantumModel(
        hamiltonian=q.Modulated(x, (a + a.T) / 2) + rng.uniform(0.2, 0.4) * a.T @ a,
        detectors=[make(q, rng, q.Modulated(y, 0.7 * a))],
        **options,
    )


@kind(QUANTUM + DIFFRAX + " pathwise", bins=12)
def cavity_20(q, xp, rng, x, y):
    return cavity(q, rng, x, y, 20, homodyne)


@kind(QUANTUM + " tags", exact=True, dt=0.05, bins=12)
def counted_cavity_18(q, xp, rng, x, y):
    return cavity(q, rng, x, y, 18, counter)


def readout(q, xp, rng, x, y, order):
    """A qutrit that decays, and shifts a cavity that a pulse fills."""
    a, b, ones = lowering(7), lowering(3), (np.eye(7), np.eye(3))
    a, b = kron(*(a, ones[1])[::order]), kron(*(ones[0], b)[::order])
    pulse = q.Modulated(lambda t: x * xp.cos(2 * t), (a + a.T) / 2)
    kets = np.array([0.8, 0.6, 0, 0, 0, 0, 0]), ket(rng, 3)
    return q.QuantumModel(
        hamiltonian=pulse + rng.uniform(0.3, 0.5) * a.T @ a @ b.T @ b,
        initial=np.kron(*kets[::order]),
        detectors=[heterodyne(q, rng, q.Modulated(y, 0.8 * a))],
        dissipators=[0.4 * b],
    )


@kind(QUANTUM + DIFFRAX + " pathwise", bins=6)
def cavity_times_qutrit(q, xp, rng, x, y):
    return readout(q, xp, rng, x, y, 1)


@kind(QUANTUM + DIFFRAX + " pathwise", bins=6)
def qutrit_times_cavity(q, xp, rng, x, y):
    return readout(q, xp, rng, x, y, -1)


@kind(QUANTUM + DIFFRAX, bins=12)
def bit_flip_code(q, xp, rng, x, y):
    """Two parities of three qubits."""
    one = np.eye(2)
    flips = kron(X, one, one), kron(one, X, one), kron(one, one, X)
    parities = kron(Z, Z, one), kron(one, Z, Z)
    return q.QuantumModel(
        hamiltonian=q.Modulated(x, flips[1] / 2),
        initial=ket(rng, 8),
        detectors=[q.Homodyne(q.Modulated(y, each / 2), efficiency=0.8) for each in parities],
        dissipators=[rng.uniform(0.2, 0.4) * each for each in flips],
    )


@kind(QUANTUM + " filter log_likelihood stream trajectories", only=True, bins=12, dt=0.005)
def scattered_18(q, xp, rng, x, y):
    """Operators with one element in each row, at random places. Ensembles of it take minutes."""

    def sparse():
        values = rng.uniform(0.3, 1, 18) * np.exp(6j * rng.random(18))
        return scipy.sparse.csr_array(values * np.eye(18)[rng.permutation(18)])

    link = sparse()
    return q.QuantumModel(
        hamiltonian=q.Modulated(x, (link + link.conj().T) / 2),
        initial=mixed(rng, 18),
        detectors=[homodyne(q, rng, q.Modulated(y, sparse())), counter(q, rng, sparse())],
        truncated=False,
    )


def _ideal(detector):
    return lambda q, rng, measured: getattr(q, detector)(measured)


@kind(QUANTUM + DIFFRAX + " pathwise", bins=12)
def kets_12(q, xp, rng, x, y):
    return cavity(q, rng, x, y, 12, _ideal("Homodyne"), dissipators=[])


@kind(QUANTUM + DIFFRAX + " pathwise", bins=6)
def kets_66(q, xp, rng, x, y):
    return cavity(q, rng, x, y, 66, _ideal("Homodyne"), dissipators=[])


@kind(QUANTUM, bins=6)
def counted_kets_66(q, xp, rng, x, y):
    """Kets average each click over its bin, so their counts are not exact."""
    initial = np.pad(np.full(4, 0.5), (0, 62))
    return cavity(q, rng, x, y, 66, _ideal("Counter"), dissipators=[], initial=initial)


# Adaptive detectors.


@kind("retrofilter weak_values", exact=True, dt=0.1, bins=12)
def switched_counter(q, xp, rng, x, y):
    settings = rng.normal(size=(3, 1, 2)) @ [0.4, 0.4j]
    table = q.FiniteStateController(settings=settings, transitions=[[1], [2], [1]])
    detector = q.Adaptive([counter(q, rng, y * operator(rng, 2))], table)
    return q.QuantumModel(hamiltonian=x * X, initial=mixed(rng, 2), detectors=[detector])


class Follower(eqx.Module):
    """Sets one detector from the time and a fading memory of the record."""

    xp: Any = eqx.field(static=True)

    def init(self):
        return 0.3

    def settings(self, memory, time):
        return self.xp.sin(memory + time)[None] / 2

    def update(self, memory, seen):
        return memory * (1 - seen.dt) + seen.all_increments.sum() + seen.all_counts.sum()


def steered(q, xp, rng, x, y, make):
    detector = q.Adaptive([make(q, rng, y * operator(rng, 2))], Follower(xp))
    return q.QuantumModel(hamiltonian=x * X, initial=mixed(rng, 2), detectors=[detector])


@kind("retrofilter weak_values stock pathwise")
def steered_homodyne(q, xp, rng, x, y):
    return steered(q, xp, rng, x, y, homodyne)


@kind("retrofilter weak_values", exact=True, dt=0.1, bins=12)
def steered_counter(q, xp, rng, x, y):
    return steered(q, xp, rng, x, y, counter)


def steered_cavity(q, xp, rng, x, y, make):
    return cavity(q, rng, x, y, 18, lambda *given: q.Adaptive([make(*given)], Follower(xp)))


@kind("retrofilter weak_values pathwise", bins=12)
def steered_cavity_18(q, xp, rng, x, y):
    return steered_cavity(q, xp, rng, x, y, homodyne)


@kind("retrofilter weak_values", exact=True, dt=0.05, bins=12)
def steered_counted_cavity_18(q, xp, rng, x, y):
    return steered_cavity(q, xp, rng, x, y, counter)


# Classical, hybrid and other models.


def chain(q, rng, x, states, **emission):
    rates = x * rng.uniform(0, 2 / (states - 1), (states, states)) * (1 - np.eye(states))
    return q.MarkovModel(rates=rates, initial=rng.dirichlet(np.ones(states)), **emission)


@kind(CLASSICAL + STOCK)
def telegraph(q, xp, rng, x, y):
    return chain(q, rng, x, 2, signals=y * np.array([-0.8, 1.2]))


@functools.cache
def _manuals_telegraph():
    page, names = Path(__file__).parents[2] / "docs" / "custom.md", {"__name__": __name__}
    exec(re.search("```python\n(.*?)```", page.read_text("utf-8"), re.S)[1], names)
    return names["Telegraph"]


def _two_states(q, xp, rng, x, y):
    rates = x * np.array([[0, 0.4], [0.9, 0]])
    return q.MarkovModel(rates=rates, initial=[0.3, 0.7], signals=y * np.array([-0.8, 1.2]))


@kind(CLASSICAL + " tilted", twin=_two_states)
def custom_telegraph(q, xp, rng, x, y):
    """The manual's example of `AbstractFilter`."""
    rates, levels = x * xp.array([0.4, 0.9]), y * xp.array([-0.8, 1.2])
    return _manuals_telegraph()(rates, levels, xp.array([0.3, 0.7]))


@kind(CLASSICAL + " tags", exact=True, dt=0.1, bins=12)
def counted_chain_3(q, xp, rng, x, y):
    return chain(q, rng, x, 3, click_rates=y * rng.uniform(0.2, 2, (3, 2)))


@kind(CLASSICAL + " slow_gradient", dt=0.005)
def chain_20(q, xp, rng, x, y):
    emission = {"signals": y * rng.uniform(-1, 1, 20), "click_rates": rng.uniform(0.5, 2, 20)}
    return chain(q, rng, x, 20, **emission)


@kind(CLASSICAL + STOCK)
def decay_ladder(q, xp, rng, x, y):
    rates, signals = x * np.eye(3, k=1), y * rng.uniform(-1, 1, (3, 2))
    return q.MarkovModel(rates=rates, initial=[0.6, 0.3, 0.1], signals=signals)


_AXIS = qht.Axis(-5, 5, 64)


def _ornstein_uhlenbeck(q, xp, rng, x, y):
    start = {"initial_mean": [0.5], "initial_covariance": [[0.5]]}
    fields = {"dynamics": [[-x]], "process_noise": [[1]], "observation": [[y]]}
    return q.LinearDiffusion(_AXIS.centres, **start, **fields)


# The grid's error is of fourth order in its cells, whose width is 0.22 standard deviations.
@kind(CLASSICAL + STOCK, bins=20, extra=0.22**4 / 3, twin=_ornstein_uhlenbeck)
def diffusion(q, xp, rng, x, y):
    return q.DiffusionModel(
        drift=lambda z: -x * z,
        diffusion=1.0,
        observation=lambda z: y * z,
        initial=lambda z: xp.exp(-((z - 0.5) ** 2)),
        grid=_AXIS,
    )


def linear(q, rng, x, y, size, currents, **changes):
    correlation, root, start = (rng.normal(size=(n, size)) / 3 for n in (currents, size, size))
    fields = {
        "dynamics": x * (rng.normal(size=(size, size)) - np.eye(size)) / 2,
        "process_noise": correlation.T @ correlation + root @ root.T,
        "observation": y * rng.normal(size=(currents, size)) / 2,
        "noise_correlation": correlation,
        "drive": rng.normal(size=size) / 2,
        "offset": rng.normal(size=currents) / 2,
        "initial_mean": rng.normal(size=size) / 2,
        "initial_covariance": start @ start.T + np.eye(size) / 4,
    }
    return q.GaussianModel(**fields | changes)


@kind(CLASSICAL + STOCK + " pathwise tilted", exact=True)
def gaussian(q, xp, rng, x, y):
    return linear(q, rng, x, y, 3, 2)


@kind(CLASSICAL + STOCK + " pathwise", bins=12, varies=True)
def pulsed_gaussian(q, xp, rng, x, y):
    return linear(q, rng, x, y, 2, 1, observation=lambda t: y * xp.cos(t + np.arange(2.0))[None])


@kind(CLASSICAL + STOCK + " pathwise", bins=20)
def hybrid(q, xp, rng, x, y):
    detector, initial = homodyne(q, rng, y * LOWER), ket(rng, 2)

    def atom(state):
        return q.QuantumModel(hamiltonian=(state - 0.7) * X, initial=initial, detectors=[detector])

    return q.HybridModel(hidden=chain(q, rng, x, 3), system=atom)


@kind(CLASSICAL)
def counted_hybrid(q, xp, rng, x, y):
    atoms = [dense(q, rng, x, y, 2, counter) for _ in range(2)]
    return q.HybridModel(hidden=chain(q, rng, 1.0, 2), system=atoms)


@kind(QUANTUM, exact=True, dt=1.0, bins=6)
def discrete(q, xp, rng, x, y):
    """Two steps in turn, with three outcomes of two operators each, on three levels."""
    isometries = np.linalg.qr(rng.normal(size=(2, 18, 3, 2)) @ [1, 1j])[0]
    phases = xp.exp(1j * (x * np.array([1, 0, -1]) + y * np.array([0, 1, 0])))
    kraus = isometries.reshape(2, 3, 2, 3, 3) * phases
    return q.DiscreteModel(kraus=kraus, initial=mixed(rng, 3), cycle=True)


@kind("gaps")
def mixture(q, xp, rng, x, y):
    parts = [linear(q, rng, x, 1.0, 1, 1), chain(q, rng, x, 2, signals=[-0.8, 1.2])]
    return q.MixtureModel(parts, weights=[0.4 * y, 1 - 0.4 * y])


@kind("gaps tags", exact=True, dt=0.1, bins=12)
def counted_mixture(q, xp, rng, x, y):
    parts = [dense(q, rng, x, y, 2, counter), chain(q, rng, x, 2, click_rates=[0.2, 2])]
    return q.MixtureModel(parts, weights=[0.3, 0.7])


_DETECTOR = {"bandwidths": 2.0, "gain": 0.8, "white_noise": 0.9}


@kind("gaps pathwise", exact=True)
def detected_gaussian(q, xp, rng, x, y):
    return q.DetectedModel(linear(q, rng, x, y, 2, 1), **_DETECTOR)


def _two_levels(q, xp, rng, x, y):
    """Constant signals ±y behind the detector, of which one holds throughout."""
    still = {"dynamics": [[0]], "observation": [[1]], "initial_covariance": [[0]]}
    models = (q.GaussianModel(initial_mean=[signal], **still) for signal in (y, -y))
    parts = [q.DetectedModel(each, **_DETECTOR) for each in models]
    return q.MixtureModel(parts, weights=[0.3 * x, 1 - 0.3 * x])


@kind("gaps", exact=True, twin=_two_levels)
def detected_chain(q, xp, rng, x, y):
    still = q.MarkovModel(rates=np.zeros((2, 2)), initial=[0.3 * x, 1 - 0.3 * x], signals=[y, -y])
    return q.DetectedModel(still, **_DETECTOR)


def _two_populations(q, xp, rng, x, y):
    oracle = _two_levels(q, xp, rng, x, y)
    oracle.view = lambda states: states.diagonal(0, 1, 2).real
    return oracle


@kind("gaps", twin=_two_populations)
def detected_qubit(q, xp, rng, x, y):
    initial, detector = xp.sqrt(xp.array([0.3 * x, 1 - 0.3 * x])), q.Homodyne(y * Z / 2)
    return q.DetectedModel(q.QuantumModel(initial=initial, detectors=[detector]), **_DETECTOR)


# Bins for which the solver must size itself. Where it takes sub-steps, it allows 2% in a rate.

_COARSE = {"only": True, "extra": 0.02, "exact": True}


@kind("log_likelihood", dt=0.016, bins=12, **_COARSE)
def rabi_10_megahertz(q, xp, rng, x, y):
    """In microseconds."""
    detector = q.Homodyne(q.Modulated(y, Z), efficiency=0.5)
    return q.QuantumModel(hamiltonian=x * 10 * np.pi * X, initial=[0, 1], detectors=[detector])


@kind("log_likelihood", dt=1.0, bins=20, **_COARSE)
def transmon_pi_pulse(q, xp, rng, x, y):
    """In nanoseconds, with an anharmonicity of 250 MHz."""
    a = lowering(3).toarray()
    pulse = q.Modulated(lambda t: x * xp.sin(np.pi * t / 20) ** 2, np.pi / 20 * (a + a.T))
    return q.QuantumModel(
        hamiltonian=pulse + -np.pi / 4 * a.T @ a.T @ a @ a,
        initial=[1, 0, 0],
        detectors=[q.Homodyne(q.Modulated(y, 0.1 * a), phase=1.0)],
    )


def _strong_telegraph(q, x, y, make):
    return make(rates=x * np.array([[0, 0.1], [0.2, 0]]), initial=[0.5, 0.5], signals=[0, 10 * y])


@kind(
    "log_likelihood",
    only=True,
    exact=True,
    dt=1.0,
    bins=6,
    signal=[0, 0, 4, 10, 10, 0],
    twin=lambda q, xp, rng, x, y: _strong_telegraph(q, x, y, q.Telegraph),
)
def telegraph_10_sigma(q, xp, rng, x, y):
    return _strong_telegraph(q, x, y, q.MarkovModel)


@kind("log_likelihood", only=True, bins=6)
def kerr_cavity_40(q, xp, rng, x, y):
    """Its top level, which is empty, turns by 7 radians in a bin."""
    a = lowering(40)
    return q.QuantumModel(
        hamiltonian=q.Modulated(x, a + a.T) + 0.25 * a.T @ a.T @ a @ a,
        initial=ket(rng, 40, filled=2),
        detectors=[homodyne(q, rng, q.Modulated(y, 0.7 * a))],
    )


@kind("trajectories", only=True, exact=True, dt=1.0, bins=4)
def forty_counts_a_bin(q, xp, rng, x, y):
    detector = q.Counter(q.Modulated(y, np.diag([6.0, 6.5])))
    return q.QuantumModel(hamiltonian=x * X, initial=[0, 1], detectors=[detector])


@kind(
    "filter log_likelihood",
    only=True,
    exact=True,
    dt=0.05,
    bins=40,
    signal=np.repeat([4.5, -4.8], 20),
)
def reversal(q, xp, rng, x, y):
    """Each bin moves the odds by e⁸, down to e⁻¹⁶⁰ and back."""
    initial = [0.5 * x, 1 - 0.5 * x]
    return q.MarkovModel(rates=np.zeros((2, 2)), initial=initial, signals=[4 * y, -4 * y])
