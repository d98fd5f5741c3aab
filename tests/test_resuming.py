"""Interrupted runs, and requests that would not fit in memory."""

import contextlib
import functools
import itertools
import json
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import qhtjax as qht
from qhtjax import resuming
from qhtjax.cli import main
from qhtjax.engine import journal, memory
from qhtjax.engine.chunks import progress_bar
from qhtjax.engine.tilted import sampler
from tests.stored.cases import HERE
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


def test_other_chunks_and_other_rounding_go_on(tmp_path):
    path = tmp_path / "run.qht"
    with chunks(3), pytest.raises(KeyboardInterrupt):
        qht.resumable_errors(level(0.0), level(1.0), checkpoint=path, chunk_size=256, **RUN)
    with chunks() as rest:
        pair = level(0.0), level(1 + 2e-16)
        found = qht.resumable_errors(*pair, checkpoint=path, chunk_size=512, **RUN)
    assert len(rest) == 1 + 2
    expected = qht.error_probabilities(*pair, chunk_size=256, **RUN)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.thorough
def test_populations_of_another_size_are_drawn_again(tmp_path, monkeypatch):
    pair, options = (level(0.0), level(1.0)), RUN | {"sampler": "tilted"}
    with chunks(3), pytest.raises(KeyboardInterrupt):
        qht.resumable_errors(*pair, checkpoint=tmp_path / "run.qht", **options)
    monkeypatch.setattr(sampler.Sampler, "lanes", 128)
    with pytest.warns(UserWarning, match="drawn again"):
        found = qht.resumable_errors(*pair, checkpoint=tmp_path / "run.qht", **options)
    jax.tree.map(np.testing.assert_array_equal, found, qht.error_probabilities(*pair, **options))


def pulsed(x):
    pulse = qht.Modulated(lambda t: jnp.where(abs(t - 1.95) < 0.01, x, 1), np.eye(1))
    return qht.QuantumModel(initial=[1], detectors=[qht.Homodyne(pulse)])


def sparse(x, convert=scipy.sparse.csr_array):
    link = convert(np.eye(20, k=1) + x * np.eye(20, k=19))
    return qht.QuantumModel(initial=np.eye(20)[0], detectors=[qht.Homodyne(link)])


def diffusion(x, observation=jnp.sin):
    grid = qht.Axis(0, 1, 8, edges="periodic")
    return qht.DiffusionModel(
        drift=lambda z: x * z, diffusion=1.0, observation=observation, initial=jnp.exp, grid=grid
    )


def gaussian(x):
    return qht.GaussianModel(
        dynamics=lambda t: -x * t,
        process_noise=1,
        observation=1,
        initial_mean=0,
        initial_covariance=1,
    )


def steered(x):
    class Follower(eqx.Module):
        def init(self):
            return 0.0

        def settings(self, phase, time):
            return phase[None]

        def update(self, phase, seen):
            return phase + x * seen.increments[0]

    detector = qht.Adaptive(qht.Homodyne([[1.0]]), Follower())
    return qht.QuantumModel(initial=[1], detectors=[detector])


MODELS = {
    "pulsed": pulsed,
    "sparse": sparse,
    "diffusion": diffusion,
    "gaussian": gaussian,
    "steered": steered,
    "hybrid": lambda x: qht.HybridModel(hidden=diffusion(1, None), system=lambda z: pulsed(x * z)),
    "mixture": lambda x: qht.MixtureModel([level(0.0), pulsed(x)]),
    "detected": lambda x: qht.DetectedModel(gaussian(x), bandwidths=1.0),
}


@pytest.fixture
def without_sampling(monkeypatch):
    """`error_probabilities` gathers one number, so that nothing is compiled."""

    @functools.wraps(qht.error_probabilities)
    def run(*pair, **options):
        return journal.gather_chunks(lambda *_: np.ones(1), 1, 1, progress_bar(1, False))

    monkeypatch.setattr(resuming, "error_probabilities", run)


@pytest.mark.parametrize("kind", MODELS)
def test_a_change_inside_a_function_or_an_operator_is_refused(kind, tmp_path, without_sampling):
    """The stored file is that of `run(0.2)`, so it also pins how each kind is described."""
    shutil.copyfile(HERE / "settings-2" / f"{kind}.qht", tmp_path / "run.qht")

    def run(x):
        qht.resumable_errors(*[MODELS[kind](x)] * 2, checkpoint=tmp_path / "run.qht", **RUN)

    with chunks() as rest:
        run(0.2 + 3e-17)
    assert not rest
    with pytest.raises(ValueError, match="another `h0`, `h1`"):
        run(0.2 + 1e-9)


def test_how_an_operator_is_stored_does_not_matter(tmp_path, without_sampling):
    with chunks() as ran:
        for model in sparse(0.5), sparse(0.5, np.asarray):
            qht.resumable_errors(level(0.0), model, checkpoint=tmp_path / "run.qht", **RUN)
    assert len(ran) == 1


@pytest.mark.slow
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
