import json

import numpy as np
import pytest

from qhtjax.cli import main

LEVELS = """
import qhtjax as qht
def hypotheses(level=1.0):
    return [qht.MarkovModel(rates=[[0]], initial=[1], signals=[x]) for x in (0, level)]
"""
CLICKS = "fit", "blinking-emitter", "clicks.csv", "--dt", "1e-6"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    np.savetxt("clicks.csv", [3, 5, 4, 4])
    return lambda *arguments: (main(list(arguments)), *capsys.readouterr())


def test_a_rate_is_fitted_under_the_hypothesis_that_has_it(run):
    status, out, _ = run(*CLICKS, "--free", "steady-clicks")
    assert status == 0 and "steady_clicks  4000000 ± 1000000\n" in out and "h0 fits" in out
    bounds = "--bounds", "steady-clicks", "-inf", "3e6"
    found = json.loads(run(*CLICKS, "--free", "steady_clicks", *bounds, "--json")[1])
    assert found["parameters"] == {"steady_clicks": 3e6} and found["on_bound"] == ["steady_clicks"]
    assert found["hypothesis"] == "h0" and found["fit"]["fits"]


def test_an_unknown_gain_is_fitted_with_the_model(run, tmp_path):
    volts = 1e-3 * np.random.default_rng(1).normal(2, 1, 64)
    np.save("volts.npy", volts)
    (tmp_path / "levels.py").write_text(LEVELS)
    options = "--dt", "1", "--values", "samples", "--free", "level", "--calibrate", "gain", "--json"
    found = json.loads(run("fit", "levels.py", "volts.npy", *options)[1])
    exact = {"gain": volts.std(), "level": volts.mean() / volts.std()}
    assert found["parameters"] == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--free"),
        ("--free colour", "steady_clicks, bright_clicks"),
        ("--free steady_clicks to_dark", "--hypothesis"),
        ("--free steady_clicks --hypothesis h2", "--hypothesis"),
        ("--free steady_clicks --bounds steady_clicks 0 x", "two numbers"),
        ("--free steady_clicks --calibrate gain", "for currents"),
        ("--free steady_clicks --steady-clicks 1 --max-iterations 1", "--max-iterations"),
    ],
)
def test_bad_input_and_failure_get_one_line(run, options, message):
    status, out, error = run(*CLICKS, *options.split())
    assert status == 2 and not out and message in error.splitlines()[-1]
