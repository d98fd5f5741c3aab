import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [p for p in sorted(ROOT.glob("docs/*.md")) if "```python" in p.read_text("utf-8")]
LAYERS = ["operators", "tensors", "tracing", "status", "records", "solvers", "models", "engine"]
LAYERS += ["inference", "decision", "design", "learning", "resuming", "scenarios", "plot", "cli"]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.slow
def test_the_readme_runs_in_a_fresh_interpreter(tmp_path):
    noise = 0.01 * np.random.default_rng(0).normal(size=(2, 4000))
    np.savetxt(tmp_path / "dark.csv", 1.1 + noise[0])
    np.savetxt(tmp_path / "scope.csv", 1.1 + noise[1] + 0.02 * (np.arange(4000) // 250 % 2))
    command = [sys.executable, "-c", examples(ROOT / "README.md")]
    env = os.environ | {"XLA_FLAGS": "", "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True)
    assert result.returncode == 0 and b"Warning" not in result.stderr, result.stderr.decode()
    assert b"nan" not in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_with_default_settings(page, defaults, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    exec(examples(page), {"__name__": "__main__"})
    assert ("nan" in capsys.readouterr().out) == (page.name == "jax.md")  # its bad member


def test_imports_point_only_upwards():
    for rank, layer in enumerate(LAYERS):
        for path in [*ROOT.glob(f"qhtjax/{layer}.py"), *ROOT.glob(f"qhtjax/{layer}/**/*.py")]:
            imported = re.findall(
                r"^\s*from qhtjax(?:\.| import )(\w+)", path.read_text("utf-8"), re.M
            )
            assert set(imported) <= set(LAYERS[: rank + 1]), path
