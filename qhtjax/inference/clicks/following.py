"""Running one quantum or Markov model over the events of time tags."""

from typing import Any

import jax
import numpy as np

from qhtjax.engine.chunks import progress_bar
from qhtjax.engine.tuning import on_host
from qhtjax.inference.clicks.events import Timeline
from qhtjax.inference.clicks.sweep import Layout, Snapshot, Track, start, sweep
from qhtjax.models.counting import Counting
from qhtjax.records.tags import TimeTags
from qhtjax.records.ticks import Ticks
from qhtjax.solvers.clicks.flow import ClickFlow
from qhtjax.solvers.clicks.table import MOST_PRODUCTS, Digits, tabulate
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, compiled, is_concrete

MOST_SAVED = 2**30  # numbers in the states of one call
_CHUNK = 2**23  # events, times members and entries of a matrix, between two reports of progress


def follow(
    counting: Counting, timeline: Timeline, saves: tuple[str, ...], progress: bool
) -> tuple[dict[str, Snapshot], Any]:
    """Snapshots, and each member's `Status`.

    The "ends" are `(members, 2)`. Those in `saves`, "before" and "after", have each event.
    """
    found, status = _follow(counting.flow, timeline, saves, progress)
    status = worst(status, counting.status)
    if counting.watched is not None:
        status = worst(status, _truncation_status(counting, timeline.tags, progress))
    return found, status


def at(snapshots: Snapshot, places: Any) -> Snapshot:
    """`(members, places)` of the snapshots of all events."""
    xp = array_module(snapshots, places)
    members = np.arange(len(places), dtype=np.int32)[:, None]
    return jax.tree.map(lambda leaf: xp.asarray(leaf)[members, places], snapshots)


def _follow(
    flow: ClickFlow, timeline: Timeline, saves: tuple[str, ...], progress: bool
) -> tuple[dict[str, Snapshot], Any]:
    (members, count), size = timeline.events.click.shape, len(flow.trace)
    _check_sizes(timeline, size, len(saves))
    stepwise = on_host(flow, timeline.events)
    chunks = -(-count // max(_CHUNK // (members * size**2), 64)) if stepwise else 1
    layout = Layout.covering(-(-count // chunks), members, size)
    uses = chunks * layout.events * members * (size if layout.segments > 1 else 1)
    digits = Digits.cheapest(timeline.tags.length, size, len(timeline.dead), uses)

    dtype = flow.trace.dtype
    span = np.asarray(timeline.tags.resolution * 2.0**digits.bits, dtype)
    table, longest = compiled(tabulate)(flow, timeline.dead.astype(dtype), span, digits)
    xp, padding = array_module(timeline.events), ((0, 0), (0, -count % layout.events))
    events = jax.tree.map(lambda leaf: xp.pad(leaf, padding), timeline.events)

    track, parts = start(flow.initial, members), []
    with progress_bar(count * members, progress and chunks > 1) as bar:
        bar.unit = " events"
        for first in range(0, count, layout.events):
            chunk = jax.tree.map(lambda x, at=first: x[:, at : at + layout.events], events)
            track, *found = compiled(_advance)(
                table, flow.trace, track, chunk, digits, layout, saves
            )
            parts.append(jax.device_get(found) if stepwise else found)
            bar.update(min(layout.events, count - first) * members)

    def joined(*leaves: Any) -> Any:
        return array_module(leaves).concatenate(leaves, 1)

    ends = jax.tree.map(lambda x, y: joined(x[:, :1], y[:, 1:]), parts[0][0], parts[-1][0])
    saved = jax.tree.map(joined, *(saved for _, saved in parts))
    longest = np.asarray(longest) if is_concrete(longest) else longest
    gaps = timeline.events.gap.as_float(dtype).max(1) * 2.0**-digits.bits
    return saved | {"ends": ends}, flag(Status.TOO_MANY_CYCLES, gaps > longest)


def _advance(table: Any, trace: Any, track: Track, *rest: Any) -> tuple[Track, Snapshot, dict]:
    after, saved = sweep(table, trace, track, *rest)
    ends = jax.tree.map(lambda *x: jax.numpy.stack(x, 1), track.snapshot(), after.snapshot())
    return after, ends, saved


def _check_sizes(timeline: Timeline, size: int, saves: int) -> None:
    members, events = timeline.events.click.shape
    if len(timeline.dead) * size**3 > MOST_PRODUCTS:
        raise ValueError(
            "The model is too large for so many counters with a dead time. `select` fewer, or bin "
            "the tags with `.bin(dt)`."
        )
    if members * size * max(saves * events, 16 * size) > MOST_SAVED:
        raise ValueError(
            f"These time tags need over {MOST_SAVED:,} numbers for the model's states. Take a part "
            "of the batch or a `window`, or pass `save_every=None`."
        )


def _truncation_status(counting: Counting, tags: TimeTags, progress: bool) -> Any:
    """Judged at as many even times as there are clicks, and at early ones for a transient."""
    even = np.linspace(0, 1, max(tags.channels.shape[-1], 128))
    shares = np.union1d(even, np.geomspace(2.0**-30, 1, 120))
    marks = np.minimum((shares * tags.length).astype(np.int64), tags.length)
    timeline = Timeline.of(tags, Ticks.of(marks))
    flow = counting.flow if is_concrete(counting.flow) else jax.lax.stop_gradient(counting.flow)
    found = _follow(flow, timeline, ("after",), progress)[0]["after"]
    return counting.truncation_status(at(found, timeline.marks).coordinates, np.gradient(shares))
