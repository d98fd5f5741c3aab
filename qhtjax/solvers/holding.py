"""Keeping a class of levels from underflowing, since a record may revive it.

A class that sinks, with all that feeds it, below a negligible weight is held there. Its depth says
by how many nats it is then too large, and when it rises it first pays that off. This is exact,
except that it feeds a shallower class too much. So the rungs of a ladder are held on floors far
apart, as long as the range of a float lasts. A class that may still owe its weight to such feeding
is in doubt, as is one that the faint tail of a pulse may have outweighed. A record that revives it
is refused.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers import rows
from qhtjax.solvers.classes import Classes
from qhtjax.solvers.coordinates import NO_WEIGHT
from qhtjax.solvers.pulses import Pulses, classes_after
from qhtjax.solvers.rows import Rows, across, down, each
from qhtjax.status import Status, flag
from qhtjax.tracing import once

IN_DOUBT, _LOST = 1, 2
_VISIBLE = -10.0  # the log of a weight that shows in the likelihood
_APART, _APART_BRIEFLY = 16.0, 7.0  # nats below a class from which its feeder does no harm
_MARGIN = 10.0  # nats, for the bins over which a faint link's feeding adds up
_OUTWEIGHED = 20.0  # nats below its class at which a level's past no longer matters


class Floors(NamedTuple):
    """The logs of the weights at which classes are held: `plain`, or on the rungs of a ladder."""

    plain: float
    first: float
    step: float
    last: float

    @classmethod
    def of(cls, dtype: Any) -> "Floors":
        return cls(-40, -28, -22, -50) if dtype == np.float32 else cls(-300, -100, -50, -500)


class Hold(NamedTuple):
    """What a filter keeps for each mass.

    Attributes:
        marks: The share of the mass that is in doubt, from 0 to 1; or 2 if it is lost for good.
        slump: The log of the least share of the weight that a bin has kept since the last lift.
        passed: The bins so far, if the classes are `Pulses`.
    """

    depths: Rows
    marks: Rows
    slump: Array
    passed: Array | None = None

    @classmethod
    def start(cls, classes: Any, masses: Rows, memory: Any = None) -> "Hold | None":
        """Nothing held yet, or what `remember` gave as `memory`."""
        if classes is None:
            return None
        zero = jnp.zeros_like(rows.total(masses))
        passed = jnp.zeros(zero.shape, jnp.int32) if isinstance(classes, Pulses) else None
        if memory is not None:
            held = jnp.moveaxis(memory, 0, -1).astype(zero.dtype)
            return cls(rows.unstack(held[0], masses), rows.unstack(held[1], masses), zero, passed)
        zeros = (zero,) * len(masses) if isinstance(masses, tuple) else jnp.zeros_like(masses)
        return cls(zeros, zeros, zero, passed)


def block_length(swing: float | None, longest: int, levels: int) -> int:
    """The bins between two lifts, if one moves the odds of two levels by about `swing` nats."""
    room = 16 if levels <= 2 else 8  # nats; the floors of a ladder are closer
    bins = room / (2 if swing is None else max(swing, 1e-3))
    return 2 ** int(np.log2(np.clip(np.nan_to_num(bins), 1, longest)))


def nothing_held(masses: int, dtype: Any) -> Array:
    """One lane of what `remember` gives."""
    return jnp.zeros((2, masses), dtype)


def remember(hold: Hold | None, masses: Array) -> Array:
    """The depths and marks of a settled state, as `(lanes, 2, masses)`."""
    parts = [jnp.zeros_like(masses)] * 2 if hold is None else map(rows.stack, hold[:2])
    return jnp.moveaxis(jnp.stack(list(parts)), -1, 0)


def renew(classes: Any, masses: Array, memory: Array) -> tuple[Array, Array]:
    """Lifts, and the `memory` after them, for a stream whose `classes` may have changed."""
    classes, memory = classes_after(classes, np.int32(0)), memory.astype(masses.dtype)
    depths, kept = memory[:, 0].T, jnp.zeros_like(masses)
    if classes is not None:
        heights = _grouped(classes, jnp.where(masses > 0, -depths, NO_WEIGHT))
        kept = _spread(classes, _shallowest(classes, heights), heights)
    return jnp.minimum(kept - depths, 0), memory.at[:, 0].set(kept.T)


def note(hold: Hold | None, log_share: Array) -> Hold | None:
    """Take note that a bin kept only a share of the weight. The rest may be from a held class."""
    if hold is None:
        return None
    return hold._replace(slump=jnp.minimum(hold.slump, jax.lax.stop_gradient(log_share)))


def count_bin(hold: Hold | None) -> Hold | None:
    return hold if hold is None or hold.passed is None else hold._replace(passed=hold.passed + 1)


def distrust(hold: Hold, doubtful: Array, weights: Array) -> Hold:
    """Put stacked masses in doubt, depths and all. Those whose `weights` show are lost."""
    marks = jnp.maximum(hold.marks, doubtful.astype(weights.dtype) * IN_DOUBT)
    marks = jnp.where((marks > 0) & (jnp.log(weights) - hold.depths > _VISIBLE), _LOST, marks)
    return hold._replace(depths=jnp.where(doubtful, 0, hold.depths), marks=marks)


def hold_status(hold: Hold | None) -> Any:
    if hold is None:
        return np.int32(Status.OK)
    return flag(Status.LOST_LEVEL, rows.largest(hold.marks) == _LOST)


def saturating(state: Any) -> Any:
    """`state`, with a cap on the derivatives of its zeros.

    A record can favour an empty level by any factor. The derivative with respect to its weight is
    then beyond a float, and must not make NaN of all the others.
    """
    return jax.tree.map(_saturating, state)


@jax.custom_jvp
def _saturating(value: Array) -> Array:
    return value


@_saturating.defjvp
def _capped(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (value,), largest = primals, float(jnp.finfo(primals[0].dtype).max) ** 0.45
    empty = value == 0

    def cap(_: Any, tangent: Array) -> Array:
        size = jnp.abs(tangent)
        return tangent * jnp.where(empty & (size > largest), largest / size, 1).astype(value.dtype)

    # A solve is the one linear operation whose two directions may be any functions.
    return value, jax.lax.custom_linear_solve(lambda same: same, tangents[0], cap, symmetric=True)


def lift_masses(classes: Any, masses: Rows, hold: Hold) -> tuple[Rows, Hold, Array]:
    """The log of a factor for each of the normalised `masses`, and the `hold` after it.

    Also returns the log of a factor taken out, which is needed only if a held class has overtaken
    all others. These only change the scale of the state, so they are held constant.
    """
    masses, hold = jax.lax.stop_gradient((rows.conform(masses, hold.depths), hold))
    return (_lift_pulsed if isinstance(classes, Pulses) else _lift)(classes, masses, hold)


def _lift_pulsed(pulses: Any, masses: Rows, hold: Hold) -> tuple[Rows, Hold, Array]:
    classes, couplings = pulses.after(hold.passed)
    linked = len(couplings)

    def grouped(values: Rows) -> Array:
        return rows.stack(_grouped(classes, values))[:linked]

    def with_marks(hold: Hold, marks: Array) -> Hold:
        if classes.labels is not None:
            marks = _grouped(classes, hold.marks).at[:linked].set(marks)[classes.labels]
        return hold._replace(marks=rows.unstack(marks, hold.marks))

    reaches, marks = classes.reaches[:, :, None], grouped(hold.marks)
    logs = jnp.log(grouped(masses)) - grouped(hold.depths)
    sound = jnp.where(reaches & (marks == 0)[None], logs[None], -jnp.inf).max(1)
    cleared = (marks != _LOST) & (sound > logs + jnp.log(marks) + _OUTWEIGHED)
    lifts, hold, shift = _lift(classes, masses, with_marks(hold, jnp.where(cleared, 0, marks)))

    fed = jnp.where(reaches, -jnp.inf, 2 * jnp.log(couplings)[:, :, None] + logs[None]).max(1)
    doubtful = (grouped(hold.depths) > 0) & (fed + _MARGIN > logs)
    marks = jnp.maximum(grouped(hold.marks), doubtful.astype(logs.dtype) * IN_DOUBT)
    return lifts, with_marks(hold, marks), shift


def _lift(classes: Any, masses: Rows, hold: Hold) -> tuple[Rows, Hold, Array]:
    sizes, before, marks = (_grouped(classes, x) for x in (masses, hold.depths, hold.marks))
    logs = each(lambda size: jnp.where(size > 0, jnp.log(size), NO_WEIGHT), sizes)
    highest = rows.largest(each(jnp.subtract, logs, before))
    shift = jnp.where(once((highest < _VISIBLE) & (highest > NO_WEIGHT)), highest, 0)
    true = each(lambda log, depth, shift: log - depth - shift, logs, before, across(shift, logs))

    floors = down(_floors(classes.rungs, shift.dtype), logs)
    heights = each(lambda log, floor: jnp.minimum(log - floor, 0), true, floors)
    depths = _shallowest(classes, heights)
    if classes.feed:
        slumped = each(
            lambda log, depth, floor, slump: jnp.where(
                depth > 0, jnp.maximum(log, floor - slump), log
            ),
            *(logs, before, floors, across(hold.slump, logs)),
        )
        marks = _doubt(classes, marks, logs, slumped, before, _APART_BRIEFLY)
        marks = each(lambda x, log: jnp.where((x > 0) & (log > _VISIBLE), _LOST, x), marks, true)
        lifted = each(jnp.add, true, depths)
        marks = _doubt(classes, marks, lifted, lifted, depths, _APART)

    depths = _spread(classes, depths, masses)
    lifts = each(
        lambda mass, new, old, shift: jnp.where(mass > 0, new - old - shift, 0),
        *(masses, depths, hold.depths, across(shift, masses)),
    )
    marks = _spread(classes, marks, masses)
    return lifts, Hold(depths, marks, jnp.zeros_like(shift), hold.passed), shift


def _floors(rungs: Any, dtype: Any) -> Array:
    floors, rungs = Floors.of(dtype), jnp.asarray(rungs, dtype)
    stepped = jnp.maximum(floors.first + floors.step * (rungs - 1), floors.last)
    return jnp.where(rungs > 0, stepped, floors.plain)


def _shallowest(classes: Classes, heights: Rows) -> Rows:
    """For each group, the least depth that it, or any with weight that reaches it, asks for."""
    reached = _highest(classes.reaches, lambda theirs, _: theirs[0], (heights,))
    highest = each(jnp.maximum, heights, reached)
    return each(lambda height: jnp.where(height > NO_WEIGHT / 2, -height, 0), highest)


def _doubt(
    classes: Classes, marks: Rows, logs: Rows, largest: Rows, depths: Rows, apart: float
) -> Rows:
    """Mark what may have been fed too much, and clear what a sound feeder now outweighs."""

    def deeper(theirs: tuple, own: tuple) -> Array:
        return theirs[0] > own[0] * (1 + 1e-6) + 1e-3

    def excess(theirs: tuple, own: tuple) -> Array:
        """Only a feeder's doubtful share counts, or doubt would run down a ladder to its foot."""
        return theirs[3] + jnp.where(deeper(theirs, own), 0, theirs[4])

    def sure(theirs: tuple, own: tuple) -> Array:
        return jnp.where(deeper(theirs, own) | (theirs[1] > 0), NO_WEIGHT, theirs[2])

    def update(mark: Array, log: Array, own: Array, spurious: Array, sound: Array) -> Array:
        own = jnp.maximum(own, log)
        doubted = spurious > jnp.maximum(own - apart, NO_WEIGHT / 2)
        share = jnp.where(doubted, jnp.exp(jnp.minimum(spurious - own, 0)), 0)
        cleared = sound > jnp.maximum(own, spurious + apart)
        return jnp.where(cleared & (mark != _LOST), 0, jnp.maximum(mark, share))

    shares = each(lambda x: jnp.where(x > 0, jnp.log(jnp.minimum(x, IN_DOUBT)), NO_WEIGHT), marks)
    reaches, values = classes.reaches, (depths, marks, logs, largest, shares)
    feeds = reaches & ~reaches.T
    own = _highest(reaches & reaches.T, lambda theirs, _: theirs[2], values)
    spurious, sound = (_highest(feeds, each_pair, values) for each_pair in (excess, sure))
    return each(update, marks, logs, own, spurious, sound)


def _highest(related: Any, function: Callable[[tuple, tuple], Array], values: tuple) -> Rows:
    """For each group, the largest `function(theirs, own)` over those `related[own, theirs]`."""
    size = len(related)
    if isinstance(values[0], tuple):
        groups = list(zip(*values, strict=True))
        table = [
            [jnp.where(related[i, j], function(x, own), NO_WEIGHT) for j, x in enumerate(groups)]
            for i, own in enumerate(groups)
        ]
        return tuple(functools.reduce(jnp.maximum, row) for row in table)
    pairs = function(tuple(x[None, :size] for x in values), tuple(x[:size, None] for x in values))
    found = jnp.where(related[:, :, None], pairs, NO_WEIGHT).max(1)
    return jnp.pad(found, ((0, len(values[0]) - size), (0, 0)), constant_values=NO_WEIGHT)


def _grouped(classes: Classes, values: Rows) -> Rows:
    if classes.labels is None:
        return values
    values = rows.stack(values)
    start = jnp.full((classes.count, values.shape[1]), NO_WEIGHT, values.dtype)
    return start.at[classes.labels].max(values)


def _spread(classes: Classes, values: Rows, like: Rows) -> Rows:
    return values if classes.labels is None else rows.unstack(values[classes.labels], like)
