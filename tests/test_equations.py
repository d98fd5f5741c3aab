import dataclasses
import re
from pathlib import Path

import qhtjax as qht

PAGE = (Path(__file__).parents[1] / "docs/equations.md").read_text("utf-8")


def test_every_name_exists():
    names = re.findall(r"`qht\.([\w.]+)`", PAGE)
    assert len(names) == PAGE.count("qht.")
    for name in names:
        *path, last = name.split(".")
        owner = qht
        for part in path:
            owner = getattr(owner, part)
        fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
        assert hasattr(owner, last) or last in [field.name for field in fields], name


def test_each_equation_has_one_row():
    for table, last in zip(PAGE.split("\n## ")[1:], (76, 68), strict=True):
        spans = re.findall(r"^\| (\d+)(?:–(\d+))? \|", table, re.M)
        numbers = [n for low, high in spans for n in range(int(low), int(high or low) + 1)]
        assert numbers == list(range(1, last + 1))
