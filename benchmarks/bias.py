"""The step that each scheme needs for a qubit's mean state, found without waiting for samples.

The bias is the largest error of a Bloch component at the saved times. It is the sum of each step's
defect, E[next state | state] - exp(𝓛 dt) state, carried on by the master equation.

Euler's and Platen's schemes have a linear mean map, so their bias is exact. For a Kraus scheme the
defect comes from quadrature over the step's noise, and is averaged over trajectories of the scheme.
That leaves a sampling error of about 1% of the bias itself.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy.linalg
from answers import PAULIS, TRACE, liouvillian, sandwich, two_sided
from workloads import Workload

LIMIT, FINEST, TRAJECTORIES = 1e-4, 16, 1000
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
WEIGHTS = WEIGHTS / WEIGHTS.sum()

# A scheme takes dt to its step, which takes states `(4, n)` and normal noise `(..., 1, n)`.
Step = Callable[[np.ndarray, np.ndarray], np.ndarray]
Scheme = Callable[[Workload, float], Step]


def taylor(order: int) -> Scheme:
    """The mean map of a scheme whose noise terms have mean 0: Euler's at 1, Platen's at 2."""

    def scheme(work: Workload, dt: float) -> Step:
        change = dt * liouvillian(work.system)
        mean = sum(np.linalg.matrix_power(change, k) / math.factorial(k) for k in range(order + 1))
        return lambda states, noise: mean @ states + 0 * noise

    return scheme


def kraus_step(terms: np.ndarray, draw: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Step:
    """Draw u = dY/√dt, apply the sum of uᵏ `terms[k]`, and normalise."""

    def step(states: np.ndarray, noise: np.ndarray) -> np.ndarray:
        u, (constant, linear, square) = draw(states, noise), terms @ states
        states = constant + u * (linear + u * square)
        return states / (TRACE @ states)[..., None, :]

    return step


def rouchon(normalize: bool) -> Scheme:
    """`Rouchon1` of dynamiqs."""

    def scheme(work: Workload, dt: float) -> Step:
        jump = dt**0.5 * work.system.jumps[0]
        quiet = np.eye(2) - 1j * dt * work.system.hamiltonian() - jump.T @ jump / 2
        seen, both = work.efficiency**0.5 * jump, sandwich(jump, jump)
        constant = sandwich(quiet, quiet) + (1 - work.efficiency) * both
        linear = sandwich(seen, quiet) + sandwich(quiet, seen)
        terms = np.array([constant, linear, work.efficiency * both])
        if normalize:
            root = np.linalg.cholesky(quiet.conj().T @ quiet + jump.T @ jump).conj().T
            terms = terms @ np.linalg.inv(sandwich(root, root))
        return kraus_step(terms, lambda states, noise: TRACE @ two_sided(seen) @ states + noise)

    return scheme


def bias(work: Workload, scheme: Scheme, steps: int) -> float:
    """With so many `steps` from each saved time to the next."""
    step, rng = scheme(work, work.dt / steps), np.random.default_rng(0)
    exact = scipy.linalg.expm(work.dt / steps * liouvillian(work.system))
    states, error, errors = np.eye(4)[:, [0] * TRAJECTORIES], np.zeros(4), []
    for _ in range(work.bins * steps):
        mean = WEIGHTS @ step(states, NODES[:, None, None]).mean(-1)
        error = exact @ (error - states.mean(-1)) + mean
        states = step(states, rng.standard_normal((1, TRAJECTORIES)))
        errors.append(error)
    saved = np.reshape(errors[steps - 1 :: steps], (-1, 2, 2))
    return abs(np.einsum("tij,kji->tk", saved, PAULIS)).max()


def fewest_steps(work: Workload, scheme: Scheme, order: int) -> int:
    """From one saved time to the next. A first-order scheme's bias is extrapolated in 1/steps."""
    if order == 1:
        return math.ceil(FINEST * bias(work, scheme, FINEST) / LIMIT)
    return next(steps for steps in range(1, 100) if bias(work, scheme, steps) < LIMIT)
