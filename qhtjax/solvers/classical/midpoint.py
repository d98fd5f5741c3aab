"""The plain step: half a step of motion, the measurement, and the other half."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome
from qhtjax.solvers.classical.emission import Emission
from qhtjax.solvers.classical.transport import AbstractTransport
from qhtjax.solvers.rows import Rows


class Midpoint(AbstractBinMap):
    """It is positive, normalised and of second order, and exact if the process stands still.

    A state may hold several numbers at each node, as `(nodes·numbers, lanes)`.

    Attributes:
        measurement: What happens at each node.
        clips: Whether the transport can give small negative weights, which are then removed.
    """

    transport: AbstractTransport
    measurement: AbstractBinMap
    nodes: int = eqx.field(static=True)
    clips: bool = eqx.field(static=True)

    def weight(self, state: Rows) -> Array:
        return self.measurement.weight(state)

    def move(self, carry: Callable[[Rows], Rows], state: Rows) -> Rows:
        """Apply one of the transport's methods."""
        if isinstance(state, tuple):
            return carry(state)
        moved = carry(state.reshape(self.nodes, -1)).reshape(state.shape)
        if not self.clips:
            return moved
        by_node = moved.reshape(self.nodes, -1, state.shape[1])
        positive = jax.vmap(self.weight)(by_node) >= 0
        # The derivative passes: it may bring weight to a cell that is only nearly empty.
        moved -= jax.lax.stop_gradient(jnp.where(positive[:, None], 0, by_node)).reshape(
            state.shape
        )
        after = self.weight(moved)
        return rows.scale(moved, self.weight(state) / jnp.where(after == 0, 1, after))

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        state, log = self.measurement.absorb(self.move(self.transport.enter, state), outcome)
        return self.move(self.transport.leave, state), log

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        return self.measurement.draw(self.move(self.transport.enter, state), noise)

    @property
    def elementwise(self) -> bool:
        return self.measurement.elementwise

    @property
    def footprint(self) -> int:
        return 4 * self.measurement.footprint


def strengths(emission: Emission) -> Array:
    """`(states, channels)` means in units of their noise, which for counts is their root."""
    return jnp.concatenate([emission.signals, 2 * jnp.sqrt(emission.means)], 1)


def midpoint_errors(transport: AbstractTransport, values: Array) -> tuple[Array, Array]:
    """From each node, two ways in which the value at the middle of a bin is not its mean.

    It overstates the variance by twice the first result, and is off by the second on average.

    Args:
        values: `(nodes, channels)`, functions of the hidden state.
    """
    both = jnp.concatenate([values, values**2], 1)
    middle = jax.vjp(transport.leave, both)[1](both)[0]
    later, squares = jnp.split(jax.vjp(transport.enter, both)[1](middle)[0], 2, 1)
    change = squares - 2 * values * later + values**2
    curvature = values - 2 * middle[:, : values.shape[1]] + later
    return jnp.abs(change).sum(1) / 12, jnp.sqrt((curvature**2).sum(1)) / 6
