"""Jump operators that hold a large multiple of the identity, which would cost float32 its digits.

For any number c, `L = L₀ + c` gives the master equation of L₀ with the further Hamiltonian
`i(c*L₀ - cL₀†)/2`. Its current is that of L₀ plus `b = 2√η Re c`, and the log-likelihood of an
outcome u is that of `u - b` plus `b·(u - b/2)`. So a solver only ever sees L₀.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from qhtjax.linear.sparse import Operator, dagger, diagonal, norm, times
from qhtjax.solvers.bin_map import AbstractBinMap, Noise, Outcome
from qhtjax.solvers.classical.emission import Emission
from qhtjax.solvers.classical.offset import Offset, common_offsets, offsets_status
from qhtjax.solvers.generator import Generator, amplitude_of
from qhtjax.solvers.rows import Rows
from qhtjax.solvers.states import AbstractStates
from qhtjax.status import Status
from qhtjax.tracing import array_module, held

LEAST_CENTRE = 2.0  # in the units of one bin; less costs no digits


class Centring(NamedTuple):
    """Which kinds of operator may need centring. The others cost nothing."""

    dissipators: bool = False
    currents: bool = False

    def centres(self, generator: Generator) -> dict[str, Array]:
        """The c of each such operator, or 0 where it is small or the operator is as wide."""

        def centre(operators: Operator) -> Array:
            means = diagonal(operators).mean(-1)
            spreads = norm(operators - times(means, generator.identity))
            return array_module(means).where(abs(means) > LEAST_CENTRE + spreads, means, 0)

        kinds = (kind for kind, needed in zip(self._fields, self, strict=True) if needed)
        return {kind: centre(held(getattr(generator, kind))) for kind in kinds}

    def apply(self, generator: Generator, middle: Generator | None = None) -> Generator:
        """`generator` less the centres of `middle`, an instant of the same bin, or less its own."""
        for kind, centres in self.centres(middle or generator).items():
            rest = getattr(generator, kind) - times(centres, generator.identity)
            push = times(centres.conj(), rest).sum(0) * 0.5j
            changed = {kind: rest, "hamiltonian": generator.hamiltonian + (push + dagger(push))}
            generator = dataclasses.replace(generator, **changed)
        return generator

    def build(self, at: Callable[[Any], Generator], solve: Callable[..., AbstractBinMap]) -> Any:
        """`solve(at)`, the map of a bin whose equation at each fraction of it is `at(fraction)`."""
        if not any(self):
            return solve(at)
        middle = at(0.5)
        step = solve(lambda fraction: self.apply(at(fraction), middle))
        if not self.currents:
            return step
        offsets = self._offsets(middle)
        common = shared_offsets(offsets[None])
        return Centred(Shifted(step, offsets - common), common)

    def _offsets(self, generator: Generator) -> Array:
        centres = self.centres(generator)["currents"]
        return 2 * amplitude_of(generator.current_efficiencies) * centres.real

    def status(self, generator: Generator) -> Any:
        if not self.currents:
            return np.int32(Status.OK)
        return offsets_status(shared_offsets(self._offsets(generator)[None]))


def shared_offsets(offsets: Array) -> Array:
    """Those of an `Offset`, for several maps with `(maps, currents)` offsets of their own."""
    return common_offsets(Emission(offsets, offsets[:, :0]))


class Shifted(AbstractBinMap):
    """`step` is the map for the currents less their `offsets`, which are small enough to round."""

    step: AbstractBinMap
    offsets: Array

    def _moved(self, outcome: Outcome, times: float) -> Outcome:
        currents = tuple(u + times * self.offsets[k] for k, u in enumerate(outcome.currents))
        return outcome._replace(currents=currents)

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        state, log = self.step.absorb(state, self._moved(outcome, -1))
        halfway = self._moved(outcome, -0.5).currents
        return state, log + sum(self.offsets[k] * u for k, u in enumerate(halfway))

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        return self._moved(self.step.draw(state, noise), 1)

    def weight(self, state: Rows) -> Array:
        return self.step.weight(state)

    def begin_block(self, state: Rows) -> Rows:
        return self.step.begin_block(state)

    def within_block(self, last: Array) -> "Shifted":
        return Shifted(self.step.within_block(last), self.offsets)

    def pruned(self) -> "Shifted":
        return Shifted(self.step.pruned(), self.offsets)

    @property
    def elementwise(self) -> bool:
        return self.step.elementwise

    @property
    def footprint(self) -> int:
        return self.step.footprint


class Centred(Offset):
    """An `Offset` on density matrices, around a `Shifted` for the bits that it leaves out."""

    def weight(self, state: Rows) -> Array:
        return self.step.weight(state)

    def begin_block(self, state: Rows) -> Rows:
        return self.step.begin_block(state)

    def within_block(self, last: Array) -> "Centred":
        return Centred(self.step.within_block(last), self.offsets)

    def pruned(self) -> "Centred":
        return Centred(self.step.pruned(), self.offsets)


def absorb_scaled(
    step: Any, states: AbstractStates, state: Rows, outcome: Outcome, scale: Array
) -> tuple[Rows, Array]:
    """`step.absorb`, with `scale` added to its log before that grows too large to keep it."""
    if not isinstance(step, Centred):
        state, log = step.absorb(state, outcome)
        return state, scale + log
    centred = step.centred(outcome)
    state, log = step.step.absorb(state, centred)
    factor, log = step.restore(scale + log, centred)
    return states.scaled(state, factor), log
