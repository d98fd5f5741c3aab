"""A pytree of parameters as one real vector, with a name and bounds for each entry."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.tracing import is_concrete

_RANGES = {"positive": (0.0, None), "unit": (0.0, 1.0)}


class Layout:
    """Where each number of a pytree lies in the vector. A complex one takes two neighbours.

    Attributes:
        low, high: The lowest and highest value of each entry that a user's `bounds` allow.
    """

    def __init__(self, tree: Any, bounds: Any = None) -> None:
        if not is_concrete(tree):
            raise ValueError(
                "This function runs on the host, not under `jit`, `vmap` or `grad`. "
                "`qht.log_likelihood` works under all three."
            )
        tree = jax.tree.map(_whole_to_float, tree, is_leaf=lambda x: isinstance(x, eqx.Module))
        numbers, self._rest = eqx.partition(tree, eqx.is_inexact_array_like)
        named, self._structure = jax.tree.flatten_with_path(numbers)
        self._leaves = [leaf for _, leaf in named]
        self._paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in named]
        if not sum(map(_size, self._leaves)):
            raise ValueError("The parameters must be a pytree that holds one or more numbers.")
        self.names = [
            x for pair in zip(self._paths, self._leaves, strict=True) for x in _names(*pair)
        ]
        self.vector = np.concatenate([reals(leaf) for leaf in self._leaves])
        if not (finite := np.isfinite(self.vector)).all():
            raise ValueError(f"`{self.names[finite.argmin()]}` must be finite.")
        self.low, self.high = self._limits(bounds)
        self.vector = self._within_limits()

    def tree(self, vector: Any) -> Any:
        """The pytree of `vector`. What came as a JAX array is one again, and the rest is NumPy."""
        leaves, edges = [], np.cumsum([0, *map(_size, self._leaves)])
        for like, first, stop in zip(self._leaves, edges, edges[1:], strict=False):
            part = vector[first:stop]
            if np.iscomplexobj(like):
                traced = not is_concrete(part)
                part = (
                    jax.lax.complex(part[::2], part[1::2]) if traced else part.copy().view(complex)
                )
            part = part.reshape(np.shape(like))
            leaves.append(jnp.asarray(part) if isinstance(like, jax.Array) else part.copy()[()])
        return eqx.combine(jax.tree.unflatten(self._structure, leaves), self._rest)

    def _limits(self, bounds: Any) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.full((2, len(self.names)), np.inf) * [[-1], [1]]
        owners = np.repeat(self._paths, list(map(_size, self._leaves)))
        for name, limit in sorted(_by_name(bounds).items()):  # so a part overrules its whole
            chosen = np.array([_within(each, name) for each in self.names])
            if not chosen.any():
                raise ValueError(
                    f"`bounds` names `{name}`, but the parameters are {', '.join(self._paths)}."
                )
            if isinstance(limit, list) and any(isinstance(each, tuple) for each in limit):
                raise ValueError(
                    "`bounds` takes no list of pairs. Give `(lows, highs)`, or a dict by name."
                )
            pair = _RANGES.get(limit) if isinstance(limit, str) else limit
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise ValueError(
                    f'Each of `bounds` must be "positive", "unit" or (low, high), not {limit!r}.'
                )
            for path, leaf in zip(self._paths, self._leaves, strict=True):
                inside = owners == path
                for side, given, none in zip((low, high), pair, (-np.inf, np.inf), strict=True):
                    if chosen[inside].any():
                        values = _spread(none if given is None else given, leaf, path)
                        side[inside & chosen] = values[chosen[inside]]
        return low, high

    def _within_limits(self) -> np.ndarray:
        """The vector, in which a float32 0.1 is moved onto a bound of 0.1."""
        nearest = self.vector.clip(self.low, self.high)
        epsilons = [float(jnp.finfo(getattr(x, "dtype", float)).eps) for x in self._leaves]
        rounding = np.repeat(epsilons, list(map(_size, self._leaves))) * abs(self.vector)
        if not (inside := (abs(nearest - self.vector) <= rounding) & (self.low <= self.high)).all():
            k = inside.argmin()
            raise ValueError(
                f"`{self.names[k]}` starts at {self.vector[k]:g}, outside its bounds of "
                f"{self.low[k]:g} and {self.high[k]:g}."
            )
        return nearest


def _whole_to_float(leaf: Any) -> Any:
    """Whole numbers are parameters too, except inside a module, where they are its structure."""
    whole = eqx.is_array_like(leaf) and jnp.issubdtype(jnp.result_type(leaf), jnp.integer)
    if not whole:
        return leaf
    return leaf.astype(float) if eqx.is_array(leaf) else float(leaf)


def _size(leaf: Any) -> int:
    return np.size(leaf) * (1 + np.iscomplexobj(leaf))


def reals(leaf: Any) -> np.ndarray:
    return np.array(leaf, complex if np.iscomplexobj(leaf) else float).ravel().view(float)


def _names(path: str, leaf: Any) -> list[str]:
    indices = [str(list(index)) if index else "" for index in np.ndindex(np.shape(leaf))]
    parts = (".real", ".imag") if np.iscomplexobj(leaf) else ("",)
    return [(path or "parameter") + index + part for index in indices for part in parts]


def _within(entry: str, name: str) -> bool:
    return not name or entry == name or entry.startswith((name + ".", name + "["))


def _by_name(bounds: Any, name: str = "") -> dict[str, Any]:
    if not isinstance(bounds, Mapping):
        return {} if bounds is None else {name: bounds}
    inner = (_by_name(value, f"{name}.{key}".lstrip(".")) for key, value in bounds.items())
    return {key: value for each in inner for key, value in each.items()}


def _spread(limit: Any, leaf: Any, path: str) -> np.ndarray:
    """A limit for each real number of `leaf`."""
    try:
        each = np.broadcast_to(np.asarray(limit, float), np.shape(leaf))
    except (TypeError, ValueError):
        raise ValueError(
            f"A bound on `{path or 'parameter'}` must be None, a real number or an array of the "
            f"shape {np.shape(leaf)}, not {limit!r}. To bound some parameters only, give a dict."
        ) from None
    return np.repeat(each.ravel(), 1 + np.iscomplexobj(leaf))
