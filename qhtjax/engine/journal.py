"""Gathering the chunks of a run, in a way that a driver can save and later continue."""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import tqdm

from qhtjax.engine.hosts import shared_chunks

T = TypeVar("T")


@dataclasses.dataclass
class Stage:
    """One pass over trajectories. `found` holds how many are done, and the results for those.

    Checkpoints store the leaves of these results, so their order and meaning must stay.
    """

    chunk: int
    found: tuple[int, list] = (0, [])
    on_chunk: Callable[[Any], None] = lambda result: None


# Set by a driver: given `run` and `chunk`, it returns the next stage as far as it had got.
BEGIN_STAGE: contextvars.ContextVar[Callable[..., Stage]] = contextvars.ContextVar(
    "begin_stage", default=lambda run, chunk: Stage(chunk)
)


def gather_chunks(
    run: Callable[[int, int], T],
    count: int,
    chunk: int,
    progress: tqdm.tqdm,
    merge: Callable[[T, T], T] | None = None,
    check: Callable[[T], Any] = lambda result: None,
) -> list[T]:
    """`run(first, size)` for each chunk, on the host. With `merge`, a list of only their total.

    `run` must be traceable. `check` may raise on a result, before it is kept.
    """
    stage = BEGIN_STAGE.get()(run, chunk)
    (skipped, results), size = stage.found, stage.chunk
    progress.update(skipped)
    if skipped == count:
        return results
    done = skipped
    for result in shared_chunks(lambda i: run(skipped + i, size), count - skipped, size, progress):
        result, done = jax.device_get(result), min(done + size, count)
        check(result)
        results = [merge(results[0], result)] if merge and results else [*results, result]
        stage.found = done, results  # in one step, since an interrupt may come at any time
        stage.on_chunk(result)
    return results
