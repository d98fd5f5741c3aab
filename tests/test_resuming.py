"""Interrupted runs, and requests that would not fit in memory."""

import contextlib
import itertools
import json

import jax
import numpy as np
import pytest

import qhtjax as qht
from qhtjax.cli import main
from qhtjax.engine import journal, memory
from tests.support import KEY

RUN = {"key": KEY, "dt": 0.1, "duration": 2.0, "trajectories": 1000, "progress": False}


def level(signal):
    return qht.MarkovModel(rates=[[0]], initial=[1], signals=[signal])


@contextlib.contextmanager
def chunks(most=None):
    """Note each chunk that is gathered, and press Ctrl-C after the `most`."""
    gathered, original = [], journal.shared_chunks

    def each_chunk(*arguments):
        for result in original(*arguments):
            if len(gathered) == most:
                raise KeyboardInterrupt
            gathered.append(result)
            yield result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal, "shared_chunks", each_chunk)
        yield gathered


@pytest.mark.parametrize(
    "options",
    [
        {"chunk_size": 256},
        pytest.param({"sampler": "tilted", "false_alarm": 1e-3}, marks=pytest.mark.thorough),
    ],
)
def test_an_interrupted_run_gives_the_same_result(tmp_path, options):
    pair, path = (level(0.0), level(1.0)), tmp_path / "run.qht"
    with chunks() as unbroken:
        expected = qht.error_probabilities(*pair, **RUN, **options)
    part = len(unbroken) // 3 + 1
    for _ in range(2):
        with chunks(part), pytest.raises(KeyboardInterrupt):
            qht.resumable_errors(*pair, checkpoint=path, **RUN, **options)
    for left in len(unbroken) - 2 * part, 0:
        with chunks() as rest:
            found = qht.resumable_errors(*pair, checkpoint=path, **RUN, **options)
        assert len(rest) == left
        jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_foreign_and_damaged_checkpoints_are_refused_and_kept(tmp_path):
    path = tmp_path / "run.qht"

    def run(signal=1.0, **changes):
        options = RUN | {"chunk_size": 256} | changes
        qht.resumable_errors(level(0.0), level(signal), checkpoint=path, **options)

    run()
    run(trajectories=1e3)
    whole = path.read_bytes()
    changes = {"key": jax.random.key(1), "dt": 0.05, "solver": qht.ExactMap(), "log_threshold": 1}
    for name, value in changes.items():
        with pytest.raises(ValueError, match=f"another `{name}`"):
            run(**{name: value})
    with pytest.raises(ValueError, match="another `h1`"):
        run(1 + 1e-12)
    assert path.read_bytes() == whole
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for content in b"", b"my notes", whole[:-100], bytes(flipped):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            run()
        assert path.read_bytes() == content


@pytest.mark.thorough
def test_a_change_inside_a_function_is_refused(tmp_path):
    def run(function):
        h0, h1 = (
            qht.QuantumModel(initial=[1], detectors=[qht.Homodyne(qht.Modulated(x, [[1]]))])
            for x in (lambda time: 0 * time, function)
        )
        qht.resumable_errors(h0, h1, checkpoint=tmp_path / "run.qht", **RUN)

    run(lambda time: 0.2 * time)
    run(lambda time: 0.2 * time)
    with pytest.raises(ValueError, match="does not reproduce"):
        run(lambda time: 0.21 * time)


@pytest.mark.thorough
def test_the_command_resumes(tmp_path, capsys):
    command = "errors rabi-frequency --dt 0.1 --duration 2 --trajectories 1000 --no-bounds --json"
    resumable = [*command.split(), "--checkpoint", str(tmp_path / "run.qht")]
    with chunks(1):
        assert main(resumable) == 130
    with chunks() as rest:
        assert main(resumable) == 0 and len(rest) == 1
    resumed = json.loads(capsys.readouterr().out)
    assert main(command.split()) == 0 and json.loads(capsys.readouterr().out) == resumed
    assert main([*resumable, "--seed", "5"]) == 2 and "another `key`" in capsys.readouterr().err


def test_results_beyond_the_memory_are_refused_at_once(monkeypatch):
    monkeypatch.setattr(memory, "_memory", lambda device: 2**26)
    for bins, count in itertools.product((10**7, 10**9), (None, 10**12)):
        with pytest.raises(ValueError, match="quarter of the memory"):
            qht.simulate(level(0.0), key=KEY, dt=1, duration=bins, trajectories=count)
    for scenario in qht.scenarios.energy_quantization, qht.scenarios.quadrature_equivalence:
        with pytest.raises(ValueError, match="limit is 4,096"):
            scenario(levels=30_000)
    record = qht.Record(dt=1, increments=np.zeros(10**5))
    with pytest.raises(ValueError, match="quarter of the memory"):
        qht.filter(level(0.0), record, observables=[[1.0]] * 30)
