"""Users' functions of a hidden state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.models.classical.process import check_real
from qhtjax.models.modulated import as_array
from qhtjax.tracing import array_module, full_precision, is_concrete


def as_field(value: Any, name: str) -> Any:
    """A function or `None` as it is, and a constant as an array."""
    return value if value is None or callable(value) else check_real(as_array(value, name), name)


@full_precision
def on_points(field: Any, name: str, *, points: np.ndarray, shape: tuple[int, ...]) -> Any:
    """The `(*shape, ...)` values of a function or a constant; in NumPy unless they are traced."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    if not callable(field):
        return array_module(field).broadcast_to(field.astype(dtype), shape + field.shape)
    flat = points.reshape(-1, *points.shape[len(shape) :])
    try:
        with jax.ensure_compile_time_eval():
            values = jax.vmap(lambda x: jnp.asarray(field(x)))(jnp.asarray(flat))
    except TypeError as error:
        raise ValueError(
            f"{name} must be a function of x alone that JAX can trace: use `jax.numpy` for "
            f"`numpy` and `math`, and `jnp.where` for `if`. It raised: {str(error).splitlines()[0]}"
        ) from error
    values = check_real(np.asarray(values) if is_concrete(values) else values, name)
    return values.astype(dtype).reshape(shape + values.shape[1:])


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
