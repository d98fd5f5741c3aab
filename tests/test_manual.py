import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in p.read_text("utf-8")
]
LAYERS = ["operators", "tensors", "tracing", "status", "records", "solvers", "models", "engine"]
LAYERS += ["inference", "decision", "design", "learning", "resuming", "scenarios", "plot", "cli"]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_with_default_settings(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    env = os.environ | ({"XLA_FLAGS": ""} if page.name == "README.md" else {})
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True)
    assert result.returncode == 0 and b"Warning" not in result.stderr, result.stderr.decode()
    assert (b"nan" in result.stdout) == (page.name == "jax.md")  # its bad member


def test_imports_point_only_upwards():
    for rank, layer in enumerate(LAYERS):
        for path in [*ROOT.glob(f"qhtjax/{layer}.py"), *ROOT.glob(f"qhtjax/{layer}/**/*.py")]:
            imported = re.findall(
                r"^\s*from qhtjax(?:\.| import )(\w+)", path.read_text("utf-8"), re.M
            )
            assert set(imported) <= set(LAYERS[: rank + 1]), path
