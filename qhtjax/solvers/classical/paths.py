"""The map of a Markov chain that may jump, any number of times, inside a bin.

Given its path, a bin shows the means over time of the signals and click rates. So the map is a
mixture: one term for each state that is never left, and one for each node of a lattice of those
means, with the chance of arriving in each state from each other. The chances come from doubling a
short step. Means that fall between nodes are shared out so that their own mean and variance are
kept. That makes the error of fourth order in the spacing, and no weight negative.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.linear.sparse import norm
from qhtjax.solvers import rows
from qhtjax.solvers.bin_map import Noise, Outcome
from qhtjax.solvers.classical.emission import AbstractClassicalMap, Emission
from qhtjax.solvers.near_identity import MAX_DOUBLINGS, halvings, repeat, taylor_change
from qhtjax.solvers.reductions import sum_over
from qhtjax.solvers.rows import Rows

_SLICES = 4  # doublings, beyond one slice a node, after which a jump's place in its slice is lost
_FEW = 4  # states, above which products of matrices beat XLA's convolution
_NARROWEST = 1e-3  # of a lattice, so that a signal that all states share has a derivative


class Paths(AbstractClassicalMap):
    """A mixture whose classes are the states, then the nodes of the lattice.

    Attributes:
        chances: `(classes, from)`, the chance of each class.
        moved: `(to, from, nodes)`, the same for the nodes, split by where the bin ends.
    """

    emission: Emission
    chances: Array
    moved: Array

    def absorb(self, state: Rows, outcome: Outcome) -> tuple[Rows, Array]:
        vectors, (size, _, nodes) = rows.stack(state), self.moved.shape
        masses = self.chances @ vectors
        weights, log = self.emission.likelihoods(masses, outcome)
        if nodes < size:
            moved = sum_over((self.moved.mT @ vectors) * weights[None, size:], 1)
        else:
            moved = sum_over((self.moved @ weights[size:]) * vectors[None], 1)
        return rows.unstack(masses[:size] * weights[:size] + moved, state), log

    def draw(self, state: Rows, noise: Noise) -> Outcome:
        return self.emission.draw(self.chances @ rows.stack(state), noise)

    @property
    def footprint(self) -> int:
        size, _, nodes = self.moved.shape
        return 1 + min(size, nodes) + (2 * nodes + self.emission.max_counts) // size


class Frame(eqx.Module):
    """A unit box in which each state has `coordinates`. The means are `origin + point @ axes`."""

    coordinates: Array
    origin: Array
    axes: Array

    @classmethod
    def of(cls, emission: Emission) -> "Frame":
        """One axis for each channel or, if that is fewer, for each state but the first."""
        means = jnp.concatenate([emission.signals, emission.means], 1)
        states, channels = means.shape
        if states - 1 <= channels:
            return cls(jnp.eye(states, dtype=means.dtype)[:, 1:], means[0], means[1:] - means[:1])
        low = means.min(0)
        span = jnp.maximum(means.max(0) - low, _NARROWEST)
        return cls((means - low[None]) / span[None], low, jnp.diag(span))

    def lengths(self, emission: Emission) -> Array:
        """Each axis in units of the least noise along it."""
        counted = jnp.sqrt(jnp.maximum(emission.means.min(0), 1))
        noise = jnp.concatenate([jnp.ones_like(emission.signals[0]), counted])
        return jnp.sqrt(((self.axes / noise[None]) ** 2).sum(1))


def sum_paths(generator: Array, emission: Emission, shape: tuple[int, ...]) -> Paths:
    """The map of one step, on a lattice with `shape` nodes along the axes of the `Frame`."""
    frame, dtype = Frame.of(emission), generator.dtype
    moved = _moved(generator, frame.coordinates * (np.array(shape, dtype) - 1)[None], shape)
    moved = moved.reshape(*generator.shape, -1)
    # Rounding is all that keeps the chances from summing to 1, so this has no derivative.
    leaving, found = -jnp.expm1(jnp.diagonal(generator)), moved.sum((0, 2))
    moved *= jax.lax.stop_gradient(jnp.where(found > 0, leaving / found, 1))[None, :, None]

    points = np.indices(shape).reshape(len(shape), -1).T / (np.array(shape) - 1)
    means = frame.origin[None] + points.astype(dtype) @ frame.axes
    currents = emission.signals.shape[1]
    classes = Emission(
        jnp.concatenate([emission.signals, means[:, :currents]]),
        jnp.concatenate([emission.means, _at_least_zero(means[:, currents:])]),
        emission.max_counts,
    )
    stay = jnp.diag(jnp.exp(jnp.diagonal(generator)))
    return Paths(classes, jnp.concatenate([stay, moved.sum(0).T]), moved)


def _at_least_zero(values: Array) -> Array:
    return jnp.where(values < 0, 0, values)  # unlike `maximum`, it has the whole derivative at 0


def _moved(generator: Array, places: Array, shape: tuple[int, ...]) -> Array:
    """`(to, from, *shape)` chances of paths with a jump. State i has its means at `places[i]`."""
    dtype, axes = generator.dtype, range(len(shape))
    fewest = max(shape).bit_length() + _SLICES
    doublings = halvings(norm(generator)) + fewest
    small = generator * rows.power_of_two(-doublings, dtype)
    first = taylor_change(small.__matmul__, jnp.eye(len(small), dtype=dtype), 6)
    first = _at_least_zero(first - jnp.diag(jnp.expm1(jnp.diagonal(small))))
    ends = [(places[:, None, None, a], places[None, :, None, a]) for a in axes]
    nodes = [np.arange(size, dtype=dtype)[None, None] for size in shape]
    halves = [np.arange(2 * size - 1, dtype=dtype)[None, None] / 2 for size in shape]

    def spread(values: Array) -> Array:
        return values.reshape(values.shape + (1,) * len(shape))

    def double(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        moved, exponents = carry
        stay = jnp.exp(exponents)
        parts = [_share(_convolve(moved), halves, shape)]
        for side, kept in enumerate((stay[:, None], stay[None, :])):
            between = [(nodes[a] + ends[a][side]) / 2 for a in axes]
            parts.append(_share(moved * spread(kept), between, shape))
        return _sharpen(sum(parts[1:], parts[0])), 2 * exponents

    start = _share(spread(first), [(to + source) / 2 for to, source in ends], shape)[0]
    most = MAX_DOUBLINGS + fewest
    return repeat(jax.checkpoint(double), (start, jnp.diagonal(small)), doublings, most)[0]


def _convolve(moved: Array) -> Array:
    """Both halves hold a jump: their product, on a lattice twice as fine."""
    size, shape = len(moved), moved.shape[2:]
    if size <= _FEW:
        earlier = jnp.flip(moved, range(2, moved.ndim)).swapaxes(0, 1)
        padding = [(n - 1, n - 1) for n in shape]
        return jax.lax.conv_general_dilated(moved, earlier, (1,) * len(shape), padding)

    def add(total: Array, node: tuple) -> tuple[Array, None]:
        matrix, corner = node[0], list(node[1])
        window = jax.lax.dynamic_slice(total, corner, later.shape)
        return jax.lax.dynamic_update_slice(total, window + later @ matrix, corner), None

    later = jnp.moveaxis(moved, (0, 1), (-2, -1))
    corners = np.indices((*shape, 1, 1), np.int32).reshape(moved.ndim, -1).T
    total = jnp.zeros((*(2 * n - 1 for n in shape), size, size), moved.dtype)
    total = jax.lax.scan(add, total, (later.reshape(-1, size, size), corners))[0]
    return jnp.moveaxis(total, (-2, -1), (0, 1))


def _share(weights: Array, positions: list[Array], shape: tuple[int, ...]) -> Array:
    """Split each weight between the nodes on both sides of its position, which keeps its mean.

    Along a new first axis come the result and, for each axis, what `_sharpen` should move.
    """
    stack = weights[None]
    to, source = (np.arange(len(weights), dtype=np.int32).reshape(s) for s in ((-1, 1, 1), (-1, 1)))
    for axis, (position, size) in enumerate(zip(positions, shape, strict=True)):
        given = jnp.moveaxis(stack, (1, 2, 3 + axis), (0, 1, 2))
        low = jnp.clip(jnp.floor(jax.lax.stop_gradient(position)), 0, size - 2)
        share = (position - low).reshape(position.shape + (1,) * len(shape))
        low = low.astype(jnp.int32)
        shared = jnp.zeros((*given.shape[:2], size, *given.shape[3:]), given.dtype)
        excess, variance = shared[:, :, :, :1], given[:, :, :, :1] * share * (1 - share) / 4
        for node, part in ((low, 1 - share), (low + 1, share)):
            shared = shared.at[to, source[None], node].add(given * part)
            excess = excess.at[to, source[None], jnp.clip(node, 1, size - 2)].add(variance)
        stack = jnp.moveaxis(jnp.concatenate([shared, excess], 3), (0, 1, 2), (1, 2, 3 + axis))
    return stack


def _sharpen(stack: Array) -> Array:
    """Take back the variance that `_share` added, as far as the weights stay positive."""
    weights = stack[0]
    for axis, wanted in enumerate(stack[1:], 2):
        spare = jnp.minimum(jnp.roll(weights, 1, axis), jnp.roll(weights, -1, axis)) / 2
        taken = jnp.where(wanted > spare, spare, wanted)
        weights += 2 * taken - jnp.roll(taken, 1, axis) - jnp.roll(taken, -1, axis)
    return _at_least_zero(weights)
