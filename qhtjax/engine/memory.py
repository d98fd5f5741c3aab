"""Refusing results that would not fit in memory, before any of them is computed."""

import contextlib
import functools
import os
from pathlib import Path

import jax

_COPIES = 4  # of the results, while chunks are joined and their axes moved
_UNKNOWN = 2**34  # bytes, where the system does not say
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def most_bytes() -> int:
    """A quarter of the memory of the device in use."""
    device = jax.default_device.value
    device = device if hasattr(device, "platform") else jax.local_devices(backend=device)[0]
    return _memory(device) // _COPIES


@functools.cache
def _memory(device: jax.Device) -> int:  # type: ignore[valid-type]
    if limit := (device.memory_stats() or {}).get("bytes_limit"):  # type: ignore[attr-defined]
        return limit
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=_UNKNOWN)


def check_bytes(size: int) -> None:
    if size > most_bytes():
        raise ValueError(
            f"The results would take about {size / 1e9:.3g} GB, and the limit is a quarter of the "
            f"memory, {most_bytes() / 1e9:.3g} GB. Raise `save_every`, pass `save_states=False` or "
            "`save_record=False`, or run fewer trajectories or bins at a time."
        )
