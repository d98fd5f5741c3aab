"""What each side's results are checked against. It is plain NumPy, and shares no side's code."""

import functools
from collections.abc import Callable

import numpy as np
import scipy.integrate
import scipy.linalg
import scipy.sparse
import scipy.special
import scipy.stats
from systems import DRIVE, RIVAL_DRIVE, System
from timing import require
from workloads import Workload

PAULIS = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
TRACE = np.eye(2).ravel()
MEMORY = 25.0  # the time in which a qubit's filter forgets how it started
RUNS = 8  # the fewest independent calls whose spread gives an error bar


@functools.cache
def mean_states(work: Workload, drive: float | None = None, times: int = 1) -> np.ndarray:
    """The master equation's solution at the start and at so many evenly spaced times."""
    system, sparse = work.system, scipy.sparse.csr_array
    jumps, control = list(map(sparse, system.jumps)), sparse(-1j * system.control)
    drift = sparse(-1j * system.static) - sum(jump.conj().T @ jump for jump in jumps) / 2

    def change(time: float, flat: np.ndarray) -> np.ndarray:
        state, both = flat.reshape(drift.shape), drift + system.coefficient(drive, time) * control
        gained = sum(jump @ state @ jump.conj().T for jump in jumps)
        return (both @ state + state @ both.conj().T + gained).ravel()

    start = np.outer(system.ket, system.ket + 0j).ravel()
    at = np.linspace(0, work.duration, times + 1)
    path = scipy.integrate.solve_ivp(change, at[[0, -1]], start, t_eval=at, rtol=1e-8, atol=1e-10)
    return path.y.T.reshape(-1, *drift.shape)


def _moments(states: np.ndarray) -> np.ndarray:
    """⟨a†a⟩ and Im⟨a⟩ of a batch of kets or of density matrices."""
    if states.ndim == 2:
        weights, links = abs(states) ** 2, states[:, 1:] * states[:, :-1].conj()
    else:
        weights, links = np.diagonal(states, 0, 1, 2).real, np.diagonal(states, -1, 1, 2)
    levels = np.arange(weights.shape[1])
    return np.stack([weights @ levels, links.imag @ levels[1:] ** 0.5]) / weights.sum(1)


def check_states(work: Workload, states: object, bias: float) -> None:
    """Final states, within five standard errors and a `bias` relative to the change in the run."""
    found, (start, end) = _moments(np.asarray(states)), _moments(mean_states(work)).T
    errors = found.std(1, ddof=1) / found.shape[1] ** 0.5
    require(found.mean(1), end, 5 * errors + bias * abs(end - start))


def check_bloch(work: Workload, means: object, count: int) -> None:
    """The mean Bloch vectors, `(times, 3)`. No component has a spread over 1."""
    expected = np.einsum("tij,kji->tk", mean_states(work, times=work.bins), PAULIS).real
    require(means, expected, 1e-4 + 4 / count**0.5)


def _and_derivative(function: Callable[[float], float], x: float) -> np.ndarray:
    up, here, down = (function(x * factor) for factor in (1.002, 1, 0.998))
    return np.array([here, (up - down) / (0.004 * x)])


def check_mean(work: Workload, runs: object, count: int, bias: float) -> None:
    """Independent `runs` of `count` trajectories: the observable's mean, and perhaps its gradient.

    Allowed are the Student interval that misses once in 1e4, and a `bias` relative to the mean's
    change in the run plus its derivative by ln(drive).
    """
    system, runs = work.system, np.reshape(runs, (len(runs), -1)).astype(float)

    def mean(drive: float, time: int = -1, power: int = 1) -> float:
        operator = np.linalg.matrix_power(system.observable, power)
        return np.vdot(operator, mean_states(work, drive)[time]).real

    exact = _and_derivative(mean, system.drive)
    scale = abs(exact[0] - mean(system.drive, time=0)) + abs(system.drive * exact[1])
    spreads = runs.std(0, ddof=1)
    # Trajectories spread less than the observable's outcomes do, unless a method diverges.
    spreads[0] = min(spreads[0], ((mean(system.drive, power=2) - exact[0] ** 2) / count) ** 0.5)
    errors = scipy.stats.t.isf(5e-5, len(runs) - 1) * spreads / len(runs) ** 0.5
    biases = bias * scale / np.array([1, system.drive])
    require(runs.mean(0), exact[: len(errors)], errors + biases[: len(errors)])


def check_readout(work: Workload, readout: dict, found: object, count: int) -> None:
    """The Bayes error of `dispersive_readout(**readout)`, and perhaps its gradient by the pulse.

    Without jumps of the transmon the field is coherent, and the error has a closed form. Jumps
    change it by at most their probability. The gradient is allowed a tenth of itself for them.
    """
    kappa, chi, length, rise = (readout[name] for name in ("kappa", "chi", "length", "rise"))
    amplitudes, (times, step) = readout["amplitudes"], np.linspace(0, length, 800, retstep=True)
    edges = np.sin(np.pi / 2 * np.minimum(np.minimum(times, length - times) / rise, 1)) ** 2
    shapes = [
        np.interp(times, np.linspace(0, length, len(amplitudes)), x)
        for x in np.eye(len(amplitudes))
    ]
    # The signal from each amplitude under h0. Under h1 it is the complex conjugate.
    gain = 2 * readout["efficiency"] * kappa * readout["photons"] * (kappa**2 / 4 + chi**2)
    response = gain**0.5 * np.exp(-(kappa / 2 + 1j * chi) * times) * step
    signals = np.array([np.convolve(edges * shape, response)[: len(times)] for shape in shapes])
    overlaps = 4 * step * signals.imag @ signals.imag.T
    distance = (amplitudes @ overlaps @ amplitudes) ** 0.5
    error = scipy.special.ndtr(-distance / 2)
    gradient = -scipy.stats.norm.pdf(distance / 2) * overlaps @ amplitudes / (2 * distance)

    jumps = readout["decay"] * (1 + 5 * readout["occupation"]) * work.duration / 2
    require(found[0], error + jumps / 2, jumps / 2 + 5 * (error / 2 / count) ** 0.5)
    if work.gradient:  # by each amplitude and by their common scale, which has the least noise
        directions = np.vstack([np.eye(len(amplitudes)), amplitudes])
        information = step * (abs(directions @ signals) ** 2).sum(1)  # the score's variance
        allowed = abs(directions @ gradient) / 10 + 5 * (error * information / count) ** 0.5
        require(directions @ found[1], directions @ gradient, allowed)


def check_likelihoods(work: Workload, increments: np.ndarray, found: list) -> None:
    """ln L of each record of one current, and perhaps the gradient of their mean by the drive.

    Each bin is the exponential of the linear equation for a current that is constant in it.
    """
    system = work.system
    (detector,), start = system.detectors, np.outer(system.ket, system.ket + 0j).ravel()
    kick = two_sided(detector.efficiency**0.5 * detector.operator)

    @functools.cache
    def logs(drive: float) -> np.ndarray:
        states = start[:, None]
        for index, seen in enumerate(np.transpose(increments)):
            rates = liouvillian(system, drive, (index + 0.5) * work.dt) - kick @ kick / 2
            states = scipy.linalg.expm(work.dt * rates + seen[:, None, None] * kick) @ states
        return np.log((np.eye(len(system.ket)).ravel() @ states).real.ravel())

    require(found[0], logs(system.drive), 2e-3)
    if work.gradient:
        require(found[1], _and_derivative(lambda x: logs(x).mean(), system.drive)[1], 2e-3)


def sandwich(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """ρ → left ρ right†, on flattened matrices."""
    return np.kron(left, right.conj())


def two_sided(operator: np.ndarray) -> np.ndarray:
    identity = np.eye(len(operator))
    return sandwich(operator, identity) + sandwich(identity, operator)


def liouvillian(system: System, drive: float | None = None, time: float = 0) -> np.ndarray:
    dissipation = sum(sandwich(x, x) - two_sided(x.conj().T @ x) / 2 for x in system.jumps)
    return two_sided(-1j * system.hamiltonian(drive, time)) + dissipation


class _Filter:
    """A qubit's linear filter at first order, on states of shape `(4, trajectories)`."""

    def __init__(self, work: Workload, drive: float) -> None:
        (detector,), rates = work.system.detectors, liouvillian(work.system, drive)
        seen = [detector.efficiency**0.5 * each for each in detector.channels]
        self.dt, self.counting = work.dt, work.system.counted
        self.kicks = np.array([sandwich(x, x) if self.counting else two_sided(x) for x in seen])
        lost = self.kicks[0] if self.counting else sum(kick @ kick for kick in self.kicks) / 2
        self.quiet = scipy.linalg.expm(work.dt * (rates - lost))

    def draw(self, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        means = self.dt * (TRACE @ self.kicks @ states).real / (TRACE @ states).real
        return rng.random(means.shape) < means if self.counting else rng.normal(means, self.dt**0.5)

    def step(self, states: np.ndarray, seen: np.ndarray) -> np.ndarray:
        def kick(x: np.ndarray) -> np.ndarray:
            return (seen[:, None] * (self.kicks @ x)).sum(0)

        states = self.quiet @ states
        if self.counting:
            return np.where(seen, kick(states), states)
        return states + kick(states + kick(states) / 2)


def check_errors(work: Workload, found: list, count: int, draws: int = 4000) -> None:
    """The false alarm and the miss, against a Monte Carlo run of its own."""
    filters, rng = [_Filter(work, x) for x in (RIVAL_DRIVE, DRIVE)], np.random.default_rng(0)
    for true, error in enumerate(found):
        states = [np.eye(4)[:, [0] * draws]] * 2
        for _ in range(work.bins):
            seen = filters[true].draw(states[true], rng)
            states = [each.step(x, seen) for each, x in zip(filters, states, strict=True)]
        wrong = np.mean((TRACE @ states[1 - true]).real > (TRACE @ states[true]).real)
        require(error, wrong, 4 * (wrong * (1 - wrong) * (1 / draws + 1 / count)) ** 0.5)


def last_piece(work: Workload) -> np.ndarray:
    """The end of the long record, which is all that its last state depends on."""
    return work.noise()[-round(MEMORY / work.dt) :]


def check_last_state(work: Workload, found: object, allowed: float) -> None:
    step, state = _Filter(work, DRIVE).step, np.eye(4, 1)
    for seen in last_piece(work):
        state = step(state, np.full((1, 1), seen))
    require(found, state.reshape(2, 2) / (TRACE @ state), allowed)
