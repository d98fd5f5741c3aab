import json

import numpy as np
import pytest

import qhtjax as qht
from qhtjax.cli import main
from tests.support import EMITTER, KEY, approx, needs_emitter

SOURCES = """
import qhtjax as qht
print("loading")
dt, duration = 0.5, 2.0
def hypotheses(rate=2.0):
    return [qht.QuantumModel(initial=[1], detectors=[qht.Counter([[r**0.5]])]) for r in (0, rate)]
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "sources.py").write_text(SOURCES)
    np.savetxt("clicks.csv", [0, 1])

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@needs_emitter
@pytest.mark.thorough
def test_decide_on_the_measured_emitter(run):
    status, out, _ = run("decide", "blinking-emitter", EMITTER, "--dt", "1e-6")
    assert status == 0
    assert "ln Λ       28266.2\n" in out and "decision   h1" in out


def test_decide_on_a_numpy_record_with_parameters(run):
    h0, h1 = qht.scenarios.rabi_frequency(omega1=3, efficiency=0.5)
    record = qht.simulate(h1, key=KEY, dt=0.05, duration=10).record
    np.save("record.npy", record.increments)
    options = [
        "--dt=0.05",
        "--values=increments",
        "--omega1=3",
        "--efficiency=0.5",
        "--priors",
        0.9,
        0.1,
        "--json",
    ]
    result = json.loads(run("decide", "rabi-frequency", "record.npy", *options)[1])
    ratio = float(qht.log_likelihood_ratio(h0, h1, record))
    assert result["log_likelihood_ratio"] == approx(ratio)
    assert result["posterior"][1] == approx(1 / (1 + 9 * np.exp(-ratio)))
    assert result["hypothesis"] == (ratio >= np.log(9))


def test_infinite_evidence_is_valid_json(run):
    out = run("decide", "sources.py", "clicks.csv", "--dt", 0.5, "--json")[1]
    assert json.loads(out, parse_constant=pytest.fail)["log_likelihood_ratio"] == np.inf


def test_composite_and_many_hypotheses_on_a_record(run):
    line = "decide", "sources.py", "clicks.csv", "--dt", 0.5, "--json"
    posterior = np.array([np.e, 2]) / (np.e + 2)  # of the rates 1 and 2
    composite = json.loads(run(*line, "--unknown", "rate", 1, 2)[1])["composite"]
    np.testing.assert_allclose(composite["h1"]["posterior"], posterior)
    many = json.loads(run(*line, "--vary", "rate", 1, 2)[1])
    assert many["hypotheses"][many["hypothesis"]] == "h1(rate=1)"
    np.testing.assert_allclose(many["posterior"], [0, *posterior])
    line = "sequential", "sources.py", "--record", "clicks.csv", "--dt", 0.5, "--false-alarm", 0.1
    assert run(*line)[1].splitlines()[-1].split() == ["0", "h1", "2", "1", "inf"]


def test_errors_from_a_python_file(run, tmp_path):
    result = json.loads(run("errors", "sources.py", "--rate", 0.5, "--no-bounds", "--json")[1])
    assert result["false_alarm"]["value"] == 0
    assert abs(result["miss"]["value"] - np.exp(-1)) < 4 * result["miss"]["standard_error"]
    status, out, _ = run(
        "errors", "sources.py", "--rate", 0.5, "--no-bounds", "--plot", "errors.png"
    )
    assert status == 0 and "false alarm  < 3.8e-05" in out
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "line, message",
    [
        ("errors rabbi", "SCENARIO must be"),
        ("errors rabi-frequency --efficiency 2", "[0, 1]"),
        ("errors rabi-frequency --decay -1", "at least 0"),
        ("errors rabi-frequency --detection eye", "homodyne"),
        ("errors rabi-frequency --dt 0.3", "whole number of bins"),
        ("errors rabi-frequency --plot missing/x.png", "folder that exists"),
        ("errors rabi-frequency --plot sources.py", "must end in"),
        ("errors sources.py --rate nan", "sources.py, line 6"),
        ("errors rabi-frequency --unknown omega 1 2", "omega0, omega1"),
        ("errors rabi-frequency --unknown omega1 1 1", "different numbers"),
        ("errors rabi-frequency --unknown omega1 1 2 --weights 1 1", "sum to 1"),
        ("errors rabi-frequency --weights 1", "--unknown"),
        ("sequential rabi-frequency", "--false-alarm"),
        ("sequential rabi-frequency --log-thresholds -1e1 -1", "second positive"),
        ("sequential rabi-frequency --false-alarm 0.1 --record clicks.csv", "Give --dt"),
        ("time rabi-frequency --error 0.5", "a guess"),
        ("confusion rabi-frequency --vary omega1 2 3 --priors 0.5 0.5", "3 numbers"),
        ("decide rabi-frequency missing.csv --dt 1", "missing.csv"),
        ("decide rabi-frequency sources.py --dt 1", "sources.py: Line"),
        ("decide rabi-frequency clicks.csv --dt 1", "set --values"),
        ("decide rabi-frequency clicks.csv --dt soon", "invalid float value: 'soon'. See"),
        ("decide sources.py clicks.csv --dt 1 --gain 2", "no currents"),
        ("decide sources.py clicks.csv --dt 1 --dead-time 1", "binned record"),
        ("decide rabi-frequency clicks.csv --dt 1 --reference clicks.csv --gain 2", "only a sign"),
        ("confusion rabi-frequency --plot old.png", "--overwrite"),
        ("confusion rabi-frequency --plot old.png --overwrite --dt 0.3", "whole number of bins"),
        ("simulate rabi-frequency old.npz --hypothesis 1", "--overwrite"),
        ("simulate rabi-frequency old.npz --hypothesis 2 --overwrite", "one of h0, h1"),
        ("simulate rabi-frequency new.csv --hypothesis 1", "end in .npz"),
        ("simulate rabi-frequency new.npz", "required: --hypothesis"),
        ("simulate rabi-frequency new.npz --hypothesis 1 --trajectories 1e9", "the limit is"),
        ("simulate rabi-frequency new.npz --hypothesis 1 --dead-time 1", "add --tags"),
    ],
)
def test_bad_input_gets_one_clear_line_and_writes_nothing(run, tmp_path, line, message):
    for name in ("old.png", "old.npz"):
        (tmp_path / name).write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, error = run(*line.split())
    assert (status, out) == (2, "")
    (complaint,) = error.removeprefix("loading\n").splitlines()
    assert message in complaint
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_simulate_writes_what_the_library_draws_and_decide_reads_it(run):
    line = "rabi-frequency", "run.npz", "--omega1=3", "--efficiency=0.5"
    status, out, _ = run(
        "simulate", *line, "--hypothesis=h1", "--duration=10", "--seed=20", "--float64"
    )
    assert (status, out) == (0, "Wrote 1 record of 200 bins of 0.05 under h1 to run.npz\n")
    h0, h1 = qht.scenarios.rabi_frequency(omega1=3, efficiency=0.5)
    record = qht.simulate(h1, key=KEY, dt=0.05, duration=10).record
    np.testing.assert_array_equal(qht.read_record("run.npz").increments, record.increments)
    ratio = json.loads(run("decide", *line, "--json")[1])["log_likelihood_ratio"]
    assert ratio == approx(float(qht.log_likelihood_ratio(h0, h1, record)))


@pytest.mark.slow
def test_simulate_draws_time_tags_behind_a_dead_time(run):
    line = "sources.py", "tags.npz", "--hypothesis=1", "--duration=500", "--tags", "--json"
    clicks = json.loads(run("simulate", *line, "--dead-time=0.5")[1])["clicks"]
    tags = qht.read_record("tags.npz")
    assert tags.clicks == clicks and tags.shortest_gaps() >= 0.5
    assert abs(clicks - 500) < 4 * 11.2  # intervals of mean 1 and standard deviation 0.5


def test_the_quantum_limit_of_a_random_force_against_a_determinant():
    times = (np.arange(600) + 0.5) * 0.005
    a, b = np.meshgrid(times, times)
    early = np.minimum(a, b)
    # The position of a unit oscillator in its ground state, kicked by back-action at the rate 1.
    kicks = early * np.cos(a - b) / 2 - (np.sin(a + b) - np.sin(abs(a - b))) / 4
    product = (np.cos(a - b) / 2 + kicks) @ np.exp(-abs(a - b) / 2) * 0.005**2
    expected = np.linalg.slogdet(np.eye(600) + 2 * product)[1] / 2
    limit = qht.quantum_limit(*qht.scenarios.force_detection(), duration=3)
    assert limit.exponent == approx(expected, rel=1e-5)


@pytest.mark.thorough
def test_errors_of_gaussian_models_come_with_exact_values_and_bounds(run, tmp_path, monkeypatch):
    line = "errors", "force-detection", "--trajectories", 4000
    result = json.loads(run(*line, "--json")[1])
    assert result["exact"]["miss"]["value"] == approx(0.35406110192286205, rel=1e-9)
    assert result["chernoff"]["rate"] == approx(0.023988882387633303, rel=1e-9)
    assert abs(result["miss"]["value"] - 0.354061) < 4 * result["miss"]["standard_error"]
    status, out, _ = run(*line, "--plot", "errors.png")
    assert out.splitlines()[4].split()[-1] == f"{result['quantum_limit']['bayes_error']:.4g}"
    assert status == 0 and "0.1879278  0.8119" in out and "long-time rate 0.0239889" in out
    assert (tmp_path / "errors.png").exists()
    monkeypatch.setattr("qhtjax.cli.bounds.relative_entropy", lambda *_, **__: None)  # for speed
    out = run("bounds", "force-detection")[1]
    assert "Chernoff exponent 0.208347" in out and "limit on the exponent 5.83652" in out
    status, out, error = run(*line, "--force-noise", 1e-5, "--json")
    assert status == 0 and json.loads(out)["exact"] is None and "no exact values" in error
