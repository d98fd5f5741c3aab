"""A hidden process on a finite set of nodes: what every classical model comes down to."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from qhtjax.solvers.classical.emission import Emission
from qhtjax.solvers.classical.fokker_planck import FokkerPlanck
from qhtjax.solvers.classical.transport import AbstractMotion, Jumps
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, is_concrete


class Process(eqx.Module):
    """In the user's unit of time.

    Attributes:
        emission: The signals and click rates at each node.
        initial: `(nodes,)` probabilities.
        cutoff: `(nodes,)`, whether the process is cut off there; `None` if it is nowhere.
        shape: Of a state, as users write it.
    """

    motion: AbstractMotion
    emission: Emission
    initial: Any
    cutoff: Any
    status: Any
    shape: tuple[int, ...] = eqx.field(static=True)

    @property
    def nodes(self) -> int:
        return len(self.initial)

    @property
    def on_grid(self) -> bool:
        return isinstance(self.motion, FokkerPlanck)

    @property
    def links(self) -> Any:
        """`[to, from]` for a chain: whether it jumps that way. On a grid, `None`."""
        return self.motion.rates.T > 0 if isinstance(self.motion, Jumps) else None

    @property
    def may_open(self) -> bool:
        """Whether a derivative may give weight to a state of a chain that has none to get."""
        return not self.on_grid and not is_concrete(self.motion, self.initial)

    def astype(self, dtype: Any) -> "Process":
        return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, self)


def rates_status(rates: Any, others: Any) -> Any:
    """Whether `rates` are all from 0 up, and they and the `others` finite."""
    xp = array_module(rates, others)
    leaves = [xp.asarray(leaf) for leaf in jax.tree.leaves((rates, others))]
    return worst(
        *(flag(Status.NOT_FINITE, ~xp.isfinite(leaf).all()) for leaf in leaves),
        *(flag(Status.BAD_RATE, (xp.asarray(leaf) < 0).any()) for leaf in jax.tree.leaves(rates)),
    )


def check_real(array: Any, name: str) -> Any:
    if np.iscomplexobj(array):
        raise ValueError(f"{name} must be real. Give I and Q as two channels.")
    return array
