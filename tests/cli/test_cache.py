import os
import subprocess
import sys
from pathlib import Path

import pytest

from qhtjax.cli import cache, main


@pytest.fixture
def settings(monkeypatch, tmp_path):
    """Stand-ins for JAX's settings and for the user's cache folder."""
    values = {"jax_enable_compilation_cache": True, "jax_compilation_cache_dir": None}
    config = type("Config", (), {"values": values, "update": values.__setitem__})
    monkeypatch.setattr(cache, "jax", type("Jax", (), {"config": config}))
    for name in "XDG_CACHE_HOME", "LOCALAPPDATA":
        monkeypatch.setenv(name, str(tmp_path))
    return values


def test_only_the_program_keeps_a_cache(settings, tmp_path, monkeypatch):
    assert main(["nonsense"]) == 2 and not list(tmp_path.iterdir())
    monkeypatch.setattr(sys, "argv", ["qhtjax", "nonsense"])
    assert main() == 2 and settings["jax_compilation_cache_dir"] == str(tmp_path / "qhtjax")


@pytest.mark.parametrize(
    "choice", [{"jax_compilation_cache_dir": "mine"}, {"jax_enable_compilation_cache": False}]
)
def test_the_users_choice_stands(settings, tmp_path, choice):
    settings.update(choice)
    cache.keep_compiled_code()
    assert choice.items() <= settings.items() and not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_is_done_without(settings, tmp_path):
    (tmp_path / "qhtjax").touch()
    cache.keep_compiled_code()
    assert settings["jax_compilation_cache_dir"] is None


def test_the_oldest_entries_go(settings, tmp_path, monkeypatch):
    folder = tmp_path / "qhtjax"
    folder.mkdir()
    for time, name in enumerate(["notes", "b-cache", "c-cache", "a-cache"]):
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (time, time))
    monkeypatch.setattr(cache, "_MOST_BYTES", 25)
    cache.keep_compiled_code()
    assert {path.name for path in folder.iterdir()} == {"notes", "c-cache", "a-cache"}


@pytest.mark.thorough
def test_runs_are_quiet_with_a_fresh_a_filled_and_a_damaged_cache(tmp_path):
    env = {name: x for name, x in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    words = ["-m", "qhtjax", "errors", "qubit-readout", "--trajectories", "100", "--no-bounds"]

    def run():
        result = subprocess.run([sys.executable, *words], env=env, capture_output=True, text=True)
        assert result.returncode == 0
        assert all("trajectories" in line for line in result.stderr.splitlines() if line.strip())
        return result.stdout

    first = run()
    entries = list((tmp_path / "qhtjax").glob("*_run_chunk*"))
    assert entries and run() == first
    assert list((tmp_path / "qhtjax").glob("*_run_chunk*")) == entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:100])
    assert run() == first
