"""Sharing the chunks of a Monte Carlo run among the processes of `jax.distributed`.

Every exchange names the step that its sender has reached, and leaving the block is a step too. So
processes that fail or part ways all learn of it at their next exchange, and none is left waiting.
"""

import contextlib
import contextvars
import io
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np
import tqdm
from jax.experimental.multihost_utils import process_allgather

from qhtjax.engine.chunks import ALL_WORKERS, each_chunk, local_workers, progress_bar
from qhtjax.models.lifted import fingerprint
from qhtjax.tracing import now

T = TypeVar("T")

_FAILED = "failed"
_OUT_OF_STEP = (
    "Inside `across_hosts`, every process must make the same calls with the same models, keys and "
    "options, on the same software and kind of processor. Make other calls outside the block."
)


class _Team:
    def __init__(self) -> None:
        self.in_step = True

    def exchange(self, step: str, content: bytes = b"") -> list[bytes]:
        """The `content` of each process, if all have reached this `step`."""
        if not self.in_step:
            raise RuntimeError("After an error, leave `across_hosts` and enter it again.")
        self.in_step = False
        messages = [each.split(b"\n", 1) for each in _gather(f"{step}\n".encode() + content)]
        if step == _FAILED:
            return []
        for process, (reached, reason) in enumerate(messages):
            if reached.decode() == _FAILED:
                raise RuntimeError(f"Process {process} failed with {reason.decode()}")
        if any(reached.decode() != step for reached, _ in messages):
            raise ValueError(_OUT_OF_STEP)
        self.in_step = True
        return [content for _, content in messages]


_TEAM: contextvars.ContextVar[_Team | None] = contextvars.ContextVar("team", default=None)


def _gather(message: bytes) -> list[bytes]:
    with now(True):
        sizes = process_allgather(np.array(len(message), np.uint32))
        room = 1 << max(int(sizes.max()).bit_length(), 12)  # few sizes, so few compilations
        rows = process_allgather(np.frombuffer(message.ljust(room), np.uint8))
    return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]


@contextlib.contextmanager
def across_hosts() -> Iterator[None]:
    """A block in which the processes of `jax.distributed` share the work of Monte Carlo runs.

    Every process must enter it and make the same calls, and each gets the whole result. If their
    arguments differ, or one process raises, all raise. With one process it changes nothing.

    >>> import qhtjax as qht
    >>> with qht.across_hosts():
    ...     pass  # such as `qht.error_probabilities(...)`
    """
    if jax.process_count() == 1 or _TEAM.get():
        yield
        return
    team = _Team()
    workers = max(map(int, team.exchange("enter", b"%d" % local_workers())))
    tokens = _TEAM.set(team), ALL_WORKERS.set(workers * jax.process_count())
    try:
        yield
    except BaseException as error:
        if team.in_step:
            team.exchange(_FAILED, repr(error).encode(errors="replace"))
        raise
    else:
        if team.in_step:
            team.exchange("leave")
    finally:
        _TEAM.reset(tokens[0])
        ALL_WORKERS.reset(tokens[1])


def shared_chunks(
    run: Callable[[int], T], count: int, chunk: int, progress: tqdm.tqdm
) -> Iterator[T]:
    """`each_chunk`, whose chunks go round the processes inside `across_hosts`.

    `run` must be traceable, and is not for a batch of the user's, which may differ by process.
    """
    team = _TEAM.get()
    if team is None or count <= chunk:
        yield from each_chunk(run, count, chunk, progress)
        return
    program = jax.jit(lambda: run(0)).trace()
    # With no arguments, the program holds the key, the models and their functions.
    name = f"{count} {chunk} {fingerprint(program.jaxpr, text=program.lower().as_text()).hex()}"
    leaves, structure = jax.tree.flatten(program.out_info)

    def pack(result: T) -> bytes:
        stream = io.BytesIO()
        for leaf in jax.tree.leaves(result):
            np.save(stream, leaf)
        return stream.getvalue()

    processes, firsts = jax.process_count(), range(0, count, chunk)
    mine, at_once = firsts[jax.process_index() :: processes], ALL_WORKERS.get()
    own = each_chunk(lambda i: pack(run(mine[i])), len(mine), 1, progress_bar(0, False))
    for start in range(0, len(firsts), at_once):
        content = b"".join(itertools.islice(own, at_once // processes)) if mine else b""
        streams = map(io.BytesIO, team.exchange(f"{name} {start}", content))
        for first, stream in zip(firsts[start : start + at_once], itertools.cycle(streams)):
            yield jax.tree.unflatten(structure, [np.load(stream) for _ in leaves])
            progress.update(min(chunk, count - first))
