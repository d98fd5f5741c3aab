"""A faster midpoint step for a chain with one current, in which every state feeds every other.

No probability is then ever far below the rest, so a step needs no sum or maximum over the states.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers.bin_map import Outcome
from qhtjax.solvers.classical.emission import Emission
from qhtjax.solvers.classical.midpoint import Midpoint
from qhtjax.solvers.classical.transport import Tabulated
from qhtjax.solvers.rows import Matrix, Rows, across, binary_exponent, down, each, log_of_power

_LEAST_CHANCE = 1e-9  # of going from any state to any other in half a bin
_WIDEST = 4.0  # the range of the signals, in units of one bin's noise
_LEAST_EXIT = 3e-3  # in a bin, above which rounding the chance to stay changes no rate


class MixedEmission(Emission):
    """It keeps the state in range by itself.

    Attributes:
        offsets: Each signal less `middle[0]`, from which none is further than `middle[1]`.
    """

    offsets: Any = None
    middle: Any = None

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        centre, reach = self.middle[0], self.middle[1]
        current = outcome.currents[0] - centre
        weight = state[0] * len(state)
        # XLA would repeat the cheap form for each row of a stacked state, but never a logarithm.
        rough = log_of_power(binary_exponent(weight), weight.dtype)
        shift = reach * jnp.abs(current) + (rough if isinstance(state, tuple) else jnp.log(weight))
        operands = down(self.offsets, state), across(current, state), across(shift, state)
        after = each(lambda x, s, u, shift: x * jnp.exp(s * (u - s / 2) - shift), state, *operands)
        return after, shift + centre * (current + centre / 2)


def specialised(step: Midpoint) -> Midpoint:
    """The faster form of a concrete `step`, if it has one."""
    transport, emission = step.transport, step.measurement
    if step.clips or not (isinstance(transport, Tabulated) and isinstance(emission, Emission)):
        return step
    signals = np.asarray(emission.signals)
    one_current = signals.shape[1] == 1 and not emission.means.shape[1]
    if not one_current or np.ptp(signals) > _WIDEST or _whole(transport.half).min() < _LEAST_CHANCE:
        return step
    middle = np.array([signals.max() + signals.min(), np.ptp(signals)]) / 2
    mixed = MixedEmission(emission.signals, emission.means, 0, signals[:, 0] - middle[0], middle)
    return Midpoint(Tabulated(transport.half, _folded(transport.whole)), mixed, step.nodes, False)


def _whole(matrix: Matrix) -> Any:
    return np.asarray(matrix.entries) + np.diag(np.asarray(matrix.keep))


def _folded(matrix: Matrix) -> Matrix:
    """One plain matrix whose columns still sum to 1, unless its jumps are too rare for that."""
    whole = _whole(matrix)
    moves = whole - np.diag(whole.diagonal())
    if moves.sum(0).min() < _LEAST_EXIT:
        return matrix
    whole[moves.argmax(0), np.arange(len(whole))] -= whole.sum(0, dtype=float) - 1
    return Matrix(whole)
