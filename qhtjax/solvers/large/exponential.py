"""Applying the exponential of a flow as a polynomial, as accurately as a step needs.

Strong damping is taken out first, as in `exp(A) = exp(-c)·exp(A + c)`. The terms then hardly
cancel, so that a stiff decay takes about c + 6√c of them, where plain Taylor steps take 6c.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from qhtjax.solvers.large import forms
from qhtjax.solvers.large.generator import Flow
from qhtjax.solvers.large.planes import Planes
from qhtjax.solvers.large.stencil import Stencil, Taps, taps_of
from qhtjax.tracing import array_module, once

_REACH = 3.0  # the most that the norm may exceed the damping in one step, as terms then cancel
_MOST_DAMPING = 20.0  # in one step
_HIGHEST_ORDER = 72
_TRACED_ORDER = 48
_UNROLLED = 6  # terms


class Size(NamedTuple):
    """The norm of a flow, its `damping` c, and the norm of the flow plus c."""

    plain: Any
    damping: Any
    shifted: Any

    @classmethod
    def of(cls, flow: Flow, sides: int) -> "Size":
        """`sides` is 1 if the flow multiplies states from the left only, else 2."""
        return cls(sides * flow.norm, sides * flow.damping, sides * flow.plus(flow.damping).norm)


def _order(norm: Any, damping: Any, tolerance: float) -> Any:
    """The number of terms after which the rest is within `tolerance`, relative to the change."""
    xp = array_module(norm, damping)
    next_terms = np.arange(2, _HIGHEST_ORDER + 2).astype(norm.dtype)
    norm = xp.maximum(norm, np.finfo(norm.dtype).eps)
    logs = next_terms * xp.log(norm) - scipy.special.gammaln(next_terms + 1) - damping
    large = (logs > math.log(tolerance) + xp.log(xp.minimum(norm, 1))) | (next_terms < norm)
    return 1 + large.sum(dtype=np.int32)


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """`steps` series of `order` terms. If `adaptive`, needless terms are skipped."""

    steps: int
    order: int
    shifted: bool
    tolerance: float
    adaptive: bool = False

    @classmethod
    def covering(cls, size: Size | None, tolerance: float, steps: int | None) -> "Polynomial":
        """The cheapest choice for flows up to a concrete `size`, or the default under tracing."""
        if size is None:
            return cls(steps or 1, _TRACED_ORDER, True, tolerance, adaptive=True)

        def choice(norm: float, damping: float) -> Polynomial:
            least = max(1, (norm - damping) / _REACH, damping / _MOST_DAMPING)
            count = steps or math.ceil(least)
            order = int(_order(np.float64(norm / count), damping / count, tolerance))
            # Rounded up, so that similar models share a compilation.
            return cls(count, max(4, order + order % 2), damping > 0, tolerance)

        plain, shifted = choice(float(size.plain), 0), choice(*map(float, size[:0:-1]))
        return shifted if shifted.cost < 0.8 * plain.cost or not plain.covers(size) else plain

    @property
    def cost(self) -> int:
        return self.steps * self.order

    def _per_step(self, size: Size) -> tuple[Any, Any]:
        norm = size.shifted if self.shifted else size.plain
        return norm / self.steps, size.damping * float(self.shifted) / self.steps

    def covers(self, size: Size) -> Any:
        norm, damping = self._per_step(size)
        enough = _order(norm, damping, 2 * self.tolerance) <= self.order
        return enough & (norm - damping <= 1.01 * _REACH) & (damping <= 1.01 * _MOST_DAMPING)


class Exponential(eqx.Module):
    """`exp(flow)`, prepared as one step's `flow` and the `damping` that was taken out of it.

    `taps` are the same map as `flow`, if it has them.
    """

    flow: Flow
    taps: Taps | None
    damping: Array | None
    order: Array | None
    polynomial: Polynomial = eqx.field(static=True)

    @classmethod
    def of(cls, flow: Flow, polynomial: Polynomial, sides: int) -> "Exponential":
        flow, damping, order = flow.times(1 / polynomial.steps), None, None
        if polynomial.shifted:
            flow, damping = flow.plus(flow.damping), sides * flow.damping
        if polynomial.adaptive:  # a derivative needs terms even where the flow is zero
            order = once(jnp.maximum(_order(sides * flow.norm, damping, polynomial.tolerance), 4))
        return cls(flow, taps_of(flow, sides), damping, order, polynomial)

    def _in_steps(self, series: Callable[[Planes], Planes], states: Planes) -> Planes:
        def step(start: Planes, _: None) -> tuple[Planes, None]:
            result = series(start)
            return result if self.damping is None else result * jnp.exp(-self.damping), None

        if self.polynomial.steps == 1:
            return step(states, None)[0]
        return jax.lax.scan(jax.checkpoint(step), states, length=self.polynomial.steps)[0]

    def _horner(
        self, term: Callable[[Planes, Array], Planes], start: Planes, together: int, more: int
    ) -> Planes:
        """Call `term` with the inverse of each power from the highest to 1, so many `together`."""

        def advance(rest: Planes, powers: Array) -> Planes:
            return functools.reduce(term, 1 / powers.astype(start.real.dtype), rest)

        def step(rest: Planes, powers: Any) -> tuple[Planes, None]:
            if self.order is None:
                return advance(rest, powers), None
            needed = powers[-1] <= self.order + more
            return jax.lax.cond(needed, advance, lambda same, _: same, rest, powers), None

        powers = np.arange(self.polynomial.order + more, 0, -1, dtype=np.int32)
        return jax.lax.scan(step, start, powers.reshape(-1, together))[0]

    def evolve(
        self, change: Callable[[Array], Array], taps: Taps | None, states: Planes, more: int = 0
    ) -> Planes:
        """Exponentiate `change`, which applies `flow` and may need `more` terms than that alone.

        `taps` are the same map as `change`, if it has them.
        """

        def plain(start: Planes) -> Planes:
            def term(rest: Planes, inverse: Array) -> Planes:
                return start + forms.through_array(change, rest) * inverse

            return self._horner(term, start, 1, more)

        if taps is None:
            return self._in_steps(plain, states)
        stencil = Stencil(taps, states.real.shape)

        def fused(start: Planes) -> Planes:
            surrounded = stencil.surround(start)

            def term(rest: Planes, inverse: Any) -> Planes:
                change = forms.in_form_of(start, stencil(rest))
                return stencil.inside(surrounded) + change * inverse

            if self.polynomial.cost + more <= _UNROLLED:
                rest = surrounded
                for power in range(self.polynomial.order + more, 1, -1):
                    rest = stencil.surround(term(rest, 1 / power))
                return term(rest, 1.0)
            # Terms come in pairs, which take turns on two buffers with no copy.
            return stencil.inside(
                self._horner(lambda *given: stencil.surround(term(*given)), surrounded, 2, more)
            )

        return self._in_steps(fused, states)

    def multiply(self, states: Planes) -> Planes:
        """The exponential of the drift, along the first axis."""
        shape = states.part.shape
        columns = states.full.map(lambda plane: plane.reshape(shape[0], -1))
        after = self.evolve(self.flow.drift.apply, self.taps, columns)
        return after.map(lambda plane: plane.reshape(shape))
