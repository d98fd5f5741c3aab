"""Classes of levels that change in time, because what links them is sometimes off.

`holding` holds levels up in the classes of the bins that come next, so they pay off their depths
before a pulse links them again. A link too faint to keep its target in range counts as off.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.solvers.classes import MOST_LINKED, Classes, as_matrix, closure, edges, find_classes
from qhtjax.tracing import is_concrete


def is_on(couplings: Any) -> Any:
    """Whether these amplitudes in one bin move a weight that a float holds with room to spare."""
    return couplings > (1e-14 if couplings.dtype == np.float32 else 1e-130)


def is_pulsed(links: Any, lasting: Any) -> bool:
    """Whether the classes may change, if of all `links` only the `lasting` ones are always on."""
    if links.shape[-1] < 2 or not is_concrete(links, lasting):
        return links.shape[-1] > 1
    return bool((closure(np.asarray(links)) != closure(np.asarray(lasting))).any())


class Pulses(eqx.Module):
    """Takes the place of `Classes`.

    Attributes:
        couplings: A pytree that maps a bin to `[to, from]`, its largest amplitudes between
            the first groups. The rest have no links.
        labels: The group of each level, or `None` if each is its own. No group ever splits.
        count: Of the groups.
        ahead: The most bins between two lifts.
        end: For the transposed map, the edge from which it runs back; else `None`.
    """

    couplings: Callable[[Array], Array]
    labels: Any
    count: int = eqx.field(static=True)
    ahead: int = eqx.field(static=True)
    end: Any = None

    @classmethod
    def of(cls, couplings: Any, links: Any, lasting: Any, ahead: int) -> "Pulses | None":
        """From `couplings` between levels, dense up to `MOST_LINKED`; `None` if not needed."""
        if (size := len(links)) <= MOST_LINKED:
            pulsed = is_pulsed(as_matrix(links), as_matrix(lasting))
            return cls(couplings, None, size, ahead) if pulsed else None
        groups = find_classes(lasting, links, MOST_LINKED)
        if groups is None or (
            is_concrete(groups)
            and _extent(groups) == _extent(find_classes(links, None, MOST_LINKED))
        ):
            return None
        grouped = _Grouped(couplings, groups.labels, len(groups.reaches))
        return cls(grouped, groups.labels, groups.count, ahead)

    def reversed(self, end: Any) -> "Pulses":
        """Those of the transposed map, which is lifted in every bin."""
        return dataclasses.replace(self, ahead=1, end=end)

    def after(self, passed: Any) -> tuple[Classes, Array]:
        """The classes until the next lift, once so many bins have `passed`, and their couplings."""
        bins = jnp.max(passed) + jnp.arange(self.ahead, dtype=jnp.int32)
        bins = bins if self.end is None else jnp.maximum(self.end - 1 - bins, 0)
        largest = jax.lax.stop_gradient(jax.vmap(self.couplings)(bins)).max(0)
        largest = largest if self.end is None else largest.T
        return Classes(closure(is_on(largest)), self.labels, self.count), largest


def _extent(classes: Classes | None) -> Any:
    """Further links change this, if they change the classes."""
    return classes and (classes.count, int((~classes.reaches).sum()))


def classes_after(classes: Classes | Pulses | None, passed: Any) -> Any:
    """The `Classes` that are in force once so many bins have `passed`."""
    return classes.after(passed)[0] if isinstance(classes, Pulses) else classes


class _Grouped(eqx.Module):
    """The `couplings` between levels, as those between the first `count` groups of them."""

    couplings: Callable[[Array], Array]
    labels: Any
    count: int = eqx.field(static=True)

    def __call__(self, bin: Array) -> Array:
        targets, sources, values = edges(self.couplings(bin))
        labels, none = jnp.asarray(self.labels), jnp.zeros((self.count,) * 2, values.dtype)
        return none.at[labels[targets], labels[sources]].max(values, mode="drop")
