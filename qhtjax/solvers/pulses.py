"""Classes of levels that change in time, because what links them is sometimes off.

Levels are held up in the classes of the bins that come next, and pay off their depths before a
pulse links them again. A link too faint to keep its target in range counts as off. A held level
that such a link may have outweighed is in doubt, as in `holding`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers import holding, rows
from qhtjax.solvers.classes import MOST_LINKED, Classes, closure
from qhtjax.solvers.holding import Hold
from qhtjax.solvers.rows import Rows
from qhtjax.tracing import is_concrete

_MARGIN = 10.0  # nats, for the bins over which a link's feeding adds up
_OUTWEIGHED = 20.0  # nats below its class at which a level's past no longer matters


def is_on(couplings: Array) -> Array:
    """Whether these amplitudes in one bin move a weight that a float holds with room to spare."""
    return couplings > (1e-14 if couplings.dtype == np.float32 else 1e-130)


def is_pulsed(links: Any, lapses: Any) -> bool:
    """Whether the classes may change, if those `links` that have `lapses` are sometimes off."""
    if not 1 < len(links) <= MOST_LINKED:
        return False
    return not is_concrete(links, lapses) or bool((closure(links) != closure(~lapses)).any())


def classes_for(couplings: Array) -> Classes:
    """Those of some bins whose largest amplitudes `[to, from]` are the `couplings`."""
    return Classes(closure(is_on(couplings)), None, len(couplings))


def lift_masses(couplings: Array, masses: Rows, hold: Hold) -> tuple[Rows, Hold, Array]:
    """`holding.lift_masses`, ahead of bins with these `couplings`."""
    classes = classes_for(couplings)
    reaches = classes.reaches[:, :, None]
    depths, marks = rows.stack(hold.depths), rows.stack(hold.marks)
    logs = jnp.log(jax.lax.stop_gradient(rows.stack(rows.conform(masses, hold.depths)))) - depths
    sound = jnp.where(reaches & (marks == 0)[None], logs[None], -jnp.inf).max(1)
    cleared = (marks == holding.IN_DOUBT) & (sound > logs + _OUTWEIGHED)
    marks = rows.unstack(jnp.where(cleared, 0, marks), hold.marks)
    lifts, hold, shift = holding.lift_masses(classes, masses, hold._replace(marks=marks))

    fed = jnp.where(reaches, -jnp.inf, 2 * jnp.log(couplings)[:, :, None] + logs[None]).max(1)
    doubtful = (rows.stack(hold.depths) > 0) & (fed + _MARGIN > logs)
    marks = jnp.maximum(rows.stack(hold.marks), doubtful.astype(logs.dtype) * holding.IN_DOUBT)
    return lifts, hold._replace(marks=rows.unstack(marks, hold.marks)), shift
