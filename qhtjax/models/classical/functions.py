"""Users' functions of a hidden state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.models.classical.process import check_real
from qhtjax.models.modulated import as_array
from qhtjax.tracing import array_module, full_precision


def as_field(value: Any, name: str) -> Any:
    """A function or `None` as it is, and a constant as an array."""
    return value if value is None or callable(value) else check_real(as_array(value, name), name)


@contextlib.contextmanager
def tracing_advice(name: str) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise ValueError(
            f"{name} must be a function of x alone that JAX can trace: use `jax.numpy` for "
            f"`numpy` and `math`, and `jnp.where` for `if`. It raised: {str(error).splitlines()[0]}"
        ) from error


def flatten_points(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The value of the hidden state at each node, along one axis."""
    return points.reshape(-1, *points.shape[len(shape) :])


@full_precision
def on_points(
    field: Any, name: str, *, points: np.ndarray, shape: tuple[int, ...], real: bool = True
) -> Any:
    """The `(*shape, ...)` values of a function or a constant; in NumPy unless they are traced."""
    if callable(field):
        with tracing_advice(name), jax.ensure_compile_time_eval():
            nodes = jnp.asarray(flatten_points(points, shape))
            values = jax.vmap(lambda x: jnp.asarray(field(x)))(nodes)
        values = array_module(values).asarray(values).reshape(shape + values.shape[1:])
    else:
        values = array_module(field).broadcast_to(field, shape + field.shape)
    values = check_real(values, name) if real else values
    return values.astype(jax.dtypes.canonicalize_dtype(float if real else complex))


def as_observables(observables: Any, points: np.ndarray, shape: tuple[int, ...]) -> Any:
    """`(observables, nodes)` values, from functions of the hidden state or arrays over it."""
    name = "Each of `observables`"
    fields = [as_field(each, name) for each in observables]
    values = [on_points(x, name, points=points, shape=shape) if callable(x) else x for x in fields]
    if any(np.shape(each) != shape for each in values):
        raise ValueError(
            f"{name} must be a function of the hidden state that gives one number, or an array "
            f"of the shape {shape}."
        )
    xp, dtype = array_module(values), jax.dtypes.canonicalize_dtype(float)
    return xp.stack([xp.asarray(each, dtype).ravel() for each in values])
