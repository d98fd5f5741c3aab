"""How hard one step of an equation is. Solvers choose their settings from this, and check them.

It is found in NumPy where the operators are NumPy's, which compiles nothing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import scipy.special
from jax import Array

from qhtjax.linear.sparse import (
    Operator,
    Sparse,
    concatenate,
    dagger,
    diagonal,
    norm,
    probes,
    times,
)
from qhtjax.solvers.bin_map import Structure
from qhtjax.solvers.drawing import is_strong
from qhtjax.solvers.generator import Flow, Generator
from qhtjax.solvers.pulses import is_on
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, held

ALL_LEVELS_MATTER = 6  # above this, the step is judged on the levels that the run visits
_EXPLICIT = 16  # levels up to which operators are sized exactly, and beyond on random vectors
_PROBES = 4
_RARE = 1e-7  # a chance in one bin that changes no result


class Survey(eqx.Module):
    """Dimensionless sizes for one bin; for an equation that varies, the largest over the bins.

    Attributes:
        norm: A bound on the norm of the Lindbladian with its clicks.
        clicks: A bound on the mean number of clicks.
        signal: A bound on the mean of a current, in units of its noise.
        strong: Whether some current is drawn as a discrete mixture.
        mixes: Whether anything goes unobserved by the currents.
        error: The relative error of splitting the currents from the other dynamics; see `judged`.
        jump: By how much, in units of its noise, the dynamics make a current's mean jump.
        variation: The relative error of taking functions of time at the middle of each step,
            times the squared number of steps.
        links: `[to, from]`, whether the dynamics move weight straight between two levels.
        lapses: The same, for whether they fail to. Over several bins, both may hold.
    """

    norm: Array
    clicks: Any
    signal: Any
    strong: Array
    mixes: Array
    error: Array
    jump: Array
    variation: Array
    links: Any
    lapses: Any

    def judged(self, profile: "Profile", populations: Any = None) -> "Survey":
        """With the `error` and the `jump` for these `populations`, by default equal ones."""
        error, jump = profile.errors(populations)
        return dataclasses.replace(self, error=error, jump=jump)


def survey(generator: Generator) -> Survey:
    """What holds for any state."""
    generator = held(generator)
    xp, measured = array_module(generator), generator.measured
    zero = xp.zeros((), generator.dtype)
    clicks = norm(generator.signals[len(measured) :].sum(0)) if len(generator.counters) else zero
    lost, amplitudes = generator.flow(currents=False), couplings(generator)
    return Survey(
        norm=generator.flow(clicks=False).norm + clicks,
        clicks=clicks,
        signal=2 * xp.max(norm(measured), initial=0),
        strong=is_strong(measured).any(),
        mixes=(lost.weights * norm(lost.jumps) > 0).any(),
        error=zero,
        jump=zero,
        variation=zero,
        links=jax.tree.map(lambda x: x != 0, amplitudes),
        lapses=jax.tree.map(lambda x: ~is_on(x), amplitudes),
    )


def couplings(generator: Generator) -> Operator:
    """`[to, from]`, about the largest amplitude with which one step links two levels."""
    flow = generator.flow()
    sizes = abs(flow.drift) + abs(flow.jumps).sum(0)
    return sizes if isinstance(sizes, Sparse) else sizes.real


class Profile(NamedTuple):
    """How well a step does on each level, so that it can be judged on those that a run visits.

    The first axis runs over the measured operators, and the last over the levels. Most fields hold
    squared sizes of operators: the diagonal of `XX† + X†X`.

    Attributes:
        curvature: Of the second derivative of the measured operator L, in the Heisenberg picture.
        outside: Of L without its `diagonal`.
        commutators: Of `[L, K]`, for each other operator K, where it is more than rounding.
        nested: Of `[L, [L, K]]`.
        unheld_quanta: About the chance of more than the Kraus operators have terms for.
        unheld_counts: The same, for the counts of kets.
    """

    curvature: Any
    outside: Any
    diagonal: Any
    commutators: Any
    nested: Any
    unheld_quanta: Any
    unheld_counts: Any

    def errors(self, populations: Any = None) -> tuple[Any, Any]:
        """`Survey.error` and `Survey.jump`.

        The signal is taken at one instant of the bin, which misses its curvature. A strong
        measurement also tells when within the bin the signal jumped, and slows a drive.
        """
        xp = array_module(self, populations)
        weights = xp.ones_like(self.unheld_quanta) if populations is None else held(populations)
        weights = xp.asarray(weights / weights.sum(), self.outside.dtype)

        def ratio(top: Any, bottom: Any) -> Any:
            top, bottom = top @ weights, bottom @ weights
            return xp.sqrt(abs(xp.where(bottom > 0, top, 0) / xp.where(bottom > 0, bottom, 1)))

        centred = self.diagonal - (self.diagonal @ weights.astype(self.diagonal.dtype))[:, None]
        curvature = ratio(self.curvature, self.outside + 2 * abs(centred) ** 2).max(initial=0)
        jump = 2 * ratio(self.nested, self.commutators).max(initial=0)
        return xp.maximum(curvature, (jump / 2) ** 4 / 48), jump

    def status(self, populations: Any) -> Any:
        quanta, counts = (populations @ x > _RARE * populations.sum() for x in self[-2:])
        return worst(flag(Status.TOO_COARSE, quanta), flag(Status.TOO_MANY_COUNTS, counts))


def profile(generator: Generator, structure: Structure | None = None) -> Profile:
    """Kets also split the clicks from the dynamics, and keep only so many of them."""
    generator = held(generator)
    xp, flow, size = array_module(generator), generator.flow(), generator.dimension
    kets, watched = bool(structure and structure.states.kets), generator.measured
    if kets:
        watched = concatenate([watched, generator.displaced])
    count, eps = len(watched), float(np.finfo(generator.dtype).eps)
    unheld = _unheld(generator, structure)
    if not count:
        none = xp.zeros((0, size), generator.dtype)
        return Profile(none, none, none, none[None], none[None], *unheld)
    partners, present = _partners(structure and structure.clashes, count, len(flow.jumps))
    explicit = size <= _EXPLICIT
    vectors = np.eye(size) if explicit else probes(size, _PROBES, complex) / _PROBES**0.5
    vectors = np.broadcast_to(vectors.astype(watched.dtype), (2 * count, *vectors.shape))

    def squares(products: Any) -> Any:
        """From those of some operators, and then of their adjoints, with `vectors`."""
        both = (products.real**2 + products.imag**2).sum(-1)
        return both[: len(both) // 2] + both[len(both) // 2 :]

    def above_rounding(sizes: Any, scale: Any) -> Any:
        return xp.sqrt(sizes.max(-1, keepdims=True) / 2) > 16 * eps * scale[:, None]

    operators = concatenate([watched, dagger(watched)])
    change = _heisenberg(flow, np.tile(partners, (2, 1)), np.tile(present, (2, 1)))
    slope = change(lambda x: operators @ x, vectors)
    curvature = change(
        (lambda x: slope @ x) if explicit else lambda x: change(lambda y: operators @ y, x), vectors
    )
    moves = above_rounding(squares(slope), flow.norm * norm(watched))
    # The midpoint rule, or the trapezoid rule where the clicks take the whole bin before or after.
    curvature = (
        xp.where(moves, squares(curvature), 0) / (12 if len(generator.counters) else 24) ** 2
    )
    centres = diagonal(operators).astype(watched.dtype)
    outside = squares(operators @ vectors - centres[..., None] * vectors)

    def brackets(own: np.ndarray, right: Operator, scale: Any) -> tuple[Any, Any]:
        """The commutators of the currents `own`, and then of their adjoints, with `right`.

        Also the nested ones.
        """
        left = operators[np.append(own, own + count)]
        start = np.broadcast_to(vectors[0], (2 * len(own), *vectors.shape[1:]))
        powers = [start, left @ start]
        right = right if isinstance(right, Sparse) else right.reshape(-1, size, size)
        moved = xp.split(right @ xp.concatenate([*powers, left @ powers[1]], -1), 3, -1)
        first = left @ moved[0] - moved[1]
        nested = squares(left @ (first - moved[1]) + moved[2])
        return xp.where(
            above_rounding(squares(first), scale * norm(watched)[own]), squares(first), 0
        ), nested

    currents = np.arange(len(generator.currents))
    found = [(outside[:0], outside[:0])]
    if len(currents):
        found.append(brackets(currents, generator.hamiltonian, norm(generator.hamiltonian)))
    own, places = np.nonzero(present[currents])
    if len(own):
        jumps = flow.jumps[partners[own, places]]
        jumps = concatenate([jumps, dagger(jumps)])
        found.append(brackets(np.tile(own, 2), concatenate([jumps, dagger(jumps)]), norm(jumps)))
    commutators, nested = (xp.concatenate(each) for each in zip(*found, strict=True))
    return Profile(curvature, outside, centres[:count], commutators, nested, *unheld)


def _partners(clashes: Any, count: int, jumps: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of `count` operators, the jumps that it may not commute with, in a padded array."""
    lists = [range(jumps)] * count if clashes is None else clashes[:count]
    longest = max(1, *map(len, lists))
    padded = np.array([[*each, *[-1] * (longest - len(each))] for each in lists])
    return np.maximum(padded, 0), padded >= 0


def _heisenberg(flow: Flow, partners: np.ndarray, present: np.ndarray) -> Callable:
    """From the action of a stack of operators on `(stack, levels, columns)`, that of their rates.

    No product of operators is formed, since those of a large system fill up.
    """
    xp, (count, each) = array_module(flow), partners.shape
    turn, jumps = (flow.drift - dagger(flow.drift)) / 2, flow.jumps[partners.ravel()]
    weights = xp.where(present, xp.asarray(flow.weights)[partners], 0).ravel()
    adjoints = times(weights, dagger(jumps))

    def jumped(vectors: Any) -> Any:
        return jumps @ xp.repeat(vectors, each, 0)

    def gathered(vectors: Any) -> Any:
        return (adjoints @ vectors).reshape(count, each, *vectors.shape[1:]).sum(1)

    def change(apply: Callable, vectors: Any) -> Any:
        after, shape = jumped(vectors), vectors.shape
        beside = after.reshape(count, each, *shape[1:]).swapaxes(1, 2).reshape(*shape[:2], -1)
        images = apply(xp.concatenate([vectors, turn @ vectors - gathered(after) / 2, beside], -1))
        plain, drifted, rest = xp.split(images, [shape[2], 2 * shape[2]], -1)
        rest = rest.reshape(*shape[:2], each, -1).swapaxes(1, 2).reshape(after.shape)
        return drifted - turn @ plain + gathered(rest - jumped(plain) / 2)

    return change


def _unheld(generator: Generator, structure: Structure | None) -> tuple[Any, Any]:
    xp = array_module(generator)

    def beyond(most: int, operators: Operator) -> Any:
        rates = diagonal((dagger(operators) @ operators).sum(0)).real
        special = scipy.special if xp is np else jax.scipy.special
        return special.gammainc(xp.full_like(rates, most + 1), rates)

    quanta = counts = xp.zeros(generator.dimension, generator.dtype)
    if structure is None:
        return quanta, counts
    for channels in structure.channels_by_detector if structure.degrees else ():
        degree, power = structure.degrees[channels.start], structure.nilpotency[channels.start]
        if degree and not 0 < power <= degree + 1:
            quanta = quanta + beyond(degree, generator.measured[channels.start : channels.stop])
    if structure.states.kets and structure.counters:
        counts = beyond(structure.max_counts, generator.displaced)
    return quanta, counts
