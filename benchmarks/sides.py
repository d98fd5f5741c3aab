"""Time one side on one workload, and print JSON. Each side needs a process of its own, because
importing dynamiqs changes JAX's settings."""

import concurrent.futures
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from workloads import (
    DRIVE,
    DT,
    EFFICIENCY,
    RIVAL_DRIVE,
    WORKLOADS,
    Workload,
    mean_quanta,
    operators,
)

ON_GPU = jax.default_backend() == "gpu"


def timed(run: Callable[[], object], steps: int) -> dict:
    """The first call in seconds, and the median of three more in trajectory-steps a second."""
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(run())
        seconds.append(time.perf_counter() - start)
    return {"first": seconds[0], "rate": steps / statistics.median(seconds[1:])}


def over_records(one: Callable, records: jax.Array, name: str) -> Iterator[tuple[dict, np.ndarray]]:
    """Time a peer's function of one record under `jit` and `vmap`, on one thread and on all."""
    tuning = {} if ON_GPU else {"compiler_options": {"xla_cpu_prefer_vector_width": 512}}
    run = jax.jit(jax.vmap(one) if len(records) > 1 else lambda x: one(x[0])[None], **tuning)
    for parts in {1, 1 if ON_GPU else min(os.cpu_count(), len(records))}:
        batches = jax.numpy.array_split(records, parts)
        with concurrent.futures.ThreadPoolExecutor(parts) as pool:

            def calls(pool=pool, batches=batches) -> list:
                return list(pool.map(lambda x: run(x).block_until_ready(), batches))

            result = timed(calls, records.shape[0] * records.shape[1])
            yield result | {"how": f"{name}, {parts} thread(s)"}, np.concatenate(calls())


def check(states: object, workload: Workload, bias: float) -> None:
    """Fail unless the mean is right within five standard errors and a relative `bias`."""
    populations = np.diagonal(np.asarray(states), axis1=-2, axis2=-1).real
    quanta = populations @ np.arange(workload.dimension) / populations.sum(-1)
    expected = mean_quanta(workload)
    if not abs(quanta.mean() - expected) < 5 * quanta.std() / len(quanta) ** 0.5 + bias * expected:
        raise SystemExit(f"Wrong result: {quanta.mean()} quanta instead of {expected}.")


def time_qhtjax(workload: Workload, backend: str) -> dict:
    import qhtjax as qht

    detector = {"homodyne": qht.Homodyne, "heterodyne": qht.Heterodyne, "counting": qht.Counter}

    def model(drive: float) -> qht.QuantumModel:
        hamiltonian, jump = operators(workload.dimension, drive)
        return qht.QuantumModel(
            hamiltonian=hamiltonian,
            initial=qht.operators.fock(workload.dimension, 0),
            detectors=[detector[workload.detection](jump, efficiency=EFFICIENCY)],
            truncated=False,  # both sides solve the same finite system
        )

    count, models = workload.trajectories[ON_GPU], (model(RIVAL_DRIVE), model(DRIVE))
    options = {
        "key": jax.random.key(0),
        "dt": DT,
        "duration": workload.bins * DT,
        "progress": False,
    }

    def simulate(count: int = count) -> jax.Array:
        return qht.simulate(models[1], trajectories=count, save_record=False, **options).final_state

    def test() -> object:
        return qht.error_probabilities(*models, trajectories=count, backend=backend, **options)

    result = timed(test if workload.test else simulate, count * workload.bins * (1 + workload.test))
    check(simulate(min(count, 2**16)), workload, bias=1e-3)
    return result | {"how": f"backend {backend}"}


def time_dynamiqs(workload: Workload) -> dict:
    """The best of its methods and of two batch sizes, with sparse operators, under `jit`.

    On a CPU it also gets what qhtjax gives itself: 512-bit vectors, and a thread for each core.
    """
    import dynamiqs as dq

    hamiltonian, jump = (
        dq.asqarray(x, layout=dq.dia) for x in operators(workload.dimension, DRIVE)
    )
    jumps = [jump / 2**0.5, -1j * jump / 2**0.5] if workload.detection == "heterodyne" else [jump]
    times, vacuum = (0.0, workload.bins * DT), dq.fock_dm(workload.dimension, 0)
    methods = {
        "EulerMaruyama": dq.method.EulerMaruyama(DT),
        "Rouchon1": dq.method.Rouchon1(DT, normalize=False),
    }
    if workload.detection == "counting":
        methods = {"EulerJump": dq.method.EulerJump(DT)}

    def solve(keys: jax.Array, method: object) -> jax.Array:
        options = {"method": method, "save_states": False}
        if workload.detection == "counting":
            arguments = [0.0], [EFFICIENCY], vacuum, times, keys
            result = dq.jsmesolve(hamiltonian, jumps, *arguments, nmaxclick=16, **options)
        else:
            arguments = [EFFICIENCY] * len(jumps), vacuum, times, keys
            result = dq.dsmesolve(hamiltonian, jumps, *arguments, **options)
        return result.final_state.to_jax()

    results, most = [], workload.trajectories[ON_GPU]
    tuning = {} if ON_GPU else {"compiler_options": {"xla_cpu_prefer_vector_width": 512}}
    for name, method in methods.items():
        run = jax.jit(lambda keys, method=method: solve(keys, method), **tuning)
        for count in {max(most // 8, 4), max(most // 64, 2)}:
            keys = jax.random.split(jax.random.key(0), count)
            for threads in {1, 1 if ON_GPU else os.cpu_count()}:
                with concurrent.futures.ThreadPoolExecutor(threads) as pool:

                    def calls(pool=pool, run=run, batches=[keys] * 2 * threads) -> list:  # noqa: B006
                        return list(pool.map(lambda x: run(x).block_until_ready(), batches))

                    result = timed(calls, 2 * threads * count * workload.bins)
                results.append(
                    result | {"how": f"dynamiqs {name}, batch {count}, {threads} thread(s)"}
                )
            check(run(keys), workload, bias=0.05)
    return max(results, key=lambda result: result["rate"])


def report(result: dict) -> None:
    system = f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"
    print(json.dumps(result | {"gpu": ON_GPU, "system": system}))


if __name__ == "__main__":
    side, name, backend = sys.argv[1:]
    chosen = WORKLOADS[name]
    report(time_qhtjax(chosen, backend) if side == "qhtjax" else time_dynamiqs(chosen))
