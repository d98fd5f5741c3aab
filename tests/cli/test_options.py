"""What the command makes of its arguments, before any work."""

from pathlib import Path

import pytest

from qhtjax.cli import _options, main
from qhtjax.cli.scenario import Scenario


def parse(line):
    return vars(_options(Scenario(lambda gain=1.0: []), line.split()))


def test_a_parameter_may_share_its_name_with_an_option():
    assert parse("errors s --gain 2")["scenario.gain"] == 2
    both = parse("decide s a.csv --scenario-gain 2 --command-gain 800")
    assert (both["scenario.gain"], both["gain"]) == (2, [800])
    for option in "--gain 2", "--gain=2":
        with pytest.raises(ValueError, match="--scenario-gain or --command-gain"):
            parse(f"decide s a.csv {option}")


def test_an_overflow_gives_one_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("0.5\n0.25\n")
    line = "decide qubit-readout a.csv --dt 1 --values samples --gain 1e-320"
    assert main(line.split()) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_a_rate_that_overflows_points_to_the_units(capsys):
    assert main(["errors", "rabi-frequency", "--omega1", "1e29"]) == 2
    assert "one unit of time" in capsys.readouterr().err
