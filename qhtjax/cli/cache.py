"""Keeping compiled code between runs of the command."""

import contextlib
import os
import sys
import warnings
from pathlib import Path

import jax

_MOST_BYTES = 2**29


def keep_compiled_code() -> None:
    """Turn on JAX's persistent cache. A run goes on quietly without it, if it cannot be had."""
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    settings = jax.config.values
    if settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError, RuntimeError):  # the second if there is no home folder
            folder = _user_caches() / "qhtjax"
            folder.mkdir(0o700, parents=True, exist_ok=True)  # private, since its code is run
            jax.config.update("jax_compilation_cache_dir", str(folder))
            _trim(folder)


def _user_caches() -> Path:
    chosen = Path(os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME", ""))
    if chosen.is_absolute():
        return chosen
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")


def _trim(folder: Path) -> None:
    """Delete the oldest entries beyond the limit."""
    entries = {path: path.stat() for path in folder.glob("*-cache")}
    total = 0
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
        total += entries[path].st_size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)
