"""Every notebook runs, at small sizes."""

import json
from pathlib import Path

import jax
import pytest

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"

# For each notebook: the text to replace, and a line that it must print.
CASES = {
    "limits": (
        {"20_000": "1000", "0.05": "0.1", "= 200": "= 3", "1e-6": "0.3", "280": "9", "=40": "=4"},
        "Chernoff exponent 0.3, of at most 1.7",
    ),
    "state_smoothing": ({"qht.FokkerPlanck()": "qht.FokkerPlanck(128)"}, "x = -0.747, z = -0.217"),
    "force_detection": ({"20_000": "2000", "30, 25)": "30, 3)"}, "false alarm 1.878459e-12"),
    "energy_quantization": (
        {
            "trajectories = 500": "trajectories = 64",
            "[0.1, 0.25, 0.5, 0.75], [0.02, 0.05]": "[0.5], [0.05]",
            "duration = 40": "duration = 160",
        },
        "γR = 0.05: γT = [",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebook_runs(path, float32, capsys):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    cells = [c for c in json.loads(path.read_text("utf-8"))["cells"] if c["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in cells)
    code, (smaller, line) = "\n".join("".join(cell["source"]) for cell in cells), CASES[path.stem]
    for old, new in smaller.items():
        assert old in code
        code = code.replace(old, new)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(code, {})
    pyplot.close("all")
    assert line in capsys.readouterr().out
