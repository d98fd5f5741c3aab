"""`python -m tests.stored.write checkpoints 2` writes those files with the number 2.

Run it when a release changes what it stores. It replaces no file.
"""

import contextlib
import sys

import jax
import numpy as np

import qhtjax as qht
from tests.stored import cases
from tests.stored.cases import DT, LOWER, X, Z, atom, level, mirror
from tests.test_resuming import chunks


def checkpoints(path):
    for name, run in cases.RUNS.items():
        if not path(name).exists():
            with chunks(run.chunks), contextlib.suppress(KeyboardInterrupt):
                run.resume(path(name))
    return {}


def streams(path):
    def first_half(pieces, first, second):
        return pieces.update(pieces.init(), first)

    found = {name: first_half(*cases.halves(name)) for name in cases.STREAMS}
    return found | {"sequential": first_half(*cases.sequential())}


def sparse(path):
    return {name: cases.sparse_model(name) for name in ("banded", "scattered")}


def results(path):
    key, pair, gaussians = jax.random.key(7), (level(0), level(2)), (mirror(1), mirror(2))
    run = {"key": key, "dt": DT, "duration": 4 * DT, "trajectories": 256}
    simulated = qht.simulate(atom(1.0), **run | {"trajectories": 2}, save_states=True)
    record, chain = simulated.record, cases.switch(signals=[-1, 2])
    long = qht.simulate(level(2), key=key, dt=DT, duration=200 * DT).record
    thermal = qht.QuantumModel(initial=[0, 1], dissipators=[LOWER, 0.05**0.5 * LOWER.T])
    ensemble = qht.find_ensembles(thermal, size=3, key=key, real=True)[0]
    readout = qht.learn_readout(*cases.shots())
    missed = [qht.Homodyne(0.2**0.5 * LOWER)]
    labelled = qht.labelled_records(*pair, key=key, dt=DT, duration=4 * DT, batch_size=2)

    def faulty(efficiency, increments):
        model = atom(1.0, qht.Homodyne(LOWER, efficiency=efficiency))
        return qht.filter(model, qht.Record(dt=DT, increments=increments), throw=False)

    filtering = [
        simulated,
        qht.simulate(cases.switch(click_rates=[1, 9]), key=key, duration=1.0),
        qht.filter(atom(1.0), record, observables=[Z]),
        qht.filter(mirror(), record),
        qht.retrofilter(atom(1.0), record),
        qht.retrofilter(mirror(), record),
        qht.smooth(chain, record),
        qht.smooth(atom(1.0), record[0], unobserved=missed, key=key, particles=512),
        qht.past_probabilities(atom(1.0), record, kraus=[np.diag([1, 0]), np.diag([0, 1])]),
        qht.filter_wavefunctions(atom(1.0), record[0], key=key, particles=512, observables=[X]),
    ]
    deciding = [
        qht.decide(*pair, record),
        qht.error_probabilities(*pair, **run, roc_thresholds=[-1.0, 0.0, 1.0]),
        qht.exact_error_probabilities(*gaussians, duration=1),
        qht.chernoff(*gaussians, duration=1),
        qht.relative_entropy(*gaussians, duration=1),
        qht.confusion_matrix(pair, **run),
        qht.quantum_limit(atom(0.5), atom(1.0), duration=1),
        qht.sequential_test(*pair, long, false_alarm=0.01),
        qht.sequential_errors(*pair, **run, false_alarm=0.3),
        labelled[0],
    ]
    fitting = [
        qht.fit(level, 1.0, long),
        qht.fisher_information(level, 1.0, **run),
        qht.diagnose(level(2), long),
        qht.optimise(lambda x: (x - 1) ** 2, 0.0, steps=8),
        ensemble,
        qht.fit_oscillators(thermal, ensemble.states),
        readout,
    ]
    failed = jax.vmap(faulty)(np.array([0.5, 1.5, 0.5]), np.array([[0.1], [0.1], [np.nan]]))
    return {
        "filtering": filtering,
        "deciding": deciding,
        "fitting": fitting,
        "status": {"failed": failed, "codes": {code.name: int(code) for code in qht.Status}},
    }


if __name__ == "__main__":
    group, number = sys.argv[1:]
    folder = cases.HERE / f"{group}-{number}"
    folder.mkdir(exist_ok=True)
    writer = {x.__name__: x for x in (checkpoints, streams, sparse, results)}[group]
    for name, tree in writer(lambda name: folder / f"{name}.qht").items():
        if not (folder / f"{name}.qht").exists():
            qht.save(folder / f"{name}.qht", tree)
