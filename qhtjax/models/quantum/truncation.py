"""Where a space is cut off, and how fast weight would leave it there.

A stepper adds up, in each lane, the weight that has `leaked`: that which the dynamics would have
carried above the top. On a heated oscillator, ln Λ moves by about as much.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.interface import Clock
from qhtjax.models.modulated import terms
from qhtjax.models.quantum.equation import MasterEquation
from qhtjax.models.quantum.oscillators import FEWEST_LEVELS, Elements, oscillator_exits, tally
from qhtjax.models.quantum.timeline import envelope
from qhtjax.status import Status, flag
from qhtjax.tracing import array_module, compiled, is_concrete

MOST_LEAKED = 1e-3

Truncated = bool | tuple[int, ...] | None


def as_truncated(value: Any, dimension: int) -> Truncated:
    """The `truncated` argument of a model, with named levels as a sorted tuple."""
    if value is None or isinstance(value, bool | np.bool_):
        return None if value is None else bool(value)
    levels = np.atleast_1d(value if is_concrete(value) else np.nan)
    if levels.dtype == bool and levels.shape == (dimension,):
        levels = np.flatnonzero(levels)
    whole = levels.ndim == 1 and (levels.dtype.kind in "iu" or not levels.size)
    if not whole or ((levels < -dimension) | (levels >= dimension)).any():
        raise ValueError(
            f"`truncated` must be `None`, `True`, `False`, a list of levels below {dimension} or a "
            "boolean mask over the levels, and cannot be traced."
        )
    return tuple(sorted({int(level) % dimension for level in levels})) or False


def add_leak(leaked: Array, leaving: Array, largest: Array) -> Array:
    """`leaked` after a bin. What is only rounding beside the `largest` rate must not add up."""
    rounding = jnp.finfo(leaving.dtype).eps * largest
    return leaked + jax.lax.stop_gradient(jnp.maximum(leaving - rounding, 0))


def status(leaked: Any) -> Any:
    return flag(Status.TRUNCATED_OSCILLATOR, leaked > MOST_LEAKED)


def leak_rates(equation: MasterEquation, clock: Clock, dtype: Any, truncated: Truncated) -> Any:
    """For each level, about the share of its weight that would leave the space in one bin.

    It is `None` if nothing is known to leave.
    """
    dimension = equation.dimension
    if truncated is False or (truncated is None and dimension < FEWEST_LEVELS):
        return None
    elements = [[Elements.of(term.operator) for term in terms(x)] for x in equation.operators]
    flat, driven = [each for parts in elements for each in parts], equation.hamiltonian is not None
    if not flat:
        return None
    energies = len(elements[0]) * driven
    if is_concrete(flat):
        exits = _exits(flat, energies, dimension, truncated)
        if not exits.any():
            return None
    else:
        exits = compiled(_exits)(flat, energies, dimension, truncated)

    peaks = [
        term.coefficient for x in envelope(equation, clock, dtype).operators for term in terms(x)
    ]
    xp = array_module(exits, peaks, clock.dt)
    peaks = jax.tree.map(np.asarray, peaks) if xp is np else jax.lax.stop_gradient(peaks)
    dt, rates, first = xp.asarray(clock.dt, dtype), xp.zeros(dimension, dtype), 0
    for number, parts in enumerate(elements):
        own = range(first, first := first + len(parts))
        amplitude = sum(abs(peaks[k]).astype(dtype) * exits[k].astype(dtype) for k in own)
        rates = rates + dt * (2 * amplitude if driven and not number else amplitude**2)
    return rates


def _exits(parts: list[Elements], energies: int, dimension: int, truncated: Truncated) -> Any:
    """`(parts, levels)`: the elements that would lead out of the space, judged by their neighbours.

    The first `energies` parts are the Hamiltonian's.
    """
    xp, dtype = array_module(parts), np.result_type(*(part.sizes.dtype for part in parts))
    parts = [part.astype(dtype) for part in parts]
    if truncated is None:
        return oscillator_exits(parts, energies, dimension)
    top = xp.asarray(
        np.isin(np.arange(dimension), dimension - 1 if truncated is True else truncated)
    )
    named = xp.stack(
        [
            tally(xp.where(top[x.rows] & ~top[x.columns], x.sizes, 0), x.rows, dimension)
            for x in parts
        ]
    )
    return (
        xp.maximum(named, oscillator_exits(parts, energies, dimension))
        if truncated is True
        else named
    )
