"""Every notebook runs, at small sizes.

The entry "test" of its metadata gives the text to "replace", a line that it "prints", and perhaps
the measured record that it "needs".
"""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_the_notebook_runs(path, defaults, capsys, monkeypatch):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    notebook = json.loads(path.read_text("utf-8"))
    test = notebook["metadata"]["test"]
    if "needs" in test:
        if not (data := ROOT.parent / "shared/data" / test["needs"]).exists():
            pytest.skip("the measured record is absent")
        monkeypatch.chdir(data.parent)
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in cells)
    code = "\n".join("".join(cell["source"]) for cell in cells)
    for old, new in test["replace"].items():
        assert old in code
        code = code.replace(old, new)
    exec(code, {})
    pyplot.close("all")
    assert test["prints"] in capsys.readouterr().out
