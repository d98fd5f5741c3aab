"""Time one side on the mean excitation of a qubit and its derivative by the drive. Prints JSON."""

import concurrent.futures
import os
import sys

import jax
import numpy as np
from sides import ON_GPU, report, timed
from workloads import DRIVE, DT, EFFICIENCY, GRADIENT_WORKLOADS, Workload, mean_quanta, operators


def check(found: object, workload: Workload, count: int, bias: float) -> None:
    """Fail unless both are right within `bias` and five standard errors of a spread of 0.3."""
    up, here, down = (mean_quanta(workload, DRIVE + h) for h in (0.01, 0, -0.01))
    expected = np.array([here, (up - down) / 0.02])
    if not (abs(np.array(found) - expected) < bias + 5 * 0.3 / count**0.5).all():
        raise SystemExit(f"Wrong result: {found} instead of {expected}.")


def time_qhtjax(workload: Workload) -> dict:
    import qhtjax as qht

    (hamiltonian, jump), count = operators(2, 1.0), workload.trajectories[ON_GPU]

    def mean(drive: float) -> jax.Array:
        detectors = [qht.Homodyne(jump, efficiency=EFFICIENCY)]
        model = qht.QuantumModel(
            hamiltonian=drive * hamiltonian, initial=[1, 0], detectors=detectors
        )
        options = {
            "dt": DT,
            "duration": workload.bins * DT,
            "trajectories": count,
            "progress": False,
        }
        return qht.expectation(
            model, lambda run: run.final_state[1, 1].real, key=jax.random.key(0), **options
        ).value

    both, steps = jax.value_and_grad(mean), count * workload.bins
    result, value = (timed(lambda f=f: f(DRIVE), steps) for f in (both, mean))
    check(both(DRIVE), workload, count, bias=1e-4)
    jitted = [timed(lambda f=jax.jit(f): f(DRIVE), steps)["rate"] for f in (both, mean)]  # noqa: B008
    print(
        f"  value and gradient cost {value['rate'] / result['rate']:.1f} values; under jit "
        f"{jitted[1] / jitted[0]:.1f}, at {jitted[0]:.2g} steps/s",
        file=sys.stderr,
    )
    return result | {"how": "expectation"}


def time_dynamiqs(workload: Workload) -> dict:
    """The best of its methods and of two batch sizes, as in sides.py."""
    import dynamiqs as dq

    hamiltonian, jump = (dq.asqarray(x, layout=dq.dia) for x in operators(2, 1.0))
    times, vacuum = (0.0, workload.bins * DT), dq.fock_dm(2, 0)
    methods = dq.method.EulerMaruyama(DT), dq.method.Rouchon1(DT, normalize=False)
    tuning = {} if ON_GPU else {"compiler_options": {"xla_cpu_prefer_vector_width": 512}}
    results, most = [], workload.trajectories[ON_GPU]
    for method in methods:

        def mean(drive: jax.Array, keys: jax.Array, method: object = method) -> jax.Array:
            arguments = drive * hamiltonian, [jump], [EFFICIENCY], vacuum, times, keys
            result = dq.dsmesolve(*arguments, method=method, save_states=False)
            return result.final_state.to_jax()[..., 1, 1].real.mean()

        run = jax.jit(jax.value_and_grad(mean), **tuning)
        for count in (most // 32, most // 256):
            keys = jax.random.split(jax.random.key(0), count)
            for threads in {1, 1 if ON_GPU else os.cpu_count()}:
                with concurrent.futures.ThreadPoolExecutor(threads) as pool:

                    def calls(pool=pool, run=run, batches=[keys] * 2 * threads) -> list:  # noqa: B006
                        return list(
                            pool.map(lambda x: jax.block_until_ready(run(DRIVE, x)), batches)
                        )

                    result = timed(calls, 2 * threads * count * workload.bins)
                how = f"dynamiqs {type(method).__name__}, batch {count}, {threads} thread(s)"
                results.append(result | {"how": how})
            check(run(DRIVE, keys), workload, count, bias=0.01)
    return max(results, key=lambda result: result["rate"])


if __name__ == "__main__":
    side, name, _ = sys.argv[1:]
    report((time_qhtjax if side == "qhtjax" else time_dynamiqs)(GRADIENT_WORKLOADS[name]))
