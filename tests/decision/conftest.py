import json

import pytest

from qhtjax.cli import main

LEVELS = """
import qhtjax as qht
def hypotheses(signal=1.0):
    return [qht.MarkovModel(rates=[[0]], initial=[1], signals=[x]) for x in (-1, signal)]
"""


@pytest.fixture
def on_levels(capsys, tmp_path, monkeypatch):
    """The table and the JSON of a command on constant signals, sharing a test's compilation."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "levels.py").write_text(LEVELS)

    def run(command, options):
        line = [command, str(tmp_path / "levels.py"), *options.split(), "--float64", "--seed=20"]
        assert main(line) == 0
        table = capsys.readouterr().out
        assert main([*line, "--json"]) == 0
        return table, json.loads(capsys.readouterr().out)

    return run
