import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in p.read_text("utf-8")
]
LAYERS = ["operators", "tracing", "status", "records", "solvers", "models", "engine", "inference"]
LAYERS += ["decision", "scenarios", "plot", "cli"]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_with_default_settings(page, float32, capsys):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec("\n".join(blocks), {})
    assert ("nan" in capsys.readouterr().out) == (page.name == "jax.md")  # its bad member


def test_imports_point_only_upwards():
    for rank, layer in enumerate(LAYERS):
        for path in [*ROOT.glob(f"qhtjax/{layer}.py"), *ROOT.glob(f"qhtjax/{layer}/**/*.py")]:
            imported = re.findall(
                r"^\s*from qhtjax(?:\.| import )(\w+)", path.read_text("utf-8"), re.M
            )
            assert set(imported) <= set(LAYERS[: rank + 1]), path
