"""The survey's cases on files, raw samples and the command."""

import contextlib
import functools
import io
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.special
from kinds import NULL, TRUE
from setting import CHECKED, Job, Setting, between, close, near_mean
from timing import require

import qhtjax as qht
import qhtjax.cli


def _counts(s: Setting) -> np.ndarray:
    return np.random.default_rng(3).poisson(0.7, 10**6 if s.large else 1000)


def _reading(s: Setting, read: Callable[[Path], np.ndarray]) -> Job:
    counts, path = _counts(s), s.folder / "counts.csv"
    path.write_text("\n".join(map(str, counts)))
    return Job(lambda: read(path), lambda x: require(np.ravel(x), counts, 0), counts.size, "bins")


def read_record(s: Setting) -> Job:
    return _reading(s, lambda path: qht.read_record(path, dt=2e-6, kinds="counts").counts)


def read_array(s: Setting) -> Job:
    return _reading(s, qht.read_array)


def read_pieces(s: Setting) -> Job:
    pieces = functools.partial(qht.read_pieces, bins=10**5, dt=2e-6, kinds="counts")
    return _reading(s, lambda path: np.concatenate([piece.counts for piece in pieces(path)]))


def write_record(s: Setting) -> Job:
    path = s.folder / "written.npz"
    return s.over_records(
        lambda record: qht.write_record(path, record, overwrite=True),
        lambda _: close(qht.read_record(path), s.record, 1e-6),
    )


def save(s: Setting) -> Job:
    """With `load`."""

    def run() -> object:
        qht.save(s.folder / "saved.qht", s.pair, overwrite=True)
        return qht.load(s.folder / "saved.qht", like=s.pair)

    return Job(run, lambda found: close(found, s.pair, 1e-6), 1, "calls")


def rebin(s: Setting) -> Job:
    samples = np.tile(_counts(s), 8).astype(float)
    run, expected = functools.partial(qht.rebin, samples, 8), samples.reshape(-1, 8).mean(1)
    return Job(run, lambda found: close(np.ravel(found), expected), samples.size, "samples")


def learn_readout(s: Setting) -> Job:
    """With `classify`, on IQ shots whose best error is known."""
    count, length = (12_000, 200) if s.large else (2000, 20)
    labels = np.arange(count) % 2
    shots = np.random.default_rng(3).standard_normal((count, 2 * length)).view(complex)
    shots[labels == 1] += 3 / length**0.5

    def check(found: np.ndarray) -> None:
        near_mean(scipy.special.ndtr(-1.5), 0.004, 1.0 * (np.asarray(found) != labels))

    def run() -> np.ndarray:
        return qht.learn_readout(shots, labels, progress=False).classify(shots)

    return Job(run, check, shots.size, "samples")


SCENARIO = """\
import sys

sys.path.append({folder!r})
from kinds import KINDS

def hypotheses(parameter={true}):
    return [KINDS[{kind!r}].build(x) for x in ({null}, parameter)]
"""


def _arguments(s: Setting, command: str, *options: object) -> list[str]:
    scenario, here = s.folder / "scenario.py", str(Path(__file__).parent)
    scenario.write_text(SCENARIO.format(folder=here, kind=s.name, null=NULL, true=TRUE))
    return [command, str(scenario), *map(str, options), "--json"]


def _drawing(s: Setting, longer: int = 1) -> list:
    """The options of commands that draw records."""
    count = max(s.records // longer, 512)
    span = ["--dt", s.dt, "--duration", longer * s.duration, "--trajectories", count]
    return span + ["--float64"] * (s.precision == "float64")


def _command(s: Setting, check: Callable[[dict], None], *arguments: object) -> Job:
    """In this process, so the first call compiles but does not import."""
    given = _arguments(s, *arguments)

    def run() -> dict:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            require(qhtjax.cli.main(given), 0, 0)
        return json.loads(printed.getvalue())

    return Job(run, check, 1, "calls")


def _check_miss(s: Setting, found: dict) -> None:
    s.check_miss(found["miss"]["value"], found["miss"]["standard_error"])


def _file(s: Setting) -> Path:
    qht.write_record(path := s.folder / "trials.npz", s.record[:CHECKED], overwrite=True)
    return path


def command_errors(s: Setting) -> Job:
    return _command(s, functools.partial(_check_miss, s), "errors", *_drawing(s))


def command_cache(s: Setting) -> Job:
    """A process for each call: the first with an empty cache of compiled code, the rest with it."""
    given = [sys.executable, "-m", "qhtjax", *_arguments(s, "errors", "--no-bounds", *_drawing(s))]
    settings = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(s.folder / "compiled")}

    def check(printed: bytes) -> None:
        _check_miss(s, json.loads(printed))
        between(len(list(s.folder.glob("compiled/*"))), 1, 1000)

    return Job(lambda: subprocess.check_output(given, env=settings), check, 1, "calls")


def command_bounds(s: Setting) -> Job:
    def check(found: dict) -> None:
        entropy = found["relative_entropy"]["under_h1"]
        near_mean(entropy["value"], entropy["standard_error"], s.log_ratios())

    return _command(s, check, "bounds", *_drawing(s))


def command_time(s: Setting) -> Job:
    options = "--error", s.bayes_errors().mean(), *_drawing(s, longer=4)
    return _command(s, lambda x: between(x["time"]["value"] / s.duration, 0.3, 3), "time", *options)


def command_sequential(s: Setting) -> Job:
    """Some records are missed, and no more than Wald's bound allows."""
    options = "--log-thresholds", -0.2, 0.2, *_drawing(s)
    return _command(s, lambda x: between(x["miss"]["value"], 1e-3, 0.82), "sequential", *options)


def command_confusion(s: Setting) -> Job:
    def check(found: dict) -> None:
        s.check_miss(*(found["matrix"][part][1][0] for part in ("value", "standard_error")))

    return _command(s, check, "confusion", *_drawing(s))


def command_simulate(s: Setting) -> Job:
    path = s.folder / "simulated.npz"

    def totals(record: qht.Record) -> np.ndarray:
        values = record.integers if record.increments is None else record.increments
        return np.asarray(values, float).sum((1, 2))

    def check(_: dict) -> None:
        found = totals(qht.read_record(path))
        near_mean(found.mean(), found.std() / len(found) ** 0.5, totals(s.record))

    return _command(s, check, "simulate", path, "--hypothesis", "h1", "--overwrite", *_drawing(s))


def command_decide(s: Setting) -> Job:
    def check(found: dict) -> None:
        close(found["log_likelihood_ratio"], s.log_ratios().sum())

    return _command(s, check, "decide", _file(s))


def command_fit(s: Setting) -> Job:
    def check(found: dict) -> None:
        value, error = (found[part]["parameter"] for part in ("parameters", "standard_errors"))
        require(value, TRUE, min(5 * error, 0.5))

    options = "--free", "parameter", "--parameter", 1.1, "--hypothesis", "h1"
    return _command(s, check, "fit", _file(s), *options)
