"""Time the way from a lab's files to a decision. The argument is the emitter's PTU file."""

import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import qhtjax as qht


def show(work: str, run: Callable[[], object], repeat: int = 4) -> None:
    seconds = timeit.repeat(lambda: jax.block_until_ready(run()), number=1, repeat=repeat)
    print(f"{work}: {min(seconds):.2g} s", flush=True)


def time_tags(path: str) -> None:
    show("reading the time tags", lambda: qht.read_record(path))
    tags = qht.read_record(path).correct_delays([0, 23.9e-9])
    pair, period = qht.scenarios.blinking_emitter(split=0.585), int(tags.ticks.max()) + 10**5
    for copies in 1, 10:
        longer = qht.TimeTags(
            times=np.concatenate([tags.ticks + k * period for k in range(copies)]),
            channels=np.tile(tags.channels, copies),
            duration=copies * period * tags.resolution,
            resolution=tags.resolution,
            dead_time=78e-9,
        )
        show(
            f"ln Λ of {copies}x",
            lambda x=longer: qht.log_likelihood_ratio(*pair, x, progress=False),
        )


def time_text() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "counts.csv")
        for bins in 10**5, 10**6:
            np.savetxt(path, np.random.default_rng(0).poisson(0.4, bins), "%d")
            show(f"reading {bins:,} bins", lambda: qht.read_record(path, dt=1e-6, kinds="counts"))


def time_readout() -> None:
    labels = np.arange(100_000) % 2
    shots = np.random.default_rng(0).standard_normal((len(labels), 2 * 770), np.float32)
    shots = shots.view(np.complex64)
    shots[labels == 1] += 0.2
    learnt = []
    show("learning a readout", lambda: learnt.append(qht.learn_readout(shots, labels)), repeat=1)
    show("scoring its shots", lambda: learnt[0].classify(shots))


if __name__ == "__main__":
    time_tags(sys.argv[1])
    time_text()
    time_readout()
