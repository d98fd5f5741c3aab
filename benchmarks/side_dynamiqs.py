"""Each task in dynamiqs at its best: sparse operators, `jit`, and its best method and batch."""

import functools
import math
import sys
from collections.abc import Callable

import answers
import bias
import dynamiqs as dq
import jax
import numpy as np
from timing import CORES, Timing, WrongResult, clocked, fastest, on_gpu, on_threads, tuned
from workloads import DRIVE, Workload

SECONDS = 0.1  # of work for each thread, in one timing
METHODS = {
    "EulerMaruyama": (dq.method.EulerMaruyama, bias.taylor(1)),
    "Rouchon1": (functools.partial(dq.method.Rouchon1, normalize=False), bias.rouchon(False)),
    "normalised Rouchon1": (dq.method.Rouchon1, bias.rouchon(True)),
}
sparse = functools.partial(dq.asqarray, layout=dq.dia)


def _methods(work: Workload) -> dict:
    """At a given dt, to normalise only costs time."""
    if work.detection == "counting":
        return {"EulerJump": dq.method.EulerJump(work.dt)}
    return {name: METHODS[name][0](work.dt) for name in ("EulerMaruyama", "Rouchon1")}


def _solver(work: Workload, saves: int = 1) -> Callable:
    """Its solver for this work, as a function of H, the keys and options."""
    phases = np.array([1, -1j]) / 2**0.5 if work.detection == "heterodyne" else [1]
    jumps, ket = [sparse(phase * work.lowering) for phase in phases], work.ket[:, None] + 0j
    times = tuple(np.linspace(0, work.duration, saves + 1).tolist())
    solve, rest = dq.dsmesolve, ([work.efficiency] * len(jumps), ket @ ket.T)
    if work.efficiency == 1:
        solve, rest = dq.dssesolve, (ket,)
    elif work.detection == "counting":
        solve, rest = functools.partial(dq.jsmesolve, nmaxclick=16), ([0.0], *rest)
    return lambda hamiltonian, keys, **options: solve(
        hamiltonian, jumps, *rest, times, keys, save_states=False, **options
    )


def _best(work: Workload, methods: dict, solve: Callable, check: Callable, each: int) -> Timing:
    """Try the methods on the first batch size, and the best of them on the others."""

    def trial(name: str, batch: int) -> Timing:
        run = tuned(functools.partial(solve, method=methods[name]))
        keys = jax.random.split(jax.random.key(0), batch)
        seconds = min(clocked(lambda: run(keys))[0] for _ in range(2))
        calls = math.ceil(SECONDS / seconds) * (1 if on_gpu() else CORES)
        batches = list(jax.random.split(jax.random.key(1), (calls, batch)))
        timing, results = on_threads(run, batches, calls * batch * each, f"{name}, batch {batch}")
        check(np.array(results), calls * batch)
        alone = Timing(0, seconds, batch * each, f"{name}, batch {batch}, 1 thread")
        return fastest([timing, alone])

    most = min(work.trajectories[1], 2**22)
    first, *others = (most // 4, most // 32) if on_gpu() else work.batches
    timings = {}
    for name in methods:
        try:
            timings[name] = trial(name, max(first, 1))
        except WrongResult as error:  # Euler's step can diverge
            print(f"dynamiqs {name} is left out, since it gave {error}.", file=sys.stderr)
    if not timings:
        raise WrongResult("no method of dynamiqs is right")
    best = max(timings, key=lambda name: timings[name].rate)
    return fastest([timings[best], *(trial(best, max(batch, 1)) for batch in others)])


def simulate(work: Workload) -> Timing:
    solver, hamiltonian = _solver(work), sparse(work.hamiltonian())

    def solve(keys: jax.Array, method: object) -> jax.Array:
        states = solver(hamiltonian, keys, method=method).final_state.to_jax()
        return states.reshape(len(keys), *[work.size] * (1 if work.efficiency == 1 else 2))

    def check(states: np.ndarray, _: int) -> None:
        answers.check_states(work, np.concatenate(states), bias=0.05)

    return _best(work, _methods(work), solve, check, work.bins)


errors = simulate  # it has no likelihoods


def mean_state(work: Workload) -> Timing:
    solver, hamiltonian = _solver(work, saves=work.bins), sparse(work.hamiltonian())
    paulis, methods = list(map(sparse, answers.PAULIS)), {}
    for name, (method, scheme) in METHODS.items():
        dt = work.dt / bias.fewest_steps(work, scheme, order=1)
        methods[f"{name}, dt = {dt:.2g}"] = method(dt)

    def solve(keys: jax.Array, method: object) -> jax.Array:
        return solver(hamiltonian, keys, exp_ops=paulis, method=method).expects.real.mean(0).T

    def check(means: np.ndarray, count: int) -> None:
        answers.check_bloch(work, means.mean(0), count)

    return _best(work, methods, solve, check, each=1)


def gradient(work: Workload) -> Timing:
    solver, unit = _solver(work), sparse(work.hamiltonian(1.0))

    def solve(keys: jax.Array, method: object) -> tuple:
        def mean(drive: jax.Array) -> jax.Array:
            states = solver(drive * unit, keys, method=method).final_state.to_jax()
            return states[..., 1, 1].real.mean()

        return jax.value_and_grad(mean)(DRIVE)

    def check(found: np.ndarray, count: int) -> None:
        answers.check_gradient(work, found.mean(0), count, bias=0.01)

    return _best(work, _methods(work), solve, check, work.bins)
