import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import qhtjax as qht
from qhtjax.engine import chunks, journal
from qhtjax.engine.noise import Count
from tests.support import KEY

RUN = {"key": KEY, "dt": 0.1, "duration": 2.0, "progress": False}


def level(signal):
    return qht.MarkovModel(rates=[[0]], initial=[1], signals=[signal])


def errors(**options):
    return qht.error_probabilities(level(0.0), level(1.0), **RUN | {"trajectories": 1000} | options)


def places():
    bar = chunks.progress_bar(0, False)
    return [each.device.id for each in chunks.each_chunk(jax.jit(abs), 5, 1, bar)]


def test_accelerators_take_turns_unless_the_user_chose_one(monkeypatch):
    assert places() == [0] * 5  # threads share one CPU device
    monkeypatch.setattr(chunks, "on_cpu", lambda: False)
    assert places() == [0, 1, 0, 1, 0]
    with jax.default_device(jax.devices()[1]):
        assert places() == [1] * 5


def _mean_square(signal):
    options = RUN | {"trajectories": 10**6}
    return qht.expectation(level(signal), lambda run: run.record.increments.sum() ** 2, **options)


def _filtered():
    record = qht.simulate(level(1.0), trajectories=200_000, **RUN).record
    return qht.log_likelihood(level(0.5), record)


@pytest.mark.parametrize(
    "run, rtol",
    [
        (lambda: errors(chunk_size=256), 0),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                (lambda: errors(chunk_size=256, key=jax.device_put(KEY, jax.devices()[1])), 0),
                (lambda: errors(sampler="tilted"), 0),
                (lambda: jax.value_and_grad(lambda x: _mean_square(x).value)(1.0), 1e-12),
                (_filtered, 1e-12),
            ]
        ),
    ],
)
def test_results_do_not_depend_on_the_devices(run, rtol, monkeypatch):
    monkeypatch.setattr(chunks, "local_workers", lambda: 1)
    alone, asked = run(), []
    monkeypatch.setattr(chunks, "local_workers", lambda: 4)
    monkeypatch.setattr(chunks, "_devices", lambda: asked.append(1) or jax.local_devices())
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=rtol), run(), alone)
    assert asked


@pytest.mark.parametrize("end", [2**32 + 300, 10**10])
def test_late_trajectories_are_counted_and_have_their_own_noise(end):
    """Join a run 600 trajectories before its end, with tallies that are about to carry."""
    stages, earlier = [], 2**32 - 10

    def begin(run, chunk):
        tally = jax.device_get(run(0, chunk))
        by_time = Count(*(np.full_like(tally.by_time.low, x) for x in Count.of(earlier)))
        stages.append(journal.Stage(chunk, (end - 600, [tally._replace(by_time=by_time)])))
        return stages[-1]

    token = journal.BEGIN_STAGE.set(begin)
    try:
        found = errors(trajectories=end, chunk_size=256)
    finally:
        journal.BEGIN_STAGE.reset(token)

    def evidence(first):
        record = qht.simulate(level(0.0), trajectories=600, first_trajectory=first, **RUN).record
        return 2 * (np.asarray(record.increments).sum((1, 2)) - 1)

    late = evidence(end - 600)
    total = earlier + (late >= 0).sum()
    assert total > 2**32 and round(float(found.false_alarm.value) * end) == total
    assert len(np.unique([late, evidence((end - 300) % 2**32)])) == 1200


@pytest.mark.parametrize(
    "checks",
    [
        pytest.param("plumbing", marks=pytest.mark.slow),
        pytest.param("direct checkpoint own_records", marks=pytest.mark.thorough),
        pytest.param("tilted sequential", marks=pytest.mark.thorough),
        pytest.param("gradients", marks=pytest.mark.thorough),
    ],
)
def test_two_processes(checks, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    script = Path(__file__).with_name("on_two_hosts.py")
    env = {name: x for name, x in os.environ.items() if "proxy" not in name.lower()}
    env |= {"PYTHONPATH": str(script.parents[2]), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, script, address, *checks.split()]
    processes = [
        subprocess.Popen(command, cwd=tmp_path, env=env | {"RANK_OF_HOST": rank}) for rank in "01"
    ]
    try:
        assert [process.wait(timeout=200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
