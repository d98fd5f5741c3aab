"""The interface through which a model uses a solver."""

import abc
import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
from jax import Array

from qhtjax.solvers.bin_map import AbstractBinMap, Structure
from qhtjax.solvers.generator import Generator
from qhtjax.solvers.survey import Survey

TOLERANCE = 0.02  # the relative error in a rate above which a step counts as too coarse


class Bin(eqx.Module):
    """The equation during one bin: `at(fraction)` gives it at that point, in units of the bin.

    Attributes:
        sliced: Whether the counts of a step need finer slices. See `ramps`.
        bases: For each current, one in which to measure its operator, or `None`.
    """

    at: Callable[[Any], Generator]
    varies: bool = eqx.field(static=True)
    sliced: bool = eqx.field(static=True, default=False)
    bases: tuple = ()

    def step(self, index: Any = 0, steps: int = 1) -> Generator:
        """The equation in one of several `steps`, with that as its unit of time.

        Functions of time are taken at the middle. That alone would miss the clicks of a local
        oscillator that passes through zero, so its variance over the step counts as a dark rate.
        """
        generator = self.at((index + 0.5) / steps)
        if self.varies and len(generator.counters):
            early, late = (self.at((index + 0.5 + x / 12**0.5) / steps) for x in (-1, 1))
            change = (late.local_oscillators - early.local_oscillators) / 2
            variance = (change.real**2 + change.imag**2).reshape(len(change), -1).mean(1)
            dark_rates = generator.dark_rates + generator.counter_efficiencies * variance
            generator = eqx.tree_at(lambda x: x.dark_rates, generator, dark_rates)
        return generator if steps == 1 else generator.per_step(1 / steps)


class AbstractBinSolver(eqx.Module):
    """A way to turn an equation into the map of one bin. All its fields are static."""

    max_counts: eqx.AbstractVar[int | None]

    @abc.abstractmethod
    def resolve(self, survey: Survey | None, structure: Structure, dtype: Any) -> Self:
        """Fill in the open settings: from a concrete `survey`, or with defaults under tracing."""

    @abc.abstractmethod
    def status(self, survey: Survey, structure: Structure) -> Array:
        """Whether the resolved settings suffice."""

    @abc.abstractmethod
    def build(self, bin: Bin, structure: Structure) -> AbstractBinMap:
        """The map of `bin`."""

    @property
    def steps(self) -> int:
        """The sub-steps in a bin, each of which draws noise of its own."""
        return 1

    @property
    def allowed_error(self) -> float:
        """The largest `Survey.error` that it accepts."""
        return math.inf

    @property
    def slices(self) -> bool:
        """Whether it heeds `Bin.sliced`."""
        return False

    def tabulates_counts(self, structure: Structure) -> bool:
        """If not, a sliced stage tells for itself whether its step is steep."""
        return structure.tabulate

    @property
    def positive(self) -> bool:
        """Whether its maps keep states positive, so that anything else is rounding to repair."""
        return True
