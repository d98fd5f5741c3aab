"""A pytree of parameters as one real vector, with a name and bounds for each entry."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from qhtjax.tracing import is_concrete

_RANGES = {"positive": (0.0, None), "unit": (0.0, 1.0)}


class Layout:
    """Where each number of a pytree lies in the vector. A complex one takes two neighbours."""

    def __init__(self, tree: Any) -> None:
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
        self.vector = np.concatenate([_reals(leaf) for leaf in self._leaves])
        if not (finite := np.isfinite(self.vector)).all():
            raise ValueError(f"`{self.names[finite.argmin()]}` must be finite.")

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

    def limits(self, bounds: Any) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest value of each entry that a user's `bounds` allow."""
        low, high = np.full((2, len(self.names)), np.inf) * [[-1], [1]]
        owners = np.repeat(self._paths, list(map(_size, self._leaves)))
        for name, limit in _by_name(bounds).items():
            chosen = np.array([_within(each, name) for each in self.names])
            if not chosen.any():
                raise ValueError(
                    f"`bounds` names `{name}`, but the parameters are {', '.join(self._paths)}."
                )
            pair = _RANGES.get(limit) if isinstance(limit, str) else limit
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise ValueError(
                    f'Each of `bounds` must be "positive", "unit" or (low, high), not {limit!r}.'
                )
            for path, leaf in zip(self._paths, self._leaves, strict=True):
                inside = owners == path
                for side, given in zip((low, high), pair, strict=True):
                    if given is not None and chosen[inside].any():
                        side[inside & chosen] = _spread(given, leaf, path)[chosen[inside]]
        if not (inside := (low <= self.vector) & (self.vector <= high)).all():
            k = inside.argmin()
            raise ValueError(
                f"`{self.names[k]}` starts at {self.vector[k]:g}, outside its bounds of {low[k]:g} "
                f"and {high[k]:g}."
            )
        return low, high


class Box(NamedTuple):
    """Coordinates without limits for values with limits: `low + u²`, or `low + width·sin²u`.

    They fold at each bound. A maximum on a bound is then an ordinary one, at which the slope
    vanishes, and a search can start on a bound and leave it. An entry whose limits are equal has
    no coordinate.
    """

    low: np.ndarray
    high: np.ndarray

    @property
    def free(self) -> np.ndarray:
        return self.low < self.high

    @property
    def closed(self) -> np.ndarray:
        """For each coordinate, whether it is an angle."""
        return self._sides[0] & self._sides[1]

    @property
    def _sides(self) -> tuple[np.ndarray, np.ndarray]:
        return np.isfinite(self.low[self.free]), np.isfinite(self.high[self.free])

    @property
    def _fold(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Whether each coordinate has a bound, the value at 0, and the factor on u² or sin²u."""
        (below, above), low, high = self._sides, self.low[self.free], self.high[self.free]
        origin = np.select([below, above], [low, high], 0.0)
        return below | above, origin, np.select([self.closed, above], [high - low, -1.0], 1.0)

    def values(self, point: np.ndarray) -> np.ndarray:
        bounded, origin, factor = self._fold
        folded = origin + factor * np.where(self.closed, np.sin(point), point) ** 2
        values = self.low.copy()
        values[self.free] = np.where(bounded, folded, point)
        return values.clip(self.low, self.high)

    def point(self, values: np.ndarray) -> np.ndarray:
        bounded, origin, factor = self._fold
        root = np.sqrt(abs((values[self.free] - origin) / factor))
        return np.select(
            [self.closed, bounded], [np.arcsin(root.clip(0, 1)), root], values[self.free]
        )

    def slopes(self, point: np.ndarray) -> np.ndarray:
        """The derivative of each value by its coordinate."""
        bounded, _, factor = self._fold
        return factor * np.select([self.closed, bounded], [np.sin(2 * point), 2 * point], 1.0)

    def nearest_bound(self, point: np.ndarray) -> np.ndarray:
        """For each coordinate, where it folds; NaN if it never does."""
        quarter = np.round(point / (np.pi / 2)) * (np.pi / 2)
        return np.select([self.closed, self._fold[0]], [quarter, 0.0], np.nan)


def _whole_to_float(leaf: Any) -> Any:
    """Whole numbers are parameters too, except inside a module, where they are its structure."""
    whole = eqx.is_array_like(leaf) and jnp.issubdtype(jnp.result_type(leaf), jnp.integer)
    if not whole:
        return leaf
    return leaf.astype(float) if eqx.is_array(leaf) else float(leaf)


def _size(leaf: Any) -> int:
    return np.size(leaf) * (1 + np.iscomplexobj(leaf))


def _reals(leaf: Any) -> np.ndarray:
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
