"""What every solver builds: a map that absorbs one bin's outcome, and can draw one."""

import abc
import dataclasses
import itertools
from typing import NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers.coordinates import trace
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.states import AbstractStates

T = TypeVar("T")


class Outcome(NamedTuple):
    """One bin of a record: for each channel, one value for each lane."""

    currents: Rows  # dY/√dt
    counts: Rows


class Noise(NamedTuple):
    """The random numbers of one bin: for each draw, one value for each lane.

    Current k uses normal k. Uniform 0 draws the counts, uniform 1 the order of the stages, and
    uniform 2 + k a strong current. Counters that take turns have further ones.
    With sub-steps, each draw has a leading axis over them.
    """

    normals: Rows
    uniforms: Rows


@dataclasses.dataclass(frozen=True)
class Structure:
    """What is known about an equation whatever the values of its parameters.

    Attributes:
        diagonal: For each current, whether its operator is diagonal.
        nilpotency: For each current, the first power of its operator that is zero, or 0.
        detectors: For each current, the number of the detector that gives it.
        max_counts: The most counts, summed over counters, that one bin may hold.
        tabulate: Whether evolutions are multiplied out. If not, operators act on the state.
        labels: For each current that is measured by its eigenvalues, which of them each level has.
        degrees: For each current, that of its Kraus operator as a series, or 0 if it takes none.
        clashes: For each current and then each counter, those of the `Generator.flow`'s jumps that
            may not commute with its operator or with the adjoint. `None` stands for all.
        commuting: Whether the order of the detectors of currents is known not to matter.
    """

    states: AbstractStates
    diagonal: tuple[bool, ...]
    nilpotency: tuple[int, ...]
    detectors: tuple[int, ...]
    counters: int
    max_counts: int
    tabulate: bool
    labels: tuple[tuple[int, ...] | None, ...] = ()
    degrees: tuple[int, ...] = ()
    clashes: tuple[tuple[int, ...], ...] | None = None
    commuting: bool = False

    @property
    def dimension(self) -> int:
        return self.states.dimension

    @property
    def currents(self) -> int:
        return len(self.diagonal)

    @property
    def channels_by_detector(self) -> list[range]:
        firsts = sorted({self.detectors.index(detector) for detector in self.detectors})
        return [range(*pair) for pair in itertools.pairwise([*firsts, self.currents])]


def either(condition: Array, first: T, second: T) -> T:
    """One of two trees of the same structure, by a traced `condition`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


class AbstractBinMap(eqx.Module):
    """The linear, unnormalised map of one bin, on states in real coordinates."""

    @abc.abstractmethod
    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        """The state after `outcome`, and the log of a factor taken out to keep it in range.

        The factor times the ratio of the traces is the likelihood of `outcome`, relative to white
        noise for the currents. The trace of `state` must be near 1.
        """

    @abc.abstractmethod
    def draw(self, state: Rows, noise: Noise) -> Outcome:
        """An outcome distributed as `state` predicts."""

    def begin_block(self, state: Rows) -> Rows:
        """See `AbstractStepper.begin_block`."""
        return state

    def within_block(self, last: Array) -> Self:
        """See `AbstractStepper.within_block`."""
        return self

    def weight(self, state: Rows) -> Array:
        """The total probability in `state`."""
        return trace(state)

    def pruned(self) -> Self:
        """The same concrete map, without the work that its values make needless."""
        return self

    @property
    def keeps_range(self) -> bool:
        """Whether `absorb` takes a state of any weight, and leaves one of about 1."""
        return False

    @property
    def elementwise(self) -> bool:
        """Whether unrolled states need nothing but elementwise operations."""
        return False

    @property
    def footprint(self) -> int:
        """About how many states' worth of memory one lane needs during a step."""
        return 1
