"""Each task in QuTiP at its best: sparse operators, its cheapest method, and set-up left out.

It runs a few trajectories on one core, and is credited with that rate on every core.
"""

import answers
import bias
import numpy as np
import qutip
from timing import CORES, Timing, fastest, timed
from workloads import Workload

QUIET = {"progress_bar": "", "store_states": False, "store_final_state": True}


def _parts(work: Workload, layout: str = "csr") -> tuple:
    """H, the parts of L that are seen and lost, and the initial state."""
    system = work.system
    hamiltonian, jump = (qutip.Qobj(x).to(layout) for x in (system.hamiltonian(), *system.jumps))
    seen, lost = work.efficiency**0.5 * jump, (1 - work.efficiency) ** 0.5 * jump
    return hamiltonian, seen, lost, qutip.Qobj(system.ket)


def _solver(work: Workload, layout: str = "csr", **options: object) -> tuple:
    hamiltonian, seen, lost, ket = _parts(work, layout)
    options = QUIET | {"dt": work.dt, "method": "euler"} | options
    if work.efficiency == 1:
        return qutip.SSESolver(hamiltonian, [seen], False, options=options), ket
    return qutip.SMESolver(hamiltonian, [seen], False, c_ops=[lost], options=options), ket.proj()


def _final_states(work: Workload, solver: object, start: object, count: int, how: str) -> Timing:
    timing, result = timed(
        lambda: solver.run(start, [0, work.duration], count, seeds=0),
        CORES * count * work.bins,
        f"{how}, one core times {CORES}",
    )
    states = np.array([x.full().squeeze() for x in result.runs_final_states])
    answers.check_states(work, states, bias=0.05)
    return timing


def simulate(work: Workload) -> Timing:
    count = 16 if work.efficiency == 1 else max(512 // work.size, 2)
    timings = [
        _final_states(
            work, *_solver(work, layout, keep_runs_results=True), count, f"euler, {layout}"
        )
        for layout in ("csr", "dia")
    ]
    return fastest(timings)


def errors(work: Workload) -> Timing:
    """Only `mcsolve` counts photons. It does less: its kets also know the lost photons."""
    hamiltonian, seen, lost, ket = _parts(work)
    options = QUIET | {"keep_runs_results": True, "method": "vern7", "atol": 1e-4, "rtol": 1e-3}
    solver = qutip.MCSolver(hamiltonian, [seen, lost], options=options)
    return _final_states(work, solver, ket, 200, "mcsolve")


def mean_state(work: Workload, count: int = 64) -> Timing:
    """Two of its schemes have means of second order, so they need far fewer steps than Euler's."""
    dt = work.dt / bias.fewest_steps(work, bias.taylor(2), order=2)
    times, paulis = work.dt * np.arange(work.bins + 1), list(map(qutip.Qobj, answers.PAULIS))

    def trial(method: str) -> Timing:
        solver, start = _solver(work, dt=dt, method=method, store_final_state=False)
        timing, result = timed(
            lambda: solver.run(start, times, count, e_ops=paulis, seeds=0),
            CORES * count,
            f"{method}, dt = {dt:.2g}, one core times {CORES}",
        )
        answers.check_bloch(work, np.real(result.expect).T, count)
        return timing

    return fastest([trial("platen"), trial("taylor1.5")])


def long_record(work: Workload) -> Timing:
    """It filters only the end of the record. One record cannot use a second core."""
    (solver, start), currents = _solver(work), answers.last_piece(work).astype(float) / work.dt
    times = work.dt * np.arange(len(currents) + 1)
    timing, result = timed(
        lambda: solver.run_from_experiment(start, times, currents[None], measurement=True),
        len(currents),
        f"euler, the last {len(currents):,} bins",
    )
    answers.check_last_state(work, result.final_state.full(), 0.03)
    return timing
