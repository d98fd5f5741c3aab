"""Counts in a bin where a local oscillator changes by about its own size.

Clicks are then rare, but their chance depends on how the oscillator and the system's own field
vary together within the bin. No smaller `dt` helps, as some bin always holds the zero. So the map
of such a bin is a product over slices, which as a table costs nothing more to apply.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.linear.sparse import diagonal
from qhtjax.solvers.bin_map import Structure
from qhtjax.solvers.counts import count_powers, count_series, count_weights, counts_stage
from qhtjax.solvers.generator import Generator
from qhtjax.solvers.series import Powers, Series, product
from qhtjax.solvers.solver import Bin
from qhtjax.solvers.stages import AbstractStage
from qhtjax.tracing import once

SLICES = 16  # the error falls as their square


def is_steep(early: Generator, late: Generator) -> Array:
    """Whether some α, or a diagonal entry of its `L + α`, changes by a tenth in a step.

    `early` and `late` lie about a twentieth of it from its ends.
    """
    first, last = (
        jnp.append(x.local_oscillators, diagonal(x.displaced).astype(x.local_oscillators.dtype))
        for x in jax.lax.stop_gradient((early, late))
    )
    return once((abs(last - first) > 0.09 * jnp.maximum(abs(first), abs(last))).any())


def slices_of(bin: Bin, index: Any = 0, steps: int = 1) -> Generator:
    """The equation in each slice of one of the `steps` of `bin`, along a first axis."""
    parts = index * SLICES + jnp.arange(float(SLICES))
    return jax.vmap(lambda part: bin.step(part, steps * SLICES))(parts)


def in_turn(powers: Powers, series_of: Callable[[Generator], Series], slices: Generator) -> Series:
    """The product of the series of the `slices`."""
    parts = jax.lax.map(series_of, slices)
    first, rest = (jax.tree.map(itemgetter(k), parts) for k in (0, slice(1, None)))
    return jax.lax.scan(lambda done, part: (product(powers, part, done), None), first, rest)[0]


def sliced_counts(slices: Generator, structure: Structure) -> AbstractStage:
    """The table for the counts in a step that has these `slices`."""
    powers = count_powers(structure.counters, structure.max_counts)

    whole = in_turn(powers, lambda generator: count_series(generator, structure), slices)
    return counts_stage(
        whole, count_weights(whole, structure.states.populations), structure.max_counts
    )
