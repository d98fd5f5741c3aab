"""What each side's results are checked against. It is plain NumPy, and shares no side's code."""

import functools

import numpy as np
import scipy.integrate
import scipy.linalg
import scipy.sparse
from timing import require
from workloads import DRIVE, RIVAL_DRIVE, Workload

PAULIS = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
TRACE = np.eye(2).ravel()
MEMORY = 25.0  # the time in which a qubit's filter forgets how it started


@functools.cache
def mean_states(work: Workload, drive: float = DRIVE, times: int = 1) -> np.ndarray:
    """The master equation's solution at the start and at so many evenly spaced times."""
    jump = scipy.sparse.csr_array(work.lowering)
    drift = scipy.sparse.csr_array(-1j * work.hamiltonian(drive)) - jump.T @ jump / 2

    def change(_: float, flat: np.ndarray) -> np.ndarray:
        state = flat.reshape(jump.shape)
        return (drift @ state + state @ drift.conj().T + jump @ state @ jump.T).ravel()

    start, at = np.outer(work.ket, work.ket + 0j).ravel(), np.linspace(0, work.duration, times + 1)
    path = scipy.integrate.solve_ivp(change, at[[0, -1]], start, t_eval=at, rtol=1e-8, atol=1e-10)
    return path.y.T.reshape(-1, *jump.shape)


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


def check_gradient(work: Workload, found: object, count: int, bias: float) -> None:
    """The mean excitation and its derivative by the drive. Neither has a spread over 0.3."""
    up, here, down = (mean_states(work, DRIVE + h)[-1, 1, 1].real for h in (0.01, 0, -0.01))
    require(found, [here, (up - down) / 0.02], bias + 5 * 0.3 / count**0.5)


def sandwich(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """ρ → left ρ right†, on flattened matrices."""
    return np.kron(left, right.conj())


def two_sided(operator: np.ndarray) -> np.ndarray:
    return sandwich(operator, np.eye(2)) + sandwich(np.eye(2), operator)


def liouvillian(work: Workload, drive: float = DRIVE) -> np.ndarray:
    jump = work.lowering
    return two_sided(-1j * work.hamiltonian(drive) - jump.T @ jump / 2) + sandwich(jump, jump)


class _Filter:
    """A qubit's linear filter at first order, on states of shape `(4, trajectories)`."""

    def __init__(self, work: Workload, drive: float) -> None:
        seen, rates = work.efficiency**0.5 * work.lowering, liouvillian(work, drive)
        self.dt, self.counting = work.dt, work.detection == "counting"
        phases = np.array([1, -1j]) / 2**0.5 if work.detection == "heterodyne" else [1]
        self.kicks = np.array([two_sided(phase * seen) for phase in phases])
        lost = sum(kick @ kick for kick in self.kicks) / 2
        if self.counting:
            self.kicks = sandwich(seen, seen)[None]
            lost = self.kicks[0]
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
