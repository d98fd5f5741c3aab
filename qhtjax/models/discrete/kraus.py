"""Kraus operators as one `(steps, outcomes, operators, d, d)` array, and what they reveal."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qhtjax.models.modulated import as_array
from qhtjax.models.quantum.equation import INPUT_TOLERANCE, finite_status
from qhtjax.status import Status, flag, worst
from qhtjax.tracing import array_module, complex_dtype, full_precision

LAYOUTS = (
    "Give `kraus[outcome]` as an operator or a list of operators. For a measurement that differs "
    "from step to step, use `DiscreteModel.sequence`."
)


def gather(nested: Any, depth: int = 0) -> Any:
    """Nested lists of operators as one complex array. Short lists are padded with zeros."""
    if not isinstance(nested, Sequence) or isinstance(nested, str):
        array = as_array(nested, "`kraus`")
        return array.astype(complex_dtype(array.dtype))
    if not nested or depth > 4:
        raise ValueError(f"`kraus` holds an empty or too deeply nested list. {LAYOUTS}")
    return stack([gather(part, depth + 1) for part in nested])


def stack(parts: list[Any]) -> Any:
    """Stack arrays of operators, of which those with fewer axes or operators are padded."""
    xp, rank = array_module(parts), max(part.ndim for part in parts)
    if len({part.shape[-2:] for part in parts}) > 1:
        raise ValueError(f"All of `kraus` must be square matrices of one size. {LAYOUTS}")
    parts = [x.reshape(x.shape[:-2] + (1,) * (rank - x.ndim) + x.shape[-2:]) for x in parts]
    shape = np.max([part.shape for part in parts], 0)
    dtype = np.result_type(*(part.dtype for part in parts))
    dtype = dtype if xp is np else jax.dtypes.canonicalize_dtype(dtype)
    parts = [xp.asarray(part, dtype) for part in parts]
    if any(part.shape != tuple(shape) for part in parts):
        parts = [xp.pad(x, [(0, n) for n in shape - np.array(x.shape)]) for x in parts]
    return xp.stack(parts)


def with_all_axes(kraus: Any) -> Any:
    if not 3 <= kraus.ndim <= 5 or kraus.shape[-1] != kraus.shape[-2] or not kraus.size:
        raise ValueError(f"`kraus` has the shape {kraus.shape}. {LAYOUTS}")
    kraus = kraus[:, None] if kraus.ndim == 3 else kraus
    return kraus[None] if kraus.ndim == 4 else kraus


@full_precision
def effects(kraus: Any) -> Any:
    """`ΣK†K` for each step and outcome."""
    return (kraus.conj().swapaxes(-1, -2) @ kraus).sum(2)


def kraus_status(kraus: Any) -> Any:
    xp = array_module(kraus)
    kraus = np.asarray(kraus) if xp is np else jax.lax.stop_gradient(kraus)
    total = effects(xp.nan_to_num(kraus, posinf=0, neginf=0)).sum(1)
    error = abs(total - xp.eye(total.shape[-1], dtype=total.dtype)[None]).max()
    return worst(finite_status(kraus), flag(Status.BAD_KRAUS, ~(error <= INPUT_TOLERANCE)))


def reachable(kraus: Any, initial: Any) -> tuple[int, ...]:
    """The coordinates of the state that concrete operators can ever make non-zero."""
    patterns = (np.asarray(kraus) != 0).any(0).reshape(-1, *initial.shape).astype(np.float32)
    live, before = np.asarray(initial) != 0, 0
    live |= live.T
    while live.sum() > before:
        before = live.sum()
        live |= (patterns @ live.astype(np.float32) @ patterns.swapaxes(1, 2)).any(0)
    return tuple(np.flatnonzero(live).tolist())


def largest_swing(kraus: Any) -> float:
    """The most nats by which one concrete outcome can sink a level that it does not forbid."""
    chances = (abs(np.asarray(kraus)) ** 2).sum(2)
    kept = np.stack([chances.sum(-2), np.diagonal(chances, axis1=-2, axis2=-1)])
    return -float(np.log(np.min(kept[kept > 0], initial=0.9)))
