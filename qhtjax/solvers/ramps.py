"""Counts in a bin where a local oscillator changes by about its own size.

Clicks are then rare, but their chance depends on how the oscillator and the system's own field
vary together within the bin. No smaller `dt` helps, as some bin always holds the zero. So the map
of such a bin is a product over slices, which costs nothing more to apply.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qhtjax.solvers.bin_map import Structure
from qhtjax.solvers.counts import count_powers, count_weights, counts_stage
from qhtjax.solvers.generator import Generator
from qhtjax.solvers.series import Series, expand, product
from qhtjax.solvers.solver import Bin
from qhtjax.solvers.stages import AbstractStage
from qhtjax.tracing import once

SLICES = 16  # the error falls as their square


def is_steep(at: Callable[[Any], Generator]) -> Array:
    """Whether some α, or a diagonal entry of its `L + α`, changes by a tenth in the bin."""
    ends = jax.lax.stop_gradient((at(0.05), at(0.95)))
    early, late = (
        jnp.append(x.local_oscillators, jnp.diagonal(x.displaced, axis1=1, axis2=2)) for x in ends
    )
    return once((abs(late - early) > 0.09 * jnp.maximum(abs(early), abs(late))).any())


def sliced_counts(bin: Bin, structure: Structure, index: Any = 0, steps: int = 1) -> AbstractStage:
    """The stage for the counts in one of the `steps` of `bin`."""
    powers = count_powers(structure.counters, structure.max_counts)

    def series(part: Array) -> Series:
        generator = bin.step(index * SLICES + part, steps * SLICES)
        quiet = generator.flow(currents=False, clicks=False)
        return expand(quiet.matrix, [click.matrix for click in generator.clicks], powers)

    parts = jax.lax.map(series, jnp.arange(float(SLICES)))
    first, rest = (jax.tree.map(lambda x, k=k: x[k], parts) for k in (0, slice(1, None)))
    whole = jax.lax.scan(lambda done, part: (product(powers, part, done), None), first, rest)[0]
    return counts_stage(whole, count_weights(whole), structure.max_counts)
