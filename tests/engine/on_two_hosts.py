"""One of the two processes of test_scale.py: `python on_two_hosts.py ADDRESS CHECK...`."""

import contextlib
import os
import sys

import jax
import numpy as np
import pytest

import qhtjax as qht
from qhtjax.engine import chunks, hosts

RANK = int(os.environ.get("RANK_OF_HOST", 0))
RUN = {"key": None, "dt": 0.1, "duration": 2.0, "trajectories": 1100, "progress": False}


def level(signal):
    return qht.MarkovModel(rates=[[0]], initial=[1], signals=[signal])


def errors(signal=1.0, driver=qht.error_probabilities, **options):
    return driver(level(0.0), level(signal), **RUN | options)


@contextlib.contextmanager
def own_chunks():
    """Note each chunk that this process runs for the team."""
    ran = []

    def each_chunk(*arguments):
        for result in chunks.each_chunk(*arguments):
            ran.append(result)
            yield result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hosts, "each_chunk", each_chunk)
        yield ran


def assert_shared(run, rtol=0.0):
    alone = run()
    with qht.across_hosts(), own_chunks() as part:
        together = run()
    assert any(isinstance(each, bytes) for each in part)  # which were packed for the other
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=rtol), together, alone)
    return len(part)


def plumbing():
    def gather(offset=0.0, fail=None):
        table = np.arange(1000, dtype=np.float32)
        table[700] += offset
        look = jax.jit(lambda first: {"value": jax.numpy.asarray(table)[first]})

        def run(first):
            if first == fail:
                raise OSError("no luck")
            return look(first)

        found = hosts.shared_chunks(run, 65, 10, chunks.progress_bar(0, False))
        return [each["value"] for each in found]

    with qht.across_hosts(), own_chunks() as ran:
        assert gather() == list(range(0, 65, 10))
    assert len(ran) == (4, 3)[RANK]
    with pytest.raises(ValueError, match="same calls"), qht.across_hosts():
        gather(offset=RANK)
    with pytest.raises(ValueError, match="same calls"), qht.across_hosts():
        for _ in range(RANK):
            gather()
    with pytest.raises((RuntimeError, OSError)[RANK], match="no luck"), qht.across_hosts():
        gather(fail=50)
    with pytest.raises((KeyError, RuntimeError)[RANK], match="mine"), qht.across_hosts():
        gather() if RANK else {}["mine"]
    if RANK:  # outside the block, no process waits for another
        assert gather(offset=1.0) == list(range(0, 65, 10))


def direct():
    assert assert_shared(lambda: errors(chunk_size=256)) == (6, 4)[RANK]
    for other in {"key": jax.random.key(RANK)}, {"signal": 1.0 + 1e-6 * RANK}:
        with pytest.raises(ValueError, match="same calls"), qht.across_hosts():
            errors(chunk_size=256, **other)


def tilted():
    assert_shared(lambda: errors(sampler="tilted"))


def sequential():
    options = {"false_alarm": 0.1, "miss": 0.1, "chunk_size": 256}
    assert_shared(lambda: errors(driver=qht.sequential_errors, **options))


def gradients():
    def mean(signal, power=2):
        def function(run):
            return run.record.increments.sum() ** power

        return qht.expectation(level(signal), function, **RUN | {"trajectories": 10**6}).value

    assert_shared(lambda: jax.value_and_grad(mean)(1.0), rtol=1e-4)
    assert_shared(lambda: jax.grad(lambda x: errors(x, trajectories=10**5).miss.value)(1.0), 1e-4)
    with pytest.raises(ValueError, match="same calls"), qht.across_hosts():
        mean(1.0, power=2 + RANK)


def own_records():
    def run():
        record = qht.simulate(level(1.0), **RUN | {"key": jax.random.key(RANK)}).record
        return qht.log_likelihood(level(0.5), record)

    with qht.across_hosts():
        inside = run()
    np.testing.assert_array_equal(inside, run())


def checkpoint():
    options = {"checkpoint": "run.qht", "chunk_size": 256}
    expected = errors(chunk_size=256)
    for left in (6, 4)[RANK], 0:
        with qht.across_hosts(), own_chunks() as ran:
            found = errors(driver=qht.resumable_errors, **options)
        assert len(ran) == left
        jax.tree.map(np.testing.assert_array_equal, found, expected)


if __name__ == "__main__":
    address, *checks = sys.argv[1:]
    jax.distributed.initialize(
        address, 2, RANK, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    RUN["key"] = jax.random.key(0)
    chunks.local_workers = hosts.local_workers = lambda: 1 + RANK  # unequal hosts
    for check in checks:
        globals()[check]()
